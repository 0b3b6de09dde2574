//! The configuration keys that the manual shows, against its reference. A unit test of the daemon
//! holds that reference to the code.

use super::pages;

const REFERENCE: &str = include_str!("../../../docs/reference/configuration.md");

/// These begin as keys do, but belong to the kernel, to Hadoop or to NVIDIA's device plugin.
const FOREIGN: &[&str] = &[
    "devices.deny",
    "yarn.admin",
    "yarn.io/",
    "yarn.nodemanager",
    "yarn.resource-types",
    "yarn.scheduler",
    "sharing.timeSlicing",
];

struct Keys(Vec<Vec<&'static str>>);

impl Keys {
    fn documented() -> Self {
        let section = REFERENCE.split("\n## ").find(|it| it.starts_with("Keys\n")).unwrap();
        let keys = section.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        Self(keys.map(|key| key.split('.').collect()).collect())
    }

    fn has_table(&self, name: &str) -> bool {
        self.0.iter().any(|key| key.len() > 1 && key[0] == name)
    }

    /// Whether the path leads to a key, to a table of keys, or into a key's value.
    fn has(&self, path: &[&str]) -> bool {
        let matches = |(known, shown): (&&str, &&str)| *known == "NAME" || known == shown;
        self.0.iter().any(|key| key.iter().zip(path).all(matches))
    }
}

fn paths(table: &toml::Table) -> Vec<Vec<&str>> {
    let mut all = Vec::new();
    for (name, value) in table {
        all.push(vec![name.as_str()]);
        let inner = value.as_table().map(paths).unwrap_or_default();
        all.extend(inner.into_iter().map(|path| [vec![name.as_str()], path].concat()));
    }
    all
}

#[test]
fn every_key_that_is_shown_exists() {
    let keys = Keys::documented();
    assert!(keys.has(&["queues", "lab", "users"]) && !keys.has(&["queues", "lab", "user"]));
    let (mut checked, mut unknown) = (0, Vec::new());
    for page in pages::all() {
        let mut check = |path: &[&str]| {
            checked += 1;
            if !keys.has(path) {
                unknown.push(format!("{}: {}", page.path.display(), path.join(".")));
            }
        };
        for span in &page.spans {
            let name = span.trim_start_matches('[').split([' ', '=', ']']).next().unwrap();
            let path = Vec::from_iter(name.split('.'));
            let is_file = matches!(path[..], [_, "h" | "rs" | "conf"]);
            let is_foreign = FOREIGN.iter().any(|it| name.starts_with(it));
            if keys.has_table(path[0]) && !is_file && !is_foreign {
                check(&path);
            }
        }
        for (_, text) in page.blocks.iter().filter(|(language, _)| language == "toml") {
            let table: toml::Table = text.parse().unwrap_or_else(|e| panic!("{text}\n{e}"));
            // A plugin's manifest and a simulated node are TOML too.
            if table.keys().any(|name| keys.has(&[name])) {
                paths(&table).iter().for_each(|path| check(path));
            }
        }
    }
    assert!(checked > 200 && unknown.is_empty(), "of {checked} keys: {unknown:#?}");
}
