//! `shoal workload recommend`: matrix factorisation, and the example of embedding tables in Rust.
//!
//! A user's or an item's row is a bias and then its factors. A rating is predicted as the mean, plus
//! both biases, plus the product of the factors.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use shoal_collective::training::Plan;
use shoal_collective::{Error, Op, World};
use shoal_core::{digest, mix};
use shoal_embedding::{Init, Optimizer, Settings, Table, Tables};

use crate::arguments::{positive, up_to};
use crate::data;

/// How many steps ahead rows are fetched, given a cache.
const AHEAD: u64 = 4;

/// Learn users' ratings of items, in embedding tables
#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV file, gzipped or not, of which every fifth row is held out [default: made-up ratings]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The users' column, by name or by number from 1, or the first of several. Ids may be any text
    #[arg(long, value_name = "COLUMN", default_value = "user*|1")]
    user: String,
    #[arg(long, value_name = "COLUMN", default_value = "item*|movie*|product*|2")]
    item: String,
    #[arg(long, value_name = "COLUMN", default_value = "rating*|3")]
    rating: String,
    /// Factors for each user and item
    #[arg(long, default_value_t = 32, value_parser = up_to(4096))]
    dim: usize,
    #[arg(long, default_value_t = 20, value_parser = up_to(1 << 30))]
    epochs: usize,
    /// Ratings in a step, over all workers
    #[arg(long, default_value_t = 2048, value_parser = up_to(1 << 24))]
    batch_size: usize,
    /// Adagrad's
    #[arg(long, default_value_t = 0.1, value_parser = positive)]
    learning_rate: f32,
    /// The weight of the rows' squares in the loss
    #[arg(long, default_value_t = 0.12, value_parser = positive)]
    l2: f32,
    /// Rows that each worker caches of each table, if there are servers
    #[arg(long, default_value_t = 0, value_name = "ROWS")]
    cache_rows: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Pause in every step, to make a job slow enough to watch
    #[arg(long, default_value_t = 0, value_name = "MS")]
    pause_ms: u64,
}

#[derive(Clone, Copy)]
struct Rating {
    /// The user's and the item's.
    ids: [u64; 2],
    value: f32,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let all =
        arguments.data.as_ref().map_or_else(|| Ok(made_up()), |path| read(path, arguments))?;
    ensure!(all.len() > 1, "it takes two ratings or more");
    let mut parts = [Vec::new(), Vec::new()];
    all.iter().enumerate().for_each(|(row, rating)| parts[usize::from(row % 5 == 0)].push(*rating));
    let mean =
        parts[0].iter().map(|rating| f64::from(rating.value)).sum::<f64>() / parts[0].len() as f64;
    parts.iter_mut().flatten().for_each(|rating| rating.value -= mean as f32);
    let mark =
        all.iter().fold(0, |mark, it| digest((mark, it.ids, it.value.to_bits()))).to_le_bytes();
    shoal_embedding::run(|world, tables| {
        if world.load_checkpoint().1.is_some_and(|saved| saved != mark) {
            return Err(Error::Invalid("the checkpoint was made from other ratings".into()));
        }
        world.report("mean", mean)?;
        fit(world, tables, arguments, &parts, &mark)
    })?;
    Ok(())
}

/// Entered again after each change of membership.
fn fit(
    world: &mut World,
    tables: &Tables,
    arguments: &Arguments,
    [train, test]: &[Vec<Rating>; 2],
    mark: &[u8],
) -> Result<(), Error> {
    let Arguments { dim, epochs, batch_size, learning_rate, l2, cache_rows, seed, .. } = *arguments;
    let open = |name| {
        let init = Init::Normal { mean: 0.0, std: 0.05 };
        let mut table = tables.open(
            Settings { init, seed, ..Settings::new(name, 1 + dim, Optimizer::ADAGRAD) },
            cache_rows,
        )?;
        table.rate = learning_rate.into();
        Ok::<_, Error>(table)
    };
    let both = [open("users")?, open("items")?];
    let plan = Plan {
        rows: Some(train.len() as u64),
        batch: batch_size as u64,
        seed,
        shuffle: true,
        epochs: Some(epochs as u64),
        steps: None,
    };
    let (rank, size) = (world.rank() as u64, world.size() as u64);
    let share = |step: u64| -> Vec<Rating> {
        let places = plan.pieces(step, rank, size, plan.batch).into_iter();
        places
            .flat_map(|places| plan.rows_at(0, step, places))
            .map(|row| train[row as usize])
            .collect()
    };
    for step in world.version()..plan.total_steps() {
        if cache_rows > 0 {
            let ids = ids(&share(step + AHEAD));
            tables.prefetch(&[0, 1].map(|side| both[side].query(&ids[side])))?;
        }
        let ratings = share(step);
        let (ids, (rows, errors)) = (ids(&ratings), predict(tables, &both, &ratings, true)?);
        for side in [0, 1] {
            let pairs =
                rows[side].floats().chunks(1 + dim).zip(rows[1 - side].floats().chunks(1 + dim));
            let mut gradients = Vec::new();
            for ((own, other), error) in pairs.zip(&errors) {
                gradients.extend(
                    own.iter()
                        .zip([1.0].iter().chain(&other[1..]))
                        .map(|(own, other)| error * other + l2 * own),
                );
            }
            both[side].push(&ids[side], &gradients)?;
        }
        std::thread::sleep(Duration::from_millis(arguments.pause_ms));
        world.report("loss", root_mean_square(world, &errors)?.powi(2))?;
        tables.step(&[&both[0], &both[1]], 1.0)?;
        world.checkpoint(mark)?;
        if (step + 1).is_multiple_of(plan.steps_per_pass()) {
            let rmse = evaluate(world, tables, &both, test)?;
            if rank == 0 {
                world.print(format_args!(
                    "pass {} of {epochs}: rmse {rmse:.6}",
                    (step + 1) / plan.steps_per_pass()
                ));
            }
        }
    }
    let rmse = evaluate(world, tables, &both, test)?;
    if rank == 0 {
        let (users, items) = (both[0].count()?, both[1].count()?);
        world.print(format_args!(
            "rmse {rmse:.9} on {} held-out ratings; {users} users, {items} items",
            test.len()
        ));
    }
    Ok(())
}

fn ids(ratings: &[Rating]) -> [Vec<u64>; 2] {
    [0, 1].map(|side| ratings.iter().map(|rating| rating.ids[side]).collect())
}

/// The users' and the items' rows, and each prediction's error.
fn predict(
    tables: &Tables,
    both: &[Table; 2],
    ratings: &[Rating],
    insert: bool,
) -> Result<(Vec<shoal_embedding::Buffer>, Vec<f32>), Error> {
    let (ids, width) = (ids(ratings), both[0].settings().dim);
    let rows = tables.lookup(&[0, 1].map(|side| both[side].query(&ids[side])), insert)?;
    let error = |((user, item), rating): ((&[f32], &[f32]), &Rating)| {
        user[0] + item[0] + user[1..].iter().zip(&item[1..]).map(|(a, b)| a * b).sum::<f32>()
            - rating.value
    };
    let errors = rows[0]
        .floats()
        .chunks(width)
        .zip(rows[1].floats().chunks(width))
        .zip(ratings)
        .map(error)
        .collect();
    Ok((rows, errors))
}

fn evaluate(
    world: &World,
    tables: &Tables,
    both: &[Table; 2],
    test: &[Rating],
) -> Result<f64, Error> {
    let mut errors = Vec::new();
    for ratings in test.chunks(8192).skip(world.rank()).step_by(world.size()) {
        errors.extend(predict(tables, both, ratings, false)?.1);
    }
    let rmse = root_mean_square(world, &errors)?;
    world.report("rmse", rmse).map(|()| rmse)
}

fn root_mean_square(world: &World, errors: &[f32]) -> Result<f64, Error> {
    let mut sums =
        [errors.iter().map(|&error| f64::from(error).powi(2)).sum(), errors.len() as f64];
    world.allreduce(&mut sums, Op::Sum).map(|()| (sums[0] / sums[1]).sqrt())
}

fn read(
    path: &std::path::Path,
    Arguments { user, item, rating, .. }: &Arguments,
) -> anyhow::Result<Vec<Rating>> {
    let [users, items] = [user, item]
        .map(|column| data::Table::read_columns(path, column, std::slice::from_ref(rating)));
    // A number is its own id, so that an export can be read without Shoal.
    let id = |text: &String| {
        text.strip_suffix(".0").unwrap_or(text).parse().unwrap_or_else(|_| digest(text))
    };
    let (users, items) = (users?, items?);
    ensure!(
        users.label != items.label,
        "users and items are both {}; use --user and --item",
        users.label
    );
    let ratings =
        users.names.first().map_or(rating.rsplit('|').next().unwrap_or_default(), |name| name);
    println!("users from {}, items from {} and ratings from {ratings:?}", users.label, items.label);
    let rating = |((user, item), &value)| Rating { ids: [id(user), id(item)], value: value as f32 };
    Ok(users.labels.iter().zip(&items.labels).zip(&users.features).map(rating).collect())
}

/// A thousand users and as many items, with two factors each. The noise is about 0.29.
fn made_up() -> Vec<Rating> {
    let uniform = |key: u64| (mix(key) >> 40) as f32 / (1 << 24) as f32 - 0.5;
    let rating = |row: u64| {
        let ids = [mix(2 * row + 1) % 1000, mix(2 * row + 2) % 1000];
        let [user, item] = [0, 1].map(|side| {
            [1, 2, 3].map(|factor| uniform(ids[side] << 8 | (side as u64) << 4 | factor))
        });
        Rating {
            ids,
            value: 3.0
                + user[0]
                + item[0]
                + 6.0 * (user[1] * item[1] + user[2] * item[2])
                + uniform(!row),
        }
    };
    (0..100_000).map(rating).collect()
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn columns_are_found_by_their_names_or_else_by_their_places() {
        let defaults = Arguments::augment_args(Command::new("it")).get_matches_from(["it"]);
        let defaults = Arguments::from_arg_matches(&defaults).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let first = |text: &str| {
            std::fs::write(&file, text).unwrap();
            read(file.path(), &defaults).map(|all| (all[0].ids, all[0].value))
        };
        for text in ["7\t9\t4.5\t881\n", "Rating;movieId;userId\n4,5;9.0;7\n", "a,b,c\n7,9,4.5\n"] {
            assert_eq!(first(text).unwrap(), ([7, 9], 4.5));
        }
        assert!(first("uid,rating,iid\n7,4.5,9\n").is_err() && first("a,user,c\n7,9,4\n").is_err());
    }
}
