//! Checks a plugin's `ordering` interface, with made-up queues.

use std::sync::Arc;
use std::time::Duration;

use hostler_core::{Account, Facts, Inventory, Quantities, Ranking, Situation, Waiter};
use hostler_daemon::Workbench;
use hostler_sandbox::{Orderer, Plugin};

use super::placement::some_devices;
use super::report::{Queue, Report, Turn, Verdict};
use crate::output::counted;

const GPU: &str = "example.com/gpu";
const NIC: &str = "example.com/nic";
const HOUR: f64 = 3600.0;
const HELP: &str = "name each waiter at most once, by its position in `waiters`; those that are \
                    left out follow, oldest first";

/// The words that follow "asked about" in a message, and the situation that they describe.
type Case = (&'static str, Situation);

pub fn test(plugin: &Plugin, bench: &Workbench, report: &mut Report) -> anyhow::Result<()> {
    let Some(mut orderer) = plugin.orderer() else { return Ok(()) };
    let inventory = if orderer.wanted().any() { some_devices(bench)? } else { Arc::default() };
    let checks = [
        ("it ranks everyday queues", everyday()),
        ("it ranks queues on unusual nodes", unusual()),
        ("it ranks a full queue", full()),
    ];
    for (name, cases) in checks {
        let verdict = run_cases(&mut orderer, &inventory, &cases, &mut report.ranking);
        report.check(name, verdict);
    }
    Ok(())
}

/// Stops at the first wrong answer. The first answer of all is shown.
fn run_cases(
    orderer: &mut Orderer,
    inventory: &Arc<Inventory>,
    cases: &[Case],
    shown: &mut Option<Queue>,
) -> Verdict {
    for (about, situation) in cases {
        let asked = format!("asked about {about} ({})", counted(situation.waiters.len(), "waiter"));
        orderer.show(facts(inventory, situation));
        match orderer.order(situation) {
            Ok(ranking) if shown.is_none() => *shown = Some(describe(about, situation, ranking)),
            Ok(_) => {}
            Err(error) => return Verdict::of_call(&asked, &error, HELP),
        }
    }
    Verdict::Passed
}

/// Made-up facts that agree with the situation.
fn facts(inventory: &Arc<Inventory>, situation: &Situation) -> Facts {
    let mut facts = Facts::sample(inventory, situation.waiters.len());
    for (requester, waiter) in facts.requesters.iter_mut().zip(&situation.waiters) {
        requester.user.name.clone_from(&situation.accounts[waiter.account].user);
        requester.user.uid += waiter.account as u32;
        requester.time = waiter.time;
        if waiter.account > 0 {
            (requester.groups, requester.job_name) = (Arc::default(), None);
        }
    }
    facts
}

fn describe(about: &str, situation: &Situation, ranking: Ranking) -> Queue {
    let turn = |(waiter, reason): (usize, String)| {
        let Waiter { account, wants, waited, .. } = &situation.waiters[waiter];
        let Account { user, holds, .. } = &situation.accounts[*account];
        let [holds, wants] = [holds, &**wants].map(|of| of.get(GPU).copied().unwrap_or_default());
        let minutes = waited.as_secs() / 60;
        let request = format!("{user} holds {holds}, and has waited {minutes} min for {wants}");
        Turn { waiter, request, reason }
    };
    Queue { about: about.into(), turns: ranking.into_turns().into_iter().map(turn).collect() }
}

/// Omits a count of zero, as the host does.
fn gpus(count: f64) -> Quantities {
    Quantities::from_iter((count > 0.0).then(|| (GPU.into(), count)))
}

fn account(user: &str, holds: f64, used_hours: f64) -> Account {
    let (holds, used) = (gpus(holds), gpus(used_hours * HOUR));
    Account { user: user.into(), queue: "default".into(), holds, used }
}

/// Builds a queue on a node with eight GPUs. Each of `waiting` is an account and the number of GPUs
/// that it wants, oldest first.
fn queue(accounts: &[Account], waiting: &[(usize, f64)]) -> Situation {
    let free = 8.0 - accounts.iter().flat_map(|account| account.holds.values()).sum::<f64>();
    let waiter = |(at, &(account, wants)): (usize, &(usize, f64))| Waiter {
        account,
        wants: gpus(wants).into(),
        waited: Duration::from_mins(5 * (waiting.len() - 1 - at) as u64),
        fits: wants <= free,
        time: (at % 2 == 1).then_some(Duration::from_hours(at as u64)),
    };
    Situation {
        waiters: waiting.iter().enumerate().map(waiter).collect(),
        accounts: accounts.into(),
        capacity: gpus(8.0),
        half_life: Duration::from_hours(24),
        facts: None,
    }
}

fn three_users() -> Situation {
    let accounts =
        [account("alice", 4.0, 120.0), account("bob", 2.0, 8.0), account("carol", 0.0, 0.0)];
    queue(&accounts, &[(0, 4.0), (0, 1.0), (1, 2.0), (2, 4.0), (2, 1.0)])
}

fn everyday() -> Vec<Case> {
    let newcomers = [account("alice", 0.0, 0.0), account("bob", 0.0, 0.0)];
    let holders = [account("alice", 6.0, 30.0), account("bob", 2.0, 30.0)];
    vec![
        ("three users on 8 GPUs", three_users()),
        ("a lone request", queue(&newcomers[..1], &[(0, 1.0)])),
        ("one user's burst", queue(&holders[..1], &[(0, 1.0); 12])),
        ("users who have had nothing", queue(&newcomers, &[(1, 2.0), (0, 2.0), (1, 2.0)])),
        ("a node on which nothing fits", queue(&holders, &[(0, 8.0), (1, 1.0)])),
        ("shares of a GPU", queue(&[account("alice", 0.75, 0.1)], &[(0, 0.25), (0, 0.5)])),
    ]
}

fn unusual() -> Vec<Case> {
    let changed = |change: &dyn Fn(&mut Situation)| {
        let mut situation = three_users();
        change(&mut situation);
        situation
    };
    let nics = |capacity| {
        changed(&|situation| {
            situation.capacity.insert(NIC.into(), capacity);
            situation.accounts[1].used.insert(NIC.into(), HOUR);
            Arc::make_mut(&mut situation.waiters[2].wants).insert(NIC.into(), 1.0);
        })
    };
    vec![
        ("two resources", nics(2.0)),
        ("a resource whose capacity is zero", nics(0.0)),
        ("a node that has lost every device", changed(&|s| s.capacity.clear())),
        ("a request for no device", changed(&|s| s.waiters[0].wants = Arc::default())),
        ("an account without waiters", changed(&|s| s.waiters.truncate(3))),
        ("a half-life of zero", changed(&|s| s.half_life = Duration::ZERO)),
    ]
}

fn full() -> Vec<Case> {
    let crowd = |users: usize| {
        let user = |at| account(&format!("user-{at}"), 0.0, (at * 7 % 50) as f64);
        let waiting = (0..Situation::MOST_WAITERS).map(|at| (at % users, (1 + at % 8) as f64));
        queue(&Vec::from_iter((0..users).map(user)), &Vec::from_iter(waiting))
    };
    vec![
        ("16 users' bursts", crowd(16)),
        ("a request from each of many users", crowd(Situation::MOST_WAITERS)),
    ]
}
