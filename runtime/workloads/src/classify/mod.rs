//! `shoal workload classify`: a small data-parallel network, and the example of the Rust API.
//!
//! A step's samples depend only on the seed and the step, so the model comes out the same, within
//! rounding, whichever workers were there.

pub mod client;
mod network;
mod samples;

use std::path::PathBuf;
use std::time::Duration;

use shoal_collective::training::Plan;
use shoal_collective::{Error, Op, World};

use self::network::Network;
use self::samples::Samples;
use crate::arguments::{positive, up_to};

/// Train a small network to classify rows of numbers
#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV or IDX file, gzipped or not [default: the UCI handwritten digits]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// For CSV, the label's column, by name or by number from 1 [default: the one named label,
    /// target or class, else the last]. For IDX, the label file [default: the data's name with
    /// "labels" for "images"]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    label: Option<String>,
    /// Rows to measure accuracy on [default: every fifth row of the data, held out]
    #[arg(long, value_name = "FILE", requires = "data")]
    test: Option<PathBuf>,
    /// Like --label, for the test file [default: the same column, or by name for IDX]
    #[arg(long, value_name = "COLUMN", requires = "test")]
    test_label: Option<String>,
    /// Passes over the data
    #[arg(long, default_value_t = 30, value_parser = up_to(1 << 30))]
    epochs: usize,
    /// Rows in a step, over all workers
    #[arg(long, default_value_t = 128, value_parser = up_to(1 << 30))]
    batch_size: usize,
    /// Units in the hidden layer
    #[arg(long, default_value_t = 128, value_parser = up_to(1 << 16))]
    hidden: usize,
    /// Adam's learning rate at the first step. It falls evenly to zero
    #[arg(long, default_value_t = 0.01, value_parser = positive)]
    learning_rate: f32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Pause in every step, to make a job slow enough to watch
    #[arg(long, default_value_t = 0, value_name = "MS")]
    pause_ms: u64,
    /// Have every worker print each step that it begins
    #[arg(long)]
    log_steps: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (train, test) = samples::load(arguments)?;
    shoal_collective::run(|world| fit(world, arguments, &train, &test))?;
    Ok(())
}

/// Entered again after each change of membership.
fn fit(
    world: &mut World,
    arguments: &Arguments,
    train: &Samples,
    test: &Samples,
) -> Result<(), Error> {
    let Arguments { epochs, batch_size, hidden, learning_rate, seed, .. } = *arguments;
    let mut network = Network::new(train.width(), hidden, train.classes, seed);
    let (done, state) = world.load_checkpoint();
    if let Some(state) = state {
        network.load(state)?;
    }
    if world.rank() == 0 {
        if done == 0 {
            world.print(format_args!("train: {}\ntest: {}", train.summary, test.summary));
        }
        world.print(format_args!("training on {} workers from step {done}", world.size()));
    }
    // The loss rides behind the gradient, so that a step needs only one allreduce.
    let mut sums = world.empty::<f32>(network.parameters() + 1)?;
    let plan = Plan {
        rows: Some(train.rows() as u64),
        batch: batch_size as u64,
        seed,
        shuffle: true,
        epochs: Some(epochs as u64),
        steps: None,
    };
    let (steps, header) = (plan.total_steps(), network.header()?);
    for step in done..steps {
        if arguments.log_steps {
            world.print(format_args!("step {} on {} workers", step + 1, world.size()));
        }
        let rows = plan.rows_at(0, step, 0..plan.batch_len(step));
        let rows: &Vec<_> = &rows.map(|row| row as usize).collect();
        let (loss, gradient) = sums.split_last_mut().expect("it is never empty");
        *loss = network.gradient(train, share(world, rows), gradient);
        std::thread::sleep(Duration::from_millis(arguments.pause_ms));
        world.allreduce(&mut sums, Op::Sum)?;

        let (loss, gradient) = sums.split_last().expect("it is never empty");
        let loss = f64::from(*loss) / rows.len() as f64;
        if !loss.is_finite() {
            return Err(Error::Invalid(format!("the loss is {loss}; lower --learning-rate")));
        }
        let rate = learning_rate * (1.0 - step as f32 / steps as f32);
        network.update(gradient, rows.len(), rate, step as usize + 1);
        world.report("loss", loss)?;
        if (step + 1).is_multiple_of(plan.steps_per_pass()) {
            let accuracy = evaluate(world, &network, test)?;
            if world.rank() == 0 {
                world.print(format_args!(
                    "pass {} of {epochs}: loss {loss:.4}, accuracy {accuracy:.4}",
                    (step + 1) / plan.steps_per_pass()
                ));
            }
        }
        world.checkpoint_parts(&[&header, network.state()], None)?;
    }
    let mut digest = flate2::Crc::new();
    digest.update(network.state());
    let (accuracy, rows, digest) = (evaluate(world, &network, test)?, test.rows(), digest.sum());
    if world.rank() == 0 {
        world.print(format_args!(
            "accuracy {accuracy:.4} on {rows} held-out rows; model {digest:08x}"
        ));
    }
    Ok(())
}

fn evaluate(world: &mut World, network: &Network, test: &Samples) -> Result<f64, Error> {
    let rows: Vec<_> = (0..test.rows()).collect();
    let mut correct = [network.correct(test, share(world, &rows))];
    world.allreduce(&mut correct, Op::Sum)?;
    let accuracy = correct[0] as f64 / rows.len() as f64;
    world.report("accuracy", accuracy).map(|()| accuracy)
}

fn share<'a>(world: &World, rows: &'a [usize]) -> &'a [usize] {
    let start = |rank: usize| rows.len() * rank / world.size();
    &rows[start(world.rank())..start(world.rank() + 1)]
}
