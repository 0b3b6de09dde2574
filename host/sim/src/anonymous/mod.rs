//! Removes from a recording whatever identifies the machine or its users.

mod addresses;
mod aliases;
mod identity;
mod names;
mod pci;
mod serials;

use aliases::Aliases;
use hostler_core::{Attributes, Device, Value};
use hostler_linux::kernel_log::Record;
use hostler_linux::nvml::Snapshot;
pub use identity::Identity;
use names::{Joined, Names};
use serials::Serials;

use crate::recording::{Bytes, Nvml, Outcome, Recording};

/// How the drivers that do not sign their log lines with their own name start them.
pub const DRIVER_LOG_TAGS: [&str; 2] = ["NVRM:", "[drm"];

/// What became of the serial numbers.
#[derive(Debug, PartialEq, Eq)]
pub struct Replaced {
    pub serials: usize,
    /// Left as they were, because the same few characters occur in other values.
    pub too_short: usize,
}

impl Recording {
    /// `devices` are what the plugins made of the node.
    pub fn anonymise(&mut self, devices: &[Device], identity: &Identity) -> Replaced {
        for (path, bytes) in &mut self.files {
            bytes.iter_mut().for_each(|bytes| pci::blank_serials(path, &mut bytes.0));
        }
        let serials = Serials::of(self, devices);
        let aliases = Aliases::new(&serials.found);
        let described = devices.iter().flat_map(|it| [&it.resource, &it.class, &it.model]);
        let hardware = Vec::from_iter(self.paths().chain(described).map(String::as_str));
        let names = Names::new(identity, &hardware);
        let cleared = |text: &str, joined| aliases.apply(&names.remove(text, joined));
        let text = |text: &str| cleared(text, Joined::InValues);
        let edit = |old: &mut String| *old = cleared(old, Joined::Everywhere);

        self.made_by.iter_mut().for_each(edit);
        self.files.values_mut().flatten().for_each(|bytes| bytes.edit(text));
        for run in &mut self.programs {
            // A replay finds the program by its name, which is the plugin's choice.
            run.command.iter_mut().skip(1).for_each(|it| *it = cleared(it, Joined::Nowhere));
            match &mut run.outcome {
                Outcome::Ended { stdout, stderr, .. } => {
                    for bytes in [stdout, stderr] {
                        bytes.edit(|printed| text(&names::without_running_processes(printed)));
                    }
                }
                Outcome::NotFound(why) | Outcome::Failed(why) => edit(why),
            }
        }
        for line in &mut self.kernel_log {
            if let Some(record) = Record::parse(line) {
                let text =
                    cleared(&names::without_logged_processes(&record.text), Joined::Everywhere);
                *line = Record { text, ..record }.to_string();
            }
        }
        match &mut self.nvml {
            Nvml::Snapshot(snapshot) => clear_snapshot(snapshot, edit),
            Nvml::Absent(why) | Nvml::Failed(why) => edit(why),
        }

        let path = |path: &String| aliases.apply(path);
        self.folders = self.folders.iter().map(path).collect();
        self.heartbeats = self.heartbeats.iter().map(path).collect();
        self.links = self.links.iter().map(|(from, to)| (path(from), path(to))).collect();
        self.nodes = self.nodes.iter().map(|(node, number)| (path(node), *number)).collect();
        let files = std::mem::take(&mut self.files).into_iter();
        self.files = files.map(|(file, bytes)| (path(&file), bytes)).collect();
        Replaced { serials: aliases.count(), too_short: serials.too_short.len() }
    }

    /// The users whose names are in it, as some may be even after [`Self::anonymise`].
    pub fn users_named<'a>(&self, identity: &'a Identity) -> Vec<&'a str> {
        let texts = self.texts();
        let all = Vec::from_iter(texts.iter().chain(self.paths()).map(String::as_str));
        names::users_in(identity, &all)
    }

    fn paths(&self) -> impl Iterator<Item = &String> {
        let keys = self.files.keys().chain(self.links.keys()).chain(self.nodes.keys());
        keys.chain(self.links.values()).chain(&self.folders)
    }

    /// What the files hold, what was said to the programs and by them, the log, and each failure.
    fn texts(&self) -> Vec<String> {
        let lossy = |bytes: &Bytes| String::from_utf8_lossy(&bytes.0).into_owned();
        let mut texts = Vec::from_iter(self.files.values().flatten().map(lossy));
        for run in &self.programs {
            texts.extend(run.command.iter().skip(1).cloned());
            match &run.outcome {
                Outcome::Ended { stdout, stderr, .. } => texts.extend([stdout, stderr].map(lossy)),
                Outcome::NotFound(why) | Outcome::Failed(why) => texts.push(why.clone()),
            }
        }
        texts.extend(self.kernel_log.iter().filter_map(|line| Some(Record::parse(line)?.text)));
        match &self.nvml {
            Nvml::Snapshot(it) => texts.extend(it.failures.iter().map(|it| it.reason.clone())),
            Nvml::Absent(why) | Nvml::Failed(why) => texts.push(why.clone()),
        }
        texts
    }
}

fn clear_snapshot(snapshot: &mut Snapshot, edit: impl Fn(&mut String) + Copy) {
    let clear = |uuid: &mut String, attributes: &mut Attributes| {
        edit(uuid);
        for value in attributes.values_mut() {
            if let Value::Text(text) = value {
                edit(text);
            }
        }
    };
    let Snapshot { driver_version, library_version, gpus, failures } = snapshot;
    library_version.iter_mut().chain([driver_version]).for_each(edit);
    for gpu in gpus {
        edit(&mut gpu.name);
        clear(&mut gpu.uuid, &mut gpu.attributes);
        gpu.instances.iter_mut().for_each(|each| clear(&mut each.uuid, &mut each.attributes));
        // Where it is replayed, their numbers would be those of other processes.
        gpu.processes.iter_mut().for_each(Vec::clear);
    }
    failures.iter_mut().for_each(|failure| edit(&mut failure.reason));
}

fn pattern(source: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(source).expect("the pattern is ours, and the tests use each")
}
