//! Builds a machine with 16 Trainium2 devices in a torus.

use hostler_plugin_neuron::Neuron;
use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;

/// Where a version of the driver has its files.
pub struct Layout {
    pub reset: &'static str,
    pub ecc: &'static str,
    connected_devices: &'static str,
    power: &'static str,
    /// The folder of a core's `status` and `other_info`.
    application: &'static str,
}

pub const OLD: Layout = Layout {
    reset: "reset",
    ecc: "stats/hardware",
    connected_devices: "connected_devices",
    power: "stats/power",
    application: "stats",
};
/// From version 2.31 on.
pub const NEW: Layout = Layout {
    reset: "ctrl/reset",
    ecc: "health_status/ecc_counters",
    connected_devices: "info/connected_devices",
    power: "stats/hardware/power",
    application: "stats/application",
};

pub fn file(index: u32, name: &str) -> String {
    format!("/sys/class/neuron_device/neuron{index}/{name}")
}

impl Layout {
    pub fn counter(&self, index: u32, core: u32, name: &str) -> String {
        file(index, &format!("neuron_core{core}/{}/{name}/total", self.application))
    }

    pub fn machine(&self) -> Machine {
        let machine = Machine::new();
        for index in 0..16 {
            let folder = format!("/sys/devices/virtual/neuron_device/neuron{index}");
            machine.file(&format!("{folder}/uevent"), format!("DEVNAME=neuron{index}\n"));
            machine.link(&format!("/sys/class/neuron_device/neuron{index}"), &folder);
            self.fill(&machine, index);
        }
        machine
    }

    fn fill(&self, machine: &Machine, index: u32) {
        let put = |name: &str, text: &str| _ = machine.file(&file(index, name), text);
        let beside = |step| index / 4 * 4 + (index + step) % 4;
        let neighbours = [(index + 12) % 16, beside(3), (index + 4) % 16, beside(1)];
        put(self.connected_devices, &(neighbours.map(|it| it.to_string()).join(", ") + "\n"));
        put("core_count", "8");
        put(self.reset, "1\n");
        put("info/serial_number", &format!("{:016x}\n", 0xa00 + index));
        put("info/architecture/device_name", "Trainium2\n");
        put(&format!("{}/utilization", self.power), "POWER_STATUS_VALID,17,10.00,90.00,25.00\n");
        for name in ["sram_ecc_uncorrected", "mem_ecc_uncorrected"] {
            put(&format!("{}/{name}", self.ecc), "0\n");
        }
        for core in 0..8 {
            put(&format!("neuron_core{core}/stats/memory_usage/device_mem/total"), "1000\n");
            for name in ["other_info/reset_req_count", "other_info/reset_fail_count"] {
                machine.file(&self.counter(index, core, name), "0\n");
            }
        }
    }
}

pub fn devices() -> Vec<Device> {
    Neuron::discover().unwrap().topology.devices
}
