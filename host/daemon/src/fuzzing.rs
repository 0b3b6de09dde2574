//! Fuzzes the configuration. See `docs/contributors/fuzzing.md`.

use std::time::Duration;

use hostler_core::{Amount, Device, Findings, Inventory, printable};
use hostler_engine::Error;
use hostler_test_support::fuzz;

use crate::config::{Config, ConfigFiles};

const CONFIGURATIONS: [&str; 4] = [
    r#"listen = "127.0.0.1:9400"
state-dir = "state1"
health.interval = "5s 500ms"
idle = { window = "1h 30m", threshold = "5%" }
fence.cgroups = ["user.slice"]
devices.exclude = [1, "0000:3b:00.0"]
"#,
    r#"[queues.a1]
users = ["ann", 1000]
guaranteed = { gpu = 0.5 }
maximum = "[memory=1024, yarn.io/gpu=4]"
max-time = "2d 1s 1000000000ns"
[sharing]
allow = true
devices = ["gpu:0"]
smallest = 0.1
"#,
    r#"[labels]
rack = 12
[device-labels."gpu 0"]
tier = "fast 1"
[yarn]
devices = [0]
"#,
    r#"[plugins.acme]
grant = ["run:flash"]
limits.wall-ms = 500
settings = { xid.79 = "ignore", boards = [{ n = 1.5 }] }
"#,
];

/// A refusal is short, cannot steer a terminal, and names a line that is there.
fn parse(text: &str) -> Option<Config> {
    match ConfigFiles::alone("hostler.toml".as_ref(), text).parse() {
        Ok(config) => Some(config),
        Err(Error::Config { line, problem, .. }) => {
            assert!(line.is_some_and(|line| line <= text.split('\n').count()), "{problem}");
            assert!(problem.len() < 2000, "the message has {} bytes", problem.len());
            assert!(problem.split("\n  help: ").all(|part| printable(part) == part), "{problem:?}");
            None
        }
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn configuration_can_be_followed_or_is_refused_at_a_line() {
    let devices = vec![Device::new("a".parse().unwrap(), 0, "acme.com/gpu", "gpu")];
    let findings = Findings { devices, ..Default::default() };
    fuzz::run(&CONFIGURATIONS, |mutant| {
        let Some(config) = parse(&mutant.text()) else { return false };
        let mut inventory = Inventory::join([("acme", &findings)]);
        config.settings().annotate(&mut inventory);
        for (name, value) in inventory.labels(0) {
            assert!(printable(name) == *name && printable(value) == *value);
        }
        let limit = config.settings().queues().get("a1").time_limit(None).unwrap();
        assert!(limit.is_none_or(|limit| !limit.is_zero()));
        assert!(config.health.interval > Duration::ZERO);
        true
    });
}

#[test]
fn amounts_in_yarns_spelling_mean_the_same_as_a_table() {
    let maximum = |value: toml::Value| {
        let config = parse(&format!("queues.a.maximum = {value}"))?;
        Some(config.settings().queues().get("a").maximum.clone())
    };
    fuzz::run(&["[yarn.io/gpu=4]", "[memory=10240, vcores=12, yarn.io/fpga = 0.5]"], |mutant| {
        let Some(amounts) = maximum(mutant.text().into_owned().into()) else { return false };
        assert!(amounts.values().all(|amount| *amount <= Amount::of(1_000_000)));
        let pair = |(key, amount): (&String, &Amount)| {
            (format!("yarn.io/{key}"), toml::Value::Float(amount.devices()))
        };
        assert_eq!(maximum(toml::Value::Table(amounts.iter().map(pair).collect())), Some(amounts));
        true
    });
}
