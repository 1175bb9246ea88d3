//! Sharing work among the process's cores. No result depends on how it is shared.

use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Fewer numbers than this are not worth waking a thread for.
const LEAST_WORK: usize = 1 << 15;
/// Past this, memory is the limit.
const MOST_THREADS: usize = 16;

/// The agent sets `OMP_NUM_THREADS` to the process's share of its pod.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = shoal_core::env::read("OMP_NUM_THREADS").unwrap_or(cores).min(MOST_THREADS);
    let builder =
        ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "shoal-tables".into());
    (threads > 1).then(|| builder.build().ok()).flatten()
});

fn pool(work: usize) -> Option<&'static ThreadPool> {
    (work >= LEAST_WORK).then(|| POOL.as_ref()).flatten()
}

/// The number of threads that [`map`] would use.
pub fn count(work: usize) -> usize {
    pool(work).map_or(1, ThreadPool::current_num_threads)
}

/// `work` is about how many numbers all the items touch. `each` may call this too.
pub fn map<T: Send, R: Send>(
    work: usize,
    items: impl Iterator<Item = T>,
    each: impl Fn(T) -> R + Sync + Send,
) -> Vec<R> {
    let items: Vec<_> = items.collect();
    match pool(work).filter(|_| items.len() > 1) {
        Some(pool) => pool.install(|| items.into_par_iter().map(each).collect()),
        None => items.into_iter().map(each).collect(),
    }
}

/// The rows that one thread takes at a time, if each costs so much `work`.
pub fn chunk(work: usize) -> usize {
    (LEAST_WORK / work.max(1)).clamp(1, 1024)
}

/// The work of finding `ids` and touching so many `words` of each. A miss costs as much as a short row.
pub fn cost(ids: usize, words: usize) -> usize {
    ids.saturating_mul(words.max(16))
}
