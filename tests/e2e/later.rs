//! Commands that outlast an upgrade, against a mock of a daemon that says more than this one.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::thread;

use serde_json::{Value, json};

use crate::rig::*;

/// Runs a command against a socket that gives this answer to its one request.
fn answered(rig: &Rig, answer: Value, command: &str) -> Ran {
    let socket = rig.path("later.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    thread::spawn(move || {
        let (mut stream, body) = (listener.accept().unwrap().0, answer.to_string());
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty).unwrap();
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        _ = stream.read_to_end(&mut Vec::new());
    });
    let ran = rig.hostler(&format!("--socket {} {command}", socket.display()));
    std::fs::remove_file(socket).unwrap();
    ran
}

#[test]
fn new_fields_and_words_do_not_stop_a_command() {
    on(ANY, |rig| {
        let _job = rig.start().run("--gpus 2");
        let mut status = rig.hostler("status --json").json();
        status["novel"] = 1.into();
        status["devices"][0]["remedy"] = "novel".into();
        status["devices"][0]["owner"] = "novel".into();
        let lease = &mut status["leases"][0];
        lease["request"]["select"] = json!({"novel": true});
        lease["workload"] = json!({"front_end": "novel"});
        (lease["state"], lease["outcome"]) = ("releasing".into(), "novel".into());
        let lease = lease.clone();

        assert!(answered(rig, status, "status").succeeded().stdout.contains("2 of 8 held"));
        answered(rig, lease, "run --lease 1 -- true").failed(125, "lease 1 has ended");
        let mut events = rig.hostler("events --json").json();
        events[0]["kind"] = "novel".into();
        assert_eq!(answered(rig, events, "events --json").json()[0]["kind"], "novel");
    });
}

#[test]
fn answer_that_cannot_be_read_gives_its_cause_once() {
    on(ANY, |rig| {
        let ran = answered(rig, json!({}), "status");
        assert_eq!(ran.stderr.matches("missing field").count(), 1, "{}", ran.stderr);
    });
}
