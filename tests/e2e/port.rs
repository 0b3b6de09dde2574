//! The TCP port, which anybody on the network may read.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hostler_api::{Event, Overview, Topology, Usage, UsageBy, UtilisationHistory, Waiters};
use hostler_kubernetes::kubelet::Holding;
use serde::de::DeserializeOwned;

use crate::rig::*;

const API: &str = include_str!("../../docs/reference/api.md");

/// The whole response.
fn fetch(address: &str, host: &str, route: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {route} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn get<T: DeserializeOwned>(rig: &Rig, route: &str) -> T {
    serde_json::from_value(rig.http("GET", route, "").1).unwrap()
}

/// Every route that the manual says can be read, and the page.
fn routes() -> Vec<String> {
    let routes = API.split("`GET ").skip(1).map(|rest| rest.split(['`', '?']).next().unwrap());
    let routes = Vec::from_iter(routes.chain(["/"]).map(|route| route.replace("{id}", "1")));
    assert!(["/v1/overview", "/v1/leases/1"].iter().all(|it| routes.contains(&it.to_string())));
    routes
}

#[test]
fn no_route_shows_arguments_or_environment() {
    on(ANY, |rig| {
        let address = rig.listen();
        let submit = |flags: &str| {
            let line = format!("env TOKEN=sesame hostler run {flags} -- sh -s sesame");
            Job::spawn(rig.shell(None, &line))
        };
        let holder = submit("--device 0").started();
        let waiter = submit("--device 0");
        let stranger = Job::spawn(rig.shell(None, "env TOKEN=sesame sh -s sesame")).started();
        for (device, job) in [(0, &holder), (1, &stranger)] {
            rig.compute(device, job.pid(), "");
        }
        rig.lease_of(&waiter);
        rig.until("gpu 1 is occupied", |status| !status.devices[1].occupants.is_empty());

        let all = String::from_iter(routes().iter().map(|it| fetch(&address, &address, it)));
        assert!([holder, waiter, stranger].iter().all(|job| all.contains(&job.pid().to_string())));
        for secret in ["sesame", "TOKEN", "VISIBLE_DEVICES", "HOSTLER_LEASE"] {
            assert!(!all.contains(secret), "{secret} is shown");
        }
    });
}

#[test]
fn port_beyond_loopback_serves_figures_and_no_names_unless_it_is_asked_to() {
    const SECRETS: [&str; 6] = ["ns-x", "pod-x", "box-x", "note-x", "prog-x", "job-x"];
    on(ANY, |rig| {
        let kubelet = crate::kubernetes::kubelet(rig, "kubernetes.devices = [0]");
        let address = rig.listen_on("0.0.0.0:0").replace("0.0.0.0", "127.0.0.1");
        let ids = [rig.status().devices[0].id.to_string()];
        let [namespace, pod, container, ..] = SECRETS.map(String::from);
        let (resource, healthy) = ("nvidia.com/gpu", crate::kubernetes::healthy);
        healthy(&kubelet, resource, 1);
        kubelet.allocate(resource, &ids).unwrap();
        let resource = resource.into();
        kubelet.set_holdings(vec![Holding {
            namespace,
            pod,
            container,
            resource,
            ids: ids.into(),
        }]);
        let job = rig.run("--device 1");
        let user = format!("\"{}\"", rig.lease_of(&job).user);
        let _waiter = rig.submit("--device 1 --name job-x");
        rig.put_link("prog-x", "/bin/sh");
        let stranger = Job::spawn(rig.shell(None, "./prog-x")).started();
        rig.compute(2, stranger.pid(), "");
        rig.hostler("drain 3 --note note-x").succeeded();
        rig.until("all are there", |status| {
            status.leases.len() == 3
                && status.leases[0].pod_or_user() == "pod-x"
                && !status.devices[2].occupants.is_empty()
        });

        let read = |route: &str| fetch(&address, &address, route);
        let all = || String::from_iter(routes().iter().map(|route| read(route)));
        let pid = format!("\"pid\":{}", job.pid());
        let secrets = [&SECRETS[..], &[&user, &pid]].concat();
        let shown = all();
        assert_eq!(secrets.iter().find(|it| shown.contains(**it)), None, "{shown}");
        let body = |route: &str| read(route).split_once("\r\n\r\n").unwrap().1.to_owned();
        let Overview { status, waiting, .. } = serde_json::from_str(&body("/v1/overview")).unwrap();
        assert_eq!((waiting, status.devices[1].booked.to_string()), (1, "1".into()));
        assert!(status.notes[0].contains("listen-details"));
        assert!(!serde_json::from_str::<Vec<Event>>(&body("/v1/events")).unwrap().is_empty());
        assert!(
            body("/metrics").contains(r#"hostler_lease_held_ratio{lease="1",queue="kubernetes""#)
        );
        assert!(rig.status_text().contains("pod-x"));
        // A search that matched a hidden name would confirm a guess at it.
        let found = |words: &str| {
            let answer = body(&format!("/v1/waiters?search={words}"));
            serde_json::from_str::<Waiters>(&answer).unwrap().matches
        };
        assert_eq!(["job-x", user.trim_matches('"'), "default+gpu"].map(found), [0, 0, 1]);
        let week = || serde_json::from_str::<Usage>(&body("/v1/usage/week")).unwrap();
        assert!(week().by == UsageBy::Queue && week().rows.iter().any(|it| it.name == "default"));

        rig.configure("listen-details = true").save_config();
        until("it shows them", || {
            let shown = all();
            secrets.iter().all(|it| shown.contains(it))
        });
        assert_eq!((found("job-x"), week().by), (1, UsageBy::User));
    });
}

#[test]
fn ping_needs_only_the_socket_and_fails_without_a_daemon() {
    on(ANY, |rig| {
        assert_eq!(rig.start().hostler("ping").succeeded().stdout, "");
        rig.stop(rustix::process::Signal::KILL);
        rig.hostler("ping").failed(1, "daemon");
    });
}

#[test]
fn every_route_refuses_a_name_that_a_stranger_could_own() {
    on(ANY, |rig| {
        let address = rig.configure("listen-names = ['gpu1.lab.example']").listen();
        let status = |host: &str, route: &str| fetch(&address, host, route)[9..12].to_owned();
        for route in routes() {
            assert_eq!(status("other.example:80", &route), "403", "{route}");
        }
        rig.logged("listen-names");
        for host in [&address, "localhost:80", "[::1]:80", "gpu1", "GPU1.lab.example:9400"] {
            assert_eq!(status(host, "/"), "200", "{host}");
        }
        assert_eq!(status("two words", "/"), "400");
    });
}

#[test]
fn overview_lists_the_first_waiters_and_a_search_finds_the_rest() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--gpus 8");
        for _ in 0..120 {
            rig.http("POST", "/v1/leases", r#"{"resources": {"gpu": 2}, "wait": true}"#);
        }
        let Overview { status, wants, waiting, granted, .. } = get(rig, "/v1/overview");
        assert_eq!((waiting, granted, status.leases.len()), (120, 1, 101));
        let last = &status.leases[100];
        assert_eq!((last.position, wants[&last.id].as_str()), (Some(100), "2 GPUs"));

        let Waiters { leases, matches, .. } = get(rig, "/v1/waiters?search=121");
        assert_eq!((matches, leases[0].position), (1, Some(120)));
        let Waiters { leases, matches, .. } = get(rig, "/v1/waiters?search=gpus+DEFAULT");
        assert_eq!((matches, leases.len()), (120, 100));
        let too_long = format!("/v1/waiters?search={}", "a".repeat(201));
        assert_eq!(rig.http("GET", &too_long, "").0, 400);
    });
}

#[test]
fn overview_names_the_waiter_that_each_unheld_device_is_kept_for() {
    on(ANY, |rig| {
        let _holder = rig.start().run("--device 0");
        let ids = rig.device_ids();
        for request in [r#""devices": ["0", "1"]"#, r#""devices": ["0"], "resources": {"gpu": 2}"#]
        {
            rig.http("POST", "/v1/leases", &format!(r#"{{{request}, "wait": true}}"#));
        }
        // The second waiter could use any of six devices, but needs only one of them.
        let Overview { kept, .. } = get(rig, "/v1/overview");
        let kept = BTreeMap::from_iter(kept.iter().map(|(id, lease)| (id.to_string(), lease.0)));
        assert_eq!(kept, [(ids[1].clone(), 2), (ids[7].clone(), 3)].into());
    });
}

#[test]
fn viewers_share_one_report_of_the_week() {
    on(ANY, |rig| {
        let _job = rig.start().run("--gpus 1");
        let asked = Instant::now();
        let first: Usage = get(rig, "/v1/usage/week");
        assert_eq!((first.by, first.rows[0].leases), (UsageBy::User, 1));
        until("a new report would differ", || get::<Usage>(rig, "/v1/usage").until > first.until);
        let is_shared = get::<Usage>(rig, "/v1/usage/week").until == first.until;
        // On a very slow machine the first report may have expired.
        assert!(is_shared || asked.elapsed() >= Duration::from_secs(10));
    });
}

#[test]
fn maintenance_shows_no_use_from_before_it() {
    on(ANY, |rig| {
        let job = rig.start().run("--device 0");
        rig.compute(0, job.pid(), "--utilisation 60%");
        rig.lease_when(&job, |lease| lease.usage[0].utilisation == Some(0.6));
        rig.hostler("maintenance begin").succeeded();
        let used = &rig.lease_of(&job).usage[0];
        assert_eq!((used.utilisation, used.memory), (None, None));
        rig.hostler("maintenance end").succeeded();
        rig.lease_when(&job, |lease| lease.usage[0].utilisation == Some(0.6));
    });
}

#[test]
fn topology_has_the_links_and_history_has_the_readings() {
    on(ANY, |rig| {
        let job = rig.start().run("--device 3");
        let Topology { devices, links, .. } = get(rig, "/v1/topology");
        let nvlinks = links.iter().filter(|link| link.kind == "nvlink");
        assert_eq!((devices.len(), nvlinks.map(|link| link.count).sum::<u32>()), (8, 24));

        rig.compute(3, job.pid(), "--utilisation 60%");
        let sampled = |wanted: Option<f32>| {
            until("it is sampled", || {
                let history: UtilisationHistory = get(rig, "/v1/utilisation?last=1");
                history.devices.get(&devices[3]).is_some_and(|readings| *readings == [wanted])
            })
        };
        sampled(Some(0.6));
        rig.hostler("sim fault 3 lost").succeeded();
        sampled(None);
        assert_eq!(rig.http("GET", "/v1/utilisation?last=many", "").0, 400);
    });
}
