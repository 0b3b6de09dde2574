//! What a process needs in order to use a lease: its variables, or a lease of its own within it.

use std::collections::BTreeMap;

use hostler_core::{
    Allocation, Code, DeviceId, Grant, Input, Lease, LeaseId, LeaseKind, LeaseState, Refusal,
    Terms, and_list,
};

use super::NodeState;
use crate::clock;
use crate::error::failed;

/// `None` removes a variable.
pub type Variables = BTreeMap<String, Option<String>>;

/// How many terminals a reservation remembers.
const MAX_TERMINALS: usize = 8;

impl NodeState {
    /// The environment variables for an active lease's job.
    pub fn job_variables(&mut self, id: LeaseId) -> Result<Variables, Refusal> {
        let mark = self.isolation.job(id).and_then(|job| job.mark()).map(str::to_owned);
        let held = self.lease(id)?.devices().to_vec();
        let mut variables = self.variables(id, &held, mark.is_none())?;
        variables.extend(mark.map(|mark| (hostler_linux::MARK.into(), Some(mark))));
        Ok(variables)
    }

    /// The variables for a process of `uid`. `isolating` holds its cgroups if they let it open only
    /// this reservation's devices. The `terminal` gets the reservation's notices from now on.
    pub fn reservation_variables(
        &mut self,
        id: LeaseId,
        uid: u32,
        isolating: Option<Vec<u64>>,
        terminal: Option<u32>,
    ) -> Result<Variables, Refusal> {
        if !self.lease(id)?.is_reservation() {
            return Err(Refusal::new(Code::Conflict, format!("lease {id} is not a reservation")));
        }
        let (lease, listed) = self.usable(id)?;
        let mut lease = lease.clone();
        let variables = self.variables(id, &listed, isolating.is_some())?;
        if let LeaseKind::Reservation(reservation) = &mut lease.kind
            && uid == lease.user.uid
        {
            reservation.booking.iter_mut().for_each(|booking| booking.used = true);
            // Other shells keep the numbers that they were given, whatever this one gets.
            if reservation.numbered.len() < MAX_TERMINALS {
                reservation.numbered.extend(isolating);
            }
            reservation.terminals.retain(|&known| Some(known) != terminal);
            reservation.terminals.splice(..0, terminal);
            reservation.terminals.truncate(MAX_TERMINALS);
        }
        self.handle(Input::Update(lease, None)).map(|()| variables)
    }

    /// The variables for a process that has only some of an active lease's devices.
    pub fn variables_for_some(
        &mut self,
        id: LeaseId,
        devices: &[DeviceId],
        isolated: bool,
    ) -> Result<Variables, Refusal> {
        let (_, mut held) = self.usable(id)?;
        held.retain(|it| devices.contains(&it.id));
        self.variables(id, &held, isolated)
    }

    /// `isolated` says whether the process can open only the `held` devices.
    fn variables(
        &mut self,
        id: LeaseId,
        held: &[Allocation],
        isolated: bool,
    ) -> Result<Variables, Refusal> {
        let options = self.lease(id)?.request.options.clone();
        let mut variables = self
            .plugins
            .variables(self.leases.ledger.inventory(), held, isolated, &options)
            .map_err(|why| failed(format!("cannot start lease {id}: {why}")))?;
        let devices = Vec::from_iter(held.iter().map(|held| held.id.as_str())).join(",");
        variables.insert("HOSTLER_LEASE".into(), Some(id.to_string()));
        variables.insert("HOSTLER_DEVICES".into(), Some(devices));
        Ok(variables)
    }

    /// A lease that can be used now, with those of its devices that the node has.
    fn usable(&self, id: LeaseId) -> Result<(&Lease, Vec<Allocation>), Refusal> {
        let lease = self.leases.live(id).map_err(|it| self.refusal(it))?;
        let is_listed = |held: &&Allocation| self.ledger().inventory().position(&held.id).is_some();
        let listed = Vec::from_iter(lease.devices().iter().filter(is_listed).cloned());
        let why = match lease.state() {
            LeaseState::Active if listed.is_empty() && !lease.devices().is_empty() => {
                let ids = and_list(lease.devices().iter().map(|held| &held.id));
                let verb = if lease.is_reservation() { "reserves" } else { "has" };
                format!("{verb} {ids}, which the node does not list now")
            }
            LeaseState::Active => return Ok((lease, listed)),
            LeaseState::Booked => {
                let start = lease.booking().map(|it| self.ledger().clock().show(it.start));
                format!("has not begun yet; it is booked from {}", start.unwrap_or_default())
            }
            state => format!("is still {state}"),
        };
        Err(Refusal::new(Code::Conflict, format!("lease {id} {why}")))
    }

    /// The lease for a job on all of a reservation's devices, or for a container on a job's. It
    /// waits for no other such job, since the user's other processes may use the devices too.
    pub fn lease_on(&self, outer: LeaseId, id: LeaseId) -> Result<Lease, Refusal> {
        let (outer, devices) = self.usable(outer)?;
        // What a running job starts is part of it, but a job on a reservation is a new one.
        if outer.is_reservation()
            && let Some(maintenance) = self.ledger().maintenance()
        {
            let why = format!(
                "cannot start a job on lease {} now: the node is in maintenance, {maintenance}",
                outer.id
            );
            return Err(Refusal::new(Code::Busy, why));
        }
        let how = if outer.is_reservation() { "reserved" } else { "passed on" };
        let terms = Terms { queue: outer.terms.queue.clone(), ..Terms::default() };
        let (reason, time) = (format!("{how} by lease {}", outer.id), clock::now());
        Ok(Lease {
            within: Some(outer.id),
            grant: Some(Grant::of(devices, reason, time)),
            ..Lease::new(id, outer.user.clone(), outer.request.clone(), terms, time)
        })
    }
}
