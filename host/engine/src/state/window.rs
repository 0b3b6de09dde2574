//! Schedules maintenance ahead.

use hostler_core::{
    Code, Event, EventDetails, Input, Lease, LeaseId, LeaseState, MaintenanceWindow, Refusal,
    WallClock,
};

use super::{NodeState, WINDOW};
use crate::clock;

impl NodeState {
    /// Replaces any maintenance that was scheduled before. Returns the waiters that it delays.
    pub fn schedule_maintenance(
        &mut self,
        window: MaintenanceWindow,
    ) -> Result<Vec<LeaseId>, Refusal> {
        let (ledger, wall) = (self.ledger(), self.ledger().clock());
        let period = wall.show_period(window.start, window.end);
        let refuse = |code, why| {
            Err(Refusal::new(code, format!("cannot schedule maintenance {period}: {why}")))
        };
        if wall.to_lease_time(window.start) <= clock::now() {
            let why = "that time has passed; to begin now, run `hostler maintenance begin`";
            return refuse(Code::Invalid, why.into());
        }
        // Without its window, the maintenance that is under way would never end.
        if self.window_has_begun() && ledger.maintenance().is_some() {
            let why = "the maintenance that was scheduled before has begun; wait until it is over, \
                       or end it with `hostler maintenance end`";
            return refuse(Code::Conflict, why.into());
        }
        if let Some(lease) = ledger.booking_within(window.start, window.end)
            && let Some(booking) = lease.booking()
        {
            let (label, booked) =
                (lease.label(), wall.show_period(booking.start, Some(booking.end)));
            let advice =
                format!("choose another time, or end that with `hostler release {}`", lease.id);
            return refuse(Code::Conflict, format!("{label} is booked {booked}; {advice}"));
        }
        let warning = format!("will start only after the maintenance that is scheduled {period}");
        let details = EventDetails::MaintenanceScheduled { user: window.user.clone(), period };
        self.set_window(Some(window), &[Event::new("maintenance", details)])?;
        let delayed = self.delayed_by_maintenance();
        let warned = delayed.iter().filter_map(|&id| self.ledger().get(id)).map(|lease| {
            Event::of_lease(
                lease,
                EventDetails::LeaseWarning { warning: warning.clone(), cause: None },
            )
        });
        self.journal.announce(&Vec::from_iter(warned));
        Ok(delayed)
    }

    pub fn cancel_maintenance(&mut self, user: &str) -> Result<(), Refusal> {
        let refuse = |code, why| Err(Refusal::new(code, why));
        match self.ledger().maintenance_window() {
            None => refuse(Code::NotFound, "no maintenance is scheduled"),
            Some(_) if self.window_has_begun() && self.ledger().maintenance().is_some() => refuse(
                Code::Conflict,
                "the maintenance has begun; end it with `hostler maintenance end`",
            ),
            Some(_) => {
                let details = EventDetails::MaintenanceCancelled { user: user.into() };
                self.set_window(None, &[Event::new("maintenance", details)])
            }
        }
    }

    pub(crate) fn set_window(
        &mut self,
        window: Option<MaintenanceWindow>,
        events: &[Event],
    ) -> Result<(), Refusal> {
        self.journal.commit(events, |store| store.set_json_fact(WINDOW, &window))?;
        self.journal.unsynced = true;
        self.leases.ledger.set_maintenance_window(window);
        self.wakers.wake_waiters(&self.leases.ledger);
        self.send(Input::Reconsider);
        Ok(())
    }

    pub(crate) fn window_has_begun(&self) -> bool {
        let (window, wall) = (self.ledger().maintenance_window(), self.ledger().clock());
        window.is_some_and(|it| wall.to_lease_time(it.start) <= clock::now())
    }

    /// Follows a step of the wall clock, or a change of the time zone.
    pub(crate) fn set_wall_clock(&mut self, wall: WallClock) {
        if *self.ledger().clock() != wall {
            self.leases.ledger.set_clock(wall);
            self.send(Input::Reconsider);
        }
    }

    fn delayed_by_maintenance(&self) -> Vec<LeaseId> {
        let (ledger, is_store_failing) = (self.ledger(), self.journal.store_error().is_some());
        let estimates = self.placement().estimates(ledger, &[], is_store_failing);
        let is_delayed = |lease: &&Lease| {
            lease.state() == LeaseState::Waiting
                && ledger.is_delayed_by_maintenance(lease, estimates.get(&lease.id), clock::now())
        };
        ledger.leases().filter(is_delayed).map(|lease| lease.id).collect()
    }
}
