//! Prepares and unprepares claims. Each claim goes its own way, so a slow one holds up no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use hostler_core::{DeviceId, LeaseId, LeaseState, printable};
use hostler_engine::runtime::{lock, off_thread};
use tokio::time::{Instant, sleep, timeout_at};

use super::allocation::{self, Allocation, NoAllocation, REALLOCATED};
use super::containers::{self, Containers};
use super::leasing::{Leasing, Obstacle};
use super::record::{self, Given, release};
use super::{Claims, specs};
use crate::kubelet::{ClaimName, Prepared, PreparedDevice, checkpoint};

/// kubelet gives up after 45 seconds, and then shows no reason of ours.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(35);
/// A pod's deletion waits this long for a clean-up. The next claim waits for the rest of it.
const UNPREPARE_TIMEOUT: Duration = Duration::from_secs(30);
/// The scheduler may hand a device on just before kubelet unprepares its last claim. After a refusal
/// kubelet can take over a minute to ask again.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(8);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(10);
const LONGEST_UID: usize = 64;

/// A call to prepare a claim that has not been answered yet.
pub struct Attempt {
    claim: ClaimName,
    /// Whether the call names other claims of the same pod.
    has_company: bool,
    /// Set if the claim has been unprepared since the call came.
    is_overtaken: AtomicBool,
}

impl Claims {
    /// Notes the calls in the order in which they came, before any of them waits for anything.
    pub(super) fn begin_attempts(&self, claims: Vec<ClaimName>) -> Vec<Arc<Attempt>> {
        let has_company = claims.len() > 1;
        let attempt = |claim| Arc::new(Attempt { claim, has_company, is_overtaken: false.into() });
        let (new, mut all) =
            (Vec::from_iter(claims.into_iter().map(attempt)), lock(&self.attempts));
        all.retain(|it| it.strong_count() > 0);
        all.extend(new.iter().map(Arc::downgrade));
        new
    }

    fn attempts_at(&self, uid: &str) -> Vec<Arc<Attempt>> {
        let all = lock(&self.attempts);
        all.iter().filter_map(|it| it.upgrade()).filter(|it| it.claim.uid == uid).collect()
    }

    pub(super) fn is_being_prepared(&self, uid: &str) -> bool {
        !self.attempts_at(uid).is_empty()
    }

    /// A batch has the claims of one pod.
    pub(super) async fn prepare(&self, attempts: &[Arc<Attempt>]) -> Vec<Prepared> {
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        let leases = join_all(attempts.iter().map(|it| self.lease(it, deadline))).await;
        // A spec depends on the pod's other claims, so the specs come after all of the leases.
        self.follow_pods(&Vec::from_iter(leases.iter().flatten().copied())).await;
        let mut results = Vec::new();
        for (attempt, lease) in attempts.iter().zip(leases) {
            let result = match lease {
                Ok(id) => self.deliver(id).await,
                Err(why) => Err(why),
            };
            if let Err(why) = &result {
                let ClaimName { namespace, name, .. } = &attempt.claim;
                let text = format!("claim {namespace}/{name} is not prepared: {why}");
                tracing::warn!("{}", printable(&text));
            }
            results.push(result);
        }
        results
    }

    /// Returns the claim's lease once its devices are ready. The lease outlasts a call that times
    /// out, so kubelet's next call finds the work further on.
    async fn lease(&self, attempt: &Attempt, deadline: Instant) -> Result<LeaseId, String> {
        let (claim, engine) = (&attempt.claim, &self.driver.engine);
        // The uid becomes part of a file's name.
        let is_plain = claim.uid.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        if !is_plain || !(1..=LONGEST_UID).contains(&claim.uid.len()) || claim.uid.starts_with('-')
        {
            return Err(format!("a claim's uid has 1 to {LONGEST_UID} letters, digits and dashes"));
        }
        let id = match allocation::fetch(&self.driver, claim).await {
            Ok(allocation) => self.open(attempt, &allocation, deadline).await?,
            Err(NoAllocation::Gone(why)) => return Err(why.into()),
            Err(NoAllocation::Unknown(why)) => {
                record::find(&engine.state(), &claim.uid).ok_or(why)?.0
            }
        };
        let prepared = timeout_at(deadline, engine.wait_while(id, LeaseState::Preparing)).await;
        prepared
            .map(|()| id)
            .map_err(|_| format!("the devices of lease {id} are still being prepared"))
    }

    async fn open(
        &self,
        attempt: &Attempt,
        allocation: &Allocation,
        deadline: Instant,
    ) -> Result<LeaseId, String> {
        let (claim, engine) = (&attempt.claim, &self.driver.engine);
        let containers = self.containers(attempt, allocation).await;
        // Nothing would ever unprepare a claim that kubelet has dropped.
        let is_dropped =
            checkpoint(&self.folder()).await.is_ok_and(|it| !it.contains_key(&claim.uid));
        let began = Instant::now();
        let (mut leasing, mut has_swept) = (Leasing::new(claim, allocation, containers), false);
        loop {
            if is_dropped || attempt.is_overtaken.load(Ordering::Relaxed) {
                return Err("kubelet has unprepared the claim since it asked for this".into());
            }
            let is_on = self.driver.is_on();
            let is_discovering = engine.is_discovering() || !engine.state().has_described_cards();
            let opened = {
                let mut state = engine.state();
                match record::find(&state, &claim.uid) {
                    Some((id, record)) if allocation.is_recorded_in(&record) => return Ok(id),
                    Some((id, _)) => release(&mut state, id, REALLOCATED),
                    None => {}
                }
                if !is_on {
                    return Err("Hostler's DRA driver has been turned off on this node".into());
                }
                leasing.open(&mut state)
            };
            let why = match opened {
                Ok(id) => return Ok(id),
                Err(Obstacle::Claimed(why)) if !has_swept => {
                    has_swept = true;
                    drop(timeout_at(deadline, self.sweep(true)).await);
                    why
                }
                Err(Obstacle::Claimed(why)) if began.elapsed() < HANDOVER_TIMEOUT => why,
                Err(Obstacle::Passing(why)) => why,
                Err(Obstacle::Unlisted(why)) if is_discovering => why,
                Err(Obstacle::Claimed(why) | Obstacle::Unlisted(why) | Obstacle::Lasting(why)) => {
                    return Err(why);
                }
            };
            if Instant::now() >= deadline {
                return Err(why);
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Reads the pod only if it has several requests, which spares most pods the call. A claim that
    /// was not made for one pod may get another at any time, and kubelet would not tell.
    async fn containers(&self, attempt: &Attempt, allocation: &Allocation) -> Option<Containers> {
        let (uid, name) = allocation.pods.get_key_value(allocation.owner.as_ref()?)?;
        let results = &allocation.results;
        let has_several = attempt.has_company
            || results.iter().any(|(it, _)| it.request != results[0].0.request)
            || record::live(&self.driver.engine.state())
                .values()
                .any(|it| it.uid != attempt.claim.uid && it.pods.contains_key(uid));
        if !has_several {
            return None;
        }
        containers::fetch(&self.driver, &attempt.claim.namespace, uid, name).await
    }

    /// Says how a runtime gets a lease's devices, once it can. If this fails the lease stays, since
    /// a pod may be running on it, and kubelet either calls again or unprepares the claim.
    async fn deliver(&self, id: LeaseId) -> Prepared {
        let engine = &self.driver.engine;
        let live = || {
            let state = engine.state();
            let lease = state.lease(id).map_err(|refusal| refusal.error)?;
            let record = record::Record::of(lease).filter(|_| lease.outcome.is_none());
            let record = record.ok_or_else(|| format!("lease {id} {}", lease.ending()))?;
            Ok::<_, String>((record, lease.request.options.clone()))
        };
        let (record, options) = live()?;
        let devices = Vec::from_iter(record.devices().cloned());
        self.find_new_nodes(&devices).await;
        // This fails if a node is missing, where a spec would only leave the device out.
        hostler_cdi::container_edits(engine, &devices, &options).await?;
        self.specs.recheck().await;
        if !self.specs.has_written(id).await {
            live()?;
            let problem = self.specs.problems().pop_first();
            return Err(
                problem.map_or("its CDI spec is not written yet".into(), |it| it.to_string())
            );
        }
        let device = |Given { request, pool, name, share_id, .. }: &Given| PreparedDevice {
            request: request.clone(),
            pool: pool.clone(),
            name: name.clone(),
            cdi_name: specs::cdi_name(&record.uid, request),
            share_id: share_id.clone(),
        };
        Ok(record.given.iter().map(device).collect())
    }

    /// On a fresh host a driver makes some of its control nodes late, perhaps since the last
    /// discovery. A container that started without them would never get them.
    async fn find_new_nodes(&self, devices: &[DeviceId]) {
        let engine = &self.driver.engine;
        let inventory = engine.state().ledger().inventory().clone();
        let absent =
            devices.iter().filter_map(|id| inventory.get(id)).flat_map(|it| &it.absent_nodes);
        let settings = engine.settings();
        let roots = [Some(settings.discovery.root.as_path()), settings.driver.folder()];
        let relative = absent.filter_map(|node| node.strip_prefix("/").ok());
        let paths = relative.flat_map(|node| roots.iter().flatten().map(move |it| it.join(node)));
        let paths = Vec::from_iter(paths);
        if !paths.is_empty() && off_thread(move || paths.iter().any(|it| it.exists())).await {
            engine.rediscover(DISCOVERY_TIMEOUT).await;
        }
    }

    /// Ends the claims' leases at once, and stops the calls that are still preparing them.
    pub(super) fn end(&self, claims: &[ClaimName]) -> Vec<LeaseId> {
        for attempt in claims.iter().flat_map(|claim| self.attempts_at(&claim.uid)) {
            attempt.is_overtaken.store(true, Ordering::Relaxed);
        }
        let mut state = self.driver.engine.state();
        let ids =
            Vec::from_iter(claims.iter().filter_map(|it| Some(record::find(&state, &it.uid)?.0)));
        ids.iter().for_each(|&id| release(&mut state, id, "kubelet has unprepared its claim"));
        ids
    }

    /// The scheduler hands the devices on as soon as kubelet has the answer, so that waits until
    /// they are free. It does not wait for a process that stays, or the pod could not be deleted.
    pub(super) async fn await_release(&self, ids: Vec<LeaseId>) {
        let engine = &self.driver.engine;
        let is_stuck = |id| {
            let state = engine.state();
            state.awaits_store(id) || state.notes.is_stuck(id)
        };
        let deadline = Instant::now() + UNPREPARE_TIMEOUT;
        self.specs.settle().await;
        for id in ids {
            let released = async {
                while !is_stuck(id) && engine.lease_changes(id, LeaseState::Releasing).await {}
            };
            drop(timeout_at(deadline, released).await);
        }
    }
}
