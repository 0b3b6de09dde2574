//! The nodes that jobs open.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use rustix::fs::{Mode, makedev};
use rustix::io::Errno;
use rustix::process::{Uid, geteuid, umask};
use rustix::thread::set_thread_uid;
use tempfile::TempDir;

use super::{Built, named, skip};

#[test]
fn stand_ins_are_driverless_devices_whose_numbers_outlive_the_daemon() {
    let Built { simulation, _folder, .. } = Built::new(&named("mixed"));
    if let Some(why) = simulation.unenforceable() {
        return skip("stand-ins as devices", why);
    }
    let claim = |n: u32| simulation.stand_in(format!("/dev/nvidia{n}").as_ref()).unwrap();
    let [made, raced] = thread::scope(|scope| {
        let threads = [(); 2].map(|()| scope.spawn(|| (0..16).map(claim).collect::<Vec<_>>()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(made, raced);
    assert_eq!(made.iter().map(|(_, number)| number).collect::<BTreeSet<_>>().len(), 16);

    let (path, Some(number)) = &made[3] else { panic!("{made:?}") };
    assert!((60..=63).contains(&number.major));
    assert_eq!(path.metadata().unwrap().rdev(), makedev(number.major, number.minor));
    assert_eq!(Errno::from_io_error(&File::open(path).unwrap_err()), Some(Errno::NXIO));

    // A second name for the inode shows whether the node is made anew.
    fs::hard_link(path, simulation.root().join("held")).unwrap();
    let restarted = named("hgx-h100").build(simulation.root()).unwrap();
    assert_eq!(restarted.stand_in(Path::new("/dev/nvidia3")).unwrap(), made[3]);
    assert_eq!(path.metadata().unwrap().nlink(), 2);
}

#[test]
fn everybody_can_reach_a_stand_in_whatever_the_umask() {
    let state = TempDir::new().unwrap();
    let before = umask(Mode::from_raw_mode(0o077));
    let simulation = named("mixed").build(&state.path().join("new/node")).unwrap();
    let (path, _) = simulation.stand_in(Path::new("/dev/dri/renderD128")).unwrap();
    umask(before);
    assert_eq!(path, simulation.root().join("dev/dri/renderD128"));
    let modes = path.ancestors().take(5).map(|path| path.metadata().unwrap().mode() & 0o777);
    assert_eq!(modes.collect::<Vec<_>>(), [0o666, 0o755, 0o755, 0o755, 0o755]);
}

#[test]
fn without_privilege_stand_ins_are_plain_files_and_the_reason_is_given() {
    let state = TempDir::new().unwrap();
    fs::set_permissions(&state, Permissions::from_mode(0o777)).unwrap();
    let unprivileged = || {
        if geteuid().is_root() {
            set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        let simulation = named("mixed").build(&state.path().join("node")).unwrap();
        assert!(simulation.unenforceable().unwrap().contains("may not make device nodes"));
        let (path, number) = simulation.stand_in(Path::new("/dev/nvidia0")).unwrap();
        assert_eq!((fs::read(path).unwrap(), number), (vec![], None));
    };
    thread::scope(|scope| scope.spawn(unprivileged).join().unwrap());
}

#[test]
fn claimed_path_cannot_leave_the_folder() {
    let built = Built::new(&named("mixed"));
    let refusal = |claimed: &str| built.simulation.stand_in(claimed.as_ref()).unwrap_err().kind();
    for claimed in ["/dev", "/dev/", "/dev/../sys/x", "/dev/a/../../x", "/devices/x", "nvidia0"] {
        assert_eq!(refusal(claimed), ErrorKind::InvalidInput, "{claimed}");
    }
    let outside = TempDir::new().unwrap();
    symlink(&outside, built.simulation.root().join("dev/link")).unwrap();
    assert_eq!(refusal("/dev/link/x"), ErrorKind::NotADirectory);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
}
