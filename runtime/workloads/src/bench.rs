//! `shoal bench`: times a collective on float32, and checks every result.
//!
//! Each sample refills the buffer, passes a barrier and times the call. Up to 4 KiB it averages 16
//! calls. The slowest rank sets a sample's time.

use std::time::{Duration, Instant};

use serde::Serialize;
use shoal_collective::{Error, Op, World};

const WARM_UPS: usize = 2;
const SAMPLES: std::ops::RangeInclusive<usize> = 7..=2000;
const PAGE: usize = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_enum)]
    collective: Collective,
    /// Bytes from each rank, such as 8, 4K or 64M
    #[arg(long, num_args = 1.., value_delimiter = ',', value_parser = size, default_value = "8,4K,256K,4M,64M")]
    sizes: Vec<usize>,
    /// Use buffers that Shoal allocates, which the ranks of a pod reduce without copying
    #[arg(long)]
    shared: bool,
    /// Time to spend on each size
    #[arg(long, default_value_t = 150, value_name = "MS")]
    sample_ms: u64,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Collective {
    Allreduce,
    Broadcast,
    Allgather,
}

#[derive(Serialize)]
struct Row {
    op: Collective,
    bytes: usize,
    ranks: usize,
    median_us: f64,
    p90_us: f64,
    samples: usize,
}

/// Runs as one worker of a job. Rank 0 prints.
pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    shoal_collective::run(|world| {
        if world.rank() == 0 && !arguments.json {
            println!(
                "{:>12} {:>6} {:>12} {:>12} {:>8}",
                "bytes", "ranks", "median µs", "p90 µs", "GB/s"
            );
        }
        for &bytes in &arguments.sizes {
            let row @ Row { ranks, median_us, p90_us, .. } = measure(world, arguments, bytes)?;
            if world.rank() == 0 && arguments.json {
                println!("{}", serde_json::to_string(&row).expect("a row is plain data"));
            } else if world.rank() == 0 {
                let rate = bytes as f64 / median_us / 1e3;
                println!("{bytes:>12} {ranks:>6} {median_us:>12.2} {p90_us:>12.2} {rate:>8.2}");
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn measure(world: &mut World, arguments: &Arguments, bytes: usize) -> Result<Row, Error> {
    let (op, rank, ranks, count) = (arguments.collective, world.rank(), world.size(), bytes / 4);
    let len = count * if op == Collective::Allgather { ranks } else { 1 };
    let (mut shared, mut private);
    let data = if arguments.shared {
        shared = world.empty::<f32>(len)?;
        &mut shared[..]
    } else {
        private = vec![0f32; len + PAGE];
        let start = private.as_ptr().align_offset(PAGE);
        &mut private[start..][..len]
    };
    // Sums grow by a factor of `ranks` with each call, and must stay within float32.
    let calls = if bytes <= 4096 { 16.min(90 / ranks.ilog2().max(1)) } else { 1 };
    let growth = (ranks as f32).powi(calls as i32 - 1);
    let (start, mut times, mut more) = (Instant::now(), Vec::new(), [1u8]);
    while more == [1] {
        for block in data.chunks_mut(count) {
            block
                .iter_mut()
                .zip(0u32..)
                .for_each(|(value, at)| *value = (at % 256 + rank as u32 + 1) as i32 as f32);
        }
        world.barrier()?;
        let began = Instant::now();
        for _ in 0..calls {
            match op {
                Collective::Allreduce => world.allreduce(data, Op::Sum)?,
                Collective::Broadcast => world.broadcast(data, 0)?,
                Collective::Allgather => world.allgather_in_place(data)?,
            }
        }
        times.push(began.elapsed().as_secs_f64() * 1e6 / f64::from(calls));
        world.barrier()?;
        for (index, block) in data.chunks(count).enumerate() {
            let expected: [f32; 256] = std::array::from_fn(|at| match op {
                Collective::Allreduce => (ranks * at + ranks * (ranks + 1) / 2) as f32 * growth,
                _ => (at + index + 1) as f32,
            });
            let right =
                |all: bool, (got, want): (&f32, &f32)| all & ((got - want).abs() <= 1e-4 * want);
            if !block.chunks(256).all(|part| part.iter().zip(&expected).fold(true, right)) {
                return Err(Error::Invalid(format!(
                    "rank {rank} got a wrong result at {bytes} bytes"
                )));
            }
        }
        let samples = times.len().saturating_sub(WARM_UPS);
        let in_time = start.elapsed() < Duration::from_millis(arguments.sample_ms);
        more = [u8::from(samples < *SAMPLES.start() || (samples < *SAMPLES.end() && in_time))];
        world.allreduce(&mut more, Op::Min)?;
    }
    let times = &mut times[WARM_UPS..];
    world.allreduce(times, Op::Max)?;
    times.sort_by(f64::total_cmp);
    let samples = times.len();
    Ok(Row {
        op,
        bytes,
        ranks,
        median_us: times[samples / 2],
        p90_us: times[samples * 9 / 10],
        samples,
    })
}

fn size(text: &str) -> Result<usize, &'static str> {
    let text = text.to_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    let unit = ["K", "M", "G"]
        .iter()
        .zip([10, 20, 30])
        .find_map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = unit.unwrap_or((text, 0));
    let bytes = digits.trim().parse::<usize>().ok().and_then(|count| count.checked_mul(1 << shift));
    let fits = |bytes: &usize| (1..=8 << 30).contains(bytes) && bytes.is_multiple_of(4);
    bytes.filter(fits).ok_or("a size is a multiple of 4 bytes up to 8G, such as 8, 4K or 64M")
}
