//! What the kernel and the loader's files say, mutated. See `docs/contributors/fuzzing.md`.

use std::ffi::CString;
use std::fs;
use std::path::{Component, Path};

use hostler_test_support::fuzz;

use crate::cgroup::listed_below;
use crate::kernel_log::{Reader, Record};
use crate::{DriverRoot, FileKind, describe, parent_of};

const RECORDS: [&str; 2] = [
    r"4,812,5140900,-;acme: fell off\x0athe bus; caf\xc3\xa9 \x5cx41",
    "12,813,5140901,-,caller=T1;ready\n DEVICE=+pci:0000:3b:00.0",
];

#[test]
fn kernel_log_record_is_written_as_one_line_that_reads_back_the_same() {
    fuzz::run(&RECORDS, |mutant| {
        let Some(record) = Record::parse(&mutant.text()) else { return false };
        let line = record.to_string();
        assert!(line.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{line}");
        assert_eq!(Record::parse(&line), Some(record));
        true
    });
}

#[test]
fn nothing_in_the_kernel_log_hides_the_record_after_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz::run(&RECORDS, |mutant| {
        fs::write(&file, [&mutant.bytes[..], b"\n6,900,1,-;last\n"].concat()).unwrap();
        let mut reader = Reader::open(file.path()).unwrap();
        let records = Vec::from_iter(std::iter::from_fn(|| reader.read().unwrap()));
        assert_eq!(records.last().unwrap().text, "last");
        records.len() > 1
    });
}

/// A process chooses its name, and the kernel prints that among the fields that we trust.
#[test]
fn no_name_changes_what_proc_says_of_a_process() {
    let me = rustix::thread::gettid().as_raw_nonzero().get();
    let (uid, parent) = (rustix::process::geteuid().as_raw(), std::os::unix::process::parent_id());
    fuzz::run(&["a\nUid:\t7\t7", "a) T 7 7 (", "\rState:\tT", "\nShdPnd:\t100"], |mutant| {
        let Ok(name) = CString::new(&mutant.bytes[..]) else { return false };
        rustix::thread::set_name(&name).unwrap();
        let said = describe(me);
        assert_eq!((said.uid, said.stopped, said.killed), (Some(uid), false, false));
        assert_eq!(parent_of(me), Some(parent as i32));
        true
    });
}

#[test]
fn loader_folder_is_inside_the_root_and_no_line_hides_another() {
    let above = tempfile::tempdir().unwrap();
    let root = above.path().join("root");
    for file in ["lib/liba.so", "root/opt/lib/liba.so", "root/b/libb.so", "root/etc/ld.so.conf"] {
        let file = above.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "").unwrap();
    }
    let examples = ["# Acme 2\n /opt/lib  # its own\n", "/../lib\n/opt/../../opt/lib\n"];
    fuzz::run(&examples, |mutant| {
        fs::write(root.join("etc/ld.so.conf"), [&mutant.bytes[..], b"\n/b\n"].concat()).unwrap();
        let find = |name| DriverRoot::new(&root).find(FileKind::Library, name);
        assert_eq!(find("libb.so"), Some(root.join("b/libb.so")));
        find("liba.so").inspect(|found| assert_eq!(*found, root.join("opt/lib/liba.so"))).is_some()
    });
}

/// A user names the cgroups that are delegated to them.
#[test]
fn cgroup_of_a_process_is_never_above_the_root() {
    let tables = ["5:cpu,devices:/a/b:c\n0::/a/d\n", "3:pids:/x\n2:devices:/a/./b/c.scope"];
    fuzz::run(&tables, |mutant| {
        let Some(below) = listed_below(&mutant.bytes, "devices", Path::new("/a")) else {
            return false;
        };
        assert!(below.is_relative() && !below.components().any(|it| it == Component::ParentDir));
        true
    });
}

/// A user names their own mounts. The line is read by a library, but a panic there would be ours.
#[test]
fn line_of_the_mount_table_is_read_or_passed_over() {
    let lines = [
        r"36 25 0:30 /a\040b /sys/fs/cgroup rw,nosuid shared:9 master:1 - cgroup2 none rw,a=1",
        "7 1 259:2 / /x rw propagate_from:3 unbindable - fuse.x a rw",
    ];
    fuzz::run(&lines, |mutant| procfs::process::MountInfo::from_line(&mutant.text()).is_ok());
}
