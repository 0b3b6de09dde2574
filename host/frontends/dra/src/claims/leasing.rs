//! Opens the lease for the devices that the scheduler has chosen, once nothing is in its way.

use std::collections::BTreeMap;

use hostler_core::{
    Availability, DeviceId, Grant, Lease, LeaseId, Options, RequestSpec, WHOLE, blocked_by,
};
use hostler_engine::admission::spec;
use hostler_engine::partitioning::{Loan, Progress, borrow};
use hostler_engine::{NodeState, clock};
use hostler_kubernetes::{MANAGER, leases};

use super::allocation::Allocation;
use super::containers::Containers;
use super::parameters::{self, Asked, main_request};
use super::record::{Given, Record};
use crate::catalog::{Target, locate};
use crate::kubelet::ClaimName;
use crate::shares::thousandths;

const REASON: &str = "Kubernetes' scheduler chose them";

/// Why a claim has no lease yet.
pub enum Obstacle {
    /// It will pass by itself.
    Passing(String),
    /// The node has no such device, or has not found it yet.
    Unlisted(String),
    /// Another claim has the device, which kubelet may have forgotten.
    Claimed(String),
    Lasting(String),
}

/// One try at a claim's lease after another.
pub struct Leasing<'a> {
    claim: &'a ClaimName,
    allocation: &'a Allocation,
    containers: Option<Containers>,
    /// By the device's name in the slices. They keep each part until the lease has it.
    loans: BTreeMap<&'a str, Loan>,
}

impl<'a> Leasing<'a> {
    pub fn new(
        claim: &'a ClaimName,
        allocation: &'a Allocation,
        containers: Option<Containers>,
    ) -> Self {
        Self { claim, allocation, containers, loans: BTreeMap::new() }
    }

    pub fn open(&mut self, state: &mut NodeState) -> Result<LeaseId, Obstacle> {
        let results = &self.allocation.results;
        let targets = results
            .iter()
            .map(|(it, _)| locate(state, &it.device).ok_or_else(|| unlisted(&it.device)));
        let targets: Vec<Target> = targets.collect::<Result<_, _>>()?;
        // This comes first, or each of kubelet's tries at a wrong claim would split a card again.
        let options = self.options(state, &targets).map_err(Obstacle::Lasting)?;
        let given = self.find_devices(state, targets)?;
        let inventory = state.ledger().inventory().clone();
        let mut shares = BTreeMap::<usize, u32>::new();
        for (given, (result, _)) in given.iter().zip(results) {
            for id in &given.devices {
                let at = inventory.position(id).ok_or_else(|| unlisted(&given.name))?;
                if inventory.owner(at) != Some(MANAGER) {
                    return Err(unlisted(&given.name));
                }
                if !given.admin {
                    *shares.entry(at).or_default() +=
                        thousandths(&inventory.devices()[at], result.consumed_capacity.as_ref());
                }
            }
        }
        shares.iter().try_for_each(|(&at, &share)| require_free(state, at, share))?;

        let ClaimName { namespace, name, uid } = self.claim.clone();
        let pods = self.allocation.pods.iter().map(|(uid, name)| (uid.clone(), Some(name.clone())));
        let containers = self.containers.clone();
        let record = Record { namespace, name, uid, pods: pods.collect(), given, containers };
        let mut grant = Grant::of_shares(&inventory, &shares, REASON.into(), clock::now());
        grant.preparing = grant.devices.iter().any(|held| held.steps.prepare);
        for held in grant.devices.iter_mut().filter(|held| held.share < WHOLE) {
            let total = inventory.get(&held.id).and_then(|device| device.memory_to_share());
            held.memory = total.map(|it| it.saturating_mul(held.share.into()) / u64::from(WHOLE));
        }
        let opened = leases::submit(state, record.units(), grant, record.workload(), options);
        opened.map_err(|refusal| Obstacle::Lasting(refusal.error))
    }

    /// The lease's options. A part that does not exist yet takes those that its card takes.
    fn options(&self, state: &NodeState, targets: &[Target]) -> Result<Options, String> {
        let inventory = state.ledger().inventory();
        let (mut devices, mut asked) = (Vec::new(), Vec::new());
        for ((result, options), target) in self.allocation.results.iter().zip(targets) {
            let options = options.as_ref().map_err(String::clone)?;
            let at = match target {
                Target::Device(at) => Some(*at),
                Target::Site { card, .. } => inventory.position(card),
            };
            let Some(at) = at.filter(|_| result.admin_access != Some(true)) else { continue };
            let (request, plugin) = (main_request(&result.request), inventory.plugin(at));
            let listed = state.plugins.manifest(plugin).and_then(|it| it.options.as_deref());
            asked.push(Asked { request, plugin, listed: listed.unwrap_or_default(), options });
            devices.push(inventory.devices()[at].id.to_string());
        }
        let options = parameters::join(&asked)?;
        require_taken(state, devices, &options).map(|()| options)
    }

    /// Asks for all the parts at once, and says what each result stands for once they exist.
    fn find_devices(
        &mut self,
        state: &mut NodeState,
        targets: Vec<Target>,
    ) -> Result<Vec<Given>, Obstacle> {
        let mut found = Vec::new();
        for ((result, _), target) in self.allocation.results.iter().zip(targets) {
            let admin = result.admin_access == Some(true);
            let devices = self.devices_of(state, &result.device, target, admin);
            found.push(devices.map(|devices| Given {
                request: main_request(&result.request).into(),
                pool: result.pool.clone(),
                name: result.device.clone(),
                share_id: result.share_id.clone(),
                admin,
                devices,
            }));
        }
        found.into_iter().collect()
    }

    fn devices_of(
        &mut self,
        state: &mut NodeState,
        name: &'a str,
        target: Target,
        admin: bool,
    ) -> Result<Vec<DeviceId>, Obstacle> {
        let (card, site) = match target {
            Target::Device(at) => (state.ledger().inventory().devices()[at].id.clone(), None),
            Target::Site { card, site } => (card, Some(site)),
        };
        // Monitoring changes no card. A part's card can be monitored whether the part exists or not.
        if admin {
            return Ok(vec![card]);
        }
        let label = state.ledger().inventory().label_of(&card);
        let wanted = site.as_ref().map_or("be made whole".into(), |site| format!("get {site}"));
        let loan = self.loans.entry(name).or_insert_with(|| borrow(state, &card, site));
        loan.devices(state).map_err(|progress| match progress {
            Progress::Changing => Obstacle::Passing(format!("{label} is being repartitioned")),
            Progress::Waiting(why) => {
                Obstacle::Passing(format!("{label} cannot {wanted} yet: {why}"))
            }
            Progress::Failed(why) => Obstacle::Lasting(format!("{label} cannot {wanted}: {why}")),
        })
    }
}

fn unlisted(name: &str) -> Obstacle {
    Obstacle::Unlisted(format!(
        "{name} is not one of Kubernetes' devices on this node now; unless it comes back, delete \
         the pod"
    ))
}

/// Checks the options as those of `hostler run` are checked.
fn require_taken(state: &NodeState, devices: Vec<String>, options: &Options) -> Result<(), String> {
    if options.is_empty() {
        return Ok(());
    }
    let ledger = state.ledger();
    let asked = RequestSpec { devices, options: options.clone(), ..Default::default() };
    let checked = spec::read(&asked, ledger.inventory())
        .and_then(|_| spec::placement(state, true, &asked, ledger.queues().get(MANAGER.name)));
    checked.map(drop).map_err(|refusal| format!("the parameters are wrong: {}", refusal.error))
}

/// The scheduler's view lags behind the node's, so the ledger has the last word.
fn require_free(state: &NodeState, at: usize, share: u32) -> Result<(), Obstacle> {
    let (ledger, device) = (state.ledger(), &state.ledger().inventory().devices()[at]);
    let label = device.label();
    if let Some(maintenance) = ledger.maintenance() {
        return Err(Obstacle::Lasting(format!("the node is in maintenance, {maintenance}")));
    }
    let availability = ledger.availability(at);
    if availability.is_out() {
        return Err(Obstacle::Lasting(format!("{label} is {availability}")));
    }
    let holders = Vec::from_iter(ledger.holders(at).filter_map(|id| ledger.get(id)));
    let taken = |lease: &&Lease| {
        let own = lease.devices().iter().find(|held| held.id == device.id);
        own.filter(|_| Record::of(lease).is_some()).map_or(WHOLE, |held| held.share)
    };
    let live = Vec::from_iter(holders.iter().copied().filter(|it| it.outcome.is_none()));
    if live.iter().map(taken).sum::<u32>() + share > WHOLE {
        let Some(holder) = live.first() else {
            return Err(Obstacle::Lasting(format!("the claim asks for more than all of {label}")));
        };
        let why = format!("{label} is held by {}", holder.label());
        return Err(match Record::of(holder) {
            Some(_) => Obstacle::Claimed(why + ", whose claim kubelet has not unprepared yet"),
            None => Obstacle::Lasting(why),
        });
    }
    if holders.iter().map(taken).sum::<u32>() + share > WHOLE {
        let stuck = holders.iter().find(|it| state.notes.is_stuck(it.id));
        return Err(match stuck.map(|it| (it.id, state.notes.blockers(it.id))) {
            Some((id, blockers @ [_, ..])) => {
                Obstacle::Lasting(format!("lease {id} has ended, but {}", blocked_by(blockers)))
            }
            _ => Obstacle::Passing(format!("the last lease on {label} is still being released")),
        });
    }
    match availability {
        Availability::Ready | Availability::Degraded => Ok(()),
        _ => Err(Obstacle::Passing(format!("{label} is {availability}"))),
    }
}
