//! What the host would hand to a plugin, in a line each. Change any field afterwards.

use crate::discovery::Job;
use crate::ordering::{Account, Pool, Situation, Waiter};
use crate::placement::{Candidate, Demand, Request};
use crate::{Device, Link, Topology};

const GPU: &str = "example.com/gpu";
/// In thousandths.
const WHOLE: u32 = 1000;

/// GPUs named `gpu-0`, `gpu-1` and so on: one for each of these NUMA nodes.
pub fn gpus(numa_nodes: &[u32]) -> Vec<Device> {
    let gpu = |(index, &numa_node)| Device {
        numa_node: Some(numa_node),
        ..Device::new(format!("gpu-{index}"), index, GPU, "gpu")
    };
    (0..).zip(numa_nodes).map(gpu).collect()
}

/// `count` bonded links between two positions, of unknown bandwidth.
pub fn link(a: u32, b: u32, kind: &str, count: u32) -> Link {
    Link { a, b, kind: kind.into(), count, bandwidth: None }
}

/// As a policy sees it: without the devices' nodes.
pub fn topology(mut devices: Vec<Device>, links: impl IntoIterator<Item = Link>) -> Topology {
    devices.iter_mut().for_each(|device| device.nodes.clear());
    Topology { devices, links: links.into_iter().collect() }
}

/// Asks for `count` whole devices out of the healthy ones at the positions `free`.
pub fn request(count: u32, free: impl IntoIterator<Item = u32>) -> Request {
    let candidate = |device| Candidate { device, free: WHOLE, last_resort: false };
    let candidates = free.into_iter().map(candidate).collect();
    let demand = Demand { count, share: WHOLE, candidates, required: Vec::new() };
    Request { demands: vec![demand], options: Vec::new() }
}

/// A job that the kernel keeps to these devices.
pub fn job(devices: &[Device]) -> Job {
    Job { devices: devices.to_vec(), isolated: true, in_container: false, options: Vec::new() }
}

/// A user in the queue `default` who holds this many GPUs, and has used none before.
pub fn account(user: &str, holds: u32) -> Account {
    let (user, queue) = (user.into(), "default".into());
    Account { user, queue, holds: vec![holds.into()], used: vec![0.0], attributes: Vec::new() }
}

/// A request for GPUs that fits now. `account` is a position in the list of accounts.
pub fn waiter(account: u32, wants: u32, waited_ms: u64) -> Waiter {
    Waiter { account, wants: vec![wants.into()], waited_ms, fits: true, attributes: Vec::new() }
}

/// On a node with eight GPUs, and a half-life of a day. List the oldest waiter first, as the host
/// does.
pub fn situation(accounts: &[Account], waiters: &[Waiter]) -> Situation {
    Situation {
        waiters: waiters.to_vec(),
        accounts: accounts.to_vec(),
        pools: vec![Pool { resource: GPU.into(), capacity: 8.0 }],
        half_life_ms: 24 * 3_600_000,
        attributes: Vec::new(),
    }
}
