//! Judges a NIC by the states and the error counters of its ports.

use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Device, Result};

use crate::{Rdma, nics};

/// A counter's file, its reading, and the rise between two checks that degrades the NIC.
const ERRORS: [(&str, &str, u64); 4] = [
    ("link_downed", "link-downs-total", 1),
    ("link_error_recovery", "link-recoveries-total", 1),
    ("symbol_error", "symbol-errors-total", 10),
    ("port_rcv_errors", "receive-errors-total", 10),
];
/// These count in words of four bytes.
const TRAFFIC: [(&str, &str); 2] =
    [("port_rcv_data", "received-bytes-total"), ("port_xmit_data", "sent-bytes-total")];

impl Health for Rdma {
    fn check(
        device: &Device,
        occasion: &Occasion,
        _: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        if !matches!(occasion.trigger, Trigger::Timer) {
            return Ok(Report { state: state.into(), ..Report::new(None) });
        }
        let ports = nics::ports(&nics::entry_of(device).ok_or("it has no name")?);
        let mut kept = Baselines::recall(state, occasion);
        let mut faults = state_faults(&ports, &mut kept)?;
        for (number, port) in &ports {
            for (file, _, alarming) in ERRORS {
                let rise = kept.rise(&format!("{number}/{file}"), counter(port, file));
                if rise >= alarming {
                    let reason = format!("{file} on port {number} rose by {rise}");
                    faults.push(Verdict::degraded(reason, Remedy::Time));
                }
            }
        }

        let mut report = Report { state: kept.state(), ..Report::new(Verdict::worst(faults)) };
        let total = |file| {
            ports.iter().map(|(_, port)| Some(counter(port, file)? as f64)).sum::<Option<f64>>()
        };
        for (file, reading, _) in ERRORS {
            report.measure(reading, total(file));
        }
        for (file, reading) in TRAFFIC {
            report.measure(reading, total(file).map(|words| words * 4.0));
        }
        let active = ports.iter().filter(|(_, port)| is_active(port) == Some(true));
        let gigabits = active.map(|(_, port)| gigabits(port)).sum::<Option<f64>>();
        report.measure("link-gigabits", gigabits.filter(|&gigabits| gigabits > 0.0));
        Ok(report)
    }
}

/// A second port is often left without a cable, so one that was never up is no fault by itself.
fn state_faults(ports: &[(u32, Entry)], kept: &mut Baselines) -> Result<Vec<Verdict>> {
    let (mut any_active, mut down, mut faults) = (false, Vec::new(), Vec::new());
    for (number, port) in ports {
        let was_active = format!("{number}/active");
        match is_active(port) {
            Some(true) => {
                any_active = true;
                kept.set(&was_active, 1);
            }
            Some(false) => {
                let words =
                    ["state", "phys_state"].iter().filter_map(|file| Some(state(port, file)?.1));
                let reason = format!("port {number} is {}", words.collect::<Vec<_>>().join(", "));
                if kept.get(&was_active).is_some() {
                    faults.push(Verdict::degraded(reason.clone(), Remedy::Time));
                }
                down.push(reason);
            }
            None => {}
        }
    }
    if any_active {
        Ok(faults)
    } else if !down.is_empty() && down.len() == ports.len() {
        Ok(vec![Verdict::unhealthy(down.join("; "), Remedy::Time)])
    } else {
        Err("the state of its ports cannot be read".into())
    }
}

/// From a file like `4: ACTIVE`.
fn state(port: &Entry, file: &str) -> Option<(u8, String)> {
    let line = port.line(file)?;
    let (number, word) = line.split_once(": ")?;
    Some((number.parse().ok()?, word.into()))
}

/// 5 is `ACTIVE_DEFER`: active, and riding out an error.
fn is_active(port: &Entry) -> Option<bool> {
    state(port, "state").map(|(number, _)| matches!(number, 4 | 5))
}

fn counter(port: &Entry, file: &str) -> Option<u64> {
    port.parse(&format!("counters/{file}"))
}

/// From a file like `400 Gb/sec (4X NDR)`.
fn gigabits(port: &Entry) -> Option<f64> {
    port.line("rate")?.split_once(" Gb/sec")?.0.parse().ok().filter(|rate: &f64| rate.is_finite())
}
