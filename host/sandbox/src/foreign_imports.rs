//! Explains the imports that other languages' tools add, and that no plugin can have.

use wasmtime::wasmparser::{Parser, Payload};

use crate::LoadError;
use crate::text::sanitised;

/// The packages of WASI 0.2 that `imports/wasi.rs` links.
const WASI_PACKAGES: [&str; 6] = ["cli", "clocks", "filesystem", "io", "random", "sockets"];

/// Refuses a part of WASI that the host lacks. The linker would too, but only after a compilation
/// that can take minutes for a component with an interpreter in it.
pub(crate) fn check(import: &str) -> Result<(), LoadError> {
    let Some((package, interface)) = import.strip_prefix("wasi:").and_then(|it| it.split_once('/'))
    else {
        return Ok(());
    };
    let help = match package {
        "http" => {
            "a plugin has no network, so build it without HTTP; for componentize-js or jco, add \
             `--disable http fetch-event`"
        }
        _ if !WASI_PACKAGES.contains(&package) => {
            "build it without that; of WASI, a plugin may import only cli, clocks, filesystem, io, \
             random and sockets"
        }
        _ if !interface.contains("@0.2.") => "build it for WASI 0.2, which is also called wasip2",
        _ => return Ok(()),
    };
    Err(LoadError::ForeignImport { import: sanitised(import), help })
}

/// The error for a core module. Its imports show which tool made it.
pub(crate) fn of_core_module(bytes: &[u8]) -> LoadError {
    let sections = Parser::new(0).parse_all(bytes).map_while(Result::ok);
    let sections = sections.filter_map(|payload| match payload {
        Payload::ImportSection(section) => Some(section),
        _ => None,
    });
    let mut imports = sections.flat_map(|section| section.into_imports().map_while(Result::ok));
    let known = imports.find_map(|import| {
        let help = match import.module {
            "wasi_snapshot_preview1" => {
                "that is WASI 0.1, as from GOOS=wasip1 or wasm32-wasip1; build a component for \
                 WASI 0.2, or make one of it with `wasm-tools component new --adapt`"
            }
            "gojs" => {
                "that is for a browser, as from GOOS=js; build with GOOS=wasip1, and make a \
                 component of the result with `wasm-tools component new --adapt`"
            }
            _ => return None,
        };
        Some((sanitised(&format!("{}.{}", import.module, import.name)), help))
    });
    known.map_or(LoadError::CoreModule, |(import, help)| LoadError::CoreImport { import, help })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wasi_that_the_host_lacks_is_refused_and_the_import_is_named() {
        for import in ["wasi:io/poll@0.2.10", "wasi:cli/stdout@0.2.0", "acme:own/types", "log"] {
            assert!(check(import).is_ok(), "{import}");
        }
        for (import, help) in [
            ("wasi:http/types@0.2.10", "--disable http fetch-event"),
            ("wasi:keyvalue/store@0.2.0-draft", "may import only cli"),
            ("wasi:clocks/monotonic-clock@0.3.0", "build it for WASI 0.2"),
        ] {
            let error = check(import).unwrap_err().to_string();
            assert!(error.contains(import) && error.contains(help), "{error}");
        }
    }
}
