//! Finds one vendor's devices, and says what a job needs to use them.

use crate::bindings::Export;
use crate::bindings::discovery::exports::hostler::plugin::discovery as wit;
use crate::{Attributes, Device, Link, Result, Topology};

pub use crate::memory::last_known;
pub use wit::{DriverFile, FileKind, Findings, Job, Mount, Needs, Steps, Variable};

/// The functions take no `self` because the host calls them in different instances.
pub trait Discovery {
    /// Absent hardware is an empty list, with a note only if something is amiss. After an error
    /// the host keeps the last list.
    fn discover() -> Result<Findings>;

    /// What a job needs for its devices, of which it may have none. Hardware cannot be read here.
    fn environment(_job: &Job) -> Result<Needs> {
        Ok(Needs::variables([]))
    }

    /// The processes that compute on a device, or `None` if the driver cannot say.
    fn processes(_device: &Device) -> Result<Option<Vec<u32>>> {
        Ok(None)
    }

    /// Runs before a job starts, if [`Findings::steps`] names it.
    fn prepare(_job: &Job) -> Result<()> {
        Ok(())
    }

    /// Runs after a lease's last process is gone, if [`Findings::steps`] names it.
    fn clean_up(_device: &Device) -> Result<()> {
        Ok(())
    }
}

/// Exports a type that implements [`Discovery`].
#[macro_export]
macro_rules! export_discovery {
    ($plugin:ty) => {
        $crate::__export!(discovery, $plugin);
    };
}

/// Gives each device the id `prefix` and its serial number, which is in a text attribute. A device
/// keeps its id if the number is missing, garbled, blank (all 0 or all F) or another device's too.
pub fn identify(devices: &mut [Device], prefix: &str, attribute: &str) {
    const MAX_ID: usize = 128;
    let id = |device: &Device| {
        let serial = device.attributes.text(attribute)?;
        let digits = serial.trim_start_matches("0x").to_ascii_lowercase();
        let is_blank = ['0', 'f'].iter().any(|&blank| digits.chars().all(|c| c == blank));
        let is_plain = serial.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
        let id = format!("{prefix}{serial}");
        (is_plain && !is_blank && id.len() <= MAX_ID).then_some(id)
    };
    let ids = Vec::from_iter(devices.iter().map(id));
    let mut sorted = Vec::from_iter(ids.iter().flatten());
    sorted.sort_unstable();
    for (device, id) in devices.iter_mut().zip(&ids) {
        if let Some(own) = id
            && sorted.get(sorted.partition_point(|other| *other < own) + 1) != Some(&own)
        {
            device.id.clone_from(own);
        }
    }
}

/// One link for each pair of devices of which either names the other's index among its `peers`. A
/// peer that is named several times is joined by that many bonded links.
pub fn links(devices: &[Device], kind: &str, peers: impl Fn(&Device) -> Vec<u32>) -> Vec<Link> {
    let peers = Vec::from_iter(devices.iter().map(peers));
    let mentions = |by: usize, of: usize| {
        peers[by].iter().filter(|&&index| index == devices[of].index).count() as u32
    };
    let link = |(a, b): (usize, usize)| {
        let count = mentions(a, b).max(mentions(b, a));
        let (a, b) = (a as u32, b as u32);
        Link { a, b, kind: kind.into(), count, bandwidth: None }
    };
    let mut by_index = Vec::from_iter(devices.iter().map(|it| it.index as usize).zip(0..));
    by_index.sort_unstable();
    let mut pairs = Vec::new();
    for (own, indexes) in peers.iter().enumerate() {
        for &index in indexes {
            let first = by_index.partition_point(|it| it.0 < index as usize);
            let named = by_index[first..].iter().take_while(|it| it.0 == index as usize);
            let others = named.map(|&(_, at)| at).filter(|&at| at != own);
            pairs.extend(others.map(|other| (own.min(other), own.max(other))));
        }
    }
    pairs.sort_unstable();
    pairs.dedup();
    pairs.into_iter().map(link).collect()
}

impl Job {
    pub fn indexes(&self) -> Vec<u32> {
        self.devices.iter().map(|device| device.index).collect()
    }

    /// The PCI addresses of those of its devices that have one.
    pub fn addresses(&self) -> Vec<&str> {
        self.devices.iter().filter_map(|device| device.pci.as_deref()).collect()
    }

    /// The path of the first node of each of its devices.
    pub fn first_nodes(&self) -> Vec<&str> {
        self.devices.iter().filter_map(|device| Some(&*device.nodes.first()?.path)).collect()
    }
}

impl Findings {
    pub fn new(devices: Vec<Device>, links: Vec<Link>) -> Self {
        Self { topology: Topology { devices, links }, steps: Steps::empty(), notes: Vec::new() }
    }

    /// Tells the operator this if no device was found.
    pub fn or_note(mut self, why_none: impl Into<String>) -> Self {
        if self.topology.devices.is_empty() {
            self.notes.push(why_none.into());
        }
        self
    }
}

impl Needs {
    pub fn variables(variables: impl IntoIterator<Item = Variable>) -> Self {
        let variables = variables.into_iter().collect();
        Self { variables, mounts: Vec::new(), driver_files: Vec::new() }
    }
}

impl DriverFile {
    /// One that a container gets if the node has it.
    pub fn new(kind: FileKind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into(), aliases: Vec::new(), required: false }
    }

    pub fn required(self) -> Self {
        Self { required: true, ..self }
    }

    pub fn alias(mut self, name: &str) -> Self {
        self.aliases.push(name.into());
        self
    }
}

impl Variable {
    pub fn set(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: Some(value.into()) }
    }

    /// Sets a variable to items joined by commas, like `0,2`.
    pub fn list(name: &str, items: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::set(name, Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(","))
    }

    /// As [`Variable::list`], but without items it removes the variable.
    pub fn list_or_remove(name: &str, items: impl IntoIterator<Item = impl ToString>) -> Self {
        let list = Self::list(name, items);
        if list.value.as_deref() == Some("") { Self::remove(name) } else { list }
    }

    /// Sets a variable that the manifest names to the path of a folder that only the lease's user
    /// can reach. The folder is removed when the lease ends. A container does not get the variable.
    pub fn lease_folder(name: &str) -> Self {
        Self::set(name, "{lease-folder}")
    }

    /// Sets no variable, and has `run` and `reserve` print a sentence as a warning. `topic` tells
    /// warnings apart, and is spelt like a variable's name.
    pub fn warning(topic: &str, sentence: impl Into<String>) -> Self {
        Self::set(&format!("HOSTLER_WARNING_{topic}"), sentence)
    }

    /// Removes a variable from what the job inherits.
    pub fn remove(name: &str) -> Self {
        Self { name: name.into(), value: None }
    }
}

impl<T: Discovery> wit::Guest for Export<T> {
    fn discover() -> Result<Findings> {
        T::discover()
    }

    fn environment(job: Job) -> Result<Needs> {
        T::environment(&job)
    }

    fn processes(device: Device) -> Result<Option<Vec<u32>>> {
        T::processes(&device)
    }

    fn prepare(job: Job) -> Result<()> {
        T::prepare(&job)
    }

    fn clean_up(device: Device) -> Result<()> {
        T::clean_up(&device)
    }
}
