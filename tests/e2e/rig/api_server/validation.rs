//! What the real server does to a ResourceSlice. The rules are those of Kubernetes'
//! `pkg/apis/resource/validation`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::text;

#[derive(Clone, Copy)]
pub struct Cluster {
    /// Like 34 for Kubernetes 1.34.
    pub minor: u32,
    /// Whether it has taints, consumable capacity and partitionable devices.
    pub has_gates: bool,
}

impl Default for Cluster {
    fn default() -> Self {
        Self { minor: 36, has_gates: true }
    }
}

impl Cluster {
    /// 1.34 as it comes.
    pub const PLAIN: Self = Self { minor: 34, has_gates: false };

    /// Drops the fields of the features that are off, dates taints, and respells numbers.
    pub(super) fn normalise(self, spec: &mut Value) {
        let Value::Object(fields) = spec else {
            return spec.as_array_mut().into_iter().flatten().for_each(|it| self.normalise(it));
        };
        let gated = [
            "taints",
            "allowMultipleAllocations",
            "requestPolicy",
            "consumesCounters",
            "sharedCounters",
        ];
        fields.retain(|name, _| self.has_gates || !gated.contains(&name.as_str()));
        if fields.contains_key("effect") {
            fields.entry("timeAdded").or_insert("2026-01-01T00:00:00Z".into());
        }
        for (name, value) in fields {
            match value.as_str().and_then(|it| it.strip_suffix("000")) {
                Some(thousands) if name == "value" || name == "default" => {
                    *value = format!("{thousands}k").into()
                }
                _ => self.normalise(value),
            }
        }
    }

    pub(super) fn validate(self, slice: &Value, old: Option<&Value>) -> Result<(), String> {
        let (spec, pool) = (&slice["spec"], &slice["spec"]["pool"]);
        let (devices, sets) = (list(&spec["devices"]), list(&spec["sharedCounters"]));
        require(is_subdomain(text(&slice["metadata"]["name"])), "metadata.name")?;
        require(
            is_subdomain(text(&spec["driver"])) && is_subdomain(text(&spec["nodeName"])),
            "spec",
        )?;
        let name = text(&pool["name"]);
        require(name.len() <= 253 && name.split('/').all(is_subdomain), "spec.pool.name")?;
        require(old.is_none_or(|old| old["spec"]["pool"]["name"] == name), "immutable pool name")?;
        require(pool["resourceSliceCount"].as_i64() > Some(0), "spec.pool.resourceSliceCount")?;
        let names = BTreeSet::from_iter(devices.iter().map(|it| text(&it["name"])));
        require(names.len() == devices.len(), "duplicate device")?;
        let is_advanced = |it: &Value| it.get("taints").or(it.get("consumesCounters")).is_some();
        let most = if self.minor > 34 && devices.iter().any(is_advanced) { 64 } else { 128 };
        require(devices.len() <= most, "too many devices")?;
        require(
            sets.len() <= 8 && sets.iter().all(|it| are_counters(&it["counters"])),
            "sharedCounters",
        )?;
        if self.minor > 34 {
            require(
                devices.is_empty() || sets.is_empty(),
                "only one of `sharedCounters` or `devices` is allowed",
            )?;
        }
        for device in devices {
            validate_device(device)?;
            for uses in list(&device["consumesCounters"]) {
                let set = sets.iter().find(|set| set["name"] == uses["counterSet"]);
                let is_defined = |name| set.is_some_and(|set| set["counters"].get(name).is_some());
                let are_defined = entries(&uses["counters"]).all(|(name, _)| is_defined(name));
                require(
                    are_counters(&uses["counters"]) && (self.minor > 34 || are_defined),
                    "consumesCounters",
                )?;
            }
        }
        Ok(())
    }
}

fn validate_device(device: &Value) -> Result<(), String> {
    require(is_label(text(&device["name"])), "a device's name")?;
    let all = || entries(&device["attributes"]).chain(entries(&device["capacity"]));
    require(all().count() <= 32, "too many attributes and capacities")?;
    for (name, _) in all() {
        let (domain, id) = name.split_once('/').unwrap_or(("driver", name));
        let is_identifier = id.starts_with(|c: char| !c.is_ascii_digit())
            && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require(is_subdomain(domain) && is_identifier && id.len() <= 32, name)?;
    }
    for (name, value) in entries(&device["attributes"]) {
        require(entries(value).count() == 1 && text(&value["string"]).len() <= 64, name)?;
    }
    for (name, capacity) in entries(&device["capacity"]) {
        let Some(policy) = capacity.get("requestPolicy") else { continue };
        let [value, default, min, step] = [
            &capacity["value"],
            &policy["default"],
            &policy["validRange"]["min"],
            &policy["validRange"]["step"],
        ]
        .map(number);
        let is_valid = min <= default && min + step <= value && (default - min) % step == 0;
        require(device["allowMultipleAllocations"] == true && is_valid, name)?;
    }
    let is_taint = |it: &Value| {
        let key = text(&it["key"]).split_once('/');
        key.is_some_and(|(domain, name)| is_subdomain(domain) && is_label(name))
            && ["NoSchedule", "NoExecute"].contains(&text(&it["effect"]))
    };
    require(
        list(&device["taints"]).len() <= 4 && list(&device["taints"]).iter().all(is_taint),
        "taints",
    )
}

fn are_counters(counters: &Value) -> bool {
    (1..=32).contains(&entries(counters).count())
        && entries(counters).all(|(name, _)| is_label(name))
}

fn number(quantity: &Value) -> u64 {
    let factors = [("k", 1000), ("Ki", 1 << 10), ("Mi", 1 << 20), ("Gi", 1 << 30), ("", 1)];
    let read =
        |(suffix, factor)| Some(text(quantity).strip_suffix(suffix)?.parse::<u64>().ok()? * factor);
    factors.into_iter().find_map(read).unwrap()
}

fn is_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_subdomain(name)
}

fn is_subdomain(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |it: &str| {
        it.starts_with(is_plain)
            && it.ends_with(is_plain)
            && it.chars().all(|c| is_plain(c) || c == '-')
    };
    name.len() <= 253 && name.split('.').all(is_part)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn require(holds: bool, what: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(what.into()) }
}
