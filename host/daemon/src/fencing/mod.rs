//! Keeps the fence as the configuration wants it.

mod denials;
mod exempt;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use hostler_api::{self as api, FenceMode};
use hostler_core::Inventory;
use hostler_linux::{Fence, Isolator, Version};

use crate::Error;
use crate::beat::{NEARLY_A_SECOND, rest};
use crate::config::{Config, FenceConfig, Mistake, Source};
use crate::node::{Node, lock, off_thread};
use crate::store::Store;
use denials::Denials;
use exempt::Exemptions;

/// What the configuration says of the fence.
#[derive(Clone, Default, PartialEq)]
struct Rules {
    fence: FenceConfig,
    admin_group: Option<String>,
}

#[derive(Default)]
pub struct Fencing {
    /// Held by whoever changes the fence. They work on a copy, so that no request waits for them.
    rules: Mutex<Rules>,
    fence: Mutex<Option<Fence>>,
    denials: Mutex<Denials>,
}

impl Fencing {
    pub fn fence(&self) -> MutexGuard<'_, Option<Fence>> {
        lock(&self.fence)
    }

    /// Puts the fence where the configuration wants it, and lifts it from anywhere else. After an
    /// error it stands as it did. It may block.
    pub fn follow(
        &self,
        config: &Config,
        store: &Mutex<Store>,
        isolator: &Isolator,
    ) -> Result<(), Error> {
        let wanted = Rules { fence: config.fence.clone(), admin_group: config.admin_group.clone() };
        let before = self.fence().clone();
        let exempt_before = before.iter().flat_map(Fence::exempt_users).copied().collect();
        let exempt = match wanted.fence.mode {
            FenceMode::Off => BTreeSet::new(),
            _ => exempt::users(&wanted, &exempt_before)?,
        };
        let mut rules = lock(&self.rules);
        if let Some(fence) = self.fence().as_mut().filter(|_| *rules == wanted) {
            return Ok(fence.exempt(&exempt)?);
        }
        let store = lock(store);
        let fence = put_up(&wanted.fence, &exempt, &store, isolator).inspect_err(|_| {
            if before.is_some()
                && let Err(error) = put_up(&rules.fence, &exempt_before, &store, isolator)
            {
                tracing::error!("{error}");
            }
        })?;
        fence.iter().filter(|_| rules.fence != wanted.fence).for_each(log);
        (*rules, *self.fence()) = (wanted, fence);
        Ok(())
    }

    /// A slice comes and goes with its first and last user, and a fence goes with its cgroup.
    fn mend(&self) {
        let _turn = lock(&self.rules);
        let Some(mut fence) = self.fence().clone() else { return };
        if fence.mend() {
            log(&fence);
            *self.fence() = Some(fence);
        }
    }

    /// Reads who was denied, and follows the user database, which may keep it waiting.
    fn follow_people(&self, exemptions: &mut Exemptions) -> Result<(), Error> {
        let rules = lock(&self.rules).clone();
        let Some(fence) = self.fence().clone() else { return Ok(()) };
        let before = lock(&self.denials).clone();
        let denials = before.next(&fence)?;
        let denied = denials.uids();
        *lock(&self.denials) = denials;
        if !exemptions.are_due(!denied.is_subset(&before.uids())) {
            return Ok(());
        }
        let exempt = exempt::users(&rules, &(&denied | fence.exempt_users()))?;
        let turn = lock(&self.rules);
        let current = self.fence().clone().filter(|_| *turn == rules);
        if let Some(mut fence) = current {
            fence.exempt(&exempt)?;
            *self.fence() = Some(fence);
        }
        Ok(())
    }

    pub fn view(&self, isolator: &Isolator, inventory: &Inventory) -> api::Fence {
        let (fence, denials) = (self.fence(), lock(&self.denials));
        let cgroup = |(cgroup, error): (&str, Option<&str>)| api::FencedCgroup {
            cgroup: cgroup.into(),
            error: error.map(Into::into),
        };
        let (denials, unlisted) =
            fence.as_ref().map(|_| denials.view(inventory)).unwrap_or_default();
        api::Fence {
            mode: match fence.as_ref().map(Fence::enforces) {
                None => FenceMode::Off,
                Some(false) => FenceMode::Audit,
                Some(true) => FenceMode::Enforce,
            },
            unavailable: Fence::obstacle(isolator).map(|error| error.to_string()),
            cgroups: fence.iter().flat_map(Fence::cgroups).map(cgroup).collect(),
            denials,
            unlisted,
        }
    }
}

fn put_up(
    config: &FenceConfig,
    exempt: &BTreeSet<u32>,
    store: &Store,
    isolator: &Isolator,
) -> Result<Option<Fence>, Error> {
    let wanted = if config.mode == FenceMode::Off { &[][..] } else { &config.cgroups };
    let earlier = store.fences()?;
    if wanted.is_empty() && earlier.is_empty() {
        return Ok(None);
    }
    if wanted.is_empty() && isolator.version() != Ok(Version::V2) {
        return Err(Error::Unusable(format!(
            "the fence is still on {}, and would deny every job there\n  \
             help: start the daemon once as root on cgroup v2, with fence.mode = \"off\"",
            hostler_core::and_list(earlier)
        )));
    }
    let mut fence = Fence::plan(isolator, wanted, config.mode == FenceMode::Enforce)?;
    store.set_fences(&[&earlier, wanted].concat())?;
    fence.put_up(exempt, &earlier)?;
    store.set_fences(wanted)?;
    Ok((!wanted.is_empty()).then_some(fence))
}

fn log(fence: &Fence) {
    for (cgroup, trouble) in fence.cgroups() {
        match trouble {
            None => tracing::info!(cgroup, enforced = fence.enforces(), "fenced"),
            Some(trouble) => tracing::warn!(cgroup, "not fenced: {trouble}"),
        }
    }
}

pub fn blame(source: &Source, error: Error) -> Error {
    source.blame(Mistake::at(&["fence", "mode"], error))
}

pub async fn keep_up(node: Arc<Node>) {
    loop {
        rest(NEARLY_A_SECOND).await;
        if node.fence().is_some() {
            let node = node.clone();
            off_thread(move || node.fencing.mend()).await;
        }
    }
}

/// Apart from [`keep_up`], so that a user database that hangs leaves no cgroup unfenced.
pub async fn keep_people(shared: Arc<Node>) {
    let (mut exemptions, mut trouble) = (Exemptions::default(), None);
    loop {
        rest(NEARLY_A_SECOND).await;
        if shared.fence().is_none() {
            (*lock(&shared.fencing.denials), trouble) = (Denials::default(), None);
            continue;
        }
        let node = shared.clone();
        let outcome;
        (outcome, exemptions) =
            off_thread(move || (node.fencing.follow_people(&mut exemptions), exemptions)).await;
        let now = outcome.err().map(|error| error.to_string());
        now.iter().filter(|_| now != trouble).for_each(|why| tracing::warn!("{why}"));
        trouble = now;
    }
}
