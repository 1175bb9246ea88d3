//! `shoal bench`: times a collective on float32, and checks every result.
//!
//! Each sample refills the buffer, passes a barrier and times the call. Up to 4 KiB it averages 16
//! calls. The slowest rank sets a sample's time.

use std::time::{Duration, Instant};

use serde::Serialize;
use shoal_collective::cuda::{Device, Lane, Memory};
use shoal_collective::{DType, Error, Op, Pattern, World};

const WARM_UPS: usize = 2;
const SAMPLES: std::ops::RangeInclusive<usize> = 7..=2000;
const PAGE: usize = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_enum)]
    collective: Collective,
    /// Bytes from one rank to another, such as 8, 4K or 64M
    #[arg(long, num_args = 1.., value_delimiter = ',', value_parser = size, default_value = "8,4K,256K,4M,64M")]
    sizes: Vec<usize>,
    /// Use buffers that Shoal allocates, which the ranks of a pod reduce without copying
    #[arg(long)]
    shared: bool,
    /// Where the buffers are. Each rank takes the GPU of its local rank
    #[arg(long, value_enum, default_value_t = Place::Cpu)]
    device: Place,
    /// Time to spend on each size
    #[arg(long, default_value_t = 150, value_name = "MS")]
    sample_ms: u64,
    /// Print a line of JSON for each size
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Collective {
    Allreduce,
    Broadcast,
    Allgather,
    Reduce,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    Barrier,
    /// From each rank to the next
    Send,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Place {
    Cpu,
    Cuda,
}

impl Arguments {
    /// Whether this machine can do as they ask.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.device == Place::Cuda {
            Device::count().map_err(Error::from)?;
            anyhow::ensure!(
                self.collective.pattern().is_some() && !self.shared,
                "barrier, send and --shared work on the host only"
            );
        }
        Ok(())
    }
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
    arguments.check()?;
    shoal_collective::run(|world| {
        if world.rank() == 0 && !arguments.json {
            println!(
                "{:>12} {:>6} {:>12} {:>12} {:>8}",
                "bytes", "ranks", "median µs", "p90 µs", "GB/s"
            );
        }
        let is_barrier = arguments.collective == Collective::Barrier;
        for &bytes in if is_barrier { &[4][..] } else { &arguments.sizes } {
            let row @ Row { ranks, median_us, p90_us, .. } = measure(world, arguments, bytes)?;
            if world.rank() == 0 && arguments.json {
                println!("{}", serde_json::to_string(&row).expect("a row is plain data"));
            } else if world.rank() == 0 {
                let rate = row.bytes as f64 / median_us / 1e3;
                let bytes = row.bytes;
                println!("{bytes:>12} {ranks:>6} {median_us:>12.2} {p90_us:>12.2} {rate:>8.2}");
            }
        }
        Ok(())
    })?;
    Ok(())
}

impl Collective {
    /// How many blocks a rank's buffer has, and how many its separate input.
    fn blocks(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::Allreduce | Self::Broadcast | Self::Reduce | Self::Barrier => (1, 0),
            Self::Allgather => (ranks, 0),
            Self::Gather => (ranks, 1),
            Self::Scatter | Self::ReduceScatter => (1, ranks),
            Self::AllToAll => (ranks, ranks),
            Self::Send => (1, 1),
        }
    }

    fn pattern(self) -> Option<Pattern> {
        Some(match self {
            Self::Allreduce => Pattern::Allreduce(Op::Sum),
            Self::Broadcast => Pattern::Broadcast(0),
            Self::Allgather => Pattern::Allgather,
            Self::Reduce => Pattern::Reduce(Op::Sum, 0),
            Self::Gather => Pattern::Gather(0),
            Self::Scatter => Pattern::Scatter(0),
            Self::ReduceScatter => Pattern::ReduceScatter(Op::Sum),
            Self::AllToAll => Pattern::AllToAll,
            Self::Barrier | Self::Send => return None,
        })
    }

    /// `memory` has `len` values of the buffer, and then the input.
    fn call_on_device(
        self,
        world: &World,
        (lane, memory): &(Lane, Memory),
        len: usize,
        count: usize,
    ) -> Result<(), Error> {
        let blocks: Vec<_> = memory.span().chunks(4 * count).collect();
        let (outputs, inputs) = blocks.split_at(len / count);
        let inputs = if self == Self::Allgather { &outputs[world.rank()..][..1] } else { inputs };
        world.perform_on_device(
            self.pattern().expect("it was checked"),
            DType::F32,
            (inputs, outputs),
            &lane.mark()?,
        )
    }

    #[inline]
    fn call(
        self,
        world: &World,
        data: &mut [f32],
        input: &[f32],
        count: usize,
    ) -> Result<(), Error> {
        let inputs = || input.chunks(count).collect::<Vec<_>>();
        let (rank, ranks) = (world.rank(), world.size());
        match self {
            Self::Allreduce => world.allreduce(data, Op::Sum),
            Self::Broadcast => world.broadcast(data, 0),
            Self::Allgather => world.allgather_in_place(data),
            Self::Reduce => world.reduce(data, Op::Sum, 0),
            Self::Gather => world.gather(input, &mut data.chunks_mut(count).collect::<Vec<_>>(), 0),
            Self::Scatter => world.scatter(&inputs(), data, 0),
            Self::ReduceScatter => world.reduce_scatter(&inputs(), data, Op::Sum),
            Self::AllToAll => {
                world.all_to_all(&inputs(), &mut data.chunks_mut(count).collect::<Vec<_>>())
            }
            Self::Barrier => world.barrier(),
            Self::Send if ranks == 1 => world.all_to_all(&[input], &mut [data]),
            Self::Send => {
                // Odd ranks receive first, so that a ring of large sends cannot wait for itself.
                let send = |turn: usize| {
                    if rank % 2 == turn { world.send(input, (rank + 1) % ranks, 0) } else { Ok(()) }
                };
                send(0)?;
                world.recv(data, Some((rank + ranks - 1) % ranks), 0)?;
                send(1)
            }
        }
    }

    /// Element `at` of the buffer's `block` after `calls` calls, when rank `r` began with `at + r + 1`.
    fn expected(self, world: &World, block: usize, at: usize, calls: u32) -> f32 {
        let (rank, ranks) = (world.rank(), world.size());
        let (from, sum) =
            (|rank: usize| (at + rank + 1) as f32, (ranks * at + ranks * (ranks + 1) / 2) as f32);
        match self {
            Self::Allreduce => sum * (ranks as f32).powi(calls as i32 - 1),
            Self::Reduce if rank == 0 => from(0) + (sum - from(0)) * calls as f32,
            Self::ReduceScatter => sum,
            Self::Broadcast | Self::Scatter => from(0),
            Self::Allgather | Self::AllToAll => from(block),
            Self::Gather if rank == 0 => from(block),
            Self::Send => from((rank + ranks - 1) % ranks),
            Self::Reduce | Self::Gather | Self::Barrier => from(rank),
        }
    }
}

fn measure(world: &World, arguments: &Arguments, bytes: usize) -> Result<Row, Error> {
    let (op, rank, ranks, count) = (arguments.collective, world.rank(), world.size(), bytes / 4);
    let (len, input_len) = op.blocks(ranks);
    let (mut shared, mut private, len, all) =
        (None, Vec::new(), len * count, (len + input_len) * count);
    let both = if arguments.shared {
        &mut shared.insert(world.empty::<f32>(all)?)[..]
    } else {
        private.resize(all + PAGE, 0f32);
        let start = private.as_ptr().align_offset(PAGE);
        &mut private[start..][..all]
    };
    let device =
        (arguments.device == Place::Cuda).then(|| Device::own_ordinal().and_then(Device::get));
    let mut device = device
        .map(|it| it.and_then(|it| Ok((Lane::new(it)?, Memory::new(it, 4 * all)?))))
        .transpose()?;
    // Sums grow by a factor of `ranks` with each call, and must stay within float32.
    let calls = if bytes <= 4096 { 16.min(90 / ranks.ilog2().max(1)) } else { 1 };
    let (start, mut times, mut more) = (Instant::now(), Vec::new(), [1u8]);
    while more == [1] {
        for block in both.chunks_mut(count) {
            block
                .iter_mut()
                .zip(0u32..)
                .for_each(|(value, at)| *value = (at % 256 + rank as u32 + 1) as i32 as f32);
        }
        if let Some((lane, memory)) = &mut device {
            lane.upload(both, memory.span()).and_then(|()| lane.synchronize())?;
        }
        let (data, input) = both.split_at_mut(len);
        world.barrier()?;
        let began = Instant::now();
        (0..calls).try_for_each(|_| match &device {
            Some(device) => op.call_on_device(world, device, len, count),
            None => op.call(world, data, input, count),
        })?;
        times.push(began.elapsed().as_secs_f64() * 1e6 / f64::from(calls));
        world.barrier()?;
        device.as_mut().map(|(lane, memory)| lane.download(memory.span(), data)).transpose()?;
        for (index, block) in data.chunks(count).enumerate() {
            let expected: [f32; 256] =
                std::array::from_fn(|at| op.expected(world, index, at, calls));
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
        bytes: if op == Collective::Barrier { 0 } else { bytes },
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
