//! `hostler demo`, with and without the privilege to enforce.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::rig::*;

/// What it printed, once it is seen to have left nothing behind.
fn demo(rig: &Rig, user: Option<u32>) -> String {
    let scratch = rig.path("scratch");
    fs::create_dir(&scratch).unwrap();
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777)).unwrap();
    let shown = Ran::of(rig.shell(user, "hostler demo").env("TMPDIR", &scratch)).succeeded().stdout;
    assert!(
        shown.contains("are joined by 2 NVLinks") && shown.contains("lease 3 is granted"),
        "{shown}"
    );
    assert!(shown.contains("19 succeeded and 1 failed") && shown.contains("the loss is NaN"));
    assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
    assert!(rig.client_cgroup.iter().all(|client_cgroup| client_cgroup.children().is_empty()));
    shown
}

#[test]
fn demo_shows_a_placement_a_denied_open_and_a_takeover() {
    on(NEW_V2, |rig| assert_eq!(demo(rig, None).matches("denied by the kernel").count(), 6));
}

#[test]
fn demo_without_root_is_advisory_and_says_why() {
    on(ANY, |rig| {
        let shown = demo(rig, rustix::process::geteuid().is_root().then_some(ALICE));
        assert!(
            shown.contains("advisory: the daemon does not run as root")
                && !shown.contains("denied by")
        );
    });
}

#[test]
fn demo_without_writable_cgroups_is_advisory_and_says_why() {
    on(NEW_V2, |rig| {
        rig.make_cgroups_read_only();
        let shown = demo(rig, None);
        assert!(
            shown.contains("advisory: cannot create cgroup") && shown.contains("Read-only"),
            "{shown}"
        );
    });
}
