//! A communicator's life. It is made for an epoch's first call on a GPU, and goes with that epoch.
//!
//! The thread that waits for NCCL is the one that hears the group's alarm, and so the one that aborts.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shoal_cuda::nccl::{self, Communicator, Id, Nccl, Reduction, Transfer};
use shoal_cuda::{Lane, Memory};
use shoal_tensor::{DType, Op};
use shoal_transport::waiting::{NAP, Patience};
use shoal_transport::{Alarm, Error as Fault};

use crate::call::{Call, Kind};
use crate::{Error, Group};

/// Seconds, for a communicator to open and for a transfer to end once every rank has come to it.
const TIMEOUT: (&str, f64) = ("SHOAL_NCCL_TIMEOUT", 300.0);
/// A rank gives NCCL up once it has failed at the same call in so many epochs running.
const STRIKES: u32 = 3;
/// Enough to pass through more than NCCL's path for tiny calls.
const PROBE_VALUES: usize = 16 << 10;

#[derive(Default)]
pub struct Link {
    communicator: Option<Communicator>,
    is_open: bool,
    calls: u64,
    /// The call at which it last failed, how often running, and why.
    trouble: (u64, u32, String),
    /// What the log last said of the route.
    told: String,
}

#[derive(Deserialize, Serialize)]
struct Card {
    gpu: [u8; 16],
    /// Its version, or why it has none.
    nccl: Result<String, String>,
}

impl Link {
    pub fn hang_up(&mut self) {
        (self.communicator, self.is_open, self.calls) = (None, false, 0);
    }

    pub fn open(&mut self, group: &Group, lane: &mut Lane) -> Result<(), Error> {
        // One rank needs no NCCL, unless it is there to be tried.
        if self.is_open || (group.size() == 1 && std::env::var_os(nccl::VARIABLE).is_none()) {
            return Ok(());
        }
        group.call(Call::bare(Kind::OpenDevice).on_device(), |engine| engine.total(0))?;
        let route = match self.connect(group, lane) {
            Ok(Ok(version)) => format!("over NCCL {version}"),
            Ok(Err(why)) => {
                self.communicator = None;
                format!("through pinned memory and the host, since {why}")
            }
            Err(error) => {
                self.communicator = None;
                return Err(error);
            }
        };
        if group.rank() == 0 && route != self.told {
            eprintln!("shoal: arrays on GPUs go {route}");
        }
        (self.is_open, self.told) = (true, route);
        Ok(())
    }

    /// Every rank gets the same inner result: NCCL's version, or why it is not used.
    fn connect(&mut self, group: &Group, lane: &mut Lane) -> Result<Result<String, String>, Error> {
        let nccl = match self.trouble {
            (_, STRIKES.., ref why) => Err(format!("it failed {STRIKES} times running ({why})")),
            _ => Nccl::get(),
        };
        let cards = gather(
            group,
            &Card { gpu: lane.device().uuid, nccl: nccl.clone().map(|it| it.version.clone()) },
        )?;
        let nccl = match hindrance(&cards).map_or(nccl, Err) {
            Ok(nccl) => nccl,
            Err(why) => return Ok(Err(why)),
        };
        let id = (group.rank() == 0).then(|| nccl.new_id().map(|id| id.0.to_vec()));
        let id = gather(group, &id)?.swap_remove(0).unwrap_or(Ok(Vec::new()));
        let id = id.and_then(|id| id.try_into().map(Id).map_err(|_| "rank 0 sent no id".into()));
        let tried =
            match id.map_err(Fault::Device).and_then(|id| self.try_out(nccl, id, group, lane)) {
                Ok(()) => None,
                Err(Fault::Device(why)) => {
                    self.communicator = None;
                    Some(why)
                }
                Err(fault) => return Err(group.fail(fault, &"opening NCCL")),
            };
        let failure = gather(group, &tried)?.into_iter().zip(0..).find_map(|(why, rank)| {
            Some(format!("rank {rank} could not open a communicator: {}", why?))
        });
        Ok(failure.map_or(Ok(nccl.version.clone()), Err))
    }

    /// Opens a communicator, and has it make a sum that is known.
    fn try_out(
        &mut self,
        nccl: &'static Nccl,
        id: Id,
        group: &Group,
        lane: &mut Lane,
    ) -> Result<(), Fault> {
        let (rank, size) = (group.rank() as u32, group.size() as u32);
        let own = Communicator::open(nccl, lane.device(), id, group.rank(), group.size())
            .map_err(Fault::Device)?;
        let own = self.communicator.insert(own);
        poll(group.alarm(), || own.is_ready())?;
        let probe = Memory::new(lane.device(), 4 * PROBE_VALUES).map_err(broken)?;
        let values = |each: &dyn Fn(u32) -> u32| Vec::from_iter((0..PROBE_VALUES as u32).map(each));
        let sum = [Transfer::Allreduce(
            probe.span(),
            Reduction::of(DType::U32, Op::Sum).expect("NCCL has it"),
        )];
        let summed = lane
            .upload(&values(&|at| at + rank), probe.span())
            .map_err(broken)
            .and_then(|()| self.transfer(group.alarm(), lane, &sum));
        lane.synchronize().map_err(broken).and(summed)?;
        let is_right = lane.to_vec::<u32>(probe.span()).map_err(broken)?
            == values(&|at| at * size + size * (size - 1) / 2);
        is_right.then_some(()).ok_or(Fault::Device("it got a known sum wrong".into()))
    }

    /// False if there is no communicator.
    pub fn run(
        &mut self,
        alarm: &Alarm,
        lane: &Lane,
        transfers: &[Transfer<'_>],
    ) -> Result<bool, Fault> {
        if self.communicator.is_none() {
            return Ok(false);
        }
        self.calls += 1;
        let _stopwatch = shoal_transport::Stopwatch::start();
        let outcome = self.transfer(alarm, lane, transfers);
        match (&outcome, &mut self.trouble) {
            (Ok(()), (call, strikes, _)) if *call == self.calls => *strikes = 0,
            (Err(Fault::Device(why)), (call, strikes, last)) => {
                (*call, *strikes, *last) =
                    (self.calls, if *call == self.calls { *strikes + 1 } else { 1 }, why.clone());
            }
            _ => {}
        }
        outcome.map(|()| true)
    }

    /// After a failure the communicator is gone, and the lane can come to its end.
    fn transfer(
        &mut self,
        alarm: &Alarm,
        lane: &Lane,
        transfers: &[Transfer<'_>],
    ) -> Result<(), Fault> {
        let mut own = self.communicator.take().expect("it is open");
        own.start(lane, transfers).map_err(Fault::Device)?;
        poll(alarm, || own.is_ready())?;
        let end = lane.mark().map_err(broken)?;
        // An error makes kernels end too, so it is asked for afterwards.
        poll(alarm, || {
            let is_over = end.is_over().map_err(|error| format!("cannot {error}"))?;
            Ok(own.is_ready()? && is_over)
        })?;
        self.communicator = Some(own);
        Ok(())
    }
}

fn hindrance(cards: &[Card]) -> Option<String> {
    let mut owners = std::collections::HashMap::new();
    cards.iter().enumerate().find_map(|(rank, card)| {
        match (owners.insert(card.gpu, rank), &card.nccl, &cards[0].nccl) {
            (Some(other), ..) => Some(format!("ranks {other} and {rank} share one GPU")),
            (_, Err(why), _) => Some(format!("rank {rank} has no NCCL: {why}")),
            (_, Ok(own), Ok(first)) if own != first => {
                Some(format!("rank 0 has NCCL {first}, and rank {rank} has {own}"))
            }
            _ => None,
        }
    })
}

fn gather<T: Serialize + serde::de::DeserializeOwned>(
    group: &Group,
    own: &T,
) -> Result<Vec<T>, Error> {
    let all = group.allgather_uneven(&serde_json::to_vec(own).expect("it is plain data"))?;
    all.iter()
        .map(|text| {
            serde_json::from_slice(text).map_err(Error::during("hear of another rank's GPU"))
        })
        .collect()
}

fn poll(alarm: &Alarm, mut is_over: impl FnMut() -> Result<bool, String>) -> Result<(), Fault> {
    let (start, mut patience, mut napped) = (Instant::now(), Patience::new(0), NAP);
    while !is_over().map_err(Fault::Device)? {
        alarm.check()?;
        if !patience.pause() {
            std::thread::sleep((start.elapsed() / 64).min(Duration::from_millis(1)));
        }
        if start.elapsed() > napped {
            napped += NAP;
            alarm.check_wait(start.elapsed())?;
            let seconds = shoal_core::env::read(TIMEOUT.0).unwrap_or(TIMEOUT.1);
            if start.elapsed().as_secs_f64() > seconds {
                return Err(Fault::Device(format!("NCCL did not finish within {seconds} s")));
            }
        }
    }
    Ok(())
}

fn broken(error: shoal_cuda::Error) -> Fault {
    Fault::Device(format!("cannot {error}"))
}
