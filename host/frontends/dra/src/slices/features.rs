//! Finds out which optional fields a cluster keeps. Its API server drops the others in silence.

use k8s_openapi::api::resource::v1::{
    Counter, CounterSet, Device, DeviceCounterConsumption, DeviceTaint, ResourcePool,
    ResourceSlice, ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::{self, Api};
use crate::names::{self, DRIVER};
use crate::quantity;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub taints: bool,
    pub shares: bool,
    pub counters: Counters,
}

/// Where a cluster wants the counters of partitionable devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counters {
    Dropped,
    /// In the slice of their devices, as in 1.34.
    WithDevices,
    /// In a slice of their own, as from 1.35 on.
    Apart,
}

impl Features {
    /// Asks with a dry run, so no scheduler ever sees a device whose fields were dropped.
    pub async fn probe(api: &Api) -> Result<Self, api::Error> {
        let (mut probe, mut counters) = (probe(&api.node), Counters::WithDevices);
        let stored = match api.dry_run(&probe).await {
            Err(error) if error.is_invalid() => {
                (probe.spec.shared_counters, counters) = (None, Counters::Apart);
                api.dry_run(&probe).await?
            }
            answer => answer?,
        };
        Ok(Self { taints: true, shares: true, counters }.without_dropped(&probe.spec, &stored.spec))
    }

    /// Each write is checked too, since the API servers of one cluster may differ.
    pub fn without_dropped(self, sent: &ResourceSliceSpec, stored: &ResourceSliceSpec) -> Self {
        let is_kept = |has: fn(&Device) -> bool| {
            let is_in = |spec: &ResourceSliceSpec| spec.devices.iter().flatten().any(has);
            !is_in(sent) || is_in(stored)
        };
        let keeps_counters = is_kept(|it| it.consumes_counters.is_some())
            && sent.shared_counters.is_some() == stored.shared_counters.is_some();
        Self {
            taints: self.taints && is_kept(|it| it.taints.is_some()),
            shares: self.shares && is_kept(|it| it.allow_multiple_allocations.is_some()),
            counters: if keeps_counters { self.counters } else { Counters::Dropped },
        }
    }
}

pub fn taint(name: &str) -> DeviceTaint {
    // `NoExecute` would evict a pod that may yet save its work.
    DeviceTaint {
        key: format!("{DRIVER}/{name}"),
        effect: "NoSchedule".into(),
        ..Default::default()
    }
}

fn probe(node: &str) -> ResourceSlice {
    let (name, pool) = (|| String::from("probe"), names::pool(node, "probe"));
    let counters = || [(name(), Counter { value: quantity::from_number(1) })].into();
    let uses = DeviceCounterConsumption {
        counter_set: name(),
        counters: counters(),
        ..Default::default()
    };
    let device = Device {
        name: name(),
        taints: Some(vec![taint("probe")]),
        allow_multiple_allocations: Some(true),
        consumes_counters: Some(vec![uses]),
        ..Default::default()
    };
    let metadata = ObjectMeta { name: Some(names::slice(&pool, 0)), ..Default::default() };
    let spec = ResourceSliceSpec {
        driver: DRIVER.into(),
        node_name: Some(node.into()),
        pool: ResourcePool { name: pool, generation: 1, resource_slice_count: 1 },
        devices: Some(vec![device]),
        shared_counters: Some(vec![CounterSet { name: name(), counters: counters() }]),
        ..Default::default()
    };
    ResourceSlice { metadata, spec }
}
