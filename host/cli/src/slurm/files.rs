//! `hostler slurm write`.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use hostler_api::{Client, FrontEnd, SlurmSetup};
use hostler_slurm::{HEADER, is_ours};

use crate::{atomic_write, output};

#[derive(Args)]
pub struct Flags {
    /// Replace a gres.conf that was not written for this node alone, and keep a copy of it
    #[arg(long)]
    replace: bool,
    /// Write to this folder, and not to slurm.conf-dir
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

pub async fn write(mut client: Client, flags: &Flags, socket: &Path) -> anyhow::Result<()> {
    let setup = client.slurm_setup(false).await?;
    setup.notes.iter().for_each(output::note);
    let folder = std::path::absolute(flags.to.as_ref().unwrap_or(&setup.conf_dir))?;
    let file = folder.join("gres.conf");
    let old = match fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        read => Some(read.with_context(|| format!("cannot read {}", file.display()))?),
    };
    if old.as_deref() != Some(setup.gres_conf.as_bytes()) {
        if folder == setup.conf_dir {
            require_no_jobs(&mut client).await?;
        }
        if let Some(old) = old.filter(|old| !is_ours(&String::from_utf8_lossy(old), &setup.node)) {
            keep_copy(&file, &old, flags)?;
        }
        atomic_write::replace(&file, setup.gres_conf.as_bytes())?;
        output::note(format!("wrote {}; restart slurmd to apply it", file.display()));
    }

    let mut lines = format!("GresTypes=gpu\n{}\nPrologFlags=Alloc\n", setup.node_line);
    for (key, name) in [("Prolog", "prolog"), ("Epilog", "epilog"), ("TaskProlog", "task-prolog")] {
        let file = folder.join("hostler").join(name);
        atomic_write::replace(&file, script(name, &setup, socket)?.as_bytes())?;
        fs::set_permissions(&file, Permissions::from_mode(0o755))
            .with_context(|| format!("cannot make {} executable", file.display()))?;
        lines += &format!("{key}={}\n", file.display());
    }
    // This has the daemon read the new file at once.
    client.slurm_setup(false).await?;
    output::note("slurm.conf needs these lines:");
    output::print(&lines)
}

/// Slurm's indexes would change their meaning under a running job.
async fn require_no_jobs(client: &mut Client) -> anyhow::Result<()> {
    let leases = client.status().await?.leases;
    let mut workloads = leases.iter().filter_map(|lease| lease.workload.as_ref());
    if let Some(job) = workloads.find(|it| it.front_end == FrontEnd::Slurm) {
        bail!(
            "cannot change gres.conf while Slurm's job {job} has devices\n  \
             help: drain the node, and wait for its jobs to end"
        );
    }
    Ok(())
}

fn keep_copy(file: &Path, old: &[u8], flags: &Flags) -> anyhow::Result<()> {
    ensure!(
        flags.replace,
        "{} has lines that Hostler did not write for this node\n  \
         help: add --replace, or merge in the lines of `hostler slurm show` yourself",
        file.display()
    );
    let mut names = (1..).map(|number| file.with_added_extension(format!("{number}.old")));
    let copy = names.find(|it| !it.exists()).context("no name is left for a copy")?;
    atomic_write::replace(&copy, old)?;
    output::note(format!("kept the old file as {}", copy.display()));
    Ok(())
}

/// slurmd passes no arguments and no PATH, and a task prolog has its user's environment.
fn script(name: &str, setup: &SlurmSetup, socket: &Path) -> anyhow::Result<String> {
    let paths = [std::env::current_exe()?, std::path::absolute(socket)?];
    let [hostler, socket] = paths.each_ref().map(|path| path.to_string_lossy());
    let [bin_dir, conf_dir] = [&setup.bin_dir, &setup.conf_dir].map(|it| it.to_string_lossy());
    let mut words = vec![&*hostler, "--socket", &socket, "slurm", name];
    if name == "prolog" {
        words.extend(["--bin-dir", &bin_dir, "--conf-dir", &conf_dir]);
    }
    Ok(format!("#!/bin/sh\n{HEADER}\nexec {} \"$@\"\n", shlex::try_join(words)?))
}
