//! Calls to a plugin's `discovery` interface.

use hostler_core::{Device, Findings, Options};

use crate::imports::Reach;
use crate::instance::Instance;
use crate::status::Role;
use crate::wit::{self, discovery, lease_clean_up};
use crate::{CallError, Hardware, Needs, Omissions, Plugin, answers, shortage};

/// Asks a plugin about hardware. Its calls block, so use it on a thread outside any tokio runtime.
pub struct Discoverer {
    instance: Instance<discovery::Guest>,
    lease_cleaner: Option<Instance<lease_clean_up::Guest>>,
    hardware: Hardware,
    omissions: Omissions,
}

/// Asks a plugin what a job needs. Its calls never wait, so they may be made from async code.
pub struct Environment(Instance<discovery::Guest>);

/// Asks a plugin which processes use a device. It has an instance of its own, so that it never waits
/// for a discovery or a step. Its calls block, like a [`Discoverer`]'s.
pub struct ProcessLister(Instance<discovery::Guest>);

impl Plugin {
    pub fn discoverer(&self, hardware: Hardware) -> Option<Discoverer> {
        let instance = Instance::new(self, Role::Discovery, Some(hardware.clone()))?;
        let lease_cleaner = Instance::new(self, Role::LeaseCleanUp, Some(hardware.clone()));
        Some(Discoverer { instance, lease_cleaner, hardware, omissions: Omissions::default() })
    }

    pub fn environment(&self) -> Option<Environment> {
        Instance::new(self, Role::Environment, None).map(Environment)
    }

    pub fn process_lister(&self, hardware: Hardware) -> Option<ProcessLister> {
        Instance::new(self, Role::Processes, Some(hardware)).map(ProcessLister)
    }
}

impl ProcessLister {
    /// As [`Discoverer::processes`].
    pub fn processes(&mut self, device: &Device) -> Result<Option<Vec<u32>>, CallError> {
        self.0.processes(device)
    }
}

impl Instance<discovery::Guest> {
    fn processes(&mut self, device: &Device) -> Result<Option<Vec<u32>>, CallError> {
        let device = wit::device(device);
        self.call(
            "processes",
            self.limits().hardware_call(),
            async |store, guest| guest.call_processes(store, &device).await,
            |answer, _| {
                shortage::check()?;
                Ok(answer.map(answers::processes).transpose()?)
            },
        )
    }
}

impl Discoverer {
    /// What the checks removed from the last answer of [`discover`](Self::discover).
    pub fn omissions(&self) -> &Omissions {
        &self.omissions
    }

    /// Whether [`discover`](Self::discover) would find nothing, without running the plugin.
    pub fn is_idle(&self) -> bool {
        self.instance.plugin.is_idle_on(&self.hardware)
    }

    pub fn discover(&mut self) -> Result<Findings, CallError> {
        let plugin = self.instance.plugin.clone();
        if plugin.is_idle_on(&self.hardware) {
            return Ok(Findings::default());
        }
        self.instance.call(
            "discover",
            self.instance.limits().hardware_call(),
            async |store, guest| guest.call_discover(store).await,
            |answer, warning| {
                let name = &plugin.manifest().name;
                let checked =
                    answers::findings(answer, name, &plugin.profile().grant, &self.hardware)?;
                shortage::check()?;
                *warning = checked.flaw.or(warning.take());
                self.omissions = checked.omissions;
                Ok(checked.findings)
            },
        )
    }

    /// The processes that compute on a device, or `None` if its driver cannot say.
    pub fn processes(&mut self, device: &Device) -> Result<Option<Vec<u32>>, CallError> {
        self.instance.processes(device)
    }

    /// Readies devices for a job.
    pub fn prepare(
        &mut self,
        devices: &[Device],
        isolated: bool,
        options: &Options,
    ) -> Result<(), CallError> {
        let shown = devices.iter().map(wit::device).collect();
        let options = wit::options(options);
        let job = discovery::Job { devices: shown, isolated, in_container: false, options };
        self.instance.step(
            "prepare",
            Reach::Device,
            devices,
            async |store, guest| guest.call_prepare(store, &job).await,
            |(), _| Ok(()),
        )
    }

    /// Removes what a job left on all of these devices, and stops at the first error. A plugin that
    /// exports `lease-clean-up` gets them in one call.
    pub fn clean_up_lease(&mut self, devices: &[Device]) -> Result<(), CallError> {
        let Some(cleaner) = &mut self.lease_cleaner else {
            return devices.iter().try_for_each(|device| self.clean_up(device));
        };
        let shown = Vec::from_iter(devices.iter().map(wit::device));
        cleaner.step(
            "clean-up",
            Reach::Device,
            devices,
            async |store, guest| guest.call_clean_up(store, &shown).await,
            |(), _| Ok(()),
        )
    }

    /// Removes what a job left on a device.
    pub fn clean_up(&mut self, device: &Device) -> Result<(), CallError> {
        let shown = wit::device(device);
        self.instance.step(
            "clean-up",
            Reach::Device,
            std::slice::from_ref(device),
            async |store, guest| guest.call_clean_up(store, &shown).await,
            |(), _| Ok(()),
        )
    }
}

impl Environment {
    /// The variables of a job that has these of the plugin's devices. `None` removes one.
    pub fn variables(
        &mut self,
        devices: &[&Device],
        isolated: bool,
        options: &Options,
    ) -> Result<Vec<(String, Option<String>)>, CallError> {
        self.ask(devices, isolated, false, options).map(|needs| needs.variables)
    }

    /// What a container needs, if it is passed the nodes of these devices and of no others.
    pub fn for_container(
        &mut self,
        devices: &[&Device],
        options: &Options,
    ) -> Result<Needs, CallError> {
        self.ask(devices, true, true, options)
    }

    fn ask(
        &mut self,
        devices: &[&Device],
        isolated: bool,
        in_container: bool,
        options: &Options,
    ) -> Result<Needs, CallError> {
        let plugin = self.0.plugin.clone();
        // Copying the devices in is on the plugin's clock.
        let budget = self.0.limits().inline_call().scaled(1 + devices.len() as u32 / 64);
        let devices = devices.iter().copied().map(wit::device).collect();
        let job =
            discovery::Job { devices, isolated, in_container, options: wit::options(options) };
        self.0.call(
            "environment",
            budget,
            async |store, guest| guest.call_environment(store, &job).await,
            |answer, _| Ok(answers::needs(answer, &plugin.profile().grant)?),
        )
    }
}
