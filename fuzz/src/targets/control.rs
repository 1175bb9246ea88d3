//! What the control plane, its store, agents and workers say to each other.

use std::time::{Duration, Instant};

use prost::Message;
use shoal_control::{Machine, PodFacts, Record, Roster};
use shoal_core::{
    Cause, Contact, Exit, Member, MemoryAddress, Orders, PodReport, Synced, WorkerId, WorkerReport,
    WorkerStatus,
};
use shoal_member::local;
use shoal_proto::{self as proto, pieces, required};

use crate::Damage;

const RECORD: &[u8] = include_bytes!("../../../operator/control/tests/machine/record-1.json");
const PODS: [&str; 2] = ["a", "b"];
const CONTACT: Contact = Contact {
    address: std::net::SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 7),
    memory: MemoryAddress { host: 1, pid: 2, fd: 3 },
};

pub fn record(damage: Damage<'_>) -> bool {
    let record = Record::decode(&damage(RECORD));
    record.map(|it| assert_eq!(Record::decode(&it.encode()).unwrap(), it)).is_ok()
}

/// Sends a message in pieces, and damages both it and them.
fn carry(message: &impl Message, damage: Damage<'_>) -> Option<Vec<u8>> {
    let mut whole = Vec::new();
    for piece in pieces::cut(damage(&message.encode_to_vec()).into()) {
        let piece = Message::decode(&*damage(&piece.encode_to_vec())).ok()?;
        if pieces::join(&mut whole, piece).ok()? {
            return Some(whole);
        }
    }
    None
}

fn orders_for(ids: &[u64]) -> Orders {
    let mut orders = Record::decode(RECORD).unwrap().orders;
    let member = |&id| Member { id: WorkerId(id), pod: format!("p{id}"), contact: CONTACT };
    orders.membership.members = ids.iter().map(member).collect();
    orders.holders = orders.membership.members.iter().map(|it| (it.id, it.pod.clone())).collect();
    orders
}

/// Whole orders, and then a change to them.
pub fn orders(damage: Damage<'_>) -> bool {
    let [old, new] =
        [&[1, 2, 3, 4], &[2, 5, 4, 6]].map(|ids| proto::Orders::whole(&orders_for(ids)));
    let mut held = Orders::default();
    [&old, &new.change_from(&old)].into_iter().all(|sent| {
        let message = carry(sent, damage).and_then(|bytes| proto::Orders::decode(&*bytes).ok());
        let before = held.clone();
        let is_taken = message.is_some_and(|message| message.apply_to(&mut held).is_ok());
        assert!(is_taken || held == before, "refused orders changed those that were held");
        is_taken
    })
}

pub fn notice(damage: Damage<'_>) -> bool {
    let membership = Some((&orders_for(&[1, 2]).membership).into());
    let bytes = damage(&local::encode(&proto::Notice { membership, dismissed: true }));
    local::read::<proto::Notice>(&*bytes)
        .is_ok_and(|it| required::<_, shoal_core::Membership>(it.membership, "membership").is_ok())
}

/// Two pods tell a control plane that has lost its store of a start, some steps and a death.
pub fn heartbeats(damage: Damage<'_>) -> bool {
    let facts = |index| PodFacts { index, running: true, ..<_>::default() };
    let roster = Roster {
        replicas: 2,
        min_replicas: 1,
        processes: 1,
        max_restarts: 3,
        heartbeat_timeout: Duration::from_secs(5),
        pods: PODS.into_iter().zip(0..).map(|(pod, index)| (pod.into(), facts(index))).collect(),
        ..<_>::default()
    };
    let mut now = Instant::now();
    let mut machine = Machine::new(now, roster, Record::default());
    for beat in 0..8 {
        for (pod, id) in PODS.into_iter().zip(1..) {
            let remembered = Orders { revision: 3, attempt: 1, ..<_>::default() };
            let sent = proto::Heartbeat {
                pod: pod.into(),
                report: Some((&report(machine.orders(), WorkerId(id), beat)).into()),
                remembered: (beat == 0).then(|| (&remembered).into()),
            };
            let heard = pieces::heartbeat(&damage(&sent.encode_to_vec())).and_then(|it| {
                Ok((
                    required(it.report, "report")?,
                    it.remembered.map(Orders::try_from).transpose()?,
                ))
            });
            let Ok((report, remembered)) = heard else { return false };
            remembered.into_iter().for_each(|orders| machine.hear_remembered(orders));
            machine.hear(now, pod, 0, report);
        }
        if let Some(record) = machine.decide(now) {
            machine.commit(Record::decode(&record.encode()).expect("what is stored can be read"));
        }
        std::hint::black_box(machine.view());
        now += Duration::from_secs(2);
    }
    machine.view().ledger.recoveries == 1
}

fn report(orders: &Orders, id: WorkerId, beat: u64) -> PodReport {
    let status = WorkerStatus {
        step: beat,
        metrics: [("loss".into(), 0.5)].into(),
        synced: Synced { epoch: orders.membership.epoch, step: 1, begun: 2 },
        heard_abort: orders.membership.aborted,
        useful: Duration::from_secs(beat),
        ..WorkerStatus::new(CONTACT)
    };
    let exit = (id == WorkerId(2) && beat >= 5).then(|| Exit {
        attempt: 2,
        success: false,
        fatal: false,
        cause: Cause::of_code(1),
        reason: "exited with code 1".into(),
        log: vec!["last words".into()],
    });
    let worker = WorkerReport {
        id,
        local_rank: 0,
        launched: 1,
        joined: exit.is_none(),
        is_frozen: false,
        status: Some(status),
        exit,
    };
    let workers = Vec::from_iter((beat > 0).then_some(worker));
    PodReport { revision: orders.revision, spare_address: CONTACT.address, leaving: false, workers }
}
