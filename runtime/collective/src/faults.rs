//! Faults on request, for tests.
//!
//! `SHOAL_FAULTS="rank=1,step=5,call=2;rank=0,epoch=2,call=1"` has rank 1 killed just before its
//! second collective call in step 5, and rank 0 before its first in opening epoch 2. Each fault
//! strikes a rank once for each scratch folder, so its replacement lives.
//! `server=1,during=push,call=5` strikes an embedding server in its fifth push.

use std::collections::HashMap;

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};
use shoal_core::{Epoch, env};

use crate::Error;

const VARIABLE: &str = "SHOAL_FAULTS";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Opening(Epoch),
    Step(u64),
    Serving(&'static str),
    /// A federated client's round.
    Following(&'static str),
}

/// An embedding server's, and then a federated server's.
const SERVING: [&str; 11] = [
    "lookup",
    "push",
    "giving",
    "taking",
    "checkpoint",
    "join",
    "shares",
    "update",
    "vouch",
    "reveal",
    "publish",
];

#[derive(Debug, PartialEq)]
struct Fault {
    /// Nothing for every rank.
    rank: Option<usize>,
    phase: Phase,
    call: u64,
    signal: Signal,
}

pub struct Faults {
    faults: Vec<Fault>,
    /// With the calls made in it.
    now: Mutex<(Phase, u64)>,
    served: Mutex<HashMap<&'static str, u64>>,
}

impl Faults {
    pub fn from_env() -> Result<Option<Self>, Error> {
        let Ok(text) = std::env::var(VARIABLE) else { return Ok(None) };
        let faults = text.split(';').map(str::trim).filter(|text| !text.is_empty()).map(|text| {
            parse(text).ok_or_else(|| {
                let form = "rank=R|all,step=S|epoch=E or server|client=I|all,during=WHAT[,call=C][,signal=kill|stop]";
                Error::Invalid(format!("{VARIABLE} has {text:?}, which is not {form}"))
            })
        });
        Ok(Some(Self {
            faults: faults.collect::<Result<_, _>>()?,
            now: (Phase::Step(0), 0).into(),
            served: Mutex::default(),
        }))
    }

    /// With this pod's index.
    pub fn of_pod() -> Result<Option<(Self, usize)>, Error> {
        Ok(Self::from_env()?.zip(env::read(env::INDEX).ok()))
    }

    pub(crate) fn enter(&self, phase: Phase) {
        *self.now.lock() = (phase, 0);
    }

    #[cold]
    pub(crate) fn before_call(&self, rank: usize) {
        let (phase, calls) = &mut *self.now.lock();
        self.strike(rank, *phase, calls);
    }

    #[cold]
    pub fn during(&self, server: usize, what: &'static str) {
        self.strike(server, Phase::Serving(what), self.served.lock().entry(what).or_default());
    }

    #[cold]
    pub fn in_client(&self, client: usize, round: &'static str) {
        self.strike(client, Phase::Following(round), self.served.lock().entry(round).or_default());
    }

    fn strike(&self, rank: usize, phase: Phase, calls: &mut u64) {
        *calls += 1;
        for (number, fault) in self.faults.iter().enumerate() {
            let is_first = || {
                let scratch = env::read::<String>(env::SCRATCH).unwrap_or_else(|_| ".".into());
                std::fs::File::create_new(format!("{scratch}/fault-{number}-{rank}")).is_ok()
            };
            if (fault.rank.unwrap_or(rank), fault.phase, fault.call) == (rank, phase, *calls)
                && is_first()
            {
                let _ = kill_process(getpid(), fault.signal);
            }
        }
    }
}

fn parse(text: &str) -> Option<Fault> {
    let (mut rank, mut phase, mut call, mut signal) = (None, None, 1, Signal::KILL);
    for setting in text.split(',') {
        let (name, value) = setting.split_once('=')?;
        match (name.trim(), value.trim()) {
            ("during", value) => {
                let of = if text.contains("client") { Phase::Following } else { Phase::Serving };
                phase = Some(of(SERVING.into_iter().find(|it| *it == value)?))
            }
            ("rank" | "server" | "client", "all") => rank = Some(None),
            ("rank" | "server" | "client", value) => rank = Some(Some(value.parse().ok()?)),
            ("step", value) => phase = Some(Phase::Step(value.parse().ok()?)),
            ("epoch", value) => phase = Some(Phase::Opening(Epoch(value.parse().ok()?))),
            ("call", value) => call = value.parse().ok()?,
            ("signal", "kill") => signal = Signal::KILL,
            ("signal", "stop") => signal = Signal::STOP,
            _ => return None,
        }
    }
    Some(Fault { rank: rank?, phase: phase?, call, signal })
}

#[test]
fn a_fault_needs_a_rank_and_a_time() {
    let fault = Fault { rank: None, phase: Phase::Step(5), call: 2, signal: Signal::STOP };
    assert_eq!(parse("rank=all, step=5, call=2, signal=stop"), Some(fault));
    assert_eq!([parse("rank=1"), parse("step=1"), parse("rank=1,step=x")], [None, None, None]);
}
