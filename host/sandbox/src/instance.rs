//! The one way into a plugin. Every limit is applied here, to its start functions too.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use hostler_core::Device;
use wasmtime::component::Instance as WasmInstance;
use wasmtime::{Result, Store, Trap, UpdateDeadline};

use crate::imports::{Linked, Log, Reach, State, Step};
use crate::limits::{self, Budget, Time};
use crate::status::Role;
use crate::text::sanitised;
use crate::{CallError, Fault, Hardware, Interface, LimitExceeded, Limits, Plugin, shortage, wit};

/// How many times the budget of a call a plugin gets for starting.
pub(crate) const START_FACTOR: u32 = 10;
pub(crate) const START: &str = "start";
pub(crate) const SET_TOPOLOGY: &str = "set-topology";

/// These calls only prepare for another, so their success does not reset the count of failures.
const PREPARATORY: [&str; 2] = [START, SET_TOPOLOGY];

/// The functions of one exported interface.
pub(crate) trait Exports: Sized {
    const INTERFACE: Interface;

    fn bind(linked: &Linked, store: &mut Store<State>, to: &WasmInstance) -> Result<Self>;
}

macro_rules! exports {
    ($($module:ident => $interface:ident),*) => {$(
        impl Exports for wit::$module::Guest {
            const INTERFACE: Interface = Interface::$interface;

            fn bind(linked: &Linked, store: &mut Store<State>, to: &WasmInstance) -> Result<Self> {
                wit::$module::GuestIndices::new(linked)?.load(store, to)
            }
        }
    )*};
}

exports!(admission => Admission);
exports!(discovery => Discovery, health => Health, ordering => Ordering, placement => Placement);
exports!(recovery => Recovery, lease_clean_up => LeaseCleanUp);
exports!(partitioning => Partitioning);

/// An instance starts at its first call, and again after a failure has discarded it.
pub(crate) struct Instance<E> {
    pub plugin: Plugin,
    role: Role,
    /// Without it, every import that looks at hardware is denied.
    hardware: Option<Hardware>,
    /// It outlives the store, so that a crash does not reset the logging budget.
    log: Log,
    live: Option<(Store<State>, E)>,
}

impl<E: Exports> Instance<E> {
    /// Returns `None` if the plugin does not export the interface.
    pub fn new(plugin: &Plugin, role: Role, hardware: Option<Hardware>) -> Option<Self> {
        let (plugin, log) = (plugin.clone(), Log::new(&plugin.manifest().name));
        plugin.exports(E::INTERFACE).then_some(Self { plugin, role, hardware, log, live: None })
    }

    pub fn limits(&self) -> &Limits {
        &self.plugin.config().limits
    }

    /// Whether the instance still has the state that the last call left.
    pub fn is_live(&self) -> bool {
        self.live.is_some()
    }

    /// Runs a function, and passes its answer through `check`, which may leave a warning about
    /// an answer that it accepts.
    pub fn call<Answer, Checked>(
        &mut self,
        function: &'static str,
        budget: Budget,
        run: impl AsyncFnOnce(&mut Store<State>, &E) -> Result<Result<Answer, String>>,
        check: impl FnOnce(Answer, &mut Option<String>) -> Result<Checked, Fault>,
    ) -> Result<Checked, CallError> {
        let plugin = self.plugin.clone();
        let error = |fault| CallError { plugin: plugin.manifest().name.clone(), function, fault };
        let linked = plugin
            .linked(self.hardware.is_some())
            .inspect_err(|fault| plugin.tracker().set_error(function, Some(fault.to_string())));
        let (linked, began) = (linked.map_err(error)?, Instant::now());
        plugin.tracker().check_quarantine(self.role, began).map_err(error)?;

        shortage::reset();
        let ticking = plugin.ticker().tick();
        let outcome = run_to_end(budget.time, self.enter(linked, budget, run));
        drop(ticking);

        let mut warning = self.live.as_mut().and_then(|(store, _)| store.data_mut().denied.take());
        warning.iter().for_each(|denied| plugin.tracker().deny(denied));
        let outcome =
            outcome.and_then(|answer| match answer.map_err(|trap| self.explain(&trap))? {
                Ok(answer) => check(answer, &mut warning),
                Err(reported) => Err(Fault::Reported(sanitised(&reported))),
            });
        let outcome = outcome.map_err(|fault| match fault {
            Fault::Reported(_) | Fault::Violation(_) => shortage::check().err().unwrap_or(fault),
            fault => fault,
        });
        self.log.flush();
        plugin.tracker().count(function, began.elapsed(), outcome.is_err());

        match &outcome {
            Ok(_) if PREPARATORY.contains(&function) => {}
            Ok(_) | Err(Fault::Reported(_)) => plugin.tracker().reset_failures(self.role),
            // What it has kept in memory may rest on a read that failed.
            Err(Fault::Shortage(_)) => self.live = None,
            Err(fault) => {
                self.live = None;
                plugin.tracker().record_failure(self.role, fault, Instant::now());
            }
        }
        let warning = match (&outcome, warning) {
            (Err(fault), Some(denied)) => Some(format!("{fault} ({denied})")),
            (Err(fault), None) => Some(fault.to_string()),
            (Ok(_), warning) => warning.or_else(|| self.log.overflow()),
        };
        plugin.tracker().set_error(function, warning);
        outcome.map_err(error)
    }

    /// As [`call`](Self::call), for a function that may change `devices`.
    pub fn step<Answer, Checked>(
        &mut self,
        function: &'static str,
        reach: Reach,
        devices: &[Device],
        run: impl AsyncFnOnce(&mut Store<State>, &E) -> Result<Result<Answer, String>>,
        check: impl FnOnce(Answer, &mut Option<String>) -> Result<Checked, Fault>,
    ) -> Result<Checked, CallError> {
        let step = Step::new(function, reach, devices, self.plugin.action_log());
        // A call that is given up never gets to end its step, but its store is discarded.
        let run = async |store: &mut Store<State>, exports: &E| {
            store.data_mut().step = Some(step);
            let answer = run(store, exports).await;
            store.data_mut().step = None;
            answer
        };
        self.call(function, self.limits().step_call(), run, check)
    }

    async fn enter<T>(
        &mut self,
        linked: &Linked,
        budget: Budget,
        run: impl AsyncFnOnce(&mut Store<State>, &E) -> Result<T>,
    ) -> Result<T> {
        let (store, exports) = match self.live.take() {
            Some(live) => self.live.insert(live),
            None => {
                let live = self.start(linked, budget.scaled(START_FACTOR)).await?;
                self.live.insert(live)
            }
        };
        begin_call(store, budget);
        let answer = run(store, exports).await?;
        // WASI calls are counted where they cannot be refused.
        store.data().meter.check_host_calls()?;
        Ok(answer)
    }

    async fn start(&self, linked: &Linked, budget: Budget) -> Result<(Store<State>, E)> {
        let state =
            State::new(self.plugin.profile(), self.hardware.clone(), self.log.clone(), budget);
        let mut store = Store::new(linked.engine(), state);
        store.limiter(|state| &mut state.meter);
        store.set_max_component_handles(limits::HANDLES);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().meter.check()?;
            Ok(UpdateDeadline::Continue(1))
        });
        begin_call(&mut store, budget);
        let instance = linked.instantiate_async(&mut store).await?;
        let exports = E::bind(linked, &mut store, &instance)?;
        Ok((store, exports))
    }

    fn explain(&self, error: &wasmtime::Error) -> Fault {
        if let Some(&exceeded) = error.downcast_ref::<LimitExceeded>() {
            return exceeded.into();
        }
        match (error.downcast_ref::<Trap>(), self.log.last_output()) {
            (Some(Trap::StackOverflow), _) => LimitExceeded::Stack.into(),
            // A panic is a message on stderr, and then this trap.
            (Some(Trap::UnreachableCodeReached), Some(panic)) => Fault::Crashed(panic),
            _ => Fault::Crashed(sanitised(&format!("{error:#}"))),
        }
    }
}

fn begin_call(store: &mut Store<State>, budget: Budget) {
    store.data_mut().meter.begin(budget);
    store.set_hostcall_fuel(budget.bytes);
    store.set_epoch_deadline(1);
}

/// Epoch ticks stop a plugin that computes too long. This stops one that waits too long.
fn run_to_end<T>(time: Time, call: impl Future<Output = T>) -> Result<T, Fault> {
    match time {
        Time::Wall(limit) => {
            // Each call makes its own runtime, because tokio forbids dropping one inside another.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            let timed = async { tokio::time::timeout(limit, call).await };
            let outcome = runtime.map_err(Fault::Timer)?.block_on(timed);
            outcome.or(Err(LimitExceeded::Deadline(limit).into()))
        }
        // No import that such a call can reach touches tokio, so the caller's task does not matter.
        Time::Cpu(_) => match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(answer) => Ok(answer),
            Poll::Pending => Err(LimitExceeded::Slept.into()),
        },
    }
}
