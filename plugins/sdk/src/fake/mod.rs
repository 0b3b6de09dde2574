//! A machine for a plugin's tests, so that plain `cargo test` runs them without WebAssembly.
//!
//! ```
//! use hostler_sdk::{fake::Machine, sysfs};
//!
//! let machine = Machine::new();
//! machine.pci("0000:3b:00.0", 0x1da3, 0x1200);
//! let card = machine.entry("accel", "accel0", "0000:3b:00.0", Some("/dev/accel/accel0"));
//! machine.file(&card.file("serial"), "A17\n");
//!
//! let found = sysfs::class("accel").unwrap();
//! assert_eq!(found[0].text("serial").as_deref(), Some("A17"));
//! assert_eq!(found[0].node().as_deref(), Some("/dev/accel/accel0"));
//! ```
//!
//! It knows nothing of grants and limits, and checks no answer: `hostler plugin test` does that.

mod checkup;
pub(crate) mod context;
pub(crate) mod control;
pub(crate) mod imports;
pub(crate) mod mig;
mod records;
mod tree;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::path::Path;

pub use checkup::Checkup;
pub use context::{admission_request, local_time, requester};
pub use records::{account, gpus, job, link, request, situation, topology, waiter};
use tree::{Item, Tree};

use crate::files::{Cause, DeviceNumber};
use crate::log::Level;
use crate::programs::{self, Output};
use crate::{Attribute, Value, nvml, pci, sysfs};

/// A program's name and arguments.
type Call = (String, Vec<String>);

#[derive(Default)]
struct State {
    tree: Tree,
    nvml: Option<Result<nvml::Snapshot, nvml::Error>>,
    settings: Vec<Attribute>,
    programs: BTreeMap<Call, Result<Output, programs::Cause>>,
    ran: Vec<Call>,
    log: Vec<(Level, String)>,
    minors: u32,
    mig: mig::Gpus,
    actions: control::Actions,
    facts: context::Facts,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

/// What the host's imports see on this thread. Each test has a thread, and so a machine, to itself.
pub struct Machine(PhantomData<*const ()>);

impl Machine {
    /// Replaces this thread's machine with one that has no files, NVML, settings or programs.
    #[allow(clippy::new_without_default, reason = "it has an effect")]
    pub fn new() -> Self {
        STATE.take();
        crate::memory::clear();
        Self(PhantomData)
    }

    /// A machine with a copy of the `sys/` and `proc/` in a folder, as `--simulate` takes them, and
    /// a node for each `dev` file there. `cargo test` runs in the package's folder.
    #[track_caller]
    pub fn from_folder(folder: impl AsRef<Path>) -> Self {
        let (machine, folder) = (Self::new(), folder.as_ref());
        match Tree::read(folder) {
            Ok(tree) => STATE.with_borrow_mut(|state| state.tree = tree),
            Err(error) => panic!("cannot read the sys/ tree in {}: {error}", folder.display()),
        }
        for (entry, number) in STATE.with_borrow(|state| state.tree.numbered_entries()) {
            if let Some(node) = sysfs::Entry::at(entry).node() {
                machine.put(&node, Item::Node(number));
            }
        }
        machine
    }

    /// Writes a file, through links, and makes the folders above it.
    pub fn file(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        self.put(path, Item::File(contents.as_ref().into()))
    }

    /// A symbolic link. `target` is absolute, or relative to the link's folder.
    pub fn link(&self, path: &str, target: &str) -> &Self {
        self.put(path, Item::Link(target.into()))
    }

    /// A character device.
    pub fn node(&self, path: &str, major: u32, minor: u32) -> &Self {
        self.put(path, Item::Node(DeviceNumber { major, minor }))
    }

    /// A file that is listed but cannot be read, like one of a card that has left the bus.
    pub fn unreadable(&self, path: &str, cause: Cause) -> &Self {
        self.put(path, Item::Unreadable(cause))
    }

    /// Removes a file, a link, or a folder with all in it.
    #[track_caller]
    pub fn remove(&self, path: &str) -> &Self {
        let removed = STATE.with_borrow_mut(|state| state.tree.remove(path));
        assert!(removed, "cannot remove {path}: the fake machine does not have it");
        self
    }

    /// Runs `test` with each file in turn missing, empty, garbled and unreadable, and gives it
    /// that file's path. The file is put back afterwards.
    #[track_caller]
    pub fn damage_each_file(&self, mut test: impl FnMut(&str)) {
        let files = STATE.with_borrow(|state| state.tree.files());
        assert!(!files.is_empty(), "the fake machine has no file to damage");
        for (path, sound) in files {
            self.remove(&path);
            test(&path);
            for damaged in [&b""[..], b"\xff\0?! -1 x:\n\x1b[2J", &[b'9'; 4096]] {
                self.file(&path, damaged);
                test(&path);
            }
            self.unreadable(&path, Cause::Failed("Input/output error".into()));
            test(&path);
            self.file(&path, sound);
        }
    }

    /// A PCI function right below a host bridge. `class` is like `0x0302`.
    pub fn pci(&self, address: &str, vendor: u16, class: u16) -> pci::Function {
        let bus = address.rsplit_once(':').map_or(address, |(bus, _)| bus);
        let folder = format!("/sys/devices/pci{bus}/{address}");
        self.file(&format!("{folder}/vendor"), format!("{vendor:#06x}\n"))
            .file(&format!("{folder}/class"), format!("{class:#06x}00\n"))
            .file(&format!("{folder}/numa_node"), "-1\n")
            .link(&format!("/sys/bus/pci/devices/{address}"), &folder);
        pci::Function::at(address)
    }

    /// An entry of a sysfs class, below a function that [`Machine::pci`] made, with its node.
    #[track_caller]
    pub fn entry(&self, class: &str, name: &str, pci: &str, node: Option<&str>) -> sysfs::Entry {
        let Ok(function) = imports::files::resolve(&format!("/sys/bus/pci/devices/{pci}")) else {
            panic!("the fake machine has no PCI function {pci}; add it with `pci` first");
        };
        let folder = format!("{function}/{class}/{name}");
        let entry = sysfs::Entry::at(format!("/sys/class/{class}/{name}"));
        self.link(&format!("{folder}/device"), &function).link(&entry.path, &folder);
        if let Some(node) = node {
            let minor = STATE.with_borrow_mut(|state| {
                state.minors += 1;
                state.minors - 1
            });
            let name = node.trim_start_matches("/dev/");
            self.file(&entry.file("dev"), format!("240:{minor}\n"))
                .file(&entry.file("uevent"), format!("MAJOR=240\nMINOR={minor}\nDEVNAME={name}\n"))
                .node(node, 240, minor);
        }
        entry
    }

    /// What NVML answers from now on. Until then it is absent.
    pub fn nvml(&self, answer: Result<nvml::Snapshot, nvml::Error>) -> &Self {
        STATE.with_borrow_mut(|state| state.nvml = Some(answer));
        self
    }

    /// One of the plugin's settings. Nested keys are joined by dots: `boards.0.path`.
    pub fn setting(&self, name: &str, value: impl Into<Value>) -> &Self {
        STATE.with_borrow_mut(|state| {
            state.settings.retain(|setting| setting.name != name);
            state.settings.push(Attribute::new(name, value));
        });
        self
    }

    /// A program that succeeds and prints this, when it is given exactly these arguments.
    pub fn program(&self, name: &str, arguments: &[&str], stdout: impl AsRef<[u8]>) -> &Self {
        let output = Output { status: 0, stdout: stdout.as_ref().into(), stderr: Vec::new() };
        self.program_outcome(name, arguments, Ok(output))
    }

    /// A program that fails, or that the host refuses to run.
    pub fn program_outcome(
        &self,
        name: &str,
        arguments: &[&str],
        outcome: Result<Output, programs::Cause>,
    ) -> &Self {
        let call = (name.into(), arguments.iter().map(|&argument| argument.into()).collect());
        STATE.with_borrow_mut(|state| state.programs.insert(call, outcome));
        self
    }

    /// Each program that the plugin asked for, with its arguments, joined by spaces.
    pub fn ran(&self) -> Vec<String> {
        let line = |(name, arguments): &Call| {
            arguments.iter().fold(name.clone(), |line, argument| line + " " + argument)
        };
        STATE.with_borrow(|state| state.ran.iter().map(line).collect())
    }

    /// What the plugin has logged.
    pub fn log(&self) -> Vec<(Level, String)> {
        STATE.with_borrow(|state| state.log.clone())
    }

    fn put(&self, path: &str, item: Item) -> &Self {
        STATE.with_borrow_mut(|state| state.tree.insert(path, item));
        self
    }
}
