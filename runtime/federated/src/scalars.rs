//! An update's weight and its metrics, as integers whose sums are exact.

use std::collections::BTreeMap;

use shoal_core::limits;

/// With 40 bits in each, millions can be summed with no carry.
const LIMB_BITS: i32 = 40;
const LIMBS: usize = 8;
const LOWEST_BIT: i32 = -160;

/// What divides the sum of the buffers, and of the parameters.
pub const WEIGHT: &str = "\0weight";
pub const DIVISOR: &str = "\0divisor";
pub const SAMPLES: &str = "\0samples";
/// Counts the clients whose change to a tensor of zeros was too small for its unit.
pub const FAINT: &str = "\0faint";
/// The others are metrics, each times the samples. Training's and evaluation's share the job's names.
pub const MOST_METRICS: usize = limits::METRICS / 2 - 2;
pub const NAME_BYTES: usize = 100;

pub type Limbs = [u64; LIMBS];
pub type Scalars = BTreeMap<String, Limbs>;

/// Nothing if it is not finite, or is past about 1e48.
pub fn split(value: f64) -> Option<Limbs> {
    let mut rest = Some(value).filter(|value| value.abs() < unit(LIMBS))?;
    let mut limbs = [0; LIMBS];
    for (at, limb) in limbs.iter_mut().enumerate().rev() {
        let digit = (rest / unit(at)).trunc();
        (*limb, rest) = (digit as i64 as u64, rest - digit * unit(at));
    }
    Some(limbs)
}

pub fn join(limbs: &Limbs) -> f64 {
    limbs.iter().enumerate().map(|(at, &limb)| limb as i64 as f64 * unit(at)).sum()
}

fn unit(limb: usize) -> f64 {
    power_of_two(LOWEST_BIT + LIMB_BITS * limb as i32)
}

pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent.clamp(-1000, 1000) + 1023) as u64) << 52)
}

/// The sums under the names that all have. Masks cancel for those alone.
pub fn total<'a>(mut all: impl Iterator<Item = &'a Scalars>) -> Scalars {
    let first = all.next().cloned().unwrap_or_default();
    all.fold(first, |mut sums, next| {
        sums.retain(|name, sum| {
            let add =
                |limbs: &Limbs| *sum = std::array::from_fn(|at| sum[at].wrapping_add(limbs[at]));
            next.get(name).map(add).is_some()
        });
        sums
    })
}

#[test]
fn sums_keep_every_digit_across_a_wide_range() {
    let values = [1e40, 0.1, -1e40, 3e-25];
    let all = values.map(|value| {
        Scalars::from([("a".into(), split(value).unwrap()), (value.to_string(), [1; 8])])
    });
    let sums = total(all.iter());
    assert_eq!((sums.len(), join(&sums["a"]), join(&all[3]["a"])), (1, 0.1, 3e-25));
    assert_eq!([f64::NAN, 1e49].map(split), [None; 2]);
}
