//! A call's signature. It travels with every frame and meeting, so ranks that disagree find out
//! instead of hanging or mixing their data.

use std::fmt;

use shoal_tensor::{DType, Element, Op};
use shoal_transport::Signature;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Allreduce,
    Broadcast,
    Allgather,
    Barrier,
    Checkpoint,
    Finish,
}

/// The first word holds the kind, type and operation, a byte each, and the root in its upper half.
/// The second holds the element count.
#[derive(Clone, Copy)]
pub(crate) struct Call(pub Signature);

impl Call {
    #[inline]
    pub fn bare(kind: Kind) -> Self {
        Self([kind as u64, 0])
    }

    #[inline]
    pub fn on<T: Element>(kind: Kind, count: usize) -> Self {
        Self([kind as u64 | (T::DTYPE as u64) << 8, count as u64])
    }

    #[inline]
    pub fn with_op(self, op: Op) -> Self {
        Self([self.0[0] | (op as u64) << 16, self.0[1]])
    }

    #[inline]
    pub fn with_root(self, root: usize) -> Self {
        Self([self.0[0] | (root as u64) << 32, self.0[1]])
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self([word, count]) = *self;
        let [kind, dtype, op, ..] = word.to_le_bytes().map(usize::from);
        let (Some(dtype), Some(op)) = (DType::ALL.get(dtype), Op::ALL.get(op)) else {
            return f.write_str("something unknown");
        };
        let is = |other: Kind| kind == other as usize;
        match () {
            () if is(Kind::Allreduce) => write!(f, "allreduce({count} × {dtype}, {op})"),
            () if is(Kind::Broadcast) => {
                write!(f, "broadcast({count} × {dtype}, root {})", word >> 32)
            }
            () if is(Kind::Allgather) => write!(f, "allgather({count} × {dtype})"),
            () if is(Kind::Barrier) => f.write_str("barrier()"),
            () if is(Kind::Checkpoint) => f.write_str("checkpoint()"),
            () if is(Kind::Finish) => f.write_str("finish()"),
            () => f.write_str("something unknown"),
        }
    }
}
