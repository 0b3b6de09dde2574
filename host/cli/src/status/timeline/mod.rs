//! The coming days: a chart by device, and a list with the exact times.

mod agenda;
mod axis;
mod chart;
mod periods;

use std::time::{Duration, SystemTime};

use hostler_api::Status;
use jiff::tz::TimeZone;

use crate::screen::Screen;

/// The chart covers about this much at most, so that its columns still tell parts of a day apart.
const LONGEST: Duration = Duration::from_hours(7 * 24);

/// Empty unless something is booked or scheduled.
pub fn show(status: &Status, screen: Screen) -> String {
    let (now, zone) = (SystemTime::now(), TimeZone::system());
    let (entries, horizon) = (agenda::entries(status), now + LONGEST);
    let near = entries.iter().filter(|entry| entry.start < horizon);
    // Of maintenance that has no end, the first hours say enough.
    let ends = near.map(|it| it.end.unwrap_or(it.start.max(now) + Duration::from_hours(4)));
    let mut shown = match ends.max() {
        Some(end) => {
            let tracks = periods::by_device(status, now);
            chart::draw(&tracks, now..end.min(horizon), &zone, screen)
        }
        None => String::new(),
    };
    shown.extend(agenda::lines(&entries, &zone).iter().map(|line| screen.sentence(line)));
    shown
}
