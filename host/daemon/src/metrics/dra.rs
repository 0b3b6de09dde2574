//! The ResourceSlices, on a node that offers its devices through DRA.

use hostler_api::Publication;

use super::samples::{Metric, SampleSet, counter, gauge};

const IN_SYNC: Metric<0> =
    gauge("hostler_dra_in_sync", [], "1 if the API server has the slices that it should.");
const SLICES: Metric<0> = gauge("hostler_dra_slices", [], "The node's ResourceSlices.");
const DEVICES: Metric<1> = gauge(
    "hostler_dra_devices",
    ["state"],
    "Devices and possible partitions, by whether the scheduler may choose them.",
);
const WRITES: Metric<0> = counter(
    "hostler_dra_api_writes_total",
    [],
    "Tries to create, update or delete a ResourceSlice.",
);
const ERRORS: Metric<0> =
    counter("hostler_dra_api_errors_total", [], "Tries to publish the slices that have failed.");

pub fn show(samples: &mut SampleSet, publication: &Publication) {
    samples.flag(&IN_SYNC, [], publication.in_sync);
    samples.set(&SLICES, [], publication.slices as f64);
    samples.set(&DEVICES, ["available"], publication.available as f64);
    samples.set(&DEVICES, ["unavailable"], publication.unavailable as f64);
    samples.set(&WRITES, [], publication.writes as f64);
    samples.set(&ERRORS, [], publication.errors as f64);
}
