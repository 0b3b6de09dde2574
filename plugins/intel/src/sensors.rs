//! Asks a GPU for its temperature, power and sleep, without keeping it awake.

use std::cell::RefCell;
use std::collections::BTreeMap;

use hostler_sdk::hwmon::Monitor;

use crate::functions::{Driver, Gpu};

/// In microseconds: how much longer than the driver's delay a GPU is left alone to fall asleep.
const MARGIN: u64 = 2_000_000;
/// In microseconds. Counters that are read sooner than this say more about when they were read.
const SHORTEST_SPAN: u64 = 1_000_000;
/// The part of the time that an idle GPU sleeps at least. Each check wakes it for a moment.
const IDLE_SLEEP: f64 = 0.98;

thread_local! {
    /// By address. The host stores each change of a report's state, so the counters are kept here.
    static LATEST: RefCell<BTreeMap<String, Sample>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Default)]
pub struct Sample {
    /// It did no work. The drivers show only whether a GPU is awake, and some GPUs never sleep, so
    /// the opposite is not known.
    pub is_idle: bool,
    /// In watts, since the sample before.
    pub power: Option<f64>,
    /// In °C.
    pub temperature: Option<f64>,
    pub is_too_hot: bool,
    /// The firmware's word for its health: `ok`, `warning` or `critical`.
    pub indicator: Option<String>,
    time: u64,
    /// In joules.
    energy: Option<f64>,
    /// For each GT, how many milliseconds it has slept.
    slept: Vec<Option<u64>>,
}

/// `now` is in microseconds since boot. A GPU that should not be disturbed gives its last sample.
pub fn take(gpu: &Gpu, now: u64) -> Sample {
    let (address, hardware) = (&gpu.function.address, gpu.function.entry());
    let last = LATEST.with_borrow_mut(|latest| latest.remove(address));
    let last = last.filter(|last| last.time <= now);
    let sample = if hardware.text("power/runtime_status").as_deref() == Some("suspended") {
        // Any read would wake it. A fault that its firmware has reported does not end in sleep.
        let indicator = last.and_then(|last| last.indicator);
        Sample { is_idle: true, indicator, ..Sample::default() }
    } else {
        let may_suspend = hardware.text("power/control").as_deref() == Some("auto");
        let delay: Option<u32> =
            if may_suspend { hardware.parse("power/autosuspend_delay_ms") } else { None };
        let pause = delay.map_or(SHORTEST_SPAN, |delay| u64::from(delay) * 1000 + MARGIN);
        match last {
            Some(last) if !last.slept.is_empty() && now - last.time < pause => last,
            _ => read(gpu, now, last.unwrap_or_default()),
        }
    };
    LATEST.with_borrow_mut(|latest| latest.insert(address.clone(), sample.clone()));
    sample
}

fn read(gpu: &Gpu, now: u64, last: Sample) -> Sample {
    let hardware = gpu.function.entry();
    let monitor = Monitor::of(&hardware);
    let (package, sleep) = match gpu.driver {
        Driver::I915 => ("temp1", "rc6_residency_ms"),
        Driver::Xe => ("temp2", "gtidle/idle_residency_ms"),
    };
    let celsius = |kind: &str| monitor.as_ref()?.celsius(&format!("{package}_{kind}"));
    let (temperature, energy) = (celsius("input"), monitor.as_ref().and_then(Monitor::energy));
    let critical = celsius("crit").filter(|&limit| limit > 0.0);
    let slept = Vec::from_iter(gpu.gts().iter().map(|gt| gt.parse(sleep)));

    let seconds = (now - last.time) as f64 / 1e6;
    let joules = energy.zip(last.energy).map(|(now, before)| now - before);
    let has_slept = |(now, before): (&Option<u64>, &Option<u64>)| {
        let rise = now.zip(*before).and_then(|(now, before)| now.checked_sub(before));
        rise.is_some_and(|milliseconds| milliseconds as f64 / 1e3 >= IDLE_SLEEP * seconds)
    };
    let has_span = seconds > 0.0 && !slept.is_empty() && slept.len() == last.slept.len();
    Sample {
        is_idle: has_span && slept.iter().zip(&last.slept).all(has_slept),
        // The counter starts again when the driver does.
        power: joules.filter(|&it| it >= 0.0 && seconds > 0.0).map(|joules| joules / seconds),
        temperature,
        is_too_hot: temperature.zip(critical).is_some_and(|(now, limit)| now >= limit),
        indicator: hardware.line("gpu_health"),
        time: now,
        energy,
        slept,
    }
}
