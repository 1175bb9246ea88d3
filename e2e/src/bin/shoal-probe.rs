//! An elastic program that checks itself, and misbehaves on request.
//!
//! Each step sums a fixed batch of samples, shared out among the ranks. After every change of
//! membership the running total must be that of each sample counted once.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use rustix::time::{ClockId, clock_gettime};
use shoal_collective::{Error, Op, World};

const BATCH: u64 = 60;

#[derive(Parser)]
struct Arguments {
    /// Finish once this file exists
    #[arg(long, default_value = "finish")]
    until: PathBuf,
    #[arg(long, default_value_t = 5)]
    step_ms: u64,
    /// The size of the gradient and of the state, in numbers
    #[arg(long, default_value_t = 20_000)]
    len: usize,
    /// Give each rank a checkpoint of its own, and check those too
    #[arg(long)]
    locals: bool,
    /// Finish after this step
    #[arg(long, default_value_t = u64::MAX)]
    steps: u64,
    /// What the last rank does in step 5
    #[arg(long)]
    fault: Option<Fault>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Fault {
    Crash,
    ExitCleanly,
    Hang,
    Mismatch,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    shoal_collective::run(|world| train(world, &arguments))?;
    Ok(())
}

fn train(world: &mut World, arguments: &Arguments) -> Result<(), Error> {
    let (done, saved) = world.load_checkpoint();
    let mut state = saved.map_or_else(|| vec![0u64; arguments.len], bytemuck::pod_collect_to_vec);
    // A call outside any step must not upset recovery.
    let (rank, size) = (world.rank() as u64, world.allgather(&[0u8])?.len() as u64);
    let mut gradient = world.empty::<u64>(arguments.len + 1)?;
    if let Some(local) = world.load_local().filter(|_| arguments.locals) {
        let [owner, step]: [u64; 2] = bytemuck::pod_read_unaligned(local);
        assert!(owner == rank && step <= done, "wrong state of rank {rank}'s own");
        world.print(format_args!("rank {rank} has its own state, {} steps old", done - step));
    } else if arguments.locals && done > 0 {
        world.print(format_args!("rank {rank} has no state of its own"));
    }
    for step in done + 1..=arguments.steps {
        let (began, samples) = (seconds(), (step - 1) * BATCH);
        assert!(
            state.len() == arguments.len
                && state.iter().all(|&total| total == samples * (samples + 1) / 2),
            "wrong state in step {step}"
        );
        let own = (1..=BATCH).filter(|sample| sample % size == rank).map(|sample| samples + sample);
        gradient.fill(own.sum());
        gradient[0] = arguments.until.exists().into();
        std::thread::sleep(Duration::from_millis(arguments.step_ms));
        match arguments.fault.filter(|_| step == 5 && rank + 1 == size) {
            Some(Fault::Crash) => return Err(Error::Invalid("a crash on request".into())),
            Some(Fault::ExitCleanly) => std::process::exit(0),
            Some(Fault::Hang) => loop {
                std::thread::park();
            },
            Some(Fault::Mismatch) => world.barrier()?,
            None => {}
        }
        let reduced = world.allreduce(&mut gradient, Op::Sum);
        let line = format!(
            "step {step} of {size} by {} from {began} to {}",
            std::process::id(),
            seconds()
        );
        world.print(format_args!("{line}{}", if reduced.is_ok() { "" } else { " lost" }));
        reduced?;
        if gradient[0] > 0 {
            break;
        }
        state.iter_mut().zip(&gradient[1..]).for_each(|(total, sum)| *total += sum);
        let own = [rank, step];
        let own = arguments.locals.then(|| bytemuck::bytes_of(&own));
        world.checkpoint_parts(&[bytemuck::cast_slice(&state)], own)?;
    }
    Ok(())
}

fn seconds() -> f64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}
