//! The flags of the commands that run plugins without a daemon.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::{ArgGroup, Args};
use hostler_daemon::{Options, Workbench};
use hostler_sandbox::{LoadError, Plugin, Source};
use hostler_sim::Node;

/// The group of the flags that make the node a simulated one.
pub const SIMULATED: &str = "simulated";

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new(SIMULATED).multiple(true))]
pub struct Flags {
    /// Simulate the hardware: a built-in node like dgx1-v100, a file saved from `nvidia-smi topo
    /// -m`, a folder that holds a sys/ tree, or a file from `hostler capture`
    #[arg(long, value_name = "NODE", group = SIMULATED)]
    simulate: Option<OsString>,
    /// Let plugins run the programs in the simulated folder's bin/, as you and outside the sandbox
    #[arg(long, requires = SIMULATED)]
    run_programs: bool,
    /// The configuration file with the plugins' settings, limits and grants [default: the daemon's]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Grant everything that the plugin asks for, for this run only; its programs then run as you
    #[arg(long)]
    grant: bool,
}

impl Flags {
    pub fn open(&self) -> anyhow::Result<Workbench> {
        let (config, simulate) = (self.config.clone(), self.simulate.clone());
        let run_programs = self.run_programs;
        Ok(Workbench::open(&Options { config, simulate, run_programs, ..Options::default() })?)
    }

    /// Reads the node of `--simulate`, or else `otherwise`.
    pub fn simulated(&self, otherwise: Option<PathBuf>) -> anyhow::Result<Node> {
        let name = self.simulate.clone().or(otherwise.map(OsString::from));
        let help = "add a line like `node dgx1-v100`, or give --simulate";
        let mut node =
            Node::parse(&name.ok_or_else(|| anyhow!("no node is named\n  help: {help}"))?)?;
        if self.run_programs {
            node.allow_programs();
        }
        Ok(node)
    }

    /// The simulated node's name, if the hardware is not real.
    pub fn simulation(&self) -> Option<String> {
        self.simulate.as_ref().map(|node| node.to_string_lossy().into())
    }

    /// Loads the `source` that was read from `file`.
    pub fn load(&self, bench: &Workbench, file: &Path, source: Source) -> anyhow::Result<Plugin> {
        bench.load(source, self.grant).map_err(|error| match error {
            LoadError::NotGranted { .. } => anyhow!("{error}\n  help: or try it with --grant"),
            _ => anyhow!("cannot use {}: {error}", file.display()),
        })
    }
}
