//! The main file and its drop-ins as one configuration, and the place where each key is set.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use hostler_core::printable;
use hostler_engine::{Error, InvalidSetting, SettingWarning};
use serde::Deserialize;
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use super::drop_ins::{self, DropIn};
use super::source::{MAX_NAMES_SIZE, describe};
use super::{Config, Source, merge};

const MAX_DROP_INS: usize = 256;
const MAX_TOTAL_SIZE: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct ConfigFiles {
    /// Its text is empty if there is no such file.
    pub(crate) main: Source,
    /// The folder of the drop-ins, if the main file can have any.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) drop_ins: Vec<Source>,
}

/// Where a key or a table is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
    pub is_drop_in: bool,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", printable(&self.file.to_string_lossy()), self.line)
    }
}

impl ConfigFiles {
    /// Reads a main file, which may be missing, and its drop-ins. Fails unless they are valid.
    pub fn checked(main: &Path) -> Result<Self, Error> {
        let files = Self::read(Source::read_if_present(main)?)?;
        files.parse().map(|_| files)
    }

    /// A text that has no drop-ins, and whose errors name `path`.
    pub(crate) fn alone(path: &Path, text: &str) -> Self {
        Self::new(Source::new(path, text), None)
    }

    pub(crate) fn new(main: Source, folder: Option<PathBuf>) -> Self {
        Self { main, folder, drop_ins: Vec::new() }
    }

    /// Nobody names a drop-in on a command line, so no command reads one that others could have
    /// written.
    pub(crate) fn read(main: Source) -> Result<Self, Error> {
        let folder = drop_ins::folder_of(&main.path);
        let mut files = Self::new(main, folder);
        for file in files.list()? {
            file.require_protected()?;
            files.add(file.read()?)?;
        }
        Ok(files)
    }

    /// Lists the drop-ins that are in the folder now.
    pub(crate) fn list(&self) -> Result<Vec<DropIn>, Error> {
        self.folder.as_deref().map_or(Ok(Vec::new()), drop_ins::list)
    }

    pub(crate) fn add(&mut self, drop_in: Source) -> Result<(), Error> {
        let size: usize = self.sources().map(|source| source.text.len()).sum();
        if self.drop_ins.len() == MAX_DROP_INS {
            let problem = format!("there may be at most {MAX_DROP_INS} drop-in files");
            return Err(drop_in.error(None, problem));
        }
        if size + drop_in.text.len() > MAX_TOTAL_SIZE {
            return Err(drop_in.error(None, "all files together may have at most 4 MiB"));
        }
        self.drop_ins.push(drop_in);
        Ok(())
    }

    /// The main file comes first.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        std::iter::once(&self.main).chain(&self.drop_ins)
    }

    pub fn main_text(&self) -> &str {
        &self.main.text
    }

    /// Returns the keys of all files. Its paths are as written, so use [`Self::resolve`] on them.
    pub fn merged(&self) -> Result<toml::Table, Error> {
        let document = merge::deserializer(DeValue::Table(self.document()?));
        toml::Table::deserialize(document).map_err(|error| self.main.error(None, error.message()))
    }

    /// Checks the configuration as it would be if `file` held `text`. If `file` is neither the main
    /// file nor one of the drop-ins, it counts as a new drop-in.
    pub fn check_edit(&self, file: &Path, text: &str) -> Result<(), Error> {
        let edited = Source::from_bytes(file, text.as_bytes())?;
        let (main, drop_in) =
            if file == self.main.path { (edited, None) } else { (self.main.clone(), Some(edited)) };
        let mut files = Self::new(main, self.folder.clone());
        let others = self.drop_ins.iter().filter(|source| source.path != file).cloned();
        others.chain(drop_in).try_for_each(|source| files.add(source))?;
        files.parse().map(drop)
    }

    pub(crate) fn parse(&self) -> Result<Config, Error> {
        let document = merge::deserializer(DeValue::Table(self.document()?));
        // Each file has been checked alone, so this fails only if keys of two files clash.
        let mut config: Config = serde_path_to_error::deserialize(document).map_err(|error| {
            let key = Vec::from_iter(error.path().iter().map_while(|segment| match segment {
                Segment::Map { key } => Some(key.as_str()),
                _ => None,
            }));
            self.error_at(&key, None, &describe(&error))
        })?;
        config.check().map_err(|invalid| self.locate(invalid))?;
        let resolved = config.resolve_paths(|key, path| self.resolve(key, path));
        resolved.map_err(|invalid| self.locate(invalid))?;
        Ok(config)
    }

    fn document(&self) -> Result<DeTable<'_>, Error> {
        let (mut merged, mut names_left) = (DeTable::new(), MAX_NAMES_SIZE);
        for source in self.sources() {
            let agree = |key: &[&str], earlier: &DeValue, later: &DeValue| {
                let first = self.first_to_set(key);
                match (self.meaning(first, key, earlier), self.meaning(source, key, later)) {
                    (Some(earlier), Some(later)) => earlier == later,
                    _ => merge::plain(earlier) == merge::plain(later),
                }
            };
            merge::merge(&mut merged, source.document(&mut names_left)?, &[], &agree)
                .map_err(|key| self.conflict(source, &strs(&key)))?;
        }
        Ok(merged)
    }

    fn meaning(&self, source: &Source, key: &[&str], value: &DeValue<'_>) -> Option<Config> {
        let mut config = merge::with_only(key, value)?;
        config.resolve_paths(|_, path| self.resolve_in(source, path)).ok().map(|()| config)
    }

    /// Every user sees why a configuration was refused, so the values are left out.
    fn conflict(&self, later: &Source, key: &[&str]) -> Error {
        let other = self.places(key).first().map(Place::to_string).unwrap_or_default();
        let problem = format!(
            "{} has a different value in {other}\n  \
             help: set it in only one of the files; no file overrides another, and lists are not \
             joined",
            printable(&key.join("."))
        );
        later.error_on(later.outline().line_of(key), problem)
    }

    /// Returns a place for each file that sets this key or has this table, the main file's first.
    pub fn places(&self, key: &[&str]) -> Vec<Place> {
        let place = |source: &Source| Some(self.place(source, source.outline().line_of(key)?));
        self.sources().filter_map(place).collect()
    }

    fn place(&self, source: &Source, line: usize) -> Place {
        Place { file: source.path.clone(), line, is_drop_in: self.is_drop_in(source) }
    }

    fn is_drop_in(&self, source: &Source) -> bool {
        !std::ptr::eq(source, &self.main)
    }

    fn first_to_set(&self, key: &[&str]) -> &Source {
        self.sources().find(|source| source.outline().line_of(key).is_some()).unwrap_or(&self.main)
    }

    /// Resolves the value of `key` against the folder of the file that sets it.
    pub fn resolve(&self, key: &[&str], path: &Path) -> PathBuf {
        if path.is_absolute() { path.into() } else { self.resolve_in(self.first_to_set(key), path) }
    }

    fn resolve_in(&self, source: &Source, path: &Path) -> PathBuf {
        let Some(folder) = self.folder.as_ref().filter(|_| self.is_drop_in(source)) else {
            let file = std::path::absolute(&source.path).unwrap_or_else(|_| source.path.clone());
            return file.with_file_name("").join(path);
        };
        // `..` is the main file's folder, even if `conf.d` is a link or is removed later.
        match (path.strip_prefix(".."), folder.parent()) {
            (Ok(rest), Some(around)) => around.join(rest),
            _ => folder.join(path),
        }
    }

    /// Returns the places of the longest beginning of `key` that any file has.
    fn nearest(&self, key: &[&str], item: Option<&str>) -> Vec<Place> {
        let key = [key, item.as_slice()].concat();
        match self.sources().map(|source| source.outline().follow(&key).0).max() {
            None | Some(0) => Vec::new(),
            Some(depth) => self.places(&key[..depth]),
        }
    }

    pub(crate) fn locate(&self, InvalidSetting { key, item, problem }: InvalidSetting) -> Error {
        let problem = format!("{}: {problem}", printable(&key.join(".")));
        self.error_at(&strs(&key), item.as_deref(), &problem)
    }

    /// A table may be spread over several files, and its mistake may be in any of them.
    fn error_at(&self, key: &[&str], item: Option<&str>, problem: &str) -> Error {
        const MAX_OTHERS: usize = 4;
        let places = self.nearest(key, item);
        let Some((first, others)) = places.split_first() else {
            return self.main.error(None, problem);
        };
        let others = others.iter().take(MAX_OTHERS).map(|it| format!("\n  help: see also {it}"));
        let problem = format!("{problem}{}", String::from_iter(others));
        Source::empty(&first.file).error_on(Some(first.line), problem)
    }

    /// Puts the file and the line before the warning's text.
    pub(crate) fn locate_warning(&self, warning: &SettingWarning) -> String {
        match self.nearest(&strs(&warning.key), warning.item.as_deref()).first() {
            Some(place) => format!("{place}: {warning}"),
            None => warning.to_string(),
        }
    }

    /// Words a warning for the status, which names no place if there is only one file.
    pub(crate) fn note(&self, warning: &SettingWarning) -> String {
        if self.drop_ins.is_empty() { warning.to_string() } else { self.locate_warning(warning) }
    }

    /// Returns the keys whose values differ, or that only one of the configurations sets.
    pub(crate) fn differences(&self, other: &Self) -> BTreeSet<String> {
        let [ours, theirs] = [self, other].map(|files| {
            let mut values = BTreeMap::new();
            flatten("", files.merged().unwrap_or_default(), &mut values);
            values
        });
        let keys = ours.keys().chain(theirs.keys());
        keys.filter(|key| ours.get(*key) != theirs.get(*key)).cloned().collect()
    }
}

fn strs(key: &[String]) -> Vec<&str> {
    key.iter().map(String::as_str).collect()
}

fn flatten(prefix: &str, table: toml::Table, values: &mut BTreeMap<String, toml::Value>) {
    for (name, value) in table {
        match value {
            toml::Value::Table(inner) => flatten(&format!("{prefix}{name}."), inner, values),
            value => drop(values.insert(format!("{prefix}{name}"), value)),
        }
    }
}

#[cfg(test)]
mod tests;
