//! The units in which masked updates are counted.
//!
//! Servers cannot see an update's size beforehand, so they go by the last iteration's. A guess may be
//! 128 times too coarse, or millions of times too fine. Past that, the attempt is made again.

use super::sums::Totals;
use crate::scalars::power_of_two;
use crate::settings::Privacy;
use crate::state::Ledger;
use crate::weights::{Weights, count, largest};

/// A unit is 2 to minus this of a usual update's weight times the tensor's size.
const FINENESS: i32 = 27;
/// Rounding may come to this share of a tensor's size.
const TOLERANCE: f64 = 5e-7;
/// For a tensor of zeros that has never moved.
const FIRST_SIZE: f64 = 1.0 / 4096.0;

pub fn choose(ledger: &Ledger, privacy: Option<Privacy>) -> Vec<i32> {
    let unit = |&scale: &f64| {
        let size = match privacy {
            Some(privacy) => privacy.clip_norm * privacy.noise_multiplier.clamp(1e-3, 1.0),
            None => ledger.usual_weight * if scale > 0.0 { scale } else { FIRST_SIZE },
        };
        (size.to_bits() >> 52) as i32 - 1023 - FINENESS
    };
    ledger.scales.iter().map(unit).collect()
}

/// Learns from a sum of so many `updates`, and returns the name of a tensor whose unit was too coarse.
pub fn review<'a>(
    ledger: &mut Ledger,
    model: &'a Weights,
    units: &[i32],
    mut means: &[f64],
    totals: &Totals,
    updates: usize,
) -> Option<&'a String> {
    let (mut blurred, sizes) = (None, model.scales().unwrap_or_default());
    ledger.usual_weight = totals.weight / updates as f64;
    for (at, ((name, tensor), size)) in model.tensors.iter().zip(sizes).enumerate() {
        let own = means.split_off(..count(tensor)).unwrap_or_default();
        let stretch = if model.is_buffer(name) { 1.0 } else { totals.divisor / totals.weight };
        ledger.scales[at] = size.max(largest(own) * stretch).min(f64::MAX);
        let rounding = power_of_two(units[at]) / 2.0 / ledger.usual_weight;
        if ledger.scales[at] == 0.0 && totals.is_faint && !own.is_empty() {
            ledger.scales[at] = 64.0 * rounding;
        }
        if ledger.scales[at] > 0.0 && rounding > TOLERANCE * ledger.scales[at] {
            blurred = Some(name);
        }
    }
    blurred
}
