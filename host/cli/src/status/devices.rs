//! One line for each device.

use std::time::Duration;

use anstyle::Style;
use hostler_api::{Device, Health, Lease, Status};
use hostler_core::size::gib;
use hostler_core::{LeaseState, Outcome, Value, printable, span};
use textwrap::core::display_width;

use crate::describe::{health, since};
use crate::output::{joined_or_dash, or_dash};
use crate::planned;
use crate::screen::{BAD, BOLD, GOOD, PLAIN, Screen, WARN, cut};

const HEADING: [&str; 9] =
    ["DEVICE", "MODEL", "HEALTH", "UTIL", "MEMORY", "LEASE", "USER", "HELD", "JOB"];
const MODEL: usize = 1;
const LEASE: usize = 5;
const JOB: usize = 8;
const RIGHT_ALIGNED: [usize; 2] = [3, 4];
const GAP: usize = 2;
/// Follows the id of a lease that may be preempted.
const PREEMPTIBLE: &str = "~";
/// When the lines are too long, each column here shrinks in turn, down to the given width. A width
/// of 0 removes the column.
#[rustfmt::skip]
const SHRINK_ORDER: [(usize, usize); 17] = [
    (JOB, 16), (6, 18), (5, 7), (MODEL, 14), (6, 8), (5, 5), (MODEL, 5), (JOB, 8), (0, 16), (7, 9),
    (JOB, 0), (MODEL, 0), (4, 0), (5, 0), (7, 0), (3, 0), (6, 0),
];

type Row = [(String, Style); 9];

/// Shows at most `most` devices. Free devices are left out first, and unhealthy ones last.
pub fn table(status: &Status, screen: Screen, most: usize) -> String {
    let mut shown = Vec::from_iter(status.devices.iter().enumerate());
    shown.sort_by_key(|(_, device)| (health(device) == "healthy", device.leases.is_empty()));
    let hidden = shown.split_off(most.min(shown.len())).len();
    shown.sort_by_key(|&(at, _)| at);
    let mut rows = vec![HEADING.map(|title| (title.to_owned(), BOLD))];
    rows.extend(shown.into_iter().map(|(_, device)| row(status, device)));
    let widest = |at: usize| rows.iter().map(|row| display_width(&row[at].0)).max().unwrap_or(0);
    let mut widths: [usize; 9] = std::array::from_fn(widest);
    if status.leases.iter().all(|lease| lease.job_name.is_none() || lease.devices.is_empty()) {
        widths[JOB] = 0;
    }
    for (at, least) in SHRINK_ORDER {
        let length: usize =
            widths.iter().filter(|&&width| width > 0).map(|width| width + GAP).sum();
        let over = length.saturating_sub(screen.width + GAP);
        widths[at] = if over > 0 && least == 0 {
            0
        } else {
            widths[at].saturating_sub(over).max(least.min(widths[at]))
        };
    }
    let cell = |at: usize, (text, style): &(String, Style)| {
        let width = widths[at];
        let text = cut(if at == MODEL { without_brand(text, width) } else { text }, width);
        let padding = " ".repeat(width - display_width(&text));
        let text = screen.paint(*style, &text);
        if RIGHT_ALIGNED.contains(&at) { padding + &text } else { text + &padding }
    };
    let line = |row: &Row| {
        let cells = (0..row.len()).filter(|&at| widths[at] > 0).map(|at| cell(at, &row[at]));
        format!("{}\n", Vec::from_iter(cells).join(&" ".repeat(GAP)).trim_end())
    };
    let more = (hidden > 0).then(|| format!("({hidden} more devices)\n"));
    let is_marked = widths[LEASE] > 0 && rows.iter().any(|row| row[LEASE].0.contains(PREEMPTIBLE));
    let legend = is_marked.then(|| format!("{PREEMPTIBLE} preemptible\n"));
    rows.iter().map(line).chain(more).chain(legend).collect()
}

/// Drops leading words like "NVIDIA GeForce" until the model fits.
fn without_brand(model: &str, width: usize) -> &str {
    match model.split_once(' ') {
        Some((word, rest)) if display_width(model) > width && !word.contains(char::is_numeric) => {
            without_brand(rest, width)
        }
        _ => model,
    }
}

fn row(status: &Status, device: &Device) -> Row {
    let leases = Vec::from_iter(status.leases.iter().filter(|it| device.leases.contains(&it.id)));
    let user = |lease: &&Lease| lease.pod_or_user().to_owned();
    let occupants = device.occupants.iter().filter_map(|occupant| occupant.user.clone());
    let list = |all: &mut dyn Iterator<Item = String>| {
        let mut items = Vec::new();
        all.for_each(|item| items.extend((!items.contains(&item)).then_some(item)));
        joined_or_dash(items, ",")
    };
    let health_style = match (device.health, health(device)) {
        (Health::Unhealthy, _) => BAD,
        (_, "healthy") => GOOD,
        _ => WARN,
    };
    let warn_if = |condition: bool| if condition { WARN } else { PLAIN };
    let uses = || leases.iter().flat_map(|lease| &lease.usage).filter(|it| it.device == device.id);
    let is_idle = |it: &&Lease| it.idle.is_some() || it.idle_devices.contains_key(&device.id);
    let idle = !leases.is_empty() && leases.iter().all(is_idle);
    let utilisation =
        device.readings.get("utilisation").map(|part| format!("{:.0}%", 100.0 * part));
    let users = list(&mut leases.iter().map(user).chain(occupants));
    let id = |it: &&Lease| format!("{}{}", it.id, if it.preemptible { PREEMPTIBLE } else { "" });
    let kept = planned::kept_for(status, device).next().map(|_| "kept".to_owned());
    let cells = [
        (device.label.clone(), PLAIN),
        (device.model.clone(), PLAIN),
        (health(device).into(), health_style),
        (if idle { "idle".into() } else { or_dash(utilisation) }, warn_if(idle)),
        (memory(device), warn_if(uses().any(|it| it.overrun))),
        (list(&mut leases.iter().map(id)), PLAIN),
        (users, warn_if(!device.occupants.is_empty())),
        (or_dash(leases.first().copied().map(held).or(kept)), PLAIN),
        (list(&mut leases.iter().filter_map(|lease| lease.job_name.clone())), PLAIN),
    ];
    cells.map(|(text, style)| (printable(&text).into_owned(), style))
}

/// In GiB, like `12/80G`.
fn memory(device: &Device) -> String {
    let used = device.readings.get("memory-used").map(|&used| gib(used));
    match (used, device.attributes.get("memory")) {
        (used, Some(&Value::Integer(size))) => format!("{}/{}G", or_dash(used), gib(size as f64)),
        (used, _) => or_dash(used.map(|used| used + "G")),
    }
}

/// Like `3h12m`, or `3h12m/4h` with a time limit.
fn held(lease: &Lease) -> String {
    let (LeaseState::Active, Some(granted)) = (lease.state, lease.granted) else {
        let is_preempted = lease.outcome == Some(Outcome::Preempted);
        return if is_preempted { Outcome::Preempted.word() } else { lease.state.word() }.into();
    };
    let limit = lease.time_ms.map(|ms| format!("/{}", span(Duration::from_millis(ms))));
    (since(granted) + &limit.unwrap_or_default()).replace(' ', "")
}
