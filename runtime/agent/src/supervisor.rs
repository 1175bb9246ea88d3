//! Brings the pod's processes into line with the newest orders, whenever either changes.

use std::net::{IpAddr, SocketAddr};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::Signal;
use shoal_core::env::{self, Launch, PodSettings, Sharing};
use shoal_core::{Orders, PodReport, Role, WorkerId, WorkerReport, torchrun};
use shoal_member::uplink::{self, Heard};
use shoal_proto::{Notice, Welcome};
use shoal_transport::{Key, random_u64};
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::door::{self, Knock};
use crate::worker::Worker;
use crate::{POWER_CUT, process};

const TICK: Duration = Duration::from_millis(100);
/// How long a dead worker's report waits for its last lines.
const LAST_WORDS: Duration = Duration::from_millis(200);
const FORWARDED: [Signal; 4] = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

struct Supervisor {
    pod: PodSettings,
    ip: IpAddr,
    command: Vec<String>,
    door: String,
    /// By local rank.
    slots: Vec<Option<Worker>>,
    /// Holds a free port for the next attempt's rendezvous.
    spare: TcpSocket,
    orders: Arc<Orders>,
    connected: bool,
    leaving: bool,
    notices: watch::Sender<Notice>,
    /// Collected workers whose output is still being read.
    endings: JoinSet<(WorkerId, ExitStatus)>,
    /// The output of workers that have left their slots.
    last_output: JoinSet<()>,
    ticked: Instant,
}

pub async fn run(command: Vec<String>) -> anyhow::Result<u8> {
    let mut signals = listen_for_signals()?;
    let (pod, key) = (PodSettings::from_env()?, env::read::<Key>(env::KEY)?);
    let ip: IpAddr = env::read(env::POD_IP)?;
    let (knock, mut knocks) = mpsc::channel(64);
    let welcome = Welcome {
        refusal: String::new(),
        key: key.expose(),
        ip: ip.to_string(),
        host: if pod.sharing == Sharing::Job { 0 } else { random_u64() },
        encrypt: pod.encrypt,
        heartbeat_timeout_ms: pod.heartbeat_timeout.as_millis() as u64,
    };
    let processes = if torchrun::is_launcher(&command) { 1 } else { pod.processes };
    let mut supervisor = Supervisor {
        door: door::open(welcome, knock).context("cannot open the workers' socket")?,
        slots: (0..processes).map(|_| None).collect(),
        spare: spare_port(ip)?,
        orders: Arc::default(),
        connected: false,
        leaving: false,
        notices: watch::Sender::new(Notice { membership: Some(<_>::default()), dismissed: false }),
        endings: JoinSet::new(),
        last_output: JoinSet::new(),
        ticked: Instant::now(),
        pod: pod.clone(),
        ip,
        command,
    };
    let reports = watch::Sender::new(supervisor.report()?);
    let mut heard =
        uplink::spawn(pod.clone(), &key, pod.control.public_key.parse()?, reports.subscribe());
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut outage = Outage::default();
    while !supervisor.is_done() {
        let mut urgent = false;
        tokio::select! {
            Ok(()) = heard.changed() => supervisor.hear(&heard.borrow_and_update()),
            Some((id, knock)) = knocks.recv() => urgent = supervisor.answer(id, knock),
            Some(ended) = supervisor.endings.join_next() => supervisor.ended(ended?),
            Some(signal) = signals.recv() => match signal {
                POWER_CUT => return Ok(1),
                signal => supervisor.take(signal),
            },
            _ = ticks.tick() => {
                supervisor.tick();
                outage.note(&pod, &heard.borrow());
            }
        }
        supervisor.converge()?;
        let report = supervisor.report()?;
        reports.send_if_modified(|old| {
            urgent |= old.without_progress() != report.without_progress();
            *old = report;
            urgent
        });
    }
    Ok(supervisor.finish().await)
}

impl Supervisor {
    fn hear(&mut self, heard: &Heard) {
        (self.orders, self.connected) = (heard.orders.clone(), heard.connected);
        let membership = Some((&self.orders.membership).into());
        let notice = Notice { membership, dismissed: self.is_dismissed() };
        self.notices.send_if_modified(|old| std::mem::replace(old, notice) != *old);
    }

    fn answer(&mut self, id: WorkerId, knock: Knock) -> bool {
        let worker = self.slots.iter_mut().flatten().find(|worker| worker.report.id == id);
        match (knock, worker) {
            (Knock::Hello(as_guest, answer), worker) => {
                let _ = answer.send(match worker.filter(|worker| worker.pid.is_some()) {
                    None => Err("it belongs to an earlier attempt"),
                    Some(worker) if worker.admitted && !as_guest => Err(
                        "its worker has joined already. Each process that Shoal starts may join \
                         once, so start it without torchrun or another launcher",
                    ),
                    Some(worker) => {
                        worker.admitted |= !as_guest;
                        Ok(self.notices.subscribe())
                    }
                });
            }
            (Knock::Status(status), Some(worker)) => return worker.hear(*status),
            (Knock::Gone, Some(worker)) => worker.has_left(),
            (_, None) => {}
        }
        false
    }

    fn take(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => self.collect(),
            Signal::TERM | Signal::INT => self.leaving = true,
            signal => self.slots.iter().flatten().for_each(|worker| worker.signal(signal)),
        }
    }

    fn collect(&mut self) {
        while let Some((pid, status)) = process::reap() {
            let Some(worker) = self.slots.iter_mut().flatten().find(|w| w.pid == Some(pid)) else {
                continue;
            };
            worker.collected();
            let (id, tail) = (worker.report.id, worker.tail.clone());
            self.endings.spawn(async move {
                tail.drain(LAST_WORDS).await;
                (id, status)
            });
        }
        // Whatever is left escaped its worker's process group, and may hold its ports and devices.
        if self.slots.iter().flatten().all(|worker| worker.pid.is_none()) {
            process::kill_descendants(&[]);
        }
    }

    fn ended(&mut self, (id, status): (WorkerId, ExitStatus)) {
        let Some(at) =
            self.slots.iter().position(|s| s.as_ref().is_some_and(|w| w.report.id == id))
        else {
            return;
        };
        match &mut self.slots[at] {
            Some(worker) if !worker.is_retired() => worker.ended(status, self.orders.attempt),
            _ => self.vacate(at),
        }
    }

    fn vacate(&mut self, slot: usize) {
        if let Some(Worker { tail, .. }) = self.slots[slot].take() {
            self.last_output.spawn(async move { tail.drain(Duration::MAX).await });
        }
        while self.last_output.try_join_next().is_some() {}
    }

    fn tick(&mut self) {
        let now = Instant::now();
        let stalled =
            now > std::mem::replace(&mut self.ticked, now) + self.pod.heartbeat_timeout / 2;
        for worker in self.slots.iter_mut().flatten().filter(|worker| worker.pid.is_some()) {
            if stalled {
                worker.excuse(now);
            }
            worker.police(now, &self.pod, self.leaving);
        }
    }

    fn converge(&mut self) -> anyhow::Result<()> {
        let (orders, dismissed) = (self.orders.clone(), self.is_dismissed());
        let in_gang = orders.gang.as_ref().is_some_and(|gang| gang.pods.contains(&self.pod.pod));
        // A server belongs to no gang, and the job's last checkpoint needs it.
        let is_server = self.pod.role == Role::Server;
        let is_elastic = orders.elastic || (is_server && orders.revision > 0);
        let is_ending = orders.closing || orders.membership.finished;
        let winding_up = orders.ended || dismissed || self.leaving || (is_ending && !is_server);
        for slot in 0..self.slots.len() {
            let Some(worker) = &mut self.slots[slot] else { continue };
            let WorkerReport { launched, status, exit, .. } = &worker.report;
            let outdated = !is_elastic && (!in_gang || *launched < orders.attempt);
            if let Some(exit) = exit {
                if !winding_up && (outdated || (is_elastic && exit.attempt < orders.attempt)) {
                    self.vacate(slot);
                }
            } else if orders.ended || outdated || (winding_up && status.is_none()) {
                worker.terminate();
            } else if self.leaving && !self.connected {
                worker.terminate(); // Nobody is there to arrange a handover.
            } else if dismissed {
                worker.retire();
            }
        }
        let still_stopping = self.slots.iter().flatten().any(Worker::is_retired);
        if winding_up || orders.paused || !(is_elastic || (in_gang && !still_stopping)) {
            return Ok(());
        }
        for slot in 0..self.slots.len() {
            if self.slots[slot].is_none() {
                self.slots[slot] = Some(self.start(slot as u32)?);
            }
        }
        Ok(())
    }

    fn start(&mut self, local_rank: u32) -> anyhow::Result<Worker> {
        let (pod, orders, id) = (&self.pod, &self.orders, WorkerId(random_u64()));
        let spare = self.spare.local_addr()?;
        let master = orders.gang.as_ref().map_or(spare, |gang| gang.master);
        if master == spare {
            self.spare = spare_port(self.ip)?;
        }
        let error_file = format!("{}/error-{}-{local_rank}.json", pod.scratch, pod.pod);
        let stack_file = format!("{}/stack-{}-{local_rank}.txt", pod.scratch, pod.pod);
        let _ = [&error_file, &stack_file].map(std::fs::remove_file);
        // If the volume is full or read-only, only a program that uses the folder needs to know.
        if pod.role == Role::Worker {
            let _ = std::fs::create_dir_all(&pod.output_dir);
        }
        let launch = Launch {
            id,
            local_rank,
            replicas: orders.replicas,
            restart_count: orders.launches.saturating_sub(1),
            master,
            agent_socket: &self.door,
            error_file: &error_file,
            stack_file: &stack_file,
        };
        let neighbours = pod.processes * if self.ip.is_loopback() { orders.replicas } else { 1 };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let defaults = env::worker_defaults((cores / neighbours.max(1) as usize).max(1), self.ip);

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_remove(env::KEY).envs(env::worker_env(pod, &launch));
        command.envs(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        let prefix = if self.slots.len() > 1 { format!("[{local_rank}] ") } else { String::new() };
        let launched = orders.attempt;
        let report = WorkerReport {
            id,
            local_rank,
            launched,
            joined: false,
            is_frozen: false,
            status: None,
            exit: None,
        };
        Ok(Worker::start(report, command, &prefix, stack_file))
    }

    fn report(&self) -> anyhow::Result<PodReport> {
        Ok(PodReport {
            revision: self.orders.revision,
            spare_address: self.spare.local_addr()?,
            leaving: self.leaving,
            workers: self.slots.iter().flatten().map(|worker| worker.report.clone()).collect(),
        })
    }

    fn is_dismissed(&self) -> bool {
        self.orders.dismissed.contains(&self.pod.pod)
    }

    fn is_done(&self) -> bool {
        let idle = self.slots.iter().flatten().all(|worker| worker.report.exit.is_some());
        // After the last step, the control plane still has to hear how the program ended.
        let released = self.leaving && !(self.connected && self.orders.membership.finished);
        idle && (self.orders.ended || self.is_dismissed() || released)
    }

    async fn finish(mut self) -> u8 {
        let is_surplus = self.orders.ended || (1..=self.pod.index).contains(&self.orders.replicas);
        let keeps_place = std::env::var_os(env::KEEPS_PLACE).is_some() && !is_surplus;
        let mut code = if keeps_place { env::REPLACE_ME } else { 0 };
        for slot in 0..self.slots.len() {
            let exit = self.slots[slot].as_ref().and_then(|worker| worker.report.exit.as_ref());
            if let Some(exit) = exit.filter(|exit| !exit.success && self.orders.ended) {
                eprintln!("shoal: process {slot} {}", exit.reason);
                code = 1;
            }
            self.vacate(slot);
        }
        // With every writer gone the output must end, however slowly the log is read.
        process::kill_descendants(&[]);
        self.last_output.join_all().await;
        code
    }
}

/// Says in the pod's log when the control plane has been out of reach for a whole timeout.
#[derive(Default)]
struct Outage {
    since: Option<Instant>,
    told: bool,
}

impl Outage {
    fn note(&mut self, pod: &PodSettings, heard: &Heard) {
        let Some(trouble) = &heard.trouble else { return *self = Self::default() };
        let lasting = self.since.get_or_insert_with(Instant::now).elapsed() > pod.heartbeat_timeout;
        if lasting && !std::mem::replace(&mut self.told, true) {
            let line = format!(
                "shoal: cannot reach the control plane at {}: {trouble}",
                pod.control.address
            );
            tokio::task::spawn_blocking(move || eprintln!("{line}"));
        }
    }
}

fn spare_port(ip: IpAddr) -> anyhow::Result<TcpSocket> {
    let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind(SocketAddr::new(ip, 0)).with_context(|| format!("cannot bind a port on {ip}"))?;
    Ok(socket)
}

fn listen_for_signals() -> anyhow::Result<mpsc::Receiver<Signal>> {
    let (sender, receiver) = mpsc::channel(1);
    for kind in [Signal::CHILD, Signal::TERM, Signal::INT, POWER_CUT].into_iter().chain(FORWARDED) {
        let (mut stream, sender) = (signal(SignalKind::from_raw(kind.as_raw()))?, sender.clone());
        tokio::spawn(async move {
            while stream.recv().await.is_some() && sender.send(kind).await.is_ok() {}
        });
    }
    Ok(receiver)
}
