//! Shows a policy the facts that were gathered for its present call.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Facts, FactsWanted, Holding, Inventory, LocalTime, Requester};
use wasmtime::component::types::ComponentItem;
use wasmtime::{Result, Store};

use crate::imports::{Linked, State};
use crate::wit::types::{Attribute, Device, Value};
use crate::wit::{self, context};

/// A call gets one more budget for each this many devices, holdings and requesters.
const ENTRIES_PER_BUDGET: usize = 64;

/// The facts for a policy's next call, and which of them it can ask for.
pub(crate) struct Briefing {
    pub wanted: FactsWanted,
    facts: Option<Arc<Facts>>,
}

/// What a running instance can see of the facts.
#[derive(Default)]
pub(super) struct Context {
    facts: Option<Arc<Facts>>,
    /// The last inventory that had a version. Holding it keeps its address from being used again.
    versioned: Option<Arc<Inventory>>,
    version: u64,
}

impl Briefing {
    /// A toolchain leaves out the functions that a plugin never calls, so its imports tell.
    pub fn new(linked: Option<&Linked>) -> Self {
        let mut functions = Vec::new();
        if let Some(linked) = linked {
            let (component, engine) = (linked.component().component_type(), linked.engine());
            for (name, import) in component.imports(engine) {
                if let ComponentItem::ComponentInstance(interface) = import.ty
                    && name.starts_with("hostler:plugin/context@")
                {
                    functions.extend(interface.exports(engine).map(|(name, _)| name.to_owned()));
                }
            }
        }
        let has = |name: &str| functions.iter().any(|function| function == name);
        let wanted = FactsWanted {
            requesters: has("requesters"),
            now: has("now"),
            devices: has("devices") || has("devices-version"),
            holdings: has("holdings"),
            readings: has("readings"),
        };
        Self { wanted, facts: None }
    }

    pub fn show(&mut self, facts: Facts) {
        if self.wanted.any() {
            self.facts = Some(Arc::new(facts));
        }
    }

    /// Copying facts in is on the policy's clock, and a large node is not its fault.
    pub fn extra_budgets(&self) -> u32 {
        let Some(facts) = &self.facts else { return 0 };
        let devices = facts.inventory.as_ref().map_or(0, |it| it.devices().len());
        ((devices + facts.holdings.len() + facts.requesters.len()) / ENTRIES_PER_BUDGET) as u32
    }

    /// Makes the facts visible to the call that follows.
    pub fn lend(&self, store: &mut Store<State>) {
        store.data_mut().context.facts.clone_from(&self.facts);
    }
}

impl State {
    /// For a call that is about no request.
    pub fn forget_facts(&mut self) {
        self.context.facts = None;
    }

    fn facts(&mut self) -> Result<Option<&Facts>> {
        self.count_call()?;
        Ok(self.context.facts.as_deref())
    }
}

impl context::Host for State {
    fn requesters(&mut self) -> Result<Vec<context::Requester>> {
        Ok(self.facts()?.iter().flat_map(|it| &it.requesters).map(requester).collect())
    }

    fn now(&mut self) -> Result<context::LocalTime> {
        Ok(local_time(self.facts()?.map(|it| it.now).unwrap_or_default()))
    }

    fn devices(&mut self) -> Result<Vec<Device>> {
        let inventory = self.facts()?.and_then(|it| it.inventory.as_ref());
        Ok(inventory.map(|it| wit::policy_devices(it)).unwrap_or_default())
    }

    fn devices_version(&mut self) -> Result<u64> {
        let Some(inventory) = self.facts()?.and_then(|it| it.inventory.clone()) else {
            return Ok(0);
        };
        let context = &mut self.context;
        if !context.versioned.as_ref().is_some_and(|last| Arc::ptr_eq(last, &inventory)) {
            (context.versioned, context.version) = (Some(inventory), context.version + 1);
        }
        Ok(context.version)
    }

    fn holdings(&mut self) -> Result<Vec<context::Holding>> {
        Ok(self.facts()?.iter().flat_map(|it| &it.holdings).map(holding).collect())
    }

    fn readings(&mut self, name: String) -> Result<Vec<Option<f64>>> {
        let facts = self.facts()?;
        let devices = facts.iter().flat_map(|it| it.readings.iter());
        Ok(devices.map(|readings| readings.get(&name).copied()).collect())
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn requester(requester: &Requester) -> context::Requester {
    let Requester { user, groups, queue, job_name, time, options, priority, preemptible } =
        requester;
    let attributes = [
        (*priority != 0).then(|| ("priority", Value::Integer((*priority).into()))),
        preemptible.then_some(("preemptible", Value::Flag(true))),
    ];
    let attribute = |(name, value): (&str, Value)| Attribute { name: name.into(), value };
    context::Requester {
        user: user.name.clone(),
        uid: user.uid,
        groups: groups.to_vec(),
        queue: queue.clone(),
        job_name: job_name.clone(),
        time_limit_ms: time.map(millis),
        options: wit::options(options),
        attributes: attributes.into_iter().flatten().map(attribute).collect(),
    }
}

pub(crate) fn local_time(time: LocalTime) -> context::LocalTime {
    let LocalTime { civil, unix_seconds } = time;
    context::LocalTime {
        year: civil.year(),
        month: civil.month().cast_unsigned(),
        day: civil.day().cast_unsigned(),
        weekday: civil.weekday().to_monday_one_offset().cast_unsigned(),
        hour: civil.hour().cast_unsigned(),
        minute: civil.minute().cast_unsigned(),
        second: civil.second().cast_unsigned(),
        unix_seconds,
    }
}

fn holding(holding: &Holding) -> context::Holding {
    context::Holding {
        device: holding.device as u32,
        lease: holding.lease.0,
        user: holding.user.clone(),
        queue: holding.queue.clone(),
        share: holding.share,
        time_left_ms: holding.time_left.map(millis),
        preemptible: holding.preemptible,
    }
}
