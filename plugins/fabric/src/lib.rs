//! What the bundled placement policies share: how cards are connected, what a demand leaves to
//! choose, and how NICs follow the devices that they serve.

mod fabric;
mod nics;
mod pool;
#[cfg(not(target_family = "wasm"))]
pub mod testing;

use std::cmp::Reverse;

use hostler_sdk::Result;
use hostler_sdk::placement::{Choice, Request};

pub use fabric::{Fabric, Pcie, Route, Speed};
pub use pool::{Offered, Pool, WHOLE};

/// A policy's answer to one demand.
pub struct Pick {
    /// Those of the pool's `open` that it takes.
    pub devices: Vec<usize>,
    /// Follows the names of the demand's devices.
    pub why: String,
}

/// Meets the demands one by one. `choose` is also given the devices that the request's other
/// demands have, or may get.
pub fn place(
    fabric: &Fabric,
    request: &Request,
    mut choose: impl FnMut(&Pool, &[usize]) -> Pick,
) -> Result<Choice> {
    let demands = request.demands.iter().filter(|demand| demand.count > 0);
    let mut pools = demands.map(|each| Pool::new(fabric, each)).collect::<Result<Vec<_>>>()?;
    // NICs serve the others, and the largest demand has the most to lose.
    let is_nic = |pool: &Pool| fabric.is_nic(pool.offered[0].device);
    pools.sort_by_key(|pool| (is_nic(pool), Reverse(pool.count())));

    let (mut chosen, mut reason) = (Vec::new(), String::with_capacity(256));
    for (turn, pool) in pools.iter().enumerate() {
        let Pick { mut devices, why } = if pool.named == pool.count() {
            let why = pool.agree(" was asked for by name", " were asked for by name");
            Pick { devices: Vec::new(), why: why.into() }
        } else if pool.offered.len() == 1 {
            Pick { devices: vec![pool.open[0].device], why: " is the only one free".into() }
        } else if is_nic(pool) && !chosen.is_empty() {
            nics::beside(fabric, pool, &chosen)
        } else {
            let later = pools[turn + 1..].iter().flat_map(Pool::eligible);
            choose(pool, &Vec::from_iter(chosen.iter().copied().chain(later)))
        };
        devices.extend(pool.fixed.iter().map(|fixed| fixed.device));
        devices.sort_unstable();
        reason += if turn > 0 { "; " } else { "" };
        fabric.name(&devices, &mut reason);
        reason += &why;
        reason += if pool.last_resort { " (too few are known to be healthy)" } else { "" };
        chosen.extend(devices);
    }
    if pools.is_empty() {
        reason += "no device was asked for";
    }
    Ok(Choice { devices: chosen.into_iter().map(|device| device as u32).collect(), reason })
}
