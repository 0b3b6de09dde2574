//! The main loop of the worker process.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, thread};

use super::driver::Driver;
use super::events::Sink;
use super::fabric_manager::FabricManager;
use super::{Message, Request, Unavailable, mig};
use crate::memory;

/// Answers each request from standard input on standard output, where events go too.
///
/// It takes over the process: both streams are redirected, and the process ends when its input
/// closes. It returns after answering that NVML is unavailable, because only a new process is sure
/// to see a driver that is installed or upgraded later.
///
/// Unless a `library` is named, it is the one in the driver `root`, or else the loader's choice.
/// `machine` is the folder that holds the machine's `proc` and `dev`.
pub fn serve(library: Option<&Path>, root: Option<&Path>, machine: &Path) -> io::Result<()> {
    let (input, output) = take_standard_streams()?;
    let (sender, requests) = mpsc::channel();
    thread::Builder::new().name("requests".into()).spawn(move || listen(input, &sender))?;

    let output = Arc::new(Mutex::new(output));
    let for_events = Arc::clone(&output);
    // A write fails only when the daemon is gone, and that ends the process.
    let sink: Sink = Arc::new(move |event| _ = send(&for_events, &Message::Event(event)));

    let mut driver: Option<Result<Driver, Unavailable>> = None;
    let mut fabric_manager = FabricManager::on(machine);
    let load = || Driver::load(library, root, Arc::clone(&sink));
    let mut outline = Vec::new();
    let mut has_answered = false;
    for request in requests {
        let message = match request? {
            Request::Limit(number, call) => {
                let output = Arc::clone(&output);
                let reply = move |answer| _ = send(&output, &Message::Limit(number, answer));
                let asked = match &mut driver {
                    Some(Ok(driver)) => driver.memory_limit(call, reply.clone()),
                    _ => Err("NVML has not started".into()),
                };
                asked.unwrap_or_else(|why| reply(Err(why)));
                continue;
            }
            Request::Mig(number, call) => {
                let output = Arc::clone(&output);
                let reply = move |answer| _ = send(&output, &Message::Mig(number, answer));
                let asked = match driver.get_or_insert_with(load) {
                    Ok(driver) => driver.mig(call, reply.clone()),
                    Err(why) => Err(why.to_string()),
                };
                asked.unwrap_or_else(|why| reply(Err(mig::Error::Failed(why))));
                continue;
            }
            Request::Snapshot if driver.iter().flatten().any(Driver::is_outdated) => {
                Message::Outdated
            }
            Request::Snapshot => Message::Answer(match driver.get_or_insert_with(load) {
                Ok(driver) => driver.snapshot(&mut fabric_manager),
                Err(why) => Err(why.clone()),
            }),
        };
        if let Message::Answer(Ok(snapshot)) = &message
            && mem::replace(&mut outline, snapshot.outline()) != outline
        {
            mig::make_missing_nodes(machine, snapshot);
        }
        send(&output, &message)?;
        if !matches!(message, Message::Answer(Ok(_))) {
            break;
        }
        if !mem::replace(&mut has_answered, true) {
            memory::trim_heap();
            memory::unmap_program();
        }
    }
    Ok(())
}

fn send(output: &Mutex<File>, message: &Message) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    output.lock().unwrap_or_else(PoisonError::into_inner).write_all(&line)
}

/// Has a thread to itself, so that the daemon's death is noticed during a call that never returns.
fn listen(input: File, requests: &Sender<serde_json::Result<Request>>) {
    for line in BufReader::new(input).lines().map_while(Result::ok) {
        if requests.send(serde_json::from_str(&line)).is_err() {
            return;
        }
    }
    // SAFETY: `_exit` has no preconditions. Unlike `exit` it skips the library's destructors,
    // which could wait for a lock that the stuck call holds.
    unsafe { libc::_exit(0) }
}

/// Moves the protocol to descriptors that neither the library nor the programs it starts know of.
/// What they print goes to standard error.
fn take_standard_streams() -> io::Result<(File, File)> {
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    redirect(libc::STDIN_FILENO, File::open("/dev/null")?.as_fd())?;
    redirect(libc::STDOUT_FILENO, io::stderr().as_fd())?;
    Ok((input.into(), output.into()))
}

fn redirect(stream: RawFd, to: BorrowedFd) -> io::Result<()> {
    // SAFETY: `to` is open, and a standard stream has no owner that replacing it would surprise.
    match unsafe { libc::dup2(to.as_raw_fd(), stream) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
