//! The few calls of CUDA's driver API that a self-test needs, as `cuda.h` declares them.
//!
//! They can hang or crash, so they are for a process that does nothing else.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;

const LIBRARY: &str = "libcuda.so.1";

/// Values of `CUresult`.
const SUCCESS: c_int = 0;
const OUT_OF_MEMORY: c_int = 2;
const STUB_LIBRARY: c_int = 34;
const DEVICE_UNAVAILABLE: c_int = 46;
const NO_DEVICE: c_int = 100;
const PEER_ACCESS_UNSUPPORTED: c_int = 217;
const JIT_COMPILER_NOT_FOUND: c_int = 221;
const JIT_COMPILATION_DISABLED: c_int = 223;

/// `CUcontext`, `CUmodule`, `CUfunction` or `CUstream`.
type Handle = *mut c_void;
/// `CUdeviceptr`.
type Address = u64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load the driver's {LIBRARY} ({0})")]
    Library(#[from] libloading::Error),
    #[error("{function} gave {name} ({code})")]
    Call { function: &'static str, name: String, code: c_int },
}

impl Error {
    /// Whether the machine is not set up for this, which says nothing about a GPU or a lease.
    pub fn is_unavailable(&self) -> bool {
        const CODES: [c_int; 4] =
            [STUB_LIBRARY, DEVICE_UNAVAILABLE, JIT_COMPILER_NOT_FOUND, JIT_COMPILATION_DISABLED];
        match self {
            Self::Library(_) => true,
            Self::Call { code, .. } => CODES.contains(code),
        }
    }
}

/// Looks a function up and calls it. Each argument is given with its type in `cuda.h`, and the
/// name is the one to which that header's macros lead.
macro_rules! call {
    ($cuda:expr, $function:ident($($argument:expr => $kind:ty),*)) => {{
        type Function = unsafe extern "C" fn($($kind),*) -> c_int;
        let name = stringify!($function);
        let function = $cuda.library.get::<Function>(name.as_bytes());
        function.map_err(Error::from).and_then(|it| $cuda.check(name, it($($argument),*)))
    }};
}

#[derive(Clone, Copy)]
pub struct Cuda {
    /// Never unloaded, since the driver has threads of its own.
    library: &'static Library,
}

impl Cuda {
    /// `None` if this process sees no GPU.
    pub fn start() -> Result<Option<Self>, Error> {
        // SAFETY: this process exists to run that library.
        let cuda = Self { library: Box::leak(Box::new(unsafe { Library::new(LIBRARY) }?)) };
        // SAFETY: that is its signature.
        match unsafe { call!(cuda, cuInit(0 => c_uint)) } {
            Err(Error::Call { code: NO_DEVICE, .. }) => Ok(None),
            started => started.map(|()| Some(cuda)),
        }
    }

    /// In CUDA's order, without a prefix like `GPU-`. A MIG instance gives its own.
    pub fn uuids(self) -> Result<Vec<String>, Error> {
        let mut count = 0;
        // SAFETY: that is its signature, and it writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count => *mut c_int)) }?;
        (0..count).map(|ordinal| self.uuid(self.device(ordinal)?)).collect()
    }

    fn device(self, ordinal: c_int) -> Result<c_int, Error> {
        let mut device = 0;
        // SAFETY: that is its signature, and it writes one integer.
        unsafe { call!(self, cuDeviceGet(&mut device => *mut c_int, ordinal => c_int)) }?;
        Ok(device)
    }

    fn uuid(self, device: c_int) -> Result<String, Error> {
        let mut bytes = [0; 16];
        let uuid = &raw mut bytes;
        // SAFETY: those are their signatures, and a `CUuuid` is 16 bytes.
        unsafe {
            match call!(self, cuDeviceGetUuid_v2(uuid => *mut [u8; 16], device => c_int)) {
                // Drivers before 470 have only the first version.
                Err(Error::Library(_)) => {
                    call!(self, cuDeviceGetUuid(uuid => *mut [u8; 16], device => c_int))
                }
                asked => asked,
            }
        }?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }

    /// Makes a device this thread's, and gives its context.
    fn enter(self, ordinal: c_int) -> Result<Handle, Error> {
        let (device, mut context) = (self.device(ordinal)?, ptr::null_mut());
        // SAFETY: those are their signatures. The first writes the handle that the second is given.
        unsafe {
            call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, device => c_int))?;
            call!(self, cuCtxSetCurrent(context => Handle))?;
        }
        Ok(context)
    }

    /// Takes `bytes` of the memory of each of the first two devices until this process ends, and
    /// lets them reach each other directly if they can.
    pub fn peers(self, bytes: usize) -> Result<Peers, Error> {
        let contexts = [self.enter(0)?, self.enter(1)?];
        let (mut buffers, mut is_direct) = ([0; 2], true);
        for (own, buffer) in buffers.iter_mut().enumerate() {
            // SAFETY: those are their signatures. They are given only contexts that the driver
            // made, and the second writes one address.
            let enabled = unsafe {
                call!(self, cuCtxSetCurrent(contexts[own] => Handle))?;
                call!(self, cuMemAlloc_v2(buffer => *mut Address, bytes => usize))?;
                call!(self, cuCtxEnablePeerAccess(contexts[1 - own] => Handle, 0 => c_uint))
            };
            match enabled {
                Err(Error::Call { code: PEER_ACCESS_UNSUPPORTED, .. }) => is_direct = false,
                enabled => enabled?,
            }
        }
        Ok(Peers { cuda: self, contexts, buffers, bytes, is_direct })
    }

    /// Whether the first device gives `bytes` of its memory, which is taken until this process ends.
    pub fn allocates(self, bytes: usize) -> Result<bool, Error> {
        self.enter(0)?;
        let mut buffer = 0;
        // SAFETY: that is its signature, and it writes one address.
        match unsafe { call!(self, cuMemAlloc_v2(&mut buffer => *mut Address, bytes => usize)) } {
            Err(Error::Call { code: OUT_OF_MEMORY, .. }) => Ok(false),
            taken => taken.map(|()| true),
        }
    }

    /// Compiles a kernel for the first device, and takes `bytes` of its memory until this process
    /// ends.
    pub fn load(self, ptx: &CStr, entry: &CStr, bytes: usize) -> Result<Kernel, Error> {
        self.enter(0)?;
        let [mut module, mut function] = [ptr::null_mut(); 2];
        let mut buffer = 0;
        // SAFETY: those are their signatures. Each writes one handle or address, is given only
        // handles that the driver made, and reads only texts that end in a zero.
        unsafe {
            call!(self, cuModuleLoadData(
                &mut module => *mut Handle, ptx.as_ptr().cast() => *const c_void
            ))?;
            call!(self, cuModuleGetFunction(
                &mut function => *mut Handle, module => Handle, entry.as_ptr() => *const c_char
            ))?;
            call!(self, cuMemAlloc_v2(&mut buffer => *mut Address, bytes => usize))?;
        }
        Ok(Kernel { cuda: self, function, buffer })
    }

    fn check(self, function: &'static str, code: c_int) -> Result<(), Error> {
        if code == SUCCESS {
            return Ok(());
        }
        let name = self.name_of(code).unwrap_or_else(|| "an unknown error".into());
        Err(Error::Call { function, name, code })
    }

    fn name_of(self, code: c_int) -> Option<String> {
        type Function = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        let mut name = ptr::null();
        // SAFETY: that is its signature. It leaves a null, or a static text that ends in a zero.
        unsafe {
            self.library.get::<Function>(b"cuGetErrorName").ok()?(code, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }
}

/// Two devices, each with a buffer of the same size.
pub struct Peers {
    cuda: Cuda,
    contexts: [Handle; 2],
    buffers: [Address; 2],
    bytes: usize,
    is_direct: bool,
}

impl Peers {
    /// False if the driver copies through the host's memory.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// Copies the buffer of device 0 or 1 to the other so many times, and returns when that is done.
    pub fn copy(&self, from: usize, times: u32) -> Result<(), Error> {
        let (Self { cuda, contexts, buffers, bytes, .. }, to) = (self, 1 - from);
        // SAFETY: those are their signatures. Each buffer has that size, in that context.
        unsafe {
            call!(cuda, cuCtxSetCurrent(contexts[from] => Handle))?;
            for _ in 0..times {
                call!(cuda, cuMemcpyPeer(
                    buffers[to] => Address, contexts[to] => Handle,
                    buffers[from] => Address, contexts[from] => Handle, *bytes => usize
                ))?;
            }
            // A copy between devices returns before it is done, and may be work of either context.
            for context in [contexts[from], contexts[to]] {
                call!(cuda, cuCtxSetCurrent(context => Handle))?;
                call!(cuda, cuCtxSynchronize())?;
            }
        }
        Ok(())
    }
}

/// A kernel whose parameters are the address of its buffer and two `.u32`.
pub struct Kernel {
    cuda: Cuda,
    function: Handle,
    buffer: Address,
}

impl Kernel {
    /// Returns when it has run.
    pub fn run(&self, blocks: u32, threads: u32, mut numbers: [u32; 2]) -> Result<(), Error> {
        let (mut buffer, [first, second]) = (self.buffer, &mut numbers);
        let mut parameters: [*mut c_void; 3] =
            [(&raw mut buffer).cast(), ptr::from_mut(first).cast(), ptr::from_mut(second).cast()];
        // SAFETY: those are their signatures, and the parameters outlive the call that copies them.
        unsafe {
            call!(self.cuda, cuLaunchKernel(
                self.function => Handle,
                blocks => c_uint, 1 => c_uint, 1 => c_uint,
                threads => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint, ptr::null_mut() => Handle,
                parameters.as_mut_ptr() => *mut *mut c_void, ptr::null_mut() => *mut *mut c_void
            ))?;
            call!(self.cuda, cuCtxSynchronize())
        }
    }

    /// The start of its buffer.
    pub fn read(&self, count: usize) -> Result<Vec<u32>, Error> {
        let mut words = vec![0u32; count];
        let (to, bytes) = (words.as_mut_ptr().cast(), size_of_val(&words[..]));
        // SAFETY: that is its signature, and it writes no more than the size that it is told.
        unsafe {
            call!(self.cuda, cuMemcpyDtoH_v2(
                to => *mut c_void, self.buffer => Address, bytes => usize
            ))
        }?;
        Ok(words)
    }
}
