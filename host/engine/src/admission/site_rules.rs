//! Has the admission plugins judge a request, or the extension of a lease.

use std::time::Duration;

use hostler_core::{Applicant, ApplicationKind, Code, Input, Lease, LeaseId, Refusal, and_list};

use super::authorize;
use crate::accounts::Account;
use crate::error::failed;
use crate::throttle::long_poll;
use crate::{Engine, NodeState, clock};

/// Returns the account with all of its groups, if a policy may ask for them. The lookup can be slow,
/// so call this before taking the state's lock.
pub async fn introduce(engine: &Engine, account: Account) -> Result<Account, Refusal> {
    // Just after a start, a plugin that is still being loaded must not count as missing.
    let mut undiscovered = engine.undiscovered.subscribe();
    while *undiscovered.borrow_and_update() > 0 && engine.state().lacks_admission_plugin() {
        long_poll(undiscovered.changed()).await.map_err(failed)?;
    }
    let wants_groups = {
        let state = engine.state();
        !state.settings.scheduling.admission.is_empty() || state.plugins.wanted.requesters
    };
    Ok(if wants_groups { engine.accounts().with_all_groups(account).await } else { account })
}

/// Gives a lease a new time limit, or as much of it as the plugins allow. Returns their notes.
pub async fn extend(
    engine: &Engine,
    account: Account,
    id: LeaseId,
    time: Duration,
) -> Result<Vec<String>, Refusal> {
    let account = introduce(engine, account).await?;
    let mut state = engine.state();
    let mut lease = state.lease(id)?.clone();
    authorize(&account, &lease)?;
    lease.terms.admission.clear();
    let has = lease.terms.time.replace(time);
    // The state machine refuses whatever else is not a real extension.
    if lease.grant.is_some() && lease.outcome.is_none() && has.is_some_and(|has| has < time) {
        if account.user.uid == lease.user.uid {
            lease.terms.groups = account.groups.as_slice().into();
        }
        state.judge(&mut lease, Applicant::new(ApplicationKind::Extension, account.admin))?;
        if lease.terms.time <= has {
            let why = format!("cannot extend lease {id}: {}", and_list(&lease.terms.admission));
            return Err(Refusal::new(Code::Forbidden, why));
        }
    }
    let (time, user) = (lease.terms.time.unwrap_or(time), account.user.name);
    state.handle(Input::Extend { id, time, user, admin: account.admin })?;
    Ok(lease.terms.admission)
}

impl NodeState {
    /// Lets the admission plugins refuse or narrow a lease. One within another is not judged, since
    /// it gets nothing that the outer lease does not have.
    pub fn judge(&self, lease: &mut Lease, applicant: Applicant) -> Result<(), Refusal> {
        let plugins = &self.settings.scheduling.admission;
        if plugins.is_empty() || lease.within.is_some() {
            return Ok(());
        }
        let (ledger, placement, now) = (self.ledger(), self.placement(), clock::now());
        let mut policies = self.plugins.policies.borrow_mut();
        ledger.judge(lease, applicant, plugins, now, |name, application, lease| {
            policies.admit(name, application, |wanted| placement.facts(ledger, wanted, lease))
        })
    }

    fn lacks_admission_plugin(&self) -> bool {
        self.settings.scheduling.admission.iter().any(|name| !self.plugins.has_admission(name))
    }
}
