//! Carries out the steps that change one card.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostler_core::partitions::{Aim, Card, Step};
use hostler_core::{Device, DeviceId, DeviceNode, EventDetails, LeaseId, Scope, and_list};
use hostler_linux::nvml::mig;
use tokio::time::timeout;

use super::describe;
use crate::devices::partitions::Progress;
use crate::hardware::Machine;
use crate::maintenance::DRIVER_START_TIMEOUT;
use crate::outage::{Outage, hold_while_stuck};
use crate::runtime::off_thread;
use crate::{Engine, NodeState, PauseCause};

/// How long a change of mode waits for other processes to close the card, before other cards get
/// their turn.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a change was not finished.
enum Stop {
    /// Something is in the way of the next step, which has not begun.
    Blocked(String),
    Failed(String),
}

/// The caller has kept the devices in the way from new leases. Returns whether any step was made.
pub(super) async fn make(
    engine: &Arc<Engine>,
    id: &DeviceId,
    steps: Vec<Step>,
    waiter: Option<LeaseId>,
) -> bool {
    let layout = {
        let partitions = &mut engine.state().devices.partitions;
        partitions.progress.insert(id.clone(), Progress::Changing);
        partitions.layout(id).cloned()
    };
    let is_still_wanted = || engine.state().devices.partitions.layout(id) == layout.as_ref();
    let (mut made, mut outcome) = (false, Ok(()));
    for step in &steps {
        if outcome.is_ok() && is_still_wanted() {
            outcome = take_step(engine, id, step, waiter).await;
            made |= outcome.is_ok();
        }
    }

    let mut state = engine.state();
    let (partitions, aim) = (&mut state.devices.partitions, Aim::of(&steps));
    match outcome {
        // The next round finds out whether the card now has its layout.
        Ok(()) if partitions.layout(id).is_some() => {
            partitions.failures.retain(|it, _| it.0 != *id)
        }
        Ok(()) => {
            partitions.failures.remove(&(id.clone(), aim));
            partitions.progress.remove(id);
        }
        Err(Stop::Blocked(why)) if waiter.is_none() => {
            partitions.progress.insert(id.clone(), Progress::Waiting(why));
            partitions.blocked.insert(id.clone(), Instant::now());
            return made;
        }
        Err(Stop::Blocked(why) | Stop::Failed(why)) => {
            partitions.fail(id, aim, why);
            partitions.served.retain(|&served, _| Some(served) != waiter);
        }
    }
    if let Some((since, _)) = waiter.and_then(|it| partitions.served.get_mut(&it)) {
        *since = Instant::now();
    }
    // First, so that no waiter is served as if the card were still as it was.
    state.follow_on_demand();
    state.hold_for_change(id, Vec::new());
    made
}

async fn take_step(
    engine: &Arc<Engine>,
    id: &DeviceId,
    step: &Step,
    waiter: Option<LeaseId>,
) -> Result<(), Stop> {
    let gone = || Stop::Failed("the card or its plugin has gone".into());
    let (device, mut plugin) = describe::partitioner(engine, id).ok_or_else(gone)?;
    let card = engine.state().devices.partitions.card(id).cloned().ok_or_else(gone)?;
    let in_the_way = card.in_the_way(id, std::slice::from_ref(step));
    if matches!(step, Step::Create(_)) {
        guard_in_advance(engine, &device).await.map_err(Stop::Failed)?;
    }
    // No reset may close the driver under this step. A change of mode gets the turn from its outage.
    let _turn = match card.changes_mode(step) {
        true => None,
        false => Some(engine.changing_maintenance.lock().await),
    };
    {
        let state = engine.state();
        let obstacle =
            state.why_not_to_change(id, &in_the_way).or_else(|| state.users_of(&in_the_way));
        obstacle.map_or(Ok(()), |why| Err(Stop::Blocked(why)))?;
    }
    let outage = card.changes_mode(step).then(|| {
        Outage::begin(engine, std::slice::from_ref(&device), "repartitioned").keeping_driver()
    });
    let idle = match &outage {
        Some(outage) => {
            let services = engine.settings().isolation.system_services.clone();
            let mut free = std::pin::pin!(outage.wait_until_free(&services));
            loop {
                if let Ok(idle) = timeout(CLOSE_TIMEOUT, &mut free).await {
                    break Some(idle);
                }
                let waits_for =
                    engine.state().devices.outages.entries[&outage.id].waits_for.clone();
                waits_for.map_or(Ok(()), |it| Err(Stop::Blocked(format!("it waits for {it}"))))?;
            }
        }
        None => require_closed(engine, &in_the_way).await.map(|()| None)?,
    };

    // A check would take a part that is being removed for one that has failed, and a later part
    // with the same id would inherit that fault. An outage has a pause of its own.
    let pause = idle.is_none().then(|| engine.pause_checks(in_the_way, PauseCause::Resetting));
    let stored = store_intent(&mut engine.state(), id, &card, step);
    let called = match stored {
        Ok(()) => {
            let (step, cards) = (step.clone(), [device.clone()]);
            let called = off_thread(move || plugin.step(&device, &step)).await;
            called.inspect_err(|_| hold_while_stuck(engine, &cards)).map_err(|it| it.to_string())
        }
        Err(why) => Err(why),
    };
    // Even a step that has failed may have changed the card.
    match idle {
        // A card that has just been split has nothing to lease, so its return is not awaited.
        Some(idle) => idle.finish(called.is_ok() && !matches!(step, Step::SetSplit(_))).await,
        None => engine.rediscover(DRIVER_START_TIMEOUT).await,
    }
    drop(pause);
    describe::refresh(engine, id, Duration::ZERO).await;

    let mut state = engine.state();
    let outcome = called.and_then(|()| require_done(&state, id, step));
    let error = outcome.clone().err();
    let details = EventDetails::DeviceRepartitioned { step: step.to_string(), waiter, error };
    let event = state.card_event(id, details);
    state.journal.announce(&[event]);
    outcome.map_err(|why| Stop::Failed(format!("cannot {step}: {why}")))
}

/// A new part can be opened before it is discovered, and for as long as no daemon runs. A job on a
/// neighbouring part has the card's node already, and would keep what it had opened meanwhile.
async fn guard_in_advance(engine: &Engine, card: &Device) -> Result<(), String> {
    let (Machine::Real { root, .. }, Some(pci)) = (&engine.machine, card.pci.clone()) else {
        return Ok(());
    };
    let root = root.clone();
    let nodes = off_thread(move || mig::possible_nodes(&root, &pci)).await;
    let nodes = nodes.map_err(|error| format!("cannot find the nodes of its parts: {error}"))?;
    engine.state().guard_also(nodes)
}

/// A process without a lease may have a part open, although it does not compute on it.
async fn require_closed(engine: &Engine, devices: &[DeviceId]) -> Result<(), Stop> {
    let inventory = engine.state().ledger().inventory().clone();
    let nodes = devices.iter().filter_map(|id| inventory.get(id)).flat_map(|it| &it.nodes);
    let own: Vec<DeviceNode> = nodes.filter(|it| it.scope == Scope::Exclusive).cloned().collect();
    if own.is_empty() {
        return Ok(());
    }
    let holders = engine.holder_search.find(vec![own]).await.map_err(Stop::Failed)?;
    match and_list(holders.iter().flatten()) {
        none if none.is_empty() => Ok(()),
        pids => Err(Stop::Blocked(format!("a part is still open in process {pids}"))),
    }
}

/// Stores that a step begins. A part is ours from before it exists, so that a crash cannot leak it.
fn store_intent(
    state: &mut NodeState,
    id: &DeviceId,
    card: &Card,
    step: &Step,
) -> Result<(), String> {
    // If the card is listed only through its parts, their drain would end with them.
    let mut parts = card.parts.iter().flat_map(|part| &part.devices);
    let drain = parts.find_map(|part| state.devices.drain_of(part)).cloned();
    if let Some(drain) = drain
        && state.ledger().inventory().get(id).is_none()
        && state.devices.drain_of(id).is_none()
    {
        let user = drain.user.clone();
        state.set_drain(std::slice::from_ref(id), &user, Some(drain)).map_err(|it| it.error)?;
    }
    let links = state.devices.partitions.links_of(state.ledger().inventory(), id);
    let is_managed = state.is_managed(id);
    let stored = state.record_card(id, &[], |record| {
        record.in_step = true;
        if card.is_whole() {
            record.links = links;
        }
        if let Step::Create(site) = step {
            record.made.insert(site.clone());
            record.lent.extend((is_managed && record.layout.is_none()).then(|| site.clone()));
        }
    });
    // The step takes the links away, and a request for them must not be refused meanwhile.
    state.follow_on_demand();
    stored.map_err(|refusal| refusal.error)
}

/// Requires the evidence that a step has worked: the card's description, and its devices.
fn require_done(state: &NodeState, id: &DeviceId, step: &Step) -> Result<(), String> {
    let (partitions, inventory) = (&state.devices.partitions, state.ledger().inventory());
    if let Some(error) = partitions.descriptions.get(id).and_then(|it| it.error.clone()) {
        return Err(error);
    }
    let Some(card) = partitions.card(id).filter(|card| card.shows(step)) else {
        return Err("its plugin reports success, but the card does not show it".into());
    };
    let is_on_card =
        |it: &&DeviceId| inventory.get(it).is_some_and(|it| it.parent.as_ref() == Some(id));
    let made = if let Step::Create(site) = step { card.part(site) } else { None };
    match made.into_iter().flat_map(|part| &part.devices).find(|it| !is_on_card(it)) {
        Some(missing) => Err(format!("its plugin does not list {missing} as a part of the card")),
        None => Ok(()),
    }
}
