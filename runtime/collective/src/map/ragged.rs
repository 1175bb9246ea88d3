/// Rows of numbers, of any lengths, one after another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ragged {
    values: Vec<f64>,
    ends: Vec<u64>,
}

impl Ragged {
    /// `ends` has where each row ends. Nothing unless they rise, to the last value.
    pub fn new(values: Vec<f64>, ends: Vec<u64>) -> Option<Self> {
        let fits = ends.is_sorted() && ends.last().copied().unwrap_or(0) == values.len() as u64;
        fits.then_some(Self { values, ends })
    }

    /// That many empty rows.
    pub fn blank(rows: usize) -> Self {
        Self { values: Vec::new(), ends: vec![0; rows] }
    }

    pub fn push(&mut self, row: &[f64]) {
        self.values.extend_from_slice(row);
        self.ends.push(self.values.len() as u64);
    }

    pub fn row(&self, row: usize) -> &[f64] {
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.values[start as usize..self.ends[row] as usize]
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        (0..self.ends.len()).map(|row| self.row(row))
    }

    pub fn values(&self) -> &[f64] {
        &self.values
    }

    pub fn ends(&self) -> &[u64] {
        &self.ends
    }
}

impl<Row: AsRef<[f64]>> FromIterator<Row> for Ragged {
    fn from_iter<Rows: IntoIterator<Item = Row>>(rows: Rows) -> Self {
        let mut ragged = Self::default();
        rows.into_iter().for_each(|row| ragged.push(row.as_ref()));
        ragged
    }
}
