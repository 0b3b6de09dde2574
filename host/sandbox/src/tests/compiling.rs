//! The compile cache and the compiler's process.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::{CompileError, LoadError, SandboxError, compile_worker};

/// The smallest plugin, with another digest for each version.
fn tiny(version: u32) -> Vec<u8> {
    let component = &replaced(bytes_of("fifo"), "hostler-manifest", "ignored-manifest");
    with_section(component, &format!("name = 'tiny'\nversion = '{version}'"))
}

fn child(program: impl Into<PathBuf>, args: &[&str]) -> Compiler {
    Compiler::Child { program: program.into(), args: args.iter().map(Into::into).collect() }
}

fn worker() -> Compiler {
    let test = "tests::compiling::the_worker_serves_only_the_daemon_that_started_it";
    child(std::env::current_exe().unwrap(), &["--exact", test, "--nocapture"])
}

fn try_load(cache: &Path, compiler: Compiler, bytes: &[u8]) -> Result<Plugin, LoadError> {
    Sandbox::new(cache, compiler).unwrap().load(dropped_in(bytes)?, &PluginConfig::default())
}

fn is_cached(cache: &Path, bytes: &[u8]) -> bool {
    try_load(cache, child("false", &[]), bytes).is_ok()
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Started by [`worker`], this test is the worker's main.
#[test]
fn the_worker_serves_only_the_daemon_that_started_it() {
    let outcome = compile_worker();
    if std::env::var_os("HOSTLER_COMPILE_FOR").is_none() {
        assert!(matches!(outcome, Err(CompileError::Orphaned)));
    } else if let Err(error) = outcome {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}

#[test]
fn a_policy_compiled_in_a_child_runs_and_is_not_compiled_again() {
    let machine = Machine::new();
    let (cache, topology) = (machine.path("cache"), BUNDLED[BUNDLED.len() - 1].1);
    assert!(!is_cached(&cache, topology));
    let mut policy = try_load(&cache, worker(), topology).unwrap().policy().unwrap();
    assert_eq!(policy.place(&inventory(2), &offer(1, [1])).unwrap().devices(), [1]);
    assert!(is_cached(&cache, topology));
}

#[test]
fn a_compiler_that_fails_is_reported_with_how() {
    let machine = Machine::new();
    let failure = |compiler, bytes: &[u8]| {
        try_load(&machine.path("cache"), compiler, bytes).unwrap_err().to_string()
    };
    // It exports an instance that it does not have.
    let invalid = b"\0asm\x0d\0\x01\0\x0b\x23\x01\0\x1dhostler:plugin/ordering@1.0.0\x05\x07\0";
    let invalid = with_section(invalid, "name = 'invalid'\nversion = '1'");
    assert!(failure(worker(), &invalid).contains("instance index out of bounds"));
    assert!(failure(child("sh", &["-c", "kill -9 $$"]), &tiny(1)).contains("died (signal: 9"));
    assert!(failure(child("true", &[]), &tiny(1)).contains("output does not load"));
    assert!(failure(child("/absent", &[]), &tiny(1)).contains("cannot run the compiler /absent"));
}

#[test]
fn a_damaged_entry_is_compiled_again() {
    let machine = Machine::new();
    let cache = machine.path("cache");
    try_load(&cache, Compiler::InProcess, &tiny(1)).unwrap();
    let entry = entries(&cache).remove(0);
    let mut bytes = fs::read(&entry).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    for damaged in [&bytes[..], &bytes[..10]] {
        fs::write(&entry, damaged).unwrap();
        assert!(!is_cached(&cache, &tiny(1)));
        try_load(&cache, Compiler::InProcess, &tiny(1)).unwrap();
        assert!(is_cached(&cache, &tiny(1)));
    }
}

#[test]
fn an_entry_is_not_used_under_another_plugins_name() {
    let machine = Machine::new();
    let cache = machine.path("cache");
    let first = try_load(&cache, Compiler::InProcess, &tiny(1)).unwrap();
    let second = dropped_in(&tiny(2)).unwrap();
    let entry = entries(&cache).remove(0);
    fs::rename(&entry, entry.to_str().unwrap().replace(first.digest(), second.digest())).unwrap();
    assert!(!is_cached(&cache, &tiny(2)));
}

#[test]
fn daemons_that_share_a_cache_leave_one_good_entry() {
    let machine = Machine::new();
    let cache = machine.path("cache");
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| try_load(&cache, Compiler::InProcess, &tiny(1)).unwrap());
        }
    });
    assert_eq!(entries(&cache).len(), 1);
    assert!(is_cached(&cache, &tiny(1)));
}

#[test]
fn a_cache_that_cannot_be_made_or_written_only_costs_time() {
    let machine = Machine::new();
    machine.file("file", "");
    try_load(&machine.path("file").join("cache"), Compiler::InProcess, &tiny(1)).unwrap();
    let sandbox = Sandbox::new(&machine.path("gone"), Compiler::InProcess).unwrap();
    fs::remove_dir(machine.path("gone")).unwrap();
    sandbox.load(dropped_in(&tiny(1)).unwrap(), &PluginConfig::default()).unwrap();
}

#[test]
fn a_cache_that_others_can_write_to_is_refused() {
    let machine = Machine::new();
    for mode in [0o770, 0o1777] {
        fs::set_permissions(&machine.0, fs::Permissions::from_mode(mode)).unwrap();
        let refusal = Sandbox::new(machine.0.path(), Compiler::InProcess).err();
        assert!(matches!(refusal, Some(SandboxError::OpenCache(path)) if path == machine.0.path()));
    }
}
