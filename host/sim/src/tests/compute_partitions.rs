//! AMD cards whose compute partition mode is set while the simulation runs.

use hostler_linux::control::{Action, Failure};
use rustix::io::Errno;

use super::*;
use crate::instinct::KFD_NODES;

const PCI: &str = "0000:11:00.0";
const CARD: &str = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0";

/// The error number, if the driver refuses.
fn set(simulation: &Simulation, mode: &str) -> Option<Errno> {
    let (path, value) = (format!("{CARD}/current_compute_partition"), mode.into());
    match simulation.act(Some(PCI), &Action::Write { path, value }) {
        Ok(_) => None,
        Err(Failure::Refused(errno)) => Some(Errno::from_raw_os_error(errno)),
        Err(failure) => panic!("{failure}"),
    }
}

/// The first card's mode, and the number of KFD's nodes that are no CPU.
fn state(simulation: &Simulation) -> (String, usize) {
    let mode = simulation.root().join(&CARD[1..]).join("current_compute_partition");
    let nodes = fs::read_dir(simulation.root().join(KFD_NODES)).unwrap().count();
    (fs::read_to_string(mode).unwrap().trim().into(), nodes - 2)
}

#[test]
fn mode_gives_its_nodes_and_outlasts_the_daemon_but_not_the_boot() {
    let folder = TempDir::new().unwrap();
    let start = || named("mi300x").build(folder.path()).unwrap();
    let simulation = start();
    assert_eq!((set(&simulation, "cpx"), state(&simulation)), (None, ("CPX".into(), 15)));
    assert_eq!((set(&simulation, "DPX"), state(&simulation)), (None, ("DPX".into(), 9)));
    assert_eq!(state(&start()), ("DPX".into(), 9));
    fs::remove_file(folder.path().join("injected.json")).unwrap();
    assert_eq!(state(&start()), ("SPX".into(), 8));
}

#[test]
fn mode_must_suit_the_dies_and_the_memory_and_needs_no_process_to_run() {
    let folder = TempDir::new().unwrap();
    let simulation = named("mi300x").build(folder.path()).unwrap();
    assert_eq!(["TPX", "CPX"].map(|mode| set(&simulation, mode)), [Some(Errno::INVAL), None]);
    simulation.write(&format!("{CARD}/current_memory_partition"), "NPS4").unwrap();
    let answers = ["SPX", "DPX", "QPX"].map(|mode| set(&simulation, mode));
    assert_eq!(answers, [Some(Errno::INVAL), Some(Errno::INVAL), None]);
    fs::create_dir_all(folder.path().join("sys/class/kfd/kfd/proc/4242")).unwrap();
    assert_eq!(["QPX", "CPX"].map(|mode| set(&simulation, mode)), [None, Some(Errno::BUSY)]);
}
