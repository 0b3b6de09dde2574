//! The variables that point Level Zero and OpenCL at a job's GPUs.

use std::collections::BTreeMap;

use hostler_sdk::discovery::{Job, Variable};
use hostler_sdk::{Attributes, Device};

use crate::gpus::{FIRST_TILE, OPEN_GPUS, TILES};

const MASK: &str = "ZE_AFFINITY_MASK";
/// An empty mask selects every GPU, but the runtime skips an index that no GPU has.
const NO_GPU: &str = "9999";

pub fn variables(job: &Job) -> Vec<Variable> {
    if job.devices.is_empty() {
        return if job.isolated { Vec::new() } else { vec![Variable::set(MASK, NO_GPU)] };
    }
    // The runtime numbers the GPUs that it can open. Under isolation those are the job's own and,
    // outside a container, an integrated GPU that is left to the desktop.
    let mut seen = BTreeMap::from_iter(open_gpus(job).map(|index| (index, 1)));
    seen.extend(job.devices.iter().map(|gpu| (gpu.index, tiles(gpu))));
    if job.isolated && (job.in_container || seen.len() == job.devices.len()) {
        return vec![Variable::remove(MASK)];
    }
    let first_tile = |gpu: &Device| match job.isolated {
        true => seen.range(..gpu.index).map(|(_, tiles)| tiles).sum(),
        false => gpu.attributes.integer(FIRST_TILE).unwrap_or(gpu.index.into()),
    };
    let own_tiles = job.devices.iter().flat_map(|gpu| {
        let first = first_tile(gpu);
        first..first + tiles(gpu)
    });
    let mut variables = vec![
        Variable::list(MASK, own_tiles),
        // It would put an integrated GPU first.
        Variable::remove("ZE_ENABLE_PCI_ID_DEVICE_ORDER"),
    ];
    // Another hierarchy would read the mask as cards. That matters only where the numbers differ.
    let is_shifted = |gpu: &Device| !job.isolated && first_tile(gpu) != i64::from(gpu.index);
    if job.devices.iter().any(|gpu| tiles(gpu) > 1 || is_shifted(gpu)) {
        variables.push(Variable::set("ZE_FLAT_DEVICE_HIERARCHY", "FLAT"));
    }
    variables
}

fn tiles(gpu: &Device) -> i64 {
    gpu.attributes.integer(TILES).unwrap_or(1)
}

fn open_gpus(job: &Job) -> impl Iterator<Item = u32> {
    let lists = job.devices.iter().filter_map(|gpu| gpu.attributes.text(OPEN_GPUS));
    lists.flat_map(|list| list.split(',')).filter_map(|index| index.parse().ok())
}
