//! Finds the character nodes that match a pattern, in sysfs and in `/dev`.
//!
//! Only `/dev` has links and nodes made with `mknod`. Only sysfs has the nodes of a simulation, and
//! those that udev has yet to make.

use hostler_sdk::Result;
use hostler_sdk::files::{self, DeviceNumber};
use hostler_sdk::sysfs::{self, Entry};

use crate::pattern::Pattern;
use crate::vital;

pub struct Node {
    pub path: String,
    pub entry: Option<Entry>,
    /// What `/dev` and sysfs each say, which is the same on a sound machine.
    pub numbers: Vec<DeviceNumber>,
}

/// In the order of their names, with 2 before 10.
pub fn matching(pattern: &Pattern) -> Result<Vec<Node>> {
    let mut nodes = in_sysfs(pattern)?;
    for name in files::list(&pattern.folder)?.iter().filter(|name| pattern.matches(name)) {
        let path = format!("{}/{name}", pattern.folder);
        // Some of these are links out of `/dev`, where a look would be denied.
        let number = (!vital::is_vital_path(&path)).then(|| files::stat(&path));
        match (nodes.iter_mut().find(|node| node.path == path), number) {
            (Some(node), number) => node.numbers.extend(number.and_then(|number| number.ok())),
            (None, Some(Ok(number))) => {
                let entry = format!("/sys/dev/char/{}:{}", number.major, number.minor);
                let entry = files::resolve(&entry).ok().map(Entry::at);
                nodes.push(Node { path, entry, numbers: vec![number] });
            }
            (None, None) => nodes.push(Node { path, entry: None, numbers: Vec::new() }),
            (None, Some(Err(_))) => {}
        }
    }
    nodes.sort_by_key(|node| (node.path.len(), node.path.clone()));
    Ok(nodes)
}

fn in_sysfs(pattern: &Pattern) -> Result<Vec<Node>> {
    let node = |entry: Entry| {
        // The kernel writes a slash in a node's name as `!`.
        let name = entry.name().rsplit('!').next().filter(|name| pattern.matches(name))?;
        let path = entry.node().filter(|path| *path == format!("{}/{name}", pattern.folder))?;
        let numbers = Vec::from_iter(number_of(&entry));
        Some(Node { path, entry: Some(entry), numbers })
    };
    let classes = files::list("/sys/class")?.into_iter().filter(|class| class != "block");
    let entries = classes.flat_map(|class| sysfs::class(&class).unwrap_or_default());
    Ok(entries.filter_map(node).collect())
}

fn number_of(entry: &Entry) -> Option<DeviceNumber> {
    let text = entry.text("dev")?;
    let (major, minor) = text.split_once(':')?;
    Some(DeviceNumber { major: major.parse().ok()?, minor: minor.parse().ok()? })
}

impl Node {
    /// The number that its name ends in.
    pub fn ordinal(&self) -> Option<u32> {
        self.path.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    pub fn is_same_device(&self, other: &Self) -> bool {
        self.path == other.path || self.numbers.iter().any(|number| other.numbers.contains(number))
    }
}
