//! Builds the test programs with counters of coverage and with libFuzzer, and lists their targets.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hostler_test_support::programs::output;
use hostler_test_support::workspace;
use serde_json::Value;

/// Holds libFuzzer's archives, and tells this program that cargo runs it in place of rustc.
pub const ARCHIVES: &str = "HOSTLER_FUZZ_ARCHIVES";

pub struct Target {
    /// The package without `hostler-`, and the test's path.
    pub name: String,
    pub test: String,
    pub program: PathBuf,
    pub package_folder: PathBuf,
}

/// Cargo wraps rustc only for the workspace's crates, and keeps what the wrapper makes apart. So
/// the dependencies and the ordinary build are not built again.
pub fn targets() -> Result<Vec<Target>> {
    let mut build = cargo("test");
    build.args(["--workspace", "--no-run", "--message-format=json-render-diagnostics"]);
    // The host's integration tests are left out: they would replace `hostler` in the target folder.
    build.args(["--lib", "--bins"]);
    for name in plugin_tests()? {
        build.args(["--test", &name]);
    }
    build.env("RUSTC_WORKSPACE_WRAPPER", env::current_exe()?).env(ARCHIVES, archives()?);

    let mut targets = Vec::new();
    for message in output(&mut build)?.lines().flat_map(serde_json::from_str::<Value>) {
        let Some(program) = message["executable"].as_str() else { continue };
        let package_folder = folder_of(&message)?;
        let package = package_folder.file_name().unwrap_or_default().display();
        let listing = output(Command::new(program).args(["--list", "--format=terse", "fuzzing"]))?;
        targets.extend(listing.lines().flat_map(|line| line.strip_suffix(": test")).map(|test| {
            let short =
                test.replace("tests::", "").replace("fuzzing::", "").replace("fuzzing_", "");
            Target {
                name: format!("{package}::{short}"),
                test: test.into(),
                program: program.into(),
                package_folder: package_folder.into(),
            }
        }));
    }
    targets.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(targets)
}

fn cargo(verb: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.arg(verb).current_dir(workspace()).stderr(Stdio::inherit());
    cargo
}

fn folder_of(package: &Value) -> Result<&Path> {
    let manifest = package["manifest_path"].as_str().map(Path::new);
    manifest.and_then(Path::parent).context("cargo names no manifest")
}

/// The names of the plugins' integration tests.
fn plugin_tests() -> Result<Vec<String>> {
    let metadata = output(cargo("metadata").args(["--no-deps", "--format-version=1"]))?;
    let (metadata, mut names) = (serde_json::from_str::<Value>(&metadata)?, Vec::new());
    for package in metadata["packages"].as_array().into_iter().flatten() {
        if folder_of(package)?.starts_with(workspace().join("plugins")) {
            let targets = package["targets"].as_array().into_iter().flatten();
            let tests = targets.filter(|target| target["kind"][0] == "test");
            names.extend(tests.filter_map(|test| test["name"].as_str().map(String::from)));
        }
    }
    Ok(names)
}

/// libFuzzer, and the functions that show it the strings which the code compares.
fn archives() -> Result<String> {
    const HELP: &str = "help: on Debian, install clang and libclang-rt-dev";
    let folder = output(Command::new("clang").arg("--print-runtime-dir"));
    let folder = PathBuf::from(folder.context(format!("libFuzzer is missing\n  {HELP}"))?.trim());
    let find = |name: &str| {
        let files = [format!("{name}-{}.a", env::consts::ARCH), format!("{name}.a")];
        let found = files.iter().map(|file| folder.join(file)).find(|path| path.exists());
        found.with_context(|| format!("there is no {name} in {}\n  {HELP}", folder.display()))
    };
    let both = [find("libclang_rt.fuzzer_no_main")?, find("libclang_rt.fuzzer_interceptors")?];
    Ok(both.map(|path| path.display().to_string()).join(","))
}

/// Runs the rustc command that this program was given, with the flags for fuzzing.
pub fn wrap_rustc(archives: &OsStr) -> Result<()> {
    let arguments = Vec::from_iter(env::args_os().skip(1));
    ensure!(!arguments.is_empty(), "{ARCHIVES} is only for the use of `cargo xtask fuzz`");
    let mut rustc = Command::new(&arguments[0]);
    rustc.args(&arguments[1..]).arg("--cfg=fuzzing");
    // The coverage of the harness would only distract libFuzzer.
    if env::var_os("CARGO_PKG_NAME").is_some_and(|name| name != "hostler-test-support") {
        rustc.args([
            "-Cpasses=sancov-module",
            "-Cllvm-args=-sanitizer-coverage-level=3",
            "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
            "-Cllvm-args=-sanitizer-coverage-pc-table",
            "-Cllvm-args=-sanitizer-coverage-trace-compares",
        ]);
    }
    rustc.arg(format!("-Clink-arg=-Wl,--whole-archive,{},--no-whole-archive", archives.display()));
    Err(rustc.args(["-Clink-arg=-lstdc++", "-Clink-arg=-lm"]).exec().into())
}
