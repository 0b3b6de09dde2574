//! GPUs that are split while the simulation runs.

use hostler_linux::nvml::mig::{Action, Answer, Error};

use super::*;
use crate::Load;

const ONE: u32 = 19;
const ONE_WITH_MEDIA: u32 = 20;
const TWO: u32 = 14;
const THREE: u32 = 9;

impl Built {
    fn split() -> Self {
        let built = Self::new(&named("hgx-h100"));
        assert_eq!(built.create(ONE, 0), Err(Error::Unsupported));
        assert!(built.mig(Action::SetMode(true)).unwrap().enabled);
        built
    }

    fn mig(&self, action: Action) -> Answer {
        self.simulation.mig(&self.gpu(0).uuid, action)
    }

    fn create(&self, profile: u32, start: u32) -> Answer {
        self.mig(Action::CreateGpuInstance { profile, start })
    }

    fn instance(&self) -> String {
        self.create(THREE, 4).unwrap();
        self.mig(Action::CreateComputeInstance { gpu_instance: 2 }).unwrap();
        self.simulation.nvml().unwrap().gpus[0].instances[0].uuid.clone()
    }
}

#[test]
fn instance_needs_one_of_its_placements_free_and_has_the_id_of_that_place() {
    let built = Built::split();
    built.create(THREE, 4).unwrap();
    assert_eq!(built.create(THREE, 4), Err(Error::NoRoom));
    assert_eq!(built.create(ONE, 6), Err(Error::NoRoom));
    assert_eq!(built.create(TWO, 1), Err(Error::Invalid));
    assert_eq!(built.create(77, 0), Err(Error::Invalid));
    built.create(ONE_WITH_MEDIA, 2).unwrap();
    assert_eq!(built.create(ONE_WITH_MEDIA, 3), Err(Error::NoRoom));
    let instances = built.create(TWO, 0).unwrap().instances;
    assert_eq!(Vec::from_iter(instances.iter().map(|it| it.id)), [3, 9, 2]);
    assert_eq!(built.simulation.nvml().unwrap().gpus[0].instances, []);
}

#[test]
fn nothing_is_destroyed_while_something_is_within_it() {
    let built = Built::split();
    let (uuid, pid) = (built.instance(), std::process::id().cast_signed());
    let load = Load { utilisation: 1.0, memory: 1, figures: true, graphics: false, display: false };
    built.simulation.work(&uuid, pid, Some(load)).unwrap();
    let steps = [
        Action::DestroyComputeInstance { gpu_instance: 2, id: 0 },
        Action::DestroyGpuInstance { id: 2 },
        Action::SetMode(false),
    ];
    assert!(steps.iter().all(|&step| built.mig(step) == Err(Error::InUse)));
    built.simulation.work(&uuid, pid, None).unwrap();
    assert!(steps.iter().all(|&step| built.mig(step).is_ok()));
    assert_eq!(built.simulation.nvml().unwrap(), built.snapshot);
}

#[test]
fn instances_outlast_the_daemon_but_not_the_boot() {
    let built = Built::split();
    let (uuid, root) = (built.instance(), built.simulation.root());
    let restarted = || named("hgx-h100").build(root).unwrap().nvml().unwrap();
    assert!(restarted().lists(&uuid));
    let saved = fs::read_to_string(root.join("injected.json")).unwrap();
    fs::write(root.join("injected.json"), saved.replace(r#""boot":""#, r#""boot":"old"#)).unwrap();
    assert_eq!(restarted(), built.snapshot);
}

#[test]
fn gpu_without_mig_cannot_be_split() {
    assert_eq!(Built::new(&named("mixed")).mig(Action::Read), Err(Error::Unsupported));
}
