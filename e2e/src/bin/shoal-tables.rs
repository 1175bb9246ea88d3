//! A program with two embedding tables, which checks every row that it reads, bit for bit, against
//! a plain map that one process updates.
//!
//! Each gradient depends on the row that was read, and has so few digits that any order of summing
//! gives the same bits. So the check holds at any number of workers. Its model is the sum of all the
//! ids that it has seen, so a sample that is lost or counted twice shows too.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use clap::Parser;
use shoal_collective::{Error, Op, World};
use shoal_core::mix;
use shoal_embedding::{Figure, Init, Optimizer, Settings, Tables};

const FIRST: f32 = 0.25;
const RATE: f64 = 0.05;

#[derive(Parser)]
struct Arguments {
    /// Finish after this step, or once the file "finish" exists
    #[arg(long, default_value_t = u64::MAX)]
    steps: u64,
    #[arg(long, default_value_t = 2)]
    step_ms: u64,
    /// Steps between checkpoints
    #[arg(long, default_value_t = 1)]
    every: u64,
    #[arg(long, default_value_t = 0)]
    cache: usize,
    /// Steps to prefetch
    #[arg(long, default_value_t = 3)]
    ahead: u64,
    /// Ids are drawn from so many
    #[arg(long, default_value_t = 20_000)]
    ids: u64,
    #[arg(long, default_value_t = 300)]
    batch: u64,
    #[arg(long, default_value_t = 5)]
    dim: usize,
    /// Begin with so many rows in the first table
    #[arg(long, default_value_t = 0)]
    load: u64,
}

struct Oracle {
    settings: Settings,
    step: u64,
    sum: u64,
    /// The last step that pushed each id, the steps that have, and its values and state.
    rows: HashMap<u64, (u64, u32, Vec<f32>)>,
}

impl Oracle {
    fn known(&self, id: u64) -> Option<&(u64, u32, Vec<f32>)> {
        let is_fresh =
            |last: u64| self.settings.expire_after.is_none_or(|age| self.step - last < age.into());
        self.rows.get(&id).filter(|(last, ..)| is_fresh(*last))
    }

    fn stored(&self, id: u64) -> Option<&[f32]> {
        self.known(id)
            .filter(|it| it.1 >= self.settings.admit_after)
            .map(|it| &it.2[..self.settings.dim])
    }

    fn read(&self, ids: &[u64], insert: bool) -> Vec<f32> {
        let unseen = vec![
            if insert && self.settings.admit_after == 1 { FIRST } else { 0.0 };
            self.settings.dim
        ];
        ids.iter().flat_map(|&id| self.stored(id).unwrap_or(&unseen)).copied().collect()
    }

    fn advance(&mut self, ids: &[u64]) {
        let (Settings { dim, optimizer, admit_after, .. }, mut sums) =
            (self.settings.clone(), HashMap::new());
        for (&id, gradient) in
            ids.iter().zip(gradients(ids, &self.read(ids, true), self.step).chunks(dim))
        {
            sums.entry(id)
                .or_insert(vec![0.0; dim])
                .iter_mut()
                .zip(gradient)
                .for_each(|(sum, it)| *sum += it);
        }
        for (id, sum) in sums {
            let fresh = || (0, 0, [vec![FIRST; dim], vec![0.0; optimizer.state_len(dim)]].concat());
            let (_, seen, mut record) = self.known(id).cloned().unwrap_or_else(fresh);
            if seen + 1 >= admit_after {
                let (values, state) = record.split_at_mut(dim);
                optimizer.at(self.step + 1, RATE).apply(values, state, &sum);
            }
            self.rows.insert(id, (self.step + 1, seen + 1, record));
        }
        self.sum += sum_of(ids);
        self.step += 1;
    }
}

fn sum_of(ids: &[u64]) -> u64 {
    ids.iter().map(|id| id >> 40).sum()
}

fn gradients(ids: &[u64], rows: &[f32], step: u64) -> Vec<f32> {
    let noise = |at: usize| (mix(ids[at * ids.len() / rows.len()] ^ step) % 64) as f32 - 32.0;
    rows.iter().enumerate().map(|(at, value)| ((value * 64.0).round() + noise(at)) / 64.0).collect()
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let mut oracles = Vec::new();
    shoal_embedding::run(|world, tables| train(world, tables, &arguments, &mut oracles))?;
    Ok(())
}

/// `oracles` last from one entry to the next, since a long run takes long to replay.
fn train(
    world: &mut World,
    tables: &Tables,
    arguments: &Arguments,
    oracles: &mut Vec<Oracle>,
) -> Result<(), Error> {
    let Arguments { dim, every, cache, ahead, .. } = *arguments;
    let init = Init::Constant { value: FIRST };
    let plain = Settings { init, ..Settings::new("plain", dim, Optimizer::ADAM) };
    let picky = Settings {
        init,
        admit_after: 2,
        expire_after: Some(9),
        ..Settings::new("picky/é", 3, Optimizer::ADAGRAD)
    };
    // Low ranks come far more often than high ones.
    let batch = |step: u64| -> Vec<u64> {
        let rank = |at: u64| {
            (arguments.ids as f64).powf(mix(step << 24 | at) as f64 / u64::MAX as f64) as u64
        };
        (0..arguments.batch).map(|at| mix(rank(at))).collect()
    };
    let (rank, size) = (world.rank(), world.size());
    let share =
        |step: u64| -> Vec<u64> { batch(step).into_iter().skip(rank).step_by(size).collect() };
    let (first, mut pairs) = (world.version() * every, Vec::new());
    if oracles.is_empty() || oracles.iter().any(|oracle| oracle.step > first) {
        let fresh = |settings| Oracle { settings, step: 0, sum: 0, rows: HashMap::new() };
        *oracles = [plain, picky].map(fresh).into();
    }
    for oracle in oracles {
        let mut table = tables.open(oracle.settings.clone(), cache)?;
        table.rate = RATE;
        (oracle.step..first).for_each(|step| oracle.advance(&batch(step)));
        pairs.push((table, oracle));
    }
    let mut sum = world.load_checkpoint().1.map_or(0, bytemuck::pod_read_unaligned::<u64>);
    if arguments.load > 0 && first == 0 {
        // They are ids that no batch has.
        for start in (0..arguments.load).step_by(10_000) {
            let ids: Vec<_> =
                (start..arguments.load.min(start + 10_000)).map(|rank| mix(!rank)).collect();
            pairs[0].0.load(&ids, &vec![FIRST; ids.len() * dim])?;
        }
    }
    world.print(format_args!("from step {first} on {} workers", world.size()));
    let mut unshared = 0;
    for step in first..arguments.steps {
        let ids = share(step);
        for (table, oracle) in &mut pairs {
            table.prefetch(&share(step + ahead))?;
            let rows = table.lookup(&ids, true)?;
            assert!(rows.floats() == oracle.read(&ids, true), "wrong rows at step {step}");
            table.push(&ids, &gradients(&ids, rows.floats(), step))?;
            table.step()?;
            oracle.advance(&batch(step));
        }
        unshared += sum_of(&ids);
        std::thread::sleep(Duration::from_millis(arguments.step_ms));
        if (step + 1) % every == 0 {
            let mut sums = [std::mem::take(&mut unshared), Path::new("finish").exists().into()];
            world.allreduce(&mut sums, Op::Sum)?;
            sum += sums[0];
            assert_eq!(sum, pairs[0].1.sum, "wrong model at step {step}");
            world.checkpoint(&sum.to_ne_bytes())?;
            if sums[1] > 0 {
                break;
            }
        }
    }
    for ((table, oracle), loaded) in pairs.iter().zip([arguments.load, 0]) {
        let figures = table.figures();
        let [hits, misses, swaps] = [
            figures[Figure::DeviceHits] + figures[Figure::HostHits],
            figures[Figure::Misses],
            figures[Figure::Swaps],
        ];
        let ids: Vec<_> = (0..arguments.ids.min(100_000)).map(mix).collect();
        for ids in ids.chunks(5000) {
            assert!(
                table.lookup(ids, false)?.floats() == oracle.read(ids, false),
                "wrong rows at the end"
            );
        }
        let stored = oracle.rows.keys().filter(|&&id| oracle.stored(id).is_some()).count() as u64;
        assert_eq!(table.count()?, stored + loaded, "wrong number of rows");
        world.print(format_args!(
            "{} is right after step {}: {hits} hits, {misses} misses, {swaps} swaps",
            oracle.settings, oracle.step
        ));
    }
    Ok(())
}
