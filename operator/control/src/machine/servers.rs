//! Embedding servers. They belong to no epoch: the control plane only lists those that live, and the
//! workers move shards to suit the list.

use shoal_core::{Awaited, Figures, Member, Role, Server, Servers, TableReport};

use super::{Draft, Machine, Pod};
use crate::{TableView, Waiting};

impl Draft<'_> {
    pub(super) fn list_servers(&mut self) {
        let (machine, orders) = (self.machine, &mut self.next.orders);
        let old = &orders.membership.servers;
        let mut list = Vec::new();
        for pod in machine.server_pods().filter(|pod| pod.facts.crash.is_none()) {
            if orders.dismissed.contains(pod.name) {
                continue;
            }
            let member = match pod.link.report {
                None => {
                    old.list.iter().map(|it| &it.member).find(|it| it.pod == *pod.name).cloned()
                }
                Some(_) => serving(pod),
            };
            let (index, node, is_leaving) =
                (pod.facts.index, pod.facts.node.clone(), pod.is_leaving());
            if is_leaving && member.is_none() {
                orders.dismissed.insert(pod.name.clone());
            }
            list.extend(member.map(|member| Server { member, index, node, is_leaving }));
        }
        let (wanted, copies) = (machine.roster.servers, machine.roster.copies);
        let new = Servers { revision: old.revision, wanted, copies, list };
        if new != *old {
            orders.membership.servers = Servers { revision: new.revision + 1, ..new };
        }
    }
}

fn serving(pod: Pod<'_>) -> Option<Member> {
    let process = pod.workers().iter().find(|process| process.joined && process.exit.is_none())?;
    Some(Member {
        id: process.id,
        pod: pod.name.clone(),
        contact: process.status.as_ref()?.contact,
    })
}

impl Machine {
    pub(super) fn server_pods(&self) -> impl Iterator<Item = Pod<'_>> {
        self.all_pods().filter(|pod| pod.facts.role == Role::Server)
    }

    /// Whether the job would lose no rows with this server.
    pub(super) fn can_spare(&self, pod: Pod<'_>) -> bool {
        let servers = &self.record.orders.membership.servers;
        let Some(server) = servers.list.iter().find(|server| server.member.pod == *pod.name) else {
            return true;
        };
        let word = Awaited { server: server.member.id, is_spare_in: Some(servers.revision) };
        self.table_reports().any(|report| report.awaited == Some(word))
    }

    pub(super) fn table_view(&self) -> TableView {
        let mut figures = Figures::default();
        self.table_reports().for_each(|report| figures.add(&report.figures));
        TableView {
            servers: self.record.orders.membership.servers.staying().count() as u32,
            trouble: self.table_reports().find_map(|report| report.trouble.clone()),
            figures,
        }
    }

    pub(super) fn waiting_for_servers(&self) -> Option<Waiting> {
        let servers = &self.record.orders.membership.servers;
        let awaited = self.table_reports().find_map(|report| servers.get(report.awaited?.server));
        let have = servers.staying().count() as u32;
        let has_tables = self.table_view().figures[shoal_core::Figure::Servers] > 0;
        let is_short = !has_tables && self.record.orders.elastic && have < servers.wanted;
        (awaited.map(|server| Waiting::Server(server.member.pod.clone())))
            .or(is_short.then_some(Waiting::Servers { have, need: servers.wanted }))
    }

    fn table_reports(&self) -> impl Iterator<Item = &TableReport> {
        let orders = &self.record.orders;
        let members: std::collections::HashSet<_> = orders
            .membership
            .members
            .iter()
            .map(|it| it.id)
            .chain(orders.holders.keys().copied())
            .collect();
        let workers = self.pods().flat_map(Pod::workers).filter(move |it| members.contains(&it.id));
        workers.filter_map(|worker| Some(&worker.status.as_ref()?.tables))
    }
}
