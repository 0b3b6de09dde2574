//! The fence's part of `hostler status`.

use hostler_api::{Denial, Status};
use hostler_core::and_list;

use crate::show::since;

const USERS_SHOWN: usize = 10;
const DEVICES_NAMED: usize = 3;

pub fn standing(status: &Status) -> Vec<String> {
    let mode = status.fence.mode;
    let lines = status.fence.cgroups.iter().map(|fenced| match &fenced.error {
        None => format!("fence: {mode}, on {}", fenced.cgroup),
        Some(error) => format!("fence: {mode}, but not on {}: {error}", fenced.cgroup),
    });
    lines.collect()
}

pub fn denials(status: &Status) -> Vec<String> {
    let all = &status.fence.denials;
    let shown = &all[..all.len().min(USERS_SHOWN)];
    let mut lines = Vec::new();
    for denial in shown {
        lines.push(sentence(status, denial));
        lines.push(format!("  instead: {}", denial.instead));
    }
    match all.len() - shown.len() + status.fence.unlisted {
        0 => {}
        more => lines.push(format!("and {more} more; --json lists {} in all", all.len())),
    }
    if !shown.is_empty() {
        lines.push("For tmux or a notebook there is `hostler reserve`.".into());
        lines.push("A monitor that only opens devices, like nvidia-smi, counts too.".into());
    }
    lines
}

fn sentence(status: &Status, denial: &Denial) -> String {
    let Denial { user, count, .. } = denial;
    let verb = if denial.enforced { "was" } else { "would have been" };
    let tried = Vec::from_iter(status.devices.iter().filter(|d| denial.devices.contains(&d.id)));
    let devices = match tried.len() {
        0 => "a device that is no longer listed".into(),
        1..=DEVICES_NAMED => and_list(tried.iter().map(|device| &device.label)),
        many => format!("{many} devices"),
    };
    let times = if *count == 1 { "1 try,".into() } else { format!("{count} tries, the last") };
    let process = denial.pid.zip(denial.program.as_ref());
    let process = process.map(|(pid, name)| format!(" ({name}, pid {pid})")).unwrap_or_default();
    format!("{user} {verb} denied {devices}: {times} {} ago{process}", since(denial.last))
}
