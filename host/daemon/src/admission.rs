//! Turns what a caller asks for into a lease, and the caller into that lease's job.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use hostler_api::{Code, NewLease, NewPlacement, Placement, Refusal};
use hostler_core::{DeviceId, Inventory, Lease, LeaseId, Options, Request, User, printable};
use hostler_linux::{Caller, Job, boot};

use crate::accounts::Account;
use crate::books::Books;
use crate::error::{failed, refuse};
use crate::node::{Node, off_thread};
use crate::supervision;

const FIRST_CHECK: Duration = Duration::from_millis(500);
const MAX_KEYS: usize = 16;
const MAX_NAMED_DEVICES: usize = 1024;
const MAX_NAME: usize = 128;

/// Grants or queues a new lease. `socket` is the caller's connection.
pub async fn request(
    node: Arc<Node>,
    Account { user, admin }: Account,
    socket: Arc<OwnedFd>,
    new: NewLease,
) -> Result<LeaseId, Refusal> {
    if new.key.as_ref().is_some_and(|key| key.len() > MAX_NAME) {
        return Err(refuse(Code::Invalid, format!("a key may have at most {MAX_NAME} bytes")));
    }
    let request = understand(&node, &new.resources, &new.devices, &new.options).await?;
    let caller = if new.enter { Some(identify(&node, socket).await?) } else { None };
    let wait = new.wait || new.wait_ms.is_some();
    // A device that has only just appeared is no reason to be turned away.
    if !wait && node.books().ledger().awaits_checks() {
        node.check_now(FIRST_CHECK).await;
    }
    let (lease, caller) = {
        let mut books = node.books();
        let same = |lease: &&Lease| lease.key == new.key && lease.user.uid == user.uid;
        if let Some(sent_before) = new.key.as_ref().and_then(|_| books.ledger().leases().find(same))
        {
            return Ok(sent_before.id);
        }
        let limit = node.config().leases.per_user;
        if !admin && books.ledger().count_for(user.uid) >= limit {
            let why =
                format!("{} has {limit} leases, which is the limit (leases.per-user)", user.name);
            return Err(refuse(Code::TooMany, why));
        }
        let lease = Lease {
            id: books.next_id(),
            within: caller.as_ref().and_then(|caller| enclosing(&books, caller, &user)),
            user,
            request,
            key: new.key,
            created: boot::wall_clock(),
            gives_up: new.wait_ms.map(|ms| boot::uptime().after(Duration::from_millis(ms))),
            expires: None,
            grant: None,
            outcome: None,
            detail: None,
        };
        let id = lease.id;
        let Some(caller) = caller else { return books.open(lease, wait, None).map(|()| id) };
        // So that a refusal costs no cgroup. The answer that counts comes after the move.
        books.consider(&lease, wait)?;
        (lease, caller)
    };
    let id = lease.id;
    join(node, id, caller, move |books, job| books.open(lease, wait, Some(job))).await.map(|()| id)
}

/// Makes the caller the job of a lease that has no process yet.
pub async fn enter(
    node: Arc<Node>,
    user: User,
    socket: Arc<OwnedFd>,
    id: LeaseId,
) -> Result<(), Refusal> {
    let caller = identify(&node, socket).await?;
    {
        let books = node.books();
        if books.job(id).is_some_and(|job| job.record().process == caller.process().id()) {
            return Ok(());
        }
        books.vacant(id)?;
        if let Some(outer) = enclosing(&books, &caller, &user) {
            let why = format!(
                "cannot enter lease {id} from within lease {outer}, which a job can only narrow"
            );
            return Err(refuse(Code::Conflict, why));
        }
    }
    join(node, id, caller, move |books, job| books.enter(id, job)).await
}

/// What a request would get. It changes nothing.
pub async fn place(node: &Node, new: NewPlacement) -> Result<Placement, Refusal> {
    let request = understand(node, &new.resources, &new.devices, &new.options).await?;
    let mut books = node.books();
    let inventory = books.ledger().inventory().clone();
    books.admit(&request, None)?;
    let among: Option<Vec<DeviceId>> =
        new.among.map(|names| find(&inventory, &names)).transpose()?;
    let free = |at: usize| match &among {
        Some(ids) => ids.contains(&inventory.devices()[at].id),
        None => books.ledger().holder(at).is_none(),
    };
    let Some(offer) = books.ledger().offer_among(&request, free) else {
        return Err(match among {
            Some(_) => {
                refuse(Code::Impossible, format!("cannot place {request} among those devices"))
            }
            None => refuse(Code::Busy, format!("cannot place {request} now: too few are free")),
        });
    };
    let choice = books.choose(offer);
    let devices = choice.devices().iter().map(|&at| inventory.devices()[at].id.clone()).collect();
    Ok(Placement { devices, reason: choice.reason, simulated: node.simulation.is_some() })
}

async fn understand(
    node: &Node,
    resources: &BTreeMap<String, u32>,
    devices: &[String],
    options: &Options,
) -> Result<Request, Refusal> {
    if resources.is_empty() && devices.is_empty() {
        let why = r#"the request names no resources or devices; for none, send {"resources": {"gpu": 0}}"#;
        return Err(refuse(Code::Invalid, why));
    }
    if resources.len() > MAX_KEYS || devices.len() > MAX_NAMED_DEVICES {
        let why = format!(
            "a request may name {MAX_KEYS} resources and {MAX_NAMED_DEVICES} devices at most"
        );
        return Err(refuse(Code::Invalid, why));
    }
    if resources.keys().chain(devices).any(|name| name.is_empty() || name.len() > MAX_NAME) {
        return Err(refuse(
            Code::Invalid,
            format!("a resource's or device's name has 1 to {MAX_NAME} bytes"),
        ));
    }
    let word = |name: &str| {
        (1..=64).contains(&name.len())
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    let sound = |(name, value): (&String, &String)| {
        word(name) && value.len() <= MAX_NAME && printable(value) == *value
    };
    if options.len() > MAX_KEYS || !options.iter().all(sound) {
        let why = format!(
            "a request may have {MAX_KEYS} options, each a word with one line of up to {MAX_NAME} bytes"
        );
        return Err(refuse(Code::Invalid, why));
    }
    let read = |books: &Books| {
        let inventory = books.ledger().inventory();
        let mut request = Request {
            resources: resources.clone(),
            devices: find(inventory, devices)?,
            options: options.clone(),
        };
        // Equal requests must look equal, to wait in one line. A zero matters only as a
        // contradiction.
        let named = Vec::from_iter(request.devices.iter().filter_map(|id| inventory.get(id)));
        request
            .resources
            .retain(|key, count| *count > 0 || named.iter().any(|d| d.answers_to(key)));
        Ok(request)
    };
    // A plugin that has not answered yet may bring the devices that are wanted, or that a job
    // must be denied. One that is slow does not hold up requests for the others' devices.
    let known = |books: &Books| {
        let request = read(books).ok().filter(|_| !books.ledger().inventory().devices().is_empty());
        request.is_some_and(|request| books.ledger().admit(&request, None).is_ok())
    };
    let mut undiscovered = node.undiscovered.subscribe();
    while *undiscovered.borrow_and_update() > 0 && !known(&node.books()) {
        undiscovered.changed().await.map_err(failed)?;
    }
    read(&node.books())
}

fn find<C: FromIterator<DeviceId>>(inventory: &Inventory, names: &[String]) -> Result<C, Refusal> {
    let ids = names.iter().map(|name| inventory.find(name).map(|device| device.id.clone()));
    ids.collect::<Result<_, _>>().map_err(|unknown| refuse(Code::Impossible, unknown))
}

async fn identify(node: &Node, socket: Arc<OwnedFd>) -> Result<Caller, Refusal> {
    let isolator = node.isolator.clone();
    off_thread(move || isolator.caller(socket.as_fd())).await.map_err(failed)
}

/// The innermost lease that the caller runs in.
fn enclosing(books: &Books, caller: &Caller, user: &User) -> Option<LeaseId> {
    let genuine = |&&(id, cgroup): &&(LeaseId, Option<u64>)| {
        // A mark in the environment proves nothing, so it counts only for the lease's own user.
        let own = || books.ledger().get(id).is_some_and(|lease| lease.user.uid == user.uid);
        books.job(id).is_some_and(|job| job.cgroup_id() == cgroup) && (cgroup.is_some() || own())
    };
    caller.enclosing.iter().find(genuine).map(|&(id, _)| id)
}

/// Confines the caller and hands the job to the books, or else puts the caller back.
async fn join(
    node: Arc<Node>,
    id: LeaseId,
    caller: Caller,
    take_on: impl FnOnce(&mut Books, Arc<Job>) -> Result<(), Refusal> + Send + 'static,
) -> Result<(), Refusal> {
    // Before the first await, so that no other request has taken the id or entered the lease.
    let guarded = node.books().plan_job(id, &node.isolator.plan(&caller, id))?;
    // A task of its own, so that it is seen through even if the caller hangs up.
    let task = tokio::spawn(async move {
        let isolator = node.isolator.clone();
        let job = match off_thread(move || isolator.confine(caller, id, &guarded)).await {
            Ok(job) => Arc::new(job),
            Err(error) => {
                node.books().drop_job(id);
                return Err(failed(error));
            }
        };
        let taken = take_on(&mut node.books(), job.clone());
        if taken.is_ok() {
            tokio::spawn(supervision::supervise(node, id, job));
        } else {
            supervision::disband(id, &job).await;
            node.books().drop_job(id);
        }
        taken
    });
    task.await.map_err(failed)?
}
