//! MIG instances that are made and destroyed through the worker.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::nvml::mig::{Action, Answer, Error};

const PROFILES: &str = include_str!("../../../../sim/src/simulation/h100-profiles.txt");
const ONE: u32 = 19;
const ONE_WITH_MEDIA: u32 = 20;
const THREE: u32 = 9;
const COMPUTE: Action = Action::CreateComputeInstance { gpu_instance: 2 };

/// Two H100s, and a worker that has started.
struct Node {
    worker: Worker,
    fake: Fake,
}

impl Node {
    /// `state` and `lines` are those of the first GPU.
    fn new(state: &str, lines: &str) -> Self {
        let fake = Fake::new("");
        fs::write(fake.path("GPU-a"), state).unwrap();
        let node = Self { worker: fake.worker(), fake };
        node.describe(lines);
        node
    }

    fn describe(&self, lines: &str) {
        let gpu = |uuid: &str, minor: u32| {
            let [state, events] = [uuid, "events"].map(|name| self.fake.path(name));
            format!(
                "gpu {uuid} 0000:0{minor}:00.0 {minor} H100\nmig off\nmig-state {}\nevents {}\n\
                 {PROFILES}",
                state.display(),
                events.display()
            )
        };
        self.fake.describe(&format!("{}{lines}\n{}", gpu("GPU-a", 1), gpu("GPU-b", 2)));
        fresh(&self.worker).unwrap();
    }

    fn act(&self, action: Action) -> Answer {
        self.worker.mig("GPU-a", action, LONG)
    }

    fn create(&self, profile: u32, start: u32) -> Answer {
        self.act(Action::CreateGpuInstance { profile, start })
    }

    /// It does not refresh.
    fn listed(&self) -> Vec<String> {
        self.worker.latest().unwrap().gpus[0].instances.iter().map(|it| it.uuid.clone()).collect()
    }
}

#[test]
fn profiles_are_known_before_mig_mode_and_their_names_after() {
    let node = Node::new("0 0", "");
    let off = node.act(Action::Read).unwrap();
    let three = &off.profiles[2];
    assert_eq!((off.enabled, off.profiles.len(), &three.name), (false, 7, &None));
    assert_eq!((three.id, three.compute_slices, three.most, three.size), (THREE, 3, 2, 4));
    assert_eq!((three.memory >> 20, &three.starts[..]), (40448, &[0, 4][..]));
    assert_eq!(node.create(ONE, 0), Err(Error::Unsupported));

    let pid = node.worker.pid();
    let on = node.act(Action::SetMode(true)).unwrap();
    assert_eq!((on.enabled, on.profiles[2].name.as_deref()), (true, Some("MIG 3g.40gb")));
    assert_eq!(node.worker.pid(), pid);
}

#[test]
fn instance_needs_one_of_its_placements_free() {
    let node = Node::new("1 1", "profile 10 47 4 1 9984 1 0,1,2,3,4,5,6 4g.10gb");
    node.create(THREE, 4).unwrap();
    assert_eq!(node.create(THREE, 4), Err(Error::NoRoom));
    assert_eq!(node.create(ONE, 6), Err(Error::NoRoom));
    assert_eq!(node.create(THREE, 1), Err(Error::Invalid));
    assert_eq!(node.create(77, 0), Err(Error::Invalid));
    let instances = node.create(ONE_WITH_MEDIA, 2).unwrap().instances;
    assert_eq!(Vec::from_iter(instances.iter().map(|it| (it.id, it.start))), [(9, 2), (2, 4)]);
    assert_eq!(node.create(ONE_WITH_MEDIA, 3), Err(Error::NoRoom));
    // No real profile of this card runs out of compute slices before it runs out of memory.
    assert_eq!(node.create(47, 0), Err(Error::NoRoom));
}

#[test]
fn snapshot_shows_a_change_at_once_although_a_slow_list_is_remembered() {
    let node = Node::new("1 1\n9 4 0", "slow nvmlDeviceGetMaxMigDeviceCount 0.6");
    assert_eq!(node.act(COMPUTE).unwrap().instances[0].compute_instances, [0]);
    assert_eq!(node.listed(), ["MIG-GPU-a-2"]);
    // That is less than the list is remembered for.
    let destroy = Action::DestroyComputeInstance { gpu_instance: 2, id: 0 };
    node.worker.mig("GPU-a", destroy, Duration::from_secs(5)).unwrap();
    assert_eq!(node.listed(), [""; 0]);
}

#[test]
fn nothing_is_destroyed_while_something_is_within_it() {
    let node = Node::new("1 1\n9 4 1", "process 7 100 2 0");
    let steps = [
        Action::DestroyComputeInstance { gpu_instance: 2, id: 0 },
        Action::DestroyGpuInstance { id: 2 },
        Action::SetMode(false),
    ];
    assert!(steps.iter().all(|&step| node.act(step) == Err(Error::InUse)));
    node.describe("");
    assert!(steps.iter().all(|&step| node.act(step).is_ok()));
}

#[test]
fn gpu_that_is_reset_to_change_its_mode_is_not_watched_meanwhile() {
    let node = Node::new("0 0", "mig-activation reset");
    let pid = node.worker.pid();
    assert!(node.act(Action::SetMode(true)).unwrap().enabled);
    assert_ne!(node.worker.pid(), pid);
    assert_eq!(node.worker.latest().unwrap().failures, []);
}

#[test]
fn mode_that_cannot_be_activated_is_pending() {
    let node = Node::new("0 0", "mig-activation reboot");
    assert_eq!(node.act(Action::SetMode(true)), Err(Error::NeedsReset));
    let layout = node.act(Action::Read).unwrap();
    assert_eq!((layout.enabled, layout.pending), (false, true));
}

#[test]
fn change_that_hangs_delays_no_other_gpu_and_ends_its_process() {
    let node = Node::new("1 1\n9 4 0", "slow nvmlGpuInstanceCreateComputeInstance 600");
    let pid = node.worker.pid();
    let answer = thread::scope(|scope| {
        let hanging = scope.spawn(|| node.worker.mig("GPU-a", COMPUTE, Duration::from_secs(4)));
        assert!(node.worker.mig("GPU-b", Action::SetMode(true), LONG).unwrap().enabled);
        assert_eq!((node.worker.latest().unwrap().failures.len(), node.worker.pid()), (0, pid));
        hanging.join().unwrap()
    });
    assert!(matches!(&answer, Err(Error::Failed(why)) if why.contains("within 4s")), "{answer:?}");
    assert_eq!(node.act(Action::Read).unwrap().instances[0].compute_instances, [0; 0]);
    assert_ne!(node.worker.pid(), pid);
}

#[test]
fn change_that_crashes_leaves_a_working_worker() {
    let node = Node::new("1 1\n9 4 0", "gpu-fail nvmlGpuInstanceCreateComputeInstance -1");
    let answer = node.act(COMPUTE);
    assert!(matches!(&answer, Err(Error::Failed(why)) if why.contains("ended")), "{answer:?}");
    assert_eq!(node.worker.latest().unwrap().gpus.len(), 2);
    node.describe("");
    node.act(COMPUTE).unwrap();
}

#[test]
fn missing_capability_node_is_made_as_the_driver_describes_it() {
    if !rustix::process::geteuid().is_root() {
        assert!(env::var_os("HOSTLER_NO_SKIP").is_none(), "making device nodes takes root");
        return eprintln!("skipped: making device nodes takes root");
    }
    let node = Node::new("1 1\n9 4 0", "");
    for (capability, minor, modify) in [("gi2", 156, 1), ("gi2/ci0", 157, 0)] {
        let folder = node.fake.path("proc/driver/nvidia/capabilities/gpu1/mig").join(capability);
        fs::create_dir_all(&folder).unwrap();
        let facts =
            format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: {modify}\n");
        fs::write(folder.join("access"), facts).unwrap();
    }
    let drivers = "Character devices:\n 62 nvidia-caps-imex-channels\n 63 nvidia-caps\n";
    fs::write(node.fake.path("proc/devices"), drivers).unwrap();
    fs::create_dir(node.fake.path("dev")).unwrap();
    node.act(COMPUTE).unwrap();
    let made = node.fake.path("dev/nvidia-caps/nvidia-cap156").metadata().unwrap();
    assert_eq!((made.rdev(), made.mode()), (rustix::fs::makedev(63, 156), libc::S_IFCHR | 0o444));
    assert!(!node.fake.path("dev/nvidia-caps/nvidia-cap157").exists());
}
