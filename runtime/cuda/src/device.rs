//! A GPU, in the primary context that PyTorch and NCCL use too.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use parking_lot::Mutex;

use crate::Error;

/// Calls the driver within a device's context. The arguments are evaluated as unsafe code.
macro_rules! call {
    ($device:expr, $name:ident($($argument:expr),*)) => {
        $device.within(|| {
            // SAFETY: each use passes handles that are alive, and pointers to as much as the call takes.
            unsafe { cudarc::driver::sys::$name($($argument),*) }
        })
        .and_then(|code| $device.check(stringify!($name), code))
    };
}
pub(crate) use call;

pub struct Device {
    pub ordinal: usize,
    /// The same in every process, whatever its ordinal is there.
    pub uuid: [u8; 16],
    /// 90 for `sm_90`.
    pub architecture: i32,
    context: Handle<sys::CUctx_st>,
}

/// The driver's handles may be used from any thread.
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: see above.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: see above.
unsafe impl<T> Sync for Handle<T> {}

impl Device {
    /// The number of GPUs that this process sees, which is at least one.
    pub fn count() -> Result<usize, Error> {
        static COUNT: OnceLock<Result<usize, Error>> = OnceLock::new();
        let count = || {
            // SAFETY: loading the driver runs only its initialisers. cudarc would panic without it.
            if !unsafe { sys::is_culib_present() } {
                return Err("there is no NVIDIA driver here (libcuda.so.1 cannot be loaded)".into());
            }
            let mut count = 0;
            // SAFETY: the pointer is to one integer.
            match unsafe { sys::cuInit(0).result().and_then(|()| sys::cuDeviceGetCount(&mut count).result()) } {
                Ok(()) if count > 0 => Ok(count as usize),
                Err(error) if error.0 != CUresult::CUDA_ERROR_NO_DEVICE => {
                    Err(format!("the NVIDIA driver does not start ({:?})", error.0))
                }
                _ => Err("the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES, or the pod's nvidia.com/gpu".into()),
            }
        };
        COUNT.get_or_init(|| count().map_err(Error::Missing)).clone()
    }

    /// The one for this process's local rank. Ranks share GPUs if there are too few.
    pub fn own_ordinal() -> Result<usize, Error> {
        let rank = std::env::var("LOCAL_RANK").ok().and_then(|text| text.parse().ok());
        Self::count().map(|count| rank.unwrap_or(0usize) % count)
    }

    pub fn get(ordinal: usize) -> Result<&'static Self, Error> {
        static OPEN: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());
        let (count, mut open) = (Self::count()?, OPEN.lock());
        if ordinal >= count {
            return Err(Error::Missing(format!("there is no cuda:{ordinal} among {count} GPUs")));
        }
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(Self::open(ordinal)?))))
    }

    fn open(ordinal: usize) -> Result<Self, Error> {
        let context = Handle(std::ptr::null_mut());
        let mut own = Self { ordinal, uuid: [0; 16], architecture: 0, context };
        let (mut device, mut uuid, mut major, mut minor) =
            (0, sys::CUuuid { bytes: [0; 16] }, 0, 0);
        let mut context = std::ptr::null_mut();
        // SAFETY: the driver has started, and each pointer is to one value of the call's type.
        unsafe {
            own.check("cuDeviceGet", sys::cuDeviceGet(&mut device, ordinal as i32))?;
            own.check("cuDeviceGetUuid", sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
            for (value, attribute) in [
                (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                own.check(
                    "cuDeviceGetAttribute",
                    sys::cuDeviceGetAttribute(value, attribute, device),
                )?;
            }
            own.check(
                "cuDevicePrimaryCtxRetain",
                sys::cuDevicePrimaryCtxRetain(&mut context, device),
            )?;
        }
        (own.uuid, own.architecture) = (bytemuck::cast(uuid.bytes), 10 * major + minor);
        own.context = Handle(context);
        Ok(own)
    }

    /// Leaves the thread's own device as it was, since that is PyTorch's current one.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        // SAFETY: the context is retained for ever.
        self.check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(self.context.0) })?;
        let result = work();
        // SAFETY: it pops what was pushed above, into room for one handle.
        let popped = unsafe { sys::cuCtxPopCurrent_v2(MaybeUninit::uninit().as_mut_ptr()) };
        self.check("cuCtxPopCurrent", popped).map(|()| result)
    }

    pub(crate) fn check(&self, call: &'static str, code: CUresult) -> Result<(), Error> {
        let error = || Error::Driver { device: self.to_string(), call, code: format!("{code:?}") };
        (code == CUresult::CUDA_SUCCESS).then_some(()).ok_or_else(error)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.ordinal)
    }
}
