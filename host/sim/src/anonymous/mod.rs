//! Takes out of a recording what tells whose machine it was.

mod aliases;
mod names;
mod serials;

use hostler_core::{Attributes, Device, Value};
use hostler_linux::kernel_log::Record;
use hostler_linux::nvml::Snapshot;

use crate::recording::{Bytes, Nvml, Outcome, Recording};
use aliases::Aliases;
use names::Names;
use serials::Serials;

/// What became of the serial numbers.
#[derive(Debug, PartialEq, Eq)]
pub struct Replaced {
    pub serials: usize,
    /// Left as they were, because the same few characters occur in other values.
    pub too_short: usize,
}

impl Recording {
    /// `devices` are what the plugins made of the node, and `host` is its name.
    pub fn anonymise(&mut self, devices: &[Device], host: &str) -> Replaced {
        let serials = Serials::of(self, devices);
        let aliases = Aliases::new(&serials.found);
        let names = Names::new(host, self, devices);
        let text = |text: &str| aliases.apply(&names.remove(text));

        self.files.values_mut().flatten().for_each(|bytes| bytes.edit(text));
        for run in &mut self.programs {
            run.command.iter_mut().for_each(|word| *word = aliases.apply(word));
            match &mut run.outcome {
                Outcome::Ended { stdout, stderr, .. } => {
                    for bytes in [stdout, stderr] {
                        bytes.edit(|printed| text(&names::without_running_processes(printed)));
                    }
                }
                Outcome::NotFound(why) | Outcome::Failed(why) => *why = text(why),
            }
        }
        for line in &mut self.kernel_log {
            if let Some(record) = Record::parse(line) {
                let text = text(&names::without_tagged_processes(&record.text));
                *line = Record { text, ..record }.to_string();
            }
        }
        match &mut self.nvml {
            Nvml::Snapshot(snapshot) => clear_snapshot(snapshot, &aliases),
            Nvml::Absent(why) | Nvml::Failed(why) => *why = text(why),
        }

        let path = |path: &String| aliases.apply(path);
        self.folders = self.folders.iter().map(path).collect();
        self.links = self.links.iter().map(|(from, to)| (path(from), path(to))).collect();
        self.nodes = self.nodes.iter().map(|(node, number)| (path(node), *number)).collect();
        let files = std::mem::take(&mut self.files).into_iter();
        self.files = files.map(|(file, bytes)| (path(&file), bytes)).collect();
        Replaced { serials: aliases.count(), too_short: serials.too_short.len() }
    }

    fn paths(&self) -> impl Iterator<Item = &String> {
        let keys = self.files.keys().chain(self.links.keys()).chain(self.nodes.keys());
        keys.chain(self.links.values()).chain(&self.folders)
    }

    /// What the files hold, the programs printed and the kernel logged.
    fn texts(&self) -> impl Iterator<Item = String> {
        let printed = self.programs.iter().flat_map(|run| match &run.outcome {
            Outcome::Ended { stdout, stderr, .. } => vec![stdout, stderr],
            Outcome::NotFound(_) | Outcome::Failed(_) => Vec::new(),
        });
        let lossy = |bytes: &Bytes| String::from_utf8_lossy(&bytes.0).into_owned();
        let logged = self.kernel_log.iter().filter_map(|line| Some(Record::parse(line)?.text));
        self.files.values().flatten().chain(printed).map(lossy).chain(logged)
    }
}

fn clear_snapshot(snapshot: &mut Snapshot, aliases: &Aliases) {
    let clear = |uuid: &mut String, attributes: &mut Attributes| {
        *uuid = aliases.apply(uuid);
        for value in attributes.values_mut() {
            if let Value::Text(text) = value {
                *text = aliases.apply(text);
            }
        }
    };
    for gpu in &mut snapshot.gpus {
        clear(&mut gpu.uuid, &mut gpu.attributes);
        gpu.instances.iter_mut().for_each(|each| clear(&mut each.uuid, &mut each.attributes));
        // Where it is replayed, their numbers would be those of other processes.
        gpu.processes.iter_mut().for_each(Vec::clear);
    }
    snapshot.failures.iter_mut().for_each(|each| each.reason = aliases.apply(&each.reason));
}

fn pattern(source: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(source).expect("the pattern is ours, and the tests use each")
}
