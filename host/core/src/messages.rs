//! The sentences for outcomes, reasons and events. No code reads them back.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::{
    Availability, Blocker, BookingDenied, Code, Competitor, Drain, Ending, Event, EventDetails,
    Exit, ExtensionDenied, Limited, Occupant, Outcome, Refusal, Rejection, Request, WaitReason,
    WaitReasons, and_list, printable, short_list, signal, span,
};

/// The text is worded to follow "it".
impl Display for Exit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SUCCESS => f.write_str("finished"),
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => {
                write!(f, "was killed by signal {signal}")?;
                let name = signal::name_of(signal);
                name.iter().try_for_each(|name| write!(f, " (SIG{name})"))
            }
        }
    }
}

/// The text is worded to follow "it". For a job that was cut short it gives the cause, and not the
/// exit status that came of it.
impl Display for Ending {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let exit = Exit::of(self.exit_code, self.signal).map(|exit| exit.to_string());
        f.write_str(match self.outcome {
            Outcome::Exited if self.abandoned => "was abandoned before it started",
            Outcome::Exited => exit.as_deref().unwrap_or("ended with an unknown exit status"),
            Outcome::Released => "was released",
            Outcome::Withdrawn => "was withdrawn",
            Outcome::Expired => "expired with no process",
            Outcome::TimedOut => "was still waiting when its time ran out",
            Outcome::Moved => "lost its process to another cgroup",
            Outcome::Evicted => "was evicted",
            Outcome::OutOfTime => "reached its time limit",
            Outcome::Preempted => "was preempted",
            Outcome::Lapsed => "lapsed",
            Outcome::Idle => "was reclaimed",
            Outcome::Overran => "overran its share",
            Outcome::Failed => "could not start",
            Outcome::Reboot => "was ended by a reboot",
        })?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl Display for Drain {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "drained by {}", self.user)?;
        self.note.iter().try_for_each(|note| write!(f, " ({note})"))
    }
}

impl Display for Occupant {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.program.as_ref().zip(self.user.as_ref()) {
            Some((program, user)) => write!(f, "{} ({}, {user})", self.pid, printable(program)),
            None => write!(f, "{} (not visible to the daemon)", self.pid),
        }
    }
}

/// The text is worded to follow "it is".
pub fn occupied_by(occupants: &[Occupant]) -> String {
    const NAMED: usize = 3;
    let named = occupants.iter().take(NAMED).map(ToString::to_string);
    let names = and_list(named.chain((occupants.len() > NAMED).then(|| "others".into())));
    let noun = if occupants.len() == 1 { "process" } else { "processes" };
    format!("occupied without a lease by {noun} {names}")
}

/// Says which processes keep a lease releasing.
pub fn blocked_by(blockers: &[Blocker]) -> String {
    let name = |blocker: &Blocker| match &blocker.user {
        Some(user) => format!("{} ({}, {user})", blocker.pid, printable(&blocker.program)),
        None => blocker.pid.to_string(),
    };
    let (noun, verb) = if blockers.len() == 1 { ("process", "has") } else { ("processes", "have") };
    let names = and_list(blockers.iter().map(name));
    if blockers.iter().any(|blocker| blocker.outside) {
        format!("{noun} {names}, outside the job, still {verb} a device open")
    } else {
        format!("{noun} {names} {verb} not ended yet")
    }
}

/// Says that changes to these configuration keys have not taken effect.
pub fn awaits_restart(keys: &[String]) -> Option<String> {
    let rest = "needs a restart; until then the daemon goes on as it started";
    (!keys.is_empty()).then(|| format!("the change to {} {rest}", and_list(keys)))
}

/// The text is worded to follow "it is".
impl Display for Availability {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str("ready"),
            Self::Degraded => f.write_str("leased last"),
            Self::Checking => f.write_str("being checked"),
            Self::Cleaning => f.write_str("being cleaned"),
            Self::Resetting(words) => f.write_str(words),
            Self::Occupied(occupants) => f.write_str(&occupied_by(occupants)),
            Self::Unhealthy(reason) => write!(f, "unhealthy ({reason})"),
            Self::Withheld(reason) => write!(f, "withheld ({reason})"),
            Self::Drained(drain) => drain.fmt(f),
            Self::Excluded => f.write_str("excluded by devices.exclude"),
            Self::NotAllowed => f.write_str("not in devices.allow"),
        }
    }
}

impl Display for Competitor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let releasing = if self.releasing { ", releasing" } else { "" };
        write!(f, "lease {} ({}{releasing})", self.id, self.user)
    }
}

/// It gives only the rule.
impl Display for Limited {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let to = if self.per_user { "each user " } else { "" };
        write!(f, "queue {} allows {to}{}", self.queue, self.limit.named(&self.key))
    }
}

impl Display for BookingDenied {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Past => f.write_str("that time has passed; leave out --at to reserve now"),
            Self::TooFarAhead(horizon) => {
                write!(f, "a booking may begin at most {} ahead (booking.horizon)", span(*horizon))
            }
            Self::BeyondCalendar(most) => {
                write!(f, "nobody can book more than {} ahead", span(*most))
            }
            Self::TooMany(most) => write!(f, "a user may have at most {most} bookings"),
            Self::Limit(limited) => {
                let Limited { held, promised, .. } = limited;
                write!(
                    f,
                    "{limited}, of which {promised} would be booked and {held} may still be held"
                )
            }
            Self::Taken => f.write_str("too few devices are free then"),
            Self::Maintenance => f.write_str("maintenance is scheduled then"),
            Self::Waiters(notice) => write!(
                f,
                "requests wait for these devices, and a booking may pass them only with {} of \
                 notice (booking.notice), and not if they have waited for scheduling.patience",
                span(*notice)
            ),
            Self::Victims(notice) => write!(
                f,
                "other users' jobs run on these devices, and a booking may preempt them only with \
                 {} of notice (booking.notice)",
                span(*notice)
            ),
        }
    }
}

impl Display for WaitReason {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Maintenance(maintenance) => {
                write!(f, "the node is in maintenance, {maintenance}")
            }
            Self::Limit { limited, user, .. } => {
                let Limited { per_user, held, promised, .. } = limited;
                let holder = if *per_user { user } else { "it" };
                write!(f, "{limited}, and {holder} has {held}")?;
                match promised.0 {
                    0 => Ok(()),
                    _ => write!(f, ", with requests ahead for {promised} more"),
                }
            }
            Self::RunsInto { what, start, .. } => write!(f, "it would run into {what} at {start}"),
            Self::Preempting(victims) => {
                let victims =
                    and_list(victims.iter().map(|it| format!("lease {} ({})", it.id, it.user)));
                write!(f, "it has preempted {victims}, and starts when that has ended")
            }
            Self::AwaitsMinimumRun(time) => {
                write!(f, "it will preempt jobs once they have run for {}", span(*time))
            }
            Self::StoreFailing => {
                f.write_str("the daemon cannot write to its store, which the operator must fix")
            }
            Self::HeldBy(named, more) => {
                let more = (*more > 0).then(|| format!("{more} more"));
                let names = named.iter().map(Competitor::to_string).chain(more);
                write!(f, "held by {}", and_list(names))
            }
            Self::Occupied(device, by) => write!(f, "{device} is {}", occupied_by(by)),
            Self::Resetting(device, words) => write!(f, "{device} is {words}"),
            Self::KeptFor { lease, .. } => write!(f, "what is free is kept for {lease}"),
            Self::Behind(1) => f.write_str("1 request is ahead"),
            Self::Behind(count) => write!(f, "{count} requests are ahead"),
            Self::Overtaken(by, why) if why.is_empty() => {
                write!(f, "{by} came later but goes first")
            }
            Self::Overtaken(by, why) => write!(f, "{by} came later but goes first: {why}"),
            Self::Checking => f.write_str("the devices are being checked or cleaned"),
            Self::Repartitioning => f.write_str("a card is being repartitioned for it"),
            Self::NeedsRepartition(None) => f.write_str("a card has to be repartitioned for it"),
            Self::NeedsRepartition(Some((card, why))) => {
                write!(f, "{card} has to be repartitioned for it, but {why}")
            }
            Self::Reserved { user, lease } => {
                write!(
                    f,
                    "{user} has a reservation, on which `hostler run --lease {lease}` starts now"
                )
            }
        }?;
        if let Self::Limit { gap: Some(gap), .. }
        | Self::KeptFor { gap: Some(gap), .. }
        | Self::RunsInto { gap: Some(gap), .. } = self
        {
            write!(f, ", but a job with a time limit under {} could start now", span(*gap))?;
        }
        Ok(())
    }
}

impl Display for WaitReasons {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(WaitReason::to_string)).join("; "))
    }
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        let (code, why) = match rejection {
            Rejection::Unknown(id) => (Code::NotFound, format!("there is no lease {id}")),
            Rejection::Ended(id, ending) => {
                (ending.outcome.into(), format!("lease {id} has ended: it {ending}"))
            }
            Rejection::Impossible(it) if it.undecided => (Code::Conflict, it.to_string()),
            Rejection::Impossible(it) => (Code::Impossible, it.to_string()),
            Rejection::Busy(request, reasons) => {
                (Code::Busy, format!("cannot lease {request} now: {reasons}"))
            }
            Rejection::NotBooked { what, why, next } => {
                let code = match why {
                    BookingDenied::Past => Code::Invalid,
                    BookingDenied::TooFarAhead(_) | BookingDenied::BeyondCalendar(_) => {
                        Code::Impossible
                    }
                    BookingDenied::TooMany(_) => Code::TooMany,
                    _ => Code::Busy,
                };
                let next = next.map(|next| format!("; the next free time is {next}"));
                (code, format!("cannot book {what}: {why}{}", next.unwrap_or_default()))
            }
            Rejection::Entered(id) => {
                (Code::Conflict, format!("another process has entered lease {id}"))
            }
            Rejection::External(id, manager) => {
                let manager = manager.unwrap_or("a cluster manager");
                (
                    Code::Conflict,
                    format!("lease {id} belongs to {manager}, which starts its processes"),
                )
            }
            Rejection::NotExtended(id, denied) => {
                let (code, why) = match denied {
                    ExtensionDenied::Waiting => (Code::Conflict, "it has not begun".into()),
                    ExtensionDenied::Unlimited => (Code::Conflict, "it has no time limit".into()),
                    ExtensionDenied::Shorter { has, asked } => {
                        let (has, asked) = (span(has), span(asked));
                        let why = format!("it has {has} already, which is more than {asked}");
                        (Code::Conflict, why)
                    }
                    ExtensionDenied::Maintenance(it) => {
                        (Code::Busy, WaitReason::Maintenance(it).to_string())
                    }
                    ExtensionDenied::QueueLimit(why) => {
                        (Code::Impossible, format!("{why}; an admin may go beyond that"))
                    }
                    ExtensionDenied::Conflict(what) => {
                        (Code::Busy, format!("it would run into {what}"))
                    }
                    ExtensionDenied::Backfilled => {
                        let why = "it went before a waiter because it would end in time, and what \
                                   it holds is still waited for";
                        (Code::Busy, why.into())
                    }
                };
                (code, format!("cannot extend lease {id}: {why}"))
            }
            Rejection::NotStored(error) => (Code::Failed, error),
            Rejection::EndNotStored(id, error) => {
                (Code::Failed, format!("lease {id} is ending, but {error}"))
            }
        };
        Self::new(code, why)
    }
}

impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        use EventDetails::*;
        const KEYS_NAMED: usize = 12;
        let wants = |request: &Request| self.wants.clone().unwrap_or_else(|| request.to_string());
        let what = match &self.details {
            LeaseQueued { request } => format!("waits for {}", wants(request)),
            LeasePreparing { prepared } => format!("has {} prepared", and_list(prepared)),
            LeaseGranted { request, reason, reservation: true } => {
                format!("reserves {}: {reason}", wants(request))
            }
            LeaseGranted { request, reason, .. } => {
                format!("is granted {}: {reason}", wants(request))
            }
            LeaseBooked { request, period } => format!("books {} {period}", wants(request)),
            LeasePreempts { victims } => {
                format!(
                    "preempts {} {}",
                    if victims.len() == 1 { "lease" } else { "leases" },
                    and_list(victims)
                )
            }
            LeaseReordered { front: true, user, .. } => format!("is moved to the front by {user}"),
            LeaseReordered { priority, user, .. } => {
                format!("is given priority {priority} by {user}")
            }
            LeaseExtended { added_ms, time_ms, user } => {
                let [added, time] = [added_ms, time_ms].map(|&ms| span(Duration::from_millis(ms)));
                format!("is extended by {added} to {time} by {user}")
            }
            LeaseShrunk { given, releasing } => {
                format!("gives back {}, which lease {releasing} now releases", and_list(given))
            }
            LeaseNamed { workload } => format!("is for {workload}"),
            LeaseWarning { warning, .. } => warning.clone(),
            LeaseEnded { ending } => format!("has ended: it {ending}"),
            DevicesFound { count } => format!("finds {count} devices"),
            DeviceAppeared => "has appeared".into(),
            DeviceVanished => "has vanished".into(),
            DeviceWithheld { reason: Some(reason) } => format!("is withheld: {reason}"),
            DeviceWithheld { reason: None } => "is no longer withheld".into(),
            DeviceRenamed { ids } => {
                format!("is now {}, since its plugin has changed", and_list(ids))
            }
            DeviceOccupied { occupants } if occupants.is_empty() => "is no longer occupied".into(),
            DeviceOccupied { occupants } => format!("is {}", occupied_by(occupants)),
            DeviceControlled { step, action, error } => {
                let by = self.plugin.as_ref().map(|plugin| format!(" of plugin {plugin}"));
                let failure = error.as_ref().map(|error| format!(", which fails: {error}"));
                let (by, failure) = (by.unwrap_or_default(), failure.unwrap_or_default());
                format!("gets {action} in the step `{step}`{by}{failure}")
            }
            DeviceRepartitioned { step, waiter, error } => {
                let cause = waiter.map(|id| format!(" for lease {id}")).unwrap_or_default();
                match error {
                    None => format!("is repartitioned{cause}: {step}"),
                    Some(error) => format!("is not repartitioned{cause}: cannot {step}: {error}"),
                }
            }
            LayoutSet { layout: Some(layout), user } => {
                format!("is given the layout {layout} by {user}")
            }
            LayoutSet { layout: None, user } => format!("has its layout forgotten by {user}"),
            HealthChanged { health, reason: Some(reason) } => format!("is {health}: {reason}"),
            HealthChanged { health, reason: None } => format!("is {health}"),
            HealthNote { note } => return write!(f, "{}: {note}", self.subject),
            Drained { drain } => format!("is {drain}"),
            Undrained { user } => format!("is undrained by {user}"),
            FaultsCleared { user } => format!("has its faults cleared by {user}"),
            ResetReported { user } => format!("was reset, according to {user}"),
            ResetOrdered { user, companions } => {
                let with =
                    (!companions.is_empty()).then(|| format!(" with {}", and_list(companions)));
                let by =
                    user.as_ref().map_or("by health.auto-reset".into(), |it| format!("by {it}"));
                format!("will be reset{}, as ordered {by}", with.unwrap_or_default())
            }
            ResetBegun => "is being reset".into(),
            ResetEnded { error: None } => "has been reset".into(),
            ResetEnded { error: Some(error) } => format!("has failed its reset: {error}"),
            ResetCancelled { user: Some(user) } => format!("has its reset cancelled by {user}"),
            ResetCancelled { user: None } => "is no longer to be reset".into(),
            MaintenanceScheduled { user, period } => format!("is scheduled by {user} {period}"),
            MaintenanceCancelled { user } => format!("is cancelled by {user}"),
            MaintenanceBegun { user } => format!("is begun by {user}"),
            MaintenanceEnded { user } => format!("is ended by {user}"),
            PluginLoaded { name, version, digest } => {
                format!("runs as {name} {version} ({digest:.12})")
            }
            PluginRefused { reason } => format!("is refused: {reason}"),
            PluginRemoved => "is removed".into(),
            ConfigReloaded { changed, needs_restart } => {
                let keys = if changed.is_empty() {
                    "nothing".into()
                } else {
                    short_list(changed, KEYS_NAMED)
                };
                let restart = awaits_restart(needs_restart).map(|note| format!("; {note}"));
                let text =
                    format!("is reloaded, which changes {keys}{}", restart.unwrap_or_default());
                printable(&text).into()
            }
            ConfigRefused { reason } => format!("stays as it was: {}", printable(reason)),
        };
        write!(f, "{} {what}", self.subject)
    }
}
