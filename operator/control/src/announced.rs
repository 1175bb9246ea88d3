//! A job's newest orders, and the last few changes that led to them.

use std::collections::VecDeque;

use prost::Message;
use prost::bytes::Bytes;
use shoal_proto::Orders;

/// An agent that is further behind gets the orders whole.
const CHANGES: usize = 8;

pub(crate) struct Announced {
    whole: Orders,
    encoded: Encoded,
    /// By their base's digest, the oldest first. The last changes nothing, and greets an agent that
    /// is up to date.
    changes: VecDeque<(u64, Encoded)>,
}

#[derive(Clone)]
pub(crate) struct Encoded {
    /// Of the orders that it leads to.
    pub digest: u64,
    pub bytes: Bytes,
}

impl Announced {
    pub fn new(orders: &shoal_core::Orders, before: Option<&Self>) -> Self {
        let (whole, mut changes) = (Orders::whole(orders), VecDeque::new());
        let encode = |it: &Orders| Encoded { digest: it.digest, bytes: it.encode_to_vec().into() };
        if let Some(before) = before {
            changes.extend(before.changes.iter().rev().skip(1).take(CHANGES - 1).rev().cloned());
        }
        for base in before.map(|it| &it.whole).into_iter().chain([&whole]) {
            changes.push_back((base.digest, encode(&whole.change_from(base))));
        }
        Self { encoded: encode(&whole), whole, changes }
    }

    pub fn digest(&self) -> u64 {
        self.whole.digest
    }

    /// The next message for an agent that holds the orders with this digest.
    pub fn after(&self, known: u64) -> Encoded {
        self.changes.iter().rfind(|it| it.0 == known).map_or(&self.encoded, |it| &it.1).clone()
    }
}
