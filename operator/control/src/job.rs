//! Drives one job's [`Machine`]: decide, store, and only then announce.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shoal_core::{Orders, PodReport};
use tokio::sync::{Notify, watch};
use tokio::time::timeout_at;

use crate::allowance::Allowance;
use crate::announced::Announced;
use crate::{Machine, Record, Roster, Store, StoreError, TableView, View, Waiting};

const RETRY: Duration = Duration::from_millis(200);

const LONG: Duration = Duration::from_millis(1);

pub struct Job {
    uid: String,
    state: Mutex<State>,
    wake: Notify,
    /// Empty until the record is loaded, and again once the job is forgotten.
    pub(crate) orders: watch::Sender<Option<Announced>>,
    pub(crate) allowance: Allowance,
}

struct State {
    roster: Roster,
    machine: Option<Machine>,
    store_trouble: Option<String>,
}

impl Job {
    pub(crate) fn new(uid: String, roster: Roster) -> Self {
        let allowance = Allowance::new();
        allowance.fit(&roster);
        let state = Mutex::new(State { roster, machine: None, store_trouble: None });
        Self { uid, state, wake: Notify::new(), orders: watch::Sender::new(None), allowance }
    }

    pub fn set_roster(&self, roster: Roster) {
        let mut state = self.state.lock();
        if state.roster != roster {
            self.allowance.fit(&roster);
            if let Some(machine) = &mut state.machine {
                machine.set_roster(Instant::now(), roster.clone());
            }
            state.roster = roster;
            self.wake.notify_one();
        }
    }

    /// How the job stands. Until its record is loaded nothing is known, and the error says why.
    pub fn view(&self) -> Result<View, Option<Waiting>> {
        let state = self.state.lock();
        let trouble = state.store_trouble.clone().map(Waiting::Store);
        let Some(view) = state.machine.as_ref().map(Machine::view) else { return Err(trouble) };
        Ok(View { waiting: trouble.or(view.waiting), ..view })
    }

    pub(crate) fn hear(
        &self,
        pod: &str,
        stream: u64,
        report: PodReport,
        remembered: Option<Orders>,
    ) {
        self.with_machine(|machine| {
            remembered.into_iter().for_each(|orders| machine.hear_remembered(orders));
            machine.hear(Instant::now(), pod, stream, report)
        });
    }

    pub(crate) fn hang_up(&self, pod: &str, stream: u64) {
        self.with_machine(|machine| {
            machine.hang_up(pod, stream);
            true
        });
    }

    /// `change` returns whether there is something new to decide on.
    fn with_machine(&self, change: impl FnOnce(&mut Machine) -> bool) {
        if self.state.lock().machine.as_mut().is_some_and(change) {
            self.wake.notify_one();
        }
    }

    /// Runs for ever, and calls `changed` whenever the view changes in more than progress.
    pub(crate) async fn drive(&self, store: &dyn Store, changed: &(dyn Fn() + Sync)) {
        let (record, mut version) = self.retry(changed, || self.load(store)).await;
        self.announce(record);
        let mut shown = None;
        loop {
            let began = Instant::now();
            let (proposal, deadline) = self.decide();
            if let Some(proposal) = proposal {
                let stored;
                (stored, version) =
                    self.retry(changed, || self.save(store, &proposal, version)).await;
                self.announce(stored);
                continue;
            }
            let view = self.view().ok().map(|view| View {
                step: 0,
                goodput: None,
                pace: None,
                metrics: <_>::default(),
                tables: TableView { figures: <_>::default(), ..view.tables },
                ..view
            });
            if std::mem::replace(&mut shown, view) != shown {
                changed();
            }
            // A huge job that always has news would otherwise keep its lock, and a thread, for good.
            if began.elapsed() > LONG {
                tokio::time::sleep(began.elapsed().min(RETRY)).await;
            }
            match deadline {
                Some(deadline) => drop(timeout_at(deadline.into(), self.wake.notified()).await),
                None => self.wake.notified().await,
            }
        }
    }

    fn decide(&self) -> (Option<Record>, Option<Instant>) {
        let mut state = self.state.lock();
        let machine = state.machine.as_mut().expect("`announce` made it");
        (machine.decide(Instant::now()), machine.deadline())
    }

    fn announce(&self, record: Record) {
        let orders = Announced::new(&record.orders, self.orders.borrow().as_ref());
        let State { machine, roster, .. } = &mut *self.state.lock();
        match machine {
            Some(machine) => machine.commit(record),
            None => *machine = Some(Machine::new(Instant::now(), roster.clone(), record)),
        }
        self.orders.send_replace(Some(orders));
    }

    async fn load(&self, store: &dyn Store) -> Result<(Record, i64), StoreError> {
        match store.load(&self.uid).await? {
            Some(stored) => Ok((Record::decode(&stored.bytes)?, stored.version)),
            None => Ok((Record::default(), 0)),
        }
    }

    /// Returns what the store holds afterwards: `record`, unless something as new got there first.
    async fn save(
        &self,
        store: &dyn Store,
        record: &Record,
        mut version: i64,
    ) -> Result<(Record, i64), StoreError> {
        loop {
            if let Some(version) = store.swap(&self.uid, version, record.encode()).await? {
                return Ok((record.clone(), version));
            }
            // An earlier try landed after all, another writer won, or the store went back in time.
            let found;
            (found, version) = self.load(store).await?;
            if found.orders.revision >= record.orders.revision {
                return Ok((found, version));
            }
        }
    }

    /// Tries until the store answers. The wait counts against no pod's timeout.
    async fn retry<T, F>(&self, changed: &(dyn Fn() + Sync), call: impl Fn() -> F) -> T
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        loop {
            let result = call().await;
            let trouble = result.as_ref().err().map(ToString::to_string);
            if std::mem::replace(&mut self.state.lock().store_trouble, trouble.clone()) != trouble {
                if let Some(error) = &trouble {
                    tracing::warn!(uid = self.uid, error, "the store is not answering");
                }
                self.with_machine(|machine| {
                    machine.listen_afresh(Instant::now());
                    false
                });
                changed();
            }
            match result {
                Ok(value) => return value,
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }
}
