//! A built component does not notice when a type, a parameter or a world is renamed. The sources of
//! plugins in every language do.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const EXPORTED: [&str; 4] = ["discovery", "health", "placement", "ordering"];

fn text(folder: &str) -> String {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    let files = files.map(|file| file.unwrap().path());
    let files = files.filter(|file| file.extension().is_some_and(|end| end == "wit"));
    files.map(|file| fs::read_to_string(file).unwrap()).collect()
}

/// Each item with the interface or world that it is in, without comments.
fn declarations(wit: &str) -> BTreeSet<(String, String)> {
    let words = wit.lines().flat_map(|line| line.split("//").next().unwrap().split_whitespace());
    let (mut all, mut owner, mut item) = (BTreeSet::new(), String::new(), String::new());
    let mut depth = 0;
    for character in Vec::from_iter(words).join(" ").chars() {
        item.push(character);
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (character, depth) {
            ('{', 1) => owner = item.trim_matches([' ', '{']).into(),
            (';' | '}', 1) => _ = all.insert((owner.clone(), item.trim().to_owned())),
            (';' | '}', 0) => {}
            _ => continue,
        }
        item.clear();
    }
    all.retain(|(_, item)| !item.starts_with("use "));
    all
}

/// What was changed or removed, and what a released plugin would now have to export.
fn breaks(wit: &str) -> Vec<(String, String)> {
    let (then, now) = (declarations(&text("../wit")), declarations(wit));
    let is_owed = |(owner, item): &&(String, String)| {
        let exported = EXPORTED.iter().any(|name| *owner == format!("interface {name}"));
        let released = then.iter().any(|(old, _)| old == owner);
        exported && item.contains("func(") || released && item.contains("export ")
    };
    then.difference(&now).chain(now.difference(&then).filter(is_owed)).cloned().collect()
}

#[test]
fn wit_has_only_grown_since_1_0_0() {
    assert_eq!(breaks(&text("../../../../../wit")), []);
}

#[test]
fn only_comments_imports_and_new_interfaces_count_as_growth() {
    for (old, new, is_growth) in [
        ("/// Is not leased.", "/// Never leased.", true),
        ("@1.0.0", "@1.1.0", true),
        ("interface log {", "interface log { flush: func();", true),
        ("interface log {", "interface power { cap: func(); } interface log {", true),
        ("interface health {", "interface health { reset: func();", false),
        ("export health;", "export health; export ordering;", false),
        ("numa-node: option<u32>,", "numa-node: option<u32>, rack: u32,", false),
        ("record pool", "record stock", false),
        ("read: func(path", "read: func(file", false),
        ("world health-plugin", "world judge", false),
    ] {
        let released = text("../wit");
        assert!(released.contains(old), "{old}");
        assert_eq!(breaks(&released.replace(old, new)).is_empty(), is_growth, "{new}");
    }
}
