//! `hostler daemon`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use hostler_daemon::Options;
use tracing::Level;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const LINES_BUFFERED: usize = 4096;
const LOG_PAUSE: Duration = Duration::from_millis(5);

#[derive(Args)]
pub struct Flags {
    /// The configuration file [default: /etc/hostler/hostler.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that holds the store [default: /var/lib/hostler]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The folder from which plugins are loaded [default: /etc/hostler/plugins]
    #[arg(long, value_name = "DIR")]
    plugin_dir: Option<PathBuf>,
    /// Also serve the API read-only on this TCP address, like 127.0.0.1:9477
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Simulate the hardware: dgx1-v100, hgx-h100, dgx2-v100, mi300x, mixed, a file saved from
    /// `nvidia-smi topo -m`, a folder that holds a sys/ tree, or a file from `hostler capture`
    #[arg(long, value_name = "NODE")]
    simulate: Option<OsString>,
    /// Let plugins run the programs in the simulated folder's bin/, as you and outside the sandbox
    #[arg(long, requires = "simulate")]
    run_programs: bool,
    /// Serve only the self-test, with advisory leases if nothing can isolate them
    #[arg(long, hide = true)]
    self_test: bool,
    /// The format of the log, which goes to stderr
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least severe level to log: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// The log's thread flushes this whenever it has run out of lines. It then pauses, so that in a
/// burst of leases only the first pays for waking it.
struct PacedStderr;

impl Write for PacedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        std::thread::sleep(LOG_PAUSE);
        Ok(())
    }
}

pub fn run(flags: Flags, socket: Option<&Path>) -> anyhow::Result<()> {
    // If the log's reader stalls, lines are dropped so that the daemon does not block.
    let writer = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(LINES_BUFFERED);
    let (writer, _flushed_at_exit) = writer.finish(PacedStderr);
    let log = tracing_subscriber::fmt::layer().with_writer(writer);
    let log = match flags.log_format {
        LogFormat::Text => log.with_target(false).boxed(),
        LogFormat::Json => log.json().flatten_event(true).boxed(),
    };
    let level = flags.log_level;
    let ours = Targets::new().with_default(level.min(Level::WARN)).with_target("hostler", level);
    tracing_subscriber::registry().with(log.with_filter(ours)).try_init()?;
    Ok(hostler_daemon::run(&Options {
        config: flags.config,
        state_dir: flags.state_dir,
        plugin_dir: flags.plugin_dir,
        socket: socket.map(Into::into),
        listen: flags.listen,
        simulate: flags.simulate,
        run_programs: flags.run_programs,
        self_test: flags.self_test,
    })?)
}
