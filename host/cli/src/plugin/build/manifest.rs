//! Adds a manifest to a ready component, for languages that cannot embed one themselves.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use hostler_sandbox::{LoadError, Source};

const SECTION: &str = "hostler-manifest";

pub fn embed(component: &Path, manifest: &Path) -> Result<Source> {
    let shown = component.display();
    match Source::read(component) {
        Err(LoadError::NoManifest) => {}
        Ok(source) => bail!(
            "{shown} already has a manifest, which names it {}, so {} cannot be added",
            source.manifest().name,
            manifest.display()
        ),
        Err(error) => return Err(error).with_context(|| format!("cannot use {shown}")),
    }
    let read =
        |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let bytes = [read(component)?, custom_section(&read(manifest)?)].concat();
    let mut joined = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
    joined.write_all(&bytes).context("cannot write a temporary file")?;
    let source = Source::read(joined.path());
    source.with_context(|| format!("{shown} with {} is not a plugin", manifest.display()))
}

/// Such a section may follow the last one of a component.
fn custom_section(contents: &[u8]) -> Vec<u8> {
    const CUSTOM: u8 = 0;
    let body = [&sized(SECTION.as_bytes()), contents].concat();
    [vec![CUSTOM], sized(&body)].concat()
}

/// The bytes after their count in LEB128.
fn sized(bytes: &[u8]) -> Vec<u8> {
    let (mut sized, mut count) = (Vec::new(), bytes.len());
    while count >= 0x80 {
        sized.push(count as u8 | 0x80);
        count >>= 7;
    }
    sized.push(count as u8);
    sized.extend(bytes);
    sized
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_takes_seven_bits_a_byte_low_bits_first() {
        assert_eq!(sized(&[9; 127])[..2], [127, 9]);
        assert_eq!(sized(&[9; 128])[..3], [0x80, 1, 9]);
        assert_eq!(sized(&[9; 16_385])[..4], [0x81, 0x80, 1, 9]);
    }
}
