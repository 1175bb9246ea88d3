//! Rules that look at each client's own update. `values` has a row of `width` for each client.

/// For each column, the mean of what is left without the `cut` lowest and the `cut` highest.
pub fn trimmed_means(values: &[f64], cut: usize, means: &mut [f64]) {
    let (width, mut column) = (means.len(), Vec::new());
    for (at, mean) in means.iter_mut().enumerate() {
        column.clear();
        column.extend(values[at..].iter().step_by(width));
        column.sort_unstable_by(f64::total_cmp);
        let kept = &column[cut..column.len() - cut];
        *mean = kept.iter().sum::<f64>() / kept.len() as f64;
    }
}

/// Squared distances between clients, summed a chunk at a time.
pub struct Distances(Vec<Vec<f64>>);

impl Distances {
    pub fn new(clients: usize) -> Self {
        Self(vec![vec![0.0; clients]; clients])
    }

    pub fn add(&mut self, values: &[f64], width: usize) {
        for (a, first) in values.chunks(width).enumerate() {
            for (b, second) in values.chunks(width).enumerate().take(a) {
                self.0[a][b] +=
                    first.iter().zip(second).map(|(x, y)| (x - y) * (x - y)).sum::<f64>();
                self.0[b][a] = self.0[a][b];
            }
        }
    }

    /// The client that is closest to its n - f - 2 nearest.
    pub fn krum(self, byzantine: usize) -> usize {
        let score = |mut row: Vec<f64>| {
            row.sort_unstable_by(f64::total_cmp);
            // The first is its distance from itself.
            row.iter().take(row.len().saturating_sub(byzantine + 1)).sum::<f64>()
        };
        let scores = self.0.into_iter().map(score).enumerate();
        scores.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(client, _)| client)
    }
}
