//! Recordings arrive in bug reports: old, damaged or ill-meant.

use std::fs;
use std::io::ErrorKind;

use hostler_linux::kernel_log::Reader;
use hostler_linux::program::{NoOutput, Output, Programs};
use serde_json::{Value, json};

use super::{Built, pasted};

/// Never edit this file: every later release must open it.
pub const VERSION_1: &str = include_str!("../../../../tests/recordings/version-1.json");

fn edited(key: &str, value: Value) -> String {
    let mut recording: Value = serde_json::from_str(VERSION_1).unwrap();
    recording[key] = value;
    recording.to_string()
}

#[track_caller]
fn refused(text: impl AsRef<[u8]>, message: &str) {
    let error = pasted(text).unwrap_err().to_string();
    assert!(error.contains(message) && error.len() < 1000, "{error}");
}

#[test]
fn a_recording_of_version_1_opens_with_all_that_it_holds() {
    let built = Built::new(&pasted(VERSION_1).unwrap());
    let simulation = &built.simulation;
    assert_eq!((built.gpu(0).minor, built.gpu(0).nvlinks[0].version), (3, Some(4)));

    let board = simulation.root().join("sys/class/board/board0");
    assert_eq!(fs::read_to_string(board.join("tag")).unwrap(), "QX4817K2\n");
    assert!(board.join("model").exists() && fs::read(board.join("model")).is_err());

    let Programs::Recorded(answers) = simulation.programs() else { panic!("it would run them") };
    let output = Output { status: 0, stdout: "board0 passed\n".into(), stderr: vec![0xff, 0] };
    assert_eq!(answers[&["boardctl", "diagnose"].map(String::from)[..]], Ok(output));
    let absent = NoOutput::NotFound("/opt/boards/bin/boardmon".into());
    assert_eq!(answers[&["boardmon".to_owned()][..]], Err(absent));

    let logged = Reader::open(&simulation.kernel_log()).unwrap().read().unwrap().unwrap();
    assert_eq!(logged.text, "boards 0000:3b:00.0: link lost\nretraining");

    assert!(simulation.stand_in("/dev/board0".as_ref()).is_ok());
    assert_eq!(
        simulation.stand_in("/dev/board1".as_ref()).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn a_recording_opens_however_an_editor_saved_it() {
    let windows = format!("\u{feff}\r\n{}", VERSION_1.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [windows.into_bytes(), wide] {
        assert_eq!(Built::new(&pasted(saved).unwrap()).gpu(0).name, "Example GPU");
    }
}

#[test]
fn a_newer_recording_is_refused_with_both_versions() {
    let newer = r#"{"files": 7, "hostler-recording": 2}"#;
    refused(newer, "a recording of version 2, and this hostler reads up to version 1");
}

#[test]
fn a_recording_that_is_cut_short_anywhere_says_so() {
    for length in (1..VERSION_1.len() - 1).step_by(37) {
        refused(&VERSION_1[..length], "the recording is cut short");
    }
}

#[test]
fn a_damaged_or_oversized_recording_says_what_is_wrong() {
    refused(VERSION_1.replace("\"minor\": 7", "\"minor\": -7"), "damaged at line 27");
    refused(VERSION_1.replace("ff00", "fg00"), "damaged");
    refused(edited(&"\x1b".repeat(9000), json!(1)), r"unknown field `\u{1b}");
    refused(edited("kernel-log", json!(["hello"])), "\"hello\" in its kernel log is no record");
    refused([VERSION_1.as_bytes(), b"\xff"].concat(), "not UTF-8");
    refused(format!("```json\n{VERSION_1}```\n"), "has other text above it");
    refused(r#"{"devices": []}"#, "not a recording");

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, VERSION_1).unwrap();
    file.as_file().set_len(1 << 36).unwrap();
    let error = crate::Node::parse(file.path().as_os_str()).unwrap_err();
    assert!(error.to_string().ends_with("larger than the 64 MiB that a recording may be"));
}

#[test]
fn no_path_or_link_in_a_recording_leads_out_of_its_folder() {
    let deep = "/sys".to_owned() + &"/a".repeat(100);
    for (path, why) in [
        ("/sys/../escaped", "is not plain"),
        ("sys/relative", "is not plain"),
        ("/sys//empty", "is not plain"),
        (&deep, "is not plain"),
        ("/escaped/file", "is not under /sys or /proc"),
        ("/sys", "is not under /sys or /proc"),
        ("/sys/class/board/board0/through", "is below a file or a link"),
        ("/sys/class/board/board0", "is there twice"),
    ] {
        refused(edited("files", json!({ path: "text" })), why);
    }
    for target in ["/escaped", "../../escaped", "up/../..", ""] {
        let links = json!({ "/sys/class/up": "..", "/sys/class/link": target });
        refused(edited("links", links), "could lead out of the node");
    }
    refused(edited("nodes", json!({ "/escaped": null })), "is not under /dev");
}
