//! Which pods and processes there are, and what they hold.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Pid;
use serde_json::Value;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::local::processes_with;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Worker,
    TableServer,
    RoundServer,
    Client,
    Operator,
    Etcd,
}

impl Part {
    /// Those that are not being deleted, the oldest first.
    pub fn pods(self, namespace: &Namespace) -> Vec<Pod> {
        let (namespace, selector) = match self {
            Self::Worker => (namespace, "shoal.dev/job=rows,shoal.dev/role=worker"),
            Self::TableServer => (namespace, "shoal.dev/role=server"),
            Self::RoundServer => (namespace, "shoal.dev/job=sites,shoal.dev/role=worker"),
            Self::Client => (namespace, "shoal.dev/role=client"),
            Self::Operator => (&Namespace::system(), "app.kubernetes.io/component=operator"),
            Self::Etcd => (&Namespace::system(), "app.kubernetes.io/component=etcd"),
        };
        let all =
            namespace.get(&format!("pods -l {selector} --sort-by=.metadata.creationTimestamp"));
        let all = all["items"].as_array().unwrap().iter().map(|pod| &pod["metadata"]);
        let text = |value: &Value| value.as_str().unwrap().into();
        all.filter(|it| it["deletionTimestamp"].is_null())
            .map(|it| Pod { name: text(&it["name"]), namespace: text(&it["namespace"]) })
            .collect()
    }
}

pub struct Pod {
    pub name: String,
    namespace: String,
}

impl Pod {
    pub fn namespace(&self) -> Namespace {
        Namespace::named(&self.namespace)
    }

    /// Each with whether it is the agent.
    pub fn processes(&self) -> Vec<(Pid, bool)> {
        let is_agent = |pid: Pid| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it.ends_with("shoal-agent"))
        };
        processes_with("HOSTNAME", &self.name).iter().map(|it| (it.pid, is_agent(it.pid))).collect()
    }
}

/// What is counted, and by how much it may rise: with the size of the group, and as heaps settle.
const MEASURES: [(&str, u64); 5] =
    [("MiB", 12), ("descriptors", 12), ("threads", 8), ("shared mappings", 2), ("shared files", 0)];

/// The most that any process of a kind has held, in the first half of the run and in the second.
#[derive(Default)]
pub struct Census(BTreeMap<(Part, bool), [[u64; 5]; 2]>);

impl Census {
    pub fn take(&mut self, namespace: &Namespace, share: f64) {
        use Part::*;
        for part in [Worker, TableServer, RoundServer, Client, Operator] {
            for (pid, is_agent) in part.pods(namespace).iter().flat_map(Pod::processes) {
                let most =
                    &mut self.0.entry((part, is_agent)).or_default()[usize::from(share > 0.5)];
                for (most, now) in most.iter_mut().zip(held(pid).unwrap_or_default()) {
                    *most = now.max(*most);
                }
            }
        }
    }

    pub fn check(&self) {
        let mut grown = Vec::new();
        for ((part, is_agent), [early, late]) in &self.0 {
            let name = format!("{part:?}{}", if *is_agent { "'s agent" } else { "" });
            print!("{name}:");
            for ((early, late), (measure, slack)) in early.iter().zip(late).zip(MEASURES) {
                print!(" {early} to {late} {measure},");
                grown.extend((*late > early + slack).then(|| format!("{name}: {measure}")));
            }
            println!();
        }
        assert!(self.0.len() == 8 && grown.is_empty(), "these have grown: {grown:?}");
    }
}

fn held(pid: Pid) -> Option<[u64; 5]> {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let count =
        |folder: &str| fs::read_dir(format!("/proc/{pid}/{folder}")).ok().map(Iterator::count);
    let status = read("status")?;
    let kib =
        |name: &str| status.split_once(name)?.1.split_whitespace().next()?.parse::<u64>().ok();
    Some([
        (kib("RssAnon:")? + kib("RssShmem:")?) >> 10,
        count("fd")? as u64,
        count("task")? as u64,
        read("maps")?.matches("/memfd:").count() as u64,
        count("root/dev/shm")? as u64,
    ])
}
