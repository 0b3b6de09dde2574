//! How bookings, scheduled maintenance and preemption are shown.

use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use hostler_api::{Overview, Waiters};
use hostler_core::{LeaseId, LeaseState};

use super::{cells, on_terminal};
use crate::rig::*;

/// A device's line of the chart, with each run of one sign written once.
fn bars(shown: &str, label: &str) -> String {
    let (_, chart) = shown.split_once("\ntimeline: ").unwrap();
    let mut signs = Vec::from_iter(cells(chart, label)[1].chars());
    signs.dedup();
    signs.into_iter().collect()
}

fn book(rig: &Rig, flags: &str) {
    rig.hostler(&format!("reserve {flags}")).succeeded();
}

#[test]
fn chart_shows_holders_bookings_and_maintenance_by_device() {
    on(ANY, |rig| {
        rig.configure("sharing.allow = true").start();
        let _jobs = ["0,1 --time 5h", "2", "3,4 --preemptible", "5 --share 0.5 --time 5h"]
            .map(|flags| rig.run(&format!("--device {flags}")));
        assert!(!rig.status_text().contains("timeline"));
        book(rig, "--device 0,1,2,3 --at 'in 12h' --for 6h");
        book(rig, "--device 5 --share 0.25 --at 'in 12h' --for 6h");
        book(rig, "--device 6 --at 'in 12h' --for 1m");
        rig.hostler("maintenance schedule --at 'in 24h' --for 4h --note firmware").succeeded();
        rig.hostler("drain 7").succeeded();

        let shown = rig.status_text();
        for (label, expected) in [
            ("gpu 0-1", "1=.5#.X."),
            ("gpu 2", "2>5!2>!2>"),
            ("gpu 3", "3~5#.X."),
            // The booking of one of its devices ends the whole job.
            ("gpu 4", "3~.X."),
            ("gpu 5", "4-.6+.X."),
            ("gpu 7", "/X/"),
        ] {
            assert_eq!(bars(&shown, label), expected, "{label} in {shown}");
        }
        assert!(bars(&shown, "gpu 6").contains("#."), "{shown}");
        assert_eq!(cells(&shown, "gpu 3")[5], "3~");
        for text in [
            ", 3 bookings",
            "\nmaintenance: scheduled to begin in ",
            "has booked gpu 0, gpu 1, gpu 2 and gpu 3\n",
            "has booked 0.25 of gpu 5\n",
            "(firmware); lease 2 (",
            "! a lease is in the way",
        ] {
            assert!(shown.contains(text), "no {text:?} in {shown}");
        }
        assert!(!shown.contains("waiting"), "{shown}");
        rig.hostler("leases --state booked").succeeded().printed(&["gpu 5 (0.25)"]);
        rig.hostler("leases").succeeded().printed(&["(preemptible) "]);

        let findings = rig.hostler("doctor --json").json();
        let notes = findings.as_array().unwrap().iter().filter(|it| it["level"] == "note");
        let about_it = notes.filter(|it| it["text"].as_str().unwrap().contains("lease 2 ("));
        assert_eq!(Vec::from_iter(about_it.map(|it| &it["check"])), ["bookings", "maintenance"]);

        for columns in [27, 40, 200] {
            let plain = on_terminal(rig, "NO_COLOR=1", columns);
            let fits = plain.lines().all(|it| it.trim_end().chars().count() <= columns as usize);
            assert!(fits && plain.contains("# booked") && !plain.contains('\x1b'), "{plain}");
        }
    });
}

#[test]
fn times_are_in_the_readers_zone_and_a_far_booking_is_only_listed() {
    on(ANY, |rig| {
        let far = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_hours(240));
        let day = &far.to_string()[..10];
        book(rig.start(), &format!("--gpus 1 --at '{day} 06:00 UTC' --for 90m"));
        let in_india = || Ran::of(&mut rig.shell(None, "env TZ=IST-5:30 hostler status")).stdout;
        let shown = in_india();
        assert!(shown.contains(&format!("{day} 11:30 IST to 13:00 (1h 30m): lease 1")), "{shown}");
        assert!(!shown.contains("timeline"), "{shown}");

        book(rig, "--gpus 8 --at 'in 2h' --for 1h");
        let shown = in_india();
        assert!(shown.contains("timeline: 15m a column, in IST\n"), "{shown}");
        assert_eq!(bars(&shown, "gpu 0-7"), ".2#.");
        assert!(shown.find("): lease 2").unwrap() < shown.find("): lease 1").unwrap(), "{shown}");
    });
}

#[test]
fn device_is_marked_as_kept_while_its_preempted_job_ends() {
    on(ANY, |rig| {
        rig.configure("preemption.min-run-time = '0s'\nqueues.urgent.priority = 10").start();
        let victim = rig.run("--device 0 --preemptible");
        victim.ask("trap '' TERM");
        let urgent = rig.submit("--device 0,1 --queue urgent --priority 3");
        rig.lease_when(&victim, |lease| lease.state == LeaseState::Releasing);
        let shown = rig.status_text();
        assert_eq!([&cells(&shown, "gpu 0")[7], &cells(&shown, "gpu 1")[7]], ["preempted", "kept"]);
        assert!(shown.contains("gpu 0 and gpu 1 are kept for lease 2 ("), "{shown}");
        assert!(shown.contains(", priority 3) has waited"), "{shown}");
        let Overview { kept, .. } =
            serde_json::from_value(rig.http("GET", "/v1/overview", "").1).unwrap();
        let promised = rig.lease_of(&urgent).promised;
        assert_eq!(promised.len(), 2);
        assert_eq!(kept, promised.into_iter().map(|id| (id, LeaseId(2))).collect());
    });
}

#[test]
fn list_of_jobs_tells_priorities_and_preemptions() {
    on(ANY, |rig| {
        rig.configure("preemption.min-run-time = '0s'\nqueues.urgent.priority = 10").start();
        let id = rig.batch("--gpus 8 --preemptible --priority 5 -- sh -c 'echo >ran; sleep 600'");
        rig.lines_of("ran", 1);
        let _urgent = rig.run("--gpus 8 --queue urgent");
        until("the job waits again", || rig.jobs_of(id)[0].preemptions == 1);
        rig.hostler("jobs").succeeded().printed(&["; preemptible; priority 5; preempted once"]);
        rig.hostler(&format!("jobs {id}")).succeeded().printed(&["Preemptions:", "priority 5"]);
        rig.hostler(&format!("cancel {id}")).succeeded();
    });
}

#[test]
fn overview_keeps_the_next_bookings_and_counts_none_as_a_waiter() {
    on(NEW_V2, |rig| {
        rig.start();
        // A user may have 32 bookings. The newest of these begins first.
        for number in 0..104 {
            let flags = format!("reserve --gpus 1 --at 'in {}h' --for 30m", 110 - number);
            rig.hostler_as(ALICE + number / 26, &flags).succeeded();
        }
        let Overview { status, booked, granted, waiting, waiting_since, .. } =
            serde_json::from_value(rig.http("GET", "/v1/overview", "").1).unwrap();
        assert_eq!((booked, granted, waiting, waiting_since), (104, 0, 0, None));
        let listed = Vec::from_iter(status.leases.iter().map(|lease| lease.id.0));
        assert_eq!(listed, Vec::from_iter((5..=104).rev()));
        let Waiters { matches, .. } =
            serde_json::from_value(rig.http("GET", "/v1/waiters?search=gpu", "").1).unwrap();
        assert_eq!(matches, 0);
        assert!(rig.status_text().contains("and 84 more; `hostler leases --state booked`"));
    });
}

#[test]
fn port_that_hides_names_keeps_the_times_and_devices_of_bookings() {
    on(ANY, |rig| {
        rig.configure("sharing.allow = true\npreemption.min-run-time = '0s'");
        rig.configure("queues.urgent.priority = 10");
        let address = rig.listen_on("0.0.0.0:0").replace("0.0.0.0", "127.0.0.1");
        let victim = rig.run("--device 0 --preemptible");
        victim.ask("trap '' TERM");
        let urgent = rig.submit("--device 0 --queue urgent");
        let promised = rig.lease_when(&urgent, |lease| !lease.promised.is_empty()).promised;
        book(rig, "--device 1 --share 0.5 --at 'in 3h'");
        rig.hostler("maintenance schedule --at 'in 9h' --for 1h --note note-x").succeeded();

        let read = |route| exchange(TcpStream::connect(&address).unwrap(), "GET", route, "").1;
        let (answer, known) = (read("/v1/overview"), rig.status());
        let all = format!("{answer}{}", read("/v1/events"));
        let user = format!("\"{}\"", known.leases[2].user);
        assert!(!all.contains("note-x") && !all.contains(&user), "{all}");
        let Overview { status, .. } = serde_json::from_value(answer).unwrap();
        let lease = |id| status.leases.iter().find(|it| it.id == LeaseId(id)).unwrap();
        assert_eq!(lease(2).promised, promised);
        let [shown, whole] =
            [lease(3), &known.leases[2]].map(|it| serde_json::json!(it.booking.as_ref().unwrap()));
        assert_eq!(shown, whole);
        let [shown, whole] = [status, known].map(|it| it.scheduled_maintenance.unwrap());
        assert_eq!((shown.start, shown.end), (whole.start, whole.end));
    });
}
