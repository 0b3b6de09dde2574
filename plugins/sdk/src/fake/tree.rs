//! The fake machine's files, in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use crate::files::{Cause, DeviceNumber};

/// As in Linux.
const MOST_LINKS: u32 = 40;

pub enum Item {
    Folder,
    File(Vec<u8>),
    Link(String),
    Node(DeviceNumber),
    Unreadable(Cause),
}

/// By absolute paths that pass through no link.
#[derive(Default)]
pub struct Tree(BTreeMap<String, Item>);

impl Tree {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let mut tree = Self::default();
        tree.copy(&folder.join("sys"), "/sys")?;
        if folder.join("proc").is_dir() {
            tree.copy(&folder.join("proc"), "/proc")?;
        }
        Ok(tree)
    }

    fn copy(&mut self, from: &Path, to: &str) -> io::Result<()> {
        self.0.insert(to.into(), Item::Folder);
        for found in fs::read_dir(from)? {
            let found = found?;
            let (kind, path) =
                (found.file_type()?, format!("{to}/{}", found.file_name().display()));
            if kind.is_dir() {
                self.copy(&found.path(), &path)?;
            } else if kind.is_symlink() {
                let target = fs::read_link(found.path())?.display().to_string();
                self.0.insert(path, Item::Link(target));
            } else if kind.is_file() {
                self.0.insert(path, Item::File(fs::read(found.path())?));
            }
        }
        Ok(())
    }

    /// Each folder of a character device, with the numbers in its `dev` file.
    pub fn numbered_entries(&self) -> Vec<(String, DeviceNumber)> {
        let entry = |(path, item): (&String, &Item)| {
            let folder = path.strip_suffix("/dev").filter(|folder| !folder.contains("/block/"))?;
            let Item::File(bytes) = item else { return None };
            let (major, minor) = str::from_utf8(bytes).ok()?.trim_ascii().split_once(':')?;
            let number = DeviceNumber { major: major.parse().ok()?, minor: minor.parse().ok()? };
            Some((folder.into(), number))
        };
        self.0.iter().filter_map(entry).collect()
    }

    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let file = |(path, item): (&String, &Item)| match item {
            Item::File(bytes) => Some((path.clone(), bytes.clone())),
            _ => None,
        };
        self.0.iter().filter_map(file).collect()
    }

    pub fn get(&self, path: &str) -> Option<&Item> {
        self.0.get(path)
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let start = format!("{folder}/");
        let below = self.0.range(start.clone()..).map_while(|(path, _)| path.strip_prefix(&start));
        below.filter(|rest| !rest.contains('/')).map(String::from).collect()
    }

    pub fn insert(&mut self, path: &str, item: Item) {
        let path = self.place_of(path);
        for (end, _) in path.match_indices('/').skip(1) {
            self.0.insert(path[..end].into(), Item::Folder);
        }
        self.0.insert(path, item);
    }

    /// Whether it was there.
    pub fn remove(&mut self, path: &str) -> bool {
        let path = self.place_of(path);
        let start = format!("{path}/");
        self.0.retain(|other, _| !other.starts_with(&start));
        self.0.remove(&path).is_some()
    }

    /// Follows every link but one in the last place.
    fn place_of(&self, path: &str) -> String {
        let (folder, name) = path.trim_end_matches('/').rsplit_once('/').unwrap_or(("", path));
        match self.follow(folder) {
            Ok(folder) => format!("{folder}/{name}"),
            Err(_) => panic!("the links in {folder} lead in a circle"),
        }
    }

    /// Where a path leads, whether or not anything is there.
    pub fn follow(&self, path: &str) -> Result<String, Cause> {
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        let (mut reached, mut links) = (String::new(), 0);
        while let Some(name) = ahead.pop() {
            let next = format!("{reached}/{name}");
            match (name, self.0.get(&next)) {
                ("" | ".", _) => {}
                ("..", _) => reached.truncate(reached.rfind('/').unwrap_or(0)),
                (_, Some(Item::Link(_))) if links == MOST_LINKS => {
                    return Err(Cause::Failed("too many levels of symbolic links".into()));
                }
                (_, Some(Item::Link(target))) => {
                    links += 1;
                    if target.starts_with('/') {
                        reached.clear();
                    }
                    ahead.extend(target.rsplit('/'));
                }
                _ => reached = next,
            }
        }
        Ok(reached)
    }
}
