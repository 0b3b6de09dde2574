//! What runs inside the job: timed copies from one GPU's memory to another's.

use std::time::{Duration, Instant};

use hostler_linux::cuda::{self, Cuda, Peers};
use serde::{Deserialize, Serialize};

use super::computation::{CudaError, MEMORY_MIB, is_same};

const BYTES: usize = MEMORY_MIB << 20;
/// An idle link takes a moment to come back to full speed.
const WARM_UP: Duration = Duration::from_millis(100);
/// Long enough that starting a copy and waiting for it count for little.
const ROUND: Duration = Duration::from_millis(20);
/// Whatever disturbs a round makes it slower, so the fastest counts.
const ROUNDS: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct Rates {
    /// In GB/s: from the first device to the second, and back.
    pub each_way: [f64; 2],
    /// False if the driver copies through the host's memory.
    pub is_direct: bool,
}

pub fn measure(devices: [&str; 2]) -> Result<Rates, CudaError> {
    let cuda = Cuda::start()?.ok_or(CudaError::Failed("CUDA sees no device".into()))?;
    // Any other device may be somebody else's.
    let uuids = cuda.uuids()?;
    if uuids.len() != 2 || !uuids.iter().zip(devices).all(|(uuid, id)| is_same(uuid, id)) {
        return Err(CudaError::Failed("CUDA's devices are not the two leased ones".into()));
    }
    let peers = cuda.peers(BYTES)?;
    Ok(Rates { each_way: [rate(&peers, 0)?, rate(&peers, 1)?], is_direct: peers.is_direct() })
}

fn rate(peers: &Peers, from: usize) -> Result<f64, cuda::Error> {
    let time = |copies| {
        let began = Instant::now();
        peers.copy(from, copies).map(|()| began.elapsed())
    };
    let (began, mut one) = (Instant::now(), time(1)?);
    while began.elapsed() < WARM_UP {
        one = one.min(time(1)?);
    }
    let copies = ROUND.div_duration_f64(one).ceil().clamp(1.0, 256.0) as u32;
    let mut fastest = Duration::MAX;
    for _ in 0..ROUNDS {
        fastest = fastest.min(time(copies)?);
    }
    Ok(f64::from(copies) * BYTES as f64 / fastest.as_secs_f64() / 1e9)
}
