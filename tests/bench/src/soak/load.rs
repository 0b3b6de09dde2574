//! What the soak's users and its operator do. Each activity fails unless it had its effect.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hostler_api::{Client, NewLease};

use super::node::{SOCKET, sh};

pub struct Activity {
    pub name: &'static str,
    /// The pause after each turn.
    pause_ms: u64,
    work: Work,
}

enum Work {
    /// A user and a script, in which `$turn` counts from 1.
    Script(&'static str, &'static str),
    Call(fn() -> Result<()>),
}

const fn script(
    name: &'static str,
    pause_ms: u64,
    user: &'static str,
    script: &'static str,
) -> Activity {
    Activity { name, pause_ms, work: Work::Script(user, script) }
}

const fn call(name: &'static str, pause_ms: u64, call: fn() -> Result<()>) -> Activity {
    Activity { name, pause_ms, work: Work::Call(call) }
}

/// Every script can use these. `last` prints the latest event of a kind.
const FUNCTIONS: &str = r#"
await() { for _ in $(seq 120); do eval "$1" && return; sleep 0.5; done; echo "never: $1" >&2; exit 1; }
last() { hostler events --json -n 1 --kind "$@"; }
"#;

pub static ACTIVITIES: [Activity; 16] = [
    script("jobs", 700, "alice", "hostler run --gpus $((turn % 3 + 1)) -- sleep 0.3"),
    script("shares", 700, "bob", "hostler run --gpus 0.25 -- sh -c 'sleep 9 & sleep 0.5'"),
    script("arrays of 10 jobs", 8000, "carol", ARRAY),
    script("preemptions", 4000, "bob", PREEMPTION),
    script("reservations and bookings", 4000, "dave", RESERVATION),
    script("jobs that had a card repartitioned", 6000, "alice", REPARTITION),
    script("faults with an automatic reset", 20_000, "root", FAULT),
    script("ordered resets", 30_000, "root", "hostler reset GPU-$((turn % 4))"),
    script("reloads", 10_000, "root", RELOAD),
    script("plugin swaps", 20_000, "root", SWAP),
    script("event followers that were killed", 500, "carol", FOLLOWER),
    script("waiters that were killed", 3000, "alice", WAITER),
    script("reports", 5000, "dave", "hostler status; hostler usage; hostler jobs"),
    call("batches of 10 leases through the API", 700, leases),
    call("scrapes", 1000, scrape),
    call("rounds of 3 clients that vanished", 500, vanish),
];

const ARRAY: &str = "hostler wait $(hostler submit --gpus 1 --array 1-10%2 -o /dev/null -- true)";

const PREEMPTION: &str = r#"
hostler run --device GPU-5 --preemptible -- sh -c ': >~/began; exec sleep 100' &
await 'rm ~/began'
hostler run --device GPU-5 --queue urgent -- true
if wait $!; then echo "the victim ran to its end" >&2; exit 1; fi"#;

const RESERVATION: &str = r#"
[ $((turn % 2)) = 0 ] || set -- --at 'in 2s'
id=$(hostler reserve --gpus 1 --for 1m "$@" --json | grep -m 1 -o '"id": *[0-9]*' | tr -dc 0-9)
sleep 3
hostler release $id"#;

/// A part of each size needs the card split, and the job in between needs it joined.
const REPARTITION: &str = "
hostler run --resource nvidia.com/mig-$([ $((turn % 2)) = 0 ] && echo 3g.40gb || echo 1g.10gb)=1 -- true
[ $((turn % 3)) != 0 ] || hostler run --device GPU-7 -- true";

/// The last command restarts the count of automatic resets.
const FAULT: &str = r#"
echo "3,$turn,${turn}000000,-;NVRM: Xid (PCI:0000:07:00): 119, Timeout" >>root/dev/kmsg
await 'hostler devices --json | grep -q "XID 119"'
await '! hostler devices --json | grep -q "XID 119"'
hostler clear GPU-6"#;

const RELOAD: &str = r#"
before=$(last config)
echo "labels.turn = '$turn'" >/etc/hostler/conf.d/draft
mv /etc/hostler/conf.d/draft /etc/hostler/conf.d/turn.toml
await '[ "$(last config)" != "$before" ]'"#;

const SWAP: &str = r#"
before=$(last plugin)
file=$([ $((turn % 2)) = 0 ] && echo nvidia || echo topology).wasm
cd /etc/hostler/plugins
if [ -e $file ]; then rm $file; else cp $OLDPWD/$file ../draft; mv ../draft $file; fi
await '[ "$(last plugin)" != "$before" ]'"#;

const FOLLOWER: &str = "timeout -s KILL 5 hostler events --follow | grep -c .";

const WAITER: &str = "timeout -s KILL 0.3 hostler run --gpus 6 -- sleep 9 || [ $? = 137 ]";

fn leases() -> Result<()> {
    let request: NewLease = serde_json::from_str(r#"{"resources": {"gpu": 1}, "wait": true}"#)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut client = Client::new(SOCKET.as_ref());
        for _ in 0..10 {
            let id = client.lease(&request).await?.id;
            client.release(id).await?;
        }
        Ok(())
    })
}

fn send(text: &str) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(SOCKET)?;
    stream.write_all(text.as_bytes())?;
    Ok(stream)
}

fn scrape() -> Result<()> {
    let mut answer = String::new();
    send("GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?
        .read_to_string(&mut answer)?;
    ensure!(answer.contains("\nhostler_"), "the scrape has no metric: {answer}");
    Ok(())
}

/// They go in the middle of a request, of a long poll and of an answer.
fn vanish() -> Result<()> {
    let poll = "/v1/events?kind=config&after=999999999&timeout_ms=120000";
    let _streams = [
        send("POST /v1/leases HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")?,
        send(&format!("GET {poll} HTTP/1.1\r\nHost: localhost\r\n\r\n"))?,
        send("GET /v1/status HTTP/1.1\r\nHost: localhost\r\n\r\n")?,
    ];
    sleep(Duration::from_millis(200));
    Ok(())
}

#[derive(Default)]
pub struct Tally {
    pub done: u32,
    pub failed: u32,
    pub last_error: String,
}

impl Tally {
    /// A few turns may fail, as when a request meets a fault or a plugin that is being swapped.
    pub fn is_short(&self) -> bool {
        self.done == 0 || self.failed > 1 + self.done / 10
    }
}

impl Activity {
    pub fn repeat(&self, over: &AtomicBool) -> Tally {
        let mut tally = Tally::default();
        while !over.load(Relaxed) {
            let turn = tally.done + tally.failed + 1;
            let result = match self.work {
                Work::Script(user, it) => sh(user, &format!("turn={turn}{FUNCTIONS}{it}")),
                Work::Call(call) => call(),
            };
            match result {
                Ok(()) => tally.done += 1,
                Err(error) => {
                    tally.failed += 1;
                    tally.last_error = format!("{error:#}").replace('\n', " ");
                }
            }
            let next = Instant::now() + Duration::from_millis(self.pause_ms);
            while Instant::now() < next && !over.load(Relaxed) {
                sleep(Duration::from_millis(100));
            }
        }
        tally
    }
}
