//! `hostler demo`: a real daemon and real jobs, on a simulated node.
//!
//! The output of each command that it shows is real.

mod session;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use hostler_api::Status;
use hostler_core::{Isolation, LeaseState, Scope};
use session::Session;

use crate::atomic_write::replace;
use crate::output::print;
use crate::runtime::interruption;
use crate::screen::Screen;
use crate::status::overview;
use crate::try_open::{ALLOWED, TRY_OPEN};

const NODE: &str = "dgx1-v100";

pub async fn run() -> anyhow::Result<()> {
    let interrupted = interruption()?;
    print(&format!("Starting a daemon on a simulated {NODE}. Only the hardware is simulated.\n"))?;
    let mut session = Session::start(NODE)?;
    let result = tokio::select! {
        result = run_steps(&mut session) => Some(result),
        () = interrupted => None,
    };
    let stopped = session.stop().await;
    result.context("interrupted")?.and(stopped)?;
    print("\nThe daemon, its jobs and its folder have been removed.\n")
}

async fn run_steps(session: &mut Session) -> anyhow::Result<()> {
    let status = session.until(|status| !status.devices.is_empty()).await?;
    print(&format!("Leases here are {}: {}.\n", status.isolation, status.isolation_reason))?;
    session.until_all_are_checked().await?;
    open_devices(session, &status).await?;
    session.until(|status| status.leases.is_empty()).await?;
    take_over(session).await?;
    session.until(|status| status.leases.is_empty()).await?;
    sweep(session).await?;
    session.until(|status| status.leases.is_empty()).await?;
    fault(session, &status).await?;
    new_vendor(session).await
}

async fn open_devices(session: &mut Session, status: &Status) -> anyhow::Result<()> {
    print("\n1. A job asks for two GPUs, and then tries to open all eight.\n\n")?;
    let own_node = |device: &hostler_api::Device| {
        Some(device.nodes.iter().find(|node| node.scope == Scope::Exclusive)?.path.clone())
    };
    let nodes: Vec<PathBuf> = status.devices.iter().filter_map(own_node).collect();
    print(&format!("$ hostler run --verbose --gpus 2 -- hostler {TRY_OPEN} …/nvidia[0-7]\n"))?;
    let mut job = session.hostler(["run", "--verbose", "--gpus", "2", "--"])?;
    let ran = job.arg(std::env::current_exe()?).arg(TRY_OPEN).args(&nodes).output().await?;
    print(&String::from_utf8_lossy(&ran.stderr))?;
    ensure!(ran.status.success(), "the job failed");

    let results = String::from_utf8_lossy(&ran.stdout);
    for (device, result) in status.devices.iter().zip(results.lines()) {
        print(&format!("{}: {result}\n", device.label))?;
    }
    if status.isolation == Isolation::Advisory {
        return print(
            "\nAn advisory lease only tells the job which two are its own. As root, with\n\
             writable cgroups, the kernel denies it the other six.\n",
        );
    }
    ensure!(results.matches(ALLOWED).count() == 2, "the job was not kept to its two GPUs");
    Ok(())
}

async fn take_over(session: &mut Session) -> anyhow::Result<()> {
    print("\n2. One job takes six GPUs. Another wants four, and waits.\n\n")?;
    print("$ hostler run --gpus 6 -- sleep 600 &\n")?;
    let mut holder = session.hostler(["run", "--gpus", "6", "--", "sleep", "600"])?.spawn()?;
    session.until(|now| now.leases.iter().any(|it| it.state == LeaseState::Active)).await?;

    let script = "echo CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES";
    print(&format!("$ hostler run --gpus 4 -- sh -c '{script}' &\n"))?;
    let waiter = session.hostler(["run", "--gpus", "4", "--", "sh", "-c", script])?.spawn()?;
    let status =
        session.until(|status| status.leases.iter().any(|lease| lease.position.is_some())).await?;
    print(&format!("$ hostler status\n{}", overview(&status, Screen::of_stdout())))?;

    print("\n3. The first job is killed, and the waiter takes over.\n\n")?;
    print(&format!("$ kill -9 {}\n", holder.id().context("the first job has ended too soon")?))?;
    let killed = Instant::now();
    holder.kill().await?;
    let ran = waiter.wait_with_output().await?;
    let took = killed.elapsed().as_millis();
    print(&String::from_utf8_lossy(&[ran.stderr, ran.stdout].concat()))?;
    ensure!(ran.status.success(), "the waiter failed");
    print(&format!("\nFrom the kill to the waiter's last line: {took} ms.\n"))
}

async fn sweep(session: &mut Session) -> anyhow::Result<()> {
    print(
        "\n4. A sweep of twenty jobs is submitted. It needs no terminal, and one job fails.\n\n",
    )?;
    let script = "echo seed $HOSTLER_ARRAY_INDEX ran on $HOSTLER_DEVICES\n\
                  [ $HOSTLER_ARRAY_INDEX != 13 ] || { echo the loss is NaN; exit 3; }\n";
    std::fs::write(session.path("train.sh"), script)?;
    let submit = ["submit", "--gpus", "1", "--array", "1-20", "--", "sh", "train.sh"];
    let array = session.show(&submit).await?.context("the sweep was refused")?;
    let array = array.trim();
    ensure!(session.show(&["wait", array]).await?.is_none(), "the failed job went unnoticed");
    session.show(&["jobs", "--name", "sh train.sh"]).await?;
    session.show(&["logs", &format!("{array}_13")]).await?.context("the job has no output")?;
    Ok(())
}

async fn fault(session: &mut Session, status: &Status) -> anyhow::Result<()> {
    print("\n5. The kernel logs that a GPU has failed. Only that GPU goes out of service.\n\n")?;
    let address = status.devices.get(3).and_then(|device| device.pci.as_deref());
    let address = address.context("gpu 3 is missing")?;
    let line = format!("NVRM: GPU {address}: GPU has fallen off the bus.");
    session.show(&["sim", "log", &line]).await?;
    let leased = session.show(&["run", "--gpus", "8", "--", "true"]).await?;
    ensure!(leased.is_none(), "the failed GPU was leased");
    Ok(())
}

async fn new_vendor(session: &mut Session) -> anyhow::Result<()> {
    print("\n6. A new vendor's card arrives. Its plugin is one file, and needs no restart.\n\n")?;
    std::fs::create_dir_all(session.path("state/sim/sys/class/acme/acme0"))?;
    print("$ cp acme.wasm plugins/\n")?;
    let plugin = include_bytes!("../../../../examples/plugins/dist/acme.wasm");
    replace(&session.path("plugins/acme.wasm"), plugin)?;
    session.until(|status| status.devices.iter().any(|device| device.plugin == "acme")).await?;
    let leased =
        session.show(&["run", "--resource", "npu=1", "--", "printenv", "HOSTLER_DEVICES"]).await?;
    ensure!(leased.is_some(), "the new card was not leased");
    Ok(())
}
