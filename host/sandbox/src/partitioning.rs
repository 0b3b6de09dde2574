//! Calls to a plugin's `partitioning` interface.

use hostler_core::Device;
use hostler_core::partitions::{Card, Site, Step};

use crate::imports::Reach;
use crate::instance::Instance;
use crate::status::Role;
use crate::wit::{self, partitioning};
use crate::{CallError, Hardware, Plugin, answers, shortage};

/// Has a plugin split and join cards. Its calls block, so keep it off any async thread.
pub struct Partitioner(Instance<partitioning::Guest>);

impl Plugin {
    pub fn partitioner(&self, hardware: Hardware) -> Option<Partitioner> {
        Instance::new(self, Role::Partitioning, Some(hardware)).map(Partitioner)
    }
}

impl Partitioner {
    /// How a card can be split and how it is, or `None` if it cannot be.
    pub fn describe(&mut self, card: &Device) -> Result<Option<Card>, CallError> {
        let shown = wit::device(card);
        self.0.call(
            "describe",
            self.0.limits().hardware_call(),
            async |store, guest| guest.call_describe(store, &shown).await,
            |answer, _| {
                // A part may have been missed, because a read failed.
                shortage::check()?;
                Ok(answer.map(|answer| answers::card(answer, &card.id)).transpose()?)
            },
        )
    }

    pub fn step(&mut self, card: &Device, step: &Step) -> Result<(), CallError> {
        let shown = wit::device(card);
        let function = match step {
            Step::SetSplit(_) => "set-split",
            Step::Create(_) => "create",
            Step::Remove(_) => "remove",
        };
        self.0.step(
            function,
            Reach::Card,
            std::slice::from_ref(card),
            async |store, guest| match step {
                Step::SetSplit(split) => guest.call_set_split(store, &shown, *split).await,
                Step::Create(Site { profile, start }) => {
                    guest.call_create(store, &shown, profile, *start).await
                }
                Step::Remove(Site { profile, start }) => {
                    guest.call_remove(store, &shown, profile, *start).await
                }
            },
            |(), _| Ok(()),
        )
    }
}
