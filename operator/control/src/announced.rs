//! A job's newest orders, and the last few changes that led to them.

use std::collections::VecDeque;

use shoal_proto::Orders;

/// An agent that is further behind gets the orders whole.
const CHANGES: usize = 8;

pub(crate) struct Announced {
    whole: Orders,
    /// The oldest first. The last changes nothing, and greets an agent that is up to date.
    changes: VecDeque<Orders>,
}

impl Announced {
    pub fn new(orders: &shoal_core::Orders, before: Option<&Self>) -> Self {
        let (whole, mut changes) = (Orders::whole(orders), VecDeque::new());
        if let Some(before) = before {
            changes.extend(before.changes.iter().rev().skip(1).take(CHANGES - 1).rev().cloned());
            changes.push_back(whole.change_from(&before.whole));
        }
        changes.push_back(whole.change_from(&whole));
        Self { whole, changes }
    }

    pub fn digest(&self) -> u64 {
        self.whole.digest
    }

    /// The next message for an agent that holds the orders with this digest.
    pub fn after(&self, known: u64) -> Orders {
        let fits = |it: &&Orders| it.change.as_ref().is_some_and(|it| it.base_digest == known);
        self.changes.iter().rfind(fits).unwrap_or(&self.whole).clone()
    }
}
