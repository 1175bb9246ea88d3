//! Groups other than a job's own: named parts of a group, and groups that meet through a store.

use std::sync::Arc;
use std::time::Duration;

use shoal_core::{Epoch, Member, Membership, digest};
use shoal_member::Admission;
use shoal_transport::Key;

use super::Group;
use crate::Error;
use crate::call::{Call, Kind};

impl Group {
    /// Makes a group of `ranks`, in that order. Every rank of this group must call it alike, and
    /// those that are not listed get nothing. The new group lasts until the membership changes.
    pub fn create_group(&self, name: &str, ranks: &[usize]) -> Result<Option<Self>, Error> {
        ranks.iter().try_for_each(|&rank| self.check_rank("rank", rank))?;
        if ranks.iter().collect::<std::collections::HashSet<_>>().len() != ranks.len().max(1) {
            return Err(Error::Invalid(format!(
                "the group {name:?} needs distinct ranks, not {ranks:?}"
            )));
        }
        self.call(Call::bare(Kind::CreateGroup), |engine| engine.total(0))?;
        let requests = self.allgather(&[digest((name, ranks))])?;
        if let Some(other) = requests.iter().position(|&request| request != requests[self.rank()]) {
            let own = format!("rank {} called create_group({name:?}, {ranks:?})", self.rank());
            return Err(Error::Mismatch(format!(
                "{own}, but rank {other} gave another name or other ranks"
            )));
        }
        let shared = &self.shared;
        let child = ranks
            .contains(&self.rank())
            .then(|| Self::open(shared.settings.clone(), shared.contact.memory.host));
        let child = child.transpose()?;
        let card =
            child.as_ref().map(|child| child.card(self.host(self.rank()).unwrap_or_default()));
        let cards = self.allgather_uneven(&card.unwrap_or_default())?;
        let Some(child) = child else { return Ok(None) };
        if let Some(reporter) = shared.reporter.get() {
            reporter.raise_at_end_of_epoch(child.alarm());
            child.report_to(reporter.clone());
        }
        child.shared.layout.lock().world_ranks =
            ranks.iter().filter_map(|&rank| self.world_rank(rank)).collect();
        child.meet(ranks.iter().map(|&rank| &cards[rank][..]))?;
        shared.layout.lock().children.insert(name.into(), Arc::downgrade(&child.shared));
        Ok(Some(child))
    }

    /// The group that [`Self::create_group`] last made under `name`, while it is in use.
    pub fn group(&self, name: &str) -> Option<Self> {
        let shared = self.shared.layout.lock().children.get(name)?.upgrade()?;
        Some(Self { shared, in_background: false }).filter(|group| group.check().is_ok())
    }

    /// The rank in the whole job of this group's `rank`.
    pub fn world_rank(&self, rank: usize) -> Option<usize> {
        let world_ranks = &self.shared.layout.lock().world_ranks;
        (rank < self.size()).then(|| world_ranks.get(rank).copied().unwrap_or(rank))
    }

    /// Lets the calls that were started end, and refuses later ones. Calling it again does nothing.
    /// Ranks that wait for this one fail. The port and the memory go with the last handle.
    pub fn destroy(&self) {
        let _ = self.drain();
        self.abort();
        self.shared.engine.lock().hang_up();
    }

    /// Like [`Self::destroy`], but makes the calls that are under way fail.
    pub fn abort(&self) {
        self.close(Error::Invalid("the group was destroyed".into()));
    }

    fn card(&self, pod: String) -> Vec<u8> {
        let member = Member { id: self.shared.settings.me, pod, contact: self.contact() };
        serde_json::to_vec(&member).expect("a member is plain data")
    }

    fn meet<'a>(&self, cards: impl Iterator<Item = &'a [u8]>) -> Result<(), Error> {
        let members = cards.map(serde_json::from_slice).collect::<Result<_, _>>();
        let members = members.map_err(Error::during("read another rank's address"))?;
        self.regroup(&Membership { epoch: Epoch(1), members, ..Membership::default() })?;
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
        self.group.meet(cards.iter().map(Vec::as_slice)).map(|()| self.group.clone())
    }
}
