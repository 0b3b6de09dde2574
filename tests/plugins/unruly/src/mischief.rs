//! What any function can do wrong.

use std::hint::black_box;
use std::time::{Duration, Instant};

use hostler_sdk::{Result, log, programs};

use crate::setting;

/// Does what the setting for `function` says. Returns the word, for the caller's own cases.
pub fn misbehave(function: &str) -> Result<String> {
    let word = setting(function).unwrap_or_default();
    match word.as_str() {
        "spin" => loop {
            black_box(());
        },
        "sleep" => std::thread::sleep(Duration::from_secs(10)),
        "panic" => panic!("asked to panic in {function}"),
        "fail" => return Err(format!("asked to fail in {function}")),
        "hog" => loop {
            black_box(Vec::<u8>::with_capacity(8 << 20).leak());
        },
        "recurse" => recurse(),
        "huge" => return Err("x".repeat(16 << 20)),
        "pester" => loop {
            log::write(log::Level::Debug, "");
        },
        "pester-wasi" => loop {
            black_box(Instant::now());
        },
        "print" => println!("hello from {function}"),
        "run" => drop(programs::run("sh", &[])),
        #[cfg(target_arch = "wasm32")]
        "handles" => loop {
            wasi::open_stdout();
        },
        #[cfg(target_arch = "wasm32")]
        "random" => wasi::random_bytes(1 << 30, &mut [0; 2]),
        "flood" => {
            let line = "\x1b[2Jflood ".repeat(100);
            for _ in 0..200 {
                log::write(log::Level::Warn, &line);
                eprintln!("{line}");
            }
        }
        _ => {}
    }
    Ok(word)
}

#[inline(never)]
fn recurse() {
    static DEEPER: bool = true;
    if *black_box(&DEEPER) {
        recurse();
        // Work after the call keeps it from becoming a loop.
        black_box(());
    }
}

/// WASI as the standard library never calls it.
#[cfg(target_arch = "wasm32")]
#[allow(unsafe_code)]
mod wasi {
    #[link(wasm_import_module = "wasi:cli/stdout@0.2.0")]
    unsafe extern "C" {
        #[link_name = "get-stdout"]
        pub safe fn open_stdout() -> u32;
    }

    #[link(wasm_import_module = "wasi:random/random@0.2.0")]
    unsafe extern "C" {
        /// Writes where the list is, and its length.
        #[link_name = "get-random-bytes"]
        pub safe fn random_bytes(count: u64, list: &mut [u32; 2]);
    }
}
