//! Checks that the bookings and the scheduled maintenance can begin on time.

use std::time::SystemTime;

use hostler_api::{Problem, Status};

use super::Findings;
use super::Level::{Note, Warning};
use crate::output::counted;
use crate::{local_time, planned};

pub fn check(findings: &mut Findings, status: &Status) {
    if let Some(next) = planned::bookings(status).map(|(_, booking)| booking.start).min() {
        let count = counted(planned::bookings(status).count(), "booking");
        findings.ok("bookings", format!("{count}, the first from {}", local_time::show(next)));
    }
    for (lease, booking) in planned::bookings(status) {
        // Until it is due, whatever is in its way may still go by itself.
        let level = if booking.start <= SystemTime::now() { Warning } else { Note };
        let remedy = match booking.in_the_way[..] {
            [] => "bring its devices back into service, or ask its user to book again",
            _ => "ask the holders to finish in time; `hostler release` ends a lease at once",
        };
        let about_it = |it: &&Problem| it.lease == Some(lease.id);
        for problem in status.problems.iter().filter(about_it) {
            findings.add(level, "bookings", &problem.text, remedy);
        }
    }
    if let (Some(window), None) = (&status.scheduled_maintenance, &status.maintenance) {
        let text = format!("it is scheduled from {}", local_time::show(window.start));
        match planned::outlasting(status, window) {
            Some(clause) => {
                let remedy = "ask the holders to finish in time, because no lease is ended for it";
                findings.add(Note, "maintenance", format!("{text}, and {clause}"), remedy);
            }
            None => findings.ok("maintenance", text),
        }
    }
}
