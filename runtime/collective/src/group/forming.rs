//! Groups whose ranks meet by showing each other cards, with no control plane.

use std::time::Duration;

use shoal_core::{Epoch, Member, Membership};
use shoal_member::Admission;
use shoal_transport::Key;

use super::Group;
use crate::Error;

impl Group {
    pub(super) fn card(&self, pod: String) -> Vec<u8> {
        let member = Member { id: self.shared.settings.me, pod, contact: self.contact() };
        serde_json::to_vec(&member).expect("a member is plain data")
    }

    pub(super) fn meet<'a>(
        &self,
        epoch: Epoch,
        cards: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Error> {
        let members = cards.map(serde_json::from_slice).collect::<Result<_, _>>();
        let members = members.map_err(Error::during("read another rank's address"))?;
        self.regroup(&Membership { epoch, links_from: epoch, members, ..Membership::default() })?;
        self.barrier()
    }
}

/// One rank of a group whose ranks find each other through a store of their own, as PyTorch's do.
/// Such a group has a fixed size, and fails when it loses a rank.
pub struct Invitation {
    group: Group,
    host: String,
}

impl Invitation {
    /// A secret for one rank to draw and hand to all.
    pub fn draw_secret() -> String {
        Key::generate().expose()
    }

    /// Under Shoal the ranks also prove the job's key, so `secret` alone admits nobody.
    pub fn new(secret: &str) -> Result<Self, Error> {
        let Admission { mut settings, host, name, .. } =
            Admission::for_fixed_group().map_err(Error::during("join"))?;
        settings.key = settings.key.derive(secret);
        Ok(Self { group: Group::open(settings, host)?, host: name })
    }

    /// What the other ranks need to know of this one.
    pub fn card(&self) -> Vec<u8> {
        self.group.card(self.host.clone())
    }

    /// `cards` has every rank's, in rank order.
    pub fn accept(&self, cards: &[Vec<u8>], timeout: Option<Duration>) -> Result<Group, Error> {
        self.group.set_timeout(timeout);
        self.group.meet(Epoch(1), cards.iter().map(Vec::as_slice)).map(|()| self.group.clone())
    }
}
