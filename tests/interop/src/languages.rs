//! Plugins in C, Python and JavaScript, built from the WIT alone.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hostler_test_support::programs::{Running, output};
use hostler_test_support::workspace;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::checks::{Checks, eventually, same};

const COMPONENTIZE_PY: &str = "componentize-py==0.25.1";
/// componentize-js does not install its own shim, and cannot read files through a later one.
const COMPONENTIZE_JS: [&str; 2] =
    ["@bytecodealliance/componentize-js@0.23.0", "@bytecodealliance/preview2-shim@0.17.4"];
/// The NUMA node of each simulated card. The fuller node is not the first.
const CARDS: [u32; 5] = [0, 0, 0, 1, 1];
/// A debug build compiles a Python interpreter several times more slowly than a release does.
const COMPILE_SECONDS: u64 = 900;

pub fn run() -> Result<()> {
    let node = Node::new(crate::hostler()?)?;
    let mut checks = Checks::default();
    checks.group("a vendor plugin in C", |checks| vendor(checks, &node));
    checks.group("a placement policy in Python", |checks| policy(checks, &node));
    drop(node);
    checks.finish()
}

fn vendor(checks: &mut Checks, node: &Node) -> Result<()> {
    let built = output(node.hostler("plugin build").arg(example("accel-c")))?;
    fs::copy(
        built.lines().last().context("no path was printed")?,
        node.path("plugins/accel-c.wasm"),
    )?;
    let _daemon = node.start("", "accel-c")?;
    checks.check("it finds each card with its PCI address and its node", || {
        let devices = node.json("devices")?;
        let found = json!([devices[3]["id"], devices[3]["pci"], devices[3]["resource"]]);
        let wanted = json!(["accel-0000:13:00.0", "0000:13:00.0", "example.com/accel-1da3-1020"]);
        let path = devices[3]["nodes"][0]["path"].as_str().unwrap_or_default();
        ensure!(path.ends_with("accel3"), "its node is {path}");
        same("card 3", found, wanted)
    });
    checks.check("a job is leased the card it names, and is told so", || {
        same("its cards", node.cards_of_job("--device accel-0000:14:00.0")?, "4")
    });
    checks.check("a job without a card inherits none", || {
        same("its cards", node.cards_of_job("--gpus 0")?, "")
    });
    Ok(())
}

fn policy(checks: &mut Checks, node: &Node) -> Result<()> {
    let mut build = Command::new(install_componentize_py(&node.binary)?);
    output(&mut node.hostler("plugin wit wit"))?;
    build.args("-d wit -w placement-plugin componentize numa_pack -o bare.wasm".split(' '));
    output(build.arg("-p").arg(example("numa-pack")).current_dir(&node.folder))?;
    let mut embed = node.hostler("plugin embed bare.wasm -o plugins/numa-pack.wasm --manifest");
    output(embed.arg(example("numa-pack/plugin.toml")))?;

    let config = format!(
        "scheduling.placement = 'numa-pack'\n\
         plugins.numa-pack.limits = {{ compile-seconds = {COMPILE_SECONDS} }}"
    );
    let began = Instant::now();
    let _daemon = node.start(&config, "numa-pack")?;
    println!("#   compiled and loaded in {:.0?}", began.elapsed());
    for (count, cards, reason) in [
        (2, "3,4", "they are on the fullest NUMA node with room"),
        (3, "0,1,2", "they are on the fullest NUMA node with room"),
        (4, "0,1,2,3", "the job has to span 2 NUMA nodes"),
    ] {
        checks.check(&format!("a job that asks for {count} cards gets {cards}: {reason}"), || {
            let mut job = node.hostler(&format!("run --resource accel={count} -- sh -c"));
            job.arg("echo $ACCEL_VISIBLE_DEVICES; exec \"$0\" leases --json").arg(&node.binary);
            let printed = output(&mut job)?;
            let (visible, leases) = printed.split_once('\n').context("the job printed nothing")?;
            same("its reason", &serde_json::from_str::<Value>(leases)?[0]["reason"], reason)?;
            same("its cards", visible, cards)
        });
        eventually(|| same("the leases", node.json("leases")?, json!([])))?;
    }
    Ok(())
}

fn example(name: &str) -> PathBuf {
    workspace().join("examples/plugins").join(name)
}

/// Installs componentize-py once, into a virtual environment beside the binary.
fn install_componentize_py(hostler: &Path) -> Result<PathBuf> {
    let environment = hostler.with_file_name(COMPONENTIZE_PY.replace("==", "-"));
    let program = environment.join("bin/componentize-py");
    if !program.exists() {
        output(Command::new("python3").args(["-m", "venv"]).arg(&environment))
            .context("it needs Python; run: apt-get install python3-venv")?;
        output(Command::new(environment.join("bin/pip")).args(["install", COMPONENTIZE_PY]))?;
    }
    Ok(program)
}

/// A simulated node with cards of the kernel's `accel` class, and the folders of its daemon.
struct Node {
    binary: PathBuf,
    folder: TempDir,
}

impl Node {
    fn new(binary: PathBuf) -> Result<Self> {
        let node = Self { binary, folder: tempfile::tempdir()? };
        for folder in ["plugins", "node/sys/class/accel", "node/sys/bus/pci/devices"] {
            fs::create_dir_all(node.path(folder))?;
        }
        fs::set_permissions(node.path("plugins"), Permissions::from_mode(0o755))?;
        let sys = node.path("node/sys");
        for (index, numa) in CARDS.into_iter().enumerate() {
            let address = format!("0000:1{index}:00.0");
            let function = format!("devices/pci0000:1{index}/{address}");
            let entry = format!("{function}/accel/accel{index}");
            fs::create_dir_all(sys.join(&entry))?;
            let (numa, dev) = (numa.to_string(), format!("261:{index}"));
            let files = [("vendor", "0x1da3"), ("device", "0x1020"), ("class", "0x120000")];
            for (file, text) in files.into_iter().chain([("numa_node", numa.as_str())]) {
                fs::write(sys.join(&function).join(file), format!("{text}\n"))?;
            }
            fs::write(sys.join(&entry).join("dev"), dev)?;
            symlink("../..", sys.join(&entry).join("device"))?;
            symlink(format!("../../{entry}"), sys.join(format!("class/accel/accel{index}")))?;
            symlink(format!("../../../{function}"), sys.join("bus/pci/devices").join(address))?;
        }
        Ok(node)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn hostler(&self, arguments: &str) -> Command {
        let mut hostler = Command::new(&self.binary);
        hostler.args(arguments.split(' ')).current_dir(&self.folder).stdin(Stdio::null());
        hostler.env("HOSTLER_SOCKET", self.path("socket"));
        hostler
    }

    fn json(&self, list: &str) -> Result<Value> {
        Ok(serde_json::from_str(&output(self.hostler(list).arg("--json"))?)?)
    }

    /// Returns once `plugin` is active and the cards are listed.
    fn start(&self, config: &str, plugin: &str) -> Result<Running> {
        // Leases are advisory, so that the suite needs no root and touches no cgroup.
        fs::write(self.path("hostler.toml"), format!("isolation.mode = 'advisory'\n{config}"))?;
        let flags = "--config hostler.toml --state-dir state --plugin-dir plugins --simulate node";
        let mut command = self.hostler(&format!("daemon {flags}"));
        let mut daemon = Running(command.stderr(File::create(self.path("log"))?).spawn()?);
        let deadline = Instant::now() + Duration::from_secs(4 * COMPILE_SECONDS);
        loop {
            let plugins = self.json("plugin list").unwrap_or_default();
            match plugins.as_array().into_iter().flatten().find(|found| found["name"] == plugin) {
                Some(found) if found["state"] == "active" => break,
                Some(found) if found["error"].is_string() => bail!("{plugin}: {}", found["error"]),
                _ if daemon.0.try_wait()?.is_some() || Instant::now() > deadline => {
                    bail!("{plugin} did not load: {}", fs::read_to_string(self.path("log"))?)
                }
                _ => std::thread::sleep(Duration::from_millis(250)),
            }
        }
        let count = || Ok::<_, anyhow::Error>(self.json("devices")?.as_array().map_or(0, Vec::len));
        eventually(|| same("the number of cards", count()?, CARDS.len()))?;
        Ok(daemon)
    }

    fn cards_of_job(&self, flags: &str) -> Result<String> {
        let mut job = self.hostler(&format!("run {flags} -- printenv ACCEL_VISIBLE_DEVICES"));
        Ok(output(job.env("ACCEL_VISIBLE_DEVICES", "inherited"))?.trim_end().into())
    }
}

/// This is a suite of its own, because compiling a JavaScript engine takes too long for every change.
pub fn run_javascript() -> Result<()> {
    let node = Node::new(crate::hostler()?)?;
    let mut checks = Checks::default();
    checks.group("an admission plugin in JavaScript", |checks| admission(checks, &node));
    drop(node);
    checks.finish()
}

fn admission(checks: &mut Checks, node: &Node) -> Result<()> {
    let tools = node.binary.with_file_name("componentize-js");
    let mut install = Command::new("npm");
    install.args(["install", "--silent", "--no-audit", "--no-fund", "--prefix"]).arg(&tools);
    output(install.args(COMPONENTIZE_JS)).context("it needs npm; run: apt-get install npm")?;
    output(&mut node.hostler("plugin wit wit"))?;
    let build = |flags: &[&str]| {
        let mut build = Command::new(tools.join("node_modules/.bin/componentize-js"));
        build.arg(example("weekend/weekend.js")).current_dir(&node.folder);
        output(build.args("--wit wit -n admission-plugin -o bare.wasm".split(' ')).args(flags))?;
        let mut embed = node.hostler("plugin embed bare.wasm -o weekend.wasm --manifest");
        anyhow::Ok(embed.arg(example("weekend/plugin.toml")).output()?)
    };
    checks.check("the default build is refused for its import of HTTP", || {
        let said = String::from_utf8(build(&[])?.stderr)?;
        ensure!(said.contains("it imports wasi:http/") && said.contains("--disable"), "{said}");
        Ok(())
    });
    checks.check("built as that message says, it passes its scenario", || {
        let embedded = build(&["--disable", "http", "fetch-event"])?;
        ensure!(embedded.status.success(), "{}", String::from_utf8_lossy(&embedded.stderr));
        let mut test = node.hostler("plugin test weekend.wasm --scenario");
        output(test.arg(example("weekend/weekend.scenario"))).map(drop)
    });
    Ok(())
}
