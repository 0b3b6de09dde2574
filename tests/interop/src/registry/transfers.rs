//! Pushing and pulling, and doing half of it with oras.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::site::{OPEN, Site};
use crate::checks::{Checks, same};

pub fn run(checks: &mut Checks, site: &Site) -> Result<()> {
    let repository = format!("{OPEN}/site/plugin");
    let push = format!("hostler plugin push plugin.wasm oci://{repository}:1");
    let pushed = site.sh(&push)?;
    let (_, digest) = pushed.split_once('@').context("no digest was printed")?;
    checks.check("push prints the digest that the registry has for the tag", || {
        same("the digest", site.sh(&format!("oras resolve --plain-http {repository}:1"))?, digest)
    });
    checks.check("pushing the file again gives the same digest", || {
        same("the reference", &site.sh(&push)?, &pushed)
    });
    checks.check("it is pulled by tag", || site.pulls("", &format!("oci://{repository}:1")));
    checks.check("oras finds the CNCF's layout, and pulls the same file", || {
        let fetch = |what| -> Result<Value> {
            let text = site.sh(&format!("oras manifest {what} --plain-http {repository}:1"))?;
            Ok(serde_json::from_str(&text)?)
        };
        let (manifest, config) = (fetch("fetch")?, fetch("fetch-config")?);
        let types = json!([manifest["config"]["mediaType"], manifest["layers"][0]["mediaType"]]);
        same(
            "the types",
            types,
            json!(["application/vnd.wasm.config.v0+json", "application/wasm"]),
        )?;
        let found = json!([config["architecture"], config["os"], config["layerDigests"]]);
        let layer = format!("sha256:{}", site.sha256("plugin.wasm")?);
        same("the config", found, json!(["wasm", "wasip2", [layer]]))?;
        let exports = config["component"]["exports"].to_string();
        ensure!(exports.contains("hostler:plugin/ordering@1."), "it exports {exports}");
        let pull = format!("oras pull --plain-http --output pulled {repository}:1");
        site.sh(&format!("{pull}; cmp plugin.wasm pulled/fifo.wasm")).map(drop)
    });
    checks.check("what oras pushes is pulled", || {
        site.sh(&format!("oras push --plain-http {repository}:oras plugin.wasm:application/wasm"))?;
        site.pulls("", &format!("oci://{repository}:oras"))
    });
    checks.check("an artifact that is not WebAssembly is refused", || {
        site.sh(&format!("oras push --plain-http {repository}:moved ca.crt:text/plain"))?;
        let inspect = format!("hostler plugin inspect oci://{repository}:moved");
        site.refuses(&inspect, "has the type text/plain, not application/wasm")
    });
    checks.check("a digest is pulled whatever its tag names now", || {
        site.pulls("", &format!("oci://{repository}@{digest}"))?;
        site.pulls("", &format!("oci://{repository}:moved@{digest}"))
    });
    checks.check("a tag that does not exist is answered with those that do", || {
        let inspect = format!("hostler plugin inspect oci://{repository}");
        site.refuses(&inspect, "help: the repository's tags include 1, moved, oras")
    });
    checks.check("a progress bar is drawn on a terminal, and only there", || {
        let push = format!("hostler plugin push plugin.wasm oci://{OPEN}/site/drawn:1");
        let inspect = format!("hostler plugin inspect oci://{repository}:1");
        for (command, bar) in [(&push, "uploading ["), (&inspect, "downloading [")] {
            let drawn = site.sh(&format!("TERM=xterm script -qec '{command}' /dev/null"))?;
            ensure!(drawn.contains(bar), "the terminal shows {drawn:?}");
        }
        let piped = site.sh(&format!("TERM=xterm {inspect} 2>&1"))?;
        ensure!(!piped.contains("downloading"), "the pipe holds {piped:?}");
        Ok(())
    });
    Ok(())
}
