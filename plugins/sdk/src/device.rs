//! Shorter ways to build and read the shared records.

use crate::sysfs::{self, Entry};
use crate::{Attribute, Device, DeviceNode, Scope, Value, pci};

impl Device {
    /// Withholds a device that has more nodes than the host takes, and drops the rest of them. The
    /// host would otherwise refuse all of the plugin's devices.
    pub fn limit_nodes(&mut self) {
        const MOST: usize = 64;
        if self.nodes.len() > MOST {
            self.nodes.truncate(MOST);
            self.withheld = Some(format!("it has more than {MOST} nodes to guard"));
        }
    }

    /// A device with no nodes, attributes or place in the machine yet.
    pub fn new(id: impl Into<String>, index: u32, resource: &str, class: &str) -> Self {
        Self {
            id: id.into(),
            index,
            resource: resource.into(),
            class: class.into(),
            model: String::new(),
            pci: None,
            numa_node: None,
            parent: None,
            withheld: None,
            nodes: Vec::new(),
            attributes: Vec::new(),
        }
    }

    /// Its name in a sentence, like `gpu 3`.
    pub fn label(&self) -> String {
        format!("{} {}", self.class, self.index)
    }

    /// Adds an attribute or replaces it, if the value is known.
    pub fn set(&mut self, name: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.attributes.retain(|attribute| attribute.name != name);
            self.attributes.push(Attribute::new(name, value));
        }
    }

    /// Makes this its only node so far, and an exclusive one. [`Entry::device`] takes the node's
    /// name from sysfs, so a damaged entry would leave the device open to every job. The manifest
    /// must list the node under `nodes`.
    pub fn set_node(&mut self, path: impl Into<String>) {
        self.nodes = vec![DeviceNode::new(path, Scope::Exclusive)];
    }

    /// Adds those of these nodes that it does not have yet, within [`Device::limit_nodes`].
    pub fn claim(&mut self, paths: impl IntoIterator<Item = impl Into<String>>, scope: Scope) {
        for path in paths.into_iter().map(Into::into) {
            if self.nodes.iter().all(|node| node.path != path) {
                self.nodes.push(DeviceNode::new(path, scope));
            }
        }
        self.limit_nodes();
    }

    pub fn function(&self) -> Option<pci::Function> {
        self.pci.clone().map(pci::Function::at)
    }

    /// Its entry in a sysfs class now, or `None` if the driver no longer lists it.
    ///
    /// A driver may renumber its entries, so one that has the device's node counts only if it is
    /// not another PCI function's. Failing that, the only entry of the device's function counts.
    pub fn entry(&self, class: &str) -> Option<Entry> {
        let is_elsewhere = |function: &Option<pci::Function>| {
            function.is_some() && self.pci.is_some() && *function != self.function()
        };
        let is_its_own = |entry: &Entry, function: &Option<pci::Function>| match entry.node() {
            Some(path) => self.nodes.iter().any(|node| node.path == path),
            None => function.is_none() && entry.number() == Some(self.index),
        };
        // An entry is mostly named after its node. Without this guess, a round of checks would look
        // at every entry for every device.
        let nodes = self.nodes.iter().filter(|node| node.scope == Scope::Exclusive);
        for name in nodes.filter_map(|node| node.path.strip_prefix("/dev/")) {
            for name in [name.rsplit('/').next().unwrap_or(name), &name.replace('/', "!")] {
                let entry = Entry::at(format!("/sys/class/{class}/{name}"));
                if crate::files::resolve(&entry.path).is_ok() {
                    let function = entry.function();
                    if !is_elsewhere(&function) && is_its_own(&entry, &function) {
                        return Some(entry);
                    }
                }
            }
        }
        let mut at_its_function = Vec::new();
        for entry in sysfs::class(class).ok()? {
            let function = entry.function();
            if is_elsewhere(&function) {
                continue;
            } else if is_its_own(&entry, &function) {
                return Some(entry);
            } else if function.is_some() && self.pci.is_some() {
                at_its_function.push(entry);
            }
        }
        <[Entry; 1]>::try_from(at_its_function).ok().map(|[only]| only)
    }
}

impl DeviceNode {
    pub fn new(path: impl Into<String>, scope: Scope) -> Self {
        Self { path: path.into(), scope }
    }
}

impl Attribute {
    pub fn new(name: &str, value: impl Into<Value>) -> Self {
        Self { name: name.into(), value: value.into() }
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<i64> for Value {
    fn from(integer: i64) -> Self {
        Self::Integer(integer)
    }
}

impl From<f64> for Value {
    fn from(real: f64) -> Self {
        Self::Real(real)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// Looks a name up in a list of attributes. A value of another type counts as absent.
pub trait Attributes {
    fn value(&self, name: &str) -> Option<&Value>;

    fn flag(&self, name: &str) -> Option<bool> {
        if let Value::Flag(flag) = self.value(name)? { Some(*flag) } else { None }
    }

    fn integer(&self, name: &str) -> Option<i64> {
        if let Value::Integer(integer) = self.value(name)? { Some(*integer) } else { None }
    }

    /// An integer counts too, since an operator may write `80` for `80.0`.
    fn real(&self, name: &str) -> Option<f64> {
        match self.value(name)? {
            Value::Real(real) => Some(*real),
            Value::Integer(integer) => Some(*integer as f64),
            _ => None,
        }
    }

    fn text(&self, name: &str) -> Option<&str> {
        if let Value::Text(text) = self.value(name)? { Some(text) } else { None }
    }
}

impl Attributes for [Attribute] {
    fn value(&self, name: &str) -> Option<&Value> {
        self.iter().find(|attribute| attribute.name == name).map(|attribute| &attribute.value)
    }
}
