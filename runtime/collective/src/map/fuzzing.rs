//! Both ends of a call, for `shoal-fuzz`.

use shoal_core::WorkerId;

use super::{Map, Share, wire};
use crate::Damage;

/// Each share and answer passes through `damage`. True if the outputs of two calls were collected.
pub fn call(damage: Damage<'_>) -> bool {
    let mut map = Map::new("echo".into(), vec!["data".into(); 3], <_>::default());
    let (workers, params) = ([1, 2].map(WorkerId), [[1.0]; 3].into_iter().collect());
    (0..2).all(|_| {
        let shares = map.shares(&workers, &params);
        let answers = shares.iter().map(|share| {
            let Share { jobs, params, .. } = Share::decode(damage(&share.encode()))?;
            wire::decode(damage(&wire::encode(&Ok((params, vec![0.5; jobs.len()])))))
        });
        let jobs = Vec::from_iter(shares.iter().map(|share| share.jobs.clone()));
        let answers = answers.collect::<Result<Vec<_>, _>>();
        answers.and_then(|answers| map.collect(&workers, &jobs, &answers)).is_ok()
    })
}
