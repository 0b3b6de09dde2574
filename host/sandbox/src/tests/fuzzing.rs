//! Manifests, program patterns, grants and plugins' text, mutated.
//! See `docs/contributors/fuzzing.md`.

use std::path::{Component, Path};

use hostler_core::printable;
use hostler_test_support::fuzz;

use crate::grant::Grant;
use crate::text::sanitised;
use crate::{Manifest, Pattern, Source};

const MANIFEST: &str = r#"name = "acme"
version = "1.2.0"
description = "Finds Acme X1 boards"
hardware = ["/sys/class/acme0"]
[capabilities]
nvml = true
read = ["/proc/acme/1"]
nodes = ["/dev/acme*"]
variables = ["ACME_*"]
mounts = ["/opt/acme2"]
driver-files = ["libacme.so.*"]
run.flash = ["/opt/acme/flash", "--board={board}", "{file:images}"]
"#;

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

#[test]
fn manifest_is_shown_safely_and_needs_every_grant_that_it_asks_for() {
    fuzz::run(&[MANIFEST], |mutant| {
        let manifest = match Manifest::parse(&mutant.bytes) {
            Ok(manifest) => manifest,
            Err(error) => {
                let message = error.to_string();
                assert!(message.len() < 1000 && !message.contains(['\x1b', '\0']), "{message:?}");
                return false;
            }
        };
        let requests = manifest.capabilities.requests();
        for text in requests.iter().chain([&manifest.name, &manifest.description]) {
            assert_eq!(printable(text), *text);
        }
        Grant::check_entries(&manifest, &requests).unwrap();
        Grant::from_operator(&manifest, &requests).unwrap();
        for withheld in &requests {
            let rest = Vec::from_iter(requests.iter().filter(|it| *it != withheld).cloned());
            assert!(Grant::from_operator(&manifest, &rest).is_err(), "{withheld}");
        }
        true
    });
}

#[test]
fn pattern_reads_back_from_the_line_that_the_operator_approves() {
    fuzz::run(&["/opt/acme2/flash -v --board={board} {file:images} x{n}.bin"], |mutant| {
        let Ok(pattern) = Pattern::try_from(words(&mutant.text())) else { return false };
        assert_eq!(pattern.to_string(), mutant.text());
        true
    });
}

#[test]
fn value_in_a_pattern_is_no_option_and_no_path() {
    let pattern = Pattern::try_from(words("/opt/acme/flash {board} {file:images}")).unwrap();
    fuzz::run(&["acl0 fft-2.aocx", "0000:3b:00.0 a"], |mutant| {
        let values = words(&mutant.text());
        let Ok(filled) = pattern.fill(&values) else { return false };
        assert_eq!(filled.portable()[1..], values);
        for value in &values {
            assert!(!value.starts_with(['-', '.']) && !value.contains(['/', '\0', '\n', ';', '*']));
        }
        true
    });
}

#[test]
fn grant_covers_no_mount_or_driver_file_outside_it() {
    let grant = Grant::bundled(&Manifest::parse(MANIFEST.as_bytes()).unwrap());
    fuzz::run(&["/opt/acme2/lib/1/a", "libacme.so.1.2"], |mutant| {
        let text = mutant.text();
        let path = Path::new(&*text);
        let (mounted, named) = (grant.mount_of(&text).is_some(), grant.names_driver_file(&text));
        if mounted {
            assert!(path.starts_with("/opt/acme2"));
            assert!(!path.components().any(|part| part == Component::ParentDir));
        }
        assert!(!named || text.starts_with("libacme.so.") && path.components().count() == 1);
        mounted || named
    });
}

#[test]
fn sentence_of_a_plugin_is_cut_to_one_short_line() {
    fuzz::run(&["link 3 is down", &"é€𝟗\x1b".repeat(51)], |mutant| {
        let line = sanitised(&mutant.text());
        assert!(line.len() <= 515 && printable(&line) == line, "{line:?}");
        true
    });
}

#[test]
fn plugins_file_is_read_or_refused_in_a_short_line() {
    let section = |id: u8, parts: &[&[u8]]| {
        let payload = parts.concat();
        [&[id, u8::try_from(payload.len()).unwrap()], &*payload].concat()
    };
    let name = |text: &str| [&[u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
    let manifest = b"name = 'acme'\nversion = '1.0.0'\ndescription = 'a'";
    // It imports an instance, and exports that. Nothing is validated until it is compiled.
    let file = [
        b"\0asm\x0d\0\x01\0".to_vec(),
        section(10, &[&[1, 0], &name("hostler:plugin/log@1.0.0"), &[5, 0]]),
        section(11, &[&[1, 0], &name("hostler:plugin/ordering@1.0.0"), &[5, 0, 0]]),
        section(0, &[&name("hostler-manifest"), manifest]),
    ];
    fuzz::run(&[file.concat()], |mutant| match Source::from_bytes(mutant.bytes.clone()) {
        Ok(source) => !source.exports().is_empty(),
        Err(error) => {
            let message = error.to_string();
            assert!(message.len() < 2000 && !message.contains(['\x1b', '\0']), "{message:?}");
            false
        }
    });
}
