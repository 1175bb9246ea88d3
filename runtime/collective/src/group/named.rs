//! Named parts of a group. A job's are rebuilt for each epoch, from the same rank numbers.

use std::collections::{BTreeMap, HashSet};

use shoal_core::digest;

use super::Group;
use crate::Error;
use crate::call::{Call, Kind};

pub(super) struct Named {
    ranks: Vec<usize>,
    /// If this worker has been a member, until it is destroyed. It refuses calls while this worker
    /// is not one.
    group: Option<Group>,
    is_destroyed: bool,
    /// It was rebuilt, and a program that is entered again may ask for it as if it were new.
    is_unclaimed: bool,
}

/// By name: the ranks, and whether this rank knows the group to be destroyed.
type Definitions = BTreeMap<String, (Vec<usize>, bool)>;

impl Group {
    /// Makes a group of `ranks`, in that order, in place of any of that name. Every rank of this
    /// group must call it alike, and those that are not listed get nothing.
    pub fn create_group(&self, name: &str, ranks: &[usize]) -> Result<Option<Self>, Error> {
        ranks.iter().try_for_each(|&rank| self.check_rank("rank", rank))?;
        if ranks.iter().collect::<HashSet<_>>().len() != ranks.len().max(1) {
            return Err(Error::Invalid(format!(
                "the group {name:?} needs distinct ranks, not {ranks:?}"
            )));
        }
        if let Some(named) = self.shared.layout.lock().children.get_mut(name)
            && std::mem::take(&mut named.is_unclaimed)
            && named.ranks == ranks
        {
            return Ok(named.group.clone().filter(|_| ranks.contains(&self.rank())));
        }
        self.call(Call::bare(Kind::CreateGroup), |engine| engine.total(0))?;
        let requests = self.allgather(&[digest((name, ranks))])?;
        if let Some(other) = requests.iter().position(|&request| request != requests[self.rank()]) {
            let own = format!("rank {} called create_group({name:?}, {ranks:?})", self.rank());
            return Err(Error::Mismatch(format!(
                "{own}, but rank {other} gave another name or other ranks"
            )));
        }
        self.definitions(); // Lets go of those that were destroyed.
        let group = self.form(ranks, None)?;
        let named = Named {
            ranks: ranks.into(),
            group: group.clone(),
            is_destroyed: false,
            is_unclaimed: false,
        };
        self.shared.layout.lock().children.insert(name.into(), named);
        Ok(group)
    }

    /// The group of that name, if this rank is in it now.
    pub fn group(&self, name: &str) -> Option<Self> {
        let group = self.shared.layout.lock().children.get(name)?.group.clone();
        group.filter(|group| group.check().is_ok())
    }

    /// The rank in the whole job of this group's `rank`.
    pub fn world_rank(&self, rank: usize) -> Option<usize> {
        let world_ranks = &self.shared.layout.lock().world_ranks;
        (rank < self.size()).then(|| world_ranks.get(rank).copied().unwrap_or(rank))
    }

    /// Lets the calls that were started end, and refuses later ones. Calling it again does nothing.
    /// Ranks that wait for this one fail.
    pub fn destroy(&self) {
        let _ = self.drain();
        self.abort();
        self.shared.device.lock().hang_up();
        self.shared.engine.lock().hang_up();
    }

    /// Like [`Self::destroy`], but makes the calls that are under way fail.
    pub fn abort(&self) {
        self.shared.layout.lock().is_destroyed = true;
        self.close(Error::Invalid("the group was destroyed".into()));
    }

    pub(crate) fn has_groups(&self) -> bool {
        !self.shared.layout.lock().children.is_empty()
    }

    /// Makes the groups that `donor` knows of, from those of their ranks that exist. A worker that
    /// is still in a group keeps its handles.
    pub(crate) fn rebuild_groups(&self, donor: Option<usize>) -> Result<(), Error> {
        let own = serde_json::to_vec(&self.definitions()).expect("it is plain data");
        let all = self.allgather_uneven(&own)?;
        let all: Result<Vec<Definitions>, _> =
            all.iter().map(|text| serde_json::from_slice(text)).collect();
        let all = all.map_err(Error::during("read another rank's groups"))?;
        let is_destroyed = |name| all.iter().any(|theirs| theirs.get(name).is_some_and(|it| it.1));
        let rebuilt = |(name, (ranks, _)): (&String, &(Vec<usize>, bool))| {
            let old = self.shared.layout.lock().children.get(name).and_then(|it| it.group.clone());
            let present: Vec<_> =
                ranks.iter().copied().filter(|&rank| rank < self.size()).collect();
            let group = self.form(&present, old.clone())?.or(old);
            Ok((
                name.clone(),
                Named { ranks: ranks.clone(), group, is_destroyed: false, is_unclaimed: true },
            ))
        };
        for (name, Named { group, .. }) in &self.shared.layout.lock().children {
            let error = Error::Invalid(format!("this worker is not in the group {name:?} now"));
            group.iter().for_each(|group| group.refuse_calls(error.clone()));
        }
        let wanted =
            donor.iter().flat_map(|&donor| &all[donor]).filter(|(name, _)| !is_destroyed(*name));
        let children = wanted.map(rebuilt).collect::<Result<_, Error>>()?;
        self.shared.layout.lock().children = children;
        Ok(())
    }

    fn refuse_calls(&self, error: Error) {
        self.close(error.clone());
        *self.shared.failure.lock() = Some(error);
    }

    /// From now on, asking for a group makes a new one.
    pub(crate) fn settle_groups(&self) {
        self.shared
            .layout
            .lock()
            .children
            .values_mut()
            .for_each(|named| named.is_unclaimed = false);
    }

    fn definitions(&self) -> Definitions {
        let mut layout = self.shared.layout.lock();
        let define = |(name, named): (&String, &mut Named)| {
            let gone = named.group.take_if(|group| group.shared.layout.lock().is_destroyed);
            named.is_destroyed |= gone.is_some();
            (name.clone(), (named.ranks.clone(), named.is_destroyed))
        };
        layout.children.iter_mut().map(define).collect()
    }

    fn form(&self, ranks: &[usize], old: Option<Self>) -> Result<Option<Self>, Error> {
        let shared = &self.shared;
        let open = || Self::open(shared.settings.clone(), shared.contact.memory.host);
        let child = ranks.contains(&self.rank()).then(|| old.map_or_else(open, Ok)).transpose()?;
        let card =
            child.as_ref().map(|child| child.card(self.host(self.rank()).unwrap_or_default()));
        let cards = self.allgather_uneven(&card.unwrap_or_default())?;
        let Some(child) = child else { return Ok(None) };
        if let Some(reporter) = shared.reporter.get() {
            reporter.raise_at_end_of_epoch(child.alarm());
            child.report_to(reporter.clone());
        }
        let world_ranks = ranks.iter().filter_map(|&rank| self.world_rank(rank)).collect();
        let epoch = shared.layout.lock().membership.epoch;
        let mut layout = child.shared.layout.lock();
        (layout.world_ranks, layout.children) = (world_ranks, BTreeMap::new());
        drop(layout);
        child.meet(epoch, ranks.iter().map(|&rank| &cards[rank][..])).map(|()| Some(child))
    }
}
