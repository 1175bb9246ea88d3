//! NCCL, in its non-blocking mode: no call waits for a peer, so any can be given up.
//!
//! cudarc's loader never tries `libnccl.so.2`, the only name in PyTorch's wheel, and its communicator
//! blocks. So the few calls that Shoal makes are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use shoal_tensor::{DType, Op};

use crate::device::Handle;
use crate::{Device, Span, Stream, libraries};

/// A library's path, or `off`.
pub const VARIABLE: &str = "SHOAL_NCCL";
/// In earlier ones a non-blocking call that has ended stays in its thread's storage until the
/// communicator's next call, which breaks a thread that has two communicators.
const OLDEST: i32 = 2_26_02;
/// NCCL takes this over a communicator's own configuration.
const BLOCKING: &str = "NCCL_COMM_BLOCKING";
const IN_PROGRESS: c_int = 7;

type Pointer = *mut c_void;

/// Where the ranks of one communicator meet.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// `ncclConfig_t` as release 2.14 had it. Later ones read `size` bytes, and default the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

macro_rules! calls {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Calls {
            $($name: unsafe extern "C" fn($($type),*) -> $result,)*
            _library: Library,
        }

        impl Calls {
            fn of(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of `nccl.h`, and the library stays loaded beside them.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library }) }
            }
        }
    };
}

calls! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Pointer) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> c_int;
    ncclCommInitRankConfig(*mut Pointer, c_int, Id, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Pointer, *mut c_int) -> c_int;
    ncclCommAbort(Pointer) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> c_int;
    ncclReduce(u64, u64, usize, c_int, c_int, c_int, Pointer, Pointer) -> c_int;
    ncclReduceScatter(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> c_int;
    ncclBroadcast(u64, u64, usize, c_int, c_int, Pointer, Pointer) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, Pointer, Pointer) -> c_int;
    ncclSend(u64, usize, c_int, c_int, Pointer, Pointer) -> c_int;
    ncclRecv(u64, usize, c_int, c_int, Pointer, Pointer) -> c_int;
}

pub struct Nccl {
    calls: Calls,
    /// Such as `2.28.9`.
    pub version: String,
}

impl Nccl {
    /// The error says why there is none.
    pub fn get() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Nccl, String>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, String> {
        let file = std::env::var(VARIABLE).unwrap_or_else(|_| "libnccl.so.2".into());
        if file == "off" {
            return Err(format!("{VARIABLE} is off"));
        }
        if std::env::var(BLOCKING).is_ok_and(|value| value.trim() == "1") {
            return Err(format!("with {BLOCKING}=1, a call that waits for a lost rank never ends"));
        }
        let library = libraries::load(&[&file]).ok_or(format!("{file} cannot be loaded"))?;
        let (calls, mut code) = (
            Calls::of(library)
                .map_err(|error| format!("{file} is not NCCL 2.26 or later: {error}"))?,
            0,
        );
        // SAFETY: the pointer is to one integer.
        unsafe { (calls.ncclGetVersion)(&mut code) };
        let version = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
        if code < OLDEST {
            Err(format!("NCCL {version} is older than 2.26"))
        } else {
            Ok(Self { calls, version })
        }
    }

    pub fn new_id(&self) -> Result<Id, String> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to one id.
        self.check(unsafe { (self.calls.ncclGetUniqueId)(&mut id) }).map(|_| id)
    }

    /// False while the call is in progress.
    fn check(&self, code: c_int) -> Result<bool, String> {
        if matches!(code, 0 | IN_PROGRESS) {
            return Ok(code == 0);
        }
        // SAFETY: both give text of NCCL's own, and the second needs no communicator.
        let [kind, last] = unsafe {
            [(self.calls.ncclGetErrorString)(code), (self.calls.ncclGetLastError)(null_mut())]
                .map(|it| CStr::from_ptr(it).to_string_lossy())
        };
        Err(format!("NCCL {}: {kind}. {last}", self.version).trim_end_matches(['.', ' ']).into())
    }
}

/// A type and an operation, as NCCL numbers them.
#[derive(Clone, Copy)]
pub struct Reduction {
    dtype: c_int,
    op: c_int,
    bytes: usize,
}

impl Reduction {
    /// Nothing if NCCL lacks it.
    pub fn of(dtype: DType, op: Op) -> Option<Self> {
        use DType::*;
        let (kind, op) = match (dtype, op) {
            (Bool, Op::Sum | Op::Or) => (U8, Op::Max),
            (Bool, Op::Product | Op::And) => (U8, Op::Min),
            (Bool, op) => (U8, op),
            other => other,
        };
        let kind =
            [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16].iter().position(|&it| it == kind)?;
        let op =
            [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Mean].iter().position(|&it| it == op)?;
        Some(Self { dtype: kind as c_int, op: op as c_int, bytes: dtype.bytes() })
    }
}

/// One of NCCL's calls. Of two spans, the first is read and the second is written.
#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    Allreduce(Span<'a>, Reduction),
    /// To a root.
    Reduce(Span<'a>, Span<'a>, Reduction, usize),
    ReduceScatter(Span<'a>, Span<'a>, Reduction),
    Broadcast(Span<'a>, usize),
    Allgather(Span<'a>, Span<'a>),
    Send(Span<'a>, usize),
    Receive(Span<'a>, usize),
}

/// Dropping it aborts it, which makes its kernels end. Nothing else ends without the peers' help.
pub struct Communicator {
    nccl: &'static Nccl,
    device: &'static Device,
    handle: Handle<c_void>,
}

impl Communicator {
    /// It is of use once [`Self::is_ready`].
    pub fn open(
        nccl: &'static Nccl,
        device: &'static Device,
        id: Id,
        rank: usize,
        size: usize,
    ) -> Result<Self, String> {
        let mut own = Self { nccl, device, handle: Handle(null_mut()) };
        let size_of_config = std::mem::offset_of!(Config, blocking) + size_of::<c_int>();
        let mut config =
            Config { size: size_of_config, magic: 0xcafe_beef, version: 2_14_00, blocking: 0 };
        // SAFETY: the pointers are to one handle and one configuration.
        let open = || unsafe {
            (nccl.calls.ncclCommInitRankConfig)(
                &mut own.handle.0,
                size as c_int,
                id,
                rank as c_int,
                &mut config,
            )
        };
        nccl.check(device.within(open).map_err(|error| format!("cannot {error}"))?)?;
        Ok(own)
    }

    /// Whether its opening, or the start of the last transfers, is over. Until then, their kernels may
    /// not be on the stream. After an error it must be dropped.
    pub fn is_ready(&mut self) -> Result<bool, String> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the pointer is to one integer.
        let code = unsafe { (self.nccl.calls.ncclCommGetAsyncError)(self.handle.0, &mut state) };
        self.nccl.check(code).and_then(|_| self.nccl.check(state))
    }

    /// Starts the `transfers` together.
    pub fn start(&mut self, stream: &Stream, transfers: &[Transfer<'_>]) -> Result<(), String> {
        const BYTE: c_int = 1;
        let (calls, own, on) = (&self.nccl.calls, self.handle.0, stream.handle.0.cast());
        // SAFETY: the communicator and the stream are alive, and each count is within its spans.
        let start = |transfer: &Transfer<'_>| unsafe {
            match *transfer {
                Transfer::Allreduce(data, it) => (calls.ncclAllReduce)(
                    data.address(),
                    data.address(),
                    data.len() / it.bytes,
                    it.dtype,
                    it.op,
                    own,
                    on,
                ),
                Transfer::Reduce(from, to, it, root) => (calls.ncclReduce)(
                    from.address(),
                    to.address(),
                    from.len() / it.bytes,
                    it.dtype,
                    it.op,
                    root as c_int,
                    own,
                    on,
                ),
                Transfer::ReduceScatter(from, to, it) => (calls.ncclReduceScatter)(
                    from.address(),
                    to.address(),
                    to.len() / it.bytes,
                    it.dtype,
                    it.op,
                    own,
                    on,
                ),
                Transfer::Broadcast(data, root) => (calls.ncclBroadcast)(
                    data.address(),
                    data.address(),
                    data.len(),
                    BYTE,
                    root as c_int,
                    own,
                    on,
                ),
                Transfer::Allgather(from, to) => {
                    (calls.ncclAllGather)(from.address(), to.address(), from.len(), BYTE, own, on)
                }
                Transfer::Send(data, to) => {
                    (calls.ncclSend)(data.address(), data.len(), BYTE, to as c_int, own, on)
                }
                Transfer::Receive(data, from) => {
                    (calls.ncclRecv)(data.address(), data.len(), BYTE, from as c_int, own, on)
                }
            }
        };
        let together = || {
            // SAFETY: it takes nothing.
            self.nccl.check(unsafe { (calls.ncclGroupStart)() })?;
            let started = transfers.iter().try_for_each(|it| self.nccl.check(start(it)).map(drop));
            // SAFETY: it ends the group that was begun above.
            started.and(self.nccl.check(unsafe { (calls.ncclGroupEnd)() }).map(drop))
        };
        self.device.within(together).map_err(|error| format!("cannot {error}"))?
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: no other call has the handle, and a null one is allowed.
        let _ = self.device.within(|| unsafe { (self.nccl.calls.ncclCommAbort)(self.handle.0) });
    }
}
