//! Asking servers. A request is tried again until it is answered, or its server leaves the control
//! plane's list: a worker never decides by itself that a server is dead.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use shoal_collective::Error;
use shoal_core::{Awaited, Member, WorkerId};
use shoal_member::Reporter;
use shoal_storage::Bytes;
use shoal_transport::tcp::{Caller, Line};
use shoal_transport::waiting::{self, NAP};

use super::Placement;
use crate::ledger::Position;
use crate::shards::Shards;
use crate::store::Refusal;
use crate::wire::{self, Answer, Incoming, Reply, Request, Task};

/// Naps after which a wait shows in the job's status, and after which a server gives up on another.
const NOTABLE: u32 = 20;
const HOPELESS: u32 = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    /// Training waits too, and the status says for whom.
    Open,
    Quiet,
    Brief,
}

pub struct Links {
    pub placement: Arc<Placement>,
    pub reporter: Reporter,
    caller: Arc<Caller>,
    pub manner: Manner,
    lines: HashMap<WorkerId, Line>,
}

pub struct Call<'a> {
    pub server: &'a Member,
    pub task: Task,
    pub blobs: Vec<Vec<&'a [u8]>>,
}

impl<'a> Call<'a> {
    pub fn bare(server: &'a Member, task: Task) -> Self {
        Self { server, task, blobs: Vec::new() }
    }
}

/// A server that is gone lacks everything.
pub type Outcome = (Reply, Vec<Bytes>);
/// Reads some of an answer's blobs, given the number of its call.
pub type Take<'a> = &'a mut dyn FnMut(usize, &mut Incoming<'_, '_>) -> io::Result<()>;

impl Links {
    pub fn new(caller: Arc<Caller>, reporter: Reporter, manner: Manner) -> Self {
        Self { placement: Arc::default(), reporter, caller, manner, lines: HashMap::new() }
    }

    /// With connections of its own, for another thread.
    pub fn twin(&self, manner: Manner) -> Self {
        Self {
            placement: self.placement.clone(),
            ..Self::new(self.caller.clone(), self.reporter.clone(), manner)
        }
    }

    pub fn place(&mut self, placement: Arc<Placement>) {
        self.lines.retain(|id, _| placement.servers.iter().any(|server| server.id == *id));
        self.placement = placement;
    }

    /// Sends a request that has no reply, over the connections that there are.
    pub fn tell_all(&mut self, at: &Position, task: Task) {
        let request = Request { at: *at, task };
        self.lines.retain(|_, line| wire::send(line, &request, &[], &mut || false).is_ok());
    }

    pub fn ask_all(
        &mut self,
        at: &Position,
        task: impl Fn(&Member) -> Task,
    ) -> Result<Vec<(WorkerId, Reply)>, Error> {
        let placement = self.placement.clone();
        let calls =
            placement.servers.iter().map(|server| Call::bare(server, task(server))).collect();
        self.replies(at, calls)
    }

    /// [`Self::ask`], for answers that have no blobs.
    pub fn replies(
        &mut self,
        at: &Position,
        calls: Vec<Call<'_>>,
    ) -> Result<Vec<(WorkerId, Reply)>, Error> {
        let servers: Vec<_> = calls.iter().map(|call| call.server.id).collect();
        let outcomes = self.ask(at, calls, &mut |_, _| Ok(()))?;
        Ok(servers.into_iter().zip(outcomes.into_iter().map(|(reply, _)| reply)).collect())
    }

    /// The servers work at the same time. Each may have one call.
    fn ask(
        &mut self,
        at: &Position,
        calls: Vec<Call<'_>>,
        take: Take<'_>,
    ) -> Result<Vec<Outcome>, Error> {
        let mut sent = Vec::new();
        for Call { server, task, blobs } in calls {
            let (request, old) = (Request { at: *at, task }, self.lines.remove(&server.id));
            let line = self.send(old, &request, &blobs, &mut Wait::new(self, server)).ok();
            sent.push((server, request, blobs, line));
        }
        let mut outcomes = Vec::new();
        for (number, (server, request, blobs, mut line)) in sent.into_iter().enumerate() {
            let mut wait = Wait::new(self, server);
            let answered = loop {
                let attempt = line
                    .take()
                    .map_or_else(|| self.send(None, &request, &blobs, &mut wait), Ok)
                    .and_then(|mut line| {
                        let mut patience = || wait.goes_on();
                        let (reply, mut incoming) =
                            wire::receive::<Reply>(&mut line, &mut patience)?;
                        if reply.is_ok() {
                            take(number, &mut incoming)?;
                        }
                        Ok(((reply, incoming.rest()?), line))
                    });
                match attempt {
                    Ok(answered) => break Some(answered),
                    Err(_) if wait.is_cancelled => return Err(Error::Cancelled),
                    Err(_) if !wait.goes_on() && !wait.is_cancelled => break None,
                    Err(_) => self.reporter.await_news(),
                }
            };
            drop(wait);
            let (outcome, line) = answered.unzip();
            self.lines.extend(line.map(|line| (server.id, line)));
            outcomes.push(outcome.unwrap_or((Err(Refusal::Lacking), Vec::new())));
        }
        Ok(outcomes)
    }

    fn send(
        &self,
        line: Option<Line>,
        request: &Request,
        blobs: &[Vec<&[u8]>],
        wait: &mut Wait<'_>,
    ) -> io::Result<Line> {
        if wait.is_over() {
            return Err(io::ErrorKind::NotFound.into());
        }
        let started = Instant::now();
        let line = line.map_or_else(|| self.caller.dial(wait.server), Ok);
        wait.naps += started.elapsed().div_duration_f32(NAP) as u32;
        let mut line = line?;
        wire::send(&mut line, request, blobs, &mut || wait.goes_on()).map(|()| line)
    }

    /// Has one copy of each of `shards` answer, and another if that one cannot. `call` gives a
    /// server's task and blobs for its shards, and `take` reads blobs of the answer for them.
    pub fn ask_any<'a>(
        &mut self,
        at: &Position,
        mut shards: Shards,
        call: impl Fn(Shards) -> (Task, Vec<Vec<&'a [u8]>>),
        mut take: impl FnMut(Shards, &mut Incoming<'_, '_>) -> io::Result<()>,
    ) -> Result<Vec<(Answer, Vec<Bytes>)>, Error> {
        let (placement, mut failed, mut answers) = (self.placement.clone(), Vec::new(), Vec::new());
        while !shards.is_empty() {
            let mut chosen = HashMap::<_, Shards>::new();
            for shard in shards.iter() {
                let server = placement.of(shard).iter().find(|id| !failed.contains(*id));
                chosen.entry(server.ok_or_else(lost)?).or_default().add(shard);
            }
            let chosen: Vec<_> = placement
                .servers
                .iter()
                .filter_map(|it| Some((it, chosen.remove(&it.id)?)))
                .collect();
            let calls = chosen.iter().map(|&(server, shards)| {
                let (task, blobs) = call(shards);
                Call { server, task, blobs }
            });
            let outcomes = self.ask(at, calls.collect(), &mut |number, incoming| {
                take(chosen[number].1, incoming)
            })?;
            if outcomes.is_empty() {
                return Err(lost());
            }
            for ((server, theirs), (reply, blobs)) in chosen.into_iter().zip(outcomes) {
                match reply {
                    Ok(answer) => {
                        shards = shards - theirs;
                        answers.push((answer, blobs));
                    }
                    Err(Refusal::Lacking | Refusal::Broken(_)) => failed.push(server.id),
                    Err(refusal) => return Err(refused(&server.pod, refusal)),
                }
            }
        }
        Ok(answers)
    }
}

pub fn lost() -> Error {
    Error::MembershipChanged("a shard of the tables has lost its last copy".into())
}

pub fn refused(pod: &str, refusal: Refusal) -> Error {
    match refusal {
        Refusal::Stale => Error::MembershipChanged(refusal.to_string()),
        Refusal::Full(what) | Refusal::Broken(what) => {
            Error::System(format!("{what}, in pod {pod}"))
        }
        refusal => Error::System(format!("use the tables in pod {pod}: {refusal}")),
    }
}

struct Wait<'a> {
    links: &'a Links,
    server: &'a Member,
    naps: u32,
    is_cancelled: bool,
}

impl<'a> Wait<'a> {
    fn new(links: &'a Links, server: &'a Member) -> Self {
        Self { links, server, naps: 0, is_cancelled: false }
    }

    fn is_over(&self) -> bool {
        let servers = &self.links.reporter.membership().servers;
        // This process may have yet to hear of a server that rank 0 has.
        let is_gone = servers.revision >= self.links.placement.revision
            && servers.get(self.server.id).is_none();
        is_gone || self.is_cancelled || (self.links.manner == Manner::Brief && self.naps > HOPELESS)
    }

    fn goes_on(&mut self) -> bool {
        (self.naps, self.is_cancelled) = (self.naps + 1, !waiting::may_go_on());
        if self.is_notable() {
            let Links { reporter, placement, .. } = self.links;
            let (servers, server) = (&reporter.membership().servers, self.server.id);
            let is_spare_in = placement.can_spare(server, servers).then_some(servers.revision);
            reporter.tables(|report| report.awaited = Some(Awaited { server, is_spare_in }));
        }
        !self.is_over()
    }

    fn is_notable(&self) -> bool {
        self.links.manner == Manner::Open && self.naps > NOTABLE
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.is_notable() {
            self.links.reporter.tables(|report| report.awaited = None);
        }
    }
}
