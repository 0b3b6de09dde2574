//! The fake machine answers as the host does.

use std::fs;
use std::os::unix::fs::symlink;

use hostler_sdk::fake::Machine;
use hostler_sdk::files::{self, Cause, DeviceNumber};
use hostler_sdk::log::{self, Level};
use hostler_sdk::programs::{self, Output};
use hostler_sdk::{Attributes, nvml, settings};

#[test]
fn links_are_followed_for_reading_and_for_writing() {
    let machine = Machine::new();
    machine.file("/sys/devices/card/a", "1\n").link("/sys/class/acme/0", "../../devices/card");
    machine.file("/sys/class/acme/0/b/c", "2\n").file("/sys/devices/card-2/d", "");
    assert_eq!(files::resolve("/sys/class/acme/0/a").unwrap(), "/sys/devices/card/a");
    assert_eq!(files::parse("/sys/devices/card/b/c"), Ok(2));
    assert_eq!(files::list("/sys/class/acme/0/").unwrap(), ["a", "b"]);

    machine.remove("/sys/devices/card");
    assert_eq!(files::list("/sys/class/acme").unwrap(), ["0"]);
    assert_eq!(files::text("/sys/class/acme/0/b/c").unwrap_err().cause, Cause::NotFound);
}

#[test]
fn what_the_host_would_refuse_is_an_error_that_names_the_path() {
    let machine = Machine::new();
    machine.file("/sys/a/b", "x").link("/sys/loop", "loop");
    machine.unreadable("/sys/lost", Cause::Failed("I/O error".into()));
    for (path, why) in [
        ("/sys/a/../a/b", "it is outside the plugin's grant"),
        ("sys/a/b", "it is outside the plugin's grant"),
        ("/sys/a", "it is not a regular file"),
        ("/sys/a/b", "it holds \"x\""),
        ("/sys/loop", "too many levels of symbolic links"),
        ("/sys/lost", "I/O error"),
    ] {
        let error = files::parse::<u32>(path).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot read {path}: {why}"));
    }
}

#[test]
fn a_folder_is_copied_with_its_links_and_its_dev_files_become_nodes() {
    let folder = tempfile::tempdir().unwrap();
    let card = folder.path().join("sys/devices/card0");
    fs::create_dir_all(&card).unwrap();
    fs::write(card.join("dev"), "226:3\n").unwrap();
    fs::write(card.join("uevent"), "DEVNAME=dri/card0\n").unwrap();
    symlink("devices/card0", folder.path().join("sys/first")).unwrap();

    Machine::from_folder(folder.path()).file("/sys/first/dev", "changed");
    assert_eq!(files::stat("/dev/dri/card0"), Ok(DeviceNumber { major: 226, minor: 3 }));
    assert_eq!(files::text("/sys/devices/card0/dev").unwrap(), "changed");
    assert_eq!(fs::read_to_string(card.join("dev")).unwrap(), "226:3\n");
}

#[test]
#[should_panic = "cannot read the sys/ tree in misspelt"]
fn a_folder_without_sys_is_not_taken_for_a_machine_without_hardware() {
    Machine::from_folder("misspelt");
}

#[test]
fn each_thread_and_each_new_machine_starts_empty() {
    Machine::new().setting("fan", "loud").setting("fan", "quiet").setting("watts", 300);
    assert_eq!(std::thread::spawn(settings::all).join().unwrap(), []);
    assert_eq!(settings::all().text("fan"), Some("quiet"));
    assert_eq!(settings::all().real("watts"), Some(300.0));
    Machine::new();
    assert_eq!(settings::all(), []);
}

#[test]
fn nvml_is_absent_until_it_is_given_an_answer() {
    let machine = Machine::new();
    assert!(matches!(nvml::latest(), Err(nvml::Error::Absent(_))));
    let snapshot = nvml::Snapshot { driver_version: "580".into(), gpus: vec![], failures: vec![] };
    machine.nvml(Ok(snapshot.clone()));
    assert_eq!(nvml::latest(), Ok(snapshot));
}

#[test]
fn a_program_answers_by_its_arguments_and_its_failure_is_a_sentence() {
    let machine = Machine::new();
    let failure = Output { status: 2, stdout: b"Probing\nNo board\n".into(), stderr: vec![] };
    machine.program("smi", &["0"], "fine\n").program_outcome("smi", &["1"], Ok(failure));
    assert_eq!(programs::text("smi", &["0"]).unwrap(), "fine\n");
    let failed = programs::text("smi", &["1"]).unwrap_err();
    assert_eq!(failed.to_string(), "smi ended with status 2: No board");
    let absent = programs::run("smi", &[]).unwrap_err();
    assert!(
        matches!(absent.cause, programs::Cause::NotFound(what) if what.contains("program smi"))
    );
    assert_eq!(machine.ran(), ["smi 0", "smi 1", "smi"]);
}

#[test]
fn the_log_is_kept_for_the_test() {
    let machine = Machine::new();
    log::warn(format_args!("card {} is hot", 3));
    assert_eq!(machine.log(), [(Level::Warn, "card 3 is hot".into())]);
}
