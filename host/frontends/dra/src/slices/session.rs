//! Keeps the slices current over one connection: it lists them, and then follows both the API
//! server and the node until a call fails.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hostler_api::{Problem, Publication};
use hostler_engine::Engine;
use hostler_engine::runtime::lock;
use hostler_kubernetes::MANAGER;
use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use tokio::time::{Instant, sleep_until};

use super::damping::Damping;
use super::features::{Counters, Features};
use super::offer::Standing;
use super::offers::Offers;
use super::pace::Budget;
use super::pools::lay_out;
use super::report::Report;
use super::snapshot::Snapshot;
use super::stored::Stored;
use crate::api::{Api, Change, Error};
use crate::names;

/// How soon a pool that the API server has refused is offered again unchanged.
const REFUSAL_RETRY: Duration = Duration::from_mins(1);
/// A watch that ends sooner has failed, and is not opened again without a pause.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

/// The slices that each pool should have.
type Wanted = BTreeMap<String, Vec<ResourceSliceSpec>>;

/// What outlasts a connection.
#[derive(Default)]
pub struct Memory {
    damping: Damping,
    budget: Budget,
    /// By pool.
    refusals: BTreeMap<String, Refusal>,
}

struct Refusal {
    slices: Vec<ResourceSliceSpec>,
    error: Error,
    retry: Instant,
}

pub struct Session<'a> {
    api: Arc<Api>,
    report: &'a Mutex<Report>,
    memory: &'a mut Memory,
    features: Features,
    stored: Stored,
    /// The version from which to watch.
    version: String,
}

impl<'a> Session<'a> {
    pub async fn open(
        api: Arc<Api>,
        report: &'a Mutex<Report>,
        memory: &'a mut Memory,
    ) -> Result<Self, Error> {
        let list = api.slices().await?;
        let mut stored = Stored::default();
        list.items.into_iter().for_each(|slice| stored.insert(slice, None));
        let version = list.metadata.resource_version.unwrap_or_default();
        // A cluster's features change only when an API server restarts, which ends a session.
        let features = Features::probe(&api).await?;
        Ok(Self { api, report, memory, features, stored, version })
    }

    pub async fn run(mut self, engine: &Engine) -> Result<Infallible, Error> {
        let mut inventory = engine.state().wakers.inventory_changes();
        let mut availability = engine.state().wakers.availability_changes();
        // The journal reports leases that begin or end, and maintenance.
        let mut journal = engine.state().journal.changes();
        let (mut watch, mut watched) = (self.api.watch(&self.version).await?, Instant::now());
        // Emptied by whatever calls for a round although the node is as it was.
        let (mut published, mut due) = (None, None);
        loop {
            let snapshot = Snapshot::of(&engine.state());
            if published.as_ref() != Some(&snapshot) {
                due = self.round(&snapshot).await?;
                published = Some(snapshot);
            }
            tokio::select! {
                change = watch.next() => match change? {
                    Some(change) => {
                        self.note(change);
                        published = None;
                    }
                    None if watched.elapsed() < SHORTEST_WATCH => {
                        return Err(Error::Unreachable("it ends each watch at once".into()));
                    }
                    None => (watch, watched) = (self.api.watch(&self.version).await?, Instant::now()),
                },
                () = sleep_until(due.unwrap_or(watched)), if due.is_some() => published = None,
                _ = inventory.changed() => {}
                _ = availability.changed() => {}
                _ = journal.changed() => {}
            }
        }
    }

    fn note(&mut self, change: Change) {
        self.version = match &change {
            Change::Stored(it) | Change::Deleted(it) => {
                it.metadata.resource_version.clone().unwrap_or_default()
            }
            Change::Bookmark(version) => version.clone(),
        };
        match change {
            Change::Stored(slice) => self.stored.insert(slice, None),
            Change::Deleted(slice) => self.stored.deleted(&slice),
            Change::Bookmark(_) => {}
        }
    }

    /// Writes what differs, and returns when another round is due although nothing changes.
    async fn round(&mut self, snapshot: &Snapshot) -> Result<Option<Instant>, Error> {
        let (now, features) = (Instant::now(), self.features);
        let mut offers = Offers::of(snapshot, &self.api.node, features);
        let mut due = Vec::from_iter(self.memory.damping.apply(&mut offers.pools, now));
        let (changes, is_complete) = self.changes(&offers, now);
        let wait = if changes.is_empty() { None } else { self.memory.budget.wait(now) };
        if wait.is_none() && !changes.is_empty() {
            self.memory.budget.spend(now);
            lock(self.report).publication.in_sync = false;
            self.write(changes).await?;
        }
        if self.features != features {
            // What was stored lacks a field, so it must be replaced whatever the budget.
            self.memory.budget = Budget::default();
            return Ok(Some(now));
        }
        self.publish_report(offers, is_complete && wait.is_none());
        due.extend(self.memory.refusals.values().map(|it| it.retry).chain(wait));
        Ok(due.into_iter().min())
    }

    /// Returns the pools that differ, and whether every pool could be judged.
    fn changes(&mut self, offers: &Offers, now: Instant) -> (Wanted, bool) {
        let known = offers
            .pools
            .iter()
            .filter(|(_, pool)| pool.offers.iter().all(|it| it.standing.is_some()));
        let mut wanted = Wanted::from_iter(known.map(|(name, pool)| {
            (name.clone(), lay_out(name, pool, &self.api.node, self.features))
        }));
        let is_complete = wanted.len() == offers.pools.len();
        for pool in self.stored.pools().into_iter().filter(|it| !offers.pools.contains_key(it)) {
            wanted.insert(pool, Vec::new());
        }
        self.memory
            .refusals
            .retain(|pool, it| now < it.retry && wanted.get(pool) == Some(&it.slices));
        wanted.extend(self.memory.refusals.keys().map(|pool| (pool.clone(), Vec::new())));
        wanted.retain(|pool, slices| !self.stored.shows(pool, slices));
        (wanted, is_complete)
    }

    async fn write(&mut self, changes: Wanted) -> Result<(), Error> {
        // Removals go first, so that a device that changes pools is never in both.
        let (removed, written): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|(_, it)| it.is_empty());
        let (mut owner, features) = (None, self.features);
        for (pool, slices) in removed.into_iter().chain(written) {
            match self.write_pool(&pool, &slices, &mut owner).await {
                Err(error) if error.is_invalid() && !slices.is_empty() => {
                    tracing::warn!(pool, "its slices are refused: {error}");
                    lock(self.report).publication.errors += 1;
                    let retry = Instant::now() + REFUSAL_RETRY;
                    self.memory.refusals.insert(pool.clone(), Refusal { slices, error, retry });
                    // Its earlier slices may offer a device that has failed since.
                    self.write_pool(&pool, &[], &mut owner).await?;
                }
                result => result?,
            }
            if self.features != features {
                break;
            }
        }
        Ok(())
    }

    /// Once one slice has the new generation, the scheduler ignores those that lack it.
    async fn write_pool(
        &mut self,
        pool: &str,
        slices: &[ResourceSliceSpec],
        owner: &mut Option<OwnerReference>,
    ) -> Result<(), Error> {
        let (generation, mut obsolete) =
            (self.stored.generation(pool).saturating_add(1), self.stored.names_in(pool));
        for (index, wanted) in slices.iter().enumerate() {
            let name = names::slice(pool, index);
            obsolete.remove(&name);
            let metadata = match self.stored.get(&name) {
                Some(old) => ObjectMeta { managed_fields: None, ..old.metadata.clone() },
                None => {
                    if owner.is_none() {
                        *owner = Some(self.owner().await?);
                    }
                    let owner_references = Some(Vec::from_iter(owner.clone()));
                    ObjectMeta { name: Some(name), owner_references, ..Default::default() }
                }
            };
            let mut slice = ResourceSlice { metadata, spec: wanted.clone() };
            slice.spec.pool.generation = generation;
            lock(self.report).publication.writes += 1;
            let stored = self.api.write(&slice).await?;
            self.features = self.features.without_dropped(wanted, &stored.spec);
            self.stored.insert(stored, Some(wanted.clone()));
        }
        for name in obsolete {
            lock(self.report).publication.writes += 1;
            self.api.delete(&name).await?;
            self.stored.remove(&name);
        }
        Ok(())
    }

    /// The slices go when their node does. It is read each time, since a node that has registered
    /// again has another uid.
    async fn owner(&self) -> Result<OwnerReference, Error> {
        Ok(OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.api.node.clone(),
            uid: self.api.node_uid().await?,
            controller: Some(true),
            block_owner_deletion: None,
        })
    }

    fn publish_report(&self, Offers { pools, mut notes }: Offers, is_written: bool) {
        let refusals = &self.memory.refusals;
        notes.extend(refusals.iter().map(|(pool, Refusal { error, .. })| Problem {
            remedy: Some(
                "check the cluster's admission policies; other pools are not affected".into(),
            ),
            ..Problem::new(MANAGER.name, format!("the pool {pool} is not published: {error}"))
        }));
        let accepted = pools.iter().filter(|(name, _)| !refusals.contains_key(*name));
        let standings = accepted.flat_map(|(_, pool)| &pool.offers).filter_map(|it| it.standing);
        let (available, unavailable): (Vec<_>, Vec<_>) =
            standings.map(Standing::taint).partition(Option::is_none);
        let mut report = lock(self.report);
        if report.failure.take().is_some() {
            tracing::info!("the API server answers again");
        }
        report.notes = notes;
        report.publication = Publication {
            in_sync: is_written && refusals.is_empty(),
            slices: self.stored.count(),
            available: available.len(),
            unavailable: unavailable.len(),
            taints: self.features.taints,
            consumable_capacity: self.features.shares,
            partitionable_devices: self.features.counters != Counters::Dropped,
            ..report.publication.clone()
        };
    }
}
