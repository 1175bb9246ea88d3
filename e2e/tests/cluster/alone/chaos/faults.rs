//! The faults. They are dealt from a shuffled deck, so that a short run has many kinds too.

use std::fs;
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rand::prelude::*;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::local::send;

use super::census::{Part, Pod};
use crate::alone::Undo;
use crate::alone::nodes::{spare_node, upset};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(Part),
    KillAgent(Part),
    Freeze(Part),
    FreezeAgent(Part),
    /// Shuts every connection of one process.
    CutLinks(Part),
    Delete(Part),
    ForceDelete(Part),
    Resize(Part),
    PowerOff,
    Partition,
}

fn deck() -> Vec<Fault> {
    use Fault::*;
    let mut deck = vec![PowerOff, Partition];
    for part in [Part::Worker, Part::TableServer, Part::RoundServer] {
        let faults = [Kill, KillAgent, Freeze, FreezeAgent, CutLinks, Delete, ForceDelete, Resize];
        deck.extend(faults.map(|fault| fault(part)));
    }
    for part in [Part::Client, Part::Operator, Part::Etcd] {
        deck.extend([Kill, Freeze, CutLinks, Delete].map(|fault| fault(part)));
    }
    deck
}

pub struct Storm<'a> {
    namespace: &'a Namespace,
    node: String,
    random: StdRng,
    deck: Vec<Fault>,
    pub count: usize,
}

impl<'a> Storm<'a> {
    pub fn new(namespace: &'a Namespace, seed: u64) -> Self {
        let random = StdRng::seed_from_u64(seed);
        Self { namespace, node: spare_node(), random, deck: Vec::new(), count: 0 }
    }

    /// Deals a few faults at once, and ends those that last. `share` of the run has passed. Returns
    /// the most steps that the job may lose, unless it may have lost every copy of something.
    pub fn strike(&mut self, share: f64) -> Option<u64> {
        let node = self.node.clone();
        let (mut lasting, mut hits, mut is_wide) = (Vec::new(), [0, 0], false);
        for _ in 0..self.random.random_range(1..=4) {
            if self.deck.is_empty() {
                self.deck = deck();
                self.deck.shuffle(&mut self.random);
            }
            let fault = self.deck.pop().unwrap();
            // These are drawn whatever the cluster holds, so that a seed fixes them all.
            let (pick, pause) = (self.random.random::<u32>(), self.random.random_range(0..1500));
            match fault {
                Fault::PowerOff | Fault::Partition if is_wide => continue,
                Fault::PowerOff => lasting.push(boxed(upset(&node, "stop", "start"))),
                Fault::Partition => lasting.push(boxed(upset(&node, "cut", "mend"))),
                Fault::Resize(part) => self.resize(part, pick),
                Fault::Kill(part)
                | Fault::KillAgent(part)
                | Fault::Freeze(part)
                | Fault::FreezeAgent(part)
                | Fault::CutLinks(part)
                | Fault::Delete(part)
                | Fault::ForceDelete(part) => {
                    let Some(pod) = self.victim(part, pick, share) else { continue };
                    lasting.extend(harm(fault, &pod));
                    hits[0] += u64::from(part == Part::Worker);
                    hits[1] += u64::from(part == Part::TableServer);
                }
            }
            is_wide |= matches!(fault, Fault::PowerOff | Fault::Partition);
            print!(" {fault:?},");
            self.count += 1;
            std::thread::sleep(Duration::from_millis(pause));
        }
        // Some end before the heartbeat timeout, and some after it.
        let length = Duration::from_millis(self.random.random_range(500..12_000));
        if !lasting.is_empty() {
            print!(" for {length:.1?},");
            std::thread::sleep(length);
        }
        (!is_wide && hits[0] < 2 && hits[1] < 2).then_some(hits[0] + hits[1])
    }

    /// Later in a run the first pod of each part is spared, so that some processes grow old.
    fn victim(&self, part: Part, pick: u32, share: f64) -> Option<Pod> {
        let mut pods = part.pods(self.namespace);
        if share > 0.25 && part != Part::Etcd && !pods.is_empty() {
            pods.remove(0);
        }
        (!pods.is_empty()).then(|| pods.swap_remove(pick as usize % pods.len()))
    }

    fn resize(&self, part: Part, pick: u32) {
        let (resource, path, sizes): (_, _, &[u64]) = match part {
            Part::Worker => ("tj rows", "/spec/workers/replicas", &[2, 3, 4]),
            Part::TableServer => ("tj rows", "/spec/embedding/servers", &[2, 3]),
            _ => ("fl sites", "/spec/servers", &[1, 2, 3]),
        };
        let now = self.namespace.get(resource).pointer(path).and_then(|it| it.as_u64());
        let others = Vec::from_iter(sizes.iter().filter(|&&size| Some(size) != now));
        let size = others[pick as usize % others.len()];
        let patch = json!([{"op": "replace", "path": path, "value": size}]);
        self.namespace.kubectl(&format!("patch {resource} --type=json -p {patch}"));
    }
}

/// Ends a fault when it is dropped.
type Lasting<'a> = Box<dyn Anything + 'a>;
trait Anything {}
impl<T> Anything for T {}

fn boxed<'a>(undo: impl Sized + 'a) -> Lasting<'a> {
    Box::new(undo)
}

fn harm(fault: Fault, pod: &Pod) -> Option<Lasting<'static>> {
    let delete = |how: &str| {
        drop(pod.namespace().try_kubectl(&format!("delete pod {} --wait=false{how}", pod.name), ""))
    };
    let is_for_agent = matches!(fault, Fault::KillAgent(_) | Fault::FreezeAgent(_));
    let process = pod.processes().into_iter().find(|&(_, is_agent)| is_agent == is_for_agent);
    match (fault, process) {
        (Fault::Delete(_), _) => delete(""),
        (Fault::ForceDelete(_), _) => delete(" --force --grace-period=0"),
        (Fault::Kill(_) | Fault::KillAgent(_), Some((pid, _))) => send(pid, Signal::KILL),
        (Fault::CutLinks(_), Some((pid, _))) => drop(cut_links(pid)),
        (_, Some((pid, _))) => {
            // By descriptor, since the process may be gone when it is thawed, and its id reused.
            let handle = pidfd_open(pid, PidfdFlags::empty()).ok()?;
            let signal = move |signal| _ = rustix::process::pidfd_send_signal(&handle, signal);
            signal(Signal::STOP);
            return Some(boxed(Undo(move || signal(Signal::CONT))));
        }
        (_, None) => {}
    }
    None
}

fn cut_links(pid: Pid) -> std::io::Result<()> {
    let handle = pidfd_open(pid, PidfdFlags::empty())?;
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))?.flatten() {
        let number = entry.file_name().to_string_lossy().parse().unwrap();
        let socket = pidfd_getfd(&handle, number, PidfdGetfdFlags::empty()).map(TcpStream::from);
        // Only a connected TCP socket has a peer with an address.
        if let Some(socket) = socket.ok().filter(|socket| socket.peer_addr().is_ok()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
    Ok(())
}
