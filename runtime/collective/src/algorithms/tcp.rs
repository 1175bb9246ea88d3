//! Collectives among hosts.
//!
//! Every call opens on a hypercube, where a host talks to log n others. Small calls finish there.
//! Large ones go on around a ring, or by halving on the cube when the hosts fill it exactly.

use std::ops::Range;

use shoal_tensor::Reducer;
use shoal_transport::Error;
use shoal_transport::tcp::{Buffers, Exchange, Fold, Mesh};

use super::{part, pieces};

/// Up to this size, fewer rounds matter more than fewer bytes.
const SMALL_BYTES: usize = 64 << 10;
/// Large calls go a segment at a time, so that what one phase wrote is in cache for the next.
const SEGMENT_BYTES_PER_HOST: usize = 512 << 10;
/// Below this size, a copy stays in cache, and costs less than pinning pages and the barriers.
const LENT_BYTES_PER_HOST: usize = 2 << 20;

type Leg = Option<(usize, Range<usize>)>;

/// A mesh as the hosts' first ranks see it, numbered by host.
pub struct Hosts<'a> {
    pub mesh: &'a mut Mesh,
    /// Each host's first rank, and then the number of ranks.
    pub bounds: &'a [usize],
    pub me: usize,
}

impl Hosts<'_> {
    #[inline]
    fn me(&self) -> usize {
        self.me
    }

    #[inline]
    fn size(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline]
    fn exchange(&mut self, data: &mut [u8], exchange: &Exchange<'_>) -> Result<(), Error> {
        let by_rank = |leg: &Leg| leg.clone().map(|(host, range)| (self.bounds[host], range));
        let exchange = Exchange {
            send: by_rank(&exchange.send),
            receive: by_rank(&exchange.receive),
            fold: exchange.fold,
        };
        self.mesh.exchange(Buffers::One(data), &exchange)
    }
}

/// The hosts, folded onto a power of two. The first `spare` corners each stand for two neighbours,
/// of which the odd one does the work.
#[derive(Clone, Copy)]
struct Cube {
    corners: usize,
    spare: usize,
}

impl Cube {
    #[inline]
    fn of(hosts: usize) -> Self {
        let corners = 1 << hosts.ilog2();
        Self { corners, spare: hosts - corners }
    }

    /// The hosts that `corners` stand for.
    #[inline]
    fn hosts(self, corners: Range<usize>) -> Range<usize> {
        let first = |corner: usize| corner + corner.min(self.spare);
        first(corners.start)..first(corners.end)
    }

    /// Lets every host learn from every other. `carried(hosts)` is the range of `data` that holds
    /// what those hosts have to tell.
    #[inline]
    fn spread(
        mesh: &mut Hosts<'_>,
        data: &mut [u8],
        fold: Option<Fold<'_>>,
        carried: impl Fn(Range<usize>) -> Range<usize>,
    ) -> Result<(), Error> {
        let (me, cube, everyone) = (mesh.me(), Self::of(mesh.size()), 0..mesh.size());
        let mut swap =
            |send: Leg, receive: Leg, fold| mesh.exchange(data, &Exchange { send, receive, fold });
        let paired = me < 2 * cube.spare;
        if paired && me % 2 == 0 {
            swap(Some((me + 1, carried(me..me + 1))), None, None)?;
            return swap(None, Some((me + 1, carried(everyone))), None);
        }
        if paired {
            swap(None, Some((me - 1, carried(me - 1..me))), fold)?;
        }
        let corner = if paired { me / 2 } else { me - cube.spare };
        for span in (0..cube.corners.ilog2()).map(|round| 1 << round) {
            let known = |corner: usize| {
                let first = corner / span * span;
                carried(cube.hosts(first..first + span))
            };
            let other = corner ^ span;
            let peer = cube.hosts(other..other + 1).end - 1;
            swap(Some((peer, known(corner))), Some((peer, known(other))), fold)?;
        }
        if paired {
            swap(Some((me - 1, carried(everyone))), None, None)?;
        }
        Ok(())
    }

    /// The opening of a call that goes on elsewhere. Two hosts need none, as they have one link.
    fn agree(mesh: &mut Hosts<'_>) -> Result<(), Error> {
        if mesh.size() == 2 { Ok(()) } else { Self::barrier(mesh) }
    }

    fn barrier(mesh: &mut Hosts<'_>) -> Result<(), Error> {
        Self::spread(mesh, &mut [], None, |_| 0..0)
    }
}

#[inline]
pub fn allreduce(mesh: &mut Hosts<'_>, data: &mut [u8], reducer: Reducer) -> Result<(), Error> {
    let fold: Fold<'_> = &|into, from| reducer.fold(into, from);
    let (len, hosts) = (data.len(), mesh.size());
    if len <= SMALL_BYTES {
        return Cube::spread(mesh, data, Some(fold), |_| 0..len);
    }
    // Halving ends in a swap in place, which cannot be lent.
    let halving = hosts.is_power_of_two() && !is_lent(mesh, len);
    if !halving {
        Cube::agree(mesh)?;
    }
    lending(mesh, len, |mesh| {
        pieces(0..len, SEGMENT_BYTES_PER_HOST * hosts).try_for_each(|segment| {
            if halving {
                return halve(mesh, data, fold, segment, 1);
            }
            // A part that was sent is next written when its result comes, so the peer has had it.
            let me = mesh.me();
            ring(mesh, data, Some(fold), me, |host| part(&segment, hosts, host))?;
            ring(mesh, data, None, me + 1, |host| part(&segment, hosts, host))
        })
    })
}

fn is_lent(mesh: &Hosts<'_>, len: usize) -> bool {
    mesh.mesh.can_lend() && len >= LENT_BYTES_PER_HOST * mesh.size()
}

/// Does `work` on `len` bytes, without copying what it sends if that is worth two barriers.
///
/// After the first, every peer has the bytes. The second is for a host that gives up during the
/// first and reuses its buffer: a slower peer that read the changed bytes then cannot finish.
fn lending(
    mesh: &mut Hosts<'_>,
    len: usize,
    work: impl FnOnce(&mut Hosts<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    if !is_lent(mesh, len) {
        return work(mesh);
    }
    let (bounds, me) = (mesh.bounds, mesh.me);
    mesh.mesh.lend(|mesh| work(&mut Hosts { mesh, bounds, me }))?;
    Cube::barrier(mesh).and_then(|()| Cube::barrier(mesh))
}

/// Hands half of `whole` to the host `span` away, reduces the other half with the rest of the
/// cube, and swaps results. The last pair swap all they have, which is as many bytes in one round.
fn halve(
    mesh: &mut Hosts<'_>,
    data: &mut [u8],
    fold: Fold<'_>,
    whole: Range<usize>,
    span: usize,
) -> Result<(), Error> {
    let (peer, side) = (mesh.me() ^ span, usize::from(mesh.me() & span != 0));
    let swap = |send: &Range<usize>, receive: &Range<usize>, fold| Exchange {
        send: Some((peer, send.clone())),
        receive: Some((peer, receive.clone())),
        fold,
    };
    if span * 2 == mesh.size() {
        return mesh.exchange(data, &swap(&whole, &whole, Some(fold)));
    }
    let (kept, given) = (part(&whole, 2, side), part(&whole, 2, 1 - side));
    mesh.exchange(data, &swap(&given, &kept, Some(fold)))?;
    halve(mesh, data, fold, kept.clone(), span * 2)?;
    mesh.exchange(data, &swap(&kept, &given, None))
}

/// Passes parts once around the ring. This host begins by sending part `first`.
fn ring(
    mesh: &mut Hosts<'_>,
    data: &mut [u8],
    fold: Option<Fold<'_>>,
    first: usize,
    part: impl Fn(usize) -> Range<usize>,
) -> Result<(), Error> {
    let (hosts, (before, after)) = (mesh.size(), neighbours(mesh));
    (0..hosts - 1).try_for_each(|round| {
        let send = Some((after, part((first + hosts - round) % hosts)));
        let receive = Some((before, part((first + hosts - round - 1) % hosts)));
        mesh.exchange(data, &Exchange { send, receive, fold })
    })
}

fn neighbours(mesh: &Hosts<'_>) -> (usize, usize) {
    ((mesh.me() + mesh.size() - 1) % mesh.size(), (mesh.me() + 1) % mesh.size())
}

/// `owned(hosts)` is the range of `data` that those neighbouring hosts begin with.
pub fn allgather(
    mesh: &mut Hosts<'_>,
    data: &mut [u8],
    owned: impl Fn(Range<usize>) -> Range<usize>,
) -> Result<(), Error> {
    lending(mesh, data.len(), |mesh| {
        if data.len() <= SMALL_BYTES || mesh.size().is_power_of_two() {
            return Cube::spread(mesh, data, None, owned);
        }
        Cube::agree(mesh)?;
        ring(mesh, data, None, mesh.me(), |host| owned(host..host + 1))
    })
}

pub fn broadcast(mesh: &mut Hosts<'_>, data: &mut [u8], root: usize) -> Result<(), Error> {
    let len = data.len();
    lending(mesh, len, |mesh| {
        if len > SMALL_BYTES && mesh.size() > 2 {
            return Cube::agree(mesh).and_then(|()| chain(mesh, data, root));
        }
        Cube::spread(mesh, data, None, |hosts| if hosts.contains(&root) { 0..len } else { 0..0 })
    })
}

/// From the root around the ring. Each host passes on one piece while it takes the next.
fn chain(mesh: &mut Hosts<'_>, data: &mut [u8], root: usize) -> Result<(), Error> {
    let (before, after) = neighbours(mesh);
    let mut send = None;
    for piece in pieces(0..data.len(), SEGMENT_BYTES_PER_HOST) {
        let receive = (mesh.me() != root).then(|| (before, piece.clone()));
        mesh.exchange(data, &Exchange { send, receive, fold: None })?;
        send = (after != root).then_some((after, piece));
    }
    mesh.exchange(data, &Exchange { send, ..Exchange::default() })
}
