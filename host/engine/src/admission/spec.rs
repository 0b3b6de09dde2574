//! Reads what a caller asks for, and refuses what makes no sense on any node.

use std::collections::BTreeSet;
use std::time::Duration;

use hostler_core::{
    Amount, Code, DeviceId, Inventory, LONGEST_JOB_NAME, Lease, LeaseId, Portion, Queue, Refusal,
    Request, RequestSpec, Selector, Terms, and_list, is_job_name, is_option_name, printable, span,
};
use hostler_sandbox::{Interface, Plugin};

use super::options;
use crate::accounts::Account;
use crate::error::failed;
use crate::plugins::Policies;
use crate::settings::Settings;
use crate::throttle::long_poll;
use crate::{Engine, NodeState, clock};

const MAX_KEYS: usize = 16;
const MAX_NAMED_DEVICES: usize = 1024;
pub const MAX_NAME: usize = 128;
const MAX_TIME_LIMIT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

pub(super) fn invalid<T>(why: impl std::fmt::Display) -> Result<T, Refusal> {
    Err(Refusal::new(Code::Invalid, why))
}

/// Looks up the names in a request, among the devices that are known now.
pub fn read(spec: &RequestSpec, inventory: &Inventory) -> Result<Request, Refusal> {
    check_sizes(spec)?;
    let part = part(spec)?;
    let count = |amount: &Amount| amount.whole().unwrap_or(1);
    let mut request = Request {
        resources: spec.resources.iter().map(|(key, n)| (key.clone(), count(n))).collect(),
        devices: find(inventory, &spec.devices)?,
        options: spec.options.clone(),
        select: spec.select.clone(),
        part,
        restrictions: Vec::new(),
    };
    // Equal requests must compare equal to share a line in the queue. A count of zero is kept
    // only if it contradicts a named device.
    let named = Vec::from_iter(request.devices.iter().filter_map(|id| inventory.get(id)));
    let is_named = |key: &str| named.iter().any(|device| device.answers_to(key));
    request.resources.retain(|key, count| *count > 0 || is_named(key));
    if let Some(kind) = request.implied_connection(inventory) {
        request.select.connected_by = Some(kind);
    }
    check_fraction(spec, &request, inventory).map(|()| request)
}

/// Like [`read`], but waits for the plugins that have not answered yet.
pub async fn resolve(engine: &Engine, spec: &RequestSpec) -> Result<Request, Refusal> {
    // No plugin's answer could mend these mistakes.
    check_sizes(spec)?;
    part(spec)?;
    let read = |state: &NodeState| read(spec, state.ledger().inventory());
    // A plugin that has not answered yet may bring the devices that are wanted, or that a job
    // must be denied. One that is slow does not hold up requests for the others' devices.
    let is_admissible = |state: &NodeState| {
        let ledger = state.ledger();
        !ledger.inventory().devices().is_empty()
            && read(state).is_ok_and(|request| ledger.admit(&request, None, None).is_ok())
    };
    let mut undiscovered = engine.undiscovered.subscribe();
    while *undiscovered.borrow_and_update() > 0 && !is_admissible(&engine.state()) {
        long_poll(undiscovered.changed()).await.map_err(failed)?;
    }
    let request = {
        let state = engine.state();
        read(&state).map_err(|refusal| state.with_discovery_errors(refusal))?
    };
    crate::partitioning::adapt(engine, request).await
}

/// Whether a name that a front end passes on is fit to be stored and shown.
pub fn is_line(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.len()) && printable(text) == text
}

pub fn check_job_name(name: &str) -> Result<(), Refusal> {
    if !is_job_name(name) {
        return invalid(format!("a job's name is one line of 1 to {LONGEST_JOB_NAME} characters"));
    }
    Ok(())
}

pub(super) fn check_names(name: Option<&str>, key: Option<&str>) -> Result<(), Refusal> {
    if key.is_some_and(|key| key.len() > MAX_NAME) {
        return invalid(format!("a key may have at most {MAX_NAME} bytes"));
    }
    name.map_or(Ok(()), check_job_name)
}

pub(super) fn check_reservation(spec: &RequestSpec) -> Result<(), Refusal> {
    if spec.preemptible || spec.signal.is_some() {
        return invalid("a reservation has no job, so it cannot be preemptible or have a signal");
    }
    Ok(())
}

fn check_sizes(spec: &RequestSpec) -> Result<(), Refusal> {
    let RequestSpec { resources, devices, options, .. } = spec;
    let Selector { models, labels, attributes, connected_by, .. } = &spec.select;
    if resources.is_empty() && devices.is_empty() {
        return invalid(
            r#"the request names no resources or devices; for none, send {"resources": {"gpu": 0}}"#,
        );
    }
    if resources.len() > MAX_KEYS || devices.len() > MAX_NAMED_DEVICES {
        return invalid(format!(
            "a request may name {MAX_KEYS} resources and {MAX_NAMED_DEVICES} devices at most"
        ));
    }
    if models.len() > MAX_KEYS || labels.len() > MAX_KEYS || attributes.len() > MAX_KEYS {
        return invalid(format!(
            "a request may name {MAX_KEYS} models, {MAX_KEYS} labels and {MAX_KEYS} attributes at most"
        ));
    }
    let line = |text: &String| text.len() <= MAX_NAME && printable(text) == *text;
    let mut names = resources.keys().chain(devices).chain(&spec.queue).chain(&spec.placement);
    if names.any(|name| name.is_empty() || name.len() > MAX_NAME) {
        return invalid(format!(
            "the name of a resource, device, queue or policy has 1 to {MAX_NAME} bytes"
        ));
    }
    if !models.iter().chain(labels.keys()).chain(labels.values()).all(line) {
        return invalid(format!("a model or a label is one line of up to {MAX_NAME} bytes"));
    }
    if connected_by.as_ref().is_some_and(|kind| !is_option_name(kind)) {
        return invalid("a kind of link is one word, like nvlink or xgmi");
    }
    let is_option = |(name, value): (&String, &String)| is_option_name(name) && line(value);
    if options.len() > MAX_KEYS || !options.iter().all(is_option) {
        return invalid(format!(
            "a request may have {MAX_KEYS} options, each a word with one line of up to {MAX_NAME} bytes"
        ));
    }
    Ok(())
}

fn part(spec: &RequestSpec) -> Result<Option<Portion>, Refusal> {
    let fractions = spec.resources.iter().filter(|(_, amount)| amount.whole().is_none());
    if let Some((key, amount)) = fractions.clone().find(|(_, amount)| **amount > Amount::ONE) {
        let count = amount.0.div_ceil(Amount::ONE.0);
        let flag = if key == "gpu" { "--gpus ".into() } else { format!("--resource {key}=") };
        return invalid(format!(
            "cannot lease {}, because a lease has the same share of each of its devices: ask for \
             part of one, or for several with a share of each, like `{flag}{count} --share {}`; \
             for whole ones, write `{flag}{count}`",
            amount.named(key),
            Amount(amount.0 / count)
        ));
    }
    let shares = fractions.map(|(_, amount)| *amount).chain(spec.share).map(Portion::Share);
    match Vec::from_iter(shares.chain(spec.memory.map(Portion::Memory)))[..] {
        [] | [Portion::Share(Amount::ONE)] => Ok(None),
        [Portion::Share(share)] if share.0 == 0 || share > Amount::ONE => {
            invalid(format!("a share is more than 0 and at most 1, not {share}"))
        }
        [Portion::Memory(0)] => invalid("a share's memory must be more than 0"),
        [part] => Ok(Some(part)),
        _ => invalid("a request may have one fraction, share or amount of memory, not several"),
    }
}

/// A request's part is taken of all its GPUs, or else of all its devices. So a fraction must not
/// stand beside a whole number that it would then apply to.
fn check_fraction(
    spec: &RequestSpec,
    request: &Request,
    inventory: &Inventory,
) -> Result<(), Refusal> {
    let Some((shared, _)) = spec.resources.iter().find(|(_, n)| n.whole().is_none()) else {
        return Ok(());
    };
    let gpus =
        |key: &str| inventory.devices().iter().any(|d| d.answers_to(key) && d.class == "gpu");
    let named = request.devices.iter().filter_map(|id| inventory.get(id));
    let named = named.filter(|device| !device.answers_to(shared)).map(|device| &device.resource);
    let mut others = request.resources.keys().filter(|key| *key != shared).chain(named);
    match others.find(|other| gpus(other) || !gpus(shared)) {
        Some(other) => {
            invalid(format!("part of one {shared} cannot be leased together with {other}"))
        }
        None => Ok(()),
    }
}

pub fn find<C: FromIterator<DeviceId>>(
    inventory: &Inventory,
    names: &[String],
) -> Result<C, Refusal> {
    let ids = names.iter().map(|name| inventory.find(name).map(|device| device.id.clone()));
    ids.collect::<Result<_, _>>().map_err(|unknown| Refusal::new(Code::Impossible, unknown))
}

pub fn check_time(time: Duration) -> Result<(), Refusal> {
    if time.is_zero() || time > MAX_TIME_LIMIT {
        return invalid(
            "a time limit is more than 0, and at most 10 years; leave it out for the default",
        );
    }
    Ok(())
}

/// Builds the lease that a request would become now, with its queue, time limit and policy. An
/// inner lease takes the outer lease's queue. It ends with that lease, so the queue's default and
/// longest times do not apply to it.
pub fn draft(
    state: &NodeState,
    account: &Account,
    spec: &RequestSpec,
    request: &Request,
    time: Option<Duration>,
    within: Option<LeaseId>,
) -> Result<Lease, Refusal> {
    let outer = within.and_then(|id| state.ledger().get(id));
    time.map(check_time).transpose()?;
    let (queue, time) = match outer {
        Some(outer) => (state.ledger().queues().get(&outer.terms.queue), time),
        None => {
            let Account { user, groups, admin, .. } = account;
            let queue = state.ledger().queues().choose(spec.queue.as_deref(), user, groups, *admin);
            let queue = queue.map_err(|why| match why {
                hostler_core::NoQueue::Unknown { .. } => Refusal::new(Code::Impossible, why),
                hostler_core::NoQueue::Closed { .. } => Refusal::new(Code::Forbidden, why),
            })?;
            (queue, queue.time_limit(time).map_err(|why| Refusal::new(Code::Impossible, why))?)
        }
    };
    let placement = placement(state, account.admin, spec, queue)?;
    outer.map(|outer| options::require_prepared(state, spec, outer)).transpose()?;
    if let Some((signal, limit)) = spec.signal.zip(time).filter(|(it, limit)| it.grace >= *limit) {
        let (name, grace, limit) = (signal.name(), span(signal.grace), span(limit));
        return invalid(format!(
            "{name} cannot come {grace} before the end of a job whose time limit is {limit}; give \
             --signal a shorter time"
        ));
    }
    let terms = Terms {
        queue: queue.name.to_string(),
        time,
        placement,
        priority: spec.priority,
        preemptible: spec.preemptible,
        signal: spec.signal,
        groups: account.groups.as_slice().into(),
        ..Terms::default()
    };
    let (user, request) = (account.user.clone(), request.clone());
    Ok(Lease { within, ..Lease::new(state.next_id(), user, request, terms, clock::now()) })
}

/// Returns the policy that a request chooses. Fails if it may not, or if nothing takes an option.
pub fn placement(
    state: &NodeState,
    admin: bool,
    spec: &RequestSpec,
    queue: &Queue,
) -> Result<Option<String>, Refusal> {
    let plugin = |name: &str| state.plugins.plugin(name);
    placement_among(plugin, state.ledger().inventory(), &state.settings, admin, spec, queue)
}

/// Like [`placement`], without a daemon. `plugin` finds a running plugin by its name.
pub fn placement_among<'a>(
    plugin: impl Fn(&str) -> Option<&'a Plugin>,
    inventory: &Inventory,
    settings: &Settings,
    admin: bool,
    spec: &RequestSpec,
    queue: &Queue,
) -> Result<Option<String>, Refusal> {
    let placement = spec.placement.as_deref();
    if let Some(name) = placement.filter(|name| *name != queue.placement) {
        let open = &settings.scheduling.user_placements;
        if !admin && !open.iter().any(|open| open == name) {
            let open = and_list(BTreeSet::from_iter(open.iter().chain([&queue.placement])));
            let why = format!("a request cannot choose the placement {name:?}, only {open}");
            return Err(Refusal::new(Code::Forbidden, why));
        }
        let is_loaded = plugin(name).is_some_and(|it| it.exports(Interface::Placement));
        if !is_loaded && name != Policies::FIRST_FIT {
            let why = format!("no placement policy {name:?} is loaded");
            return Err(Refusal::new(Code::Impossible, why));
        }
    }
    let manifest = |name: &str| plugin(name).map(Plugin::manifest);
    let (admission, policy) =
        (&settings.scheduling.admission, placement.unwrap_or(&queue.placement));
    options::require_taken(inventory, admission, manifest, spec, policy, &queue.ordering)?;
    Ok(placement.map(Into::into))
}
