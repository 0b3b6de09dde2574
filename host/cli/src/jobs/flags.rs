//! The flags that `hostler run` and `hostler submit` share, beside those that ask for devices.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use hostler_core::{RequestSpec, WarningSignal};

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
    /// Go before your own waiting jobs that have a lower number; it never passes other users
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Let the job be ended for more urgent work; in return it may run on devices that are spoken for
    #[arg(long)]
    preemptible: bool,
    /// Get this signal this long before the time limit, and when preempted, like USR1@2m
    #[arg(long, value_name = "SIGNAL@DURATION")]
    signal: Option<WarningSignal>,
    /// Bind the job to the CPUs near its devices
    #[arg(long)]
    pub bind_cpus: bool,
}

impl JobFlags {
    pub fn add_to(&self, spec: RequestSpec) -> RequestSpec {
        let Self { priority, preemptible, signal, .. } = *self;
        RequestSpec { priority, preemptible, signal, ..spec }
    }

    pub fn name_of(&self, command: &[OsString]) -> String {
        self.name.clone().unwrap_or_else(|| name::default_name(command, Path::is_file))
    }
}
