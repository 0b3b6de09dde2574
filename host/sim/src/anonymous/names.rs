//! Replaces the names of the host and of processes, which say who ran what.

use std::sync::LazyLock;

use hostler_core::Device;
use regex_lite::{Captures, Regex};

use super::pattern;
use crate::recording::Recording;

const HOST: &str = "host";
const PROCESS: &str = "process";

/// Each has three groups: what comes before a name, the name, and what comes after.
static LABELLED: LazyLock<[(Regex, &str); 4]> = LazyLock::new(|| {
    [
        (r"(\bpid[=:] ?[^,\s]*,? +name=)([^,\n]*)()", PROCESS),
        (r"(\b(?:process|thread|task)[ :=]+)((?:[^:\n]|:\S){1,40}?)(,? \(?pid[ :=]+\d)", PROCESS),
        (r#"(\b(?:comm|cmdline|process[ _]?name)"?[ \t]*[:=>][ \t]*"?)([^,"<\n]+)()"#, PROCESS),
        (r#"(\bhost[ _]?name"?[ \t]*[:=>][ \t]*"?)([\w.-]+)()"#, HOST),
    ]
    .map(|(source, alias)| (pattern(&format!("(?i){source}")), alias))
});

/// The host's name, with its domain and without.
pub(super) struct Names(Vec<String>);

impl Names {
    pub fn new(host: &str, recording: &Recording, devices: &[Device]) -> Self {
        // A host may be called `gpu` or `nvidia`. That gives nothing away, and plugins need the word.
        let is_hardware = |name: &str| {
            let described = devices.iter().flat_map(|d| [&d.resource, &d.class, &d.model]);
            recording.paths().chain(described).any(|text| words(text, name).next().is_some())
        };
        let names = [host, host.split('.').next().unwrap_or_default()].into_iter();
        let names = names.filter(|name| name.contains(char::is_alphabetic) && !is_hardware(name));
        Self(names.map(String::from).collect())
    }

    pub fn remove(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (labelled, alias) in &*LABELLED {
            let rename = |found: &Captures| {
                let name = if &found[2] == "<unknown>" { &found[2] } else { alias };
                [&found[1], name, &found[3]].concat()
            };
            text = labelled.replace_all(&text, rename).into_owned();
        }
        for name in &self.0 {
            for at in Vec::from_iter(words(&text, name)).into_iter().rev() {
                text.replace_range(at..at + name.len(), HOST);
            }
        }
        text
    }
}

/// Where `word` occurs in `text`, in any case, other than inside a longer word.
fn words(text: &str, word: &str) -> impl Iterator<Item = usize> {
    let (lower, sought) = (text.to_ascii_lowercase(), word.to_ascii_lowercase());
    let places = Vec::from_iter(lower.match_indices(&sought).map(|(at, _)| at));
    places.into_iter().filter(move |&at| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
    })
}

/// The kernel also writes a process as `name[pid]`.
pub(super) fn without_tagged_processes(logged: &str) -> String {
    static TAGGED: LazyLock<Regex> = LazyLock::new(|| pattern(r"[^\s\[(]+( ?\[\d{3,}\])"));
    TAGGED.replace_all(logged, format!("{PROCESS}$1")).into_owned()
}

/// A vendor's table labels nothing, but has a process's name on the same line as its number.
pub(super) fn without_running_processes(printed: &str) -> String {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| pattern(r#"[^\s,|"=<>]+"#));
    let name_of = |pid: &str| {
        let process = procfs::process::Process::new(pid.parse().ok()?).ok()?;
        // The kernel's own threads, which have no command line, are often named after drivers.
        process.cmdline().ok()?.first()?;
        Some(process.stat().ok()?.comm).filter(|name| !name.is_empty())
    };
    let clear = |line: &str| {
        let names =
            Vec::from_iter(FIELD.find_iter(line).filter_map(|field| name_of(field.as_str())));
        let rename = |field: &Captures| {
            // The kernel keeps only the first 15 bytes of a name.
            let file = field[0].rsplit('/').next().unwrap_or_default();
            let start = &file[..file.floor_char_boundary(15)];
            if names.iter().any(|name| name == start) { PROCESS } else { &field[0] }.to_owned()
        };
        FIELD.replace_all(line, rename).into_owned()
    };
    printed.split_inclusive('\n').map(clear).collect()
}
