//! A machine with two boards, and what `aocl` prints on it.

mod checking;
mod finding;
mod fuzzing;
mod loading;

use hostler_sdk::Device;
use hostler_sdk::discovery::Discovery;
use hostler_sdk::fake::Machine;
use hostler_sdk::programs::Output;

use crate::Fpga;

const DRIVER: &str = "aclpci_nalla_pcie";

fn machine() -> Machine {
    let machine = Machine::new();
    for (n, address) in ["0001:3b:00.0", "0001:af:00.0"].into_iter().enumerate() {
        let function = machine.pci(address, 0x1172, 0x1200);
        machine
            .file(&function.file("numa_node"), format!("{n}\n"))
            .link(&format!("/sys/bus/pci/drivers/{DRIVER}/{address}"), &function.file(""))
            .file(&format!("/sys/class/{DRIVER}/aclnalla_pcie{n}/dev"), format!("246:{n}\n"));
    }
    diagnoses(&machine, &(passing(0) + &passing(1)));
    machine
}

fn diagnoses(machine: &Machine, printed: &str) {
    machine.program_outcome("diagnose", &[], Ok(output(1, printed, "")));
}

fn output(status: i32, stdout: &str, stderr: &str) -> Output {
    Output { status, stdout: stdout.into(), stderr: stderr.into() }
}

fn section(alias: usize, table: &str, outcome: &str) -> String {
    format!(
        "---------- acl{alias} ----------\nVendor: Acme\n\nPhys Dev Name  Status   Information\n\n\
         {table}\n\nDIAGNOSTIC_{outcome}\n--------------------\n"
    )
}

fn passing(n: usize) -> String {
    let bus = ["3b", "af"][n];
    let table = format!(
        "aclnalla_pcie{n}Passed   nalla_pcie (aclnalla_pcie{n})
            PCIe dev_id = 2494, bus:slot.func = {bus}:00.00, Gen3 x8
            FPGA temperature = 4{n}.5 degrees C.
            Total Card Power Usage = 2{n}.25 Watts.
            Device Power Usage = 0.0 Watts."
    );
    section(n, &table, "PASSED")
}

fn failing(n: usize) -> String {
    section(n, &format!("aclnalla_pcie{n}Failed   Board name not available."), "FAILED")
}

fn devices() -> Vec<Device> {
    Fpga::discover().unwrap().topology.devices
}
