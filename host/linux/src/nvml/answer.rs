//! What an answer of NVML about one GPU is worth.

use hostler_core::{Attributes, Value};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;

use super::Fault;

/// For what a GPU cannot be leased without.
pub fn required<T>(what: &'static str, answer: Result<T, NvmlError>) -> Result<T, Fault> {
    answer.map_err(|error| match error {
        NvmlError::GpuLost => Fault::Lost,
        NvmlError::ResetRequired => Fault::NeedsReset,
        NvmlError::NoPermission | NvmlError::OperatingSystem => Fault::Denied,
        _ => Fault::Unanswered(what, error.to_string()),
    })
}

/// For the rest: an error costs only that fact, unless it speaks of the whole GPU.
pub fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, Fault> {
    match answer {
        Err(NvmlError::GpuLost) => Err(Fault::Lost),
        Err(NvmlError::ResetRequired) => Err(Fault::NeedsReset),
        answer => Ok(answer.ok()),
    }
}

pub fn unsupported(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported};
    matches!(error, NotSupported | FunctionNotFound | FailedToLoadSymbol(_))
}

/// Numbers that the driver keeps by id, in one call.
pub fn fields<const N: usize>(device: &Device, ids: [u32; N]) -> Result<[Option<i64>; N], Fault> {
    let samples = optional(device.field_values_for(&ids.map(FieldId)))?.unwrap_or_default();
    let mut numbers = [None; N];
    for (number, sample) in numbers.iter_mut().zip(samples) {
        *number = match optional(sample.and_then(|sample| sample.value))? {
            Some(SampleValue::U32(value)) => Some(value.into()),
            Some(SampleValue::U64(value)) => value.try_into().ok(),
            Some(SampleValue::I64(value)) => Some(value),
            Some(SampleValue::F64(_)) | None => None,
        };
    }
    Ok(numbers)
}

pub fn integer(number: impl TryInto<i64>) -> Option<Value> {
    number.try_into().ok().map(Value::Integer)
}

pub fn present<const N: usize>(facts: [(&str, Option<Value>); N]) -> Attributes {
    facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}
