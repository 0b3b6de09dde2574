//! Reads the configuration's rules for plugins, and changes a plugin's permit in the main file.
//!
//! A drop-in file is never changed, because the package or tool that owns it would undo that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hostler_daemon::{ConfigFiles, Place};
use hostler_sandbox::PluginConfig;
use hostler_sandbox::signing::TrustedKeys;
use serde::Deserialize;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::permit::Permit;
use crate::atomic_write::replace;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Rules {
    pub plugin_dir: Option<PathBuf>,
    pub only_pinned_plugins: bool,
    pub trusted_keys: TrustedKeys,
    pub plugins: BTreeMap<String, PluginConfig>,
}

pub struct Configuration {
    pub path: PathBuf,
    pub rules: Rules,
    files: ConfigFiles,
}

/// A key of `[plugins.NAME]` that is to change.
struct Change {
    key: &'static str,
    /// `None` removes the key.
    value: Option<Value>,
    drop_in: Option<Place>,
}

impl Change {
    fn line(&self) -> String {
        match &self.value {
            Some(value) => format!("{} = {value}", self.key),
            None => format!("(no {})", self.key),
        }
    }
}

impl Configuration {
    /// Fails on a mistake anywhere, because the daemon would then take no grant from the file.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let files = ConfigFiles::checked(path)?;
        Ok(Self { path: path.into(), rules: files.merged()?.try_into()?, files })
    }

    pub fn reload(&mut self) -> anyhow::Result<()> {
        *self = Self::read(&self.path)?;
        Ok(())
    }

    pub fn permit(&self, plugin: &str) -> Permit {
        self.rules.plugins.get(plugin).map(Permit::of).unwrap_or_default()
    }

    /// Describes a change for the operator to confirm. It fails if a drop-in file is in the way.
    pub fn preview(&self, plugin: &str, wanted: &Permit) -> anyhow::Result<String> {
        let changes = self.changes(plugin, wanted);
        let by_hand = Vec::from_iter(changes.iter().filter_map(|change| {
            Some(format!("in {}, write: {}", change.drop_in.as_ref()?, change.line()))
        }));
        if !by_hand.is_empty() {
            bail!(
                "nothing was changed: {plugin} needs more than a drop-in file allows it, and \
                 Hostler does not edit those\n  help: {}",
                by_hand.join("\n  help: ")
            );
        }
        if changes.is_empty() {
            return Ok(String::new());
        }
        let lines = Vec::from_iter(changes.iter().map(Change::line)).join("\n  ");
        let file = self.path.display();
        Ok(format!("These lines go under [plugins.{plugin}] in {file}:\n  {lines}\n"))
    }

    /// Reads the files again, and fails if somebody has changed the permit since they were read.
    pub fn require_unchanged(&mut self, plugin: &str) -> anyhow::Result<()> {
        let before = (self.permit(plugin), self.rules.trusted_keys.clone());
        self.reload()?;
        ensure!(
            before == (self.permit(plugin), self.rules.trusted_keys.clone()),
            "nothing was changed: the rules for {plugin} were edited meanwhile; try again"
        );
        Ok(())
    }

    /// Makes the main file say `wanted`. Returns a sentence for each key that a drop-in file holds.
    pub fn save(&mut self, plugin: &str, wanted: &Permit) -> anyhow::Result<Vec<String>> {
        let mut document: DocumentMut = self.files.main_text().parse()?;
        let (before, mut held) = (document.to_string(), Vec::new());
        for Change { key, value, drop_in } in self.changes(plugin, wanted) {
            match value {
                None => unset(&mut document, plugin, key),
                Some(_) if drop_in.is_some() => {}
                Some(value) => {
                    let table = table_of(&mut document, plugin);
                    set(table.with_context(|| format!("plugins.{plugin} is no table"))?, key, value)
                }
            }
            held.extend(
                drop_in.map(|place| format!("plugins.{plugin}.{key} stays as set in {place}")),
            );
        }
        let text = document.to_string();
        if text != before {
            // The daemon takes an empty file for one that is half written.
            let text = if text.trim().is_empty() { "# No settings.\n" } else { &text };
            self.files.check_edit(&self.path, text)?;
            // If the path is a symbolic link, its target is replaced and the link stays.
            let file = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
            replace(&file, text.as_bytes())?;
            self.reload()?;
        }
        Ok(held)
    }

    fn changes(&self, plugin: &str, wanted: &Permit) -> Vec<Change> {
        let now = self.permit(plugin);
        let list = |items: &[String]| (!items.is_empty()).then(|| Array::from_iter(items).into());
        let replaces = wanted.replace_bundled.then(|| true.into());
        let keys = [
            ("grant", now.grant != wanted.grant, list(&wanted.grant)),
            ("sha256", now.pins != wanted.pins, list(&wanted.pins)),
            ("replace-bundled", now.replace_bundled != wanted.replace_bundled, replaces),
        ];
        let change = |(key, _, value)| {
            let places = self.files.places(&["plugins", plugin, key]);
            Change { key, value, drop_in: places.into_iter().find(|place| place.is_drop_in) }
        };
        keys.into_iter().filter(|(_, differs, _)| *differs).map(change).collect()
    }
}

fn table_of<'a>(document: &'a mut DocumentMut, plugin: &str) -> Option<&'a mut dyn TableLike> {
    let mut table: &mut dyn TableLike = document.as_table_mut();
    let mut inline = false;
    for name in ["plugins", plugin] {
        let mut new = Table::new();
        new.set_implicit(true);
        let new =
            if inline { Item::Value(new.into_inline_table().into()) } else { Item::Table(new) };
        let item = table.entry(name).or_insert(new);
        inline = item.is_inline_table();
        table = item.as_table_like_mut()?;
    }
    Some(table)
}

/// A value is changed in place, so that the comments around and inside it stay.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    let has = |list: &Array, item: &Value| list.iter().any(|it| it.as_str() == item.as_str());
    match (table.get_mut(key).and_then(Item::as_value_mut), &value) {
        (Some(Value::Array(old)), Value::Array(new)) => {
            old.retain(|item| has(new, item));
            let added = Vec::from_iter(new.iter().filter(|item| !has(old, item)));
            old.extend(added.into_iter().filter_map(Value::as_str));
            // An item that has become the first still has the space that followed a comma.
            if let Some(first) = old.get_mut(0)
                && first.decor().prefix().and_then(|it| it.as_str()) == Some(" ")
            {
                first.decor_mut().set_prefix("");
            }
        }
        (Some(old), _) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        (None, _) => drop(table.insert(key, Item::Value(value))),
    }
}

fn unset(document: &mut DocumentMut, plugin: &str, key: &str) {
    let Some(plugins) = document.get_mut("plugins").and_then(Item::as_table_like_mut) else {
        return;
    };
    let Some(table) = plugins.get_mut(plugin).and_then(Item::as_table_like_mut) else { return };
    if table.remove(key).is_some() && table.is_empty() {
        plugins.remove(plugin);
    }
}
