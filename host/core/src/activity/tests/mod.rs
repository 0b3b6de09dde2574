mod watch;

use super::*;

const MINUTE: u64 = 60;
const TICK: u64 = 5;
const RULE: IdleRule = IdleRule { window: Duration::from_secs(30 * MINUTE), threshold: 0.05 };

/// A meter on a virtual clock.
#[derive(Default)]
struct Clocked {
    meter: Meter,
    seconds: u64,
}

impl Clocked {
    /// Says whether it is idle afterwards.
    fn run(&mut self, seconds: u64, load: impl Into<Option<f64>>) -> bool {
        let part = LeaseShare { load: load.into(), ..LeaseShare::default() };
        for _ in 0..seconds / TICK {
            self.seconds += TICK;
            let now = Uptime(Duration::from_secs(self.seconds));
            self.meter.record(now, part, Duration::from_secs(4 * TICK), RULE);
        }
        self.meter.window.is_idle()
    }
}

fn reading(name: &str, value: f64, process: impl Into<Option<u32>>) -> Reading {
    Reading { name: name.into(), value, process: process.into() }
}

fn part(readings: &[Reading], listed: Option<&[u32]>, own: &[u32], alone: bool) -> LeaseShare {
    let set = |pids: &[u32]| BTreeSet::from_iter(pids.iter().copied());
    DeviceSample { readings, listed: listed.map(set).as_ref(), unseen: false }.part(
        &set(own),
        alone,
        CountedUse::default(),
    )
}

#[test]
fn kernels_counters_fill_in_for_the_plugin_and_never_overrule_its_figures() {
    let counted = CountedUse { utilisation: Some(0.4), memory: Some(10) };
    let part = |readings: &[Reading], own: &[u32], alone| {
        let own = BTreeSet::from_iter(own.iter().copied());
        let sample = DeviceSample { readings, listed: Some(&own), unseen: false };
        let LeaseShare { utilisation, memory, load } = sample.part(&own, alone, counted);
        (utilisation.unwrap(), memory.unwrap(), load.unwrap())
    };
    assert_eq!(part(&[], &[], false), (0.4, 10, 0.4), "it only draws");
    assert_eq!(part(&[reading(MEMORY, 99.0, 7)], &[7], false), (0.4, 99, 0.4));
    assert_eq!(part(&[reading(UTILISATION, 0.9, 7)], &[7], false), (0.9, 10, 0.9));
    assert_eq!(part(&[reading(UTILISATION, 0.7, None)], &[7], true), (0.4, 10, 0.7));
    assert_eq!(part(&[reading(UTILISATION, 0.0, None)], &[7], true), (0.4, 10, 0.4));
}

#[test]
fn job_that_stopped_working_and_one_that_never_started_are_both_idle() {
    let mut worked = Clocked::default();
    assert!(!worked.run(60 * MINUTE, 1.0));
    assert!(!worked.run(28 * MINUTE, 0.0));
    assert!(worked.run(2 * MINUTE, 0.0));
    let tally = Tally { used_seconds: 3595.0, measured_seconds: 5395.0, peak_memory: None };
    assert_eq!(worked.meter.tally, tally);

    let (mut unopened, nothing) = (Clocked::default(), part(&[], Some(&[]), &[], true).load);
    assert!(!unopened.run(30 * MINUTE, nothing));
    assert!(unopened.run(TICK, nothing));
}

#[test]
fn bursts_count_by_their_mean() {
    let idle_at_some_time = |pause: u64| {
        let mut job = Clocked::default();
        (0..200).any(|_| job.run(TICK, 1.0) || job.run(pause, 0.0))
    };
    assert!(!idle_at_some_time(MINUTE));
    assert!(idle_at_some_time(10 * MINUTE));
}

#[test]
fn one_busy_reading_ends_idleness_for_a_whole_window() {
    let mut job = Clocked::default();
    assert!(job.run(40 * MINUTE, 0.0));
    assert!(!job.run(TICK, 0.1) && !job.run(29 * MINUTE, 0.0));
    assert!(job.run(MINUTE, 0.0));
}

#[test]
fn time_that_was_not_measured_is_neither_idle_nor_tallied() {
    let mut job = Clocked::default();
    assert!(!job.run(120 * MINUTE, None));
    assert_eq!(job.meter.tally, Tally::default());
    assert!(job.run(31 * MINUTE, 0.0));
    assert!(!job.run(TICK, None) && !job.run(29 * MINUTE, 0.0));

    job.seconds += 600 * MINUTE;
    assert!(!job.run(29 * MINUTE, 0.0));
    assert_eq!(job.meter.tally.measured_seconds, (89 * MINUTE - TICK) as f64);
}

#[test]
fn peak_memory_counts_from_the_first_reading_and_outlasts_lower_and_unknown_ones() {
    let mut meter = Meter::default();
    let peaks = [None, Some(5), Some(9), None, Some(2)].map(|memory| {
        meter = Meter::resume(meter.tally);
        let part = LeaseShare { memory, ..LeaseShare::default() };
        meter.record(Uptime(Duration::ZERO), part, Duration::ZERO, RULE);
        meter.tally.peak_memory
    });
    assert_eq!(peaks, [None, Some(5), Some(9), Some(9), Some(9)]);
}

#[test]
fn part_is_the_sum_of_a_leases_own_processes() {
    let readings = [
        reading(UTILISATION, 0.875, None),
        reading(UTILISATION, 0.125, 1),
        reading(UTILISATION, 0.25, 2),
        reading(UTILISATION, 0.5, 3),
        reading(MEMORY, 100.0, 2),
        reading(MEMORY, 200.0, 3),
    ];
    let of = |own: &[u32]| part(&readings, Some(&[1, 2, 3]), own, false);
    assert_eq!(
        of(&[2, 3]),
        LeaseShare { utilisation: Some(0.75), memory: Some(300), load: Some(0.75) }
    );
    assert_eq!(
        of(&[1, 2]),
        LeaseShare { utilisation: Some(0.375), memory: None, load: Some(0.375) }
    );
    assert_eq!(of(&[]), LeaseShare { utilisation: Some(0.0), memory: Some(0), load: Some(0.0) });
}

#[test]
fn without_figures_by_process_only_a_lease_that_is_alone_takes_the_devices() {
    let busy = [reading(UTILISATION, 0.7, None)];
    for (listed, own) in [(Some(&[1, 2][..]), &[1][..]), (None, &[]), (Some(&[]), &[])] {
        assert_eq!(part(&busy, listed, own, false), LeaseShare::default());
        assert_eq!(
            part(&busy, listed, own, true),
            LeaseShare { load: Some(0.7), ..LeaseShare::default() }
        );
    }
    assert_eq!(part(&[reading(UTILISATION, 0.0, None)], None, &[], false).load, Some(0.0));
}

#[test]
fn process_that_cannot_be_seen_may_be_the_leases_own() {
    let scene = DeviceSample { readings: &[], listed: Some(&BTreeSet::from([7])), unseen: true };
    assert_eq!(scene.part(&BTreeSet::new(), false, CountedUse::default()), LeaseShare::default());
}
