//! The samples have the keys, the order and the spacing that each driver's source prints.

use std::fs::File;
use std::time::Duration;

use hostler_core::CountedUse;
use rustix::fs::Mode;

use super::fdinfo::Memory;
use super::*;

const SECOND: u64 = 1_000_000_000;
const MIB: u64 = 1 << 20;

fn head(driver: &str, id: u64) -> String {
    format!(
        "pos:\t0\nflags:\t02100002\nmnt_id:\t26\nino:\t685\n\
         drm-driver:\t{driver}\ndrm-client-id:\t{id}\ndrm-pdev:\t0000:03:00.0\n"
    )
}

fn region(name: &str, [total, shared, active, resident]: [&str; 4]) -> String {
    format!(
        "drm-total-{name}:\t{total}\ndrm-shared-{name}:\t{shared}\ndrm-active-{name}:\t{active}\n\
         drm-resident-{name}:\t{resident}\ndrm-purgeable-{name}:\t0\n"
    )
}

fn i915(id: u64, render: u64, video: u64) -> String {
    head("i915", id)
        + &region("system0", ["180 KiB", "0", "0", "180 KiB"])
        + &region("local0", ["900 MiB", "100 MiB", "0", "600 MiB"])
        + &region("stolen-local0", ["0"; 4])
        + &format!(
            "drm-engine-render:\t{render} ns\ndrm-engine-copy:\t0 ns\n\
             drm-engine-video:\t{video} ns\ndrm-engine-capacity-video:\t2\n"
        )
}

/// The driver leaves out the engines for a virtual function.
fn xe_memory(id: u64, active: &str) -> String {
    head("xe", id)
        + "drm-client-name:\t7\n"
        + &region("system", ["0"; 4])
        + &region("gtt", ["192 KiB", "0", "0", "192 KiB"])
        + &region("vram0", ["23992 KiB", "0", active, "23992 KiB"])
        + &region("vram1", ["8 KiB", "0", "0", "8 KiB"])
}

fn xe(id: u64, compute: u64, clock: u64, active: &str) -> String {
    xe_memory(id, active)
        + &format!(
            "drm-cycles-rcs:\t0\ndrm-total-cycles-rcs:\t{clock}\ndrm-cycles-ccs:\t{compute}\n\
             drm-total-cycles-ccs:\t{clock}\ndrm-engine-capacity-ccs:\t4\n"
        )
}

/// With the older keys for memory, and only the engines that it has used.
fn amdgpu(id: u64, engines: &str) -> String {
    head("amdgpu", id)
        + "pasid:\t32771\ndrm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t512 KiB\n\
           drm-memory-cpu: \t0 KiB\namd-evicted-vram:\t64 KiB\n"
        + engines
}

fn scan_of(processes: &[(u32, String)]) -> BTreeMap<u32, Holding> {
    let mut scan = BTreeMap::<u32, Holding>::new();
    for (pid, fdinfo) in processes {
        scan.entry(*pid).or_default().clients.push(Client::parse(fdinfo).unwrap());
    }
    scan
}

/// The last interval of scans that are two seconds apart.
fn measure(scans: &[&[(u32, String)]]) -> Interval {
    let mut meter = Meter::default();
    let advance =
        |(n, scan): (u64, &&[_])| meter.advance(Duration::from_secs(2 * n), scan_of(scan));
    Vec::from_iter((1..).zip(scans).map(advance)).pop().unwrap()
}

fn utilisation(scans: &[&[(u32, String)]]) -> Option<f64> {
    let interval = measure(scans);
    interval.use_by(&interval.processes()).utilisation
}

#[test]
fn memory_is_what_is_resident_on_the_device_or_all_of_it_if_the_device_has_none() {
    let memory = |fdinfo: String| Client::parse(&fdinfo).unwrap().memory;
    let private = |private| Some(Memory { private, shared: 0 });
    assert_eq!(memory(i915(1, 0, 0)), Some(Memory { private: 500 * MIB, shared: 100 * MIB }));
    assert_eq!(memory(xe(1, 0, 1 << 40, "0")), private(24_000 << 10));
    assert_eq!(memory(amdgpu(1, "")), private(2 * MIB));
    let integrated = head("xe", 1) + &region("gtt", ["3 MiB", "0", "0", "2 MiB"]);
    assert_eq!(memory(integrated + "drm-total-cycles-rcs:\t99\n"), private(2 * MIB));
    let accel = "amdxdna_accel_driver-heap-alloc:\t60 KiB\ndrm-total-memory:\t4100\n\
                 drm-shared-memory:\t0\n";
    assert_eq!(memory(head("amdxdna_accel_driver", 1) + accel), private(4100));
    assert_eq!(memory(head("i915", 1) + "drm-engine-render:\t5 ns\n"), None);
}

#[test]
fn garbled_key_is_left_out_and_a_file_without_an_id_is_no_client() {
    let garbled = "drm-engine-a:\t-1 ns\ndrm-engine-b:\t5 ms\ndrm-engine-c\ndrm-engine-d:\t7 ns\n\
                   drm-engine-capacity-d:\t0\ndrm-resident-vram:\t18446744073709551615 MiB\n";
    let client = Client::parse(&(head("acme", 3) + garbled)).unwrap();
    assert_eq!(Vec::from_iter(client.engines.keys()), ["d"]);
    assert_eq!((client.engines["d"].capacity, client.memory), (1, None));
    assert_eq!(Client::parse("pos:\t0\nflags:\t02\ndrm-engine-gfx:\t5 ns\n"), None);
}

#[test]
fn utilisation_is_that_of_the_busiest_group_of_engines() {
    let before = [(7, i915(1, SECOND, SECOND))];
    assert_eq!(utilisation(&[&before]), None, "one scan gives no rate");
    assert_eq!(utilisation(&[&before, &before]), Some(0.0));
    assert_eq!(utilisation(&[&before, &[(7, i915(1, 2 * SECOND, 2 * SECOND))]]), Some(0.5));
    assert_eq!(utilisation(&[&before, &[(7, i915(1, SECOND, 4 * SECOND))]]), Some(0.75));
    assert_eq!(utilisation(&[&before, &[(7, i915(1, 9 * SECOND, SECOND))]]), Some(1.0));
}

#[test]
fn cycles_count_against_the_devices_clock_and_never_in_place_of_a_time() {
    let before = [(7, xe(1, 100, 1000, "0"))];
    assert_eq!(utilisation(&[&before, &[(7, xe(1, 1100, 2000, "0"))]]), Some(0.25));
    assert_eq!(utilisation(&[&before, &[(8, xe(2, 2000, 2000, "0"))]]), Some(0.5));
    assert_eq!(utilisation(&[&before, &[(7, xe(1, 200, 50, "0"))]]), None, "the clock restarted");
    assert_eq!(utilisation(&[&[], &before]), None, "no earlier reading of the clock");

    let msm = |time: u64| {
        let keys = format!(
            "drm-engine-gpu:\t{time} ns\ndrm-cycles-gpu:\t{time}7\ndrm-maxfreq-gpu:\t800000000 Hz\n"
        );
        [(7, head("msm", 1) + &keys)]
    };
    assert_eq!(utilisation(&[&msm(0), &msm(SECOND)]), Some(0.5));
}

#[test]
fn counter_that_steps_back_is_not_counted_twice() {
    let at = |render| [(7, i915(1, render, 0))];
    assert_eq!(utilisation(&[&at(5 * SECOND), &at(4 * SECOND)]), Some(0.0));
    assert_eq!(utilisation(&[&at(5 * SECOND), &at(4 * SECOND), &at(6 * SECOND)]), Some(0.5));
}

#[test]
fn client_that_is_duplicated_or_inherited_counts_once_and_so_do_shared_buffers() {
    let at = |time| {
        let inherited = i915(1, time, 0);
        [(7, inherited.clone()), (7, inherited.clone()), (8, inherited), (9, i915(2, time, 0))]
    };
    let interval = measure(&[&at(0), &at(SECOND / 2)]);
    let used = |pids: &[u32]| interval.use_by(&pids.iter().copied().collect());
    let counted = |part, mib: u64| CountedUse { utilisation: Some(part), memory: Some(mib * MIB) };
    assert_eq!([used(&[7, 8]), used(&[8])], [counted(0.25, 600); 2]);
    assert_eq!(used(&[7, 8, 9]), counted(0.5, 1100));
    assert_eq!(used(&[]), counted(0.0, 0));
}

#[test]
fn engine_that_shows_up_later_counts_from_nothing() {
    let drawing = amdgpu(1, "drm-engine-gfx:\t1000000000 ns\n");
    assert_eq!(utilisation(&[&[(7, amdgpu(1, ""))], &[(7, drawing)]]), Some(0.5));
}

#[test]
fn work_that_the_counters_may_miss_is_unknown_and_never_idle() {
    let twice = |fdinfo: String| utilisation(&[&[(7, fdinfo.clone())], &[(7, fdinfo)]]);
    assert_eq!(twice(xe_memory(1, "0")), None, "a virtual function has no counters");
    assert_eq!(twice(amdgpu(1, "")), None, "compute queues are not counted");
    assert_eq!(twice(xe(1, 100, 1000, "4 KiB")), None, "its work has not left the engine");
    assert_eq!(twice(xe(1, 100, 1000, "0")), Some(0.0));

    let (mut meter, mut scan) = (Meter::default(), scan_of(&[(7, i915(1, 0, 0))]));
    scan.insert(8, Holding { clients: Vec::new(), is_opaque: true });
    meter.advance(Duration::ZERO, scan.clone());
    let interval = meter.advance(Duration::from_secs(1), scan);
    assert_eq!(interval.use_by(&[7].into()).utilisation, Some(0.0));
    assert_eq!(interval.use_by(&[7, 8].into()), CountedUse::default());
}

#[test]
fn scan_finds_only_the_given_processes_and_only_descriptors_that_give_access() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (me, claim) = (std::process::id(), "/dev/dri/renderD128".into());
    let scope = Scope::Exclusive;
    let nodes = vec![DeviceNode { path: path.to_path_buf(), claim, scope, number: None }];
    let targets = [vec![me, u32::MAX >> 1], vec![]]
        .map(|pids| Target { nodes: nodes.clone(), pids: pids.into_iter().collect() });
    let opaque = || {
        let each =
            |found: BTreeMap<_, Holding>| Vec::from_iter(found.values().map(|it| it.is_opaque));
        Vec::from_iter(scan(&targets).into_iter().map(each))
    };
    let _handle = rustix::fs::open(&*path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
    assert_eq!(opaque(), [vec![false; 0], vec![]]);
    let _file = File::open(&path).unwrap();
    assert_eq!(opaque(), [vec![true], vec![]], "a plain file has no counters");
}

#[test]
fn fuzzing_gives_a_utilisation_between_0_and_1() {
    let sound = [i915(1, SECOND, 5), xe(1, 100, 1000, "4 KiB"), amdgpu(1, "")];
    hostler_test_support::fuzz::run(&sound, |mutant| {
        let (sound, mutated) = ([(7, sound[mutant.of].clone())], [(7, mutant.text().to_string())]);
        if Client::parse(&mutated[0].1).is_none() {
            return false;
        }
        let both_ways = [utilisation(&[&sound, &mutated]), utilisation(&[&mutated, &sound])];
        assert!(both_ways.iter().flatten().all(|it| (0.0..=1.0).contains(it)), "{both_ways:?}");
        true
    });
}
