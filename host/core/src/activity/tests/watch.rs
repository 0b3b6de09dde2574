//! A lease on three GPUs, on a virtual clock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::IdleResponse::{End, GiveBack, Warn};
use crate::{
    Device, DeviceId, Findings, Grant, IdleFinding, IdleResponse, IdleRule, IdleWatch, Inventory,
    Lease, LeaseId, LeaseKind, LeaseShare, Meter, Now, Reclaim, Reservation, Uptime, User, WHOLE,
};

const MINUTE: Duration = Duration::from_mins(1);
const GRACE: Duration = Duration::from_mins(15);
const RULE: IdleRule = IdleRule { window: Duration::from_mins(30), threshold: 0.05 };
const ALWAYS: Option<Reclaim> = Some(Reclaim { grace: GRACE, only_if_awaited: false });
const IF_AWAITED: Option<Reclaim> = Some(Reclaim { grace: GRACE, only_if_awaited: true });

fn gpus(indexes: &[u32]) -> Vec<DeviceId> {
    indexes.iter().map(|index| format!("gpu{index}").parse().unwrap()).collect()
}

struct Watched {
    inventory: Arc<Inventory>,
    lease: Lease,
    meters: [Meter; 3],
    watch: IdleWatch,
    reclaim: Option<Reclaim>,
    has_jobs: bool,
    awaited: Vec<DeviceId>,
    minutes: u32,
}

impl Watched {
    /// It has been read once, at minute 0.
    fn job(reclaim: Option<Reclaim>) -> Self {
        let gpu = |index| Device::new(gpus(&[index]).remove(0), index, "a.com/gpu", "gpu");
        let findings = Findings { devices: (0..3).map(gpu).collect(), ..Default::default() };
        let inventory = Arc::new(Inventory::join([("test", &findings)]));
        let (user, time) = (User { uid: 1000, name: "ann".into() }, SystemTime::UNIX_EPOCH);
        let mut lease = Lease::new(LeaseId(1), user, Default::default(), Default::default(), time);
        let shares = (0..3).map(|at| (at, WHOLE)).collect();
        lease.grant = Some(Grant::of_shares(&inventory, &shares, String::new(), time));
        let mut meters = <[Meter; 3]>::default();
        for meter in &mut meters {
            meter.record(Uptime(Duration::ZERO), LeaseShare::default(), MINUTE, RULE);
        }
        let (watch, awaited) = (IdleWatch::default(), Vec::new());
        Self { inventory, lease, meters, watch, reclaim, has_jobs: false, awaited, minutes: 0 }
    }

    fn reservation(reclaim: Option<Reclaim>) -> Self {
        let mut it = Self::job(reclaim);
        it.lease.kind = LeaseKind::Reservation(Reservation::default());
        it
    }

    fn now(&self) -> Now {
        let since = MINUTE * self.minutes;
        Now { uptime: Uptime(since), time: SystemTime::UNIX_EPOCH + since }
    }

    fn finding(&self) -> IdleFinding {
        IdleFinding::of(&self.lease, self.has_jobs, RULE.threshold, |held| {
            self.meters.get(self.inventory.position(&held.id)?)
        })
    }

    /// Reads these loads each minute up to `until`. Gives each response with its minute.
    fn run(&mut self, until: u32, loads: [f64; 3]) -> Vec<(u32, IdleResponse)> {
        let mut responses = Vec::new();
        while self.minutes < until {
            self.minutes += 1;
            let now = self.now();
            for (meter, load) in self.meters.iter_mut().zip(loads) {
                let part = LeaseShare { load: Some(load), ..LeaseShare::default() };
                meter.record(now.uptime, part, MINUTE, RULE);
            }
            let (finding, is_awaited) = (self.finding(), |id: &_| self.awaited.contains(id));
            let response = self.watch.update(&finding, self.reclaim, is_awaited, now);
            if let Some(GiveBack(devices, _)) = &response {
                self.lease.grant.as_mut().unwrap().devices.retain(|it| !devices.contains(&it.id));
                self.watch.forget(devices);
            }
            responses.extend(response.map(|it| (self.minutes, it)));
        }
        responses
    }

    fn text(&self) -> String {
        self.watch.describe(RULE, &self.inventory, self.now().uptime).unwrap()
    }

    fn spare(&self) -> Vec<Vec<DeviceId>> {
        self.watch.spare(&self.finding(), self.now()).into_iter().map(|it| it.devices).collect()
    }
}

#[test]
fn job_that_works_on_one_gpu_is_warned_once_of_the_others_and_never_ended() {
    let mut job = Watched::job(ALWAYS);
    assert_eq!(job.run(600, [0.0, 0.9, 0.0]), [(30, Warn)]);
    assert_eq!(job.text(), "leaves gpu 0 and gpu 2 idle: under 5% utilisation over 30m");
    assert!(job.watch.idle().is_none() && job.spare().is_empty());
    assert!(job.watch.devices().values().all(|it| it.reclaim.is_none()));

    assert_eq!(job.run(601, [0.5, 0.9, 0.0]), []);
    assert_eq!(Vec::from_iter(job.watch.devices().into_keys()), gpus(&[2]));
}

#[test]
fn job_that_stops_on_all_gpus_gets_one_warning_and_then_the_whole_grace() {
    let mut job = Watched::job(ALWAYS);
    job.run(60, [0.1, 0.3, 1.0]);
    assert_eq!(job.run(104, [0.0; 3]), [(89, Warn), (104, End(GRACE))]);
}

#[test]
fn each_gpu_of_a_reservation_has_its_own_grace() {
    let mut reserved = Watched::reservation(ALWAYS);
    reserved.run(5, [1.0, 0.0, 1.0]);
    assert_eq!(reserved.run(40, [1.0, 0.0, 0.0]), [(30, Warn), (34, Warn)]);
    let text = reserved.text();
    assert!(text.contains("gives back gpu 1 in 5m,") && text.contains("gpu 2 in 9m,"), "{text}");
    let given = [(45, GiveBack(gpus(&[1]), GRACE)), (49, GiveBack(gpus(&[2]), GRACE))];
    assert_eq!(reserved.run(600, [1.0, 0.0, 0.0]), given);
}

#[test]
fn warning_about_some_gpus_does_not_shorten_the_grace_of_the_whole_lease() {
    let mut reserved = Watched::reservation(ALWAYS);
    reserved.run(10, [1.0, 0.0, 0.0]);
    reserved.run(20, [0.0; 3]);
    reserved.run(21, [0.06, 0.0, 0.0]);
    reserved.run(29, [0.0; 3]);
    assert_eq!(reserved.run(30, [0.06, 0.0, 0.0]), [(30, Warn)]);
    assert_eq!(reserved.run(54, [0.0; 3]), [(39, Warn), (54, End(GRACE))]);
}

#[test]
fn gpu_is_kept_while_a_chain_of_commands_ties_it_to_one_in_use() {
    let mut reserved = Watched::reservation(ALWAYS);
    for (meter, commands) in reserved.meters.iter_mut().zip([&[7][..], &[8], &[7, 8]]) {
        meter.commands = commands.iter().copied().collect();
    }
    assert_eq!(reserved.run(100, [1.0, 0.0, 0.0]), [(30, Warn)]);
    assert!(reserved.text().contains("it keeps gpu 1 and gpu 2 while a command"));

    reserved.meters[2].commands.remove(&7);
    assert_eq!(reserved.spare(), [gpus(&[1, 2])]);
    let responses = [(101, Warn), (116, GiveBack(gpus(&[1, 2]), GRACE))];
    assert_eq!(reserved.run(200, [1.0, 0.0, 0.0]), responses);
}

#[test]
fn job_on_a_reservation_stops_the_grace_which_then_begins_anew() {
    let mut reserved = Watched::reservation(ALWAYS);
    reserved.run(44, [1.0, 1.0, 0.0]);
    reserved.has_jobs = true;
    assert_eq!(reserved.run(50, [1.0, 1.0, 0.0]), []);
    assert!(reserved.text().ends_with("it keeps gpu 2 while a job runs on the reservation"));
    reserved.has_jobs = false;
    let responses = [(51, Warn), (66, GiveBack(gpus(&[2]), GRACE))];
    assert_eq!(reserved.run(99, [1.0, 1.0, 0.0]), responses);
}

#[test]
fn grace_runs_only_while_a_request_needs_the_devices_and_always_in_full() {
    let mut job = Watched::job(IF_AWAITED);
    assert_eq!(job.run(100, [0.0; 3]), [(30, Warn)]);
    assert!(job.text().ends_with("it is warned again, and reclaimed 15m later"));
    assert_eq!(job.watch.idle().unwrap().reclaim, None);

    job.awaited = gpus(&[0, 1, 2]);
    assert_eq!(job.run(115, [0.0; 3]), [(101, Warn)]);
    assert!(job.text().ends_with("it is reclaimed in 1m if a request still needs that"));
    job.awaited.clear();
    assert_eq!(job.run(120, [0.0; 3]), []);
    job.awaited = gpus(&[0, 1, 2]);
    assert_eq!(job.run(136, [0.0; 3]), [(121, Warn), (136, End(GRACE))]);
}

#[test]
fn reservation_gives_back_only_the_gpus_that_are_awaited() {
    let mut reserved = Watched::reservation(IF_AWAITED);
    reserved.awaited = gpus(&[2]);
    assert_eq!(reserved.run(600, [1.0, 0.0, 0.0]), [(30, Warn), (45, GiveBack(gpus(&[2]), GRACE))]);
}

#[test]
fn new_terms_bring_a_new_warning_and_the_whole_of_their_grace() {
    let mut job = Watched::job(ALWAYS);
    job.run(40, [0.0; 3]);
    job.reclaim = Some(Reclaim { grace: 2 * MINUTE, only_if_awaited: false });
    assert_eq!(job.run(43, [0.0; 3]), [(41, Warn), (43, End(2 * MINUTE))]);
}
