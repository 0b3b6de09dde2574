//! The bookings and the scheduled maintenance, with their exact times.

use std::time::SystemTime;

use hostler_api::{Booking, Lease, MaintenanceWindow, Status};
use hostler_core::{local_time, span};
use jiff::tz::TimeZone;

use crate::output::{some_of, truncated};
use crate::planned;

const BOOKINGS_SHOWN: usize = 20;
const NAMED: usize = 8;

pub struct Entry {
    pub start: SystemTime,
    pub end: Option<SystemTime>,
    what: String,
    is_booking: bool,
}

/// The soonest first.
pub fn entries(status: &Status) -> Vec<Entry> {
    let bookings = planned::bookings(status).map(|(lease, it)| booking(status, lease, it));
    let window = status.scheduled_maintenance.as_ref().map(|it| maintenance(status, it));
    let mut all = Vec::from_iter(bookings.chain(window));
    all.sort_by_key(|entry| entry.start);
    all
}

fn booking(status: &Status, lease: &Lease, booking: &Booking) -> Entry {
    let label = |id| match booking.shares.get(id) {
        Some(share) => format!("{share} of {}", planned::label(status, id)),
        None => planned::label(status, id),
    };
    let devices = some_of(booking.devices.iter().map(label), NAMED);
    let who = Vec::from_iter([&*lease.user].into_iter().chain(lease.job_name.as_deref()));
    let what = format!("lease {} ({}) has booked {devices}", lease.id, who.join(", "));
    Entry { start: booking.start, end: Some(booking.end), what, is_booking: true }
}

fn maintenance(status: &Status, window: &MaintenanceWindow) -> Entry {
    let mut what = format!("maintenance by {}", window.user);
    what.extend(window.note.iter().map(|note| format!(" ({note})")));
    what.extend(planned::outlasting(status, window).map(|clause| format!("; {clause}")));
    Entry { start: window.start, end: window.end, what, is_booking: false }
}

/// The maintenance is listed however many bookings come before it.
pub fn lines(entries: &[Entry], zone: &TimeZone) -> Vec<String> {
    let line = |it: &Entry| format!("{}: {}", period(it.start, it.end, zone), it.what);
    let (first, rest) = entries.split_at(entries.len().min(BOOKINGS_SHOWN));
    let mut lines = Vec::from_iter(first.iter().map(line));
    lines.extend(rest.iter().filter(|it| !it.is_booking).map(line));
    let summary = |more| format!("and {more} more; `hostler leases --state booked` lists them");
    lines.extend(truncated(rest.iter().filter(|it| it.is_booking).map(line), 0, summary));
    lines
}

/// Like `Fri 2027-01-01 09:00 CET to 13:00 (4h)`. The end repeats the date and the zone if either
/// has changed.
fn period(start: SystemTime, end: Option<SystemTime>, zone: &TimeZone) -> String {
    let from = local_time(start, zone);
    let Some(end) = end else { return format!("{from} until an admin ends it") };
    let to = local_time(end, zone);
    let [from_words, to_words] = [&from, &to].map(|it| Vec::from_iter(it.split(' ')));
    let to = match (&from_words[..], &to_words[..]) {
        ([_, date, _, zone], [_, last_date, time, last_zone])
            if date == last_date && zone == last_zone =>
        {
            time
        }
        _ => to.as_str(),
    };
    format!("{from} to {to} ({})", span(end.duration_since(start).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::axis::tests::{at, berlin};
    use super::*;

    #[test]
    fn end_repeats_the_date_and_the_zone_only_if_they_change() {
        let shown = |start, end: Option<&str>| period(at(start), end.map(at), &berlin());
        assert_eq!(
            shown("2027-01-01T09:00+01", Some("2027-01-01T09:00:30+01")),
            "Fri 2027-01-01 09:00 CET to 09:00:30 (30s)"
        );
        assert_eq!(
            shown("2027-01-01T22:00+01", Some("2027-01-02T02:00+01")),
            "Fri 2027-01-01 22:00 CET to Sat 2027-01-02 02:00 CET (4h)"
        );
        assert_eq!(
            shown("2027-10-31T02:30+02", Some("2027-10-31T02:30+01")),
            "Sun 2027-10-31 02:30 CEST to Sun 2027-10-31 02:30 CET (1h)"
        );
        assert_eq!(
            shown("2027-01-01T09:00+01", None),
            "Fri 2027-01-01 09:00 CET until an admin ends it"
        );
    }

    #[test]
    fn many_bookings_do_not_push_the_maintenance_off_the_list() {
        let entry = |day: u64| Entry {
            start: at("2027-01-01T09:00+01") + Duration::from_hours(24 * day),
            end: None,
            what: format!("number {day}"),
            is_booking: day != 23,
        };
        let lines = lines(&Vec::from_iter((0..25).map(entry)), &berlin());
        assert!(lines[19].ends_with("number 19") && lines[20].ends_with("number 23"), "{lines:?}");
        assert!(lines[21].starts_with("and 4 more") && lines.len() == 22, "{lines:?}");
    }
}
