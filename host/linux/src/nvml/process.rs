//! One worker process and its pipes, as the daemon sees them.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::Sender;
use std::thread;

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Answer, Event, LimitAnswer, LimitCall, Message, Request, mig};

const LONGEST_ANSWER: u64 = 16 << 20;
const LONGEST_LOG_LINE: u64 = 1024;

/// What the thread that supervises a process waits for.
pub enum Notice {
    /// Somebody wants a snapshot.
    Wanted,
    /// Somebody wants this call made.
    Call(LimitCall, Sender<LimitAnswer>),
    Mig(mig::Call, Sender<mig::Answer>),
    /// Somebody wants this call made by a new process, before that watches any GPU.
    MigAlone(mig::Call, Sender<mig::Answer>),
    Stop,
    Answered(Answer),
    Called(u64, LimitAnswer),
    MigAnswered(u64, mig::Answer),
    Outdated,
    Garbled(serde_json::Error),
    Closed,
}

pub struct Process {
    child: Child,
    input: ChildStdin,
}

impl Process {
    pub fn start(
        program: &Path,
        args: &[OsString],
        notices: Sender<Notice>,
        on_event: impl Fn(Event) + Send + 'static,
    ) -> io::Result<Self> {
        let (answers, output) = io::pipe()?;
        let (stderr, errors) = io::pipe()?;
        // The reader threads start first, so that a failure leaves no process behind. They end when the
        // pipes close.
        thread::Builder::new()
            .name("nvml-answers".into())
            .spawn(move || relay(answers, &notices, on_event))?;
        thread::Builder::new().name("nvml-remarks".into()).spawn(move || log(stderr))?;
        // No parent-death signal: it would follow this thread, not the daemon. The worker watches
        // its input instead.
        let mut child = Command::new(program)
            .args(args)
            .stdin(Stdio::piped())
            .stdout(output)
            .stderr(errors)
            .process_group(0)
            .spawn()?;
        let input = child.stdin.take().expect("its input was piped above");
        Ok(Self { child, input })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Never blocks, because requests are short and a thread of the worker only reads them.
    pub fn ask(&mut self, request: &Request) -> io::Result<()> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        self.input.write_all(&line)
    }

    /// Kills it, and whatever the library started.
    pub fn kill(&self) {
        // It has not been reaped, so its id cannot have passed to another group.
        if let Err(error) = kill_process_group(Pid::from_child(&self.child), Signal::KILL) {
            tracing::debug!(pid = self.pid(), %error, "cannot kill the NVML worker");
        }
    }

    /// Waits until it is gone, which takes as long as the driver holds it in the kernel.
    pub fn reap(mut self) -> io::Result<ExitStatus> {
        drop(self.input);
        self.child.wait()
    }
}

fn relay(answers: impl Read, notices: &Sender<Notice>, on_event: impl Fn(Event)) {
    let mut last = Notice::Closed;
    // A send fails only when the supervisor has finished with this process.
    for line in lines(answers, LONGEST_ANSWER) {
        match serde_json::from_slice(&line) {
            Ok(Message::Answer(answer)) => _ = notices.send(Notice::Answered(answer)),
            Ok(Message::Outdated) => _ = notices.send(Notice::Outdated),
            Ok(Message::Limit(number, answer)) => _ = notices.send(Notice::Called(number, answer)),
            Ok(Message::Mig(number, answer)) => {
                _ = notices.send(Notice::MigAnswered(number, answer));
            }
            Ok(Message::Event(event)) => on_event(event),
            Err(error) => {
                last = Notice::Garbled(error);
                break;
            }
        }
    }
    _ = notices.send(last);
}

/// Passes on what the library prints, which would otherwise break a log of JSON lines.
fn log(stderr: impl Read) {
    for line in lines(stderr, LONGEST_LOG_LINE) {
        let line = String::from_utf8_lossy(line.trim_ascii());
        if !line.is_empty() {
            tracing::info!("the NVML worker printed {line:?}");
        }
    }
}

/// A line longer than `limit` comes in pieces.
fn lines(pipe: impl Read, limit: u64) -> impl Iterator<Item = Vec<u8>> {
    let mut pipe = BufReader::new(pipe);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = pipe.by_ref().take(limit).read_until(b'\n', &mut line).ok()?;
        (length > 0).then_some(line)
    })
}
