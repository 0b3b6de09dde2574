//! One plugin's whole path, outside the checkout: a vendor writes, tests, signs and pushes it, and
//! an operator installs it, runs a job, takes a bad upgrade and rolls back.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use serde_json::{Value, json};

use super::site::{FOLDER, PRIVATE, Site};
use crate::checks::{Checks, eventually, same};

const LOGIN: &str = "--username ann --password-file password --ca-file ca.crt";

pub fn run(checks: &mut Checks, site: &Site) -> Result<()> {
    // The compiler's linker comes with Rust, which the guest does not have.
    let home = tempfile::tempdir()?;
    let project = home.path().join("acme");
    hostler(home.path(), "plugin new acme --lang c")?;
    hostler(&project, "plugin build")?;
    checks.check("the vendor's new plugin passes its scenario", || {
        hostler(&project, "plugin test build/acme.wasm --scenario tests/acme.scenario")
    });
    let trust = site.sh("hostler plugin keygen acme")?;
    let repository = format!("oci://{PRIVATE}/acme/plugin");
    let push = format!("hostler plugin push acme/build/acme.wasm {repository} {LOGIN}");
    let sign_and_push =
        format!("hostler plugin sign acme/build/acme.wasm --key acme.key >&2; {push}");
    site.guest.copy_folder(&project, &format!("{FOLDER}/acme"))?;
    checks.check("it is signed, and pushed under its version", || {
        let pushed = site.sh(&sign_and_push)?;
        ensure!(pushed.starts_with(&format!("{repository}:0.1.0@sha256:")), "it is at {pushed}");
        Ok(())
    });

    site.guest.write("/etc/hostler/hostler.toml", "isolation.mode = 'advisory'\n")?;
    site.guest.write("/etc/hostler/conf.d/acme.toml", &trust)?;
    site.guest.spawn(&format!("hostler daemon --simulate {FOLDER}/acme/node"))?;
    eventually(|| site.guest.status())?;
    let install = |tag| format!("hostler plugin install --yes {repository}:{tag} {LOGIN}");
    let job = || site.sh("hostler run --resource example.com/acme=2 -- sh -c 'env | grep ^ACME_'");
    let grant = || site.sh("grep grant /etc/hostler/hostler.toml || true");
    checks.check("the operator installs it, and the daemon verifies the vendor's key", || {
        site.sh(&install("0.1.0"))?;
        same("the plugin", running(site)?, json!(["0.1.0", ["acme"]]))
    });
    checks
        .check("a job gets its cards", || same("its variable", job()?, "ACME_VISIBLE_DEVICES=0,1"));

    // This version passes the daemon's own test of an upgrade, but jobs no longer find their cards.
    edit(&project.join("src/plugin.c"), "ACME_VISIBLE_DEVICES", "ACME_CARDS")?;
    edit(
        &project.join("plugin.toml"),
        "\"0.1.0\"",
        "\"0.2.0\"\ncapabilities.variables = ['ACME_CARDS']",
    )?;
    hostler(&project, "plugin build")?;
    site.guest.copy_folder(&project, &format!("{FOLDER}/acme"))?;
    checks.check("an upgrade that was pushed unsigned is refused", || {
        site.sh(&push)?;
        site.refuses(&install("0.2.0"), "not signed")?;
        same("the plugin", running(site)?, json!(["0.1.0", ["acme"]]))
    });
    checks.check(
        "once signed, it shows its new request, is granted it, and breaks the job",
        || {
            site.sh(&sign_and_push)?;
            let shown = site.sh(&install("0.2.0"))?;
            ensure!(shown.contains("+ variables:ACME_CARDS"), "it showed {shown}");
            same("the grant", grant()?, r#"grant = ["variables:ACME_CARDS"]"#)?;
            same("the job's variable", job()?, "ACME_CARDS=0,1")
        },
    );
    checks.check("rollback brings back the first version and its grant, and the job works", || {
        site.sh("hostler plugin rollback acme --yes")?;
        same("the plugin", running(site)?, json!(["0.1.0", ["acme"]]))?;
        same("the grant", grant()?, "")?;
        same("the job's variable", job()?, "ACME_VISIBLE_DEVICES=0,1")
    });
    Ok(())
}

fn hostler(folder: &Path, arguments: &str) -> Result<()> {
    output(Command::new(crate::hostler()?).args(arguments.split(' ')).current_dir(folder)).map(drop)
}

fn edit(file: &Path, old: &str, new: &str) -> Result<()> {
    Ok(fs::write(file, fs::read_to_string(file)?.replace(old, new))?)
}

/// The version of `acme` that runs, and who has signed it.
fn running(site: &Site) -> Result<Value> {
    let plugins: Vec<Value> = serde_json::from_str(&site.sh("hostler plugin list --json")?)?;
    let plugin = plugins.iter().find(|it| it["name"] == "acme").context("acme is not listed")?;
    Ok(json!([plugin["version"], plugin["signed_by"]]))
}
