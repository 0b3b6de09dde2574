//! The use that DRM's counters show. Real processes hold a real node, and `tests/fake-drm` stands in
//! for the driver's part of their `fdinfo`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use hostler_api::{Lease, Status};
use rustix::fs::{major, minor};

use super::{KFD, add_function, intel, list_gpu, write};
use crate::rig::*;

const CARD: &str = "intel-0000:03:00.0";
const RENDER_NODE: &str = "root/dev/dri/renderD129";

/// A machine whose render node can really be opened while the result is kept.
fn with_render_node(rig: &mut Rig) -> File {
    fs::create_dir_all(rig.path("root/dev")).unwrap();
    let terminal = rig.make_openable_node();
    let target = fs::read_link(rig.nvidia(0)).unwrap();
    fs::remove_file(rig.nvidia(0)).unwrap();
    rig.put_link(RENDER_NODE, &format!("../{}", target.display()));
    rig.flags.clear();
    rig.use_fake_drm().configure(QUICK_IDLE);
    rig.configure("discovery.root = 'root'\nsharing.allow = true");
    terminal
}

fn with_intel_card(rig: &mut Rig) -> File {
    let terminal = with_render_node(rig);
    intel::copy_node(rig);
    make_node(&rig.path("root/dev/dri/card1"), 63, 7201);
    for name in ["renderD129", "card1"] {
        let number = rig.path(&format!("root/dev/dri/{name}")).metadata().unwrap().rdev();
        let link = format!("root/sys/dev/char/{}:{}", major(number), minor(number));
        rig.put_link(&link, &format!("../../class/drm/{name}"));
    }
    terminal
}

/// Has a process's descriptors show this client of the driver.
fn show(rig: &Rig, pid: i32, client: u32, percent: u32, mib: u64) {
    let draft = rig.put("fake-drm/draft", format!("{client} {percent} {mib}"), 0o644);
    fs::rename(draft, rig.path(&format!("fake-drm/{pid}"))).unwrap();
}

fn uses(lease: &Lease, utilisation: f64, mib: u64) -> bool {
    let usage = &lease.usage[0];
    usage.memory == Some(mib << 20)
        && usage.utilisation.is_some_and(|it| (it - utilisation).abs() < 0.02)
}

#[test]
fn shares_are_measured_and_judged_by_the_drivers_counters() {
    on(NEW_V2, |rig| {
        let _terminal = with_intel_card(rig);
        rig.start();
        let [worker, holder, sleeper, stranger] =
            [(); 4].map(|()| rig.run(&format!("--gpus 0.25 --device {CARD}")));
        show(rig, worker.pid(), 1, 40, 1000);
        show(rig, holder.pid(), 2, 0, 4000);
        [&worker, &holder].iter().for_each(|job| job.hold_open(&rig.path(RENDER_NODE)));
        show(rig, worker.detach("sleep 600"), 1, 40, 1000);

        rig.lease_when(&worker, |lease| uses(lease, 0.4, 1000) && !lease.usage[0].overrun);
        rig.lease_when(&holder, |it| {
            uses(it, 0.0, 4000) && it.usage[0].overrun && it.idle.is_some()
        });
        rig.lease_when(&sleeper, |lease| uses(lease, 0.0, 0) && lease.idle.is_some());
        rig.scrape_when("device_memory_used_bytes", (5000_u64 << 20) as f64);

        // Its descriptor has no counters, so it may be working.
        stranger.hold_open(&rig.path(RENDER_NODE));
        rig.lease_when(&stranger, |lease| lease.usage[0].utilisation.is_none());
        rig.until_measured_again(&worker);
        assert_eq!([&worker, &stranger].map(|job| rig.lease_of(job).idle.is_some()), [false; 2]);
    });
}

#[test]
fn reservation_is_measured_over_its_users_processes_and_a_free_card_not_at_all() {
    on(NEW_V2, |rig| {
        let _terminal = with_intel_card(rig);
        rig.start().hostler_as(ALICE, &format!("reserve --device {CARD}")).succeeded();
        let mut worker = rig.login(Some(ALICE));
        show(rig, worker.pid(), 1, 70, 300);
        worker.hold_open(&rig.path(RENDER_NODE));
        let is_read = |status: &Status| status.devices[0].readings.contains_key("memory-used");
        rig.until("it is measured", |status| uses(&status.leases[0], 0.7, 300) && is_read(status));

        rig.hostler("release 1 --no-wait").succeeded();
        worker.kill();
        rig.until("nothing is measured", |status| status.leases.is_empty() && !is_read(status));
    });
}

#[test]
fn amd_share_that_draws_is_measured_and_one_that_computes_through_kfd_is_never_idle() {
    on(NEW_V2, |rig| {
        let _terminal = with_render_node(rig);
        // The numbers of `/dev/full`, which can be opened.
        make_node(&rig.path("root/dev/kfd"), 1, 7);
        add_function(rig, 0x10, 0x11);
        list_gpu(rig, 2, 0x11);
        write(rig, &format!("{KFD}/2/gpu_id"), "7\n");
        fs::create_dir(rig.path("root/sys/class/kfd/kfd/proc")).unwrap();
        rig.start();
        let [drawer, computer] = [(); 2].map(|()| rig.run("--gpus 0.5"));
        show(rig, drawer.pid(), 1, 40, 100);
        show(rig, computer.pid(), 2, 0, 100);
        assert_eq!(computer.ask("exec 8<root/dev/kfd"), "");
        [&drawer, &computer].iter().for_each(|job| job.hold_open(&rig.path(RENDER_NODE)));
        write(rig, &format!("class/kfd/kfd/proc/{}/vram_7", computer.pid()), "4096\n");

        rig.lease_when(&drawer, |lease| uses(lease, 0.4, 100));
        rig.until_measured_again(&drawer);
        let lease = rig.lease_of(&computer);
        assert_eq!((lease.usage[0].utilisation, lease.usage[0].memory), (None, Some(4096)));
        assert!(lease.idle.is_none());
    });
}
