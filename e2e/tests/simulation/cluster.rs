//! Pods, their links to the control plane, a planner, and the faults.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_control::{Machine, Outcome, PodFacts, Record, Roster};
use shoal_core::{Exit, Orders, PodReport, WorkerId, WorkerReport};

use crate::history::History;
use crate::worker::{Calls, STEPS, Surroundings, Worker};

const TICK: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Faults come during this many ticks, and the job must then finish.
const STORM: u32 = 600;

#[derive(Default)]
struct Pod {
    worker: Option<Worker>,
    /// The agent's view of that worker.
    report: Option<WorkerReport>,
    orders: Arc<Orders>,
    inbox: VecDeque<Arc<Orders>>,
    outbox: VecDeque<PodReport>,
    is_attached: bool,
    /// Until these ticks it reaches no control plane, and no peer.
    unheard_until: u32,
    cut_off_until: u32,
    is_dead: bool,
}

pub struct Cluster {
    random: ChaCha8Rng,
    tick: u32,
    now: Instant,
    machine: Machine,
    stored: Record,
    writing: Option<Record>,
    roster: Roster,
    /// A pod that is off the roster may run on.
    pods: BTreeMap<String, Pod>,
    standbys: u32,
    calls: Calls,
    history: History,
    names: u64,
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let (mut random, now) = (ChaCha8Rng::seed_from_u64(seed), Instant::now());
        let replicas = random.random_range(1..=4);
        let roster = Roster {
            settings: String::new(),
            replicas,
            min_replicas: random.random_range(1..=replicas),
            processes: 1,
            servers: 0,
            copies: 0,
            has_storage: random.random(),
            suspended: false,
            max_restarts: u32::MAX,
            heartbeat_timeout: TIMEOUT,
            restarts: 0,
            ended: false,
            ..Roster::default()
        };
        Self {
            machine: Machine::new(now, roster.clone(), Record::default()),
            standbys: random.random_range(0..2),
            random,
            tick: 0,
            now,
            stored: Record::default(),
            writing: None,
            roster,
            pods: BTreeMap::new(),
            calls: Calls::new(),
            history: History::default(),
            names: 0,
        }
    }

    /// The recoveries, and the times that the job went back to a durable checkpoint.
    pub fn run(mut self) -> (u32, u64) {
        while self.stored.ledger.outcome.is_none() {
            (self.tick, self.now) = (self.tick + 1, self.now + TICK);
            assert!(self.tick < 10 * STORM, "the job hangs: {:#?}", self.machine.view());
            // A failure after the last step fails the job, by design.
            if self.tick < STORM && self.is_training() && self.random.random_ratio(1, 20) {
                self.strike();
            }
            self.roster.suspended &= self.tick < STORM;
            self.plan();
            for name in self.pods.keys().cloned().collect::<Vec<_>>() {
                self.run_pod(&name);
            }
            self.control();
        }
        assert_eq!(
            (self.stored.ledger.outcome, self.machine.view().step),
            (Some(Outcome::Succeeded), STEPS)
        );
        (self.stored.ledger.recoveries, self.history.rollbacks)
    }

    fn is_training(&self) -> bool {
        !self.stored.orders.membership.finished
            && self.workers().all(|worker| worker.model().0 + 2 < STEPS)
    }

    fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.pods.values().filter_map(|pod| pod.worker.as_ref())
    }

    fn strike(&mut self) {
        let names: Vec<_> = self.roster.pods.keys().cloned().collect();
        let (random, tick) = (&mut self.random, self.tick);
        let Some(name) = names.get(random.random_range(0..names.len().max(1))) else {
            return self.roster.suspended = false;
        };
        let (pod, facts) =
            (self.pods.get_mut(name).unwrap(), self.roster.pods.get_mut(name).unwrap());
        let until = tick + random.random_range(1..120);
        match random.random_range(0..14) {
            0..=3 => pod.end_worker(false),
            4 => (pod.is_dead, pod.worker) = (true, None),
            5 | 6 => pod.unheard_until = until,
            7 => pod.cut_off_until = until,
            8 => (pod.unheard_until, pod.cut_off_until) = (until, until),
            // Kubernetes doubts a node that is only out of touch.
            9 => (pod.unheard_until, facts.doubted) = (until, true),
            10 => facts.leaving = true,
            11 => self.roster.replicas = random.random_range(self.roster.min_replicas..=5),
            12 => self.roster.suspended ^= true,
            _ => {
                // The last write may or may not have landed.
                if let Some(record) = self.writing.take().filter(|_| random.random()) {
                    self.store(record);
                }
                self.machine = Machine::new(self.now, self.roster.clone(), self.stored.clone());
                self.pods
                    .values_mut()
                    .for_each(|pod| (pod.is_attached, pod.outbox) = (false, VecDeque::new()));
            }
        }
    }

    fn plan(&mut self) {
        let (retired, count) = (self.machine.view().retired, self.roster.replicas + self.standbys);
        self.roster.pods.retain(|name, facts| {
            let pod = &self.pods[name];
            facts.leaving |= retired.contains(name) || facts.index >= count;
            facts.doubted = pod.is_dead || (facts.doubted && self.tick < pod.unheard_until);
            let is_gone = pod.worker.is_none() || self.stored.ledger.lost.contains(name);
            !(facts.leaving && is_gone && self.random.random_ratio(1, 10))
        });
        self.pods.retain(|name, pod| {
            self.roster.pods.contains_key(name)
                || (pod.worker.is_some() && self.random.random_ratio(99, 100))
        });
        for index in (0..count).filter(|_| !self.roster.suspended) {
            let is_filled =
                self.roster.pods.values().any(|facts| facts.index == index && !facts.leaving);
            if !is_filled && self.random.random_ratio(1, 5) {
                self.names += 1;
                let name = format!("pod-{}", self.names);
                self.roster
                    .pods
                    .insert(name.clone(), PodFacts { index, running: true, ..<_>::default() });
                self.pods.insert(name, Pod::default());
            }
        }
        self.machine.set_roster(self.now, self.roster.clone());
    }

    fn run_pod(&mut self, name: &str) {
        let living: HashSet<_> = self.workers().map(|worker| worker.id).collect();
        let (pod, random) = (self.pods.get_mut(name).unwrap(), &mut self.random);
        if pod.is_dead {
            return;
        }
        let (orders, is_dismissed) = (pod.orders.clone(), pod.orders.dismissed.contains(name));
        let is_launched =
            orders.elastic || orders.gang.as_ref().is_some_and(|gang| gang.pods.contains(name));
        let is_vacant = pod
            .report
            .as_ref()
            .is_none_or(|it| it.exit.as_ref().is_some_and(|exit| exit.attempt < orders.attempt));
        let is_leaving = self.roster.pods.get(name).is_none_or(|facts| facts.leaving);
        if is_launched
            && is_vacant
            && !(is_dismissed || is_leaving || orders.membership.finished)
            && random.random_ratio(1, 3)
        {
            self.names += 1;
            let (id, launched) = (WorkerId(self.names), orders.attempt);
            pod.worker = Some(Worker::new(id));
            pod.report = Some(WorkerReport {
                id,
                local_rank: 0,
                launched,
                joined: true,
                is_frozen: false,
                status: None,
                exit: None,
            });
        }
        if let Some((worker, report)) = pod.worker.as_mut().zip(pod.report.as_mut()) {
            if random.random_ratio(2, 3) {
                worker.advance(&mut Surroundings {
                    heard: &orders.membership,
                    is_dismissed,
                    is_cut_off: self.tick < pod.cut_off_until,
                    calls: &mut self.calls,
                    history: &mut self.history,
                    random,
                    is_dead: &|id| !living.contains(&id),
                });
            }
            report.status = Some(worker.status.clone());
            if worker.has_exited {
                pod.end_worker(true);
            }
        }
        if self.tick < pod.unheard_until {
            return;
        }
        if !std::mem::replace(&mut pod.is_attached, true) {
            self.machine.hear_remembered((*orders).clone());
            pod.inbox = [Arc::new(self.machine.orders().clone())].into();
        }
        let (revision, spare_address) = (orders.revision, ([10, 0, 0, 1], 2).into());
        pod.outbox.push_back(PodReport {
            revision,
            spare_address,
            leaving: false,
            workers: pod.report.iter().cloned().collect(),
        });
        // Messages keep their order, and each may be held up.
        while let Some(report) = pod.outbox.pop_front_if(|_| random.random_ratio(3, 4)) {
            self.machine.hear(self.now, name, 0, report);
        }
        while let Some(orders) = pod.inbox.pop_front_if(|_| random.random()) {
            pod.orders =
                if orders.revision >= pod.orders.revision { orders } else { pod.orders.clone() };
        }
    }

    fn control(&mut self) {
        if self.writing.is_none() {
            self.writing = self.machine.decide(self.now);
        }
        if let Some(record) = self.writing.take_if(|_| self.random.random()) {
            let orders = Arc::new(record.orders.clone());
            self.pods.values_mut().for_each(|pod| pod.inbox.push_back(orders.clone()));
            self.machine.commit(record.clone());
            self.store(record);
        }
    }

    fn store(&mut self, record: Record) {
        let (old, new) = (&self.stored.orders, &record.orders);
        if new.membership.started != old.membership.started {
            let holder_lives = self.pods.iter().any(|(name, pod)| {
                let holds =
                    pod.worker.as_ref().is_some_and(|worker| old.holders.contains_key(&worker.id));
                holds && self.roster.pods.contains_key(name) && !old.dismissed.contains(name)
            });
            let had_holder = new.holders.keys().any(|id| old.holders.contains_key(id));
            let members: Vec<_> = new.holders.keys().copied().collect();
            self.history.started(new.membership.started, &members, holder_lives, had_holder);
        }
        self.stored = record;
    }
}

impl Pod {
    fn end_worker(&mut self, success: bool) {
        if let Some((_, report)) = self.worker.take().zip(self.report.as_mut()) {
            let (attempt, reason) = (self.orders.attempt, "ended".into());
            (report.joined, report.exit) = (
                false,
                Some(Exit {
                    attempt,
                    success,
                    fatal: false,
                    cause: <_>::default(),
                    reason,
                    log: Vec::new(),
                }),
            );
        }
    }
}
