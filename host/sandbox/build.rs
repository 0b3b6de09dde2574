//! Works out each bundled plugin's digest and outline, so that a daemon need not read the code of a
//! plugin that it never runs.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use sha2::{Digest, Sha256};
use wasmparser::{Parser, Payload};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const HEADER_BYTES: usize = 8;

fn main() -> Result<()> {
    // A new component comes with a new line in this file.
    println!("cargo::rerun-if-changed=src/lib.rs");
    let mut files = Vec::new();
    for entry in fs::read_dir("../../plugins/dist")? {
        files.push(entry?.path());
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "wasm"));
    files.sort();

    let mut table = String::new();
    for file in files {
        println!("cargo::rerun-if-changed={}", file.display());
        let (name, bytes) = (file.file_stem().unwrap_or_default(), fs::read(&file)?);
        let outline = outline(&bytes).map_err(|error| format!("{}: {error}", file.display()))?;
        let (digest, outline) = (Sha256::digest(&bytes), outline.escape_ascii());
        writeln!(table, "({name:?}, \"{digest:x}\", b\"{outline}\"),")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("outlines.rs"), format!("&[{table}]"))?)
}

/// A component with only the imports, the exports and the manifest of this one.
fn outline(component: &[u8]) -> Result<Vec<u8>> {
    let mut outline = component.get(..HEADER_BYTES).ok_or("it is no component")?.to_vec();
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(component) {
        let payload = payload?;
        let is_kept = match &payload {
            Payload::CustomSection(section) => section.name() == "hostler-manifest",
            Payload::ComponentImportSection(_) | Payload::ComponentExportSection(_) => depth == 1,
            _ => false,
        };
        depth += i32::from(matches!(payload, Payload::Version { .. }));
        depth -= i32::from(matches!(payload, Payload::End(_)));
        if is_kept && let Some((id, range)) = payload.as_section() {
            outline.push(id);
            // The size, as LEB128 that is padded to five bytes.
            let digit = |place: usize| (range.len() >> (7 * place)) as u8 & 0x7f;
            outline.extend((0..4).map(|place| digit(place) | 0x80).chain([digit(4)]));
            outline.extend(&component[range]);
        }
    }
    Ok(outline)
}
