//! `hostler plugin inspect`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;
use hostler_core::and_list;
use hostler_sandbox::{Capabilities, Interface, LoadError, Source, Writable};
use serde_json::json;

use super::registry::{self, Access, Download};
use super::signers::{self, Signatures};
use crate::connection::Socket;
use crate::output::{self, Format};

#[derive(Args)]
pub struct Flags {
    /// The plugin's .wasm file, or oci://REGISTRY/REPOSITORY:TAG, or @sha256:DIGEST for :TAG
    #[arg(value_name = "PLUGIN")]
    file: PathBuf,
    /// Fail unless this public key has signed the file [default: show what this node's keys say]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    access: Access,
}

pub fn run(flags: &Flags, socket: &Socket) -> anyhow::Result<()> {
    let source = match registry::download(&flags.file, &flags.access)? {
        Some(Download { bytes, origin }) => {
            output::note(format!("downloaded {origin}"));
            Source::from_bytes(bytes).with_context(|| format!("cannot use {origin}"))?
        }
        None => read(&flags.file)?,
    };
    let keys = match &flags.key {
        Some(file) => signers::trusting(file)?,
        None => signers::trusted_here(socket),
    };
    let signatures = Signatures::of(&source, &keys);
    if let Some(key) = &flags.key
        && let Err(untrusted) = keys.verify(&source.manifest().name, source.bytes())
    {
        let (file, key) = (flags.file.display(), key.display());
        bail!("{file} is not verified by {key}: {}", untrusted.problem);
    }
    let manifest = source.manifest();
    if !flags.format.json {
        let mut text = describe(&source, &signatures);
        let requests = manifest.capabilities.requests();
        if !requests.is_empty() {
            let (name, grant) = (&manifest.name, toml_edit::Array::from_iter(&requests));
            text += &output::lines([
                "These lines grant that:".into(),
                format!("  [plugins.{name}]"),
                format!("  grant = {grant}"),
            ]);
        }
        return output::print(&text);
    }
    output::json(&json!({
        "name": manifest.name,
        "version": manifest.version,
        "description": manifest.description,
        "exports": Vec::from_iter(source.exports().iter().map(Interface::to_string)),
        "wit_version": source.wit_version(),
        "capabilities": manifest.capabilities,
        "needs_grant": manifest.capabilities.requests(),
        "digest": source.digest(),
        "signatures": signatures,
        "size": source.bytes().len(),
    }))
}

/// Reads a plugin that was named on the command line.
pub fn read(file: &Path) -> anyhow::Result<Source> {
    match Source::read(file) {
        Err(named @ (LoadError::Unreadable { .. } | LoadError::TooLarge { .. })) => {
            Err(named.into())
        }
        read => read.with_context(|| format!("cannot use {}", file.display())),
    }
}

/// What an operator should know before trusting a plugin, in whole lines.
pub fn describe(source: &Source, signatures: &Signatures) -> String {
    let manifest = source.manifest();
    let mut lines = vec![format!("{} {}", manifest.name, manifest.version)];
    if !manifest.description.is_empty() {
        lines[0] += &format!(": {}", manifest.description);
    }
    let mut row = |label: &str, values: Vec<String>| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(labels.zip(values).map(|(label, value)| format!("  {label:<15}{value}")));
    };
    let mut beyond = beyond_default(&manifest.capabilities);
    if beyond.is_empty() {
        beyond.push("nothing".into());
    }
    row("exports", vec![and_list(source.exports())]);
    row("built for", vec![format!("hostler:plugin@{}", source.wit_version())]);
    row("sha256", vec![source.digest().into()]);
    row("signature", signatures.lines());
    row("size", vec![format!("{} KiB", source.bytes().len().div_ceil(1024))]);
    row("default grant", by_default(source.exports()));
    row("needs a grant", beyond);
    output::lines(lines)
}

fn by_default(exports: &[Interface]) -> Vec<String> {
    let discovers = exports.contains(&Interface::Discovery);
    let looks =
        [Interface::Health, Interface::Recovery, Interface::LeaseCleanUp, Interface::Partitioning];
    let reads = discovers || looks.iter().any(|interface| exports.contains(interface));
    let admits = exports.contains(&Interface::Admission);
    let is_policy =
        admits || [Interface::Placement, Interface::Ordering].iter().any(|it| exports.contains(it));
    let allowed = [
        (true, "to log, and to read its own settings"),
        (is_policy, "to see who asks for devices, who holds them, and their readings"),
        (admits, "to refuse or narrow requests, once scheduling.admission names it"),
        (reads, "to read descriptions of hardware in /sys and /proc"),
        (discovers, "to claim the device nodes that sysfs ties to its devices"),
        (discovers, "to set variables like *_VISIBLE_* for jobs"),
    ];
    allowed.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what.into()).collect()
}

fn beyond_default(capabilities: &Capabilities) -> Vec<String> {
    let Capabilities {
        nvml,
        mig,
        judge,
        read,
        nodes,
        variables,
        mounts,
        driver_files,
        kernel_log,
        vpd,
        run,
        write,
        ioctl,
    } = capabilities;
    let lists = [
        (read, "to read"),
        (nodes, "to claim the device nodes"),
        (variables, "to set, for jobs, the variable"),
        (mounts, "to mount into containers"),
        (driver_files, "to give containers the driver's files"),
        (kernel_log, "to read the kernel's log lines that contain"),
        (vpd, "to search PCI devices' vital product data for"),
    ];
    let listed =
        lists.into_iter().flat_map(|(all, to)| all.iter().map(move |it| format!("{to} {it}")));
    let commands = run.values().map(|pattern| format!("to run, as the daemon's user, {pattern}"));
    let writes = write.values().map(|attribute| match attribute {
        Writable::Pci(path) => format!("to write to {path} in a device's PCI folder"),
        Writable::Node(path) => {
            format!("to write to {path} in the sysfs folder of a device's node")
        }
        Writable::GroupReset => "to reset the PCI functions of a device's IOMMU group".into(),
        Writable::Unbind => "to take a device from its driver".into(),
        Writable::Probe => "to give a device to its driver".into(),
        Writable::Rescan => "to have a device's PCI bus scanned".into(),
    });
    let ioctls = ioctl.values().map(|ioctl| format!("to make, as root, the ioctl {ioctl}"));
    let commands = commands.chain(writes.chain(ioctls).map(|to| format!("{to}, during a step")));
    let mig = mig.then(|| "to split NVIDIA GPUs with MIG, and join them again".to_owned());
    let nvml = nvml.then(|| "to ask NVML about GPUs and their processes".to_owned());
    let judge =
        judge.then(|| "to judge the health of every device, and so to withhold any".to_owned());
    nvml.into_iter().chain(mig).chain(judge).chain(listed).chain(commands).collect()
}
