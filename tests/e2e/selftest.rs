//! `hostler selftest`, on hardware that is faked below the vendors' libraries and tools.

mod bandwidth;
mod faults;
mod listings;
mod other_vendors;
mod restraint;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::rig::*;

pub const UUIDS: [&str; 2] =
    ["7c1f0b52-93ad-4e61-8f20-5d4a6b3c9e17", "e3b09a41-5c7d-42f8-b16e-08d9c2a7f354"];
const IDLE_H100: &str = "memory 81559\nreserved 480\ncapability 9.0\nused 0\nutilisation 0\n\
                         temperature 30\npower 68000\nuncorrected 0\nfield 145 0\nfield 230 0";

/// A folder with the fake NVML, `libcuda.so.1` and `nvidia-smi`.
static FAKES: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("fake-cuda");
    fs::create_dir_all(&folder).unwrap();
    let shared = ["-shared", "-fPIC"];
    for (source, flags, file) in [
        ("fake-nvml/nvml.c", &shared[..], "libnvidia-ml.so.1"),
        ("fake-cuda/cuda.c", &shared[..], "libcuda.so.1"),
        ("fake-cuda/smi.c", &[], "nvidia-smi"),
    ] {
        let source = format!("{}/../../tests/{source}", env!("CARGO_MANIFEST_DIR"));
        Ran::of(Command::new("cc").args(flags).arg(source).arg("-o").arg(folder.join(file)))
            .succeeded();
    }
    folder
});

/// A node without devices, on which nothing of the real machine is found.
fn bare(rig: &mut Rig) -> &mut Rig {
    for tool in ["nvidia-smi", "rocm-smi", "ibstat", "xpu-smi", "hl-smi", "tt-smi", "neuron-ls"] {
        rig.put(tool, "#!/bin/sh\nexit 1\n", 0o755);
    }
    for library in ["libnvidia-ml.so.1", "libcuda.so.1"] {
        rig.put(&format!("lib/{library}"), fs::read(FAKES.join(library)).unwrap(), 0o644);
    }
    rig.put("root/dev/kmsg", "", 0o644);
    rig.flags.clear();
    rig.configure("socket = 'socket'\nstate-dir = 'state'\nplugin-dir = 'plugins'");
    rig.configure("discovery.root = 'root'\nnvml.library = 'lib/libnvidia-ml.so.1'");
    rig.tell_nvml("init-error 9")
}

/// Two idle GPUs with 12 NVLinks between them, and more lines for the fake NVML about each.
fn gpus(more: [&str; 2]) -> [FakeGpu; 2] {
    [(0, 1, 2), (1, 2, 1)].map(|(at, bus, peer)| {
        let lines = format!("{IDLE_H100}\nnvlink 0000:{peer:02x}:00.0 12\n{}", more[at]);
        gpu(UUIDS[at], bus, at as u32).with(&lines)
    })
}

pub fn with_gpus<'a>(rig: &'a mut Rig, gpus: &[FakeGpu]) -> &'a mut Rig {
    bare(rig).put("nvidia-smi", fs::read(FAKES.join("nvidia-smi")).unwrap(), 0o755);
    for FakeGpu { bus, .. } in gpus {
        let function = format!("devices/pci0000:{bus:02x}/0000:{bus:02x}:00.0");
        rig.put(&format!("root/sys/{function}/current_link_width"), "8\n", 0o644);
        let link = format!("root/sys/bus/pci/devices/0000:{bus:02x}:00.0");
        rig.put_link(&link, &format!("../../../{function}"));
    }
    rig.plug_in(gpus)
}

/// `before` is what comes before the program on a shell's line, like `env A=b`.
fn command(rig: &mut Rig, before: &str, flags: &str) -> Command {
    fs::create_dir_all(rig.save_config().path("scratch")).unwrap();
    let line = format!("{before} hostler selftest --config hostler.toml {flags}");
    let mut command = rig.shell(None, &line);
    for (name, file) in [
        ("FAKE_NVML", "fake-nvml"),
        ("FAKE_ROOT", "root"),
        ("LD_LIBRARY_PATH", "lib"),
        ("TMPDIR", "scratch"),
    ] {
        command.env(name, rig.path(file));
    }
    command.env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[track_caller]
fn assert_nothing_is_left(rig: &Rig) {
    assert_eq!(fs::read_dir(rig.path("scratch")).unwrap().count(), 0);
    assert!(rig.client_cgroup.iter().all(|client_cgroup| client_cgroup.children().is_empty()));
}

struct Report(Value);

/// Also requires that the exit code goes with the verdict.
#[track_caller]
fn selftest(rig: &mut Rig, before: &str, flags: &str) -> Report {
    let ran = Ran::of(&mut command(rig, before, &format!("--json {flags}")));
    let report = ran.json();
    let codes = [("passed", 0), ("failed", 1), ("inconclusive", 3)];
    assert!(
        codes.iter().any(|&it| report["verdict"] == it.0 && ran.code == Some(it.1)),
        "{ran:#?}"
    );
    Report(report)
}

impl Report {
    /// Each is like `nvidia lease`.
    fn checks(&self) -> impl Iterator<Item = (String, &str, &str)> {
        self.0["checks"].as_array().unwrap().iter().map(|check| {
            let text = |key| check[key].as_str().unwrap_or_default();
            let title = format!("{} {}", text("plugin"), text("name"));
            (title.trim().to_owned(), text("outcome"), text("text"))
        })
    }

    fn those_that(&self, ended: &str) -> Vec<String> {
        self.checks().filter(|(_, outcome, _)| *outcome == ended).map(|(title, ..)| title).collect()
    }

    #[track_caller]
    fn has(&self, check: &str, ended: &str, words: &str) -> &Self {
        let is_it = |(title, outcome, text): (String, _, &str)| {
            title == check && outcome == ended && text.contains(words)
        };
        assert!(self.checks().any(is_it), "no {check} that {ended} with {words:?}: {:#}", self.0);
        self
    }

    /// These checks fail with these words, and no other does.
    #[track_caller]
    fn fails(&self, checks: &[(&str, &str)]) -> &Self {
        checks.iter().for_each(|(check, words)| _ = self.has(check, "failed", words));
        assert_eq!(self.those_that("failed").len(), checks.len(), "{:#}", self.0);
        assert_eq!(self.0["verdict"] == "failed", !checks.is_empty());
        self
    }
}

/// Without it, the fake's processes are rightly not matched to their jobs.
fn has_the_machines_pids() -> bool {
    let has = fs::read_link("/proc/self/ns/pid").unwrap().as_os_str() == "pid:[4026531836]";
    if !has {
        skip("it needs the machine's PID namespace");
    }
    has
}

#[test]
fn sound_gpus_pass_every_check_that_they_allow_and_nothing_is_left() {
    if !has_the_machines_pids() {
        return;
    }
    on(&[Kernel::V2, Kernel::V1], |rig| {
        let report = selftest(with_gpus(rig, &gpus(["graphics 1 4", ""])), "", "");
        report.fails(&[]).has("nvidia cuda-device", "passed", "CUDA's only device is gpu 1");
        let lacking =
            ["nvidia mig-nodes", "nvidia mig-fabric", "nvidia memory-cap", "nvidia idle-nvlinks"];
        assert_eq!(report.those_that("skipped"), lacking, "{:#}", report.0);
        assert_eq!(report.those_that("passed").len(), 21, "{:#}", report.0);
        assert_eq!(report.0["not_attempted"].as_array().unwrap().len(), 4);
        assert_eq!(report.0["daemon"], "private");
        assert_nothing_is_left(rig);
        if rig.kernel == Kernel::V2 {
            let pins = Ran::of(Command::new("find").args(["/sys/fs/bpf", "-name", "*lease*"]));
            assert_eq!(pins.stdout, "");
        }
    });
}

#[test]
fn in_a_container_without_root_it_computes_and_skips_what_it_cannot_know() {
    on(NEW_V2, |rig| {
        // The driver lists eight cards, and the container has the node of the sixth.
        let card = |n: u8| gpu(&UUIDS[0].replace("17", &format!("0{n}")), 1 + n, n.into());
        let mut cards = Vec::from_iter((0..8).map(|n| card(n).with(IDLE_H100)));
        with_gpus(rig, &cards).plug_in(&[cards.remove(5)]);
        cards.iter().for_each(|card| fs::remove_file(rig.nvidia(card.minor)).unwrap());
        fs::create_dir(rig.path("scratch")).unwrap();
        for folder in ["", "scratch", "hostler.toml"] {
            std::os::unix::fs::chown(rig.save_config().path(folder), Some(ALICE), None).unwrap();
        }
        let container = format!(
            "env FAKE_FAULT=other-pid unshare --pid --fork --mount-proc -S {ALICE} -G {ALICE}"
        );
        let report = selftest(rig, &container, "");
        report
            .fails(&[])
            .has("nvidia discovery", "passed", "of 1 GPU; 7 more cannot be reached")
            .has("nvidia computation", "passed", "all are right")
            .has("nvidia return", "passed", "leased again");
        for check in ["others-denied", "denied-to-others", "cuda-denied"] {
            report.has(&format!("nvidia {check}"), "skipped", "does not run as root");
        }
        for check in ["nvidia memory-use", "nvidia utilisation"] {
            report.has(check, "skipped", "PID namespace");
        }
        assert_nothing_is_left(rig);
    });
}

#[test]
fn a_gpu_that_is_slow_to_start_is_waited_for() {
    on(NEW_V2, |rig| {
        with_gpus(rig, &gpus(["", "slow nvmlDeviceGetPciInfo_v3 9"]));
        let report = selftest(rig, "env CUDA_VISIBLE_DEVICES=", "");
        report.fails(&[]).has("nvidia discovery", "passed", "of 2 GPUs");
    });
}

#[test]
fn a_lone_gpu_that_is_busy_for_a_moment_is_still_tested() {
    on(NEW_V2, |rig| {
        with_gpus(rig, &[gpu(UUIDS[0], 1, 0).with(&format!("{IDLE_H100}\nutilisation 99"))]);
        // This tool is the last to be asked before the lease.
        let calm_down =
            "#!/bin/sh\n(sleep 1; sed -i '/utilisation 99/d' fake-nvml) >&- 2>&- &\nexit 1";
        rig.put("ibstat", calm_down, 0o755);
        selftest(rig, "", "")
            .has("nvidia computation", "passed", "gpu 0 computed")
            .has("nvidia smi-in-job", "passed", "there is no other GPU to hide")
            .has("nvidia topology", "skipped", "gives nothing to compare");
    });
}

#[test]
fn a_node_without_devices_is_no_success() {
    on(ANY, |rig| {
        let ran = Ran::of(&mut command(bare(rig), "", ""));
        assert_eq!(ran.code, Some(3), "{ran:#?}");
        let shown = ran.printed(&["skip lease: Hostler finds no device", "INCONCLUSIVE"]).stdout;
        assert!(!shown.contains("PASSED"));
        rig.put("taken", "", 0o644);
        Ran::of(&mut command(rig, "", "--output taken")).failed(3, "cannot write to taken");
        Ran::of(&mut command(rig, "", "--timeout 0s")).failed(2, "--timeout");
    });
}

#[test]
fn a_simulated_node_is_marked_and_nothing_real_is_asked() {
    on(NEW_V2, |rig| {
        let asked = rig.path("asked");
        bare(rig).put("nvidia-smi", format!("#!/bin/sh\ntouch {}", asked.display()), 0o755);
        Ran::of(&mut command(rig, "", "--simulate hgx-h100")).succeeded().printed(&[
            "on the SIMULATED node hgx-h100",
            "skip nvidia discovery: the node is simulated",
            "skip nvidia cuda-device: the node is simulated",
            "ok nvidia others-denied: the job that has gpu 7 is denied 7 nodes",
            "PASSED (SIMULATED hardware)",
        ]);
        assert!(!asked.exists());
    });
}

#[test]
fn the_report_and_the_capture_tell_nothing_private() {
    use std::os::unix::fs::MetadataExt;

    on(NEW_V2, |rig| {
        let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        let busy = format!("process {} 900\nfield 145 1", std::process::id());
        with_gpus(rig, &gpus([&busy, ""]));
        let log = format!(
            "4,1,10,-;NVRM: GPU at PCI:0000:01:00: GPU-{}\n\
             4,2,20,-;NVRM: Xid (PCI:0000:01:00): 13, pid=4242, name=thesis.py, on {host}\n\
             6,3,30,-;Command line: nvidia.modeset=1 password=hunter2\n",
            UUIDS[0]
        );
        rig.put("root/dev/kmsg", log, 0o644);
        // The complaint of a library that cannot be loaded has its path.
        rig.put("home/carol/libcuda.so.1", "no library", 0o644);
        let before = format!(
            "env SUDO_USER=carol SUDO_UID={BOB} LD_LIBRARY_PATH={}",
            rig.path("home/carol").display()
        );
        let ran = Ran::of(&mut command(rig, &before, "--output out"));
        let ran = ran.printed(&["skip nvidia cuda-device: cannot load the driver's libcuda.so.1"]);

        let mut texts = vec![ran.stdout];
        for file in fs::read_dir(rig.path("out")).unwrap().map(|entry| entry.unwrap().path()) {
            let found = file.metadata().unwrap();
            assert_eq!((found.mode() & 0o777, found.uid()), (0o600, BOB));
            texts.push(fs::read_to_string(file).unwrap());
        }
        assert!(texts.len() == 3 && texts.iter().any(|text| text.contains("NVRM: Xid")));
        let on_host = format!("on {host}\"");
        for secret in [UUIDS[0], UUIDS[1], "1324021090876", "thesis", "carol", "hunter2", &on_host]
        {
            assert!(texts.iter().all(|text| !text.contains(secret)), "{secret} is in {texts:#?}");
        }
    });
}
