use shoal_core::{self as core, Epoch, WorkerId};

use crate::{
    Contact, Gang, Malformed, Member, Membership, Orders, Server, address, counters, each, ensure,
    required,
};

impl From<&core::Orders> for Orders {
    fn from(orders: &core::Orders) -> Self {
        Self {
            revision: orders.revision,
            attempt: orders.attempt,
            replicas: orders.replicas,
            launches: orders.launches,
            gang: orders.gang.as_ref().map(|gang| Gang {
                pods: gang.pods.iter().cloned().collect(),
                master: gang.master.to_string(),
            }),
            elastic: orders.elastic,
            membership: Some((&orders.membership).into()),
            holders: orders.holders.iter().map(|(id, pod)| (id.0, pod.clone())).collect(),
            dismissed: orders.dismissed.iter().cloned().collect(),
            closing: orders.closing,
            ended: orders.ended,
            paused: orders.paused,
            digest: 0,
            change: None,
        }
    }
}

impl TryFrom<Orders> for core::Orders {
    type Error = Malformed;

    fn try_from(orders: Orders) -> Result<Self, Malformed> {
        counters(&[orders.revision, orders.attempt])?;
        ensure(orders.launches < 1 << 31, "counter")?;
        let gang = |gang: Gang| {
            Ok(core::Gang { master: address(&gang.master)?, pods: gang.pods.into_iter().collect() })
        };
        Ok(Self {
            revision: orders.revision,
            attempt: orders.attempt,
            replicas: orders.replicas,
            launches: orders.launches,
            gang: orders.gang.map(gang).transpose()?,
            elastic: orders.elastic,
            membership: required(orders.membership, "membership")?,
            holders: orders.holders.into_iter().map(|(id, pod)| (WorkerId(id), pod)).collect(),
            dismissed: orders.dismissed.into_iter().collect(),
            closing: orders.closing,
            ended: orders.ended,
            paused: orders.paused,
        })
    }
}

impl From<&core::Membership> for Membership {
    fn from(membership: &core::Membership) -> Self {
        let server = |server: &core::Server| Server {
            member: Some((&server.member).into()),
            index: server.index,
            node: server.node.clone(),
            is_leaving: server.is_leaving,
        };
        Self {
            epoch: membership.epoch.0,
            members: membership.members.iter().map(Into::into).collect(),
            servers_revision: membership.servers.revision,
            settings: membership.settings.clone(),
            servers_wanted: membership.servers.wanted,
            copies: membership.servers.copies,
            servers: membership.servers.list.iter().map(server).collect(),
            started: membership.started.0,
            aborted: membership.aborted.0,
            links_from: membership.links_from.0,
            resting: membership.resting,
            finished: membership.finished,
        }
    }
}

impl TryFrom<Membership> for core::Membership {
    type Error = Malformed;

    fn try_from(membership: Membership) -> Result<Self, Malformed> {
        counters(&[membership.epoch, membership.servers_revision])?;
        Ok(Self {
            epoch: Epoch(membership.epoch),
            members: each(membership.members)?,
            settings: membership.settings,
            servers: core::Servers {
                revision: membership.servers_revision,
                wanted: membership.servers_wanted,
                copies: membership.copies,
                list: each(membership.servers)?,
            },
            started: Epoch(membership.started),
            aborted: Epoch(membership.aborted),
            links_from: Epoch(membership.links_from),
            resting: membership.resting,
            finished: membership.finished,
        })
    }
}

impl TryFrom<Server> for core::Server {
    type Error = Malformed;

    fn try_from(Server { member, index, node, is_leaving }: Server) -> Result<Self, Malformed> {
        Ok(Self { member: required(member, "server")?, index, node, is_leaving })
    }
}

impl From<&core::Member> for Member {
    fn from(member: &core::Member) -> Self {
        Self { id: member.id.0, pod: member.pod.clone(), contact: Some(member.contact.into()) }
    }
}

impl TryFrom<Member> for core::Member {
    type Error = Malformed;

    fn try_from(Member { id, pod, contact }: Member) -> Result<Self, Malformed> {
        Ok(Self { id: WorkerId(id), pod, contact: required(contact, "contact")? })
    }
}

impl From<core::Contact> for Contact {
    fn from(core::Contact { address, memory }: core::Contact) -> Self {
        Self { address: address.to_string(), host: memory.host, pid: memory.pid, fd: memory.fd }
    }
}

impl TryFrom<Contact> for core::Contact {
    type Error = Malformed;

    fn try_from(Contact { address: text, host, pid, fd }: Contact) -> Result<Self, Malformed> {
        Ok(Self { address: address(&text)?, memory: core::MemoryAddress { host, pid, fd } })
    }
}
