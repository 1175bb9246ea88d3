//! Checks on the workloads' flags.

use clap::builder::RangedU64ValueParser;

pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

pub fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f32| rate.is_finite() && *rate > 0.0)
        .ok_or("it must be above 0")
}
