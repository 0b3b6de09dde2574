//! What is known of the cards that can be split: their layouts, and which parts are ours.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hostler_core::partitions::{Aim, Card, Layout, Site};
use hostler_core::{Claimed, Device, DeviceId, Inventory, LeaseId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use crate::store::{self, Store};

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_mins(5);
/// For how long a step that failed or was cut short may still take effect in the driver.
const LATE_EFFECT: Duration = Duration::from_mins(1);

/// What is stored of a card. It is written before each step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CardRecord {
    pub layout: Option<Layout>,
    /// The parts that we have made or begun to make.
    pub made: BTreeSet<Site>,
    /// Those of them that were made for a cluster manager, and go when their leases have gone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lent: BTreeSet<Site>,
    /// The far end and the kind of each link that the card had when it was last split.
    pub links: BTreeSet<(DeviceId, String)>,
    /// The boot in which the parts were made.
    pub boot: String,
    /// Whether a step has begun whose result has not been seen.
    pub in_step: bool,
}

crate::store::stored_as_is!(CardRecord);

/// A card and its parts as the inventory lists them. A description is out of date once this differs.
pub(crate) type Listing = Vec<(DeviceId, String, bool)>;

/// What its plugin last said about a card.
#[derive(Clone)]
pub(crate) struct Description {
    /// `None` if the card cannot be split. After an error it is the answer before that.
    pub card: Option<Card>,
    pub error: Option<String>,
    pub listing: Listing,
    pub taken: Instant,
    /// Whether the task has found that nothing needs doing to the card as it is described.
    pub is_settled: bool,
}

/// Why a card is not as it should be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    Changing,
    /// With what is in the way.
    Waiting(String),
    Failed(String),
}

/// A part that a cluster manager is about to lease, or without a site the whole card.
pub(crate) struct Want {
    pub card: DeviceId,
    pub site: Option<Site>,
}

pub(crate) struct Failure {
    pub why: String,
    delay: Duration,
    since: Instant,
}

#[derive(Default)]
pub(crate) struct Partitions {
    pub records: BTreeMap<DeviceId, CardRecord>,
    pub descriptions: BTreeMap<DeviceId, Description>,
    pub progress: BTreeMap<DeviceId, Progress>,
    /// By card: the devices that get no new leases, because they are in the way of a change.
    pub held: BTreeMap<DeviceId, Vec<DeviceId>>,
    /// The cards on which the last daemon died in a step. Their stored devices may be gone.
    pub interrupted: BTreeSet<DeviceId>,
    pub failures: BTreeMap<(DeviceId, Aim), Failure>,
    /// When something was last found to be in the way of a step on each card.
    pub blocked: BTreeMap<DeviceId, Instant>,
    /// When a step on each card last ended in an unknown state.
    doubts: BTreeMap<DeviceId, Instant>,
    /// The waiters for which a card was changed, and when.
    pub served: BTreeMap<LeaseId, (Instant, Claimed)>,
    /// Each lasts as long as its [`Loan`](crate::partitioning::Loan).
    pub wants: Vec<Weak<Want>>,
    pub wake: Arc<Notify>,
    /// Held while a plugin describes a card, so that the answers are recorded in their order.
    pub describing: Arc<tokio::sync::Mutex<()>>,
    /// Whether the cards have been described since the daemon started.
    pub is_known: watch::Sender<bool>,
}

impl Partitions {
    pub const FACT: &str = "partitions";

    pub(super) fn restore(store: &Store, boot: &str) -> Result<Self, store::Error> {
        let mut records: BTreeMap<DeviceId, CardRecord> = store.json_fact(Self::FACT)?;
        // Few parts outlast a reboot, and somebody else may have made the same ones since.
        for record in records.values_mut().filter(|record| record.boot != boot) {
            let CardRecord { layout, made, .. } = record;
            made.retain(|site| layout.as_ref().is_some_and(|it| it.has(&site.profile)));
            record.boot = boot.into();
        }
        let interrupted = records.iter().filter(|(_, record)| record.in_step);
        let interrupted = BTreeSet::from_iter(interrupted.map(|(id, _)| id.clone()));
        let doubts = interrupted.iter().map(|id| (id.clone(), Instant::now())).collect();
        let unchecked = Progress::Waiting("the daemon has yet to look at the card".into());
        let with_layout = records.iter().filter(|(_, record)| record.layout.is_some());
        let progress = with_layout.map(|(id, _)| (id.clone(), unchecked.clone())).collect();
        Ok(Self { records, interrupted, doubts, progress, ..Self::default() })
    }

    pub fn layout(&self, card: &DeviceId) -> Option<&Layout> {
        self.records.get(card)?.layout.as_ref()
    }

    pub fn made(&self, card: &DeviceId) -> BTreeSet<Site> {
        self.records.get(card).map(|record| record.made.clone()).unwrap_or_default()
    }

    /// The card's description, unless the last attempt to get one failed.
    pub fn card(&self, id: &DeviceId) -> Option<&Card> {
        self.descriptions.get(id).filter(|it| it.error.is_none())?.card.as_ref()
    }

    /// The links of a whole card, with those that it has lost because their other card is split.
    pub fn links_of(&self, inventory: &Inventory, card: &DeviceId) -> BTreeSet<(DeviceId, String)> {
        let id = |at: usize| &inventory.devices()[at].id;
        let ends = inventory.links().iter().flat_map(|it| [(it.a, it.b, it), (it.b, it.a, it)]);
        let own = ends.filter(|&(near, ..)| id(near) == card);
        let mut links =
            BTreeSet::from_iter(own.map(|(_, far, it)| (id(far).clone(), it.kind.clone())));
        for (other, record) in &self.records {
            let to_card = record.links.iter().filter(|(far, _)| far == card);
            links.extend(to_card.map(|(_, kind)| (other.clone(), kind.clone())));
        }
        links
    }

    pub fn holds(&self, device: &Device) -> bool {
        self.held.values().any(|ids| ids.contains(&device.id))
            || self.interrupted.contains(device.parent.as_ref().unwrap_or(&device.id))
    }

    /// Each failure in a row doubles the time before a change with this aim is tried again.
    pub fn fail(&mut self, card: &DeviceId, aim: Aim, why: String) {
        let key = (card.clone(), aim);
        let delay =
            self.failures.get(&key).map_or(FIRST_RETRY, |it| LONGEST_RETRY.min(2 * it.delay));
        self.progress.insert(card.clone(), Progress::Failed(why.clone()));
        self.failures.insert(key, Failure { why, delay, since: Instant::now() });
        self.doubts.insert(card.clone(), Instant::now());
    }

    /// The failure for which no change with this aim is tried yet.
    pub fn recent_failure(&self, card: &DeviceId, aim: Aim) -> Option<&str> {
        let failure = self.failures.get(&(card.clone(), aim))?;
        (failure.since.elapsed() < failure.delay).then_some(&failure.why)
    }

    /// Whether a part that we began to make on a card could still appear.
    pub fn is_in_doubt(&self, card: &DeviceId) -> bool {
        self.doubts.get(card).is_some_and(|since| since.elapsed() < LATE_EFFECT)
    }
}

/// The positions of a card, if it is listed, and of its parts.
pub(crate) fn family<'a>(
    inventory: &'a Inventory,
    card: &'a DeviceId,
) -> impl Iterator<Item = (usize, &'a Device)> {
    let devices = inventory.devices().iter().enumerate();
    devices.filter(move |(_, it)| it.id == *card || it.parent.as_ref() == Some(card))
}

pub(crate) fn listing(inventory: &Inventory, card: &DeviceId) -> Listing {
    let entry = |(_, it): (_, &Device)| (it.id.clone(), it.resource.clone(), it.withheld.is_some());
    family(inventory, card).map(entry).collect()
}

/// A card as its plugin is shown it, and that plugin. The inventory may have only the card's parts.
pub(crate) fn card_device(inventory: &Inventory, id: &DeviceId) -> Option<(Device, String)> {
    if let Some(at) = inventory.position(id) {
        return Some((inventory.devices()[at].clone(), inventory.plugin(at).into()));
    }
    let (at, part) = family(inventory, id).next()?;
    let card = Device { id: id.clone(), parent: None, nodes: Vec::new(), ..part.clone() };
    Some((card, inventory.plugin(at).into()))
}
