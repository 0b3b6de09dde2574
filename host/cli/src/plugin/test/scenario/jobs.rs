//! Takes a scenario's jobs through the daemon's own state machine, policies and vendor steps.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hostler_api::TOPO_POLICY;
use hostler_core::{
    Applicant, ApplicationKind, Choice, Condition, Context, Device, EligibleDevices, Executor,
    Facts, FactsWanted, Input, Lease, LeaseId, LeaseKind, LeaseState, Ledger, Now, Outcome,
    ProcessStatus, Queue, Ranking, Readings, Refusal, Situation, State, Step, Terms, Transition,
    User,
};
use hostler_daemon::Workbench;
use hostler_engine::admission::spec;
use hostler_engine::plugins::Policies;
use hostler_engine::settings::Settings;
use hostler_sandbox::{Interface, Plugin};

use super::health::Round;
use super::node::Node;
use super::script::Run;
use super::trace;

pub struct Jobs {
    pub state: State,
    /// Each job's lease as it last was, or why it was refused.
    pub named: BTreeMap<String, Result<Lease, String>>,
    /// The bundled policies are compiled only for a scenario that has jobs.
    policies: Option<RefCell<Policies>>,
    bundled_policies: Vec<Plugin>,
    users: Vec<String>,
    /// The scenario's, with the tested plugin as the policy of its kind.
    settings: Settings,
    pending: VecDeque<(LeaseId, Step)>,
}

impl Jobs {
    /// The tested plugin becomes the node's policy of its kind. A queue may still name another.
    pub fn new(bench: &Workbench, tested: &Plugin) -> Self {
        let name = &tested.manifest().name;
        let mut settings = bench.settings().clone();
        if tested.exports(Interface::Placement) {
            settings.scheduling.placement.clone_from(name);
        }
        if tested.exports(Interface::Ordering) {
            settings.scheduling.ordering.clone_from(name);
        }
        settings.scheduling.admission =
            Vec::from_iter(tested.exports(Interface::Admission).then(|| name.clone()));
        let mut ledger = Ledger::default();
        ledger.set_queues(settings.queues());
        Self {
            state: State::new(ledger, LeaseId(0), Duration::MAX),
            named: BTreeMap::new(),
            policies: None,
            users: Vec::new(),
            bundled_policies: Vec::new(),
            settings,
            pending: VecDeque::new(),
        }
    }
}

struct Choices<'a> {
    policies: &'a RefCell<Policies>,
    readings: Readings,
    now: Now,
}

impl Choices<'_> {
    fn facts(&self, ledger: &Ledger, wanted: FactsWanted, lease: &Lease) -> Facts {
        Facts { readings: self.readings.clone(), ..ledger.facts(wanted, [lease], self.now.time) }
    }
}

impl hostler_core::Policies for Choices<'_> {
    fn rank(&self, queue: &Queue, situation: &Situation) -> Ranking {
        self.policies.borrow_mut().rank(&queue.ordering, situation, Some(&self.readings))
    }

    fn choose(&self, ledger: &Ledger, eligible: EligibleDevices, lease: &Lease) -> Choice {
        let of_queue = &ledger.queues().get(&lease.terms.queue).placement;
        let policy = lease.terms.placement.as_ref().unwrap_or(of_queue);
        let facts = |wanted| self.facts(ledger, wanted, lease);
        self.policies.borrow_mut().choose(policy, ledger.inventory(), &eligible, facts)
    }
}

/// Stands in for the store and the kernel.
struct Effects<'a> {
    named: &'a mut BTreeMap<String, Result<Lease, String>>,
    pending: &'a mut VecDeque<(LeaseId, Step)>,
}

impl Executor for Effects<'_> {
    fn store(&mut self, _: &Transition) -> Result<(), String> {
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, _: &Lease) -> Result<(), String> {
        Ok(())
    }

    fn applied(&mut self, _: &mut Ledger, change: &Transition, _: Option<LeaseState>) {
        let lease = &change.lease;
        self.named.extend(lease.terms.name.clone().map(|name| (name, Ok(lease.clone()))));
    }

    fn start(&mut self, id: LeaseId, step: Step) {
        self.pending.push_back((id, step));
    }

    fn process_status(&self, _: &Lease) -> ProcessStatus {
        ProcessStatus::Running
    }
}

impl Node {
    /// A refusal is the job's result, and no error of the scenario.
    pub fn run_job(&mut self, run: &Run) -> anyhow::Result<()> {
        ensure!(!self.jobs.named.contains_key(&run.job), "there is a job {} already", run.job);
        self.load_policies()?;
        self.serve()?;
        let submitted = self.draft(run)?.and_then(|lease| self.submit(lease, run.admin));
        if let Err(why) = submitted {
            self.jobs.named.insert(run.job.clone(), Err(why));
        }
        self.serve()
    }

    pub fn end_job(&mut self, name: &str) -> anyhow::Result<()> {
        let lease = self.job(name)?.as_ref().ok().filter(|lease| lease.outcome.is_none());
        let id = lease.with_context(|| format!("job {name} neither waits nor runs"))?.id;
        self.send(Input::End(id, Outcome::Exited, None))?;
        self.serve()
    }

    pub fn job(&self, name: &str) -> anyhow::Result<&Result<Lease, String>> {
        self.jobs.named.get(name).with_context(|| format!("no `run` line has named a job {name}"))
    }

    /// A lease's devices, by the position of their plugin in `vendors`.
    pub fn devices_by_vendor(&self, lease: &Lease) -> BTreeMap<usize, Vec<Device>> {
        let mut by_vendor = BTreeMap::<_, Vec<_>>::new();
        for at in lease.devices().iter().filter_map(|held| self.inventory.position(&held.id)) {
            let owner = self.inventory.plugin(at);
            let vendor = self.vendors.iter().position(|it| it.plugin.manifest().name == owner);
            let device = self.inventory.devices()[at].clone();
            vendor.into_iter().for_each(|it| by_vendor.entry(it).or_default().push(device.clone()));
        }
        by_vendor
    }

    fn load_policies(&mut self) -> anyhow::Result<()> {
        if self.jobs.policies.is_some() {
            return Ok(());
        }
        let tested = self.tested().clone();
        let mut bundled = self.bench.bundled(&[Interface::Placement, Interface::Ordering])?;
        bundled.retain(|it| it.manifest().name != tested.manifest().name);
        let policies = Policies::new(&[&bundled[..], &[tested]].concat());
        self.jobs.state.ledger.inform_orderings(policies.informed_orderings());
        self.jobs.bundled_policies = bundled;
        self.jobs.policies = Some(policies.into());
        Ok(())
    }

    /// The lease that a line asks for, or why the host refuses it.
    fn draft(&mut self, run: &Run) -> anyhow::Result<Result<Lease, String>> {
        let users = &mut self.jobs.users;
        if !users.contains(&run.user) {
            users.push(run.user.clone());
        }
        let position = users.iter().position(|name| *name == run.user).unwrap_or_default();
        let user = User { uid: 1000 + position as u32, name: run.user.clone() };
        let mut groups = run.group.clone();
        groups.sort();
        let (mut asked, Jobs { state, bundled_policies, settings, .. }) =
            (run.request.spec()?, &self.jobs);
        // The result must not depend on the environment of whoever plays the scenario.
        asked.options.remove(TOPO_POLICY);
        let plugin = |name: &str| {
            self.plugins.iter().chain(bundled_policies).find(|it| it.manifest().name == name)
        };
        let draft = || {
            let request = spec::read(&asked, &self.inventory).map_err(|it| it.error)?;
            run.time.map(spec::check_time).transpose().map_err(|it| it.error)?;
            let queue =
                state.ledger.queues().choose(asked.queue.as_deref(), &user, &groups, run.admin);
            let queue = queue.map_err(|why| why.to_string())?;
            let placement =
                spec::placement_among(plugin, &self.inventory, settings, run.admin, &asked, queue);
            let terms = Terms {
                queue: queue.name.to_string(),
                time: queue.time_limit(run.time)?,
                placement: placement.map_err(|it| it.error)?,
                name: Some(run.job.clone()),
                groups: groups.as_slice().into(),
                ..Default::default()
            };
            let lease = Lease::new(state.next_id(), user.clone(), request, terms, self.now.time);
            Ok(Lease { kind: LeaseKind::Job { attached: true, container: false }, ..lease })
        };
        Ok(draft())
    }

    fn submit(&mut self, mut lease: Lease, admin: bool) -> Result<(), String> {
        let Jobs { state: State { ledger, .. }, policies: Some(policies), settings, .. } =
            &self.jobs
        else {
            return Err("no policy is loaded".into());
        };
        let (readings, now) = (self.judges.readings(&self.inventory), self.now);
        let choices = Choices { policies, readings, now };
        let applicant = Applicant::new(ApplicationKind::Job, admin);
        let admission = &settings.scheduling.admission;
        let judged =
            ledger.judge(&mut lease, applicant, admission, now.time, |name, asked, lease| {
                policies
                    .borrow_mut()
                    .admit(name, asked, |wanted| choices.facts(ledger, wanted, lease))
            });
        judged.and_then(|()| self.send(Input::Submit { lease, wait: true })).map_err(|it| it.error)
    }

    fn send(&mut self, input: Input) -> Result<(), Refusal> {
        if self.jobs.policies.is_some() {
            let availability = (0..self.inventory.devices().len()).map(|at| self.availability(at));
            let availability = availability.collect();
            self.jobs.state.ledger.set_availability(availability);
        }
        let Jobs { state, named, policies: Some(policies), pending, .. } = &mut self.jobs else {
            return Ok(());
        };
        let (readings, now) = (self.judges.readings(&self.inventory), self.now);
        let policies = &Choices { policies, readings, now };
        let cx = &mut Context { now, policies, executor: &mut Effects { named, pending } };
        let handled = state.handle(input, cx);
        state.settle(cx);
        Ok(handled?)
    }

    /// Ends the jobs whose time is up or that are evicted, starts those that can start, and runs
    /// the steps that follow.
    pub fn serve(&mut self) -> anyhow::Result<()> {
        for at in 0..self.inventory.devices().len() {
            let health = self.judges.health(&self.inventory, at);
            let is_faulty = health.condition == Condition::Unhealthy && health.remedy.is_some();
            if is_faulty && self.bench.settings().health.evict {
                for id in Vec::from_iter(self.jobs.state.ledger.holders(at)) {
                    self.send(Input::End(id, Outcome::Evicted, health.reason.clone()))?;
                }
            }
        }
        self.send(Input::Tick)?;
        while let Some((id, step)) = self.jobs.pending.pop_front() {
            let Some(lease) = self.jobs.state.ledger.get(id).cloned() else { continue };
            let done = match step {
                Step::Watch => continue,
                Step::Prepare => Input::Prepared(id, self.prepare(&lease)),
                Step::CleanUp => self.clean_up(&lease).map(|()| Input::Finished(id, step))?,
                // A scenario's job has no processes, so nothing holds up the other steps.
                _ => Input::Finished(id, step),
            };
            self.send(done)?;
        }
        Ok(())
    }

    fn prepare(&mut self, lease: &Lease) -> Result<(), String> {
        for (vendor, mut devices) in self.devices_by_vendor(lease) {
            devices.retain(|device| device.steps.prepare);
            if !devices.is_empty() {
                let (vendor, options) =
                    (&mut self.vendors[vendor].discoverer, &lease.request.options);
                let step = trace::Step::call("prepare", &devices);
                self.trace.step(step, || vendor.prepare(&devices, true, options))?;
            }
        }
        Ok(())
    }

    /// A shared device is cleaned after its last lease.
    fn clean_up(&mut self, lease: &Lease) -> anyhow::Result<()> {
        for (vendor, mut devices) in self.devices_by_vendor(lease) {
            let is_last = |at| self.jobs.state.ledger.holders(at).all(|id| id == lease.id);
            devices.retain(|it| {
                it.steps.clean_up && self.inventory.position(&it.id).is_some_and(is_last)
            });
            let vendor = &mut self.vendors[vendor];
            let at_once =
                if vendor.plugin.exports(Interface::LeaseCleanUp) { usize::MAX } else { 1 };
            for devices in devices.chunks(at_once) {
                let step = trace::Step::call("clean-up", devices);
                if let Err(why) =
                    self.trace.step(step, || vendor.discoverer.clean_up_lease(devices))
                {
                    devices.iter().for_each(|it| self.judges.fail_clean_up(&it.id, &why, self.now));
                }
            }
        }
        self.read_log()?;
        self.judges.check(&self.inventory, Round::Extra, self.now);
        Ok(())
    }
}
