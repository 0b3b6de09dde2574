//! Downloads that fail, and leave nothing installed.

use anyhow::Result;

use super::relays;
use super::site::{OPEN, STORE, Site};
use crate::checks::{Checks, same};

const BREAKING_LINK: &str = "127.0.0.1:5004";

pub fn run(checks: &mut Checks, site: &Site) -> Result<()> {
    let repository = format!("{OPEN}/site/faults");
    let pushed = site.sh(&format!("hostler plugin push plugin.wasm oci://{repository}:1"))?;
    site.sh("mkdir -p node/plugins; : > node/hostler.toml")?;
    let install = |arguments: &str| {
        let paths = "--config node/hostler.toml --plugin-dir node/plugins";
        format!("hostler plugin install --yes {paths} {arguments}")
    };
    let installs_nothing = |arguments: &str, why: &str| {
        site.refuses(&install(arguments), why)?;
        same("what was written", site.sh("find node -type f -size +0")?, "")
    };
    checks.check("a download that is cut off installs nothing", || {
        let size: u64 = site.sh("stat -c %s plugin.wasm")?.parse()?;
        relays::breaking_link(site, BREAKING_LINK, OPEN, size / 2)?;
        installs_nothing(
            &format!("oci://{BREAKING_LINK}/site/faults:1"),
            "plugin was cut off after",
        )
    });
    checks.check("a file above the limit is refused", || {
        let push = format!("oras push --plain-http {repository}:large large:application/wasm");
        site.sh(&format!("truncate -s $((64 * 1024 * 1024 + 1)) large; {push}"))?;
        installs_nothing(&format!("oci://{repository}:large"), "larger than the limit of 64 MiB")
    });
    let file = site.sha256("plugin.wasm")?;
    checks.check("a digest that names no manifest installs nothing", || {
        let reference = format!("oci://{repository}@sha256:{file}");
        installs_nothing(&reference, "that is the digest of a file")?;
        let absent = format!("sha256:{}", "0".repeat(64));
        installs_nothing(
            &format!("oci://{repository}@{absent}"),
            &format!("nothing named {absent}"),
        )
    });
    checks.check("--sha256 is checked against the file", || {
        installs_nothing(&format!("{pushed} --sha256 {}", "0".repeat(64)), &file)
    });
    // The registry serves what its store holds, without checking it.
    let manifest = &pushed[pushed.len() - 64..];
    for (what, digest) in [("plugin", file.as_str()), ("manifest", manifest)] {
        checks.check(
            &format!("a {what} that was altered in the registry installs nothing"),
            || {
                let stored = format!(
                    "{STORE}/docker/registry/v2/blobs/sha256/{}/{digest}/data",
                    &digest[..2]
                );
                site.sh(&format!("cp {stored} intact; sed -i s/fifo/lifo/ {stored}"))?;
                let refused =
                    installs_nothing(&pushed, &format!("the {what} that the registry sent has"));
                site.sh(&format!("cp intact {stored}")).and(refused)
            },
        );
    }
    checks.check("the same command installs an intact download", || {
        site.sh(&format!("{}; cmp plugin.wasm node/plugins/fifo.wasm", install(&pushed))).map(drop)
    });
    Ok(())
}
