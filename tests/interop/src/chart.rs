//! The Helm chart without a cluster: Helm lints and renders it, and the daemon's own parser reads
//! the configuration. The suites `kubernetes` and `dra` install it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::helm;
use hostler_test_support::programs::{output, sibling};

use super::checks::{Checks, same};

/// Values, and what Helm must say when it refuses them.
const MISTAKES: [(&str, &str); 13] = [
    ("image: {repository: ''}", "image.repository is not set"),
    ("image: {repository: 'registry.example/hostler:1'}", "image.tag"),
    ("image: {tag: 1.10}", "tag"),
    ("api: DRA", "device-plugin"),
    ("nodeselector: {gpu: 'true'}", "nodeselector"),
    ("nodeSelector: {gpu: true}", "gpu"),
    ("metrics: {networkPolicy: {namespace: a}}", "namespace"),
    ("dra: {classes: {mine: {resources: a}}}", "resources"),
    ("config: {queues: {lab: {max_time: 1h}}}", "max_time"),
    ("config: {fence: {mode: off}}", "boolean"),
    ("config: {kubernetes: {api: dra}}", "use api"),
    ("config: {state-dir: /data}", "config.state-dir cannot be set"),
    ("{api: dra, config: {kubernetes: {replicas: {gpu: 2}}}}", "use config.sharing"),
];

pub fn run() -> Result<()> {
    let (samples, scratch) = (helm::chart().join("ci"), tempfile::tempdir()?);
    let sample = |name: &str| samples.join(format!("{name}-values.yaml"));
    let mut checks = Checks::default();
    checks.check("the schema and the plain manifests are up to date", || {
        output(Command::new(sibling("xtask")?).args(["chart", "--check"])).map(drop)
    });
    for name in ["device-plugin", "dra", "unusual"] {
        checks.check(
            &format!("{name}: it lints, and the daemon accepts its configuration"),
            || {
                let mut lint = Command::new(helm::program()?);
                output(
                    lint.args(["lint", "--strict", "--values"])
                        .arg(sample(name))
                        .arg(helm::chart()),
                )?;
                check_config(&config(&[&sample(name)])?, scratch.path())
            },
        );
    }
    checks.check("text stays text, and whole numbers stay whole", || {
        let config: toml::Table = config(&[&sample("unusual")])?.parse()?;
        let wanted = [
            "a \"b\" 'c' \\ # d",
            "e\n[fence]\n---\nf: g",
            "{{ .Release.Name }}",
            "<é\t\u{7f}\u{85}😀>",
            "",
        ];
        same("arguments", &config["notify"]["pager"]["arguments"], &wanted.to_vec().into())?;
        same("a large number", config["leases"]["per-user"].as_integer(), Some(1_000_000))?;
        same("replicas", config["kubernetes"]["replicas"]["nvidia.com/gpu"].as_integer(), Some(4))
    });
    for (values, reason) in MISTAKES {
        checks.check(&format!("Helm refuses {values}"), || {
            let file = scratch.path().join("values.yaml");
            fs::write(&file, values)?;
            let error = config(&[&sample("device-plugin"), &file]).err().context("it passes")?;
            let error = error.to_string();
            let said = error.split_once(" failed: ").unwrap_or_default().1;
            ensure!(said.contains(reason), "it says {said}");
            Ok(())
        });
    }
    checks.finish()
}

/// Returns the text of `hostler.toml` for these files of values.
fn config(values: &[&Path]) -> Result<String> {
    let mut template = Command::new(helm::program()?);
    template.args(["template", "--show-only=templates/config.yaml", "hostler"]).arg(helm::chart());
    let map = output(template.args(values.iter().flat_map(|file| ["--values".as_ref(), *file])))?;
    let (_, block) = map.split_once("hostler.toml: |\n").context("there is no hostler.toml")?;
    Ok(block.lines().flat_map(|line| [line.strip_prefix("    ").unwrap_or(line), "\n"]).collect())
}

/// The folder has its own drop-ins and socket, so a daemon on this machine plays no part.
fn check_config(text: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder.join("conf.d"))?;
    fs::write(folder.join("hostler.toml"), text)?;
    let mut check = Command::new(crate::hostler()?);
    check.args(["config", "check", "hostler.toml", "--socket=absent.sock"]);
    output(check.current_dir(folder)).map(drop)
}
