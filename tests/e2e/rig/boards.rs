//! Hardware for the `boards` test plugin: a sysfs tree, and its vendor's program.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use serde_json::Value;

use super::{Ran, Rig};

const BOARDS: &[u8] = include_bytes!("../../plugins/dist/boards.wasm");

impl Rig {
    /// Makes the folders above it too, which only their owner can write to.
    pub fn put(&self, file: &str, contents: impl AsRef<[u8]>, mode: u32) -> PathBuf {
        let path = self.room_for(file);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    }

    pub fn put_link(&self, link: &str, target: &str) {
        symlink(target, self.room_for(link)).unwrap();
    }

    fn room_for(&self, file: &str) -> PathBuf {
        for (end, _) in file.match_indices('/') {
            let folder = self.path(&file[..end]);
            fs::create_dir_all(&folder).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        }
        self.path(file)
    }

    /// Writes `boards.wasm`, and under `root/` a board with each tag, from `0000:30:00.0` on.
    pub fn fit_boards(&mut self, tags: &[&str]) -> &mut Self {
        self.put("boards.wasm", BOARDS, 0o644);
        self.put("root/sys/class/other/file", "", 0o644);
        for (n, tag) in tags.iter().enumerate() {
            let pci = format!("0000:3{n}:00.0");
            let function = format!("devices/pci0000:00/{pci}");
            let board = format!("{function}/board/board{n}");
            self.put(&format!("root/sys/{function}/class"), "0x120000\n", 0o644);
            self.put(&format!("root/sys/{function}/numa_node"), format!("{n}\n"), 0o644);
            for (file, text) in [("dev", &*format!("63:10{n}")), ("tag", tag), ("model", "B-1")] {
                self.put(&format!("root/sys/{board}/{file}"), format!("{text}\n"), 0o644);
            }
            self.put("root/sys/bus/pci/drivers/boardd/bind", "", 0o644);
            self.put_link(
                &format!("root/sys/{function}/driver"),
                "../../../bus/pci/drivers/boardd",
            );
            self.put_link(
                &format!("root/sys/bus/pci/devices/{pci}"),
                &format!("../../../{function}"),
            );
            self.put_link(&format!("root/sys/class/board/board{n}"), &format!("../../{board}"));
            self.put_link(&format!("root/sys/dev/char/63:10{n}"), &format!("../../{board}"));
        }
        self
    }

    /// Installs a shell script as the vendor's program, where the operator says that it is.
    pub fn install_boardctl(&mut self, script: &str) -> &mut Self {
        let path = self.put("sdk/boardctl", format!("#!/bin/sh\n{script}\n"), 0o755);
        self.configure(&format!("plugins.boards.programs.boardctl.path = {path:?}"))
    }

    /// Runs a command that needs no daemon, with the configuration so far and these lines.
    pub fn alone(&self, arguments: &str, lines: &str) -> Ran {
        self.put("alone.toml", format!("{}{lines}\n", self.config), 0o644);
        let mut command = self.shell(None, &format!("hostler {arguments} --config alone.toml"));
        Ran::of(command.env("FAKE_NVML", self.path("fake-nvml")))
    }
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }

    /// Requires each of these on stdout, where any run of spaces counts as one.
    #[track_caller]
    pub fn printed(self, texts: &[&str]) -> Self {
        let squeezed = Vec::from_iter(self.stdout.split(' ').filter(|w| !w.is_empty())).join(" ");
        for text in texts {
            assert!(squeezed.contains(text), "no {text:?} in:\n{}\n{}", self.stdout, self.stderr);
        }
        self
    }
}
