//! One job's membership, as a pure function of what was heard and the time.
//!
//! [`Machine::decide`] proposes the next [`Record`]. It takes effect only when the driver has
//! stored it and called [`Machine::commit`].

mod epochs;
mod failures;
mod forming;
mod gang;
mod goodput;
mod liveness;
mod servers;
mod stopping;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use shoal_core::{Metrics, Orders, PodReport, Role, WorkerReport, WorkerStatus, limits};

use crate::{Outcome, Pace, PodFacts, Record, Roster, View, Waiting};

/// How long a job that could start with `minReplicas` waits for the rest of its pods.
const GATHER: Duration = Duration::from_secs(5);

pub struct Machine {
    roster: Roster,
    record: Record,
    links: BTreeMap<String, Link>,
    /// The newest orders that any agent remembers, until the first commit.
    remembered: Option<Orders>,
    committed: bool,
    listening: bool,
    /// Numbers the reports, so that failures can be put in order.
    reports: u64,
    liveness: liveness::Liveness,
    /// Since when there have been enough pods or workers to start, though not all.
    enough_since: Option<Instant>,
    waiting: Option<Waiting>,
    /// When the last started epoch did, if this control plane saw that.
    started_at: Option<Instant>,
    /// From then to its last final step.
    useful: Duration,
    /// When the last failure was counted, if this control plane saw that or is still pausing for it.
    failed_at: Option<Instant>,
}

/// What has been heard from one pod.
struct Link {
    report: Option<PodReport>,
    /// The stream that is open now.
    stream: Option<u64>,
    heard: Instant,
    /// The attempt in which the pod appeared.
    born: u64,
    /// The number of the first report, of those since, that showed a failure.
    failed: Option<u64>,
}

/// A pod on the roster.
#[derive(Clone, Copy)]
struct Pod<'a> {
    name: &'a String,
    facts: &'a PodFacts,
    link: &'a Link,
}

impl Machine {
    pub fn new(now: Instant, roster: Roster, record: Record) -> Self {
        let mut machine = Self {
            liveness: liveness::Liveness::new(now, roster.heartbeat_timeout),
            roster: roster.clone(),
            failed_at: record.orders.paused.then_some(now),
            record,
            links: BTreeMap::new(),
            remembered: None,
            committed: false,
            listening: true,
            reports: 0,
            enough_since: None,
            waiting: None,
            started_at: None,
            useful: Duration::ZERO,
        };
        machine.set_roster(now, roster);
        machine
    }

    pub fn set_roster(&mut self, now: Instant, roster: Roster) {
        self.links.retain(|name, link| link.stream.is_some() || roster.pods.contains_key(name));
        for name in roster.pods.keys() {
            self.link(now, name);
        }
        self.roster = roster;
    }

    /// Takes a heartbeat. True if it may change a decision.
    pub fn hear(&mut self, now: Instant, pod: &str, stream: u64, report: PodReport) -> bool {
        self.reports += 1;
        let number = self.reports;
        let link = self.link(now, pod);
        if link.stream > Some(stream) {
            return false;
        }
        let failed =
            report.workers.iter().any(|w| w.exit.as_ref().is_some_and(|exit| !exit.success));
        link.failed = failed.then(|| link.failed.unwrap_or(number));
        link.heard = now;
        let is_news = link
            .report
            .as_ref()
            .is_none_or(|old| old.without_progress() != report.without_progress());
        link.report = Some(report);
        link.stream.replace(stream) != Some(stream) || is_news
    }

    pub fn hear_remembered(&mut self, orders: Orders) {
        let known = self.remembered.as_ref().unwrap_or(&self.record.orders);
        if !self.committed && orders.revision > known.revision {
            self.remembered = Some(orders);
        }
    }

    pub fn hang_up(&mut self, pod: &str, stream: u64) {
        if let Some(link) = self.links.get_mut(pod).filter(|link| link.stream == Some(stream)) {
            link.stream = None;
            if !self.roster.pods.contains_key(pod) {
                self.links.remove(pod);
            }
        }
    }

    /// The record to store next, if anything has to change.
    pub fn decide(&mut self, now: Instant) -> Option<Record> {
        let silent = self.silent_pods(now);
        self.note_useful_time();
        self.listening = self.is_still_listening(now) && !self.roster.ended;
        if self.listening {
            self.waiting = self.liveness.in_doubt.then_some(Waiting::Heartbeats);
            return None;
        }
        let mut next = self.record.clone();
        if let Some(orders) = &self.remembered {
            next.orders = orders.clone();
        }
        next.orders.ended |= self.roster.ended;
        next.orders.paused &= self.pause_end().is_some_and(|end| now < end);
        next.ledger.restarts = next.ledger.restarts.max(self.roster.restarts);
        next.ledger.recoveries = next.ledger.recoveries.max(self.roster.recoveries);
        next.ledger.lost_steps = next.ledger.lost_steps.max(self.roster.lost_steps);
        let mut draft = Draft {
            step: self.step(),
            gathered: self.enough_since.is_some_and(|since| now >= since + GATHER),
            machine: self,
            next,
            enough: false,
            waiting: None,
        };
        draft.advance(&silent);
        let Draft { mut next, enough, waiting, step, .. } = draft;
        self.enough_since = enough.then(|| self.enough_since.unwrap_or(now));
        let is_held_up = matches!(waiting, Some(Waiting::Workers { .. }))
            || (waiting.is_none() && !next.orders.elastic);
        let backoff = (next.orders.paused && is_held_up)
            .then_some(Waiting::Backoff(next.ledger.backoff_seconds));
        self.waiting =
            backoff.or(waiting).or(self.liveness.in_doubt.then_some(Waiting::Heartbeats));
        if next == self.record {
            return None;
        }
        next.orders.revision += 1;
        (next.ledger.step, next.ledger.metrics) = (step, self.metrics());
        next.ledger.note = self.note();
        Some(next)
    }

    /// Makes a stored record the current one.
    pub fn commit(&mut self, record: Record) {
        if record.orders.membership.started != self.record.orders.membership.started {
            (self.started_at, self.useful) = (Some(self.now()), Duration::ZERO);
        }
        if record.ledger.counted_attempt != self.record.ledger.counted_attempt {
            self.failed_at = Some(self.now());
        }
        (self.record, self.remembered, self.committed) = (record, None, true);
    }

    pub fn orders(&self) -> &Orders {
        &self.record.orders
    }

    pub fn view(&self) -> View {
        let Record { orders, ledger } = &self.record;
        let names = |keep: &dyn Fn(Pod<'_>) -> bool| {
            self.all_pods().filter(|&pod| keep(pod)).map(|pod| pod.name.clone()).collect()
        };
        let at_work = |worker: &WorkerReport| match orders.elastic {
            true => worker.joined && orders.holders.contains_key(&worker.id),
            false => orders.gang.is_some() && worker.exit.as_ref().is_none_or(|exit| exit.success),
        };
        let ready =
            self.pods().filter(|pod| pod.stays(orders) && pod.workers().iter().any(at_work));
        let members: std::collections::HashSet<_> =
            orders.membership.members.iter().map(|member| member.id).collect();
        let stands_by = |w: &WorkerReport| w.joined && !at_work(w) && !members.contains(&w.id);
        let standing_by = self.pods().filter(|pod| {
            pod.stays(orders) && !pod.workers().is_empty() && pod.workers().iter().all(stands_by)
        });
        let workers = self.pods().flat_map(Pod::workers).filter(|w| members.contains(&w.id));
        let mut savings = workers.filter_map(|worker| Some(&worker.status.as_ref()?.saving));
        let troubled = savings.find(|saving| saving.trouble.is_some());
        View {
            standing_by: standing_by.count() as u32,
            goodput: self.goodput(),
            storage_trouble: troubled.and_then(|saving| saving.trouble.clone()),
            ledger: ledger.clone(),
            launched: orders.launches > 0,
            listening: self.listening,
            epoch: orders.membership.epoch,
            waiting: troubled
                .filter(|it| it.is_blocking)
                .map(|_| Waiting::Storage)
                .or(self.waiting.clone())
                .or_else(|| self.waiting_for_servers()),
            tables: self.table_view(),
            ready: ready.count() as u32,
            step: self.step(),
            metrics: self.metrics(),
            note: self.note(),
            retired: names(&|pod| !pod.is_crashed(orders) && !pod.stays(orders)),
            connected: names(&|pod| pod.is_connected()),
            holding: names(&|pod| {
                orders.elastic && pod.stays(orders) && pod.workers().iter().any(at_work)
            }),
            is_paused: orders.paused,
            pace: self.pace(),
        }
    }

    fn pace(&self) -> Option<Pace> {
        let members = &self.record.orders.membership.members;
        let workers = self.pods().flat_map(Pod::workers).filter(|worker| worker.joined);
        let shares: HashMap<_, _> =
            workers.filter_map(|w| Some((w.id, w.status.as_ref()?.in_collectives))).collect();
        let shares = members.iter().map(|it| shares.get(&it.id).copied().map(f64::from));
        let shares: Vec<_> = shares.collect::<Option<_>>()?;
        let (slowest_rank, &least) = shares.iter().enumerate().min_by(|a, b| a.1.total_cmp(b.1))?;
        Some(Pace { mean: shares.iter().sum::<f64>() / shares.len() as f64, slowest_rank, least })
    }

    /// The last final step. It falls only when the job has had to start again.
    fn step(&self) -> u64 {
        let started = self.remembered.as_ref().unwrap_or(&self.record.orders).membership.started;
        // News that an earlier epoch had finished can come after the next has started.
        let current = self.statuses().filter(|it| it.synced.epoch == started || it.finished);
        current.map(|status| status.step).fold(self.record.ledger.step, u64::max)
    }

    /// Each name's value from the lowest rank that reports it. JSON has no NaN or infinity.
    fn metrics(&self) -> Metrics {
        let mut pods: Vec<_> = self.pods().filter(|pod| pod.stays(&self.record.orders)).collect();
        pods.sort_by_key(|pod| pod.facts.index);
        let statuses = pods.iter().flat_map(|pod| pod.workers()).filter_map(|w| w.status.as_ref());
        let mut merged = Metrics::new();
        let sources = statuses.map(|status| &status.metrics).chain([&self.record.ledger.metrics]);
        for (name, &value) in sources.flatten() {
            if merged.len() < limits::METRICS && !merged.contains_key(name) {
                merged.insert(name.clone(), value);
            }
        }
        merged.retain(|_, value| value.is_finite());
        merged
    }

    /// The word of a member that has come furthest.
    fn note(&self) -> String {
        let noted = self.statuses().filter(|status| !status.note.is_empty());
        let newest = noted.max_by_key(|status| (status.synced.epoch, status.finished, status.step));
        newest.map_or(&self.record.ledger.note, |status| &status.note).clone()
    }

    fn statuses(&self) -> impl Iterator<Item = &WorkerStatus> {
        self.pods().flat_map(Pod::workers).filter_map(|worker| worker.status.as_ref())
    }

    /// The workers' pods.
    fn pods(&self) -> impl Iterator<Item = Pod<'_>> + Clone {
        self.all_pods().filter(|pod| pod.facts.role == Role::Worker)
    }

    fn all_pods(&self) -> impl Iterator<Item = Pod<'_>> + Clone {
        // Both are in the order of their names, and every pod on the roster has a link.
        let mut links = self.links.iter();
        self.roster.pods.iter().filter_map(move |(name, facts)| {
            Some(Pod { name, facts, link: links.find(|it| it.0 == name)?.1 })
        })
    }

    fn link(&mut self, now: Instant, pod: &str) -> &mut Link {
        let born = self.record.orders.attempt;
        let new = || Link { report: None, stream: None, heard: now, born, failed: None };
        self.links.entry(pod.into()).or_insert_with(new)
    }
}

impl<'a> Pod<'a> {
    fn workers(self) -> &'a [WorkerReport] {
        self.link.report.as_ref().map_or(&[], |report| &report.workers)
    }

    fn is_connected(self) -> bool {
        self.link.stream.is_some()
    }

    fn is_leaving(self) -> bool {
        self.facts.leaving || self.link.report.as_ref().is_some_and(|report| report.leaving)
    }

    /// It has crashed, and that has yet to be counted.
    fn is_crashed(self, orders: &Orders) -> bool {
        self.facts.crash.is_some() && !orders.dismissed.contains(self.name)
    }

    /// It has a future in the job.
    fn stays(self, orders: &Orders) -> bool {
        !self.is_leaving() && self.facts.crash.is_none() && !orders.dismissed.contains(self.name)
    }
}

/// One decision in the making.
struct Draft<'a> {
    machine: &'a Machine,
    next: Record,
    step: u64,
    /// The time to wait for more than `minReplicas` has passed.
    gathered: bool,
    /// That wait is under way.
    enough: bool,
    waiting: Option<Waiting>,
}

impl Draft<'_> {
    fn advance(&mut self, silent: &[String]) {
        if self.next.orders.ended {
            return;
        }
        let (machine, orders) = (self.machine, &mut self.next.orders);
        orders.dismissed.retain(|pod| machine.roster.pods.contains_key(pod));
        self.next.ledger.lost.retain(|pod| machine.roster.pods.contains_key(pod));
        orders.elastic |= machine.statuses().next().is_some();
        let timeout = machine.roster.heartbeat_timeout.as_secs();
        for pod in silent {
            self.expel(pod, format!("sent no heartbeat for {timeout} s"));
        }
        self.note_checkpoints();
        self.list_servers();
        self.next.orders.membership.settings.clone_from(&self.machine.roster.settings);
        if machine.roster.expired
            && !self.next.orders.closing
            && !self.next.orders.membership.finished
        {
            self.close(Outcome::Expired);
        }
        if self.next.orders.elastic {
            self.advance_epochs();
        } else if machine.roster.suspended {
            self.dismiss_everyone();
        } else {
            self.advance_gang();
        }
        self.next.orders.replicas = machine.roster.replicas;
    }

    /// Whether to start with `have` of `want` pods or workers, when `least` would do.
    fn has_gathered(&mut self, have: u32, least: u32, want: u32) -> bool {
        self.enough = (least..want).contains(&have);
        have >= want || (self.enough && self.gathered)
    }
}
