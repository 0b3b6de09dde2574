//! The keys of `[plugins.NAME]` that let a file run, and how they change from version to version.

use hostler_sandbox::{Manifest, PluginConfig, Source};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Permit {
    pub grant: Vec<String>,
    pub pins: Vec<String>,
    pub replace_bundled: bool,
}

impl Permit {
    pub fn of(config: &PluginConfig) -> Self {
        let (grant, pins) = (config.grant.clone(), config.sha256.clone());
        Self { grant, pins, replace_bundled: config.replace_bundled }
    }

    /// Adds what a version needs. Nothing is taken away, so that the version which runs now is
    /// still allowed if this one fails.
    pub fn admitting(&self, source: &Source, only_pinned: bool) -> Self {
        let mut permit = self.clone();
        if source.is_bundled() {
            return permit;
        }
        permit.cover(source.manifest());
        let is_pinned = self.pins.iter().any(|pin| pin.eq_ignore_ascii_case(source.digest()));
        if !is_pinned && (only_pinned || !self.pins.is_empty()) {
            permit.pins.push(source.digest().into());
        }
        permit.replace_bundled |= hostler_sandbox::is_reserved(&source.manifest().name);
        permit
    }

    /// Takes away the entries that only the `old` versions asked for, so that no file which is
    /// copied into the folder later can use them.
    pub fn after_upgrade<'a>(
        &self,
        old: impl IntoIterator<Item = &'a Manifest>,
        new: &Manifest,
    ) -> Self {
        let old = Vec::from_iter(old.into_iter().flat_map(|it| it.capabilities.requests()));
        let mut permit = self.clone();
        permit.grant.retain(|entry| !old.contains(entry) || covers_any(entry, new));
        permit
    }

    /// Takes away what was added since `source` ran with the `earlier` permit. What the operator has
    /// taken away since then comes back only if `source` needs it.
    pub fn after_rollback(&self, earlier: &Self, source: &Source) -> Self {
        let mut permit = self.clone();
        permit.grant.retain(|entry| earlier.grant.contains(entry));
        permit.pins.retain(|pin| earlier.pins.contains(pin));
        permit.replace_bundled &= earlier.replace_bundled;
        let mut permit = permit.admitting(source, !self.pins.is_empty());
        // An empty list would allow every file.
        if permit.pins.is_empty() {
            permit.pins.clone_from(&self.pins);
        }
        permit
    }

    /// The entries that cover a request without spelling it out, and so cover later versions' too.
    pub fn broad_entries(&self, manifest: &Manifest) -> Vec<&str> {
        let requests = manifest.capabilities.requests();
        // A command without arguments is spelt like the entry that allows its program any.
        let is_program = |entry: &str| {
            manifest
                .capabilities
                .run
                .values()
                .any(|it| entry.strip_prefix("run:") == Some(it.path()))
        };
        let is_broad = |entry: &&str| !requests.iter().any(|it| it == entry) || is_program(entry);
        let entries = self.grant.iter().map(String::as_str);
        entries.filter(is_broad).filter(|entry| covers_any(entry, manifest)).collect()
    }

    fn cover(&mut self, manifest: &Manifest) {
        for request in manifest.capabilities.ungranted(&self.grant) {
            if !self.grant.contains(&request) {
                self.grant.push(request);
            }
        }
    }
}

fn covers_any(entry: &str, manifest: &Manifest) -> bool {
    let capabilities = &manifest.capabilities;
    capabilities.ungranted(&[entry.into()]).len() < capabilities.requests().len()
}

#[cfg(test)]
pub(super) mod tests {
    use wasm_encoder::{CustomSection, Section};

    use super::*;

    /// A version of the plugin `acme`, with these lines under `[capabilities]`.
    pub fn acme(version: &str, capabilities: &str) -> Source {
        exporting("ordering", version, capabilities)
    }

    pub fn exporting(interface: &str, version: &str, capabilities: &str) -> Source {
        let name = format!("hostler:plugin/{interface}@1.0.0");
        // An export section with one instance of that name. Nothing here is ever compiled.
        let export = [&[1, 0, name.len() as u8], name.as_bytes(), &[5, 0, 0]].concat();
        let mut bytes = [&b"\0asm\x0d\0\x01\0"[..], &[11, export.len() as u8], &export].concat();
        let manifest =
            format!("name = 'acme'\nversion = '{version}'\n[capabilities]\n{capabilities}");
        CustomSection { name: "hostler-manifest".into(), data: manifest.as_bytes().into() }
            .append_to(&mut bytes);
        Source::from_bytes(bytes).unwrap()
    }

    pub fn granting(entries: &[&str]) -> Permit {
        Permit { grant: entries.iter().map(|it| it.to_string()).collect(), ..Default::default() }
    }

    #[test]
    fn upgrade_adds_what_is_missing_and_then_drops_what_only_the_old_version_used() {
        let old = acme("1", "nvml = true\nrun.x = ['/bin/x']");
        let new = acme("2", "judge = true\nnodes = ['/dev/a']\nrun.x = ['/bin/x', '-v']");
        let before = granting(&["nvml", "nodes", "run:/bin/x", "mig"]);
        let during = before.admitting(&new, false);
        assert_eq!(during, granting(&["nvml", "nodes", "run:/bin/x", "mig", "judge"]));
        let after = during.after_upgrade([old.manifest()], new.manifest());
        assert_eq!(after, granting(&["nodes", "run:/bin/x", "mig", "judge"]));
        assert_eq!(after.broad_entries(new.manifest()), ["nodes", "run:/bin/x"]);
    }

    #[test]
    fn entry_for_a_command_without_arguments_is_broad() {
        let plugin = acme("1", "run.x = ['/bin/x']\nrun.y = ['/bin/y', '-v']");
        let permit = Permit::default().admitting(&plugin, false);
        assert_eq!(permit.broad_entries(plugin.manifest()), ["run:/bin/x"]);
    }

    #[test]
    fn rollback_does_not_bring_back_a_broad_entry_that_the_operator_has_narrowed() {
        let old = acme("1", "nodes = ['/dev/a']");
        let now = granting(&["nodes:/dev/b", "judge"]);
        assert_eq!(now.after_rollback(&granting(&["nodes"]), &old), granting(&["nodes:/dev/a"]));
    }

    #[test]
    fn rollback_never_turns_pinning_off_or_on() {
        let (old, unpinned) = (acme("1", ""), Permit::default());
        let pinned = Permit { pins: vec!["new".into()], ..Default::default() };
        assert_eq!(pinned.after_rollback(&unpinned, &old).pins, [old.digest()]);
        assert_eq!(unpinned.after_rollback(&pinned, &old), unpinned);
        let bundled = Source::bundled(hostler_sandbox::bundled("fifo").unwrap()).unwrap();
        assert_eq!(pinned.after_rollback(&unpinned, &bundled), pinned);
    }
}
