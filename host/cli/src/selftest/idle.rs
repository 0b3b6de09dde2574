//! Chooses a device that nobody is using.

use std::time::{Duration, Instant};

use hostler_api::{Device, Health, Status};
use hostler_core::LeaseState;
use tokio::time::sleep;

use super::comparison::{memory_mib, reading, used_mib};
use super::report::{Checked, skip};
use super::session::Session;
use crate::output::some_of;

/// A desktop keeps a GPU this busy, and is not disturbed by a small job.
const DESKTOP_UTILISATION: f64 = 0.1;
/// Less than the smallest process that computes.
const EMPTY_MIB: f64 = 128.0;
/// A GPU is busy for a moment after its driver has started it, while it clears its memory.
const BRIEF_LOAD: Duration = Duration::from_secs(5);
const REASONS_SHOWN: usize = 4;

/// One device of each kind is tested.
#[derive(PartialEq)]
pub struct Kind {
    pub plugin: String,
    class: String,
}

impl Kind {
    fn of(device: &Device) -> Self {
        Self { plugin: device.plugin.clone(), class: device.class.clone() }
    }
}

pub fn kinds(status: &Status) -> Vec<Kind> {
    let mut kinds = Vec::new();
    for kind in status.leaf_devices().map(Kind::of) {
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}

/// Chooses the last idle device, since a job that wrongly got the first device would otherwise go
/// unnoticed. `reason_to_skip` is the vendor's check, whose text follows the device's name.
pub async fn choose(
    session: &mut Session<'_>,
    kind: &Kind,
    reason_to_skip: impl Fn(&Device) -> Option<String>,
) -> Checked<Device> {
    require_no_steps(session, kind).await?;
    let deadline = Instant::now() + BRIEF_LOAD;
    loop {
        require_no_waiters(session).await?;
        let (mut reasons, mut may_settle) = (Vec::new(), false);
        let sees_all = session.sees_all_processes;
        for device in candidates(session, kind) {
            let lasting = why_not(device, sees_all).or_else(|| reason_to_skip(device));
            may_settle |= lasting.is_none();
            match lasting.or_else(|| how_busy(device, sees_all)) {
                Some(why) => reasons.insert(0, format!("{} {why}", device.label)),
                None => return Ok(device.clone()),
            }
        }
        if reasons.is_empty() {
            return skip(format!("--device names no {}", kind.class));
        }
        if !may_settle || Instant::now() > deadline {
            return skip(format!("no {} is idle: {}", kind.class, some_of(reasons, REASONS_SHOWN)));
        }
        sleep(session.check_interval.min(BRIEF_LOAD)).await;
    }
}

/// Every idle device that is wanted. Their kind must have been leased already.
pub async fn all(
    session: &mut Session<'_>,
    is_wanted: impl Fn(&Device) -> bool,
    reason_to_skip: impl Fn(&Device) -> Option<String>,
) -> Checked<Vec<Device>> {
    // The readings may still show the self-test's own computation.
    let (deadline, sees_all) = (Instant::now() + BRIEF_LOAD, session.sees_all_processes);
    loop {
        require_no_waiters(session).await?;
        let wanted =
            session.status().leaf_devices().filter(|it| is_wanted(it) && is_named(session, it));
        let unused =
            wanted.filter(|it| why_not(it, sees_all).or_else(|| reason_to_skip(it)).is_none());
        let (idle, busy): (Vec<_>, Vec<_>) =
            unused.cloned().partition(|it| how_busy(it, sees_all).is_none());
        if busy.is_empty() || Instant::now() > deadline {
            return Ok(idle);
        }
        sleep(session.check_interval.min(BRIEF_LOAD)).await;
    }
}

/// A waiter may be gathering the idle devices, or be about to get one.
async fn require_no_waiters(session: &mut Session<'_>) -> Checked<()> {
    if session.refresh().await?.leases.iter().any(|it| it.state == LeaseState::Waiting) {
        return skip("other jobs are waiting for devices, and must not be held up");
    }
    Ok(())
}

/// The devices of this kind that may be leased, from the last to the first.
fn candidates<'a>(session: &'a Session, kind: &'a Kind) -> impl Iterator<Item = &'a Device> {
    let all = session.status().leaf_devices().rev();
    all.filter(move |it| Kind::of(it) == *kind && is_named(session, it))
}

fn is_named(session: &Session, device: &Device) -> bool {
    let named = &session.flags.device;
    named.is_empty()
        || named.contains(&device.index.to_string())
        || device.pci.as_ref().is_some_and(|pci| named.contains(pci))
}

/// A step around a lease may reset or reprogram the device. A bundled plugin's `prepare` changes
/// nothing unless a job asks for it.
async fn require_no_steps(session: &mut Session<'_>, kind: &Kind) -> Checked<()> {
    let plugins = session.client.plugins().await?;
    let is_bundled = plugins.iter().any(|it| it.name == kind.plugin && it.file.is_none());
    let is_harmless = |step: &String| is_bundled && step == "prepare";
    let has_none = |it: &Device| it.steps.as_ref().is_some_and(|all| all.iter().all(is_harmless));
    if session.is_simulated || candidates(session, kind).all(has_none) {
        return Ok(());
    }
    skip("its plugin may prepare or clean up a device for each lease, which could change it")
}

/// Says why a device is not idle. The daemon's own reasons are not used, because they name people
/// and quote the operator.
fn why_not(device: &Device, sees_all_processes: bool) -> Option<String> {
    let used = used_mib(device);
    // In a container, a driver may list none of the processes outside it.
    let most_used = match sees_all_processes {
        true => memory_mib(device).map_or(EMPTY_MIB, |size| size / 2.0),
        false => EMPTY_MIB,
    };
    Some(match device {
        _ if !device.leases.is_empty() => "is leased".into(),
        _ if !device.occupants.is_empty() => "is in use".into(),
        _ if device.health != Health::Healthy => format!("is {}", device.health),
        _ if device.owner.is_some() => "belongs to a cluster manager".into(),
        _ if device.withheld.is_some() => "is out of service".into(),
        _ if used > most_used => format!("has {used:.0} MiB in use"),
        _ => return None,
    })
}

fn how_busy(device: &Device, sees_all_processes: bool) -> Option<String> {
    let utilisation = reading(device, "utilisation").or(reading(device, "card-utilisation"))?;
    let most = if sees_all_processes { DESKTOP_UTILISATION } else { 0.0 };
    (utilisation > most).then(|| format!("is {:.0}% busy", utilisation * 100.0))
}
