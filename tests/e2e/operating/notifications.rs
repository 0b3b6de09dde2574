//! Events reach the operator's webhooks and programs, and `events --follow`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use hostler_api::Event;
use rustix::process::Signal;
use serde_json::Value;

use crate::rig::*;

const SECRET: &str = "s3cret";

/// A request to a webhook that has not been answered yet.
struct Call {
    stream: TcpStream,
    head: String,
    body: Value,
}

impl Call {
    fn next(webhook: &TcpListener) -> Self {
        let (stream, _) = until("the webhook is called", || webhook.accept().ok());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let (mut reader, mut head) = (BufReader::new(&stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(reader.read_line(&mut head).unwrap(), 0, "{head}");
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        let body = serde_json::from_reader(reader.take(length.parse().unwrap())).unwrap();
        Self { stream, head, body }
    }

    fn answer(mut self, status: u16) -> Value {
        write!(self.stream, "HTTP/1.1 {status} Whatever\r\nContent-Length: 0\r\n\r\n").unwrap();
        self.body
    }
}

fn told(rig: &Rig, count: usize) -> Vec<String> {
    until("the program has been told", || {
        let lines = fs::read_to_string(rig.path("told")).unwrap_or_default();
        (lines.matches('\n').count() >= count).then(|| lines.lines().map(Into::into).collect())
    })
}

#[test]
fn webhook_gets_new_events_in_order_across_an_outage_and_a_crash_and_its_url_stays_secret() {
    on(ANY, |rig| {
        let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
        webhook.set_nonblocking(true).unwrap();
        let path = format!("/{SECRET}?m={{{{.text}}}}");
        rig.put("chat.url", format!("http://{}{path}\n", webhook.local_addr().unwrap()), 0o600);
        rig.start().hostler("drain 0").succeeded();
        rig.configure("notify.chat.url-file = 'chat.url'\nnotify.chat.events = ['operator']");
        rig.configure("notify.chat.retry = '10ms'\nnotify.chat.timeout = '5m'");
        rig.save_config().logged("is reloaded");
        rig.hostler(r#"drain 1 --note '"a\b" <!here>'"#).succeeded();
        rig.hostler("drain 2").succeeded();

        let call = Call::next(&webhook);
        assert!(call.head.starts_with(&format!("POST {path} ")), "{}", call.head);
        assert!(call.head.contains("Content-Type: application/json"));
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let commands =
            processes.filter_map(|it| fs::read_to_string(it.path().join("cmdline")).ok());
        let curls = Vec::from_iter(commands.filter(|it| it.contains("curl\0--disable")));
        assert!(!curls.is_empty() && !curls.concat().contains(SECRET), "{curls:?}");
        // The webhook has still not answered.
        rig.hostler("run --gpus 1 -- true").succeeded();
        let first = call.answer(503);
        let text = first["text"].as_str().unwrap();
        assert!(text.contains("(simulated): gpu 1 is drained"), "{text}");
        assert!(text.contains(r#""a\b" &lt;!here&gt;"#), "{text}");
        let event: Event = serde_json::from_value(first["event"].clone()).unwrap();
        assert!(event.text.contains("<!here>") && event.details.is_some());

        let status = rig.until_noted("the webhook answered with HTTP 503");
        let doctor = rig.hostler("doctor").printed(&["notify.chat has been failing"]).stdout;
        let shown = [format!("{status:?}"), doctor, rig.hostler("events --json").stdout, rig.log()];
        assert!(!shown.concat().contains(SECRET));

        assert_eq!(Call::next(&webhook).answer(200)["event"], first["event"]);
        let interrupted = Call::next(&webhook);
        rig.crash_and_restart();
        let second = Call::next(&webhook).answer(200);
        assert_eq!(second["event"], interrupted.body["event"]);
        assert!(second["text"].as_str().unwrap().contains("gpu 2 is drained"));
    });
}

#[test]
fn event_that_a_program_always_refuses_is_given_up_and_reported() {
    on(ANY, |rig| {
        let script = "#!/bin/sh\ngrep -q 'gpu 0' && exit 3\necho \"$HOSTLER_EVENT_TEXT\" >>\"$1\"";
        rig.put("tell", script, 0o755);
        let arguments = format!("arguments = [{:?}]", rig.path("told"));
        rig.configure(&format!(
            "notify.a = {{ program = 'tell', {arguments}, events = ['operator'], retry = '10ms' }}"
        ));
        rig.start().hostler("drain 0").succeeded();
        rig.until_noted("tell exited with 3");
        rig.hostler("drain 1 --note '$(id)'").succeeded();
        rig.hostler("drain 2").succeeded();
        let told = told(rig, 2);
        assert!(told[0].contains("$(id)") && told[1].contains("gpu 2 is drained"), "{told:?}");
        rig.until_noted("notify.a gave up on event");
    });
}

#[test]
fn default_is_faults_and_misused_leases_but_not_every_lease() {
    on(ANY, |rig| {
        let script = "#!/bin/sh\necho \"$HOSTLER_EVENT_TYPE $HOSTLER_EVENT_TEXT\" >>\"$TOLD\"";
        rig.put("tell", script, 0o755);
        let environment = format!("environment.TOLD = {:?}", rig.path("told"));
        rig.configure(&format!("notify.a = {{ program = 'tell', {environment} }}"));
        rig.configure(QUICK_IDLE).configure("sharing.allow = true").start();
        let until_told = |start: &str, text: &str| {
            let has = |line: &String| line.starts_with(start) && line.contains(text);
            until(text, || told(rig, 1).iter().any(has));
        };
        rig.hostler("config check --notify a").succeeded();
        until_told(" ", "this is a test");
        rig.hostler("sim fault 7 lost").succeeded();
        until_told("health-changed ", "gpu 7 is unhealthy");
        let job = rig.run("--device 0 --gpu-memory 1G");
        until_told("lease-warning ", "is idle");
        rig.compute(0, job.pid(), "--memory 2G");
        until_told("lease-warning ", "uses 2048 MiB");
        assert!(!told(rig, 4).concat().contains("lease-granted"));
    });
}

#[test]
fn program_that_cannot_be_run_is_reported_before_any_event() {
    on(ANY, |rig| {
        rig.configure("notify.a.program = 'tell'").start().until_noted("tell: it does not exist");
        rig.hostler("config check").failed(0, "notify.a cannot send: cannot run");
        if rustix::process::geteuid().is_root() {
            rig.put("tell", "#!/bin/sh\n", 0o777);
            rig.hostler("config check --notify a").failed(1, "others can write to");
        }
        rig.put("tell", "#!/bin/sh\n", 0o755);
        signal(rig.daemon_pid(), Signal::HUP);
        rig.until("it is mended", |it| it.problems.iter().all(|it| it.topic != "notifications"));
    });
}

#[test]
fn following_the_last_0_events_prints_only_new_ones() {
    on(ANY, |rig| {
        rig.start().hostler("drain 0").succeeded();
        assert_eq!(rig.hostler("events -n 0").succeeded().stdout, "");
        let mut shell = rig.shell(None, "hostler events -n 0 --follow >told");
        let mut follower = shell.stderr(Stdio::piped()).spawn().unwrap();
        // It names the simulated node once it knows where the new events begin.
        follower.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        rig.hostler("drain 1").succeeded();
        let told = told(rig, 1);
        let _ = (follower.kill(), follower.wait());
        assert!(told[0].contains("gpu 1 is drained"), "{told:?}");
    });
}
