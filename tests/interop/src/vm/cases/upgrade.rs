//! The package of the last release, in use, is upgraded to this one.

use anyhow::{Context, Result, ensure};
use hostler_api::Health;
use hostler_core::Isolation;
use serde_json::Value;

use super::FENCE;
use crate::checks::{Checks, same};
use crate::deb;
use crate::vm::cards::{GPUS, VFIO};
use crate::vm::machine::Vm;
use crate::vm::released;
use crate::vm::shell::{Process, quoted};
use crate::vm::wait::{PATIENCE, eventually};

/// What each lease has in both releases, and must keep.
const FIELDS: [&str; 11] = [
    "id",
    "state",
    "user",
    "isolation",
    "devices",
    "queue",
    "reservation",
    "pid",
    "created",
    "ends",
    "position",
];

pub fn from_last_release(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let [busy, reserved, drained] = GPUS;
    install_last_release(vm)?;
    let (alice, bob) = (vm.log_in("alice")?, vm.log_in("bob")?);
    vm.is_leased(drained)?;
    let job = alice.job_on(busy)?;
    bob.sh(&format!("hostler reserve {} --time 3h", reserved.request()))?;
    vm.sh(&format!("hostler drain {} --note 'loud fan'", drained.address()))?;
    let mut waiters = Vec::new();
    for user in [&bob, &alice] {
        waiters.push(user.waiter(&format!("--device {}", busy.address()))?);
        eventually(|| same("leases", leases(vm)?.len(), 2 + waiters.len()))?;
    }
    let kept = |vm: &Vm| anyhow::Ok((leases(vm)?, vm.sh("cat /etc/hostler/hostler.toml")?));
    let (before, events) = (kept(vm)?, events(vm)?);
    // The job and an outsider try the cards all through the upgrade. They use the render nodes,
    // because the old release does not guard every node of a card.
    let render_node = |card| {
        let node = vm.nodes(card)?.into_iter().find(|node| node.contains("renderD"));
        node.context("the card has no render node")
    };
    let (own, other) = (render_node(busy)?, render_node(drained)?);
    job.sh(&watch(&format!("true <>{own} && ! (true <>{other})"), "job"))?;
    bob.sh(&watch(&format!("! (true <>{own})"), "outsider"))?;

    install(vm, "current")?;
    checks.check("the new daemon runs in place of the old one", || {
        same("version", version(vm)?, deb::VERSION)
    });
    checks.check("the job, the reservation, the waiters and the configuration are kept", || {
        same("leases and configuration", kept(vm)?, before.clone())
    });
    checks.check("the job was confined, and the fence held, all through the upgrade", || {
        vm.sh("touch /tmp/upgraded")?;
        for name in ["job", "outsider"] {
            let verdict = eventually(|| vm.sh(&format!("grep . /tmp/watch-{name}")))?;
            same(name, verdict, "held")?;
        }
        same("isolation", vm.lease_of(&job)?.isolation, Isolation::Fenced)
    });
    checks.check("every node of each card is now guarded, and the job has all of its own", || {
        vm.opens_only(&job, &[busy])?;
        vm.opens_only(&alice, &[])
    });
    checks.check("the reservation is open to its user", || vm.opens_only(&bob, &[reserved]));
    checks.check("the drain is kept with its note, and the card is refused", || {
        let drain = vm.device(drained)?.drain.context("the card is not drained")?;
        same("note", drain.note.as_deref(), Some("loud fan"))?;
        vm.is_refused(drained).map(drop)
    });
    checks.check("the earlier events, and the usage of an ended job, are kept", || {
        let now = self::events(vm)?;
        ensure!(!events.is_empty(), "the old daemon had no events");
        for event in &events {
            ensure!(now.contains(event), "this is lost: {event:?}");
        }
        vm.sh("hostler usage --by user | grep '^root '").map(drop)
    });
    checks.check("the old release's waiters start in their order, each confined", || {
        let mut running = job;
        for waiter in waiters {
            running.end()?;
            running = waiter.started()?;
            vm.opens_only(&running, &[busy])?;
        }
        running.end()?;
        eventually(|| vm.is_leased(busy))
    });
    checks.check("the store is sound, and the cards are healthy", || {
        let check = "sqlite3 /var/lib/hostler/hostler.db 'PRAGMA integrity_check'";
        same("integrity", vm.sh(check)?, "ok")?;
        vm.wait_for(&GPUS, Health::Healthy)
    });
    Ok(())
}

/// The guest starts with this release, so that is purged first.
fn install_last_release(vm: &Vm) -> Result<()> {
    vm.root().sh_within("dpkg --purge hostler; test ! -e /var/lib/hostler", PATIENCE * 3)?;
    vm.sh(&format!(
        "mkdir -p /etc/hostler; {{ cat /opt/upgrade/released.toml; echo {}; }} >/etc/hostler/hostler.toml",
        quoted(FENCE)
    ))?;
    install(vm, "released")?;
    same("version", version(vm)?, released::VERSION)?;
    eventually(|| {
        let devices = json(vm, "devices")?;
        let healthy = devices.iter().filter(|device| device["health"] == "healthy");
        same("healthy cards", healthy.count(), GPUS.len() + VFIO.len())
    })
}

/// It keeps the edited configuration, as dpkg does by default when it asks.
fn install(vm: &Vm, name: &str) -> Result<()> {
    let dpkg = format!("dpkg --force-confold --install /opt/upgrade/{name}.deb");
    vm.root().sh_within(&dpkg, PATIENCE * 5).map(drop)
}

/// The version of the program that the daemon runs.
fn version(vm: &Vm) -> Result<String> {
    let line = vm.sh("/proc/$(systemctl show --value --property=MainPID hostler)/exe --version")?;
    Ok(line.trim_start_matches("hostler ").into())
}

/// A script that repeats `test` in the background until the upgrade is over, and writes a verdict.
fn watch(test: &str, name: &str) -> String {
    format!(
        "(until [ -e /tmp/upgraded ]; do {test} || {{ echo broken; exit; }}; sleep 0.2; done; echo held) \
         >/tmp/watch-{name} 2>/dev/null &"
    )
}

/// This release's types do not fit the old daemon's answers.
fn json(vm: &Vm, command: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&vm.sh(&format!("hostler {command} --json"))?)?)
}

fn leases(vm: &Vm) -> Result<Vec<[Value; FIELDS.len()]>> {
    let mut leases = json(vm, "leases")?;
    leases.sort_by_key(|lease| lease["id"].as_u64());
    Ok(leases.iter().map(|lease| FIELDS.map(|field| lease[field].clone())).collect())
}

fn events(vm: &Vm) -> Result<Vec<[Value; 3]>> {
    let events = json(vm, "events -n 1000")?;
    Ok(events.iter().map(|event| ["id", "time", "text"].map(|key| event[key].clone())).collect())
}
