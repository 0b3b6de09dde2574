//! Checks a component's exports against `wit/`, without running anything.
//!
//! The generated bindings compare types only once an instance runs, which would make a plugin
//! that was built from other interfaces look as if it crashed.

use wasmtime::component::types::ComponentItem;
use wasmtime::component::{ComponentNamedList, Lift, Lower};
use wasmtime::format_err;

use crate::Interface;
use crate::imports::Linked;
use crate::wit::types::{Device, Topology};
use crate::wit::{VERSION, discovery, health, ordering, placement};

type Answer<T> = (Result<T, String>,);

pub(crate) fn check(linked: &Linked, interface: Interface) -> wasmtime::Result<()> {
    let export = Export { linked, interface };
    match interface {
        Interface::Discovery => {
            use discovery::{Findings, Job, Needs};
            export.has::<(), Answer<Findings>>("discover")?;
            export.has::<(Job,), Answer<Needs>>("environment")?;
            export.has::<(Device,), Answer<Option<Vec<u32>>>>("processes")?;
            export.has::<(Job,), Answer<()>>("prepare")?;
            export.has::<(Device,), Answer<()>>("clean-up")
        }
        Interface::Health => {
            use health::{Occasion, Report, Verdict};
            export.has::<(Device, Occasion, Option<Verdict>, Vec<u8>), Answer<Report>>("check")
        }
        Interface::Recovery => {
            use crate::wit::recovery::Plan;
            use crate::wit::types::Attribute;
            export.has::<(Device, Vec<Device>), Answer<Option<Plan>>>("plan-reset")?;
            export.has::<(Vec<Device>, Vec<Attribute>), Answer<()>>("reset")
        }
        Interface::LeaseCleanUp => export.has::<(Vec<Device>,), Answer<()>>("clean-up"),
        Interface::Partitioning => {
            use crate::wit::partitioning::Card;
            export.has::<(Device,), Answer<Option<Card>>>("describe")?;
            export.has::<(Device, bool), Answer<()>>("set-split")?;
            export.has::<(Device, String, u32), Answer<()>>("create")?;
            export.has::<(Device, String, u32), Answer<()>>("remove")
        }
        Interface::Placement => {
            export.has::<(Topology,), ()>("set-topology")?;
            export.has::<(placement::Request,), Answer<placement::Choice>>("place")
        }
        Interface::Admission => {
            use crate::wit::admission::{Decision, Request};
            export.has::<(Request,), Answer<Decision>>("admit")
        }
        Interface::Ordering => {
            export.has::<(ordering::Situation,), Answer<Vec<ordering::Turn>>>("order")
        }
    }
}

struct Export<'a> {
    linked: &'a Linked,
    interface: Interface,
}

impl Export<'_> {
    fn has<Params, Results>(&self, name: &str) -> wasmtime::Result<()>
    where
        Params: ComponentNamedList + Lower,
        Results: ComponentNamedList + Lift,
    {
        let Self { linked, interface } = self;
        let component = linked.component();
        let instance =
            component.get_export_index(None, format!("hostler:plugin/{interface}@{VERSION}"));
        match instance.and_then(|instance| component.get_export(Some(&instance), name)) {
            Some((ComponentItem::ComponentFunc(function), _)) => function
                .typecheck::<Params, Results>(&linked.instance_type())
                .map_err(|why| format_err!("its function `{name}` has another type: {why:#}")),
            _ => Err(format_err!("its {interface} has no function `{name}`")),
        }
    }
}
