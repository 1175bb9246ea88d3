//! `shoal workload fl-client`: the same network as a federated client, and the example of that API.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use shoal_collective::{StoredType, Tensor};
use shoal_core::{env, mix};
use shoal_federated::{Client, Credentials, Kind, Task, Weights};

use super::network::Network;
use super::samples::{self, Samples};
use crate::arguments::up_to;

const BATCH: usize = 16;

/// Be a client of an FLInstance, with a share of the UCI handwritten digits
///
/// It takes "epochs" (1), "learningRate" (0.3) and "proximal_mu" from the instance's clientConfig.
#[derive(clap::Args)]
pub struct Arguments {
    /// The file that `shoal enroll` wrote [default: those of a client that the instance runs]
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    /// Which share of the rows it has, from 0
    #[arg(long, env = env::INDEX, default_value_t = 0)]
    share: usize,
    /// How many shares there are
    #[arg(long, env = env::CLIENTS, default_value_t = 1, value_parser = up_to(1 << 20))]
    shares: usize,
    /// Pause in every task, to make an instance slow enough to watch
    #[arg(long, default_value_t = 0, value_name = "MS")]
    pause_ms: u64,
}

pub fn run(Arguments { credentials, share, shares, pause_ms }: &Arguments) -> anyhow::Result<()> {
    let credentials =
        credentials.as_deref().map_or_else(Credentials::from_env, Credentials::read)?;
    ensure!(share < shares, "--share must be less than --shares");
    let (train, test) = samples::digits()?;
    let [mut train_rows, test_rows] =
        [&train, &test].map(|all| Vec::from_iter((*share..all.rows()).step_by(*shares)));
    let mut network = Network::new(train.width(), 64, train.classes, 0);
    let mut client = Client::new(credentials, Some(weights(&mut network)))?;
    while let Some(task) = client.next_task()? {
        for ((_, own), tensor) in network.layers().into_iter().zip(task.weights.tensors.values()) {
            ensure!(tensor.dtype == StoredType::F32, "the instance's model is not float32");
            bytemuck::cast_slice_mut(own).copy_from_slice(&tensor.data);
        }
        let accuracy = network.correct(&test, &test_rows) as f64 / test_rows.len().max(1) as f64;
        std::thread::sleep(Duration::from_millis(*pause_ms));
        match task.kind {
            Kind::Train | Kind::Retrain => {
                ensure!(!task.wants_gradients, "this client does not do FedMeta");
                train_rows.sort_by_key(|&row| mix(row as u64 ^ task.iteration << 32));
                let loss = fit(&mut network, &train, &train_rows, &task)?;
                client.submit(
                    &weights(&mut network),
                    train_rows.len() as u64,
                    &[("loss".into(), loss)].into(),
                )?;
            }
            Kind::Evaluate => drop(
                client.report(test_rows.len() as u64, &[("accuracy".into(), accuracy)].into())?,
            ),
            Kind::Final => println!(
                "the final model has accuracy {accuracy:.4} on {} rows here",
                test_rows.len()
            ),
        }
    }
    Ok(())
}

/// Returns the loss before it.
fn fit(
    network: &mut Network,
    samples: &Samples,
    rows: &[usize],
    task: &Task,
) -> anyhow::Result<f64> {
    let setting = |name: &str, default: f32| {
        let parsed = task.config.get(name).map_or(Ok(default), |text| text.parse());
        parsed.with_context(|| format!("clientConfig.{name} is not a number"))
    };
    let (epochs, rate, mu) =
        (setting("epochs", 1.0)?, setting("learningRate", 0.3)?, setting("proximal_mu", 0.0)?);
    let first: Vec<_> = network.layers().iter().flat_map(|(_, layer)| layer.to_vec()).collect();
    let mut gradient = vec![0.0; first.len()];
    let loss = network.gradient(samples, rows, &mut gradient) / rows.len().max(1) as f32;
    for rows in (0..epochs as usize).flat_map(|_| rows.chunks(BATCH)) {
        network.gradient(samples, rows, &mut gradient);
        let own = network.layers().into_iter().flat_map(|(_, layer)| layer);
        for ((weight, sum), first) in own.zip(&gradient).zip(&first) {
            *weight -= rate * (sum / rows.len() as f32 + mu * (*weight - first));
        }
    }
    Ok(loss.into())
}

fn weights(network: &mut Network) -> Weights {
    let tensor = |(name, (shape, layer)): (&str, (_, &mut [f32]))| {
        (
            name.into(),
            Tensor {
                dtype: StoredType::F32,
                shape,
                data: bytemuck::cast_slice(layer).to_vec().into(),
            },
        )
    };
    Weights {
        tensors: ["0", "1"].into_iter().zip(network.layers()).map(tensor).collect(),
        ..Weights::default()
    }
}
