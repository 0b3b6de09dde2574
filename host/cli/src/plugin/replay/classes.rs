//! Says which classes of a trace's tasks are preemptible, and which go first.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{bail, ensure};
use clap::Args;
use hostler_core::{Queue, Queues, and_list, printable};

use super::trace::{TaskKind, Trace};

/// An error names this many of a trace's classes.
const MAX_NAMED: usize = 20;

#[derive(Args)]
#[group(skip)]
pub struct ClassFlags {
    /// Make the tasks of these classes preemptible. A task's class is its qos, its QOS or partition
    /// in Slurm, or its queue in Hostler
    #[arg(long, value_name = "CLASS", value_delimiter = ',', value_parser = class)]
    preemptible: Vec<String>,
    /// Put a class in a queue of its own with this priority, like BE=-1. The default queue has 0
    #[arg(long, value_name = "CLASS=N", value_delimiter = ',', value_parser = priority)]
    priority: Vec<(String, i32)>,
    /// Let a preempted task resume where it stopped [default: it starts over]
    #[arg(long)]
    pub checkpoint: bool,
}

fn class(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() { Err("give the name of a class") } else { Ok(name.into()) }
}

fn priority(text: &str) -> Result<(String, i32), &'static str> {
    let parts = text.rsplit_once('=');
    let parsed = parts.and_then(|(name, it)| class(name).ok().zip(it.trim().parse().ok()));
    parsed.ok_or("give a class and a whole number, like BE=-1")
}

impl ClassFlags {
    /// Refuses a class that no task has, since a misspelt one would silently change nothing.
    pub fn check(&self, trace: &Trace) -> anyhow::Result<()> {
        let mut ranked = BTreeSet::new();
        for (class, _) in &self.priority {
            ensure!(ranked.insert(class), "--priority names {class:?} twice");
        }
        let known = BTreeSet::from_iter(trace.kinds.iter().filter_map(|kind| kind.class.as_ref()));
        match self.preemptible.iter().chain(ranked).find(|class| !known.contains(class)) {
            None => Ok(()),
            Some(_) if trace.tasks.is_empty() => Ok(()),
            Some(class) if known.is_empty() => bail!(
                "it has no class {class:?}, nor any other\n  help: classes are in the column qos \
                 of a CSV file, and in QOS or Partition of sacct's output"
            ),
            Some(class) => {
                let rest = known.len().saturating_sub(MAX_NAMED);
                let named = known.iter().take(MAX_NAMED).map(|it| printable(it).to_string());
                let known = and_list(named.chain((rest > 0).then(|| format!("{rest} more"))));
                bail!("it has no class {class:?}, only {known}")
            }
        }
    }

    pub fn is_preemptible(&self, task: &TaskKind) -> bool {
        task.preemptible || task.class.as_ref().is_some_and(|it| self.preemptible.contains(it))
    }

    pub fn has_priorities(&self) -> bool {
        !self.priority.is_empty()
    }

    /// The queue of a task whose class has a priority.
    pub fn queue_of<'a>(&self, task: &'a TaskKind) -> Option<&'a str> {
        task.class.as_deref().filter(|class| self.priority.iter().any(|it| it.0 == *class))
    }

    /// The queues as they would be with each priority in the table `[queues.CLASS]`.
    pub fn queues(&self, configured: Queues) -> Queues {
        if !self.has_priorities() {
            return configured;
        }
        let mut all = BTreeMap::from_iter(configured.iter().map(|it| (&*it.name, it.clone())));
        for (class, priority) in &self.priority {
            let new = || Queue { name: class.as_str().into(), ..Default::default() };
            all.entry(class).or_insert_with(new).priority = *priority;
        }
        let mut queues = Queues::new(all.into_values(), configured.half_life, configured.patience);
        queues.preemption = configured.preemption;
        queues.with_grace(configured.grace)
    }
}
