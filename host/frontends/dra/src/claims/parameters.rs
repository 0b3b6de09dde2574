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

/// The options for one request. The claim's win over the class's and over its own earlier ones.
pub fn options_for(
    request: &str,
    entries: &[DeviceAllocationConfiguration],
) -> Result<Options, String> {
    let applies = |entry: &&DeviceAllocationConfiguration| {
        let named = entry.requests.as_deref().unwrap_or_default();
        named.is_empty() || named.iter().any(|it| it == request || it == main_request(request))
    };
    let (mut own, mut defaults) = (Options::new(), Vec::new());
    for entry in entries.iter().filter(applies) {
        let Some(opaque) = entry.opaque.as_ref().filter(|it| it.driver == DRIVER) else { continue };
        let wrong = |source, why| format!("the {source}'s parameters are wrong: {why}");
        if entry.source == FROM_CLAIM {
            own.extend(read(&opaque.parameters.0).map_err(|why| wrong("claim", why))?);
        } else {
            defaults.extend(read(&opaque.parameters.0).map_err(|why| wrong("DeviceClass", why))?);
        }
    }
    // The scheduler may list every class's parameters for all requests. Taking the last would then
    // give one request the image of another's class.
    let mut options = Options::new();
    for (name, value) in defaults.into_iter().filter(|(name, _)| !own.contains_key(name)) {
        if *options.entry(name.clone()).or_insert_with(|| value.clone()) != value {
            return Err(format!(
                "the claim's DeviceClasses differ in the parameter {:?}; set it in the claim, or \
                 give each request a claim of its own",
                excerpt(&name, 64)
            ));
        }
    }
    options.extend(own);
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
    /// The options that the plugin's manifest lists.
    pub listed: &'a [String],
    pub options: &'a Options,
}

/// A lease has one set of options, so its requests must not contradict each other.
pub fn join(asked: &[Asked]) -> Result<Options, String> {
    for (one, other) in asked.iter().flat_map(|one| asked.iter().map(move |other| (one, other))) {
        let differs = |(name, value): &(&String, &String)| match other.options.get(*name) {
            Some(theirs) => theirs != *value,
            None => one.plugin == other.plugin || other.listed.contains(name),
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
    fn classes_that_disagree_are_refused_unless_the_claim_decides() {
        let [a, b] = ["a", "b"].map(|image| entry("FromClass", &[], json!({ "image": image })));
        assert_eq!(options_for("r", &[a.clone(), a.clone()]), Ok(options(&[("image", "a")])));
        assert!(options_for("r", &[a.clone(), b.clone()]).unwrap_err().contains("differ"));
        let own = entry(FROM_CLAIM, &[], json!({ "image": "c" }));
        assert_eq!(options_for("r", &[a, b, own]), Ok(options(&[("image", "c")])));
    }

    #[test]
    fn requests_may_differ_only_if_their_plugins_do() {
        let (none, a, b) = (options(&[]), options(&[("image", "a")]), options(&[("image", "b")]));
        let asked = |plugin, options| Asked { request: "r", plugin, listed: &[], options };
        assert_eq!(join(&[asked("fpga", &a), asked("gpu", &none)]), Ok(a.clone()));
        assert!(join(&[asked("fpga", &a), asked("fpga", &none)]).is_err());
        assert!(join(&[asked("fpga", &a), asked("other", &b)]).is_err());
    }
}
