//! The devices whose health is not judged just now, because a step may make them look broken.

use std::collections::HashMap;

use hostler_core::{Device, DeviceId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseCause {
    Cleaning,
    Resetting,
}

/// How many pauses had ended at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PauseMark(u64);

#[derive(Default)]
pub struct Pauses {
    open: Vec<(DeviceId, PauseCause)>,
    /// When each device's last pause ended.
    ended: HashMap<DeviceId, PauseMark>,
    now: PauseMark,
}

/// What is done to a card is done to its partitions.
fn with_card(device: &Device) -> impl Iterator<Item = &DeviceId> {
    [&device.id].into_iter().chain(&device.parent)
}

impl Pauses {
    pub fn cause(&self, device: &Device) -> Option<PauseCause> {
        let mut open = self.open.iter();
        open.find(|(id, _)| with_card(device).any(|own| own == id)).map(|&(_, cause)| cause)
    }

    pub(crate) fn begin(&mut self, id: &DeviceId, cause: PauseCause) {
        self.open.push((id.clone(), cause));
    }

    pub(crate) fn end(&mut self, id: &DeviceId, cause: PauseCause) {
        if let Some(at) = self.open.iter().position(|open| open.0 == *id && open.1 == cause) {
            self.open.remove(at);
            self.now.0 += 1;
            self.ended.insert(id.clone(), self.now);
        }
    }

    pub(crate) fn mark(&self) -> PauseMark {
        self.now
    }

    pub(crate) fn has_ended_since(&self, device: &Device, mark: PauseMark) -> bool {
        with_card(device).any(|id| self.ended.get(id).is_some_and(|&ended| ended > mark))
    }

    /// Whether anything that was learnt of a device since `mark` may show it in mid-step.
    pub(crate) fn overlaps(&self, device: &Device, mark: PauseMark) -> bool {
        self.cause(device).is_some() || self.has_ended_since(device, mark)
    }
}

#[cfg(test)]
mod tests {
    use super::PauseCause::Cleaning;
    use super::*;

    fn device(id: &str) -> Device {
        Device::new(id.parse().unwrap(), 0, "example.com/card", "card")
    }

    #[test]
    fn pause_covers_a_card_and_its_partitions_until_the_last_one_ends() {
        let (card, mut pauses) = (device("card"), Pauses::default());
        let part = Device { parent: Some(card.id.clone()), ..device("part") };
        (0..2).for_each(|_| pauses.begin(&card.id, Cleaning));
        pauses.end(&card.id, Cleaning);
        let causes = [&card, &part, &device("other")].map(|it| pauses.cause(it));
        assert_eq!(causes, [Some(Cleaning), Some(Cleaning), None]);
        pauses.end(&card.id, Cleaning);
        assert_eq!(pauses.cause(&part), None);
    }

    #[test]
    fn check_that_began_before_a_pause_ended_overlaps_it() {
        let (card, mut pauses) = (device("card"), Pauses::default());
        let before = pauses.mark();
        pauses.begin(&card.id, Cleaning);
        pauses.end(&card.id, Cleaning);
        assert!(pauses.overlaps(&card, before));
        assert!(!pauses.overlaps(&card, pauses.mark()));
        assert!(!pauses.overlaps(&device("other"), before));
    }
}
