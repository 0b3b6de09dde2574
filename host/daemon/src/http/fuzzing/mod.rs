//! Fuzzes what the API and the front ends receive, down to the state machine and the store.
//! See `docs/contributors/fuzzing.md`.

mod client;
mod kubelet;
mod node;

use client::Client;
use hostler_api::SlurmSetup;
use node::Node;

const QUEUES: &str = r#"labels.rack = "a"
sharing.allow = true
[queues.default]
[queues.short]
max-time = "4h"
maximum = { gpu = 4 }
"#;

#[test]
fn leases_keep_one_owner_and_can_be_stored_shown_and_ended() {
    Client::new(Node::start(QUEUES)).fuzz(&[
        r#"POST /v1/leases {"resources":{"gpu":6},"time_ms":60000,"key":"k1","name":"a","command":["b"]}
POST /v1/leases/$ID/extend {"time_ms":120000}
POST /v1/leases {"resources":{"gpu":4},"queue":"short","wait":true,"wait_ms":90000,"priority":-1}
GET /v1/leases/$ID?while=active&timeout_ms=1
DELETE /v1/leases/$ID"#,
        r#"POST /v1/leases {"resources":{"gpu":1},"share":0.25,"preemptible":true,"signal":"USR1@2m"}
POST /v1/leases/$ID/enter {"name":"a","command":["b"]}"#,
        r#"POST /v1/leases {"resources":{"gpu":1},"memory":1073741824,"placement":"spread"}
POST /v1/leases {"devices":["3"],"enter":true}"#,
        r#"POST /v1/placements {"resources":{"gpu":2},"wait":true,"time_ms":1000,"select":{"models":["v100"],"min_memory":1000,"labels":{"rack":"a"},"attributes":["compute-capability>=7.0"],"linked":true,"same_numa":true,"connected_by":"nvlink"}}"#,
        r#"POST /v1/leases {"resources":{"gpu":2},"reserve":true,"time_ms":30000}
POST /v1/leases/$ID/environment
POST /v1/leases/$ID/extend {"time_ms":60000}
POST /v1/leases {"resources":{"gpu":1},"reserve":true,"start_ms":$SOON,"time_ms":3600000}"#,
    ]);
}

#[test]
fn operators_changes_and_queries_are_answered_and_can_be_undone() {
    Client::new(Node::start(QUEUES)).fuzz(&[
        "GET /v1/usage?since=2020-01-01T00:00:00Z&until=2100-01-01T00:00:00Z&by=user",
        "GET /v1/events?after=0&limit=5&device=0&timeout_ms=0\nGET /v1/waiters?search=gpu",
        "GET /v1/jobs?name=a&state=waiting&since_ms=1&until_ms=4000000000000&limit=5",
        r#"POST /v1/devices/0/drain {"note":"fan 2"}
DELETE /v1/devices/0/drain
GET /v1/overview"#,
        r#"POST /v1/maintenance/schedule {"start_ms":$SOON,"time_ms":3600000,"note":"driver"}
POST /v1/leases {"resources":{"gpu":1},"time_ms":7200000,"wait":true}
DELETE /v1/maintenance/schedule"#,
    ]);
}

#[test]
fn submitted_jobs_keep_one_owner_and_can_be_listed_and_cancelled() {
    Client::new(Node::start(QUEUES)).fuzz(&[
        r#"POST /v1/jobs {"resources":{"gpu":3},"name":"a","runner":"r","key":"k$NEW","array":[0,1,7],"lines":["a","b","c"],"max_running":2,"retries":1,"output":"%A_%a","time_ms":60000}
POST /v1/jobs/hold {"ids":[$ID]}
POST /v1/jobs/resume {"name":"a"}
POST /v1/jobs/reorder {"jobs":{"ids":[$ID]},"priority":-5}
POST /v1/jobs {"resources":{"gpu":1},"name":"b","runner":"r","key":"k$NEW","after":[$ID],"hold":true}
GET /v1/jobs/$ID/progress?timeout_ms=0"#,
        r#"POST /v1/jobs {"resources":{"gpu":1},"name":"c","runner":"r","key":"k$NEW","command":["c"]}
POST /v1/runners/work {"runner":"r","take_over":true,"launched":[],"closing":[],"timeout_ms":1}
POST /v1/runners/report {"exits":[{"job":$ID,"lease":$LEASE,"pid":7,"exit":{"code":1},"shutdown":false}],"closed":[]}"#,
    ]);
}

#[test]
fn containers_keep_one_owner_and_can_be_ended() {
    Client::new(Node::start("containers.spec-dir = 'cdi'")).fuzz(&[
        r#"POST /v1/containers {"id":"5e1f77","name":"web1","pid":1,"devices":["0","3"]}
DELETE /v1/leases/$ID"#,
        r#"POST /v1/leases {"resources":{"gpu":2},"reserve":true}
POST /v1/containers {"id":"5e1f78","pid":1,"lease":$ID}"#,
    ]);
}

#[test]
fn yarns_containers_keep_one_owner_and_can_be_ended() {
    Client::new(Node::start("yarn = { docker = true, spec-dir = 'cdi' }")).fuzz(&[
        r#"GET /v1/yarn/offer?types=yarn.io/gpu,yarn.io/fpga
POST /v1/yarn/leases {"container":"container_1_0001_01_000002","application":"application_1_0001","user":"nobody","resources":{"yarn.io/gpu":2},"variables":{"NVIDIA_TOPO_POLICY":"PACK"},"key":"0123456789abcdef"}
POST /v1/yarn/leases/$ID/enter {"key":"0123456789abcdef"}
DELETE /v1/yarn/leases/$ID"#,
        r#"POST /v1/yarn/leases {"container":"container_1_0001_01_000003","application":"application_1_0001","user":"nobody","resources":{"yarn.io/gpu":1},"key":"0123456789abcdef","docker":true}
GET /v1/yarn/leases/$ID/docker"#,
    ]);
}

/// The folder has no `slurm.conf`, so none of Slurm's commands is run.
#[test]
fn slurms_jobs_keep_one_owner_and_can_be_ended() {
    let config = "slurm = { node = 'n1', conf-dir = '.', bin-dir = '.', cgroups = [] }";
    let client = Client::new(Node::start(config));
    let setup: SlurmSetup = client.ask("GET /v1/slurm");
    std::fs::write(client.node.path("gres.conf"), setup.gres_conf).unwrap();
    client.fuzz(&[r#"POST /v1/slurm/jobs {"job":12,"uid":65534,"gpus":[0,3],"key":"k1"}
POST /v1/slurm/jobs {"job":13,"uid":65534,"gpus":[3,4],"key":"k2"}
GET /v1/slurm/jobs/13
DELETE /v1/slurm/jobs/13"#]);
}
