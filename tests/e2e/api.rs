//! The API, as a program that speaks HTTP uses it.

mod python;

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use hostler_core::{LeaseId, LeaseState};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use serde_json::{Value, json};

use crate::rig::*;

const TWO_GPUS: &str = r#"{"resources": {"gpu": 2}}"#;

#[test]
fn lease_made_through_the_api_is_entered_with_run() {
    on(ENFORCING, |rig| {
        let (status, lease) = rig.start().http("POST", "/v1/leases", r#"{"devices": ["3"]}"#);
        let device = rig.http("GET", "/v1/devices", "").1[3].take();
        let shown =
            ["id", "state", "user", "isolation", "devices", "pid"].map(|field| &lease[field]);
        assert_eq!(
            (status, json!(shown)),
            (201, json!([1, "active", "root", "confined", [device["id"]], null]))
        );

        rig.crash_and_restart();
        rig.hostler_as(ALICE, "run --lease 1 -- true").failed(125, "lease 1 belongs to root");
        rig.hostler("run --gpus 1 -- hostler run --lease 1 -- true")
            .failed(125, "from within lease 2");
        let job = rig.run("--lease 1");
        assert_eq!(job.opens(&rig.nodes()), [3]);
        rig.hostler("run --lease 1 -- true").failed(125, "another process has entered lease 1");
        drop(job);
        rig.until_idle();
    });
}

/// A connection that is the command's, once that has started.
#[allow(unsafe_code)]
fn connection_of(rig: &Rig, command: &mut Command) -> UnixStream {
    let address = SocketAddrUnix::new(rig.path("socket")).unwrap();
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    let theirs = socket.try_clone().unwrap();
    // SAFETY: between fork and exec it makes one `connect` call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(rustix::net::connect(&theirs, &address)?)) };
    socket.into()
}

#[test]
fn caller_that_has_ended_is_refused_and_is_no_error_of_the_nodes() {
    on(ANY, |rig| {
        let mut caller = Command::new("true");
        let socket = connection_of(rig.start(), &mut caller);
        Ran::of(&mut caller).succeeded();
        let body = r#"{"resources": {"gpu": 1}, "enter": true}"#;
        let (_, refusal) = exchange(socket, "POST", "/v1/leases", body);
        assert!(refusal["error"].as_str().unwrap().starts_with("cannot identify the caller"));
        rig.hostler("run --gpus 8 -- true").succeeded();
        assert!(!rig.logged("is granted").contains("ERROR"));
    });
}

#[test]
fn busy_request_gets_409_unless_it_asks_to_wait() {
    on(ANY, |rig| {
        assert_eq!(rig.start().http("POST", "/v1/leases", r#"{"resources": {"gpu": 7}}"#).0, 201);
        let (status, refusal) = rig.http("POST", "/v1/leases", TWO_GPUS);
        assert_eq!((status, &refusal["code"]), (409, &json!("busy")));
        let (status, waiter) =
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 2}, "wait": true}"#);
        assert_eq!(
            (status, &waiter["position"], &waiter["holders"]),
            (202, &json!(1), &json!([1]))
        );

        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| rig.http("GET", "/v1/leases/2?while=waiting", ""));
            assert_eq!(rig.http("DELETE", "/v1/leases/1", "").0, 200);
            assert_eq!(watcher.join().unwrap().1["state"], "active");
        });
    });
}

#[test]
fn lease_that_nobody_enters_or_asks_after_expires() {
    on(ANY, |rig| {
        let holder = rig.configure("leases.enter-within = '200ms'").start().run("--gpus 6");
        assert_eq!(rig.http("POST", "/v1/leases", TWO_GPUS).0, 201);
        assert_eq!(
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 8}, "wait": true}"#).0,
            202
        );
        rig.until("both have expired", |status| status.leases.len() == 1);
        assert_eq!(rig.outcome(LeaseId(2)), "lease 2 has ended: it expired with no process");
        assert_eq!(rig.lease_of(&holder).state, LeaseState::Active);
    });
}

#[test]
fn request_sent_twice_with_one_key_makes_one_lease() {
    on(ANY, |rig| {
        let send = |rig: &Rig| {
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 2}, "key": "k"}"#).1
        };
        let first = send(rig.start());
        rig.crash_and_restart();
        let again = send(rig);
        assert!(["id", "devices", "granted"].iter().all(|key| again[key] == first[key]), "{again}");
        assert_eq!(rig.status().leases.len(), 1);
    });
}

#[test]
fn callers_that_enter_at_once_with_one_key_make_one_lease() {
    on(ANY, |rig| {
        rig.start();
        let callers = [(); 4].map(|()| {
            let mut shell = rig.shell(None, "sh");
            (connection_of(rig, &mut shell), Job::spawn(shell).started())
        });
        let body = r#"{"resources": {"gpu": 1}, "enter": true, "key": "k"}"#;
        let answers = std::thread::scope(|scope| {
            let sockets = callers.each_ref().map(|(socket, _)| socket);
            let asking =
                sockets.map(|it| scope.spawn(move || exchange(it, "POST", "/v1/leases", body)));
            asking.map(|thread| thread.join().unwrap().1)
        });
        let leases = rig.status().leases;
        assert_eq!(leases.len(), 1);
        assert!(answers.iter().all(|answer| answer["id"] == leases[0].id.0), "{answers:?}");
    });
}

#[test]
fn one_user_cannot_release_anothers_lease_but_an_admin_can() {
    on(NEW_V2, |rig| {
        // The group of gid 1 exists everywhere, under one name or another.
        let group = Ran::of(&mut rig.shell(None, "getent group 1")).stdout;
        rig.configure(&format!("admin-group = '{}'", group.split(':').next().unwrap())).start();
        let jobs = [(); 3].map(|()| rig.run_as(ALICE, "--gpus 1"));
        rig.hostler_as(BOB, "release 1").failed(1, &format!("lease 1 belongs to {ALICE}"));
        assert_eq!(rig.lease_of(&jobs[0]).state, LeaseState::Active);

        rig.hostler_as(ALICE, "release 1").succeeded();
        rig.hostler_as(1, "release 2").succeeded();
        rig.hostler("release 3").succeeded();
        assert!(jobs.iter().all(|job| !is_alive(job.pid())));
    });
}

#[test]
fn events_devices_and_notes_have_fields_beside_their_sentences() {
    on(ANY, |rig| {
        rig.start().hostler("run --gpus 1 --option NVIDIA_TOPO_POLICY=PACK -- true").succeeded();
        rig.until_idle();
        let events = rig.http("GET", "/v1/events?kind=lease", "").1;
        let (granted, ended) = (&events[0]["details"], &events[1]["details"]);
        assert_eq!(granted["type"], "lease-granted");
        assert_eq!(granted["request"]["resources"], json!({"gpu": 1}));
        assert!(!granted.to_string().contains("NVIDIA_TOPO_POLICY"), "{granted}");
        let fields = ["type", "outcome", "detail"].map(|field| ended.get(field).unwrap());
        assert_eq!(json!(fields), json!(["lease-ended", "exited", null]));

        rig.hostler("drain 1").succeeded();
        crate::health::xid(rig, 2, 79);
        crate::reload::refused(rig.configure("no-such-key = 1").save_config(), "no-such-key");
        let status = rig.http("GET", "/v1/status", "").1;
        let states = [1, 2, 3].map(|at| &status["devices"][at]["state"]);
        assert_eq!(json!(states), json!(["drained", "unhealthy", "usable"]));
        let problems = status["problems"].as_array().unwrap();
        let refused = problems.iter().find(|it| it["topic"] == "configuration").unwrap();
        assert!(refused["text"].as_str().unwrap().contains("no-such-key"), "{refused}");
        assert_eq!(problems.len(), status["notes"].as_array().unwrap().len());
    });
}

#[test]
fn placement_shows_a_choice_without_making_it() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--gpus 8");
        let ids = Vec::from_iter(rig.status().devices.into_iter().map(|device| device.id));
        let ask = json!({"resources": {"gpu": 2}, "among": [ids[0], ids[1], ids[4], ids[6]]});
        let (status, placement) = rig.http("POST", "/v1/placements", &ask.to_string());
        assert_eq!((status, &placement["devices"]), (200, &json!([ids[0], ids[4]])));
        assert!(placement["reason"].as_str().unwrap().contains("2 NVLinks"));
        assert_eq!(rig.http("POST", "/v1/placements", TWO_GPUS).0, 409);
        assert_eq!(rig.status().leases.len(), 1);
    });
}

#[test]
fn tcp_port_only_reads_and_the_log_can_be_json() {
    on(ANY, |rig| {
        let address = rig.listen();
        let _job = rig.run("--gpus 1");
        let log: Vec<Value> =
            rig.logged("granted").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(log.iter().any(|line| line["lease"] == 1 && line["level"] == "INFO"));

        let tcp = |method, route| {
            exchange(TcpStream::connect(&address).unwrap(), method, route, TWO_GPUS)
        };
        let (status, leases) = tcp("GET", "/v1/leases");
        assert_eq!(
            (status, &leases[0]["id"], leases[0].get("environment")),
            (200, &json!(1), None)
        );
        assert_eq!([tcp("POST", "/v1/leases").0, tcp("DELETE", "/v1/leases/1").0], [405, 404]);
        assert_eq!(rig.status().leases.len(), 1);
    });
}
