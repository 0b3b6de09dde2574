//! Judges what the driver and the runtime write to the kernel's log.
//!
//! The driver has an ioctl that logs any text, so a job can forge every line here. A line therefore
//! takes a device out of use only until the next checks, and sysfs decides whether the fault lasts.

use hostler_sdk::Attributes;
use hostler_sdk::health::Check;
use hostler_sdk::kernel_log::{Sign, lookup};

use crate::devices::SERIAL;

const FAILED_RESET: Sign = Sign::Unhealthy("the driver could not reset its cores");
const RESET_MESSAGES: &[(&str, Sign)] =
    &[("reset request * failed", FAILED_RESET), ("failed to ", FAILED_RESET)];

pub fn judge(check: &mut Check, line: &str) {
    let index = check.device.index;
    let reset = format!("neuron:nr_reset_thread_fn: nd{index}: ");
    let timeout =
        format!("neuron:ndma_memcpy_wait_for_completion: DMA completion timeout on nd{index:02} ");
    if let Some(sign) = line.strip_prefix(&reset).and_then(|it| lookup(it, RESET_MESSAGES)) {
        check.note(sign);
    } else if line.starts_with(&timeout) {
        // The driver tries again, and a reset of the neighbouring core is enough to cause this.
        check.event("a copy by DMA timed out");
    } else if let Some((error, serial)) = hardware_error(line)
        && check.device.attributes.text(SERIAL) == Some(&serial)
    {
        let reason = format!("the Neuron runtime reported {error}");
        check.event(&reason);
        check.unhealthy(reason);
    }
}

/// The error's name and the device's serial number. The line's `nd-id` is of no use, because the
/// runtime may see only some of the devices.
fn hardware_error(line: &str) -> Option<(&str, String)> {
    let is_time = |word: &&str| word.bytes().all(|b| b.is_ascii_digit() || b"-+:.TZ".contains(&b));
    let mut words = line.split(' ').skip_while(is_time);
    let error = words.next()?.strip_prefix("NEURON_HW_ERR=")?;
    let is_name = error.len() <= 64 && error.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    let serial = words.find_map(|word| word.strip_prefix("serial-num="))?;
    let serial = u64::from_str_radix(serial, 16).ok()?;
    is_name.then(|| (error, format!("{serial:016x}")))
}
