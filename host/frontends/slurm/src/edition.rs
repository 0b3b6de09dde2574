//! When this node's devices in `gres.conf` last changed.
//!
//! slurmd numbers the devices by the file that it read at its start. Until it restarts, a later
//! file would turn its indexes into the wrong devices.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::commands::Node;
use crate::gres_conf::Gres;

pub const UNREAD: &str = "gres.conf has changed since slurmd started";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edition {
    /// The type and the files of each device, which is all that the numbering depends on.
    devices: Vec<(Option<String>, Vec<PathBuf>)>,
    /// In seconds since 1970, if it is known.
    since: Option<i64>,
}

impl Edition {
    /// `before` is `None` at the daemon's first look. The file's own time then counts only if it
    /// `is_ours`, since a shared file changes for other nodes too.
    pub fn new(before: Option<&Self>, listed: &[Gres], file: &Metadata, is_ours: bool) -> Self {
        let devices = Vec::from_iter(listed.iter().map(|it| (it.kind.clone(), it.files.clone())));
        let since = match before {
            Some(before) if before.devices == devices => before.since,
            // A copy or a move can keep an older time of modification.
            Some(_) => Some(file.ctime()),
            None => is_ours.then(|| file.mtime()),
        };
        Self { devices, since }
    }

    /// Whether the node's slurmd has an older one.
    pub fn is_unread_on(&self, node: &Node) -> bool {
        self.since.zip(node.started).is_some_and(|(since, started)| started < since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gres_conf::parse;

    #[test]
    fn only_a_change_to_this_nodes_numbering_needs_a_restart_of_slurmd() {
        let file = std::fs::metadata("/").unwrap();
        let read = |before, text, is_ours| {
            Edition::new(before, &parse(text, "n").unwrap(), &file, is_ours)
        };
        let started = |at| Node { started: Some(at), ..Node::default() };
        let text = "Name=gpu File=/a[0-1]";
        let shared = read(None, text, false);
        assert!(!shared.is_unread_on(&started(1)));
        assert!(read(None, text, true).is_unread_on(&started(file.mtime() - 1)));

        let alike = "Name=gpu File=/a[0-1] Cores=0\nNodeName=other Name=gpu File=/b";
        assert!(!read(Some(&shared), alike, false).is_unread_on(&started(1)));
        let swapped = read(Some(&shared), "Name=gpu File=/a[1,0]", false);
        assert!(swapped.is_unread_on(&started(file.ctime() - 1)));
        assert!(!swapped.is_unread_on(&started(file.ctime())));
    }
}
