//! What runs inside the job: a small kernel of our own, whose result the CPU can check.

use std::ffi::CStr;
use std::io::Read;
use std::time::{Duration, Instant};

use hostler_linux::cuda::{self, Cuda, Kernel};
use serde::{Deserialize, Serialize};

use crate::selftest::job::answer;

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");
const BLOCKS: u32 = 32;
const THREADS: u32 = 128;
pub const RESULTS: u32 = BLOCKS * THREADS;
pub const MEMORY_MIB: usize = 256;
const CHECKED_ROUNDS: u32 = 64;
/// A few milliseconds of work, so that a desktop on the same GPU gets its turns.
const LOAD_ROUNDS: u32 = 500_000;
/// The load ends by itself, in case the self-test has been suspended.
const LONGEST_LOAD: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
pub enum CudaError {
    /// The machine is not set up for CUDA.
    Unavailable(String),
    Failed(String),
}

impl From<cuda::Error> for CudaError {
    fn from(error: cuda::Error) -> Self {
        let text = error.to_string();
        if error.is_unavailable() { Self::Unavailable(text) } else { Self::Failed(text) }
    }
}

/// The UUIDs of the devices that CUDA sees.
pub fn devices() -> Result<Vec<String>, CudaError> {
    Ok(Cuda::start()?.map(Cuda::uuids).transpose()?.unwrap_or_default())
}

/// Whether CUDA's UUID is that in an id like `GPU-…` or `MIG-…`.
pub fn is_same(uuid: &str, id: &str) -> bool {
    id.split_once('-').is_some_and(|(_, ours)| ours.eq_ignore_ascii_case(uuid))
}

/// Answers once it has checked the result, and then keeps the device busy until its input ends.
pub fn compute(device: &str) -> anyhow::Result<()> {
    let kernel = match load_and_check(device) {
        Ok(kernel) => kernel,
        Err(error) => return answer(&Err::<(), _>(error)),
    };
    answer(&Ok::<_, CudaError>(()))?;
    let input = std::thread::spawn(|| std::io::stdin().read(&mut [0]));
    let started = Instant::now();
    while !input.is_finished() && started.elapsed() < LONGEST_LOAD {
        kernel.run(BLOCKS, THREADS, [0, LOAD_ROUNDS])?;
    }
    Ok(())
}

/// Whether CUDA gives this much of the device's memory.
pub fn allocates(device: &str, bytes: usize) -> Result<bool, CudaError> {
    Ok(start_on(device)?.allocates(bytes)?)
}

fn start_on(device: &str) -> Result<Cuda, CudaError> {
    let cuda = Cuda::start()?.ok_or(CudaError::Failed("CUDA sees no device".into()))?;
    // Any other device may be somebody else's.
    if !cuda.uuids()?.first().is_some_and(|uuid| is_same(uuid, device)) {
        return Err(CudaError::Failed("CUDA's first device is not the leased one".into()));
    }
    Ok(cuda)
}

fn load_and_check(device: &str) -> Result<Kernel, CudaError> {
    let cuda = start_on(device)?;
    let ptx = CStr::from_bytes_until_nul(PTX.as_bytes()).unwrap_or_default();
    let kernel = cuda.load(ptx, c"stir", MEMORY_MIB << 20)?;
    // It differs from run to run, so that an earlier result in the same memory cannot pass.
    let seed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    kernel.run(BLOCKS, THREADS, [seed, CHECKED_ROUNDS])?;
    let results = (0..).zip(kernel.read(RESULTS as usize)?);
    match results.filter(|&(place, result)| result != stir(seed ^ place)).count() {
        0 => Ok(kernel),
        wrong => Err(CudaError::Failed(format!("{wrong} of {RESULTS} results are wrong"))),
    }
}

/// As `kernel.ptx` does.
fn stir(start: u32) -> u32 {
    (0..CHECKED_ROUNDS).fold(start, |value, _| {
        let value = value.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        value ^ (value >> 15)
    })
}
