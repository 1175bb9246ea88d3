//! A call's signature. It travels with every frame and meeting, so ranks that disagree find out
//! instead of hanging or mixing their data.

use std::fmt;

use shoal_tensor::{DType, Element, Op};
use shoal_transport::Signature;
use shoal_transport::tcp::Label;

/// The numbers travel between workers, so new ones go last.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Allreduce,
    Broadcast,
    Allgather,
    Barrier,
    Checkpoint,
    Finish,
    Reduce,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    AllreduceWith,
    CreateGroup,
    RollCall,
    AllreduceWeighted,
    OpenDevice,
}

const NAMES: [&str; 16] = [
    "allreduce",
    "broadcast",
    "allgather",
    "barrier",
    "checkpoint",
    "finish",
    "reduce",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "allreduce_with",
    "create_group",
    "the trainer",
    "allreduce_weighted",
    "a collective",
];

/// The first word holds the kind, type, operation and whether it is on a GPU, a byte each, and the root
/// in its upper half. The second holds the element count. All but the kind are stored plus one, and 0 means none.
#[derive(Clone, Copy)]
pub(crate) struct Call(pub Signature);

impl Call {
    #[inline]
    pub fn bare(kind: Kind) -> Self {
        Self([kind as u64, 0])
    }

    #[inline]
    pub fn on<T: Element>(kind: Kind) -> Self {
        Self::of(kind, T::DTYPE)
    }

    #[inline]
    pub fn of(kind: Kind, dtype: DType) -> Self {
        Self::bare(kind).with(8, dtype as usize)
    }

    pub fn on_device(self) -> Self {
        self.with(24, 0)
    }

    #[inline]
    pub fn count(self, count: usize) -> Self {
        Self([self.0[0], count as u64 + 1])
    }

    #[inline]
    pub fn op(self, op: Op) -> Self {
        self.with(16, op as usize)
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        self.with(32, root)
    }

    #[inline]
    fn with(self, shift: u32, value: usize) -> Self {
        Self([self.0[0] | (value as u64 + 1) << shift, self.0[1]])
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self([word, count]) = *self;
        let [kind, dtype, op, device, ..] = word.to_le_bytes().map(usize::from);
        let elements =
            DType::ALL.get(dtype.wrapping_sub(1)).map(|dtype| match count.checked_sub(1) {
                Some(count) => format!("{count} × {dtype}"),
                None => dtype.to_string(),
            });
        let op = Op::ALL.get(op.wrapping_sub(1)).map(Op::to_string);
        let root = (word >> 32).checked_sub(1).map(|root| format!("root {root}"));
        let arguments: Vec<_> = [elements, op, root, (device > 0).then(|| "on a GPU".into())]
            .into_iter()
            .flatten()
            .collect();
        write!(f, "{}({})", NAMES.get(kind).unwrap_or(&"something unknown"), arguments.join(", "))
    }
}

pub(crate) fn label<T: Element>(count: usize, tag: u64) -> Label {
    Label { tag, kind: T::DTYPE as u64, len: (count * size_of::<T>()) as u64 }
}

pub(crate) fn describe(Label { tag, kind, len }: Label) -> String {
    let dtype = DType::ALL.get(kind as usize).unwrap_or(&DType::U8);
    format!("{} × {dtype}, tag {tag}", len / dtype.bytes() as u64)
}
