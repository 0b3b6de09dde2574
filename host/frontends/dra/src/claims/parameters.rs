//! Turns the opaque parameters of a claim and of its classes into a lease's options.

use hostler_core::{Options, excerpt};
use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;
use serde_json::Value;

use crate::names::DRIVER;

/// Kubernetes' objects have these by custom, and they mean nothing to a plugin.
const TYPE_FIELDS: [&str; 2] = ["apiVersion", "kind"];
const FROM_CLAIM: &str = "FromClaim";

/// The request that a container names. A result names `REQUEST/ALTERNATIVE` if there are several.
pub fn main_request(request: &str) -> &str {
    request.split_once('/').map_or(request, |(main, _)| main)
}

/// The options for one request. The claim's win over the class's, and later ones over earlier ones.
pub fn options_for(
    request: &str,
    entries: &[DeviceAllocationConfiguration],
) -> Result<Options, String> {
    let applies = |entry: &&DeviceAllocationConfiguration| {
        let named = entry.requests.as_deref().unwrap_or_default();
        named.is_empty() || named.iter().any(|it| it == request || it == main_request(request))
    };
    let mut entries = Vec::from_iter(entries.iter().filter(applies));
    entries.sort_by_key(|entry| entry.source == FROM_CLAIM);
    let mut options = Options::new();
    for entry in entries {
        if let Some(opaque) = entry.opaque.as_ref().filter(|it| it.driver == DRIVER) {
            let source = if entry.source == FROM_CLAIM { "claim" } else { "DeviceClass" };
            let wrong = |why| format!("the {source}'s parameters are wrong: {why}");
            options.extend(read(&opaque.parameters.0).map_err(wrong)?);
        }
    }
    Ok(options)
}

fn read(parameters: &Value) -> Result<Options, String> {
    let fields = parameters.as_object().ok_or("they must be an object, like {image: matmul}")?;
    let option = |(name, value): (&String, &Value)| match value {
        Value::String(text) => Ok((name.clone(), text.clone())),
        Value::Number(_) | Value::Bool(_) => Ok((name.clone(), value.to_string())),
        _ => Err(format!(
            "{:?} must be text, a number, true or false; each parameter is one option for the \
             devices' plugin, like {{image: matmul}}",
            excerpt(name, 64)
        )),
    };
    fields.iter().filter(|(name, _)| !TYPE_FIELDS.contains(&name.as_str())).map(option).collect()
}

/// One request's options for the devices of one plugin.
pub struct Asked<'a> {
    pub request: &'a str,
    pub plugin: &'a str,
    pub options: &'a Options,
}

/// A lease has one set of options, so its requests must not contradict each other.
pub fn join(asked: &[Asked]) -> Result<Options, String> {
    for (one, other) in asked.iter().flat_map(|one| asked.iter().map(move |other| (one, other))) {
        let differs = |(name, value): &(&String, &String)| match other.options.get(*name) {
            Some(theirs) => theirs != *value,
            None => one.plugin == other.plugin,
        };
        if let Some((name, _)) = one.options.iter().find(differs) {
            return Err(format!(
                "the requests {} and {} differ in the parameter {:?}, and a claim's devices are \
                 prepared together; give each request a claim of its own",
                one.request,
                other.request,
                excerpt(name, 64)
            ));
        }
    }
    Ok(asked.iter().flat_map(|it| it.options.clone()).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(source: &str, requests: &[&str], parameters: Value) -> DeviceAllocationConfiguration {
        let opaque = json!({ "driver": DRIVER, "parameters": parameters });
        serde_json::from_value(json!({ "source": source, "requests": requests, "opaque": opaque }))
            .unwrap()
    }

    fn options(pairs: &[(&str, &str)]) -> Options {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn claim_wins_over_class_and_each_entry_counts_for_its_own_requests() {
        let mut foreign = entry(FROM_CLAIM, &[], json!({ "sharing": {} }));
        foreign.opaque.as_mut().unwrap().driver = "example.com".into();
        let entries = [
            entry(FROM_CLAIM, &["a"], json!({ "kind": "Options", "image": "own" })),
            entry("FromClass", &[], json!({ "image": "usual", "lanes": 4 })),
            entry(FROM_CLAIM, &["a/small"], json!({ "fast": true })),
            foreign,
        ];
        let of = |request| options_for(request, &entries).unwrap();
        assert_eq!(of("a/small"), options(&[("image", "own"), ("lanes", "4"), ("fast", "true")]));
        assert_eq!(of("a/large"), options(&[("image", "own"), ("lanes", "4")]));
        assert_eq!(of("b"), options(&[("image", "usual"), ("lanes", "4")]));
    }

    #[test]
    fn parameters_that_are_no_options_are_refused_with_their_source() {
        for parameters in [json!([]), json!({ "image": null }), json!({ "sharing": { "a": 1 } })] {
            let why = options_for("a", &[entry("FromClass", &[], parameters)]).unwrap_err();
            assert!(why.starts_with("the DeviceClass's parameters are wrong"), "{why}");
        }
    }

    #[test]
    fn requests_may_differ_only_if_their_plugins_do() {
        let (none, a, b) = (options(&[]), options(&[("image", "a")]), options(&[("image", "b")]));
        let asked = |plugin, options| Asked { request: "r", plugin, options };
        assert_eq!(join(&[asked("fpga", &a), asked("gpu", &none)]), Ok(a.clone()));
        assert!(join(&[asked("fpga", &a), asked("fpga", &none)]).is_err());
        assert!(join(&[asked("fpga", &a), asked("other", &b)]).is_err());
    }
}
