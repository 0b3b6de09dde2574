//! Has the driver reset a card. Its only trigger for that is in debugfs, which `amd-smi` reads.

use hostler_sdk::recovery::{Plan, Recovery};
use hostler_sdk::{Attribute, Attributes, Device, Result, pci, programs};

use crate::{Amd, sensors};

/// An older `amd-smi` ends with status 0 after a failure too.
const SUCCESS: &str = "Successfully reset GPU";

impl Recovery for Amd {
    /// The driver resets all the cards of an XGMI hive together.
    fn plan(device: &Device, others: &[Device]) -> Result<Option<Plan>> {
        let is_reset_too = |other: &&Device| match (Hive::of(device), Hive::of(other)) {
            _ if other.pci == device.pci => true,
            (Hive::None, _) | (_, Hive::None) => false,
            (Hive::Known(own), Hive::Known(its)) => own == its,
            (Hive::Unknown, _) | (_, Hive::Unknown) => true,
        };
        Ok(Some(Plan::with(others.iter().filter(is_reset_too))))
    }

    fn reset(devices: &[Device], _: &[Attribute]) -> Result<()> {
        let card = devices.first().and_then(|device| device.pci.as_deref());
        let said = programs::text("reset", &[card.ok_or("it has no PCI address")?])?;
        if !said.contains(SUCCESS) {
            let said = Vec::from_iter(said.split_whitespace()).join(" ");
            return Err(format!("amd-smi did not reset it: {said}"));
        }
        // amd-smi does not pass on whether the driver's reset worked.
        for address in devices.iter().filter_map(|device| device.pci.as_deref()) {
            if sensors::read(&pci::Function::at(address).entry()).refuses_all {
                return Err(format!("{address} gives none of its readings after the reset"));
            }
        }
        Ok(())
    }
}

enum Hive<'a> {
    None,
    Known(&'a str),
    /// KFD does not describe the card.
    Unknown,
}

impl<'a> Hive<'a> {
    fn of(device: &'a Device) -> Self {
        match (device.attributes.text("hive"), device.attributes.value("architecture")) {
            (Some(hive), _) => Self::Known(hive),
            (None, Some(_)) => Self::None,
            (None, None) => Self::Unknown,
        }
    }
}
