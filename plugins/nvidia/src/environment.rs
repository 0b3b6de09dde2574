//! The variables that point CUDA at a job's GPUs.

use hostler_sdk::discovery::{Job, Needs, Variable};

use crate::mig;

pub fn needs(job: &Job) -> Needs {
    let uuids: Vec<&str> = job.devices.iter().map(|device| device.id.as_str()).collect();
    let uuids = uuids.join(",");
    // Under the kernel's filter the driver numbers what is left from 0. Numbers are preferred,
    // because common programs parse this variable as integers. A MIG instance has no number.
    let visible = if job.isolated && job.devices.iter().all(|device| device.class != mig::CLASS) {
        (0..job.devices.len()).map(|number| number.to_string()).collect::<Vec<_>>().join(",")
    } else {
        uuids.clone()
    };
    Needs::variables([
        Variable::set("CUDA_VISIBLE_DEVICES", visible),
        Variable::set("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        Variable::set("NVIDIA_VISIBLE_DEVICES", if uuids.is_empty() { "void" } else { &uuids }),
    ])
}
