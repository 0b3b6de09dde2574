//! The operator's routes: drains, maintenance and injected faults.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use hostler_api::{
    self as api, Code, Drain, Injection, Maintenance, MaintenanceEnd, MaintenanceWindow,
    NewMaintenanceWindow, Note, Refusal, SimFault, SimUse,
};
use hostler_core::{DeviceId, printable};
use hostler_engine::error::failed;
use hostler_engine::hardware::Machine;
use hostler_engine::maintenance::{self, DRIVER_START_TIMEOUT};
use hostler_engine::runtime::off_thread;
use hostler_engine::{Engine, clock};
use hostler_linux::boot;
use hostler_sim::{Load, NvmlFault};

use super::inputs::{DevicePath, EngineState, JsonBody, OptionalBody, QueryParams};
use super::rendered::Rendered;
use super::{Answer, LargeAnswer, PeerIdentity};
use crate::daemon::Daemon;
use crate::views;

/// How long an answer waits for the plugins to refresh the devices.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(2);
const YEAR: Duration = Duration::from_hours(366 * 24);

pub async fn drain(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
    OptionalBody(note): OptionalBody<hostler_api::Note>,
) -> Answer<Vec<api::Device>> {
    let (user, devices) = (require_admin(&peer)?, devices_named(&engine, &device)?);
    let drain = Drain { user: user.into(), note: checked_note(note)?, since: boot::wall_clock() };
    engine.state().set_drain(&devices, user, Some(drain))?;
    show(&engine, &devices).await
}

pub async fn undrain(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
) -> Answer<Vec<api::Device>> {
    let (user, devices) = (require_admin(&peer)?, devices_named(&engine, &device)?);
    engine.state().set_drain(&devices, user, None)?;
    show(&engine, &devices).await
}

pub async fn clear(
    State(engine): EngineState,
    peer: PeerIdentity,
    DevicePath { device }: DevicePath,
) -> Answer<Vec<api::Device>> {
    let (user, devices) = (require_admin(&peer)?, devices_named(&engine, &device)?);
    engine.state().clear_faults(&devices, user)?;
    engine.rediscover(REFRESH_TIMEOUT).await;
    show(&engine, &devices).await
}

pub async fn begin_maintenance(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    OptionalBody(note): OptionalBody<hostler_api::Note>,
) -> LargeAnswer<api::Status> {
    let (user, engine) = (require_admin(&peer)?, daemon.engine.clone());
    let maintenance =
        Maintenance { user: user.into(), note: checked_note(note)?, since: boot::wall_clock() };
    change_maintenance(daemon, async move { maintenance::begin(&engine, maintenance).await }).await
}

pub async fn end_maintenance(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
    QueryParams(end): QueryParams<MaintenanceEnd>,
) -> LargeAnswer<api::Status> {
    let (user, engine) = (require_admin(&peer)?.to_owned(), daemon.engine.clone());
    let names = Vec::from_iter(end.reset.iter().flat_map(|names| names.split(',')));
    let reset = {
        let state = engine.state();
        state.devices.cards_named(state.ledger().inventory(), &names)?
    };
    change_maintenance(daemon, async move { maintenance::end(&engine, &user, &reset).await }).await
}

pub async fn schedule_maintenance(
    State(engine): EngineState,
    peer: PeerIdentity,
    JsonBody(NewMaintenanceWindow { start_ms, time_ms, note }): JsonBody<NewMaintenanceWindow>,
) -> Answer<api::ScheduledMaintenance> {
    let (user, note) = (require_admin(&peer)?.into(), checked_note(Note { note })?);
    let (start, time) =
        (UNIX_EPOCH + Duration::from_millis(start_ms), time_ms.map(Duration::from_millis));
    if time.is_some_and(|it| it.is_zero() || it > YEAR) || start > boot::wall_clock() + YEAR {
        let why = "maintenance begins within a year, and lasts for more than 0 and at most a year";
        return Err(Refusal::new(Code::Invalid, why).into());
    }
    let window = MaintenanceWindow { user, note, start, end: time.map(|time| start + time) };
    let scheduled = {
        let mut state = engine.state();
        let delayed = state.schedule_maintenance(window.clone())?;
        let in_the_way = state.ledger().in_the_way_of_maintenance(clock::now()).into_iter();
        let in_the_way = in_the_way.map(|lease| views::lease(&engine, &state, lease)).collect();
        api::ScheduledMaintenance {
            window,
            in_the_way,
            delayed,
            simulated: engine.simulation.is_some(),
        }
    };
    engine.sync().await?;
    Ok(Json(scheduled))
}

pub async fn cancel_maintenance(
    State(daemon): State<Daemon>,
    peer: PeerIdentity,
) -> LargeAnswer<api::Status> {
    let cancelled = daemon.engine.state().cancel_maintenance(require_admin(&peer)?);
    change_maintenance(daemon, async move { cancelled }).await
}

async fn change_maintenance(
    daemon: Daemon,
    change: impl Future<Output = Result<(), Refusal>> + Send + 'static,
) -> LargeAnswer<api::Status> {
    // A separate task completes the change even if the caller disconnects.
    let task = tokio::spawn(async move {
        change.await?;
        daemon.engine.sync().await?;
        Ok(Rendered::build(|| views::status(&daemon)).await)
    });
    task.await.map_err(failed)?
}

pub async fn inject(
    State(engine): EngineState,
    peer: PeerIdentity,
    JsonBody(injection): JsonBody<Injection>,
) -> Answer<Vec<api::Device>> {
    let Machine::Simulated(simulation) = engine.machine.clone() else {
        let why = "this node is real; faults can be injected only under --simulate";
        return Err(Refusal::new(Code::Conflict, why).into());
    };
    require_admin(&peer)?;
    let target = match &injection {
        Injection::Fault { device, .. } => {
            let state = engine.state();
            state.devices.address_of(state.ledger().inventory(), device)?
        }
        Injection::Use(work) => {
            let inventory = engine.state().ledger().inventory().clone();
            let device = inventory.find(&work.device);
            device.map_err(|unknown| Refusal::new(Code::NotFound, unknown))?.id.to_string()
        }
        _ => String::new(),
    };
    // The caller will want readings, which arrive only after all other checks.
    let time_limit =
        if matches!(injection, Injection::Use(_)) { DRIVER_START_TIMEOUT } else { REFRESH_TIMEOUT };
    let inject = move || match injection {
        Injection::Log { line } => simulation.log(&line),
        Injection::Write { path, value } => simulation.write(&path, &value),
        Injection::Use(SimUse {
            pid,
            utilisation,
            memory,
            no_figures,
            graphics,
            display,
            stop,
            ..
        }) => {
            let load = Load { utilisation, memory, figures: !no_figures, graphics, display };
            simulation.work(&target, pid, (!stop).then_some(load))
        }
        Injection::Fault { fault, .. } => simulation.fault(&target, simulated_fault(fault)),
    };
    off_thread(inject).await.map_err(|error| Refusal::new(Code::Invalid, error))?;
    engine.rediscover(time_limit).await;
    engine.sync().await?;
    Ok(Json(views::devices(&engine, &engine.state())))
}

/// `None` clears the device's fault.
pub fn simulated_fault(fault: SimFault) -> Option<NvmlFault> {
    Some(match fault {
        SimFault::Lost => NvmlFault::Lost,
        SimFault::Hang => NvmlFault::Hang,
        SimFault::Readings => NvmlFault::Readings,
        SimFault::Ecc => NvmlFault::Ecc,
        SimFault::EccCorrected => NvmlFault::EccCorrected,
        SimFault::EccStorm => NvmlFault::ecc_storm(),
        SimFault::Remap => NvmlFault::Remap,
        SimFault::Repair => NvmlFault::Repair,
        SimFault::Sram => NvmlFault::Sram,
        SimFault::Unrepairable => NvmlFault::Unrepairable,
        SimFault::Nvlink => NvmlFault::Nvlink,
        SimFault::AllNvlinks => NvmlFault::AllNvlinks,
        SimFault::Fabric => NvmlFault::Fabric,
        SimFault::FabricManager => NvmlFault::FabricManager,
        SimFault::Clear => return None,
    })
}

pub(super) fn require_admin(peer: &PeerIdentity) -> Result<&str, Refusal> {
    if !peer.account.admin {
        return Err(Refusal::new(Code::Forbidden, "only root or the admin group may do that"));
    }
    Ok(&peer.account.user.name)
}

pub(super) fn devices_named(engine: &Engine, name: &str) -> Result<Vec<DeviceId>, Refusal> {
    let state = engine.state();
    state.devices.named(state.ledger().inventory(), name)
}

fn checked_note(Note { note }: Note) -> Result<Option<String>, Refusal> {
    let (length, most) = (note.as_ref().map_or(0, |note| note.chars().count()), Note::MAX_LENGTH);
    if length > most {
        let why = format!("a note may have at most {most} characters, and this one has {length}");
        return Err(Refusal::new(Code::Invalid, why));
    }
    Ok(note.filter(|note| !note.trim().is_empty()).map(|note| printable(&note).into_owned()))
}

/// Returns the devices once the change is synced to the disk.
async fn show(engine: &Arc<Engine>, ids: &[DeviceId]) -> Answer<Vec<api::Device>> {
    engine.sync().await?;
    let mut devices = views::devices(engine, &engine.state());
    devices.retain(|device| ids.contains(&device.id));
    Ok(Json(devices))
}
