//! Real worker processes, which load the fake library in `tests/fake-nvml` through nvml-wrapper.

mod answers;
mod fabric_manager;
mod health;
mod links;
mod mig;
mod slowness;
mod supervision;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tempfile::TempDir;

use super::{Gpu, Snapshot, Unavailable, Worker, serve};

const LONG: Duration = Duration::from_secs(20);
const SERVE: &str = "HOSTLER_TEST_SERVE_NVML";

/// This crate has no binary, so the test program doubles as the worker. It must do so before the
/// test harness starts, which prints to standard output.
#[allow(unsafe_code)]
#[used]
// SAFETY: the loader calls each entry of this section as a C function, and this is one.
#[unsafe(link_section = ".init_array")]
static SERVE_IF_ASKED: extern "C" fn() = {
    extern "C" fn serve_if_asked() {
        if let Some(library) = env::var_os(SERVE) {
            let library = Path::new(&library);
            process::exit(serve(Some(library), None, library.parent().unwrap()).is_err().into());
        }
    }
    serve_if_asked
};

struct Fake(TempDir);

impl Fake {
    fn new(node: &str) -> Self {
        Self::built_with(&[], node)
    }

    fn built_with(flags: &[&str], node: &str) -> Self {
        let fake = Self(TempDir::new().unwrap());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake-nvml/nvml.c");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", source]).args(flags).arg("-o").arg(fake.library());
        assert!(cc.status().unwrap().success());
        fake.describe(node);
        fake
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn library(&self) -> PathBuf {
        self.path("libnvidia-ml.so.1")
    }

    fn describe(&self, node: &str) {
        fs::write(self.path("next"), node).unwrap();
        fs::rename(self.path("next"), self.path("node")).unwrap();
    }

    /// Makes the next snapshot hang until the file that this returns has appeared and is removed.
    fn hang(&self, node: &str) -> PathBuf {
        let marker = self.path("hanging");
        self.describe(&format!("delay 600 {}\n{node}", marker.display()));
        marker
    }

    /// The arguments with which `env` becomes a worker.
    fn args(&self) -> Vec<OsString> {
        vec![
            format!("FAKE_NVML={}", self.path("node").display()).into(),
            format!("{SERVE}={}", self.library().display()).into(),
            env::current_exe().unwrap().into(),
        ]
    }

    fn worker(&self) -> Worker {
        Worker::new("env".into(), self.args())
    }
}

fn fresh(worker: &Worker) -> Result<Arc<Snapshot>, Unavailable> {
    worker.refresh(LONG);
    worker.latest()
}

fn gpus(node: &str) -> Vec<Gpu> {
    fresh(&Fake::new(node).worker()).unwrap().gpus.clone()
}

#[track_caller]
fn assert_failed(answer: Result<Arc<Snapshot>, Unavailable>, words: &str) {
    assert!(matches!(&answer, Err(Unavailable::Failed(why)) if why.contains(words)), "{answer:?}");
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + LONG;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(2));
    }
}
