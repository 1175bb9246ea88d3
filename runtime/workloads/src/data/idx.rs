//! IDX, the format of MNIST: two zero bytes, a type, a count of dimensions, the dimensions and
//! then the values, all big-endian.

use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::{Table, read_file};

pub fn is_idx(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0, 0])
}

pub fn parse(bytes: &[u8], path: &Path, labels: Option<&str>) -> anyhow::Result<Table> {
    let (rows, features) = array(bytes)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let labels_path = match labels {
        Some(path) => path.into(),
        None if name.contains("images") => {
            path.with_file_name(name.replace("images", "labels").replace("idx3", "idx1"))
        }
        None => bail!("name its label file with --label"),
    };
    let (_, labels) = (read_file(&labels_path).and_then(|bytes| array(&bytes)))
        .with_context(|| format!("its labels, {}", labels_path.display()))?;
    ensure!(
        labels.len() == rows,
        "it has {rows} rows, but {} has {} values",
        labels_path.display(),
        labels.len()
    );
    let labels = labels.iter().map(f32::to_string).collect();
    Ok(Table {
        names: Vec::new(),
        label: labels_path.display().to_string(),
        width: features.len() / rows,
        features,
        labels,
    })
}

/// The first dimension, and all the values.
fn array(bytes: &[u8]) -> anyhow::Result<(usize, Vec<f32>)> {
    let [0, 0, kind, rank @ 1..=255, ref rest @ ..] = *bytes else {
        bail!("it is not an IDX file")
    };
    let (shape, values) =
        rest.split_at_checked(4 * usize::from(rank)).context("its header is cut short")?;
    let shape: Vec<_> =
        shape.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        let (values, rest) = bytes.as_chunks();
        rest.is_empty().then(|| values.iter().copied().map(value).collect())
    }
    let values = match kind {
        0x08 => decode(values, |[byte]| byte.into()),
        0x09 => decode(values, |bytes| i8::from_be_bytes(bytes).into()),
        0x0b => decode(values, |bytes| i16::from_be_bytes(bytes).into()),
        0x0c => decode(values, |bytes| i32::from_be_bytes(bytes) as f32),
        0x0d => decode(values, f32::from_be_bytes),
        0x0e => decode(values, |bytes| f64::from_be_bytes(bytes) as f32),
        _ => bail!("IDX has no type {kind:#04x}"),
    };
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let values = values.filter(|values| Some(values.len()) == count);
    let values = values.with_context(|| format!("its length does not fit its shape, {shape:?}"))?;
    ensure!(!values.is_empty(), "it has no values");
    match values.iter().position(|value| !value.is_finite()) {
        Some(at) => {
            bail!("row {} has a value that is not finite", at / (values.len() / shape[0]) + 1)
        }
        None => Ok((shape[0], values)),
    }
}
