//! An author's shell, and the toolchains that some of these tests need.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::rig::*;

/// Runs a line in the rig's folder. All projects share a target folder, so that the SDK's
/// dependencies are compiled once; each must therefore have a name of its own.
pub fn author(rig: &Rig, line: &str) -> Ran {
    let mut shell = rig.shell(None, "sh -c \"$LINE\"");
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("authors");
    shell.env("LINE", line).env("CARGO_TARGET_DIR", target).env("CARGO_TERM_COLOR", "never");
    Ran::of(&mut shell)
}

/// If not, it says that the test is skipped.
pub fn has_rust() -> bool {
    static LACK: LazyLock<Option<&str>> = LazyLock::new(|| {
        let libraries = printed("rustc --print target-libdir --target wasm32-wasip2");
        if !libraries.is_some_and(|folder| folder.exists()) {
            return Some("it needs `rustup target add wasm32-wasip2`");
        }
        let project = tempfile::tempdir().unwrap();
        let mut new = Command::new(env!("CARGO_BIN_EXE_hostler"));
        Ran::of(new.args(["plugin", "new"]).arg(project.path().join("probe"))).succeeded();
        let cargo = |task: &str| {
            Ran::of(
                Command::new("cargo")
                    .args(task.split(' '))
                    .current_dir(project.path().join("probe")),
            )
        };
        // A broken project is a failure, and must not pass for a missing registry.
        cargo("metadata --no-deps --offline --format-version 1").succeeded();
        (cargo("fetch").code != Some(0)).then_some("it needs a registry that has wit-bindgen")
    });
    LACK.map(skip).is_none()
}

/// If not, it says that the test is skipped.
pub fn has_c() -> bool {
    let exists = |line| printed(line).is_some_and(|file| file.is_absolute() && file.exists());
    let has_libraries = exists("clang --target=wasm32-wasi -print-libgcc-file-name")
        && printed("clang --target=wasm32-wasi -fsyntax-only -include wasi/api.h -xc /dev/null")
            .is_some();
    let linker = printed("rustc --print target-libdir");
    let has_linker = linker.is_some_and(|lib| lib.with_file_name("bin/wasm-component-ld").exists());
    if !(has_libraries && has_linker) {
        skip("it needs clang, wasi-libc, libclang-rt-dev-wasm32 and Rust's wasm-component-ld");
    }
    has_libraries && has_linker
}

fn printed(line: &str) -> Option<PathBuf> {
    let ran = Ran::of(Command::new("sh").args(["-c", line]));
    (ran.code == Some(0)).then(|| ran.stdout.trim_end().into())
}

/// The bundled policy without a manifest, as another language's tools would leave a component.
pub fn bare_policy() -> Vec<u8> {
    let mut bytes = include_bytes!("../../../plugins/dist/topology.wasm").to_vec();
    let section = bytes.windows(16).position(|name| name == b"hostler-manifest").unwrap();
    bytes[section] = b'x';
    bytes
}
