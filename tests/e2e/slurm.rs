//! The daemon's side of Slurm, through the scripts that `hostler slurm write` makes. Scripts stand in
//! for Slurm's commands, and keep their state in files.

use std::fs;

use hostler_api::FrontEnd;
use hostler_core::Isolation;
use rustix::process::Signal;

use crate::rig::*;

const SCONTROL: &str = r#"
case "$1 $2" in
"show node")
    echo "NodeName=n1"
    echo "   Gres=$(cat gres)"
    echo "   BootTime=None SlurmdStartTime=$(cat started || echo None)"
    if [ -s reason ]; then
        printf '   State=IDLE+DRAIN Weight=1\n   Reason=%s [root@2027-01-01T00:00:00]\n' "$(cat reason)"
    else
        echo "   State=IDLE Weight=1"
    fi ;;
"--details show") echo "     Nodes=n1 CPU_IDs=0 Mem=0 GRES=$(cat allocated)" ;;
"show config") cat config ;;
"update NodeName=n1") [ "$3" = State=DRAIN ] && echo "${4#Reason=}" > new || : > new; mv new reason ;;
"requeue Incomplete") [ -s refusal ] && cat refusal >&2 && exit 1; echo "$3" >> requeued ;;
*) exit 1 ;;
esac
"#;

const SQUEUE: &str = r#"
case "$4" in
--format=%A) cat jobs ;;
--format=%j) echo "name of ${3#--jobs=}" ;;
*) echo "${3#--jobs=} ${3#--jobs=}" ;;
esac
"#;

const SCANCEL: &str = "\necho $1 >> cancelled\n";

const SETTINGS: &str = "TaskPlugin = task/cgroup\nConstrainDevices = no\nPrologFlags = Alloc\n\
                        Prolog = /p\nEpilog = /e\nTaskProlog = /t\n";

fn serve<'a>(rig: &'a mut Rig, keys: &str) -> &'a mut Rig {
    let folder = rig.path("slurm");
    for (name, script) in [("scontrol", SCONTROL), ("squeue", SQUEUE), ("scancel", SCANCEL)] {
        rig.put(&format!("slurm/{name}"), format!("#!/bin/sh\ncd {folder:?}{script}"), 0o755);
    }
    for (name, text) in [("gres", "gpu:8"), ("config", SETTINGS), ("jobs", "1\n2\n3\n")] {
        rig.put(&format!("slurm/{name}"), text, 0o644);
    }
    rig.put("slurm/slurm.conf", "", 0o644);
    let cgroups = if keys.contains("cgroups") { "" } else { "cgroups = [], " };
    let common = format!("node = 'n1', conf-dir = {folder:?}, bin-dir = {folder:?}, {cgroups}");
    rig.configure(&format!("slurm = {{ {common}interval = '200ms', {keys} }}"))
}

fn set_up(rig: &mut Rig, keys: &str) {
    serve(rig, keys).start().hostler("slurm write").succeeded();
    until("the node is open", || reason(rig).is_empty());
}

fn read(rig: &Rig, file: &str) -> String {
    fs::read_to_string(rig.path("slurm").join(file)).unwrap_or_default().trim().into()
}

/// Why the node is drained, once the daemon has told Slurm all that it has to tell.
fn reason(rig: &Rig) -> String {
    rig.hostler("slurm check");
    read(rig, "reason")
}

fn script(rig: &Rig, uid: Option<u32>, name: &str, job: u32, variables: &str) -> Ran {
    let user = uid.unwrap_or(ALICE);
    let given = format!("SLURMD_NODENAME=n1 SLURM_JOB_ID={job} SLURM_JOB_UID={user} {variables}");
    Ran::of(&mut rig.shell(uid, &format!("env {given} slurm/hostler/{name} --wait 100ms")))
}

#[track_caller]
fn prolog(rig: &Rig, job: u32, gpus: &str) {
    script(rig, None, "prolog", job, &format!("SLURM_JOB_GPUS={gpus}")).succeeded();
}

#[track_caller]
fn epilog(rig: &Rig, job: u32) {
    script(rig, None, "epilog", job, "").succeeded();
}

/// The job on each device that has one.
fn jobs(rig: &Rig) -> Vec<(u32, String)> {
    let status = rig.status();
    let job = |id| status.leases.iter().find(|it| it.id == id)?.workload.clone();
    let of = |it: &hostler_api::Device| Some((it.index, job(*it.leases.first()?)?.to_string()));
    status.devices.iter().filter_map(of).collect()
}

#[test]
fn gres_conf_has_files_cores_and_links_and_a_later_mismatch_is_reported() {
    on(ANY, |rig| {
        // The CPUs of a DGX-1: the second threads of both sockets follow all the first ones.
        for cpu in 0..80 {
            let folder = format!("root/sys/devices/system/cpu/cpu{cpu}/topology");
            rig.put(&format!("{folder}/physical_package_id"), (cpu % 40 / 20).to_string(), 0o644);
            rig.put(&format!("{folder}/thread_siblings_list"), (cpu % 40).to_string(), 0o644);
        }
        rig.configure("discovery.root = 'root'");
        let nodes = serve(rig, "devices = [0, 3, 4], types = { gpu = 'v100' }").start().nodes();
        let line = "NodeName=n1 Sockets=2 CoresPerSocket=20 ThreadsPerCore=2 Gres=gpu:v100:3";
        rig.hostler("slurm write").succeeded().printed(&[line, "slurm/hostler/task-prolog"]);
        let last = format!("Type=v100 File={} Cores=20-39 Links=2,0,-1 ", nodes[4].display());
        assert!(read(rig, "gres.conf").contains(&last), "{}", read(rig, "gres.conf"));
        rig.put("slurm/config", SETTINGS.replace("= no", "= yes"), 0o644);
        rig.hostler("slurm check").succeeded();

        rig.reconfigure("[0, 3, 4]", "[0, 3, 5]").save_config();
        rig.until_noted("gres.conf lacks gpu 5");
        let stale = "gres.conf lists gpu 4, which is not Slurm's";
        assert!(rig.hostler("doctor").stdout.contains(stale));
        rig.hostler("slurm check").failed(1, "does not match n1");
        assert_eq!(reason(rig), format!("hostler: {stale}"));
        rig.hostler("slurm write").succeeded();
        assert_eq!(reason(rig), "");
    });
}

#[test]
fn write_loses_no_foreign_file_and_changes_none_under_a_job() {
    on(ANY, |rig| {
        rig.put("slurm/gres.conf", "AutoDetect=nvml\n", 0o644);
        serve(rig, "exclude = [7]").start().until_noted("it has AutoDetect=nvml");
        rig.hostler("slurm write").failed(1, "add --replace");
        rig.hostler("slurm write --replace").succeeded();
        assert_eq!(read(rig, "gres.conf.1.old"), "AutoDetect=nvml");
        prolog(rig, 1, "0");
        rig.reconfigure("[7]", "[6]").save_config();
        rig.until_noted("gres.conf lacks gpu 7");
        rig.hostler("slurm write").failed(1, "while Slurm's job 1 has devices");
    });
}

#[test]
fn job_is_a_lease_from_its_prolog_to_its_epilog_and_each_step_has_its_own_variables() {
    on(ANY, |rig| {
        set_up(rig, "exclude = [0], types = { 6 = 'a', gpu = 'b' }");
        rig.put("slurm/gres", "gpu:b:6(S:0-1),gpu:a:1", 0o644);
        // slurmd tells the prolog only of the last type that a job has asked for.
        rig.put("slurm/allocated", "gpu:b:1(IDX:0),gpu:a:1(IDX:6)", 0o644);
        prolog(rig, 1, "6");
        rig.crash_and_restart();
        assert_eq!(jobs(rig), [(1, "1".into()), (6, "1".into())]);
        let named = rig.until("it is named", |it| it.leases[0].job_name.is_some());
        let lease = &named.leases[0];
        assert_eq!((lease.job_name.as_deref(), lease.uid), (Some("name of 1"), ALICE));
        assert_eq!(lease.workload.as_ref().unwrap().front_end, FrontEnd::Slurm);
        assert_eq!(lease.isolation, Isolation::Advisory);
        for command in ["release 1", "cancel 1", "extend 1 --by 1s"] {
            assert_eq!(rig.hostler(command).code, Some(1), "{command}");
        }

        rig.hostler("slurm check").failed(1, "does not match");
        let (ids, task) = (rig.device_ids(), |given| script(rig, None, "task-prolog", 1, given));
        let both = format!("export HOSTLER_DEVICES={},{}\n", ids[1], ids[6]);
        task("SLURM_JOB_GPUS=0,6").printed(&[&both, "export CUDA_VISIBLE_DEVICES="]);
        task("SLURM_STEP_GPUS=6").printed(&[&format!("export HOSTLER_DEVICES={}\n", ids[6])]);

        epilog(rig, 2);
        epilog(rig, 1);
        assert_eq!(jobs(rig), []);
        assert_eq!(task("SLURM_JOB_GPUS=0 SLURM_GPUS_ON_NODE=1").code, Some(1));
    });
}

#[test]
fn job_has_its_use_and_its_idleness_in_the_metrics() {
    on(ANY, |rig| {
        set_up(rig.configure(QUICK_IDLE), "exclude = []");
        prolog(rig, 3, "2");
        rig.scrape_when("lease_idle", 1.0);
        let task = rig.login(None);
        rig.compute(2, task.pid(), "--utilisation 50%");
        let scrape = rig.scrape_when("lease_utilisation_ratio", 0.5);
        let labels = &scrape.all("lease_utilisation_ratio")[0].labels;
        assert_eq!((&*labels["application"], &*labels["queue"]), ("3", "slurm"));
    });
}

#[test]
fn lease_whose_epilog_is_lost_ends_when_slurm_moves_on() {
    on(ANY, |rig| {
        set_up(rig, "exclude = []");
        prolog(rig, 1, "0,1");
        prolog(rig, 2, "1");
        assert_eq!(jobs(rig), [(1, "2".into())]);
        prolog(rig, 2, "4");
        until("the last run has no lease", || jobs(rig) == [(4, "2".into())]);
        rig.put("slurm/jobs", "", 0o644);
        rig.until_idle();
        assert_eq!(read(rig, "requeued"), "");
    });
}

#[test]
fn fault_drains_the_node_once_its_device_is_free_and_sends_back_a_job_that_slips_in() {
    on(ANY, |rig| {
        set_up(rig, "exclude = [7]");
        prolog(rig, 1, "3");
        rig.hostler("sim fault 7 ecc").succeeded();
        rig.hostler("sim fault 3 ecc").succeeded();
        assert_eq!(reason(rig), "");
        epilog(rig, 1);
        assert!(read(rig, "reason").starts_with("hostler: gpu 3 is unhealthy: "));
        prolog(rig, 2, "2,3");
        assert_eq!((jobs(rig), read(rig, "requeued")), (vec![], "2".into()));

        rig.put("slurm/reason", "new fans", 0o644);
        assert_eq!(reason(rig), "new fans");
    });
}

#[test]
fn prolog_without_a_daemon_drains_the_node_until_it_is_back() {
    on(ANY, |rig| {
        set_up(rig, "exclude = []");
        rig.stop(Signal::KILL);
        prolog(rig, 1, "");
        epilog(rig, 1);
        assert_eq!(read(rig, "reason"), "");
        prolog(rig, 2, "0");
        assert_eq!(
            read(rig, "reason"),
            "hostler: job 2 could not start: the daemon does not answer"
        );
        assert_eq!(read(rig, "requeued"), "2");
        rig.start();
        until("the drain is lifted", || read(rig, "reason").is_empty());
    });
}

#[test]
fn job_is_cancelled_only_if_slurm_will_never_requeue_it() {
    on(ANY, |rig| {
        set_up(rig, "exclude = []");
        rig.hostler("drain 0").succeeded();
        rig.put("slurm/refusal", "Socket timed out on send/recv operation for job 1", 0o644);
        script(rig, None, "prolog", 1, "SLURM_JOB_GPUS=0").failed(1, "Socket timed out");
        rig.put("slurm/refusal", "Only batch jobs are accepted or processed for job 2", 0o644);
        prolog(rig, 2, "0");
        assert_eq!(read(rig, "cancelled"), "2");
    });
}

#[test]
fn new_gres_conf_admits_no_job_until_slurmd_has_read_it() {
    on(ANY, |rig| {
        set_up(rig, "exclude = [0]");
        rig.put("slurm/started", "1000", 0o644);
        let unread = "hostler: gres.conf has changed since slurmd started; restart slurmd";
        assert_eq!(reason(rig), unread);
        rig.crash_and_restart();
        prolog(rig, 1, "0");
        assert_eq!((jobs(rig), read(rig, "requeued")), (vec![], "1".into()));
        assert_eq!(reason(rig), unread);

        rig.put("slurm/started", i64::MAX.to_string(), 0o644);
        prolog(rig, 2, "0");
        assert_eq!((jobs(rig), reason(rig)), (vec![(1, "2".into())], String::new()));
    });
}

#[test]
fn epilog_does_not_keep_the_node_for_a_daemon_that_hangs() {
    on(ANY, |rig| {
        set_up(rig, "exclude = []");
        signal(rig.daemon_pid(), Signal::STOP);
        let ended = script(rig, None, "epilog", 1, "");
        signal(rig.daemon_pid(), Signal::CONT);
        assert!(ended.succeeded().stderr.contains("the daemon does not answer"));
    });
}

#[test]
fn any_plugins_device_is_cleaned_before_the_epilog_returns_or_drains_the_node() {
    on(ANY, |rig| {
        set_up(crate::resets::add_mender(rig, "clean-up = 'well'"), "exclude = []");
        assert!(read(rig, "gres.conf").contains("Name=gpu Type=card File="));
        prolog(rig, 1, "1");
        epilog(rig, 1);
        assert!(rig.log().contains("cleans card-1."), "{}", rig.log());
        assert_eq!(reason(rig), "");

        rig.stop(Signal::TERM);
        rig.reconfigure("'well'", "'fail'").start();
        prolog(rig, 2, "2");
        epilog(rig, 2);
        assert!(read(rig, "reason").starts_with("hostler: card 2 is unhealthy"));
    });
}

#[test]
fn job_whose_device_cannot_be_prepared_goes_back_to_the_queue() {
    on(ANY, |rig| {
        let settings = "{ discover = 'devices', steps = true, prepare = 'fail', \
                        devices = [{ id = 'own', node = '/dev/acme0' }] }";
        rig.configure(&format!("plugins.acme.settings = {settings}"));
        let acme = unruly_as("acme", "1", "capabilities.nodes = ['/dev/acme*']");
        rig.configure("plugins.acme.grant = ['nodes']").add_plugin("acme.wasm", &acme);
        set_up(rig, "devices = ['own']");
        let refused = script(rig, None, "prolog", 1, "SLURM_JOB_GPUS=0").succeeded();
        assert!(refused.stderr.contains("asked to fail in prepare"), "{refused:?}");
        assert_eq!(read(rig, "requeued"), "1");
    });
}

#[test]
fn fence_admits_the_jobs_user_and_slurms_cgroup_is_denied_the_peoples_devices() {
    on(V2, |rig| {
        let slurmd = rig.own_root().client_cgroup().child("n1_slurmstepd.scope");
        set_up(rig, "devices = [0, 1, 2], cgroups = ['clients/slurmstepd.scope']");
        prolog(rig, 1, "1");
        let nodes = rig.nodes();
        let in_slurm = |uid| rig.start_shell_in(&slurmd, Some(uid), "sh");
        let (alice, bob) = (in_slurm(ALICE), in_slurm(BOB));
        assert_eq!((alice.opens(&nodes), bob.opens(&nodes)), (vec![0, 1, 2], vec![0, 2]));
        assert_eq!(rig.login(Some(BOB)).opens(&nodes), [0, 2, 3, 4, 5, 6, 7]);
        rig.hostler_as(BOB, "slurm epilog --job 1").succeeded();
        assert_eq!(jobs(rig), [(1, "1".into())]);
        let peek = "env SLURM_JOB_GPUS=1 hostler slurm task-prolog --job 1";
        Ran::of(&mut rig.shell(Some(BOB), peek)).failed(1, "job 1 is another user's");

        rig.reconfigure("\nslurm = ", "\n# ").save_config();
        until("the filter is lifted", || alice.opens(&nodes).len() == 8);
    });
}
