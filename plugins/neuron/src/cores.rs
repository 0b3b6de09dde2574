//! Tells a job's runtime which cores to take.

use std::ops::Range;

use hostler_sdk::discovery::{Job, Variable};
use hostler_sdk::{Attributes, Device, Result};

use crate::devices::{CORES, FIRST_CORE, LNC_SIZES};

const VISIBLE_CORES: &str = "NEURON_RT_VISIBLE_CORES";
const LNC_CONFIG: &str = "NEURON_LOGICAL_NC_CONFIG";

pub fn variables(job: &Job) -> Result<Vec<Variable>> {
    let Some(first) = job.devices.first() else {
        return Ok(vec![Variable::remove(VISIBLE_CORES)]);
    };
    let asked = job.options.text("lnc");
    let size = logical_core_size(first, asked)?;
    let mut variables = Vec::new();
    // The runtime numbers the cores of the devices that it can see from 0, and takes them all.
    let sees_only_its_own = job.isolated || job.in_container;
    variables.push(match sees_only_its_own {
        true => Variable::remove(VISIBLE_CORES),
        false => Variable::list(VISIBLE_CORES, logical_cores(job, size)?.iter().map(spell)),
    });
    // Under an inherited size, those numbers would be another job's cores.
    if asked.is_some() || !sees_only_its_own {
        variables.push(Variable::set(LNC_CONFIG, size.to_string()));
    }
    if !job.indexes().is_sorted_by(|a, b| a + 1 == *b) {
        let warning =
            "the Neuron runtime needs devices with consecutive indexes, and these have a gap";
        variables.push(Variable::warning("NEURON", warning));
    }
    Ok(variables)
}

/// The runtime's default is 2 wherever the device has that.
fn logical_core_size(device: &Device, asked: Option<&str>) -> Result<i64> {
    let listed = device.attributes.text(LNC_SIZES).unwrap_or("1");
    let mut sizes = listed.split(',').filter_map(|size| size.parse().ok()).filter(|&size| size > 0);
    let Some(asked) = asked else { return Ok(sizes.find(|&size| size == 2).unwrap_or(1)) };
    sizes.find(|&size| asked.parse() == Ok(size)).ok_or_else(|| {
        let choices = listed.replace(',', " or ");
        format!("the option lnc must be {choices} on {}, not {asked:?}", device.model)
    })
}

/// One range for each run of consecutive devices.
fn logical_cores(job: &Job, size: i64) -> Result<Vec<Range<i64>>> {
    let mut ranges: Vec<Range<i64>> = Vec::new();
    for device in &job.devices {
        let number = |name| device.attributes.integer(name).map(|cores| cores / size);
        let (Some(start), Some(count)) = (number(FIRST_CORE), number(CORES)) else {
            return Err(format!("the cores of {} are unknown", device.label()));
        };
        match ranges.last_mut() {
            Some(last) if last.end == start => last.end += count,
            _ => ranges.push(start..start + count),
        }
    }
    Ok(ranges)
}

fn spell(range: &Range<i64>) -> String {
    format!("{}-{}", range.start, range.end - 1)
}
