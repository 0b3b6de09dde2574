//! `hostler unfence`, for a fence whose daemon will not start or whose store is gone.

use clap::Args;

use crate::output::note;

#[derive(Args)]
pub struct Flags {
    /// Paths below the root of cgroup v2
    #[arg(value_name = "CGROUP", default_value = "user.slice")]
    cgroups: Vec<String>,
}

pub fn unfence(flags: &Flags) -> anyhow::Result<()> {
    for cgroup in &flags.cgroups {
        note(match hostler_linux::Fence::lift_any(cgroup)? {
            true => {
                format!("{cgroup} is no longer fenced; a daemon that wants it fenced does so again")
            }
            false => format!("{cgroup} has no fence"),
        });
    }
    Ok(())
}
