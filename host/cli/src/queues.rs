//! `hostler queues`.

use std::time::Duration;

use hostler_api::{Client, Queue, QueueResource};
use hostler_core::{Amount, span};

use crate::output::{self, or_dash, table};

pub async fn queues(mut client: Client, json: bool) -> anyhow::Result<()> {
    let status = client.status().await?;
    if json {
        return output::json(&status.queues);
    }
    output::note_simulation(&status);
    let all = || status.queues.iter();
    let rules = table(
        ["QUEUE", "PRIORITY", "PREEMPTIBLE", "ORDERING", "PLACEMENT", "MAX TIME", "FOR"],
        all().map(rules),
    )?;
    let heading = ["QUEUE", "RESOURCE", "HELD", "OF NODE", "GUARANTEED", "MAXIMUM", "PER USER"];
    let mut text = format!("{rules}\n{}", table(heading, all().flat_map(amounts))?);
    if all().any(|queue| !queue.accounts.is_empty()) {
        let heading = ["QUEUE", "USER", "RUNNING", "WAITING", "HELD", "RECENT HOURS"];
        text += &format!("\n{}", table(heading, all().flat_map(users))?);
    }
    output::print(&text)
}

fn rules(queue: &Queue) -> [String; 7] {
    let groups = queue.groups.iter().flatten().map(|group| format!("group {group}"));
    let members = Vec::from_iter(queue.users.iter().flatten().cloned().chain(groups));
    let members = match (&queue.users, members.join(", ")) {
        (None, _) => "everybody".into(),
        (_, none) if none.is_empty() => "admins".into(),
        (_, members) => members,
    };
    let time = or_dash(queue.max_time_ms.map(Duration::from_millis).map(span));
    let preemptible = if queue.preemptible { "all jobs" } else { "on request" }.into();
    let Queue { name, ordering, placement, priority, .. } = queue.clone();
    [name, priority.to_string(), preemptible, ordering, placement, time, members]
}

fn amounts(queue: &Queue) -> impl Iterator<Item = [String; 7]> {
    queue.resources.iter().map(|(key, resource)| {
        let QueueResource { held, share, guaranteed, maximum, per_user, .. } = resource;
        let share = or_dash(share.map(|share| format!("{:.0}%", 100.0 * share)));
        let [guaranteed, maximum, per_user] = [*guaranteed, *maximum, *per_user].map(or_dash);
        [queue.name.clone(), key.clone(), held.to_string(), share, guaranteed, maximum, per_user]
    })
}

fn users(queue: &Queue) -> impl Iterator<Item = [String; 6]> {
    queue.accounts.iter().map(|user| {
        let held = Amount(user.held.values().map(|amount| amount.0).sum());
        let hours = user.recent_seconds.values().fold(0.0, |sum, seconds| sum + seconds / 3600.0);
        let (running, waiting) = (user.running.to_string(), user.waiting.to_string());
        let (held, hours) = (held.to_string(), format!("{hours:.1}"));
        [queue.name.clone(), user.user.clone(), running, waiting, held, hours]
    })
}
