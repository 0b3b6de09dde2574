//! A scrape as a whole: its format, its size, and the manual's list of what is in it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;

use super::SHARING;
use crate::rig::*;

const MANUAL: &str = include_str!("../../../docs/reference/metrics.md");
/// What would end a label, a sample and a line, and steer a terminal.
const AWKWARD: &str = "a\"} 1\\ \\n é\nhostler_forged 1\n\x1b[2J";

/// By name: the type, the unit and the labels.
type Listing = BTreeMap<String, (String, String, BTreeSet<String>)>;

fn documented() -> Listing {
    let row = |line: &str| {
        let cells = Vec::from_iter(line.split('|').map(|cell| cell.trim().replace('`', "")));
        let labels = cells[4].split(", ").filter(|it| !it.is_empty()).map(String::from);
        (cells[1].clone(), (cells[2].clone(), cells[3].clone(), labels.collect()))
    };
    MANUAL.lines().filter(|line| line.starts_with("| `hostler_")).map(row).collect()
}

fn served(scrape: &Scrape) -> Listing {
    let row = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        let last = name.trim_end_matches("_total").rsplit('_').next()?;
        let units = ["devices", "ratio", "bytes", "seconds", "watts", "celsius"];
        let unit = Some(last).filter(|last| units.contains(last)).unwrap_or_default();
        let series = if kind == "histogram" { format!("{name}_count") } else { name.into() };
        let mut samples = scrape.samples.iter().filter(|sample| sample.name == series).peekable();
        samples.peek()?;
        let labels = samples.flat_map(|sample| sample.labels.keys());
        Some((name.into(), (kind.into(), unit.into(), labels.cloned().collect())))
    };
    scrape.text.lines().filter_map(row).collect()
}

#[track_caller]
fn lint(rig: &Rig, scrape: &Scrape) {
    let Ok(promtool) = which::which("promtool") else { return skip("there is no promtool") };
    fs::write(rig.path("scrape"), &scrape.text).unwrap();
    let input = File::open(rig.path("scrape")).unwrap();
    let ran = Ran::of(Command::new(promtool).args(["check", "metrics"]).stdin(input)).succeeded();
    assert_eq!(ran.stdout + &ran.stderr, "");
}

#[test]
fn manual_lists_exactly_the_metrics_of_a_busy_node_and_promtool_finds_no_fault() {
    on(NEW_V2, |rig| {
        rig.fence_clients();
        rig.configure("health.interval = '100ms'\nlabels.rack = 7").configure(SHARING);
        rig.configure("[queues.default]\nguaranteed.gpu = 1\nmaximum.gpu = 8\nper-user.gpu = 4");
        let job = rig.start().run_as(ALICE, "--device 0 --share 0.5");
        rig.compute(0, job.pid(), "");
        rig.lease_when(&job, |lease| lease.usage[0].measured_seconds > 0.0);
        Job::spawn(rig.shell(Some(BOB), "sh")).opens(&rig.nodes());
        rig.hostler("sim fault 7 ecc").succeeded();
        rig.hostler("maintenance schedule --at 'in 9h' --for 1h").succeeded();
        rig.scrape_when("device_health health=unhealthy", 1.0);

        let scrape = rig.scrape_when(&format!("fence_recent_denials user={BOB} mode=enforce"), 8.0);
        scrape.has(&[("node_info isolation=confined fence=enforce simulation=dgx1-v100", 1.0)]);
        let (served, mut documented) = (served(&scrape), documented());
        documented.retain(|name, _| !is_of_dra(name));
        // This node has no partitions.
        assert!(documented.get_mut("hostler_device_info").unwrap().2.remove("parent"));
        let names = BTreeSet::from_iter(served.keys().chain(documented.keys()));
        let both = names.into_iter().map(|name| (name, served.get(name), documented.get(name)));
        let differing = Vec::from_iter(both.filter(|(_, served, listed)| served != listed));
        assert!(differing.is_empty(), "served, and documented: {differing:#?}");
        lint(rig, &scrape);
    });
}

fn is_of_dra(name: &str) -> bool {
    name.starts_with("hostler_dra_")
}

#[test]
fn manual_lists_exactly_the_metrics_of_dra() {
    on(ANY, |rig| {
        let server = ApiServer::start();
        let scrape = crate::dra::join(rig, &server, "").start().scrape_when("dra_in_sync", 1.0);
        let [mut served, mut documented] = [served(&scrape), documented()];
        served.retain(|name, _| is_of_dra(name));
        documented.retain(|name, _| is_of_dra(name));
        assert_eq!(served, documented);
        lint(rig, &scrape);
    });
}

#[test]
fn text_from_plugins_and_operators_stays_a_labels_value() {
    on(ANY, |rig| {
        rig.configure(r#"labels.room = 'b"}\'"#).add_unruly().add_plugin("a\"\n\\.wasm", b"junk");
        let devices = serde_json::json!(AWKWARD);
        rig.configure("[plugins.unruly.settings]\ndiscover = 'devices'");
        rig.configure(&format!("devices = [{{ id = 'odd', model = {devices} }}]")).start();
        rig.scrape_when("plugin_refused", 1.0);
        let scrape = rig.scrape_when("device_info device=odd", 1.0);
        let shown = rig.status().devices.pop().unwrap().model;
        assert!(shown.starts_with("a\"} 1\\ \\n é"), "{shown}");
        assert_eq!(scrape.all("device_info device=odd")[0].labels["model"], shown);
        scrape
            .has(&[(r#"node_label value=b"}\"#, 1.0), (r#"plugin_refused file=a"\n\.wasm"#, 1.0)]);
        assert!(scrape.sum("forged").is_none() && !scrape.text.contains('\x1b'));
        lint(rig, &scrape);
    });
}

#[test]
fn tcp_port_serves_the_text_format_and_marks_a_simulation() {
    on(ANY, |rig| {
        let scrape = Scrape::from(TcpStream::connect(rig.listen()).unwrap());
        assert!(scrape.head.contains("content-type: text/plain; version=0.0.4"), "{}", scrape.head);
        scrape.has(&[("devices", 8.0), ("node_info simulation=dgx1-v100 isolation=advisory", 1.0)]);
    });
}

/// Asks for leases that no process enters.
fn ask(rig: &Rig, times: usize, body: &str) {
    for _ in 0..times {
        let (status, answer) = rig.http("POST", "/v1/leases", body);
        assert!(status < 300, "{answer}");
    }
}

const ROOMY: &str = "leases = { per-user = 20000, enter-within = '1d' }";

#[test]
fn ten_thousand_waiters_add_no_series() {
    on(ANY, |rig| {
        ask(rig.configure(ROOMY).start(), 1, r#"{"resources": {"gpu": 8}}"#);
        let own = |scrape: &Scrape| {
            // These come as the plugins are called and the lease is measured.
            let grows = |name: &str| name.contains("_plugin_") || name.ends_with("seconds_total");
            scrape.samples.iter().filter(|sample| !grows(&sample.name)).count()
        };
        let before = rig.scrape_when("lease_utilisation_ratio", 0.0);
        ask(rig, 1, r#"{"resources": {"gpu": 2}, "wait": true}"#);
        rig.stop(Signal::TERM);
        // Asking for each would take an unoptimised build minutes.
        let copy = "UPDATE waiter SET id = id + 1; INSERT INTO leases SELECT * FROM waiter;";
        let sql = format!(
            "BEGIN; CREATE TEMP TABLE waiter AS SELECT * FROM leases WHERE id = 2; {} COMMIT;",
            copy.repeat(9_999)
        );
        rig.open_store().execute_batch(&sql).unwrap();

        let after = rig.start().scrape_when("lease_utilisation_ratio", 0.0);
        after.has(&[("leases state=waiting", 10_000.0), ("queue_wanted_devices", 20_000.0)]);
        assert_eq!(own(&after), own(&before));
        assert!(after.text.len() < 100_000, "{}", after.text.len());
    });
}

#[test]
fn leases_past_the_bound_are_in_the_totals_alone() {
    on(ANY, |rig| {
        rig.configure(ROOMY).configure(SHARING).configure("sharing.smallest = 0.001").start();
        ask(rig, 130, r#"{"resources": {"gpu": 8}, "share": 0.001}"#);
        let scrape = rig.scrape();
        scrape.has(&[("omitted_leases", 2.0), ("resource_allocated_devices", 1.04)]);
        assert_eq!(scrape.all("lease_held_ratio").len(), 1024);
    });
}
