//! Asks who computes on the devices of a lease that is ending, also during maintenance.
//!
//! During maintenance the driver is suspended, and an operator may be resetting a device or
//! unloading the driver. The query therefore uses the driver only briefly, and only while a process
//! has one of the lease's devices open, which prevents the unloading anyway.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use hostler_core::{DeviceId, Lease};

use crate::Engine;
use crate::runtime::off_thread;

/// How long an answer from during maintenance is used, unless another process opens a device.
const CACHE_LIFETIME: Duration = Duration::from_secs(60);

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// The processes that compute on a device, if its plugin can say so promptly.
async fn computing(engine: &Engine, id: &DeviceId) -> Option<BTreeSet<i32>> {
    // During the reset of another device, the driver's list of processes is out of date.
    engine.machine.driver_open().await;
    let inventory = engine.state().ledger().inventory().clone();
    let at = inventory.position(id)?;
    let device = inventory.devices()[at].clone();
    let asked = engine.ask_plugin(inventory.plugin(at), move |vendor| vendor.processes(&device));
    let pids = tokio::time::timeout(QUERY_TIMEOUT, asked).await.ok()?.ok()??;
    Some(pids.into_iter().map(u32::cast_signed).collect())
}

pub struct ComputeQuery<'a> {
    engine: &'a Engine,
    lease: &'a Lease,
    asked: Option<Instant>,
    /// The processes that had a device open at the time of a query.
    covered: BTreeSet<i32>,
    computing: HashMap<DeviceId, BTreeSet<i32>>,
}

impl<'a> ComputeQuery<'a> {
    pub fn new(engine: &'a Engine, lease: &'a Lease) -> Self {
        Self { engine, lease, asked: None, covered: BTreeSet::new(), computing: HashMap::new() }
    }

    /// Lists the processes that compute on a device, if its plugin can. `open` lists its holders.
    pub async fn processes(
        &mut self,
        id: &DeviceId,
        open: &BTreeSet<i32>,
    ) -> Option<BTreeSet<i32>> {
        let Self { engine, lease, .. } = *self;
        let listed = computing(engine, id).await;
        if listed.is_some() || open.is_empty() || !self.lacks_driver(id) {
            return listed;
        }
        if self.asked.is_none_or(|at| at.elapsed() >= CACHE_LIFETIME)
            || !open.is_subset(&self.covered)
        {
            let machine = engine.machine.clone();
            let guard = off_thread(move || machine.hold_driver()).await;
            self.computing.clear();
            for held in lease.devices() {
                let pids = computing(engine, &held.id).await;
                self.computing.extend(pids.map(|pids| (held.id.clone(), pids)));
            }
            off_thread(move || guard.release()).await;
            self.asked = Some(Instant::now());
            self.covered.extend(open);
        }
        // A process that has closed the device since the query no longer computes on it.
        self.computing.get(id).map(|pids| pids & open)
    }

    fn lacks_driver(&self, id: &DeviceId) -> bool {
        let state = self.engine.state();
        let inventory = state.ledger().inventory();
        let manifest =
            inventory.position(id).and_then(|at| state.plugins.manifest(inventory.plugin(at)));
        self.engine.machine.is_driver_suspended() && manifest.is_some_and(|it| it.capabilities.nvml)
    }
}
