//! From `plugin new` to a lease, as a plugin's author goes, with no help from the checkout.

mod refusals;
mod scenarios;
mod tools;
mod tutorial;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::rig::*;
use tools::{author, has_c, has_rust};

/// Builds a project, and drops its plugin into the daemon's folder.
fn build_and_add(rig: &mut Rig, folder: &str) -> PathBuf {
    let built = author(rig, &format!("hostler plugin build '{folder}'")).succeeded();
    assert!(!built.stderr.contains("warning:"), "{}", built.stderr);
    let plugin = PathBuf::from(built.stdout.lines().last().unwrap());
    rig.add_plugin(plugin.file_name().unwrap().to_str().unwrap(), &fs::read(&plugin).unwrap());
    plugin
}

fn passes_its_scenario(rig: &Rig, folder: &str) {
    let test = format!("plugin test '{folder}'build/*.wasm --scenario '{folder}'tests/*.scenario");
    rig.offline(&test, "").succeeded().printed(&["ok "]);
}

fn listed(rig: &Rig, name: &str) -> Value {
    let (_, plugins) = rig.http("GET", "/v1/plugins", "");
    plugins.as_array().unwrap().iter().find(|plugin| plugin["name"] == name).unwrap().clone()
}

/// `test` is the command that runs a project's own tests, and `passed` what it then prints.
fn every_kind_works(rig: &mut Rig, language: &str, test: &str, passed: &str) {
    // The projects lie in another workspace, which does not list them.
    fs::write(rig.path("Cargo.toml"), "[workspace]\nmembers = []\n").unwrap();
    for kind in ["vendor", "placement", "ordering", "admission"] {
        let folder = format!("it is/3D {kind}.{language}/");
        rig.hostler(&format!("plugin new '{folder}' --kind {kind} --lang {language}")).succeeded();
        let tested = author(rig, &format!("cd '{folder}' && {test}")).succeeded();
        assert!(tested.stdout.contains(passed) && !tested.stdout.contains("ok. 0 passed"));
        let plugin = build_and_add(rig, &folder);
        assert_eq!(plugin, rig.path(&format!("{folder}build/3d-{kind}-{language}.wasm")));
        passes_its_scenario(rig, &folder);
    }
    let tried = format!("plugin test plugins/3d-ordering-{language}.wasm --simulate mixed --json");
    let turns = rig.hostler(&tried).succeeded().json()["ranking"]["turns"].take();
    let order = Vec::from_iter(turns.as_array().unwrap().iter().map(|turn| &turn["waiter"]));
    assert_eq!(json!(order), json!([3, 4, 2, 0, 1]));

    rig.configure(&format!("scheduling.placement = '3d-placement-{language}'"));
    rig.simulate(&format!("it is/3D vendor.{language}/node")).start();
    rig.until("both cards are found", |status| status.devices.len() == 2);

    let job = rig.run(&format!("--resource example.com/3d-vendor-{language}=1"));
    let lease = rig.lease_of(&job);
    assert_eq!(json!(lease.devices), json!([format!("3d-vendor-{language}-SN1000")]));
    assert_eq!(lease.reason, "they are on the lowest NUMA nodes with room");
    let variable = format!("MY_3D_VENDOR_{}_VISIBLE_DEVICES", language.to_uppercase());
    let second = rig.hostler(&format!("run --resource accelerator=1 -- printenv {variable}"));
    assert_eq!(second.succeeded().stdout, "1\n");
    assert_eq!(listed(rig, &format!("3d-ordering-{language}"))["state"], "active");
}

#[test]
fn every_kind_of_new_rust_project_passes_its_tests_and_works_in_the_daemon() {
    if has_rust() {
        on(ANY, |rig| every_kind_works(rig, "rust", "cargo test", "test result: ok"));
    }
}

#[test]
fn every_kind_of_new_c_project_passes_its_test_and_works_in_the_daemon() {
    if has_c() {
        on(ANY, |rig| every_kind_works(rig, "c", "./test.sh", "the tests passed"));
    }
}

#[test]
fn new_healing_project_passes_its_tests_and_its_scenario_until_it_forgets_to_reset() {
    if !has_rust() {
        return;
    }
    on(ANY, |rig| {
        rig.hostler("plugin new mender --kind healing --lang c").failed(1, "no project in C");
        rig.hostler("plugin new mender --kind healing").succeeded();
        author(rig, "cd mender && cargo test").succeeded().printed(&["ok. 2 passed"]);
        build_and_add(rig, "mender");
        passes_its_scenario(rig, "mender/");

        author(rig, "sed -i 's/cards.iter()/cards.iter().skip(1)/' mender/src/healing.rs");
        build_and_add(rig, "mender");
        let test = "plugin test plugins/mender.wasm --scenario mender/tests/mender.scenario";
        let expected = "expected: write reset \"1\" on accelerator 0\n actual: no further step";
        rig.offline(test, "").printed(&[expected]).failed(1, "mender failed 1 of 1 scenario");
    });
}

/// `every_kind_works` runs this plugin's discovery, variables and health checks.
#[test]
fn a_useful_vendor_is_fifty_formatted_lines() {
    if !has_rust() {
        return;
    }
    on(ANY, |rig| {
        rig.hostler("plugin new acme").succeeded();
        author(rig, "cd acme && rustfmt --edition 2024 --check src/lib.rs").succeeded();
        let source = fs::read_to_string(rig.path("acme/src/lib.rs")).unwrap();
        assert!(source.lines().count() <= 50, "it has {} lines", source.lines().count());
        assert_eq!(fs::read_dir(rig.path("acme/src")).unwrap().count(), 2, "lib.rs and tests.rs");
    });
}

const ALL_FOUR: &str = r#"
use hostler_sdk::{Device, Result, Topology, discovery::*, health::*, ordering::*, placement::*};

hostler_sdk::manifest!("name = 'four'\nversion = '1.0.0'");
hostler_sdk::export_discovery!(Four);
hostler_sdk::export_health!(Four);
hostler_sdk::export_placement!(Four);
hostler_sdk::export_ordering!(Four);

struct Four;

impl Discovery for Four {
    fn discover() -> Result<Findings> {
        panic!("the firmware is from {}", 1999)
    }
}

impl Health for Four {
    fn check(_: &Device, _: &Occasion, _: Option<&Verdict>, _: &[u8]) -> Result<Report> {
        Ok(Report::new(Verdict::healthy()))
    }
}

impl Placement for Four {
    fn new(_: Topology) -> Self {
        Self
    }

    fn place(&mut self, request: &Request) -> Result<Choice> {
        Ok(Choice { devices: request.lowest(|free| free.device != 5), reason: "five".into() })
    }
}

impl Ordering for Four {
    fn order(_: &Situation) -> Result<Vec<Turn>> {
        Ok(vec![Turn { waiter: 0, reason: "it is the oldest".into() }])
    }
}
"#;

#[test]
fn one_plugin_exports_all_four_interfaces_and_a_panic_in_one_is_shown_and_spares_the_rest() {
    if !has_rust() {
        return;
    }
    on(ANY, |rig| {
        rig.hostler("plugin new four").succeeded();
        fs::write(rig.path("four/src/lib.rs"), ALL_FOUR).unwrap();
        build_and_add(rig, "four");
        let outline = rig.hostler("plugin inspect plugins/four.wasm").succeeded().stdout;
        let exports = outline.lines().find(|line| line.contains("exports")).unwrap();
        for interface in ["discovery", "health", "placement", "ordering"] {
            assert!(exports.contains(interface), "{exports}");
        }

        rig.configure("scheduling.placement = 'four'").start();
        let error = until("the panic is listed", || {
            listed(rig, "four")["error"].as_str().map(String::from)
        });
        assert!(error.contains("src/lib.rs:14:9: the firmware is from 1999"), "{error}");
        let job = rig.run("--gpus 1");
        assert_eq!(rig.lease_of(&job).devices, [rig.status().devices[5].id.clone()]);
    });
}

#[test]
fn an_embedded_manifest_makes_a_plugin_of_a_bare_component() {
    on(ANY, |rig| {
        fs::write(rig.path("bare.wasm"), tools::bare_policy()).unwrap();
        let manifest = format!("name = 'borrowed'\nversion = '2.0.0'\n#{}", "long ".repeat(50));
        fs::write(rig.path("plugin.toml"), manifest).unwrap();
        let embedded = rig.hostler("plugin embed bare.wasm -o out/borrowed.wasm").succeeded();
        assert_eq!(embedded.stdout, "out/borrowed.wasm\n");
        rig.add_plugin("borrowed.wasm", &fs::read(rig.path("out/borrowed.wasm")).unwrap());
        let job = rig.configure("scheduling.placement = 'borrowed'").start().run("--gpus 2");
        assert!(rig.lease_of(&job).reason.contains("NVLink"));
        assert_eq!(listed(rig, "borrowed")["version"], "2.0.0");
    });
}

#[test]
fn a_fresh_repository_is_filled_in_place_and_named_after_its_folder() {
    on(ANY, |rig| {
        fs::create_dir_all(rig.path("Acme.Cards/.git")).unwrap();
        author(rig, "cd Acme.Cards && hostler plugin new . --lang c").succeeded();
        let manifest = fs::read_to_string(rig.path("Acme.Cards/plugin.toml")).unwrap();
        assert!(manifest.starts_with("name = \"acme-cards\"\n"), "{manifest}");
        let all = author(rig, "ls -A Acme.Cards | xargs").stdout;
        assert_eq!(all, ".git .gitignore README.md node plugin.toml sdk src test.sh tests\n");
    });
}
