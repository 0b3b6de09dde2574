//! Real components in the real sandbox. The tests share the library's one binary, because linking
//! wasmtime is slow.

mod absent;
mod admission;
mod answers;
mod compiling;
mod control;
mod fuzzing;
mod grants;
mod limits;
mod loading;
mod mig;
mod nvidia;
mod ordering;
mod policies;
mod released;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use hostler_core::{Demand, Device, Findings, Inventory, Offer};
use hostler_linux::nvml::Unavailable;
use tempfile::TempDir;

use crate::{BUNDLED, CallError, Compiler, Hardware, Plugin, PluginConfig, Sandbox, Source};

const UNRULY: &[u8] = include_bytes!("../../../../tests/plugins/dist/unruly.wasm");

/// Loads through a cache beside the test binary, one at a time, so each component compiles once.
fn load(source: Source, config: &str) -> Plugin {
    static SANDBOX: LazyLock<Mutex<Sandbox>> = LazyLock::new(|| {
        let name = format!("plugin-cache-{}", rustix::process::geteuid().as_raw());
        let cache = std::env::current_exe().unwrap().with_file_name(name);
        Mutex::new(Sandbox::new(&cache, Compiler::InProcess).unwrap())
    });
    let config: PluginConfig = toml::from_str(config).unwrap();
    let loaded = SANDBOX.lock().unwrap().load(source, &config);
    loaded.unwrap()
}

fn bytes_of(name: &str) -> &'static [u8] {
    BUNDLED.iter().find(|(bundled, _)| *bundled == name).unwrap().1
}

fn bundled(name: &str) -> Plugin {
    load(Source::bundled(bytes_of(name)).unwrap(), "")
}

fn dropped_in(bytes: &[u8]) -> Result<Source, crate::LoadError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Source::read(file.path())
}

/// `settings` are lines of TOML, which may go on to other tables such as `[limits]`.
fn unruly(settings: &str) -> Plugin {
    load(dropped_in(UNRULY).unwrap(), &format!("[settings]\n{settings}"))
}

fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(old.as_bytes()) {
            bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
    }
    bytes
}

fn with_section(component: &[u8], manifest: &str) -> Vec<u8> {
    let section = [b"\x10hostler-manifest", manifest.as_bytes()].concat();
    let size = [section.len() as u8 | 0x80, (section.len() >> 7) as u8];
    [component, &[0], &size, &section].concat()
}

/// The unruly plugin with another manifest.
fn with_manifest(manifest: &str) -> Vec<u8> {
    with_section(&replaced(UNRULY, "hostler-manifest", "ignored-manifest"), manifest)
}

/// A folder that stands for a machine's root.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Also makes the folder that it is in.
    fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Whatever the umask is.
        let is_ours = |folder: &&Path| *folder != self.0.path();
        for folder in path.ancestors().skip(1).take_while(is_ours).filter(|it| !it.is_symlink()) {
            fs::set_permissions(folder, PermissionsExt::from_mode(0o755)).unwrap();
        }
        path
    }

    fn file(&self, path: &str, text: &str) -> &Self {
        fs::write(self.path(path), text).unwrap();
        self.mode(path, 0o644)
    }

    fn mode(&self, path: &str, mode: u32) -> &Self {
        fs::set_permissions(self.0.path().join(path), PermissionsExt::from_mode(mode)).unwrap();
        self
    }

    fn link(&self, path: &str, target: &str) -> &Self {
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
        self
    }

    /// A PCI function at `place` under `/sys/devices`.
    fn pci(&self, place: &str, class: &str) -> &Self {
        let address = place.rsplit('/').next().unwrap();
        self.file(&format!("sys/devices/{place}/class"), &format!("{class}\n"));
        self.link(&format!("sys/bus/pci/devices/{address}"), &format!("../../../devices/{place}"))
    }

    fn real(&self) -> Hardware {
        let nvml = || Err(Unavailable::Absent("libnvidia-ml.so.1 was not found".into()));
        Hardware::new(self.0.path().to_owned(), nvml)
    }

    fn simulated(&self) -> Hardware {
        let stand_in =
            |claim: &Path| Ok((Path::new("/state/nodes").join(claim.file_name().unwrap()), None));
        Hardware { stand_in: Some(Arc::new(stand_in)), ..self.real() }
    }
}

fn discover(plugin: &Plugin, hardware: Hardware) -> Result<Findings, CallError> {
    plugin.discoverer(hardware).unwrap().discover()
}

fn gpu(index: u32) -> Device {
    let id = format!("GPU-{index}").parse().unwrap();
    Device { model: "Example".into(), ..Device::new(id, index, "example.com/gpu", "gpu") }
}

fn inventory(gpus: u32) -> Arc<Inventory> {
    let findings = Findings { devices: (0..gpus).map(gpu).collect(), ..Findings::default() };
    Arc::new(Inventory::join([("example", &findings)]))
}

fn offer(count: usize, free: impl IntoIterator<Item = usize>) -> Offer {
    let candidates = free.into_iter().collect();
    Offer {
        demands: vec![Demand { count, candidates, ..Default::default() }],
        ..Default::default()
    }
}
