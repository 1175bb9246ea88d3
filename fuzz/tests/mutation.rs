//! Runs every target on seeded damage.
//!
//! `SHOAL_FUZZ_TIMES` multiplies the runs, `SHOAL_FUZZ_SEED` draws other damage, and
//! `SHOAL_FUZZ_TARGET` picks the targets whose names have that text.

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use shoal_core::{digest, env, limits};
use shoal_fuzz::{Target, mutate::mutate, targets};

/// A run may take this much from the heap, and so many bytes more for each of its input.
const BASE_BYTES: usize = 2 << 20;
const BYTES_PER_BYTE: usize = 100;
/// The heap refuses to grow past this. Mapped memory counts towards it once it is touched.
const CAP_BYTES: usize = 1 << 30;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
/// From any thread.
static PANIC: Mutex<Option<String>> = Mutex::new(None);

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: every block comes from the system's allocator, and goes back to it.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let live = LIVE.load(Relaxed).saturating_add(layout.size());
        PEAK.fetch_max(live, Relaxed);
        if live > CAP_BYTES {
            return std::ptr::null_mut();
        }
        LIVE.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller has made the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller has made the same promises.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn damaged_input_causes_no_panic_and_takes_memory_in_proportion() {
    let times: u64 = env::optional("SHOAL_FUZZ_TIMES").unwrap().unwrap_or(1);
    let seed: u64 = env::optional("SHOAL_FUZZ_SEED").unwrap().unwrap_or(0);
    let wanted: String = env::optional("SHOAL_FUZZ_TARGET").unwrap().unwrap_or_default();
    let (mut targets, mut failures) = (targets::all(), Vec::new());
    targets.retain(|(name, ..)| name.contains(&wanted));
    assert!(!targets.is_empty(), "no target's name has {wanted:?}");
    for (name, runs, mut target) in targets {
        let (start, mut pieces) = (Instant::now(), 0);
        let is_taken = target(&mut |piece| {
            pieces += 1;
            piece.into()
        });
        assert!(is_taken, "{name}: the undamaged input was refused");
        // Room for a message is made once its length is known to be within the limit.
        let base = BASE_BYTES
            + match name {
                "notices" => limits::MESSAGE_BYTES,
                "federated requests" => shoal_federated::fuzzing::STAGING_BYTES,
                _ => 0,
            };
        let usual = panic::take_hook();
        panic::set_hook(Box::new(|panic| _ = PANIC.lock().get_or_insert(panic.to_string())));
        let taken = (0..runs * times).try_fold(0, |taken, number| {
            let random = StdRng::seed_from_u64(digest((name, seed, number)));
            let outcome = run(&mut target, pieces, base, random);
            outcome
                .map(|it| taken + u64::from(it))
                .map_err(|why| format!("{name}, run {number}: {why}"))
        });
        panic::set_hook(usual);
        match taken {
            Ok(taken) => {
                println!("{name}: {taken} of {} accepted, in {:.1?}", runs * times, start.elapsed())
            }
            Err(failure) => failures.push(failure),
        }
        assert!(most_resident_bytes() < CAP_BYTES, "{name} passed the cap with mapped memory");
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// Damages one of the target's `pieces`. True if the input was accepted all the same.
fn run(
    target: &mut Target,
    pieces: usize,
    base: usize,
    mut random: StdRng,
) -> Result<bool, String> {
    let (chosen, mut numbers) = (random.random_range(0..pieces), 0..);
    let (mut damaged, mut len, before) = (Vec::new(), 0, LIVE.load(Relaxed));
    let mut damage = |valid: &[u8]| {
        let mut piece = valid.to_vec();
        if numbers.next() == Some(chosen) {
            let peak = PEAK.load(Relaxed);
            piece = mutate(valid, &mut random);
            damaged.clone_from(&piece);
            PEAK.store(peak, Relaxed); // What that took is not the target's.
        }
        len += piece.len();
        piece
    };
    PEAK.store(before, Relaxed);
    let is_taken = panic::catch_unwind(AssertUnwindSafe(|| target(&mut damage))).unwrap_or(false);
    let used = PEAK.load(Relaxed).saturating_sub(before);
    let excess = (used > base + BYTES_PER_BYTE * len).then(|| format!("{len} bytes took {used}"));
    PANIC.lock().take().or(excess).map_or(Ok(is_taken), |why| {
        Err(format!("{why}\npiece {chosen} was {:.2000}", damaged.escape_ascii().to_string()))
    })
}

fn most_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|&word| word != "VmHWM:");
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
}
