//! Which rows a worker keeps, and in which tier. A row is in one of them at most.
//!
//! Every batch has a ticket, and a row that a batch needs is *pinned* until that batch's turn has
//! passed. The servers have every update, so a row that falls out of the host tier is just dropped.

use crate::change::Change;
use crate::rules::{Head, Rules};
use crate::store::{Blocks, Index};

/// The host tier has this many times the device tier's rows.
pub const HOST_FACTOR: usize = 10;
const AHEAD: usize = 12;
const HOST_BIT: u32 = 1 << 31;

/// A tier and a slot in it.
#[derive(Clone, Copy, PartialEq)]
pub struct Place(u32);

impl Place {
    pub const NOWHERE: Self = Self(u32::MAX);

    pub fn is_on_host(self) -> bool {
        self.0 & HOST_BIT != 0
    }

    fn tier(self) -> usize {
        self.is_on_host().into()
    }

    fn slot(self) -> u32 {
        self.0 & !HOST_BIT
    }
}

#[derive(Clone, Copy)]
struct Slot {
    head: Head,
    /// The ticket of the last batch that needs it.
    needed: u64,
    is_taken: bool,
    /// It has been used since the hand last passed.
    is_hot: bool,
}

struct Tier {
    slots: Vec<Slot>,
    /// Whole records, the optimiser's state included.
    records: Blocks,
    capacity: usize,
    free: Vec<u32>,
    hand: usize,
    /// The turn in which every slot was found pinned.
    jammed: Option<u64>,
}

pub struct Tiers {
    /// A head's state is the complement of its place.
    places: Index,
    /// The device's, and the host's.
    tiers: [Tier; 2],
    /// The ticket of the batch whose turn it is.
    pub turn: u64,
    pub swaps: u64,
}

impl Tier {
    /// A slot that is free, or whose row may go.
    fn victim(&mut self, turn: u64) -> Option<u32> {
        if let Some(slot) = self.free.pop() {
            return Some(slot);
        }
        if self.slots.len() < self.capacity {
            self.slots.push(Slot {
                head: Head::absent(0),
                needed: 0,
                is_taken: false,
                is_hot: false,
            });
            return Some(self.records.push());
        }
        for _ in 0..if self.jammed == Some(turn) { 0 } else { 2 * self.slots.len() } {
            self.hand = if self.hand + 1 < self.slots.len() { self.hand + 1 } else { 0 };
            let slot = &mut self.slots[self.hand];
            if slot.needed < turn && !std::mem::take(&mut slot.is_hot) {
                return Some(self.hand as u32);
            }
        }
        self.jammed = Some(turn);
        None
    }
}

impl Tiers {
    pub fn new(device_rows: usize, width: usize) -> Self {
        let tier = |rows: usize| Tier {
            slots: Vec::new(),
            records: Blocks::new(width),
            capacity: rows.min(HOST_BIT as usize - 1),
            free: Vec::new(),
            hand: 0,
            jammed: None,
        };
        let tiers = [device_rows, device_rows.saturating_mul(HOST_FACTOR)].map(tier);
        Self { places: Index::new(), tiers, turn: 0, swaps: 0 }
    }

    /// `hint` is where the row last was.
    #[inline]
    pub fn find(&self, id: u64, hint: Place) -> Option<Place> {
        let slot = self.tiers[hint.tier()].slots.get(hint.slot() as usize);
        if slot.is_some_and(|slot| slot.is_taken && slot.head.id == id) {
            Some(hint)
        } else {
            self.places.get(id).map(|head| Place(!head.state))
        }
    }

    /// For each id, with the waits for memory overlapped.
    pub fn find_all(&self, ids: &[u64]) -> Vec<Place> {
        let find = |(at, &id): (usize, &u64)| {
            ids.get(at + AHEAD).inspect(|&&id| self.places.prefetch(id));
            let place = self.find(id, Place::NOWHERE).unwrap_or(Place::NOWHERE);
            self.prefetch(place);
            place
        };
        ids.iter().enumerate().map(find).collect()
    }

    fn note(places: &mut Index, id: u64, place: Place) {
        places.set(id, |_| Head { id, stamp: 0, state: !place.0 });
    }

    #[inline]
    pub fn prefetch(&self, place: Place) {
        self.tiers[place.tier()]
            .slots
            .get(place.slot() as usize)
            .inspect(|slot| shoal_tensor::prefetch(std::slice::from_ref(*slot)));
    }

    #[inline]
    pub fn get(&self, place: Place) -> (Head, &[f32]) {
        let tier = &self.tiers[place.tier()];
        (tier.slots[place.slot() as usize].head, tier.records.get(place.slot()))
    }

    fn slot(&mut self, place: Place) -> &mut Slot {
        &mut self.tiers[place.tier()].slots[place.slot() as usize]
    }

    /// Pins a row for `ticket`, and brings it to the device if there is room. Returns its place.
    pub fn pin(&mut self, place: Place, ticket: u64) -> Place {
        let slot = self.slot(place);
        (slot.needed, slot.is_hot) = (slot.needed.max(ticket), true);
        let Some(target) = place.is_on_host().then(|| self.tiers[0].victim(self.turn)).flatten()
        else {
            return place;
        };
        self.swap(Place(target), place);
        Place(target)
    }

    /// Takes a row from the servers, pinned for `ticket`. With no ticket, it only warms the host tier.
    pub fn insert(&mut self, head: Head, record: &[f32], ticket: Option<u64>) -> Option<Place> {
        if let Some(place) = self.find(head.id, Place::NOWHERE) {
            return Some(ticket.map_or(place, |ticket| self.pin(place, ticket)));
        }
        let on_device = ticket.and_then(|_| self.tiers[0].victim(self.turn)).map(Place);
        let place = match on_device {
            Some(place) if !self.slot(place).is_taken => place,
            // The device's victim goes down a tier, if that has room.
            _ => match (
                on_device,
                self.tiers[1].victim(self.turn).map(|slot| Place(slot | HOST_BIT)),
            ) {
                (Some(device), Some(host)) => {
                    self.vacate(host);
                    self.swap(device, host);
                    device
                }
                (device, host) => device.or(host)?,
            },
        };
        self.vacate(place);
        *self.slot(place) =
            Slot { head, needed: ticket.unwrap_or(0), is_taken: true, is_hot: false };
        if head.is_row() {
            self.tiers[place.tier()].records.get_mut(place.slot()).copy_from_slice(record);
        }
        Self::note(&mut self.places, head.id, place);
        Some(place)
    }

    fn vacate(&mut self, place: Place) {
        let slot = self.slot(place);
        if std::mem::take(&mut slot.is_taken) {
            let id = slot.head.id;
            self.places.remove(id);
        }
    }

    /// Trades the rows of two slots, of which one may be empty.
    fn swap(&mut self, device: Place, host: Place) {
        let [upper, lower] = &mut self.tiers;
        upper.records.get_mut(device.slot()).swap_with_slice(lower.records.get_mut(host.slot()));
        let slots =
            [&mut upper.slots[device.slot() as usize], &mut lower.slots[host.slot() as usize]];
        let [above, below] = slots;
        std::mem::swap(above, below);
        for (slot, place) in
            [(&*above, device), (&*below, host)].into_iter().filter(|(slot, _)| slot.is_taken)
        {
            Self::note(&mut self.places, slot.head.id, place);
            self.swaps += 1;
        }
        lower.free.extend((!below.is_taken).then_some(host.slot()));
    }

    /// Does to the rows that it has what the servers do to theirs.
    pub fn apply(&mut self, rules: &Rules<'_>, change: &Change) {
        let values = change.values().chunks(rules.settings.dim).map(Some);
        let pushed = self.find_all(change.ids()).into_iter().zip(values);
        let born = self.find_all(change.births()).into_iter().map(|place| (place, None));
        let present: Vec<_> = pushed.chain(born).filter(|it| it.0 != Place::NOWHERE).collect();
        let mut scratch = Vec::new();
        for (at, &(place, values)) in present.iter().enumerate() {
            if let Some(&(ahead, _)) = present.get(at + AHEAD) {
                self.prefetch(ahead);
                shoal_tensor::prefetch(self.tiers[ahead.tier()].records.get(ahead.slot()));
            }
            let Some((head, is_new)) = rules.judge(self.slot(place).head, values.is_some()) else {
                continue;
            };
            self.slot(place).head = head;
            if head.is_row() {
                rules.write(
                    head.id,
                    is_new,
                    self.tiers[place.tier()].records.get_mut(place.slot()),
                    values,
                    &mut scratch,
                );
            }
        }
    }
}
