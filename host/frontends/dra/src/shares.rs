//! Shares of a device as consumable capacity.
//!
//! A shared device has one capacity, because a claim takes the default of each that it does not
//! name. Its step is a thousandth of the device, so the scheduler counts exactly as the ledger does.

use std::collections::BTreeMap;

use hostler_core::{Device, WHOLE};
use k8s_openapi::api::resource::v1::{
    CapacityRequestPolicy, CapacityRequestPolicyRange, DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::names::DRIVER;
use crate::quantity::{from_number, to_number};

/// The capacity's name, and how much of it is a thousandth of the device.
fn scale(device: &Device) -> (&'static str, u64) {
    match device.memory_to_share() {
        // Rounding down would leave no room for four quarters.
        Some(bytes) => ("memory", bytes.div_ceil(WHOLE.into())),
        // The scheduler rounds to whole numbers, so this is in thousandths.
        None => ("share", 1),
    }
}

/// A claim that names no amount gets the whole device. `smallest` is in thousandths.
pub fn capacity(device: &Device, smallest: u32) -> (String, DeviceCapacity) {
    let (name, step) = scale(device);
    let amount = |thousandths: u32| from_number(step * u64::from(thousandths));
    let range = CapacityRequestPolicyRange {
        min: amount(smallest.max(1)),
        max: None,
        step: Some(amount(1)),
    };
    let policy = CapacityRequestPolicy {
        default: Some(amount(WHOLE)),
        valid_range: Some(range),
        valid_values: None,
    };
    (name.into(), DeviceCapacity { value: amount(WHOLE), request_policy: Some(policy) })
}

/// The thousandths of a device that an allocation's consumed capacity stands for.
pub fn thousandths(device: &Device, consumed: Option<&BTreeMap<String, Quantity>>) -> u32 {
    let (name, step) = scale(device);
    let amount =
        consumed.and_then(|it| it.get(name).or_else(|| it.get(&format!("{DRIVER}/{name}"))));
    amount.and_then(to_number).map_or(WHOLE, |it| it.div_ceil(step).clamp(1, WHOLE.into()) as u32)
}

#[cfg(test)]
mod tests {
    use hostler_core::Value;

    use super::*;

    #[test]
    fn consumed_capacity_becomes_thousandths() {
        let mut device = Device::new("a".parse().unwrap(), 0, "acme.com/gpu", "gpu");
        let taken = |device: &Device, name: &str, amount: &str| {
            thousandths(device, Some(&[(name.into(), Quantity(amount.into()))].into()))
        };
        assert_eq!(taken(&device, "share", "250"), 250);
        device.attributes.insert("memory".into(), Value::Integer(32 << 30));
        assert_eq!(taken(&device, "memory", "8Gi"), 250);
        assert_eq!(taken(&device, "memory", &capacity(&device, 1).1.value.0), WHOLE);
        assert_eq!([taken(&device, "other", "1"), thousandths(&device, None)], [WHOLE; 2]);
    }
}
