//! Which specs there should be, and what the plugins want in each.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{Device, DeviceId, FrontEnd, Inventory, LeaseId, LeaseState, Options};

use crate::books::Books;
use crate::config::{Config, Pass};
use crate::node::Node;
use crate::provisions::Wants;

/// The classes of our own names, beside those of devices.
pub const LEASE: &str = "lease";
pub const POD_DEVICE: &str = "pod-device";

/// One spec, before any file has been looked for.
pub struct Draft {
    pub front_end: FrontEnd,
    /// Its own part of its file's name.
    pub file: String,
    pub class: String,
    pub entries: Vec<Entry>,
    /// What is amiss, once it has been written.
    pub notes: Option<Vec<String>>,
    pub on_disk: bool,
}

pub struct Entry {
    /// In a sentence.
    pub label: String,
    pub names: Vec<String>,
    pub wants: Result<Wants, String>,
    /// The arguments by which the hooks ask for it. kubelet needs no hooks.
    pub subject: Option<Vec<String>>,
}

impl Draft {
    fn new(front_end: FrontEnd, file: &str, class: &str, entries: Vec<Entry>) -> Self {
        let (file, class) = (file.into(), class.into());
        Self { front_end, file, class, entries, notes: None, on_disk: false }
    }

    pub fn has_gaps(&self) -> bool {
        self.entries.iter().any(|entry| entry.wants.is_err())
    }
}

/// CDI wants a letter or digit at each end of a name, and an id need not have one.
pub fn name_of(id: &DeviceId) -> String {
    let (id, plain) = (id.as_str(), |c: char| c.is_ascii_alphanumeric());
    if id.starts_with(plain) && id.ends_with(plain) { id.into() } else { format!("x{id}x") }
}

/// A spec for each class of the people's devices, and one for each plugin of Kubernetes'.
pub async fn of_devices(node: &Node, config: &Config) -> Vec<Draft> {
    let inventory = node.books().ledger().inventory().clone();
    let mut drafts = Vec::new();
    if let Some(selection) = config.selection(FrontEnd::Containers) {
        let mut offered = selection.positions(&inventory);
        offered.retain(|&at| inventory.owner(at).is_none());
        drafts.extend(for_people(node, &inventory, offered).await);
    }
    // Without CDI these are not written, but tell the operator what pods will lack.
    if config.kubernetes.as_ref().is_some_and(|it| it.pass != Pass::Variables) {
        let all = 0..inventory.devices().len();
        let owned = all.filter(|&at| inventory.owner(at) == Some(FrontEnd::Kubernetes));
        for (plugin, devices) in by_plugin(&inventory, owned) {
            let mut entries = one_by_one(node, &devices).await;
            entries.iter_mut().flat_map(|it| &mut it.wants).for_each(|it| it.variables.clear());
            drafts.push(Draft::new(FrontEnd::Kubernetes, plugin, POD_DEVICE, entries));
        }
    }
    drafts
}

async fn for_people(node: &Node, inventory: &Inventory, offered: BTreeSet<usize>) -> Vec<Draft> {
    let mut classes: BTreeMap<&str, Vec<Entry>> = BTreeMap::new();
    for devices in by_plugin(inventory, offered.iter().copied()).into_values() {
        let mut entries = one_by_one(node, &devices).await;
        let ids = Vec::from_iter(devices.iter().map(|device| device.id.clone()));
        let together = Wants::of(&mut node.books(), &ids, &Options::new());
        // A container may name any set of them, so only a value that all sets have is safe.
        let mut common = together.map(|wants| wants.variables).unwrap_or_default();
        for alone in entries.iter().flat_map(|entry| &entry.wants) {
            common.retain(|name, value| alone.variables.get(name) == Some(value));
        }
        entries
            .iter_mut()
            .flat_map(|it| &mut it.wants)
            .for_each(|it| it.variables = common.clone());
        for (device, mut entry) in devices.into_iter().zip(entries) {
            let index = device.index.to_string();
            let is_an_id = index.parse().is_ok_and(|id| inventory.position(&id).is_some());
            entry.names.extend((!device.ambiguous && !is_an_id).then_some(index));
            entry.subject = Some(vec!["--device".into(), device.id.to_string()]);
            if !is_usable_class(&device.class) {
                entry.wants = Err(format!("a CDI name cannot have the class {}", device.class));
            }
            classes.entry(&device.class).or_default().push(entry);
        }
    }
    for (class, entries) in classes.iter_mut().filter(|(class, _)| is_usable_class(class)) {
        let devices = offered.iter().map(|&at| &inventory.devices()[at]);
        entries.extend(all(node, devices.filter(|device| device.class == *class)));
    }
    let draft = |(class, entries)| Draft::new(FrontEnd::Containers, class, class, entries);
    classes.into_iter().map(draft).collect()
}

/// One name for all of these that can ever be leased. Each device's own entry says what is amiss.
fn all<'a>(node: &Node, devices: impl Iterator<Item = &'a Device>) -> Option<Entry> {
    let ids = Vec::from_iter(devices.filter(|it| it.withheld.is_none()).map(|it| it.id.clone()));
    let wants = Wants::of(&mut node.books(), &ids, &Options::new()).ok()?;
    let subject = ids.iter().flat_map(|id| ["--device".into(), id.to_string()]);
    (!ids.is_empty()).then(|| Entry {
        label: "all at once".into(),
        names: vec!["all".into()],
        wants: Ok(wants),
        subject: Some(subject.collect()),
    })
}

/// CDI 0.5.0 allows no dot in a class, and its library fails on a single letter.
fn is_usable_class(class: &str) -> bool {
    class.len() > 1
        && class.ends_with(|c: char| c.is_ascii_alphanumeric())
        && !class.contains('.')
        && ![LEASE, POD_DEVICE].contains(&class)
}

fn by_plugin(
    inventory: &Inventory,
    positions: impl IntoIterator<Item = usize>,
) -> BTreeMap<&str, Vec<&Device>> {
    let mut plugins: BTreeMap<&str, Vec<&Device>> = BTreeMap::new();
    for at in positions {
        plugins.entry(inventory.plugin(at)).or_default().push(&inventory.devices()[at]);
    }
    plugins
}

async fn one_by_one(node: &Node, devices: &[&Device]) -> Vec<Entry> {
    let mut entries = Vec::new();
    for device in devices {
        let wants = Wants::of(&mut node.books(), std::slice::from_ref(&device.id), &Options::new());
        let (label, names) = (device.label(), vec![name_of(&device.id)]);
        entries.push(Entry { label, names, wants, subject: None });
        // So that requests are answered in between.
        tokio::task::yield_now().await;
    }
    entries
}

/// The active jobs and reservations that have devices. It does not grow with the queue.
pub fn lease_ids(books: &Books) -> BTreeSet<LeaseId> {
    let ledger = books.ledger();
    let holders = (0..ledger.inventory().devices().len()).flat_map(|at| ledger.holders(at));
    let mut ids = Vec::from_iter(BTreeSet::from_iter(holders));
    let mut next = 0;
    while let Some(&outer) = ids.get(next) {
        ids.extend(ledger.inner(outer));
        next += 1;
    }
    let passes = |id: &LeaseId| {
        ledger.get(*id).is_some_and(|lease| {
            lease.state() == LeaseState::Active
                && !lease.devices().is_empty()
                && lease.terms.workload.is_none()
                && (lease.is_reservation() || books.job(lease.id).is_some())
        })
    };
    ids.into_iter().filter(passes).collect()
}

pub fn of_lease(books: &mut Books, id: LeaseId) -> Draft {
    let lease = books.ledger().get(id);
    let held = lease.into_iter().flat_map(|lease| lease.devices());
    let devices = Vec::from_iter(held.map(|held| held.id.clone()));
    let options = lease.map(|lease| lease.request.options.clone()).unwrap_or_default();
    let wants = Wants::of(books, &devices, &options).map(|mut wants| {
        let listed = Vec::from_iter(devices.iter().map(DeviceId::as_str)).join(",");
        wants.variables.insert("HOSTLER_LEASE".into(), id.to_string());
        wants.variables.insert("HOSTLER_DEVICES".into(), listed);
        wants
    });
    let (label, names) = (format!("lease {id}"), vec![id.to_string()]);
    let entry =
        Entry { label, names, wants, subject: Some(vec!["--lease".into(), id.to_string()]) };
    Draft::new(FrontEnd::Containers, &format!("{LEASE}.{id}"), LEASE, vec![entry])
}
