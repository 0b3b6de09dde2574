//! Calls to a plugin's `admission` interface.

use hostler_core::{Application, Decision, Facts, FactsWanted, Portion};

use crate::imports::{Briefing, local_time, requester};
use crate::instance::{Instance, START};
use crate::status::Role;
use crate::wit::admission;
use crate::wit::types::{Attribute, Value};
use crate::{CallError, Plugin, answers};

/// Asks a plugin about requests. Its calls never wait, so they may be made from async code.
pub struct Admitter {
    instance: Instance<admission::Guest>,
    briefing: Briefing,
}

impl Plugin {
    pub fn admitter(&self) -> Option<Admitter> {
        let instance = Instance::new(self, Role::Admission, None)?;
        Some(Admitter { instance, briefing: Briefing::new(self.linked(false).ok()) })
    }
}

impl Admitter {
    pub fn wanted(&self) -> FactsWanted {
        self.briefing.wanted
    }

    /// Starts the plugin if it is not running, so that the next request does not pay for that.
    pub fn warm(&mut self) -> Result<(), CallError> {
        if self.instance.is_live() {
            return Ok(());
        }
        let budget = self.instance.limits().inline_call();
        self.instance.call(START, budget, async |_, _| Ok(Ok(())), |(), _| Ok(()))
    }

    pub fn admit(
        &mut self,
        application: &Application,
        facts: Facts,
    ) -> Result<Decision, CallError> {
        self.briefing.show(facts);
        let budget = self.instance.limits().inline_call().scaled(1 + self.briefing.extra_budgets());
        let request = request(application);
        self.instance.call(
            "admit",
            budget,
            async |store, guest| {
                self.briefing.lend(store);
                guest.call_admit(store, &request).await
            },
            |answer, _| Ok(answers::decision(answer)?),
        )
    }
}

fn request(application: &Application) -> admission::Request {
    let Application { kind, admin, starts, request, ruled_out, jobs, .. } = application;
    let part = request.part.map(|part| match part {
        Portion::Share(share) => ("share", share.0),
        Portion::Memory(bytes) => ("memory", bytes),
    });
    let numbers = part.into_iter().chain((*jobs > 1).then_some(("jobs", u64::from(*jobs))));
    let attribute = |(name, number): (&str, u64)| Attribute {
        name: name.into(),
        value: Value::Integer(number.try_into().unwrap_or(i64::MAX)),
    };
    let want =
        |(resource, &count): (&String, &u32)| admission::Want { resource: resource.clone(), count };
    admission::Request {
        kind: kind.word().into(),
        requester: requester(&application.requester),
        admin: *admin,
        starts: local_time(*starts),
        wants: request.resources.iter().map(want).collect(),
        devices: request.devices.iter().map(|id| id.as_str().into()).collect(),
        ruled_out: ruled_out.iter().map(|&at| at as u32).collect(),
        attributes: numbers.map(attribute).collect(),
    }
}
