//! What any function can do wrong.

use std::hint::black_box;
use std::time::{Duration, Instant};

use hostler_sdk::{Result, log};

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
