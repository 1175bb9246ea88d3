//! The map for functions written in Rust.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use super::{Answer, Map, Pool, Ragged, Share, Worker};
use crate::{Error, World};

/// Takes the shared parameters, and one job's parameters and data.
pub type Function = fn(&[f64], &[f64], &[f64]) -> Result<Vec<f64>, String>;

/// Runs `main` on one worker, while the others serve its maps of `functions`. If that worker is
/// lost, another runs `main` from the start. Only the one that finishes it gets its result.
pub fn run_pool<T>(
    functions: &[(&'static str, Function)],
    mut main: impl FnMut(&mut Pool, &mut World) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let Some(mut world) = World::init()? else { return Ok(None) };
    let functions = functions.iter().copied().collect();
    let mut pool = Pool::new(Box::new(Functions { functions, maps: HashMap::new() }));
    let mut drive = || {
        while pool.serve(&mut world)? {
            match main(&mut pool, &mut world) {
                Err(Error::MembershipChanged(_)) => {}
                result => {
                    return result.and_then(|value| pool.finish(&mut world).map(|()| Some(value)));
                }
            }
        }
        Ok(None)
    };
    drive().or_else(|error| if let Error::Dismissed = error { Ok(None) } else { Err(error) })
}

impl Pool {
    /// A map of the function of that name, with a job for each row of `data`.
    pub fn map_rect(&self, function: &str, data: &Ragged) -> Map {
        let bytes = |row| shoal_storage::Bytes::copy_from_slice(bytemuck::cast_slice(row));
        self.map(function.to_owned().into(), data.rows().map(bytes).collect())
    }
}

struct Functions {
    functions: HashMap<&'static str, Function>,
    /// Each one's function's name, and its jobs' data.
    maps: HashMap<u64, (String, HashMap<u64, Vec<f64>>)>,
}

impl Worker for Functions {
    fn run(&mut self, share: Share) -> Result<Answer, Error> {
        self.maps.retain(|map, _| !share.dropped.contains(map));
        let (name, data) = self.maps.entry(share.map).or_default();
        if !share.function.is_empty() {
            *name = String::from_utf8_lossy(&share.function).into();
        }
        data.extend(
            share.data.iter().map(|(job, bytes)| (*job, bytemuck::pod_collect_to_vec(bytes))),
        );
        let (mut outputs, mut seconds) = (Ragged::default(), Vec::new());
        for (&job, params) in share.jobs.iter().zip(share.params.rows()) {
            let Some((function, data)) = self.functions.get(&**name).zip(data.get(&job)) else {
                return Ok(Err((job, format!("the pool has no function named {name:?}"))));
            };
            let start = Instant::now();
            match catch_unwind(AssertUnwindSafe(|| function(&share.shared, params, data))) {
                Ok(Ok(output)) => outputs.push(&output),
                Ok(Err(message)) => return Ok(Err((job, message))),
                Err(_) => return Ok(Err((job, "it panicked".into()))),
            }
            seconds.push(start.elapsed().as_secs_f64());
        }
        Ok(Ok((outputs, seconds)))
    }
}
