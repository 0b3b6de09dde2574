//! `hostler devices` and `leases`.

use std::time::SystemTime;

use clap::Args;
use clap::builder::PossibleValuesParser;
use hostler_api::{Client, Device, Lease, Status};
use hostler_core::LeaseState;

use crate::describe::{faults, health, since, terms, when};
use crate::output::{self, counted, joined_or_dash, lines, note, or_dash, table};
use crate::planned;

/// The state that is shown for an active lease which does not use its devices.
const IDLE: &str = "idle";

#[derive(Args)]
pub struct LeaseFlags {
    /// List only the leases of these users, by name or uid; repeat it or use commas
    #[arg(long, short, value_delimiter = ',')]
    user: Vec<String>,
    /// List only the leases in these states; repeat it or use commas
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(LeaseState::ALL.iter().map(|it| it.word()).chain([IDLE])))]
    state: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl LeaseFlags {
    fn has_user(&self, name: &str, uid: u32) -> bool {
        self.user.is_empty() || self.user.iter().any(|it| it == name || it.parse() == Ok(uid))
    }

    fn has_state(&self, state: &str) -> bool {
        self.state.is_empty() || self.state.iter().any(|it| it == state)
    }

    fn selects(&self, lease: &Lease) -> bool {
        self.has_user(&lease.user, lease.uid)
            && (self.has_state(lease.state.word())
                || (lease.idle.is_some() && self.has_state(IDLE)))
    }
}

pub async fn devices(mut client: Client, json: bool) -> anyhow::Result<()> {
    let status = client.status().await?;
    if status.devices.is_empty() {
        note("this node has no devices");
        status.notes.iter().flat_map(|it| it.lines()).for_each(note);
    }
    if json {
        return output::json(&status.devices);
    }
    let row = |device: &Device| {
        let Device { label, resource, model, pci, id, .. } = device.clone();
        [label, resource, model, or_dash(pci), health(device).into(), id.to_string()]
    };
    let rows = status.devices.iter().map(row);
    let list = table(["DEVICE", "RESOURCE", "MODEL", "PCI", "HEALTH", "ID"], rows)?;
    print_list(&status, &(list + &lines(faults(&status))))
}

pub async fn leases(mut client: Client, flags: LeaseFlags) -> anyhow::Result<()> {
    let status = client.status().await?;
    let leases = Vec::from_iter(status.leases.iter().filter(|lease| flags.selects(lease)));
    if flags.json {
        return output::json(&leases);
    }
    let row = |lease: &Lease| {
        let label = |id| planned::label(&status, id);
        let label = |id| match (lease.shares.get(id), lease.memory_caps.get(id)) {
            (Some(share), Some(cap)) => format!("{} ({share}, {})", label(id), cap.word()),
            _ => label(id),
        };
        let marked = |id| match lease.idle.is_none() && lease.idle_devices.contains_key(id) {
            true => format!("{} ({IDLE})", label(id)),
            false => label(id),
        };
        let devices = match lease.granted {
            Some(_) => joined_or_dash(lease.devices.iter().map(marked), ", "),
            None if let Some(booking) = &lease.booking => {
                let booked = |id| match booking.shares.get(id) {
                    Some(share) => format!("{} ({share})", label(id)),
                    None => label(id),
                };
                joined_or_dash(booking.devices.iter().map(booked), ", ")
            }
            None => format!("wants {}", lease.wants),
        };
        let mut why = match &lease.workload {
            Some(workload) => format!("for {workload}: {}", lease.reason),
            None => lease.reason.clone(),
        };
        // A lease's place in the queue no longer matters once it has its devices.
        let terms = match lease.state {
            LeaseState::Waiting => terms(lease.preemptible, lease.priority, lease.front),
            _ => terms(lease.preemptible, 0, false),
        };
        if !terms.is_empty() {
            why = format!("({}) {why}", terms.join(", "));
        }
        [
            lease.id.to_string(),
            if lease.idle.is_some() { IDLE.into() } else { lease.state.to_string() },
            lease.user.clone(),
            or_dash(lease.job_name.as_ref()),
            lease.queue.clone(),
            if lease.reservation { "reserved".into() } else { or_dash(lease.pid) },
            lease.isolation.to_string(),
            match lease.state {
                LeaseState::Booked => "-".into(),
                _ => since(lease.granted.unwrap_or(lease.created)),
            },
            or_dash(lease.estimated_start.or(booked_start(lease)).map(when)),
            devices,
            why,
        ]
    };
    let heading = [
        "LEASE",
        "STATE",
        "USER",
        "JOB",
        "QUEUE",
        "PID",
        "ISOLATION",
        "FOR",
        "STARTS",
        "DEVICES",
        "WHY",
    ];
    print_list(&status, &table(heading, leases.into_iter().map(row))?)?;
    let backlog = status.backlog.iter().filter(|it| flags.has_user(&it.user, it.uid));
    let unleased = backlog.map(|it| (it.waiting + it.held) as usize).sum();
    if unleased > 0 && flags.has_state(LeaseState::Waiting.word()) {
        let jobs = counted(unleased, "submitted job");
        note(format!("this list leaves out {jobs} without a lease; see `hostler jobs --all`"));
    }
    Ok(())
}

fn booked_start(lease: &Lease) -> Option<SystemTime> {
    if lease.state == LeaseState::Booked { lease.booking.as_ref().map(|it| it.start) } else { None }
}

fn print_list(status: &Status, list: &str) -> anyhow::Result<()> {
    let mark = status.simulation.iter().map(|node| format!("simulated node: {node}"));
    output::print(&(lines(mark) + list))
}
