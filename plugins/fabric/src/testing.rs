//! Nodes and requests for the policies' tests.

use hostler_sdk::placement::{Candidate, Choice, Demand, Placement, Request};
use hostler_sdk::{Attribute, Device, Link, Topology};

use crate::WHOLE;

pub fn gpus(count: u32) -> Vec<Device> {
    (0..count).map(|i| Device::new(format!("gpu-{i}"), i, "example.com/gpu", "gpu")).collect()
}

/// Cards of eight partitions each.
pub fn partitions(cards: u32) -> Vec<Device> {
    let on_card = |gpu: Device| Device { parent: Some(format!("card-{}", gpu.index / 8)), ..gpu };
    gpus(8 * cards).into_iter().map(on_card).collect()
}

/// Two GPUs to a PCIe switch, and four to a host bridge and NUMA node.
pub fn pcie_tree(count: u32) -> Vec<Device> {
    let plug = |gpu: Device| plugged(gpu.index / 2, gpu);
    gpus(count).into_iter().map(plug).collect()
}

/// A NIC on one of the switches of [`pcie_tree`].
pub fn nic(index: u32, switch: u32) -> Device {
    plugged(switch, Device::new(format!("nic-{index}"), index, "example.com/nic", "nic"))
}

fn plugged(switch: u32, mut device: Device) -> Device {
    let (bridge, id) = (switch / 2, &device.id);
    let path = format!("bridge-{bridge}/root-{switch}/up-{switch}/down-{id}/{id}");
    device.attributes.push(Attribute::new("pci-path", path));
    Device { numa_node: Some(bridge), ..device }
}

pub fn nvlink(a: u32, b: u32, count: u32) -> Link {
    Link { a, b, kind: "nvlink".into(), count, bandwidth: Some(count * 25_000) }
}

pub fn unlinked<P: Placement>(devices: Vec<Device>) -> P {
    P::new(Topology { devices, links: Vec::new() })
}

pub fn demand(count: u32, free: impl IntoIterator<Item = u32>) -> Demand {
    let candidate = |device| Candidate { device, free: WHOLE, last_resort: false };
    let candidates = free.into_iter().map(candidate).collect();
    Demand { count, share: WHOLE, candidates, required: Vec::new() }
}

/// For a quarter of each of `count` devices, which have so many thousandths free.
pub fn quarters(count: u32, free: &[u32]) -> Demand {
    let mut demand = Demand { share: 250, ..demand(count, 0..free.len() as u32) };
    demand.candidates.iter_mut().zip(free).for_each(|(each, &free)| each.free = free);
    demand
}

pub fn place(policy: &mut impl Placement, demands: impl Into<Vec<Demand>>) -> Choice {
    let request = Request { demands: demands.into(), options: Vec::new() };
    policy.place(&request).expect("the demands can be met")
}

/// Numbers that are the same on every run.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as u32 % bound
    }
}

/// Every way to take `count` of `devices`.
pub fn subsets(devices: &[u32], count: u32) -> impl Iterator<Item = Vec<u32>> {
    let masks = (0..1_u32 << devices.len()).filter(move |mask| mask.count_ones() == count);
    masks
        .map(|mask| (0..devices.len()).filter(|i| mask >> i & 1 == 1).map(|i| devices[i]).collect())
}
