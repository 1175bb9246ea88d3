//! Labelled rows of numbers, from CSV or IDX files, gzipped or not.

mod csv;
mod idx;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

/// The UCI handwritten digits. `data/README.md` gives the credit.
const DIGITS: &[u8] = include_bytes!("../../data/digits.csv.gz");
/// The most that a file may hold once unpacked. Every worker keeps all of it in memory.
const FILE_BYTES: u64 = 4 << 30;

#[derive(Debug, Default, PartialEq)]
pub struct Table<T = f32> {
    /// The features' names in lower case, if the file gives them.
    pub names: Vec<String>,
    /// Where the labels came from, in words.
    pub label: String,
    pub width: usize,
    /// Row after row.
    pub features: Vec<T>,
    pub labels: Vec<String>,
}

impl Table {
    pub fn digits() -> Self {
        let text = unpack(DIGITS).expect("the built-in data is whole");
        csv::parse(&text, None, &[], |value| value as f32)
            .expect("the built-in data is well formed")
    }

    /// `label` is a CSV file's column, by name or by number from 1, or an IDX file's label file.
    pub fn read(path: &Path, label: Option<&str>) -> anyhow::Result<Self> {
        let table = read_file(path).and_then(|bytes| match idx::is_idx(&bytes) {
            true => idx::parse(&bytes, path, label),
            false => csv::parse(&bytes, label, &[], |value| value as f32),
        });
        table.with_context(|| format!("cannot read {}", path.display()))
    }

    /// The rows to train on, and every fifth row to test on.
    pub fn hold_out(self) -> (Self, Self) {
        let mut parts = [(); 2].map(|()| Self {
            width: self.width,
            label: self.label.clone(),
            ..Self::default()
        });
        for (row, label) in self.labels.iter().enumerate() {
            let part = &mut parts[usize::from(row % 5 == 4)];
            part.features.extend_from_slice(self.row(row));
            part.labels.push(label.clone());
        }
        parts.into()
    }
}

impl Table<f64> {
    /// Only those `columns` of a CSV file, in that order. The others may hold anything.
    pub fn read_columns(path: &Path, label: &str, columns: &[String]) -> anyhow::Result<Self> {
        let table = read_file(path)
            .and_then(|bytes| csv::parse(&bytes, Some(label), columns, |value| value));
        table.with_context(|| format!("cannot read {}", path.display()))
    }
}

impl<T> Table<T> {
    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    pub fn row(&self, row: usize) -> &[T] {
        &self.features[row * self.width..][..self.width]
    }
}

fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    unpack(std::io::BufReader::new(std::fs::File::open(path)?))
}

fn unpack(mut file: impl std::io::BufRead) -> anyhow::Result<Vec<u8>> {
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let file: Box<dyn Read> =
        if is_gzip { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut bytes = Vec::new();
    file.take(FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= FILE_BYTES, "it holds more than {} GiB", FILE_BYTES >> 30);
    Ok(bytes)
}
