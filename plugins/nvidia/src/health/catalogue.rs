//! What each XID and SXid means, and what it costs.
//!
//! The XIDs follow the immediate action in NVIDIA's XID catalogue, and the driver's `nverror.h` for
//! the codes that have none. The SXids follow the Fabric Manager guide and the switch driver.
//! `docs/operators/vendors/nvidia-health.md` lists each departure with its reason.

use std::ops::RangeInclusive;

use super::Action::{self, Degrade, DegradeUntilReset, Ignore, Repair, Reset, Withhold};

const XIDS: &[(&[u32], Action, &str)] = &[
    // The catalogue says to restart the application.
    (&[8], Ignore, "a channel timed out"),
    (&[11, 25, 32], Ignore, "a bad push buffer"),
    (&[13], Ignore, "an engine exception"),
    (&[31], Ignore, "a bad memory address"),
    (&[39, 40, 41, 70, 71, 72, 75, 76, 77, 85], Ignore, "a copy engine exception"),
    (&[126, 127, 128, 129, 130, 131, 132, 133, 134, 135], Ignore, "a copy engine exception"),
    (&[60], Ignore, "a video processor exception"),
    (&[68, 83, 84, 88, 89, 96, 97, 98], Ignore, "a decoder exception"),
    (&[69], Ignore, "an engine class error"),
    (&[80], Ignore, "a push buffer failed its checksum"),
    (&[82, 99, 100, 101, 102, 103, 104, 105], Ignore, "a JPEG decoder exception"),
    (&[86, 139], Ignore, "an optical flow engine exception"),
    // The catalogue says to ignore it.
    (&[14, 106, 107], Ignore, "a test message"),
    (&[37, 38], Ignore, "an error in the context switching firmware"),
    (&[43], Ignore, "a channel stopped"),
    (&[44], Ignore, "a fault during a context switch"),
    (&[66, 67], Ignore, "the driver made a forbidden access"),
    (&[93], Ignore, "its InfoROM has been written too often"),
    (&[108], Ignore, "an NVLink peer could not translate an address"),
    (&[121], Ignore, "a corrected chip-to-chip link error"),
    (&[137], Ignore, "an NVLink peer refused an access"),
    (&[141], Ignore, "an error on CUDA's fast path"),
    (&[152, 153], Ignore, "a deep learning accelerator error"),
    (&[157], Ignore, "part of the chip could not be retired"),
    (&[160], Ignore, "a memory channel was marked for repair"),
    (&[161], Ignore, "a memory channel could not be marked for repair"),
    // The catalogue asks for a reset or a restart.
    (&[46], Reset, "the GPU timed out"),
    (&[48, 171, 172], Reset, "a double-bit memory error"),
    (&[62], Reset, "a microcontroller halted"),
    (&[74], Reset, "an NVLink error"),
    (&[95], Reset, "an uncontained memory error"),
    (&[109], Reset, "a context switch timed out"),
    (&[110], Reset, "a security fault"),
    (&[119], Reset, "a call to the GSP firmware timed out"),
    (&[120], Reset, "a GSP firmware error"),
    (&[136], Reset, "link training failed"),
    (&[140], Reset, "a memory error was not recovered"),
    (&[143], Reset, "initialisation failed"),
    (&[151], Reset, "its encryption keys could not be rotated"),
    (&[155], Reset, "a software-defined NVLink error"),
    (&[156], Reset, "part of the chip was retired"),
    (&[158], Reset, "a fatal timeout"),
    // The catalogue asks for a reboot, or for a look at the hardware.
    (&[54], Repair, "auxiliary power is missing"),
    (&[79], Repair, "fell off the bus"),
    // The line says how grave it is. The action here is for a line that does not.
    (&[144, 145, 146, 147, 148, 149, 150], Degrade, "an NVLink error"),
    (&[154], Ignore, "the driver's recovery action changed"),
    // Departures from the catalogue.
    (&[63], DegradeUntilReset, "bad memory is set aside at the next reset"),
    (&[64], Repair, "bad memory could not be set aside"),
    (&[92], Degrade, "many single-bit memory errors"),
    (&[94], Degrade, "a contained memory error"),
    // The catalogue gives no action that a daemon can take.
    (&[45, 174], Ignore, "a channel was torn down"),
    (&[78], Ignore, "a virtual GPU could not start"),
    (&[162, 163], Ignore, "power smoothing was turned on or off"),
    (&[164, 165], Ignore, "its power smoothing circuit is wearing out"),
    (&[142], Degrade, "an encoder exception"),
    (&[159], Degrade, "an error on the coherent link to the CPU"),
    (&[166, 170], Degrade, "an error on an encrypted NVLink"),
    (&[168], Degrade, "it has less usable memory than it should"),
    (&[176], Degrade, "correctable PCIe errors"),
    (&[167], Reset, "a fatal PCIe timeout"),
    (&[169], Reset, "its security processor halted"),
    (&[173], Reset, "the chip-to-chip link failed"),
    (&[175], Reset, "its memory subsystem hangs"),
];

/// An unknown code may be grave or harmless, so its GPU stays in use and is leased last.
pub fn xid(code: u32) -> (Action, &'static str) {
    let row = XIDS.iter().find(|(codes, ..)| codes.contains(&code));
    row.map_or((Degrade, "see NVIDIA's XID catalogue"), |&(_, action, what)| (action, what))
}

pub const RESET: &str = "run `hostler reset` on it";
pub const REBOOT: &str = "run `hostler maintenance begin`, then reboot the node";

/// What the driver asks for, by NVML's number for it, and what the operator should do.
pub fn recovery(number: i64) -> (Action, &'static str, Option<&'static str>) {
    match number {
        0 => (Ignore, "nothing", None),
        1 => (Reset, "a reset", Some(RESET)),
        2 | 7 => (Reset, "a reboot", Some(REBOOT)),
        3 => (Withhold, "its peer-to-peer traffic to be drained", None),
        4 => (Reset, "a drain and a reset", Some(RESET)),
        5 => (Withhold, "its IMEX domain to be recovered", None),
        6 => (Reset, "a reset of its PCIe bus", Some(RESET)),
        _ => (Withhold, "a recovery that `nvidia-smi -q` names", None),
    }
}

/// What a fatal SXid takes down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Port,
    Switch,
    Fabric,
}

pub struct SwitchError {
    pub extent: Extent,
    /// For a line that does not say whether the error is fatal.
    pub unstated: Action,
    pub what: &'static str,
}

/// The driver numbers each unit of the switch in a thousand of its own. The first match counts.
const SXIDS: &[(RangeInclusive<u32>, Extent, Action, &str)] = {
    use Extent::{Fabric, Port, Switch};
    &[
        // The guide calls these always fatal to the whole fabric.
        (10003..=10003, Fabric, Reset, "an interrupt that the driver cannot handle"),
        (12020..=12020, Fabric, Reset, "packets left a port out of sequence"),
        (22003..=22003, Fabric, Reset, "a link controller halted"),
        (22011..=22011, Fabric, Reset, "a link controller failed"),
        (23001..=23017, Fabric, Reset, "a crossbar error"),
        // The driver calls these fatal to the switch, though the line names a link.
        (12001..=12002, Switch, Ignore, "a packet could not leave the crossbar"),
        (22010..=22010, Switch, Ignore, "a link controller hangs"),
        // The driver prints these without a severity.
        (10004..=10004, Switch, Ignore, "it is too hot, and slows down"),
        (10005..=10005, Switch, Ignore, "it has cooled down"),
        (10006..=10006, Switch, Reset, "it overheated and shut down"),
        (10007..=10007, Switch, Reset, "its registers cannot be read"),
        (10008..=10009, Switch, Reset, "its firmware did not start"),
        (26001..=26002, Switch, Reset, "its management processor did not start"),
        (26006..=26008, Switch, DegradeUntilReset, "its management processor failed"),
        // The rest, by unit.
        (11000..=11999, Port, Ignore, "an error in a port's incoming traffic"),
        (12000..=12999, Port, Ignore, "an error in a port's outgoing traffic"),
        (15000..=15999, Port, Ignore, "a routing error"),
        (13000..=16999, Port, Ignore, "a port error"),
        (19084..=19084, Port, Ignore, "a link missed its heartbeat"),
        (20034..=20034, Port, Ignore, "a link went down"),
        (19000..=20999, Port, Ignore, "a link error"),
        (22012..=22013, Port, Ignore, "a link error"),
        (24000..=24999, Port, Ignore, "a port lost track of a request"),
        (25000..=25999, Port, Ignore, "a link error"),
        (29000..=30999, Port, Ignore, "a multicast or reduction error"),
    ]
};

pub fn sxid(code: u32) -> SwitchError {
    match SXIDS.iter().find(|(codes, ..)| codes.contains(&code)) {
        Some(&(_, extent, unstated, what)) => SwitchError { extent, unstated, what },
        None => SwitchError {
            extent: Extent::Switch,
            unstated: Ignore,
            what: "see NVIDIA's Fabric Manager guide",
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_xid_has_two_rows() {
        let mut codes = Vec::from_iter(XIDS.iter().flat_map(|(codes, ..)| *codes));
        codes.sort();
        assert_eq!(codes.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
