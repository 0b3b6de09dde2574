//! A plugin that misuses the import `mig`.

use std::time::Duration;

use hostler_core::Options;
use hostler_core::partitions::{Site, Step};
use hostler_linux::nvml::mig::{Action, Layout};

use super::*;
use crate::{Fault, LimitExceeded, LoadError};

const SPLITTER: &[u8] = include_bytes!("../../../../tests/plugins/dist/splitter.wasm");
const CHANGES: [&str; 5] = ["set-mode", "create", "fill", "empty", "destroy"];

/// A driver that notes what it is asked, and how long it is given.
#[derive(Default)]
struct Driver(Arc<Mutex<Vec<(Action, Duration)>>>);

impl Driver {
    fn hardware(&self) -> Hardware {
        let asked = Arc::clone(&self.0);
        let mig = move |_: &str, action, timeout| {
            asked.lock().unwrap().push((action, timeout));
            Ok(Layout::default())
        };
        Hardware { mig: Some(Arc::new(mig)), ..Machine::new().real() }
    }

    fn asked(&self) -> Vec<Action> {
        self.0.lock().unwrap().iter().map(|(action, _)| *action).collect()
    }

    /// A step on GPU-0. The plugin always fails, and gives the host's answer as its reason.
    fn step(&self, plugin: &Plugin) -> Fault {
        let create = Step::Create(Site { profile: "any".into(), start: 0 });
        plugin.partitioner(self.hardware()).unwrap().step(&gpu(0), &create).unwrap_err().fault
    }
}

fn splitter(act: &str, more: &str) -> Plugin {
    let config = format!("grant = ['mig']\n[settings]\nact = '{act}'\n{more}");
    load(dropped_in(SPLITTER).unwrap(), &config)
}

#[track_caller]
fn assert_denied(fault: Fault, why: &str) {
    let text = fault.to_string();
    assert!(text.contains("Denied") && text.contains(why), "{text}");
}

#[test]
fn grant_of_nvml_is_no_grant_of_mig() {
    let source = dropped_in(SPLITTER).unwrap();
    let refusal = crate::grant::Grant::from_operator(source.manifest(), &["nvml".into()]);
    assert!(matches!(refusal, Err(LoadError::NotGranted { missing, .. }) if missing == ["mig"]));

    let unasked = replaced(SPLITTER, "mig = true", "nvml= true");
    let driver = Driver::default();
    for act in ["read", "set-mode"] {
        let config = format!("grant = ['nvml', 'mig']\nsettings.act = '{act}'");
        assert_denied(
            driver.step(&load(dropped_in(&unasked).unwrap(), &config)),
            "not been granted",
        );
    }
    assert_eq!(driver.asked(), []);
}

#[test]
fn change_reaches_the_driver_only_from_a_step_that_has_the_whole_card() {
    for act in CHANGES {
        let (driver, plugin) = (Driver::default(), splitter(act, ""));
        let mut discoverer = plugin.discoverer(driver.hardware()).unwrap();
        let mut partitioner = plugin.partitioner(driver.hardware()).unwrap();
        assert_denied(discoverer.discover().unwrap_err().fault, "only a step");
        assert_denied(discoverer.clean_up(&gpu(0)).unwrap_err().fault, "clean-up may not change");
        let variables = plugin.environment().unwrap().variables(&[], true, &Options::new());
        assert_denied(variables.unwrap_err().fault, "a request waits");
        assert_denied(driver.step(&splitter(act, "gpu = 'GPU-1'")), "not one of this step");
        assert_eq!(driver.asked(), []);

        let remove = Step::Remove(Site { profile: "any".into(), start: 0 });
        assert_eq!(partitioner.step(&gpu(0), &remove).unwrap_err().fault.to_string(), "Ok(())");
        assert_denied(partitioner.describe(&gpu(0)).unwrap_err().fault, "only a step");
        assert_eq!(driver.asked().len(), 1);
    }
}

#[test]
fn reading_needs_no_step_and_waits_no_longer_than_the_call_may_take() {
    let (driver, plugin) = (Driver::default(), splitter("read", "[limits]\nwall-ms = 5000"));
    assert_eq!(discover(&plugin, driver.hardware()).unwrap_err().fault.to_string(), "Ok(())");
    let [(Action::Read, timeout)] = driver.0.lock().unwrap()[..] else { panic!("not one read") };
    assert!(timeout <= Duration::from_secs(5));
}

#[test]
fn endless_calls_are_stopped() {
    let driver = Driver::default();
    assert_denied(driver.step(&splitter("flood", "")), "32 times");
    assert_eq!(driver.asked().len(), 32);
    let fault = driver.step(&splitter("read-forever", "[limits]\nstep-ms = 100"));
    assert!(matches!(fault, Fault::Limit(LimitExceeded::Deadline(_))), "{fault}");
}

#[test]
fn trap_after_a_change_fails_only_that_step() {
    let driver = Driver::default();
    assert!(matches!(driver.step(&splitter("trap", "")), Fault::Crashed(_)));
    assert_eq!(driver.asked(), [Action::SetMode(true)]);
}

#[test]
fn name_of_a_gpu_reaches_the_operator_short_and_as_text() {
    let (driver, plugin) = (Driver::default(), splitter("long-name", ""));
    assert_denied(driver.step(&plugin), "not one of this step");
    let status = plugin.status().error.unwrap();
    assert!(status.contains("it was denied permission to turn MIG mode on"), "{status}");
    assert!(status.len() < 4000 && !status.contains('\x1b'), "{status}");
}
