//! kubelet's calls to the device plugin, over its sockets. Each line is `CALL COUNT UNITS…`.

use std::collections::BTreeSet;
use std::sync::Arc;

use hostler_kubernetes::kubelet::Holding;
use hostler_kubernetes::kubelet::fake::Kubelet;
use hostler_test_support::fuzz;

use super::node::Node;

const CONFIG: &str = r#"[kubernetes]
kubelet-dir = "kubelet"
spec-dir = "cdi"
labels-file = "labels"
replicas = { "gpu" = 2 }
"#;
const RESOURCE: &str = "nvidia.com/gpu";
const MOST_CALLS: usize = 6;

/// Returns the units on offer too.
fn start() -> (Node, Arc<Kubelet>, Vec<String>) {
    let node = Node::start(CONFIG);
    let kubelet = Arc::new(Kubelet::start(&node.path("kubelet"), Vec::new()).unwrap());
    node.wait_until("the plugin registered", || kubelet.units().contains_key(RESOURCE));
    let units = Vec::from_iter(kubelet.units()[RESOURCE].iter().map(|unit| unit.id.clone()));
    (node, kubelet, units)
}

#[test]
fn pods_keep_one_owner_and_are_offered_only_available_units() {
    let (node, kubelet, units) = start();
    let by_name = format!("allocate 0 {}", units[4]);
    let examples =
        ["prefer 3 0 1 2 5 9 / 5\nallocate 0 0 1 5\nlist 1 0 1 5\nstart 0 0 1 5", &by_name];
    fuzz::run_slow(&examples, |mutant| {
        let (kubelet, units, script) = (kubelet.clone(), units.clone(), mutant.text().into_owned());
        let calls = node.runtime.spawn_blocking(move || {
            let lines = script.lines().take(MOST_CALLS);
            lines.filter(|line| call(&kubelet, &units, line) == Some(true)).count()
        });
        let succeeded = node.runtime.block_on(calls).unwrap();
        node.check();
        succeeded > 0
    });
}

/// A unit is its position on the plugin's list, or any other word. Returns whether it succeeded.
fn call(kubelet: &Kubelet, units: &[String], line: &str) -> Option<bool> {
    let ids = |words: &str| {
        let listed = |word: &str| units.get(word.parse::<usize>().ok()?).cloned();
        Vec::from_iter(words.split_whitespace().map(|word| listed(word).unwrap_or(word.into())))
    };
    let (verb, rest) = line.split_once(' ')?;
    let (count, rest) = rest.split_once(' ')?;
    let (count, (named, required)) =
        (count.parse::<i32>().ok()?, rest.split_once(" / ").unwrap_or((rest, "")));
    let (named, required) = (ids(named), ids(required));
    // Whatever a running pod has is recorded, so a pod may have only units that it could have got.
    let admitted = Vec::from_iter(named.iter().filter(|id| units.contains(id)).cloned());
    Some(match verb {
        "prefer" => {
            let chosen = kubelet.prefer(RESOURCE, [&named, &required], count);
            assert!(chosen.iter().all(|id| named.contains(id) || required.contains(id)));
            !chosen.is_empty()
        }
        "allocate" => kubelet.allocate(RESOURCE, &named).is_ok(),
        "start" => kubelet.start_container(RESOURCE, &admitted).is_ok(),
        "list" => {
            kubelet.set_holdings(vec![Holding {
                namespace: "default".into(),
                pod: format!("pod-{count}"),
                container: "main".into(),
                resource: RESOURCE.into(),
                ids: BTreeSet::from_iter(admitted),
            }]);
            false
        }
        _ => false,
    })
}
