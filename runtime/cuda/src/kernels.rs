//! Kernels, compiled by NVRTC for the GPU at hand.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUfunc_st, CUmod_st};
use cudarc::nvrtc::{result as nvrtc, sys};
use parking_lot::Mutex;

use crate::device::{Handle, call};
use crate::{Device, Error, Span, Stream, libraries};

const BLOCK: usize = 256;

pub struct Kernels {
    module: Handle<CUmod_st>,
    functions: Mutex<HashMap<&'static CStr, Handle<CUfunc_st>>>,
}

/// A value for a kernel. The driver takes as many of its low bytes as the parameter has.
pub trait Argument {
    fn bits(&self) -> u64;
}

macro_rules! arguments {
    ($($type:ty: $bits:expr),*) => {$(
        impl Argument for $type {
            fn bits(&self) -> u64 {
                $bits(*self)
            }
        }
    )*};
}

arguments!(
    bool: u64::from, u32: u64::from, u64: u64::from, usize: |it| it as u64,
    f32: |it: f32| it.to_bits().into(), Span<'_>: Span::address
);

impl Kernels {
    pub fn new(device: &'static Device, source: &CStr) -> Result<Self, Error> {
        let (cubin, mut module) = (compile(source, device.architecture)?, null_mut());
        call!(device, cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
        Ok(Self { module: Handle(module), functions: Mutex::default() })
    }

    /// Starts at least so many `threads`, in one dimension.
    ///
    /// # Safety
    /// The `arguments` must be the kernel's, and their memory as large as it takes them to be.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        name: &'static CStr,
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<(), Error> {
        let (device, mut functions) = (stream.device(), self.functions.lock());
        let function = &mut functions.entry(name).or_insert(Handle(null_mut())).0;
        if function.is_null() {
            call!(device, cuModuleGetFunction(function, self.module.0, name.as_ptr()))?;
        }
        if threads == 0 {
            return Ok(());
        }
        let mut values: Vec<_> = arguments.iter().map(|it| it.bits()).collect();
        let mut places: Vec<_> =
            values.iter_mut().map(|it| std::ptr::from_mut(it).cast()).collect();
        let (blocks, places) = (threads.div_ceil(BLOCK) as u32, places.as_mut_ptr());
        call!(
            device,
            cuLaunchKernel(
                *function,
                blocks,
                1,
                1,
                BLOCK as u32,
                1,
                1,
                0,
                stream.handle.0,
                places,
                null_mut()
            )
        )
    }
}

/// Machine code rather than PTX, which a driver that is older than NVRTC would refuse.
fn compile(source: &CStr, architecture: i32) -> Result<Vec<u8>, Error> {
    // cudarc asks for these by name, and so gets the one that is loaded.
    static LOADED: OnceLock<Option<libloading::Library>> = OnceLock::new();
    LOADED.get_or_init(|| libraries::load(&["libnvrtc.so.13", "libnvrtc.so.12"]));
    // SAFETY: loading it runs only its initialisers. cudarc would panic without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Missing(
            "there is no NVRTC here (libnvrtc.so.13 or 12); pip install nvidia-cuda-nvrtc".into(),
        ));
    }
    let failed = |error: nvrtc::NvrtcError| Error::Compiler(format!("{:?}", error.0));
    let program = nvrtc::create_program(source, Some(c"shoal.cu")).map_err(failed)?;
    // With no operation fused, a kernel gives the CPU's bits.
    let options = [
        format!("--gpu-architecture=sm_{architecture}"),
        "--fmad=false".into(),
        "--std=c++17".into(),
    ];
    // SAFETY: the program is alive until the end, and the buffer is as long as NVRTC has said.
    unsafe {
        let (mut len, compiled) = (0, nvrtc::compile_program(program, &options));
        let cubin = compiled
            .and_then(|()| sys::nvrtcGetCUBINSize(program, &mut len).result())
            .and_then(|()| {
                let mut cubin = vec![0u8; len];
                sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
            });
        let log = nvrtc::get_program_log(program).unwrap_or_default();
        let _ = nvrtc::destroy_program(program);
        let log = CString::from_vec_with_nul(bytemuck::cast_vec(log)).unwrap_or_default();
        cubin.map_err(|error| Error::Compiler(format!("{:?}: {}", error.0, log.to_string_lossy())))
    }
}
