//! `shoal workload hierarchical`: a regression with a random intercept for each group, fitted by
//! maximum likelihood. It is the example of the parallel map, with a job for each group.
//!
//! Given the ratio of the two variances, the rest has a closed form. So the search is over that
//! ratio alone, and each try is one call of the map.

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::path::PathBuf;

use anyhow::ensure;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_collective::map::{Map, Pool, Ragged, run_pool};
use shoal_collective::{Error, World};
use unicode_normalization::UnicodeNormalization;

use crate::data::Table;

/// The range of the search, in the logarithm of the groups' variance over the residuals'.
const LOG_RATIOS: (f64, f64) = (-25.0, 20.0);
const MOST_PREDICTORS: usize = 200;

/// Fit a regression with a random intercept for each group
#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV file, gzipped or not [default: 200 groups made up from y = 1 + 2x]
    #[arg(long, value_name = "FILE", requires_all = ["response", "group"])]
    data: Option<PathBuf>,
    /// The column to predict, by name or by number from 1
    #[arg(long, value_name = "COLUMN", requires = "data")]
    response: Option<String>,
    /// The column that says which group a row is in
    #[arg(long, value_name = "COLUMN", requires = "data")]
    group: Option<String>,
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', requires = "data")]
    predictors: Vec<String>,
}

struct Fit {
    log_likelihood: f64,
    /// The intercept, then the slopes.
    coefficients: Vec<f64>,
    residual_variance: f64,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut names = arguments.predictors.clone();
    let table = match (&arguments.data, &arguments.response, &arguments.group) {
        (Some(path), Some(response), Some(group)) => Table::read_columns(
            path,
            group,
            &[&names[..], std::slice::from_ref(response)].concat(),
        )?,
        _ => {
            names.push("x".into());
            made_up()
        }
    };
    ensure!(names.len() <= MOST_PREDICTORS, "there may be at most {MOST_PREDICTORS} predictors");
    // Each row is 1, the predictors and the response. Taking the first row off keeps sums small.
    let (mut groups, origin) = (BTreeMap::<_, Vec<f64>>::new(), table.row(0));
    for (row, group) in table.labels.iter().enumerate() {
        let moved = table.row(row).iter().zip(origin).map(|(&value, &origin)| value - origin);
        groups.entry(group).or_default().extend([1.0].into_iter().chain(moved));
    }
    ensure!(
        (2..table.rows()).contains(&groups.len()),
        "it takes two groups or more, and a group with two rows"
    );
    let mut folded = BTreeMap::new();
    for name in groups.keys() {
        if let Some(other) = folded.insert(name.nfkc().collect::<String>().to_lowercase(), name) {
            anyhow::bail!(
                "the groups {other:?} and {name:?} may be one; write them alike, or more unlike"
            );
        }
    }
    let data: Ragged = groups.values().collect();

    let response = arguments.response.as_deref().unwrap_or("y");
    let columns: Vec<_> = ["the intercept"]
        .into_iter()
        .chain(names.iter().map(|name| &**name))
        .chain([response])
        .collect();

    run_pool(&[("sums", weighted_sums)], |pool, world| {
        world.print(format_args!("{} rows in {} groups", table.rows(), groups.len()));
        let mut map = pool.map_rect("sums", &data);
        let mut fit_at =
            |log_ratio: f64| fit(pool, world, &mut map, log_ratio.exp(), &columns, table.rows());
        let log_ratio = maximise(|at| Ok(fit_at(at)?.log_likelihood))?;
        let Fit { log_likelihood, coefficients, residual_variance } = fit_at(log_ratio)?;
        let slopes = coefficients[1..].iter().chain(&[-1.0]);
        let shift: f64 = slopes.zip(origin).map(|(slope, &origin)| slope * origin).sum();
        let results = [
            ("log_likelihood".into(), log_likelihood),
            ("group_sd".into(), (residual_variance * log_ratio.exp()).sqrt()),
            ("residual_sd".into(), residual_variance.sqrt()),
            ("intercept".into(), coefficients[0] - shift),
        ];
        let slopes =
            names.iter().map(|name| format!("slope_{name}")).zip(coefficients[1..].to_vec());
        for (name, value) in results.into_iter().chain(slopes) {
            world.print(format_args!("{name} {value:.4}"));
            let _ = world.report(&name, value); // The log has those that the status has no room for.
        }
        Ok(())
    })?;
    Ok(())
}

/// One group's Zᵀ V⁻¹ Z, where Z is its rows and V = I + ratio · 11ᵀ, and then log |V|.
fn weighted_sums(shared: &[f64], _: &[f64], rows: &[f64]) -> Result<Vec<f64>, String> {
    let &[ratio, width] = shared else { return Err("it takes a ratio and a width".into()) };
    let (width, mut sums) = (width as usize, vec![0.0; (width * width) as usize]);
    for row in rows.chunks(width) {
        for (sums, a) in sums.chunks_mut(width).zip(row) {
            sums.iter_mut().zip(row).for_each(|(sum, b)| *sum += a * b);
        }
    }
    let (totals, determinant) = (sums[..width].to_vec(), 1.0 + ratio * sums[0]);
    for (sums, a) in sums.chunks_mut(width).zip(&totals) {
        sums.iter_mut().zip(&totals).for_each(|(sum, b)| *sum -= ratio / determinant * a * b);
    }
    sums.push(determinant.ln());
    Ok(sums)
}

fn fit(
    pool: &mut Pool,
    world: &mut World,
    map: &mut Map,
    ratio: f64,
    columns: &[&str],
    rows: usize,
) -> Result<Fit, Error> {
    let width = columns.len();
    let mut sums = vec![0.0; width * width + 1];
    for group in pool.call(world, map, &[ratio, width as f64], &Ragged::blank(map.jobs()))?.rows() {
        sums.iter_mut().zip(group).for_each(|(sum, part)| *sum += part);
    }
    // Gauss-Jordan leaves the coefficients in the last column, and the residuals' squares in its corner.
    let (last, before) = (width - 1, sums.clone());
    for pivot in 0..width {
        let row = sums[pivot * width..][..width].to_vec();
        if row[pivot] <= 1e-12 * before[pivot * width + pivot] {
            let name = columns[pivot];
            return Err(Error::Invalid(format!(
                "{name} is constant, or follows exactly from the other columns"
            )));
        }
        for (at, other) in sums.chunks_exact_mut(width).enumerate().filter(|_| pivot < last) {
            let factor = (other[pivot] - f64::from(at == pivot)) / row[pivot];
            other.iter_mut().zip(&row).for_each(|(value, by)| *value -= factor * by);
        }
    }
    let residual_variance = sums[last * width + last] / rows as f64;
    Ok(Fit {
        log_likelihood: -0.5
            * (rows as f64 * ((TAU * residual_variance).ln() + 1.0) + sums[width * width]),
        coefficients: (0..last).map(|row| sums[row * width + last]).collect(),
        residual_variance,
    })
}

/// Looks at each whole number in the range, and closes in on the best.
fn maximise(mut value: impl FnMut(f64) -> Result<f64, Error>) -> Result<f64, Error> {
    let mut best = (f64::MIN, 0.0);
    let mut consider = |best: &mut (f64, f64), at: f64| {
        value(at).map(|found| *best = if found > best.0 { (found, at) } else { *best })
    };
    (LOG_RATIOS.0 as i32..=LOG_RATIOS.1 as i32)
        .try_for_each(|at| consider(&mut best, at.into()))?;
    for reach in (1..=20).map(|halvings| 0.5f64.powi(halvings)) {
        [best.1 - reach, best.1 + reach].into_iter().try_for_each(|at| consider(&mut best, at))?;
    }
    Ok(best.1)
}

/// The groups' intercepts have a standard deviation of 0.5, and the residuals one of 1.
fn made_up() -> Table<f64> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut normal = || (0..12).map(|_| f64::from(random.random::<f32>())).sum::<f64>() - 6.0;
    let mut table = Table { width: 2, ..Table::default() };
    for group in 0..200 {
        let intercept = 1.0 + 0.5 * normal();
        for _ in 0..=group % 50 {
            let x = normal();
            table.features.extend([x, intercept + 2.0 * x + normal()]);
            table.labels.push(group.to_string());
        }
    }
    table
}
