//! Asks a card for its load, power and temperature, without keeping it from sleeping.

use std::cell::RefCell;
use std::collections::BTreeMap;

use hostler_sdk::files::{self, Cause};
use hostler_sdk::sysfs::Entry;

/// In microseconds. The driver suspends a card five seconds after it was last asked anything.
const LEFT_ALONE: u64 = 12_000_000;

thread_local! {
    /// When each card that may sleep was last found idle, and what it gave then.
    static IDLE: RefCell<BTreeMap<String, (u64, Sample)>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// From 0 to 1.
    pub utilisation: Option<f64>,
    /// In watts.
    pub power: Option<f64>,
    /// In °C.
    pub temperature: Option<f64>,
    pub pcie_replays: Option<f64>,
    /// It has sensors, and the read of each was refused.
    pub refuses_all: bool,
}

pub enum Answer {
    Fresh(Sample),
    /// The card is being left alone so that it can sleep. This is what it last gave.
    Recent(Sample),
    /// Older drivers would wake it for a read, and newer ones refuse the read.
    Asleep,
    /// The kernel failed to suspend or to wake it, and now refuses to open it.
    PowerFailed,
}

/// `is_in_use` says that a process computes on it, which keeps it awake anyway.
pub fn ask(card: &Entry, now: u64, is_in_use: bool) -> Answer {
    let idle = IDLE.with_borrow_mut(|idle| idle.remove(&card.path));
    match card.text("power/runtime_status").as_deref() {
        Some("suspending" | "suspended" | "resuming") => return Answer::Asleep,
        Some("error") => return Answer::PowerFailed,
        _ => {}
    }
    let may_sleep = !is_in_use && card.text("power/control").as_deref() == Some("auto");
    let (time, sample, answer) = match idle {
        Some((time, sample)) if may_sleep && (time..time + LEFT_ALONE).contains(&now) => {
            (time, sample, Answer::Recent(sample))
        }
        _ => {
            let sample = read(card);
            (now, sample, Answer::Fresh(sample))
        }
    };
    if may_sleep && sample.utilisation == Some(0.0) {
        IDLE.with_borrow_mut(|idle| idle.insert(card.path.clone(), (time, sample)));
    }
    answer
}

pub fn read(card: &Entry) -> Sample {
    let monitors = files::numbered(&card.file("hwmon"), "hwmon").unwrap_or_default();
    let monitor = monitors.into_iter().next().map(|(_, path)| Entry::at(path));
    // Which of the two files a card has depends on its generation.
    let in_monitor = |names: [&str; 2]| match &monitor {
        Some(monitor) => names.map(|name| monitor.file(name)).to_vec(),
        None => Vec::new(),
    };
    let mut refusals = 0;
    let mut first_of = |paths: Vec<String>| {
        let mut was_refused = false;
        for path in paths {
            match files::text(&path) {
                Ok(text) => return text.parse::<u64>().ok().map(|number| number as f64),
                Err(error) => was_refused |= matches!(error.cause, Cause::Failed(_)),
            }
        }
        refusals += u32::from(was_refused);
        None
    };
    let percent = first_of(vec![card.file("gpu_busy_percent")]).filter(|&it| it <= 100.0);
    let microwatts = first_of(in_monitor(["power1_average", "power1_input"]));
    let millidegrees = first_of(in_monitor(["temp1_input", "temp2_input"]));
    Sample {
        utilisation: percent.map(|percent| percent / 100.0),
        power: microwatts.map(|microwatts| microwatts / 1e6),
        temperature: millidegrees.map(|millidegrees| millidegrees / 1e3),
        pcie_replays: card.parse::<u64>("pcie_replay_count").map(|count| count as f64),
        // Some chips show one sensor that they do not support.
        refuses_all: refusals >= 2 && percent.or(microwatts).or(millidegrees).is_none(),
    }
}
