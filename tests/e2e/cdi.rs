//! The CDI specs, read as a container runtime reads them.

pub mod driver;
mod leases;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::*;
use crate::vendors::captures;

const ON: &str = "containers.spec-dir = 'cdi'";
const PODS: &str = "kubernetes = { devices = [6, 7], pass = 'cdi', spec-dir = 'cdi', \
                    kubelet-dir = 'kubelet', labels-file = 'labels' }";

/// What a name does to a container, by kind of edit.
#[derive(Debug, PartialEq)]
pub struct Edits(BTreeMap<String, Vec<Value>>);

impl Edits {
    pub fn list(&self, kind: &str) -> &[Value] {
        self.0.get(kind).map_or(&[], Vec::as_slice)
    }

    /// From the place in the container to the file on the host.
    pub fn passed(&self, kind: &str) -> BTreeMap<String, PathBuf> {
        let place = if kind == "mounts" { "containerPath" } else { "path" };
        let text = |edit: &Value, key: &str| edit[key].as_str().unwrap().to_owned();
        self.list(kind).iter().map(|it| (text(it, place), text(it, "hostPath").into())).collect()
    }
}

fn files(rig: &Rig, folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(rig.path(folder)).into_iter().flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    files.sort();
    files
}

fn specs(rig: &Rig) -> Vec<PathBuf> {
    let is_spec = |file: &PathBuf| file.extension().is_some_and(|end| end == "json");
    files(rig, "cdi").into_iter().filter(is_spec).collect()
}

/// Every name, less `hostler.local/`. A spec that is half written fails the test.
pub fn names(rig: &Rig) -> BTreeMap<String, Edits> {
    let mut names = BTreeMap::new();
    for text in specs(rig).into_iter().filter_map(|file| fs::read(file).ok()) {
        let spec: Value = serde_json::from_slice(&text).unwrap();
        assert_eq!(spec["cdiVersion"], "0.5.0");
        let class = spec["kind"].as_str().unwrap().strip_prefix("hostler.local/").unwrap();
        for device in spec["devices"].as_array().unwrap() {
            let mut edits: BTreeMap<String, Vec<Value>> = BTreeMap::new();
            for (kind, list) in
                [&spec, device].iter().flat_map(|it| it["containerEdits"].as_object().unwrap())
            {
                edits.entry(kind.clone()).or_default().extend(list.as_array().unwrap().clone());
            }
            let name = format!("{class}={}", device["name"].as_str().unwrap());
            assert_eq!(names.insert(name, Edits(edits)), None);
        }
    }
    names
}

#[track_caller]
fn edits_when(rig: &Rig, name: &str, wanted: impl Fn(&Edits) -> bool) -> Edits {
    until("the spec is as wanted", || names(rig).remove(name).filter(&wanted))
}

#[track_caller]
fn edits(rig: &Rig, name: &str) -> Edits {
    edits_when(rig, name, |_| true)
}

#[track_caller]
fn until_gone(rig: &Rig, name: &str) {
    until("the name has gone", || !names(rig).contains_key(name));
}

fn hooks(rig: &Rig, flag: &str, value: &str) -> [Value; 2] {
    let (path, socket) = (rig.path("hostler"), rig.path("socket"));
    let start = json!(["hostler", "hook", "create-runtime", "--socket", socket, flag, value]);
    let stop = json!(["hostler", "hook", "poststop", "--socket", socket]);
    [("createRuntime", start), ("poststop", stop)]
        .map(|(name, args)| json!({ "hookName": name, "path": path, "args": args }))
}

fn container_notes(rig: &Rig) -> Vec<String> {
    rig.status().notes.into_iter().filter(|note| note.starts_with("containers ")).collect()
}

/// The remedy that `doctor` gives for a problem, once the daemon has noticed it.
#[track_caller]
fn remedy_for(rig: &Rig, problem: &str) -> String {
    rig.until_noted(problem);
    let findings = rig.hostler("doctor --json").json();
    let mut about = findings.as_array().unwrap().iter();
    let finding = about.find(|it| it["text"].as_str().unwrap().contains(problem)).unwrap();
    assert_eq!([&finding["level"], &finding["check"]], ["warning", "containers"]);
    finding["remedy"].as_str().unwrap().into()
}

#[test]
fn device_has_its_nodes_and_hooks_under_its_index_and_id_and_no_variable_that_hides_another() {
    on(NEW_V2, |rig| {
        rig.configure(ON).start();
        let (id, own) = (rig.status().devices[3].id.to_string(), &rig.nodes()[3]);
        let gpu = edits(rig, "gpu=3");
        assert_eq!(gpu, edits(rig, &format!("gpu={id}")));
        assert_eq!(names(rig).len(), 17);

        let nodes = gpu.passed("deviceNodes");
        let name = format!("/dev/{}", own.file_name().unwrap().display());
        assert_eq!(&nodes[&name], own);
        assert_eq!(
            Vec::from_iter(nodes.keys().filter(|it| **it != name)),
            ["/dev/nvidia-modeset", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidiactl"]
        );
        assert_eq!(gpu.list("hooks"), hooks(rig, "--device", &id));
        assert_eq!(
            gpu.list("env"),
            [
                "CUDA_DEVICE_ORDER=PCI_BUS_ID",
                "NVIDIA_VISIBLE_DEVICES=void",
                "TRITON_LIBCUDA_PATH=/usr/local/nvidia/lib64"
            ]
        );
        assert!(gpu.list("mounts").is_empty() && container_notes(rig).is_empty());
    });
}

#[test]
fn index_is_no_name_in_a_class_where_two_vendors_count_from_zero() {
    on(ANY, |rig| {
        let devices = rig.simulate("mixed").configure(ON).start().status().devices;
        for device in &devices {
            edits(rig, &format!("{}={}", device.class, device.id));
            let by_index = names(rig).contains_key(&format!("{}={}", device.class, device.index));
            assert_eq!(by_index, device.class != "gpu", "{}", device.label);
        }
        assert_eq!(devices.iter().filter(|it| it.class == "gpu" && it.index == 0).count(), 2);
    });
}

#[test]
fn people_and_pods_each_get_names_for_their_own_devices_only() {
    on(NEW_V2, |rig| {
        rig.configure(ON).configure(PODS).configure("containers.exclude = [0]\nyarn.devices = [1]");
        let devices = rig.start().status().devices;
        let mut expected = Vec::from_iter((2..6).map(|index| format!("gpu={index}")));
        expected.extend(devices[2..6].iter().map(|device| format!("gpu={}", device.id)));
        expected.extend(devices[6..].iter().map(|device| format!("pod-device={}", device.id)));
        expected.push("gpu=all".into());
        expected.sort();
        let for_pod = edits(rig, &format!("pod-device={}", devices[7].id));
        assert_eq!(Vec::from_iter(names(rig).into_keys()), expected);
        assert!(for_pod.passed("deviceNodes").values().any(|host| *host == rig.nodes()[7]));
        assert!(for_pod.list("env").is_empty());
    });
}

#[test]
fn name_for_pods_serves_no_other_container() {
    on(NEW_V2, |rig| {
        let id = rig.configure(PODS).start().status().devices[7].id.clone();
        let for_pod = edits(rig, &format!("pod-device={id}"));
        let [spec] = &specs(rig)[..] else { panic!() };
        let read = format!("cat {}", spec.display());
        Ran::of(&mut rig.shell(Some(ALICE), &read)).failed(1, "Permission denied");

        let [hook] = for_pod.list("hooks") else { panic!("{for_pod:?}") };
        let create = |state: String| {
            let args = hook["args"].as_array().unwrap()[1..].iter().map(|it| it.as_str().unwrap());
            let state = fs::File::open(rig.put("state.json", state, 0o644)).unwrap();
            let mut command = Command::new(hook["path"].as_str().unwrap());
            Ran::of(command.args(args).env_clear().stdin(state))
        };
        let process = rig.login(None);
        let state = |key: &str| json!({"id": "c", "pid": process.pid(), "annotations": {key: "x"}});
        let podmans = state("io.kubernetes.cri-o.SandboxID");
        create(podmans.to_string()).failed(1, "only for Kubernetes' pods");
        for key in ["io.kubernetes.cri.sandbox-id", "io.kubernetes.pod.uid"] {
            create(state(key).to_string()).succeeded();
        }
        rig.client_cgroup().child("kubepods.slice").write("cgroup.procs", process.pid());
        create(podmans.to_string()).succeeded();
        create(format!("{podmans:#}\n")).succeeded();
    });
}

#[test]
fn specs_are_valid_by_the_published_schema() {
    const VALIDATE: &str = "import json, jsonschema, pathlib, sys
schema, *specs = map(pathlib.Path, sys.argv[1:])
rules = json.loads(schema.read_text())
resolver = jsonschema.RefResolver(schema.resolve().as_uri(), rules)
for spec in specs:
    jsonschema.Draft7Validator(rules, resolver=resolver).validate(json.loads(spec.read_text()))";
    let python = |code| {
        let mut python = Command::new("python3");
        python.args(["-W", "ignore", "-c", code]);
        python
    };
    let Some(schema) = captures::file("cdi/schema.json") else { return };
    if !python("import jsonschema").output().is_ok_and(|ran| ran.status.success()) {
        return skip("it needs Python's jsonschema");
    }
    on(&[Kernel::V2, Kernel::Advisory], |rig| {
        driver::install(rig, driver::SIMULATED);
        rig.configure(ON).configure(PODS).configure("driver.root = 'driver'").start();
        let _job = rig.run("--gpus 2");
        assert_eq!(specs(rig).len(), 3);
        Ran::of(python(VALIDATE).arg(&schema).args(specs(rig))).succeeded();

        let text = fs::read_to_string(&specs(rig)[0]).unwrap();
        let broken = rig.put("broken.json", text.replace("hookName", "name"), 0o644);
        Ran::of(python(VALIDATE).arg(&schema).arg(broken)).failed(1, "'hookName' is a required");
    });
}

#[test]
fn specs_follow_the_configuration_outlast_the_daemon_and_leave_other_files_alone() {
    on(ANY, |rig| {
        let theirs = rig.put("cdi/nvidia.yaml", "kind: nvidia.com/gpu", 0o644);
        rig.configure(ON).start();
        edits(rig, "gpu=0");
        let spec = specs(rig).remove(0);
        let (kept, written) = (fs::File::open(&spec).unwrap(), || spec.metadata().unwrap().ino());
        rig.stop(Signal::TERM);
        rig.start().hostler("run --gpus 1 -- true").succeeded();
        assert_eq!(
            written(),
            kept.metadata().unwrap().ino(),
            "an unchanged spec was written again"
        );

        fs::remove_file(&spec).unwrap();
        edits(rig, "gpu=0");
        rig.configure("containers.devices = [1]").save_config();
        until_gone(rig, "gpu=0");
        edits(rig, "gpu=1");

        let on = rig.config.replace("containers.devices = [1]", "");
        rig.config = on.replace("'cdi'", "'moved'");
        rig.save_config();
        until("they have moved", || files(rig, "moved").len() == 2);
        assert_eq!(files(rig, "cdi"), [theirs]);

        // The new configuration no longer says where they are.
        rig.stop(Signal::TERM);
        rig.config = on.replace(ON, "");
        rig.start();
        until("they have gone", || files(rig, "moved").is_empty());
    });
}

#[test]
fn second_daemon_leaves_the_first_ones_specs_alone_and_says_so() {
    on(ANY, |first| {
        first.configure(ON).start();
        let (before, folder) = (edits(first, "gpu=0"), first.path("cdi"));
        on(ANY, |second| {
            second.configure(&format!("containers.spec-dir = {folder:?}")).start();
            assert!(
                remedy_for(second, "another daemon keeps its specs")
                    .contains("containers.spec-dir")
            );
        });
        assert_eq!(edits(first, "gpu=0"), before);
    });
}

#[test]
fn simulation_never_takes_the_specs_of_real_devices_even_while_their_daemon_is_down() {
    on(NEW_V2, |real| {
        real.use_fake_nvml().plug_in(&[gpu("a", 1, 0)]).configure(ON).start();
        let (before, folder) = (edits(real, "gpu=0"), real.path("cdi"));
        real.stop(Signal::TERM);
        on(ANY, |simulated| {
            simulated.configure(&format!("containers.spec-dir = {folder:?}")).start();
            remedy_for(simulated, "another daemon keeps its specs");
        });
        assert_eq!(edits(real, "gpu=0"), before);
    });
}

#[test]
fn folder_that_others_can_write_to_gets_no_specs_and_a_hook_out_of_their_reach_is_reported() {
    on(NEW_V2, |rig| {
        let set_mode =
            |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        fs::create_dir(rig.path("cdi")).unwrap();
        set_mode(rig.path("cdi"), 0o777);
        remedy_for(rig.configure(ON).start(), "others can write to it");
        assert!(specs(rig).is_empty());
        set_mode(rig.path("cdi"), 0o755);
        edits(rig, "gpu=0");

        set_mode(rig.path("."), 0o700);
        assert!(remedy_for(rig, "other users cannot run their hook").contains("/usr/local/bin"));
    });
}

#[test]
fn all_is_one_lease_of_every_device_that_containers_may_have() {
    on(NEW_V2, |rig| {
        rig.configure(ON).configure("containers.devices = ['gpu 2', 'gpu:5']").start();
        let (all, devices) = (edits(rig, "gpu=all"), rig.status().devices);
        let passed = all.passed("deviceNodes");
        let has = |node: &PathBuf| passed.values().any(|host| host == node);
        assert_eq!(Vec::from_iter((0..8).filter(|&at| has(&rig.nodes()[at]))), [2, 5]);
        let wanted = json!(["--device", devices[2].id, "--device", devices[5].id]);
        assert_eq!(
            all.list("hooks")[0]["args"].as_array().unwrap()[5..],
            wanted.as_array().unwrap()[..]
        );
    });
}

#[test]
fn hook_is_the_new_binary_after_an_upgrade_and_its_absence_is_reported() {
    on(ANY, |rig| {
        rig.configure(ON).start();
        fs::rename(rig.path("hostler"), rig.path("hostler.old")).unwrap();
        until("it is noted", || container_notes(rig).pop().filter(|it| it.contains("their hook")));
        fs::hard_link(rig.path("hostler.old"), rig.path("hostler")).unwrap();
        fs::remove_file(rig.path("hostler.old")).unwrap();
        let job = rig.run("--gpus 1");
        let id = rig.lease_of(&job).id.to_string();
        assert_eq!(edits(rig, &format!("lease={id}")).list("hooks"), hooks(rig, "--lease", &id));
        assert_eq!(container_notes(rig), [""; 0]);
    });
}
