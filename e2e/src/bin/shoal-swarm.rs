//! Plays the agents and workers of a job whose pods never start, on the agent's own uplink.
//!
//! It takes one pod's variables from its environment, and the pods' names as arguments.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use shoal_core::env::{self, PodSettings};
use shoal_core::{
    Contact, Epoch, Exit, MemoryAddress, Orders, PodReport, Synced, WorkerId, WorkerReport,
    WorkerStatus,
};
use shoal_member::uplink;
use shoal_transport::{Key, random_u64};
use tokio::sync::{mpsc, watch};

#[derive(Parser)]
struct Arguments {
    /// Kill so many workers in turn, and print the seconds until all the others knew of a new epoch
    #[arg(long, default_value_t = 0)]
    deaths: usize,
    /// Seconds for which to stand idle first
    #[arg(long, default_value_t = 0)]
    idle: u64,
    /// Send reports that each call for a decision, as fast as they are taken and for ever
    #[arg(long)]
    flood: bool,
    pods: Vec<String>,
}

/// What an agent has just heard.
#[derive(Clone, Copy, Default, PartialEq)]
struct Standing {
    epoch: Epoch,
    has_started: bool,
    members: usize,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { deaths, idle, flood, pods } = Arguments::parse();
    let (settings, key) = (PodSettings::from_env()?, env::read::<Key>(env::KEY)?);
    let ((tell, mut news), mut agents) = (mpsc::unbounded_channel(), Vec::new());
    for (number, pod) in pods.into_iter().enumerate() {
        let spare_address =
            ((0x0a00_0000 + number as u32).to_be_bytes(), random_u64() as u16).into();
        let report = Arc::new(watch::Sender::new(PodReport {
            revision: 0,
            spare_address,
            leaving: false,
            workers: Vec::new(),
        }));
        let mut heard = uplink::spawn(
            PodSettings { pod, ..settings.clone() },
            &key,
            settings.control.public_key.parse()?,
            report.subscribe(),
        );
        let tell = tell.clone();
        agents.push((report.clone(), heard.clone()));
        tokio::spawn(async move {
            while heard.changed().await.is_ok() {
                let orders = heard.borrow_and_update().orders.clone();
                let membership = &orders.membership;
                let (epoch, members) = (membership.epoch, membership.members.len());
                let _ = tell.send((
                    number,
                    Standing { epoch, members, has_started: membership.started == epoch },
                ));
                report.send_modify(|report| obey(report, &orders));
            }
        });
    }
    let (size, mut standings) = (agents.len(), vec![Standing::default(); agents.len()]);
    let mut until_all = async |holds: &dyn Fn(Standing) -> bool| {
        let mut left = standings.iter().filter(|&&it| !holds(it)).count();
        while left > 0 {
            let (number, new) = news.recv().await.expect("a sender is kept");
            left = left + usize::from(!holds(new))
                - usize::from(!holds(std::mem::replace(&mut standings[number], new)));
        }
        standings[0].epoch
    };
    let is_whole = |it: Standing| it.has_started && it.members == size;
    until_all(&is_whole).await;
    println!("started");
    if flood {
        return overwhelm(&Vec::from_iter(agents.into_iter().map(|it| it.0))).await;
    }
    tokio::time::sleep(Duration::from_secs(idle)).await;
    for victim in (0..deaths).map(|_| &agents[random_u64() as usize % size]) {
        let epoch = until_all(&is_whole).await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        let died = Instant::now();
        let attempt = victim.1.borrow().orders.attempt;
        victim.0.send_modify(|report| {
            let (worker, reason) = (&mut report.workers[0], "was killed".into());
            worker.status.iter_mut().for_each(|status| status.step += 1);
            let exit = Exit {
                attempt,
                success: false,
                fatal: false,
                cause: <_>::default(),
                reason,
                log: Vec::new(),
            };
            (worker.joined, worker.exit) = (false, Some(exit));
        });
        until_all(&|it| it.epoch > epoch).await;
        println!("{}", died.elapsed().as_secs_f64());
    }
    Ok(())
}

fn obey(report: &mut PodReport, orders: &Orders) {
    report.revision = orders.revision;
    report
        .workers
        .retain(|worker| worker.exit.as_ref().is_none_or(|exit| exit.attempt >= orders.attempt));
    if report.workers.is_empty() && orders.gang.is_some() {
        let memory = MemoryAddress { host: random_u64(), pid: 9, fd: 9 };
        let status = Some(WorkerStatus::new(Contact { address: report.spare_address, memory }));
        let (id, launched) = (WorkerId(random_u64()), orders.attempt);
        report.workers.push(WorkerReport {
            id,
            local_rank: 0,
            launched,
            joined: true,
            is_frozen: false,
            status,
            exit: None,
        });
    }
    for status in report.workers.iter_mut().filter_map(|worker| worker.status.as_mut()) {
        status.synced = Synced { epoch: orders.membership.epoch, step: status.step, begun: 0 };
        status.heard_abort = orders.membership.aborted;
    }
}

async fn overwhelm(agents: &[Arc<watch::Sender<PodReport>>]) -> anyhow::Result<()> {
    loop {
        for agent in agents {
            agent.send_modify(|report| report.spare_address.set_port(random_u64() as u16));
        }
        tokio::task::yield_now().await;
    }
}
