//! Watches the counts of Advanced Error Reporting. Only a rise matters: old errors are history.

use hostler_sdk::health::{Baselines, Remedy, Report, Verdict};
use hostler_sdk::pci::Function;
use hostler_sdk::{Attribute, Result, Value, settings};

/// Corrected errors between two checks. A sound link has one now and then.
const BURST: u64 = 10;
const SETTING: &str = "correctable-burst";

/// A file, the line of its total, and its word.
const COUNTS: [(&str, &str, &str); 3] = [
    ("aer_dev_fatal", "TOTAL_ERR_FATAL", "fatal"),
    ("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL", "non-fatal"),
    ("aer_dev_correctable", "TOTAL_ERR_COR", "correctable"),
];

pub fn faults(
    function: &Function,
    kept: &mut Baselines,
    report: &mut Report,
) -> Result<Vec<Verdict>> {
    let (burst, mut faults) = (burst()?, Vec::new());
    // An error on the link is counted at the end that noticed it.
    let port = function.upstream();
    for end in [function].into_iter().chain(&port) {
        for (file, total, word) in COUNTS {
            let count = end.entry().fields(file, ' ').parse::<u64>(total);
            if end == function {
                report
                    .measure(&format!("pcie-{word}-errors-total"), count.map(|count| count as f64));
            }
            let rise = kept.rise(&format!("{}/{word}", end.address), count);
            let reason = || format!("{word} PCIe errors at {} rose by {rise}", end.address);
            faults.extend(match (word, rise) {
                (_, 0) => None,
                ("fatal", _) => Some(Verdict::unhealthy(reason(), Remedy::Reset)),
                ("correctable", _) if rise < burst => None,
                _ => Some(Verdict::degraded(reason(), Remedy::Time)),
            });
        }
    }
    Ok(faults)
}

fn burst() -> Result<u64> {
    settings::all().into_iter().try_fold(BURST, |_, Attribute { name, value }| match value {
        _ if name != SETTING => Err(format!("it has no setting {name}, only {SETTING}")),
        Value::Integer(errors @ 1..) => Ok(errors.unsigned_abs()),
        _ => Err(format!("the setting `{SETTING}` must be a whole number above 0")),
    })
}
