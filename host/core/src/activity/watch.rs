//! What the user of a lease has been told of its idle devices, and when those are reclaimed.
//!
//! Nothing is reclaimed unless a warning has named the time, and that time has come. None of this
//! is stored, so a restart begins both the window and the grace period again.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use humantime::format_duration;

use super::{Idle, IdleFinding, IdleRule};
use crate::{DeviceId, Inventory, Now, Uptime, and_list};

/// How a lease's idle devices are taken from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reclaim {
    pub grace: Duration,
    /// The grace period runs only while a waiting request needs the devices.
    pub only_if_awaited: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IdleResponse {
    /// Tell the user what [`IdleWatch::describe`] says now.
    Warn,
    /// With the grace period that has passed.
    End(Duration),
    GiveBack(Vec<DeviceId>, Duration),
}

/// Idle devices that would be reclaimed together if a request needed them.
#[derive(Debug)]
pub struct SpareDevices {
    pub devices: Vec<DeviceId>,
    /// Lower goes first. A grace period that runs is not dropped for another, and after that the
    /// longest idle goes first.
    pub rank: (Uptime, SystemTime),
}

#[derive(Debug, Default)]
pub struct IdleWatch {
    flags: Vec<Flag>,
    /// Whether the flags are about the lease as a whole.
    whole: bool,
    /// A warning is valid only for the terms that it named.
    terms: Option<Reclaim>,
}

#[derive(Debug)]
struct Flag {
    device: DeviceId,
    warned: SystemTime,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Kept,
    KeptForJob,
    KeptForCommand,
    /// No request needs it now.
    Spare,
    /// It is reclaimed at this time, which is also given by the wall clock.
    Due(Uptime, SystemTime),
}

impl IdleWatch {
    /// Takes in a finding, and returns a response only if there is something new to do.
    /// `is_awaited` says whether a request needs a device that [`spare`](Self::spare) has listed.
    pub fn update(
        &mut self,
        finding: &IdleFinding,
        reclaim: Option<Reclaim>,
        is_awaited: impl Fn(&DeviceId) -> bool,
        now: Now,
    ) -> Option<IdleResponse> {
        let flagged = self.flagged(finding);
        let terms = if finding.whole || finding.is_reservation { reclaim } else { None };
        if (self.whole, self.terms) != (finding.whole, terms) {
            *self = Self { flags: Vec::new(), whole: finding.whole, terms };
        }
        let spare = finding.spare(&flagged).concat();
        let (mut flags, mut is_news, mut due) = (Vec::new(), false, Vec::new());
        for device in flagged {
            let before = self.flag(&device);
            let fate = match (terms, before.map(|flag| flag.fate)) {
                (None, _) => Fate::Kept,
                _ if !spare.contains(&device) && finding.has_jobs => Fate::KeptForJob,
                _ if !spare.contains(&device) => Fate::KeptForCommand,
                (Some(terms), _) if terms.only_if_awaited && !is_awaited(&device) => Fate::Spare,
                (_, Some(fate @ Fate::Due(at, _))) => {
                    due.extend((at <= now.uptime).then(|| device.clone()));
                    fate
                }
                (Some(Reclaim { grace, .. }), _) => {
                    is_news = true;
                    Fate::Due(now.uptime.after(grace), now.time + grace)
                }
            };
            is_news |= before.is_none();
            flags.push(Flag { warned: before.map_or(now.time, |it| it.warned), device, fate });
        }
        self.flags = flags;
        match terms {
            // What is due stays so until the next round, but news would be lost.
            _ if is_news => Some(IdleResponse::Warn),
            _ if due.is_empty() => None,
            Some(terms) if self.whole => Some(IdleResponse::End(terms.grace)),
            terms => terms.map(|terms| IdleResponse::GiveBack(due, terms.grace)),
        }
    }

    /// When a job stops, its devices become idle one after another. So a single device is first
    /// flagged only at a moment when the lease works on another.
    fn flagged(&self, finding: &IdleFinding) -> Vec<DeviceId> {
        let counts =
            |id: &&DeviceId| finding.whole || finding.works_elsewhere || self.flag(id).is_some();
        finding.idle.iter().filter(counts).cloned().collect()
    }

    fn flag(&self, device: &DeviceId) -> Option<&Flag> {
        self.flags.iter().find(|flag| flag.device == *device)
    }

    /// What the lease could be made to give up, given this finding.
    pub fn spare(&self, finding: &IdleFinding, now: Now) -> Vec<SpareDevices> {
        let never = Uptime(Duration::MAX);
        let rank = |flag: &Flag| (flag.due().map_or(never, |(at, _)| at), flag.warned);
        let ranked = |devices: Vec<DeviceId>| {
            let ranks = devices.iter().filter_map(|id| self.flag(id)).map(rank);
            SpareDevices { rank: ranks.min().unwrap_or((never, now.time)), devices }
        };
        finding.spare(&self.flagged(finding)).into_iter().map(ranked).collect()
    }

    /// Drops the flags of devices that the lease no longer has.
    pub fn forget(&mut self, devices: &[DeviceId]) {
        self.flags.retain(|flag| !devices.contains(&flag.device));
    }

    /// Set if the lease as a whole is idle.
    pub fn idle(&self) -> Option<Idle> {
        if self.whole { self.flags.first().map(Flag::shown) } else { None }
    }

    pub fn devices(&self) -> BTreeMap<DeviceId, Idle> {
        self.flags.iter().map(|flag| (flag.device.clone(), flag.shown())).collect()
    }

    /// Says what is idle and what will come of that, in words that follow "it".
    pub fn describe(&self, rule: IdleRule, inventory: &Inventory, now: Uptime) -> Option<String> {
        let first = self.flags.first()?;
        let labels = |fate: Option<Fate>| {
            let flags = self.flags.iter().filter(|flag| fate.is_none_or(|it| it == flag.fate));
            and_list(flags.map(|flag| inventory.label_of(&flag.device)))
        };
        let what =
            if self.whole { "is idle".into() } else { format!("leaves {} idle", labels(None)) };
        let (percent, window) = ((rule.threshold * 100.0) as f32, format_duration(rule.window));
        let mut text = format!("{what}: under {percent}% utilisation over {window}");
        let Some(Reclaim { grace, only_if_awaited }) = self.terms else { return Some(text) };

        let grace = format_duration(grace);
        let condition = if only_if_awaited { " if a request still needs that" } else { "" };
        let left = |at: Uptime| {
            let seconds = at.0.saturating_sub(now.0).as_secs_f64().ceil();
            format_duration(Duration::from_secs(seconds as u64))
        };
        if self.whole {
            text += &match first.due() {
                Some((at, _)) => {
                    format!("; unless it computes, it is reclaimed in {}{condition}", left(at))
                }
                None => format!(
                    "; if a request needs its devices, it is warned again, and reclaimed {grace} \
                     later"
                ),
            };
            return Some(text);
        }
        let mut fates = Vec::new();
        for flag in &self.flags {
            fates.extend((!fates.contains(&flag.fate)).then_some(flag.fate));
        }
        for fate in fates {
            let devices = labels(Some(fate));
            text += &match fate {
                Fate::Kept => continue,
                Fate::KeptForJob => {
                    format!("; it keeps {devices} while a job runs on the reservation")
                }
                Fate::KeptForCommand => {
                    format!("; it keeps {devices} while a command there also uses a kept device")
                }
                Fate::Spare => format!(
                    "; it keeps {devices} until a request needs that, and is then warned again \
                     {grace} ahead"
                ),
                Fate::Due(at, _) => format!(
                    "; unless it computes there, it gives back {devices} in {}{condition}, which \
                     ends what runs only there",
                    left(at)
                ),
            };
        }
        Some(text)
    }
}

impl Flag {
    fn due(&self) -> Option<(Uptime, SystemTime)> {
        if let Fate::Due(at, shown) = self.fate { Some((at, shown)) } else { None }
    }

    fn shown(&self) -> Idle {
        Idle { warned: self.warned, reclaim: self.due().map(|(_, shown)| shown) }
    }
}
