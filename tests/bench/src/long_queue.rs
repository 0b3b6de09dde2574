//! What a lease costs while other users read about 10,000 waiters, and the memory that is left when
//! those have gone.

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use hostler_api::{NewLease, Status};
use hostler_core::LeaseState;
use procfs::process::Process;
use rustix::process::Uid;

use super::daemon::Daemon;
use super::footprint::Memory;
use super::loads::NOBODY;
use super::reader::Reader;
use super::times::Times;

pub const CONFIG: &str = "leases.enter-within = '1d'\n";
const WAITERS: usize = 10_000;
/// The waiters want a GPU that is held, so the other GPUs can still be leased.
const HOLDER: &str = r#"{"devices": ["0"]}"#;
const WAITER: &str = r#"{"devices": ["0"], "wait": true}"#;
const LEASE: &str = r#"{"resources": {"gpu": 2}}"#;

const READERS: [u32; 2] = [NOBODY, NOBODY - 1];
const STATUS: &[&str] = &["/v1/status"];
const OTHER_REPORTS: &[&str] = &[
    "/v1/leases",
    "/v1/jobs",
    "/v1/queues",
    "/metrics",
    "/v1/overview",
    "/v1/waiters?search=root",
];

const REQUESTS: u32 = 2000;
const PERIOD: Duration = Duration::from_millis(3);
/// Long enough for the daemon to notice that it is at rest.
const REST: Duration = Duration::from_secs(6);

pub async fn run(daemon: &Daemon) -> Result<()> {
    daemon.ready().await?;
    set_permissions(daemon.path(""), Permissions::from_mode(0o755))?;
    let process = Process::new(daemon.pid().cast_signed())?;
    let at_rest = async || {
        tokio::time::sleep(REST).await;
        Memory::of([&process])
    };
    println!("idle, before any lease: {}", at_rest().await?);

    // The same requests map the same code, so the last figure differs only by what the queue left.
    with_queue(daemon, 10, async || {
        let all = [STATUS, OTHER_REPORTS].concat();
        beside_readers(daemon, &all, 10, LEASE, 100).await.map(drop)
    })
    .await?;
    let idle = at_rest().await?;
    println!("idle, after a queue of 10: {idle}");

    with_queue(daemon, WAITERS, async || {
        let unread = paced(daemon, LEASE, REQUESTS).await?;
        println!("with {WAITERS} waiters: {}\n  a lease: {unread}", Memory::of([&process])?);
        for (what, request, reports, routes) in [
            ("a lease", LEASE, "statuses", STATUS),
            ("joining the queue", WAITER, "statuses", STATUS),
            ("a lease", LEASE, "other reports", OTHER_REPORTS),
        ] {
            let (times, read) = beside_readers(daemon, routes, WAITERS, request, REQUESTS).await?;
            let slowest = times.percentile(100);
            println!(
                "  {what}, while others read {read} {reports}: {times}, the slowest {slowest:.2?}"
            );
        }
        Ok(())
    })
    .await?;
    let after = at_rest().await?;
    let growth = (after.proportional / idle.proportional - 1.0) * 100.0;
    println!("idle, after that queue: {after}; {growth:.1}% more PSS than after the queue of 10");
    Ok(())
}

async fn with_queue(
    daemon: &Daemon,
    waiters: usize,
    work: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let (mut client, waiter) = (daemon.client(), serde_json::from_str(WAITER)?);
    let mut live = vec![client.lease(&serde_json::from_str(HOLDER)?).await?.id];
    for _ in 0..waiters {
        live.push(client.lease(&waiter).await?.id);
    }
    work().await?;
    let mut client = daemon.client();
    for id in live.into_iter().rev() {
        client.release(id).await?;
    }
    daemon.idle().await
}

/// Returns the requests' times, and how many answers the readers got meanwhile.
async fn beside_readers(
    daemon: &Daemon,
    routes: &[&'static str],
    waiters: usize,
    request: &str,
    requests: u32,
) -> Result<(Times, usize)> {
    let over = Arc::new(AtomicBool::new(false));
    let readers = READERS.map(|uid| {
        let (socket, routes, over) = (daemon.path("socket"), routes.to_vec(), over.clone());
        std::thread::spawn(move || read(uid, &socket, &routes, waiters, &over))
    });
    let times = paced(daemon, request, requests).await;
    over.store(true, Relaxed);
    let counts = readers.map(|it| it.join().map_err(|_| anyhow!("a reader panicked"))?);
    Ok((times?, counts.into_iter().sum::<Result<_>>()?))
}

/// Reads the routes in turn until it is over, and returns how many answers it got.
fn read(
    uid: u32,
    socket: &Path,
    routes: &[&str],
    waiters: usize,
    over: &AtomicBool,
) -> Result<usize> {
    rustix::thread::set_thread_uid(Uid::from_raw(uid))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut reader, mut count, mut status) = (Reader::connect(socket).await?, 0, None);
        while count == 0 || !over.load(Relaxed) {
            for route in routes {
                let answer = reader.get(route).await?;
                status = if STATUS.contains(route) { Some(answer) } else { status };
                count += 1;
            }
        }
        status.map_or(Ok(()), |status| check(&serde_json::from_slice(&status)?, waiters))?;
        Ok(count)
    })
}

/// Fails unless a status has every waiter in order, and its devices, leases and queues agree.
fn check(status: &Status, waiters: usize) -> Result<()> {
    let positions = Vec::from_iter(status.leases.iter().filter_map(|lease| lease.position));
    ensure!(positions.len() >= waiters, "the status has only {} waiters", positions.len());
    ensure!(positions.iter().copied().eq(1..=positions.len()), "the positions have a gap");
    let accounts = status.queues.iter().flat_map(|queue| &queue.accounts);
    let waiting: usize = accounts.map(|account| account.waiting).sum();
    ensure!(waiting == positions.len(), "the queues and the leases disagree");
    let held: usize = status.leases.iter().map(|lease| lease.devices.len()).sum();
    let leased = status.devices.iter().filter(|device| !device.leases.is_empty()).count();
    ensure!(held == leased, "the devices and the leases disagree");
    Ok(())
}

/// Makes a request once in each period. One that is late is timed from when it was due, so a stall
/// counts against every request that it delays, and not against only one.
async fn paced(daemon: &Daemon, request: &str, requests: u32) -> Result<Times> {
    let request: NewLease = serde_json::from_str(request)?;
    let expected = if request.wait { LeaseState::Waiting } else { LeaseState::Active };
    let (mut client, mut times, first) = (daemon.client(), Times::default(), Instant::now());
    for round in 1..=requests {
        let mut began = first + PERIOD * round;
        if let Some(early) = began.checked_duration_since(Instant::now()) {
            std::thread::sleep(early);
            began = Instant::now();
        }
        let lease = client.lease(&request).await.context("a timed request failed")?;
        times.add(began.elapsed());
        ensure!(lease.state == expected, "lease {} is {}", lease.id, lease.state);
        client.release(lease.id).await?;
    }
    Ok(times)
}
