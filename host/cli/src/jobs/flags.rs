//! The flags that `hostler run` and `hostler submit` share, beside those that ask for devices.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use clap::Args;

use super::name;

#[derive(Args)]
#[group(skip)]
pub struct JobFlags {
    /// The job's name, which every user can see [default: its program and script, like
    /// "python train.py"]
    #[arg(long, value_name = "TEXT", visible_alias = "job-name", value_parser = name::parse)]
    name: Option<String>,
    /// End the job this long after it starts, like 2h or 1:30:00 [default: the queue's limit]
    #[arg(long, value_name = "DURATION", value_parser = hostler_core::duration::parse)]
    pub time: Option<Duration>,
    /// Bind the job to the CPUs near its devices
    #[arg(long)]
    pub bind_cpus: bool,
}

impl JobFlags {
    pub fn name_of(&self, command: &[OsString]) -> String {
        self.name.clone().unwrap_or_else(|| name::default_name(command, Path::is_file))
    }
}
