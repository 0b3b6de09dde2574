//! Lays a pool's offers out as slices.

use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSliceSpec};

use super::features::{Counters, Features, taint};
use super::offer::{Offer, Pool, Standing};
use crate::names::DRIVER;

/// The API's limit for a slice in which any device has a taint.
const MOST_DEVICES: usize = 64;

/// Returns the slices at generation 0, and none if no device is left to show.
pub fn lay_out(name: &str, pool: &Pool, node: &str, features: Features) -> Vec<ResourceSliceSpec> {
    let mut offers = Vec::from_iter(&pool.offers);
    offers.sort_by_key(|offer| offer.standing == Some(Standing::Degraded));
    let show = |Offer { device, standing }: &Offer| match standing.and_then(Standing::taint) {
        None => Some(device.clone()),
        Some(name) if features.taints => {
            Some(Device { taints: Some(vec![taint(name)]), ..device.clone() })
        }
        Some(_) => None,
    };
    let devices = Vec::from_iter(offers.into_iter().filter_map(show));
    let with_devices = |devices: &[Device]| ResourceSliceSpec {
        devices: Some(devices.into()),
        ..Default::default()
    };
    let mut slices = Vec::from_iter(devices.chunks(MOST_DEVICES).map(with_devices));
    if let (Some(counters), Some(first)) = (&pool.counters, slices.first_mut()) {
        let shared_counters = Some(vec![counters.clone()]);
        if features.counters == Counters::WithDevices {
            first.shared_counters = shared_counters;
        } else {
            slices.push(ResourceSliceSpec { shared_counters, ..Default::default() });
        }
    }
    let pool = ResourcePool {
        name: name.into(),
        generation: 0,
        resource_slice_count: slices.len() as i64,
    };
    for slice in &mut slices {
        (slice.driver, slice.node_name, slice.pool) =
            (DRIVER.into(), Some(node.into()), pool.clone());
    }
    slices
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(standings: &[Standing], taints: bool) -> Vec<Vec<String>> {
        let offer = |(number, &standing): (usize, _)| Offer {
            device: Device { name: number.to_string(), ..Default::default() },
            standing: Some(standing),
        };
        let pool =
            Pool { counters: None, offers: standings.iter().enumerate().map(offer).collect() };
        let features = Features { taints, shares: false, counters: Counters::Dropped };
        let slices = lay_out("pool", &pool, "node", features);
        assert!(slices.iter().all(|it| it.pool.resource_slice_count == slices.len() as i64));
        slices
            .into_iter()
            .map(|it| it.devices.unwrap().into_iter().map(|it| it.name).collect())
            .collect()
    }

    #[test]
    fn large_pool_is_split_and_an_empty_one_has_no_slice() {
        let sizes = names(&[Standing::Drained; 130], true).into_iter().map(|it| it.len());
        assert_eq!(Vec::from_iter(sizes), [64, 64, 2]);
        assert!(names(&[Standing::Drained; 130], false).is_empty());
    }

    #[test]
    fn degraded_device_comes_last() {
        let standings = [Standing::Degraded, Standing::Unhealthy, Standing::Fit];
        assert_eq!(names(&standings, true), [["1", "2", "0"]]);
    }
}
