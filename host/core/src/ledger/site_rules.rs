//! Takes a request through the admission plugins, and keeps their answers within the host's rules.

use std::time::SystemTime;

use super::Ledger;
use crate::{
    Application, ApplicationKind, Code, Decision, Device, Lease, LocalTime, Narrowing, Refusal,
    Request, Requester, Restriction, and_list, short_list, span,
};

/// How many devices a note names.
const NAMED: usize = 4;

/// What the admission plugins learn of a request, beside its lease.
#[derive(Clone, Copy, Debug)]
pub struct Applicant {
    pub kind: ApplicationKind,
    pub admin: bool,
    pub jobs: u32,
}

impl Applicant {
    pub fn new(kind: ApplicationKind, admin: bool) -> Self {
        Self { kind, admin, jobs: 1 }
    }
}

impl Ledger {
    /// Asks the `plugins` in turn, and narrows `lease` as they say. Each change is noted in its
    /// terms. If `ask` has no answer, it says why, in words that follow the plugin's name.
    ///
    /// For an extension, `lease` is a copy of the live one with its new time limit.
    pub fn judge(
        &self,
        lease: &mut Lease,
        applicant: Applicant,
        plugins: &[String],
        now: SystemTime,
        mut ask: impl FnMut(&str, &Application, &Lease) -> Result<Decision, String>,
    ) -> Result<(), Refusal> {
        for plugin in plugins {
            let application = self.application(lease, applicant, now);
            let note = match ask(plugin, &application, lease).and_then(|it| self.usable(it)) {
                Ok(Decision::Accept) => continue,
                Ok(Decision::Refuse(reason)) => return Err(refusal(plugin, &reason)),
                Ok(Decision::Narrow(narrowing)) => {
                    match self.narrow(lease, applicant, plugin, narrowing)? {
                        Some(note) => note,
                        None => continue,
                    }
                }
                Err(why) if applicant.admin => {
                    format!(
                        "only an admin's request passes now, as admission plugin {plugin} {why}"
                    )
                }
                Err(why) => {
                    let why = format!(
                        "admission plugin {plugin} {why}; until an admin mends that, only admins' \
                         requests pass"
                    );
                    return Err(Refusal::new(Code::Failed, why));
                }
            };
            if !lease.terms.admission.contains(&note) {
                lease.terms.admission.push(note);
            }
        }
        Ok(())
    }

    /// A queue that is gone or misspelt is the plugin's failure, and so must not shut out admins.
    fn usable(&self, decision: Decision) -> Result<Decision, String> {
        if let Decision::Narrow(Narrowing { queue: Some(name), .. }) = &decision
            && !self.queues.iter().any(|queue| *queue.name == **name)
        {
            return Err(format!("failed: it names the queue {name:?}, which does not exist"));
        }
        Ok(decision)
    }

    fn application(&self, lease: &Lease, applicant: Applicant, now: SystemTime) -> Application {
        let Applicant { kind, admin, jobs } = applicant;
        let starts = match (&lease.grant, lease.booking()) {
            (Some(grant), _) => self.local_time(grant.time),
            (None, Some(booking)) => LocalTime::new(booking.start, &self.clock.zone),
            (None, None) => self.local_time(now),
        };
        let mut request = lease.request.clone();
        request.devices.extend(lease.devices().iter().map(|held| held.id.clone()));
        let devices = self.inventory.devices().iter().enumerate();
        let ruled_out = devices.filter(|(_, it)| !request.may_have(it)).map(|(at, _)| at).collect();
        Application {
            kind,
            requester: Requester::of(lease),
            admin,
            starts,
            request,
            ruled_out,
            jobs,
        }
    }

    /// Returns what the user should be told, unless nothing has changed for them.
    fn narrow(
        &self,
        lease: &mut Lease,
        applicant: Applicant,
        plugin: &str,
        Narrowing { reason, queue, time, only, except }: Narrowing,
    ) -> Result<Option<String>, Refusal> {
        let refuse = |why: String| Err(refusal(plugin, &format!("{reason} ({why})")));
        let (mut changes, had) = (Vec::new(), lease.terms.time);
        if let Some(name) = queue.filter(|name| *name != lease.terms.queue) {
            if lease.grant.is_some() {
                return refuse(format!("a lease that has started cannot move to queue {name}"));
            }
            let (user, groups) = (&lease.user, &lease.terms.groups);
            let queue = match self.queues.choose(Some(&name), user, groups, applicant.admin) {
                Ok(queue) => queue,
                Err(why) => return refuse(format!("it cannot be moved: {why}")),
            };
            lease.terms.time = queue.time_limit_now(had);
            changes.push(format!("moves it to queue {name}"));
            lease.terms.queue = name;
        }
        lease.terms.time = lease.terms.time.into_iter().chain(time).min();
        if let Some(limit) = lease.terms.time
            && Some(limit) != had
        {
            changes.push(format!("limits it to {}", span(limit)));
        }
        if only.is_some() || !except.is_empty() {
            let restriction = Restriction { plugin: plugin.into(), only, except };
            let mut held = lease.devices().iter();
            if let Some(held) = held.find(|it| !restriction.allows(&it.id, it.parent.as_ref())) {
                return refuse(format!("it has {}", self.inventory.label_of(&held.id)));
            }
            if lease.grant.is_none() && !lease.request.restrictions.contains(&restriction) {
                let lost = self.lost_to(&restriction, &lease.request);
                changes.extend((!lost.is_empty()).then(|| format!("keeps it off {lost}")));
                lease.request.restrictions.push(restriction);
            }
        }
        let note = || format!("plugin {plugin} {}: {reason}", and_list(&changes));
        Ok((!changes.is_empty()).then(note))
    }

    /// In words, the devices that a request could have used but for a new restriction.
    fn lost_to(&self, restriction: &Restriction, request: &Request) -> String {
        let is_lost = |device: &&Device| {
            let is_wanted = request.devices.contains(&device.id)
                || request.counts().any(|(key, _)| device.answers_to(key));
            is_wanted
                && request.may_have(device)
                && !restriction.allows(&device.id, device.parent.as_ref())
        };
        short_list(self.inventory.devices().iter().filter(is_lost).map(Device::label), NAMED)
    }
}

fn refusal(plugin: &str, reason: &str) -> Refusal {
    Refusal::new(Code::Forbidden, format!("plugin {plugin} refuses this request: {reason}"))
}
