//! Packs the Helm chart, and writes the files that are derived from it or for it.

mod schema;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use hostler_test_support::{helm, workspace};

const HEADER: &str =
    "# `cargo xtask chart` writes this file from the Helm chart in packaging/helm/hostler.\n";
const DEVICE_PLUGIN: &str =
    "# Hostler as a device plugin. Set the image, then: kubectl apply --filename hostler.yaml\n";
const DRA: &str = "# Hostler as a DRA driver. Set the image, then:\n\
                   #   kubectl apply --filename hostler.yaml --filename classes.yaml\n";
const CLASSES: &str = "# A claim names one of these classes, and narrows it with selectors of its own.\n\
                       # An `extendedResourceName` also serves pods that ask for that resource in `limits`,\n\
                       # if the cluster has the feature gate DRAExtendedResource.\n";

#[derive(clap::Args)]
pub struct Flags {
    /// Change nothing, and fail if a file is out of date
    #[arg(long)]
    check: bool,
}

/// Returns the path of the packed chart, which is in `folder`.
pub fn build(version: &str, folder: &Path) -> Result<PathBuf> {
    let mut package = Command::new(helm::program()?);
    package.args(["package", "--version", version, "--app-version", version, "--destination"]);
    output(package.arg(folder).arg(helm::chart()))?;
    Ok(folder.join(format!("hostler-{version}.tgz")))
}

pub fn run(flags: &Flags) -> Result<()> {
    let read = |file: &Path| {
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
    };
    let update = |file: PathBuf, text: String| -> Result<()> {
        if read(&file).is_ok_and(|old| old == text) {
            return Ok(());
        }
        ensure!(!flags.check, "{} is out of date; run `cargo xtask chart`", file.display());
        println!("{}", file.display());
        Ok(fs::write(file, text)?)
    };

    let file = helm::chart().join("Chart.yaml");
    update(file.clone(), with_version(&read(&file)?))?;
    let file = helm::chart().join("values.schema.json");
    let reference = read(&workspace().join("docs/reference/configuration.md"))?;
    update(file.clone(), schema::with_config(&read(&file)?, &reference)?)?;

    let (classes, dra): (Vec<_>, Vec<_>) =
        objects("dra")?.into_iter().partition(|it| it.contains("\nkind: DeviceClass\n"));
    for (name, about, objects) in [
        ("hostler.yaml", DEVICE_PLUGIN, objects("device-plugin")?),
        ("dra/hostler.yaml", DRA, dra),
        ("dra/classes.yaml", CLASSES, classes),
    ] {
        let text = format!("{about}{HEADER}\n{}", objects.join("---\n"));
        update(workspace().join("examples/kubernetes").join(name), text)?;
    }
    Ok(())
}

fn with_version(chart: &str) -> String {
    let line = |line: &str| match line.split_once(": ") {
        Some((key @ ("version" | "appVersion"), _)) => {
            format!("{key}: {}\n", env!("CARGO_PKG_VERSION"))
        }
        _ => format!("{line}\n"),
    };
    chart.lines().map(line).collect()
}

/// Renders the chart for those who apply it with kubectl, and edit its ConfigMap in place.
fn objects(api: &str) -> Result<Vec<String>> {
    let values =
        format!("api={api},image.repository=registry.example/hostler,restartOnChange=false");
    let mut template = Command::new(helm::program()?);
    template.args(["template", "--namespace=kube-system", "--set", &values, "hostler"]);
    let text = output(template.arg(helm::chart()))?;
    // Versions of Helm differ in the space that they leave around an object.
    let tidy = |object: &str| {
        let lines = object.trim().lines().filter(|line| !line.starts_with("# Source: "));
        String::from_iter(lines.flat_map(|line| [line.trim_end(), "\n"]))
    };
    Ok(format!("\n{text}").split("\n---\n").skip(1).map(tidy).collect())
}
