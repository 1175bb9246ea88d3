//! Tables made ready for the network: scaled features and numbered classes.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::ensure;

use super::Arguments;
use crate::data::Table;

const MOST_CLASSES: usize = 10_000;

pub struct Samples {
    table: Table,
    /// A test row whose label is not among the training rows' has `classes`.
    pub targets: Vec<usize>,
    pub classes: usize,
    /// What was read, for the log. A wrong column or a stray label shows here.
    pub summary: String,
}

impl Samples {
    pub fn rows(&self) -> usize {
        self.targets.len()
    }

    pub fn width(&self) -> usize {
        self.table.width
    }

    pub fn row(&self, row: usize) -> &[f32] {
        self.table.row(row)
    }
}

/// The rows to train on, and those to test on.
pub fn load(arguments: &Arguments) -> anyhow::Result<(Samples, Samples)> {
    let label = arguments.label.as_deref();
    let data = arguments
        .data
        .as_ref()
        .map_or_else(|| Ok(Table::digits()), |path| Table::read(path, label))?;
    let (train, test) = match &arguments.test {
        Some(path) => {
            let column = label.filter(|label| !Path::new(label).is_file());
            (data, Table::read(path, arguments.test_label.as_deref().or(column))?)
        }
        None => data.hold_out(),
    };
    prepare(train, test)
}

pub fn digits() -> anyhow::Result<(Samples, Samples)> {
    let (train, test) = Table::digits().hold_out();
    prepare(train, test)
}

fn prepare(mut train: Table, mut test: Table) -> anyhow::Result<(Samples, Samples)> {
    ensure!(test.rows() > 0, "the data needs at least 5 rows, since every fifth is held out");
    ensure!(
        test.width == train.width,
        "the test file has {} features, and the data {}",
        test.width,
        train.width
    );
    if let Some((ours, theirs)) =
        train.names.iter().zip(&test.names).find(|(ours, theirs)| ours != theirs)
    {
        anyhow::bail!("the test file has the column {theirs:?} where the data has {ours:?}");
    }
    let classes: Vec<_> =
        train.labels.iter().collect::<BTreeSet<_>>().into_iter().cloned().collect();
    let count = classes.len();
    ensure!(
        (2..=MOST_CLASSES).contains(&count),
        "the label has {count} values, not 2 to {MOST_CLASSES}; check --label"
    );
    ensure!(
        test.labels.iter().any(|label| classes.binary_search(label).is_ok()),
        "no training row has a label of the test rows, such as {:?}; check --label, or shuffle the rows",
        test.labels[0]
    );
    scale(&mut train, &mut test);
    let number = |table: Table| {
        let targets: Vec<_> = table
            .labels
            .iter()
            .map(|label| classes.binary_search(label).unwrap_or(count))
            .collect();
        let mut rows = vec![0; count + 1];
        targets.iter().for_each(|&target| rows[target] += 1);
        let (rarest, fewest) =
            classes.iter().zip(&rows).min_by_key(|&(_, rows)| rows).expect("there are classes");
        let summary = match rows[count] {
            0 => format!(
                "{} rows of {} features, labelled by {}: {count} classes, the rarest {rarest:?} with {fewest}",
                table.rows(),
                table.width,
                table.label
            ),
            unknown => format!(
                "{} rows, of which {unknown} have a label that is never trained on",
                table.rows()
            ),
        };
        Samples { table, targets, classes: count, summary }
    };
    Ok((number(train), number(test)))
}

/// Centres each feature and gives it a range of 1, by the training rows alone.
fn scale(train: &mut Table, test: &mut Table) {
    let mut columns = vec![(0.0, f64::INFINITY, f64::NEG_INFINITY); train.width];
    for row in train.features.chunks(train.width) {
        for ((sum, least, most), value) in
            columns.iter_mut().zip(row.iter().copied().map(f64::from))
        {
            (*sum, *least, *most) = (*sum + value, least.min(value), most.max(value));
        }
    }
    let rows = train.rows() as f64;
    let factor = |range: f64| if range > 0.0 { range.recip() } else { 0.0 };
    let scales: Vec<_> =
        columns.iter().map(|(sum, least, most)| (sum / rows, factor(most - least))).collect();
    for row in train.features.chunks_mut(train.width).chain(test.features.chunks_mut(test.width)) {
        for (value, (mean, factor)) in row.iter_mut().zip(&scales) {
            *value = ((f64::from(*value) - mean) * factor) as f32;
        }
    }
}
