//! What a release has stored opens whole in every later one. The files in `tests/released` never
//! change: a later release adds a folder of its own.

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::rig::*;

const DUMP: &str = include_str!("../../released/0.1.0/store.sql");
const NODE: &str = include_str!("../../released/0.1.0/node.json");
const CONFIG: &str = include_str!("../../released/0.1.0/hostler.toml");

const CGROUPS: &str = "/sys/fs/cgroup/user.slice";
/// The boot in which the store was written.
const BOOT: &str = "0b5e55ed-0000-4000-8000-000000000001";
/// 2030-02-01T00:00:00Z, the midnight after.
const MIDNIGHT: i64 = 1_896_134_400;

fn with_node(rig: &mut Rig) -> &mut Rig {
    rig.put("node.json", NODE, 0o644);
    rig.simulate("node.json")
}

/// Starts a daemon on the store at that midnight, and gives a copy that it has not touched.
fn with_store(rig: &mut Rig) -> rusqlite::Connection {
    // Within one boot, a job's cgroup must be where this machine has its cgroups.
    let cgroups = rig
        .client_cgroup
        .as_ref()
        .map_or(CGROUPS, |client_cgroup| client_cgroup.path.to_str().unwrap());
    let [_, copy] = [STORE, "copy.db"].map(|file| {
        let store = rusqlite::Connection::open(rig.put(file, "", 0o600)).unwrap();
        store.execute_batch(&DUMP.replace(CGROUPS, cgroups)).map(|()| store).unwrap()
    });
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    with_node(rig).move_clock(MIDNIGHT - now).configure("sharing.allow = true\nqueues.lab = {}");
    rig.configure("leases.enter-within = '1d'").start();
    copy
}

fn get(rig: &Rig, route: &str) -> Value {
    rig.http("GET", &format!("/v1/{route}"), "").1
}

/// Requires each field of `wanted`, at any depth. A later release may give more.
#[track_caller]
fn has(found: &Value, wanted: &Value) {
    match wanted {
        Value::Object(fields) => fields.iter().for_each(|(name, field)| has(&found[name], field)),
        Value::Array(items) => {
            assert_eq!(found.as_array().map(Vec::len), Some(items.len()), "{found}, not {wanted}");
            items.iter().enumerate().for_each(|(at, item)| has(&found[at], item));
        }
        _ => assert_eq!(found, wanted),
    }
}

#[test]
fn store_of_0_1_0_keeps_its_history_orders_and_reservation_after_a_reboot() {
    on(ANY, |rig| {
        let stored = with_store(rig);
        let mut rows = stored.prepare("SELECT id, event FROM events").unwrap();
        let rows = rows.query_map([], |row| Ok((row.get::<_, u32>(0)?, row.get::<_, String>(1)?)));
        let rows = Vec::from_iter(rows.unwrap().map(Result::unwrap));
        let events = get(rig, "events?after=0&limit=1000");
        assert!(rows.len() > 20);
        for (at, (id, text)) in rows.into_iter().enumerate() {
            let mut event: Value = serde_json::from_str(&text).unwrap();
            event["id"] = id.into();
            event["details"] = Value::Null;
            has(&events[at], &event);
        }

        let ends = [(1, "exit status"), (2, "it was released"), (4, "reboot"), (5, "reboot")];
        for (id, end) in ends {
            assert!(rig.outcome(hostler_core::LeaseId(id)).ends_with(end), "lease {id}");
        }
        let number = |query| stored.query_row(query, [], |row| row.get::<_, f64>(0)).unwrap();
        let usage = get(rig, "usage?by=queue");
        let lab = usage["rows"].as_array().unwrap().iter().find(|it| it["name"] == "lab").unwrap();
        for (column, seconds) in [
            ("held_hours", "SELECT 2 * (ended - granted) / 1000.0 FROM leases WHERE id = 1"),
            ("measured_hours", "SELECT sum(measured) FROM uses WHERE lease = 1"),
            ("used_hours", "SELECT sum(used) FROM uses WHERE lease = 1"),
        ] {
            let (shown, seconds) = (3600.0 * lab[column].as_f64().unwrap(), number(seconds));
            assert!(seconds > 1.0 && (shown - seconds).abs() < 0.01, "{column}: {shown}");
        }
        has(
            &get(rig, "usage?by=workload")["rows"],
            &json!([{"name": "application_1/container_1"}]),
        );

        has(&get(rig, "status")["maintenance"], &json!({"user": "root", "note": "driver upgrade"}));
        rig.hostler("maintenance end").succeeded();
        let devices = get(rig, "devices");
        has(&devices[5]["drain"], &json!({"user": "root", "note": "fan is loud"}));
        has(&devices[0], &json!({"leases": [3], "booked": 0.25}));
        let ten_years = 3650 * 86_400_000_u64;
        has(
            &get(rig, "leases"),
            &json!([{"id": 3, "uid": ALICE, "reservation": true, "time_ms": ten_years}]),
        );
        assert_eq!(rig.run("--gpus 0").ask("echo $HOSTLER_LEASE"), "6");
    });
}

#[test]
fn store_of_0_1_0_keeps_its_fault_waiter_and_past_use_through_an_upgrade() {
    on(NEW_V2, |rig| {
        with_store(rig.boot_as(BOOT));
        // That job's process and cgroup are not on this machine.
        assert!(rig.outcome(hostler_core::LeaseId(4)).ends_with("unknown exit status"));
        rig.hostler("maintenance end").succeeded();
        let fault = json!({"health": "unhealthy", "reason": "XID 79, fell off the bus"});
        has(&get(rig, "devices")[2], &fault);
        let leases = json!([{"id": 3, "state": "active"}, {"id": 5, "state": "waiting"}]);
        has(&get(rig, "leases"), &leases);
        let again = r#"{"devices": ["nvidia.com/gpu:0"], "wait": true, "key": "again"}"#;
        assert_eq!(rig.http("POST", "/v1/leases", again).1["id"], 5);

        let _job = rig.run_as(ALICE, "--gpus 0 --queue lab");
        let lab = rig.status().queues.into_iter().find(|queue| queue.name == "lab").unwrap();
        assert!(lab.accounts[0].recent_seconds["nvidia.com/gpu"] > 7.0, "{:?}", lab.accounts);
    });
}

#[test]
fn recording_of_0_1_0_gives_every_vendors_devices_and_links() {
    on(ANY, |rig| {
        let devices = [
            ("GPU-f332a057-8de7-ad5f-f807-563d36905cdb", "NVIDIA RTX A6000", "0000:11:00.0"),
            ("GPU-60fbe606-37cb-3e20-3909-9e6e85edf154", "NVIDIA RTX A6000", "0000:12:00.0"),
            ("GPU-4f334bcb-ec9e-3969-5856-48b937586b6a", "NVIDIA L40S", "0000:21:00.0"),
            ("GPU-4417216b-bd3e-43ba-3b5a-f700272dbedf", "Tesla T4", "0000:31:00.0"),
            ("GPU-5c1b788e6774280f", "AMD Instinct MI210", "0000:41:00.0"),
            ("GPU-74d38e26f7bc112a", "AMD Instinct MI210", "0000:42:00.0"),
            ("rdma-0000:43:00.0", "MT4129", "0000:43:00.0"),
        ];
        let devices = devices.map(
            |(id, model, pci)| json!({"id": id, "model": model, "pci": pci, "health": "healthy"}),
        );
        let job = with_node(rig).start().run("--resource nvidia.com/gpu=2 --linked --verbose");
        job.await_stderr("joined by 4 NVLinks");
        rig.run("--resource amd.com/gpu=2 --resource nic=1 --linked");
        has(&get(rig, "devices"), &json!(devices));
    });
}

#[test]
fn configuration_of_0_1_0_that_sets_every_key_is_in_force() {
    on(ANY, |rig| {
        rig.config = CONFIG.into();
        with_node(rig).reconfigure("cache-dir = \"cache\"", &shared_cache()).start();
        let lab = json!({
            "name": "lab", "users": ["root", "61001"], "groups": ["root"],
            "placement": "topology", "ordering": "fifo",
            "default_time_ms": 8 * 3_600_000, "max_time_ms": 72 * 3_600_000,
            "resources": {"gpu": {"guaranteed": 1, "maximum": 3, "per_user": 2}},
        });
        let status = json!({
            "isolation": "advisory",
            "configuration": {"error": null, "fixed": {"driver.root": "/run/nvidia/driver"}},
            "labels": {"rack": "a3"},
            "queues": [lab, {"name": "default", "placement": "spread", "ordering": "fair-share"}],
            "devices": [
                {"shareable": true},
                {"shareable": false, "owner": null, "labels": {"tier": "fast"}},
                {"owner": "kubernetes"},
                {"owner": "yarn"},
                {"withheld": null},
                {"withheld": "excluded by devices.exclude"},
                {"withheld": "not in devices.allow"},
            ],
        });
        has(&get(rig, "status"), &status);
        has(&get(rig, "yarn/offer?types=cuda"), &json!({"resources": {"cuda": 1}}));
        let labels = until("there are labels", || std::fs::read_to_string(rig.path("labels")).ok());
        assert!(labels.contains("nvidia.com/gpu.replicas=4\n"), "{labels}");
    });
}
