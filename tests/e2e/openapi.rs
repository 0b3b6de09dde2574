//! The OpenAPI description, held against the daemon that serves it and against the manual.

mod schema;

use std::collections::BTreeSet;

use serde_json::Value;

use crate::rig::*;
use schema::conforms;

/// Method and path, with the operation.
fn operations(description: &Value) -> Vec<(String, String, &Value)> {
    let paths = description["paths"].as_object().unwrap().iter();
    let methods =
        paths.flat_map(|(path, it)| it.as_object().unwrap().iter().map(move |it| (path, it)));
    methods
        .map(|(path, (method, operation))| (method.to_uppercase(), path.clone(), operation))
        .collect()
}

#[test]
fn every_operation_answers_as_it_is_described_and_no_other_does() {
    on(ANY, |rig| {
        rig.configure("sharing.allow = true\nlabels.rack = 'a'\nyarn.devices = []\nslurm = { devices = [], conf-dir = 'none', bin-dir = 'none', cgroups = [] }")
            .add_plugin("junk.wasm", b"junk")
            .start();
        let description = rig.http("GET", "/v1/openapi.json", "").1;
        let _jobs = [rig.run("--gpus 0.5 --time 1h --model v100"), rig.submit("--gpus 8")];
        rig.hostler("sim fault 7 ecc").succeeded();
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
        let tomorrow = format!(r#"{{"start_ms": {}}}"#, now + 86_400_000);
        let mut all = operations(&description);
        all.sort_by_key(|(method, ..)| method == "DELETE");
        for (method, path, operation) in &all {
            let body = match operation["operationId"].as_str().unwrap() {
                // It would make this process a job. The other is text, and has its own tests.
                "enterLease" | "getMetrics" => continue,
                // It is a file, and has its own tests.
                "getBackup" => continue,
                // These need a NodeManager's leases, and have their own tests.
                "enterYarnLease" | "releaseYarnLease" => continue,
                "getYarnDocker" | "attachYarnDocker" => continue,
                // It would make this process a job too.
                "startJob" => continue,
                // A reset would race with the other orders. These have their own tests.
                "reset" | "cancelReset" => continue,
                "submitJobs" => {
                    r#"{"resources": {"gpu": 1}, "name": "a", "runner": "r", "key": "k", "array": [1]}"#
                }
                "cancelJobs" | "holdJobs" | "resumeJobs" => r#"{"name": "a"}"#,
                "reorderJobs" => r#"{"jobs": {"name": "a"}, "priority": 1}"#,
                "scheduleMaintenance" => &tomorrow,
                "getWork" => r#"{"runner": "none"}"#,
                "reportWork" => r#"{"closed": [9]}"#,
                "createYarnLease" => {
                    r#"{"container": "c", "application": "a", "user": "u", "key": "0123456789abcdef"}"#
                }
                "startSlurmJob" => r#"{"job": 1, "uid": 0, "gpus": [], "key": "k"}"#,
                // It needs a job with devices, and has its own tests.
                "getSlurmVariables" => continue,
                "createLease" => r#"{"resources": {"gpu": 0}}"#,
                "place" => {
                    r#"{"resources": {"gpu": 2}, "select": {"linked": true}, "among": ["0", "3"]}"#
                }
                "leaseToContainer" => r#"{"id": "c", "pid": 0, "devices": ["0"]}"#,
                "extendLease" => r#"{"time_ms": 7200000}"#,
                "setLayout" => r#"{"layout": "whole"}"#,
                "inject" => r#"{"log": {"line": "hello"}}"#,
                _ => "",
            };
            if operation["requestBody"]["required"] == true {
                let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
                conforms(&serde_json::from_str(body).unwrap(), schema, &description).unwrap();
            }
            let (code, answer) =
                rig.http(method, &path.replace("{id}", "1").replace("{device}", "5"), body);
            // Lease 1 is no reservation, and containers are off, so refusals are tried too.
            assert_eq!(
                code >= 300,
                ["getEnvironment", "leaseToContainer", "getLayout", "setLayout", "forgetLayout"]
                    .iter()
                    .any(|id| operation["operationId"] == *id),
                "{method} {path}: {answer}"
            );
            let key = if code < 300 { code.to_string() } else { "default".into() };
            let schema = &operation["responses"][key]["content"]["application/json"]["schema"];
            assert!(!schema.is_null(), "{method} {path} answered {code}");
            conforms(&answer, schema, &description)
                .unwrap_or_else(|why| panic!("{method} {path}: {why}"));
        }
        for (_, path, _) in &all {
            let described = |method: &&str| all.iter().any(|it| it.0 == *method && it.1 == *path);
            for method in ["GET", "POST", "PUT", "DELETE"].into_iter().filter(|it| !described(it)) {
                assert_eq!(
                    rig.http(method, &path.replace(['{', '}'], ""), "").0,
                    405,
                    "{method} {path}"
                );
            }
        }

        let mut lease = rig.http("GET", "/v1/leases/2", "").1;
        let schema = &description["components"]["schemas"]["Lease"];
        assert!(conforms(&lease, schema, &description).is_ok());
        lease["state"] = "dozing".into();
        assert!(conforms(&lease, schema, &description).is_err());
    });
}

#[test]
fn manual_lists_the_same_routes() {
    on(ANY, |rig| {
        let description = rig.start().http("GET", "/v1/openapi.json", "").1;
        let described =
            BTreeSet::from_iter(operations(&description).into_iter().map(|it| (it.0, it.1)));
        let mut listed = BTreeSet::new();
        for cell in include_str!("../../docs/reference/api.md")
            .lines()
            .filter_map(|line| line.split('|').nth(1))
        {
            let words = Vec::from_iter(cell.split(['`', ',', ' ']).filter(|word| !word.is_empty()));
            if let Some((path, methods)) =
                words.split_last().filter(|(path, _)| path.starts_with('/'))
            {
                listed.extend(methods.iter().map(|method| (method.to_string(), path.to_string())));
            }
        }
        assert_eq!(listed, described);
    });
}
