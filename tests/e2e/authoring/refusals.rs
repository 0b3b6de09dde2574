//! What an author is told when something is amiss.

use std::fs;

use super::tools::{author, bare_policy, has_c, has_rust};
use crate::rig::*;

#[test]
fn new_overwrites_nothing_and_leaves_nothing_when_it_refuses() {
    on(ANY, |rig| {
        let setting = "mkdir -p work/full work/hidden && cd work && \
                       echo mine | tee full/notes hidden/.gitignore file";
        author(rig, setting).succeeded();
        let everything = || author(rig, "find work | sort; grep -r . work | sort").stdout;
        let before = everything();
        for (folder, why) in [
            ("full", "work/full is not empty: it holds notes"),
            ("hidden", "work/hidden/.gitignore exists"),
            ("file", "work/file is a file"),
            ("file/below", "cannot make the folder work/file/below"),
            ("new/+++", "give one with --name"),
        ] {
            rig.hostler(&format!("plugin new work/{folder}")).failed(1, why);
        }
        assert_eq!(everything(), before);
        rig.hostler("plugin new work/+++ --name plus").succeeded();
    });
}

#[test]
fn build_says_what_is_missing_and_how_to_get_it() {
    on(ANY, |rig| {
        rig.hostler("plugin build nowhere").failed(1, "cannot build nowhere: No such file");
        rig.hostler("plugin build").failed(1, "start one with `hostler plugin new DIR`");
        rig.hostler("plugin new in-rust").succeeded();
        rig.hostler("plugin new in-c --lang c").succeeded();
        let build = |folder| {
            let bare = "unset RUSTC WASI_SDK_PATH; PATH=$PWD/bin ./hostler plugin build";
            author(rig, &format!("{bare} {folder}"))
        };
        build("in-rust").failed(1, "install Rust with rustup");
        build("in-c").failed(1, "cannot find clang\n  help: on Debian or Ubuntu run: apt-get");

        // Tools that answer every question with a place where nothing is.
        let tools = "mkdir bin && cd bin && printf '#!/bin/sh\\necho /nowhere\\n' \
                     | tee cargo rustc clang && chmod +x *";
        author(rig, tools).succeeded();
        build("in-rust").failed(1, "help: rustup target add wasm32-wasip2");
        build("in-c").failed(1, "clang has no C library for WebAssembly");
    });
}

#[test]
fn rustc_speaks_for_itself_and_a_bad_manifest_fails_the_build() {
    if !has_rust() {
        return;
    }
    on(ANY, |rig| {
        rig.hostler("plugin new faulty --kind placement").succeeded();
        let build = |edit| {
            author(rig, &format!("sed -i '{edit}' faulty/src/lib.rs; hostler plugin build faulty"))
        };
        build("s/^version/verison/").failed(1, "its manifest is invalid: unknown field `verison`");
        build("s/Self(topology)/Self(7)/").failed(1, "mismatched types\n  --> src/lib.rs:");
        assert!(!rig.path("faulty/build").exists());
    });
}

#[test]
fn clang_speaks_for_itself_and_a_plugin_in_c_must_name_its_interfaces() {
    if !has_c() {
        return;
    }
    on(ANY, |rig| {
        rig.hostler("plugin new faulty --kind ordering --lang c").succeeded();
        let build = |source: &str| {
            fs::write(rig.path("faulty/src/plugin.c"), source).unwrap();
            rig.hostler("plugin build faulty")
        };
        build("#include <hostler/ordering.h>\nint x = y;").failed(1, "src/plugin.c:2:9: error:");
        build("#include <hostler/discovery-health.h>")
            .failed(1, "undefined symbol: exports_hostler_plugin_health_check");
        build("int x;").failed(1, "by including exactly one of <hostler/");
    });
}

#[test]
fn embed_writes_nothing_that_the_daemon_would_refuse_to_read() {
    on(ANY, |rig| {
        fs::write(rig.path("bare.wasm"), bare_policy()).unwrap();
        let embed = |file: &str, manifest: &str| {
            fs::write(rig.path("plugin.toml"), manifest).unwrap();
            rig.hostler(&format!("plugin embed {file} -o out.wasm"))
        };
        embed("bare.wasm", "name = 'Big'\nversion = '1'")
            .failed(1, "must be 1 to 64 small letters");
        embed("plugin.toml", "name = 'a'\nversion = '1'").failed(1, "not a WebAssembly component");
        assert!(!rig.path("out.wasm").exists());
        embed("bare.wasm", "name = 'a'\nversion = '1'").succeeded();
        embed("out.wasm", "name = 'b'\nversion = '1'").failed(1, "already has a manifest");
    });
}

#[test]
fn build_of_another_language_is_refused_by_the_import_at_fault() {
    on(ANY, |rig| {
        rig.put("plugin.toml", "name = 'a'\nversion = '1'", 0o644);
        let module = |imports: &str| wat::parse_str(format!("(module {imports})")).unwrap();
        for (built, import, help) in [
            (
                module(r#"(import "wasi_snapshot_preview1" "fd_write" (func))"#),
                "wasi_snapshot_preview1.fd_write",
                "that is WASI 0.1",
            ),
            (
                module(r#"(import "env" "f" (func)) (import "gojs" "runtime.wasmExit" (func))"#),
                "gojs.runtime.wasmExit",
                "that is for a browser",
            ),
            (
                replaced(&bare_policy(), "wasi:io/error@0.2", "wasi:http/any@0.2"),
                "wasi:http/any@0.2",
                "a plugin has no network",
            ),
        ] {
            rig.put("built.wasm", built, 0o644);
            let embedded = rig.hostler("plugin embed built.wasm -o out.wasm");
            assert!(embedded.stderr.contains(&format!("it imports {import}")), "{embedded:?}");
            embedded.failed(1, &format!("\n  help: {help}"));
        }
    });
}
