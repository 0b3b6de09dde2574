//! A kernel with the `misc` controller, and a driver that keeps limits by cgroup.

use std::fs;
use std::path::Path;

use rustix::mount::mount_bind;

use super::{Cgroup, Rig};

impl Rig {
    /// Makes a cgroup directly below the test's own root, which offers the `misc` controller.
    ///
    /// A test must not turn a controller on in the machine's root. So unless that has been done,
    /// plain files stand in for the two cgroups' lists of controllers. Those take any write, and so
    /// do not show the kernel's refusal to pass a controller down from a cgroup with processes.
    pub fn offer_misc(&mut self, name: &str) -> Cgroup {
        let root = self.own_root().root.as_ref().unwrap().cgroup.clone();
        let (cgroup, offered) = (root.child(name), root.path.join("cgroup.controllers"));
        // Unlike a real root, this one cannot pass a controller down while the daemon is in it.
        fs::create_dir_all(root.path.join("hostler-0")).unwrap();
        let stand_in = |file: &Path, text: &str| {
            let plain = self.put(&format!("cgroup-files{}", file.display()), text, 0o644);
            mount_bind(plain, file).unwrap();
        };
        if !fs::read_to_string(&offered).unwrap().contains("misc") {
            stand_in(&offered, "misc\n");
            stand_in(&root.path.join("cgroup.subtree_control"), "misc\n");
        }
        if self.path("cgroup-files").exists() {
            stand_in(&cgroup.path.join("cgroup.subtree_control"), "");
        }
        cgroup
    }

    /// The line that gives a fake GPU limits. Its table is the folder `limits`.
    pub fn driver_limits(&self) -> String {
        fs::create_dir_all(self.path("limits")).unwrap();
        format!("limits {}", self.path("limits").display())
    }
}
