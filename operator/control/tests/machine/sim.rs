//! A job with one worker in each pod. The tests play the agents and workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use shoal_control::{Machine, PodFacts, Record, Roster};
use shoal_core::{Broken, Contact, Epoch, Exit, MemoryAddress, Orders, PodReport, Synced};
use shoal_core::{WorkerId, WorkerReport, WorkerStatus};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const BEAT: Duration = Duration::from_millis(100);

pub struct Sim {
    pub machine: Machine,
    pub record: Record,
    pub roster: Roster,
    pub reports: BTreeMap<String, PodReport>,
    /// Pods that send nothing.
    pub silent: BTreeSet<String>,
    pub now: Instant,
    pub writes: u32,
    ids: u64,
}

impl Sim {
    pub fn new(replicas: u32, min_replicas: u32) -> Self {
        let roster = Roster {
            settings: String::new(),
            replicas,
            min_replicas,
            processes: 1,
            servers: 0,
            copies: 0,
            has_storage: false,
            suspended: false,
            max_restarts: 3,
            heartbeat_timeout: TIMEOUT,
            restarts: 0,
            ended: false,
            ..Roster::default()
        };
        let (now, record) = (Instant::now(), Record::default());
        let machine = Machine::new(now, roster.clone(), record.clone());
        Self {
            machine,
            record,
            roster,
            reports: BTreeMap::new(),
            silent: BTreeSet::new(),
            now,
            writes: 0,
            ids: 0,
        }
    }

    /// An unchanged program, running in pods named a, b, c and so on.
    pub fn gang(replicas: u32, min_replicas: u32) -> Self {
        let mut sim = Self::new(replicas, min_replicas);
        let names: Vec<_> =
            (0..replicas).map(|index| char::from(b'a' + index as u8).to_string()).collect();
        names.iter().zip(0..).for_each(|(name, index)| sim.add_pod(name, index));
        sim.settle();
        names.iter().for_each(|name| sim.launch(name));
        sim.settle();
        sim
    }

    /// An elastic program at step 10 of epoch 1, long after the control plane started.
    pub fn elastic(replicas: u32, min_replicas: u32) -> Self {
        let mut sim = Self::gang(replicas, min_replicas);
        sim.reports.clone().keys().for_each(|pod| sim.join(pod));
        sim.start(0);
        sim.reach(10);
        sim.wait(2 * TIMEOUT);
        sim
    }

    pub fn add_pod(&mut self, name: &str, index: u32) {
        self.roster
            .pods
            .insert(name.into(), PodFacts { index, running: true, ..PodFacts::default() });
        let spare_address = ([10, 0, 0, index as u8], 1000).into();
        self.reports.insert(
            name.into(),
            PodReport { revision: 0, spare_address, leaving: false, workers: vec![] },
        );
    }

    pub fn remove_pod(&mut self, name: &str) {
        self.hang_up(name);
        self.roster.pods.remove(name);
    }

    pub fn facts(&mut self, pod: &str) -> &mut PodFacts {
        self.roster.pods.get_mut(pod).unwrap()
    }

    pub fn hang_up(&mut self, pod: &str) {
        self.silent.insert(pod.into());
        self.machine.hang_up(pod, 0);
    }

    pub fn launch(&mut self, pod: &str) {
        self.ids += 1;
        let (id, launched) = (WorkerId(self.ids), self.orders().attempt);
        let worker = WorkerReport {
            id,
            local_rank: 0,
            launched,
            joined: false,
            is_frozen: false,
            status: None,
            exit: None,
        };
        self.reports.get_mut(pod).unwrap().workers = vec![worker];
    }

    pub fn stop(&mut self, pod: &str) {
        self.reports.get_mut(pod).unwrap().workers.clear();
    }

    pub fn join(&mut self, pod: &str) {
        let address = self.reports[pod].spare_address;
        let status = WorkerStatus::new(Contact {
            address,
            memory: MemoryAddress { host: 0, pid: 0, fd: 0 },
        });
        let worker = self.worker(pod);
        (worker.joined, worker.status) = (true, Some(status));
    }

    pub fn restart(&mut self, pod: &str) {
        self.launch(pod);
        self.join(pod);
        self.settle();
    }

    pub fn exit(&mut self, pod: &str, code: i32) {
        let (attempt, reason) = (self.orders().attempt, format!("exited with code {code}"));
        let worker = self.worker(pod);
        worker.joined = false;
        worker.exit = Some(Exit {
            attempt,
            success: code == 0,
            fatal: code == 127,
            cause: shoal_core::Cause::of_code(code),
            reason,
            log: vec![],
        });
    }

    pub fn accuse(&mut self, accuser: &str, epoch: Epoch, accused: &str) {
        let suspect = Some(self.worker(accused).id);
        self.status(accuser).broken = Some(Broken { epoch, suspect });
    }

    /// Every member takes the state of `step`.
    pub fn start(&mut self, step: u64) {
        self.settle();
        self.members().chars().for_each(|pod| self.sync(&pod.to_string(), step));
        self.settle();
    }

    pub fn sync(&mut self, pod: &str, step: u64) {
        let epoch = self.epoch();
        let status = self.status(pod);
        (status.synced, status.step) = (Synced { epoch, step, begun: 0 }, step);
        status.useful = Duration::ZERO;
    }

    pub fn reach(&mut self, step: u64) {
        self.members().chars().for_each(|pod| self.status(&pod.to_string()).step = step);
        self.settle();
    }

    pub fn worker(&mut self, pod: &str) -> &mut WorkerReport {
        &mut self.reports.get_mut(pod).unwrap().workers[0]
    }

    pub fn status(&mut self, pod: &str) -> &mut WorkerStatus {
        self.worker(pod).status.as_mut().unwrap()
    }

    /// Delivers heartbeats and stores decisions until there are no more.
    pub fn settle(&mut self) {
        self.machine.set_roster(self.now, self.roster.clone());
        for _ in 0..20 {
            for (pod, report) in
                self.reports.iter_mut().filter(|(pod, _)| !self.silent.contains(*pod))
            {
                report.revision = self.record.orders.revision;
                for status in report.workers.iter_mut().filter_map(|worker| worker.status.as_mut())
                {
                    status.heard_abort = self.record.orders.membership.aborted;
                }
                self.machine.hear(self.now, pod, 0, report.clone());
            }
            let Some(record) = self.machine.decide(self.now) else { return };
            self.record = Record::decode(&record.encode()).unwrap();
            self.machine.commit(record);
            self.writes += 1;
        }
        panic!("the machine never settles: {:#?}", self.record);
    }

    pub fn wait(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f32(BEAT).round() as u32 {
            self.now += BEAT;
            self.settle();
        }
    }

    /// A new control plane, which finds `record` in its store.
    pub fn reboot(&mut self, record: Record) {
        self.machine = Machine::new(self.now, self.roster.clone(), record);
    }

    pub fn orders(&self) -> &Orders {
        &self.record.orders
    }

    pub fn epoch(&self) -> Epoch {
        self.orders().membership.epoch
    }

    pub fn members(&self) -> String {
        self.orders().membership.members.iter().map(|member| &*member.pod).collect()
    }

    pub fn dismissed(&self) -> String {
        self.orders().dismissed.iter().cloned().collect()
    }

    pub fn is_live(&self, epoch: u64) -> bool {
        self.orders().membership.is_live(Epoch(epoch))
    }
}
