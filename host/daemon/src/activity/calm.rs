//! Spares a plugin the question of who computes on a device where nothing has stirred.

use std::collections::HashMap;

use hostler_core::DeviceId;

/// It is asked at least once in this many rounds.
const ROUNDS: u32 = 12;

/// The devices whose list was empty: the memory in use then, and the rounds since.
#[derive(Default)]
pub struct Calm(HashMap<DeviceId, (u64, u32)>);

impl Calm {
    /// Whether a device that rests with this much memory in use is still empty. No process starts
    /// to compute without taking memory.
    pub fn lasts(&mut self, device: &DeviceId, resting: Option<u64>) -> bool {
        self.0.get_mut(device).is_some_and(|(memory, rounds)| {
            *rounds += 1;
            resting == Some(*memory) && *rounds < ROUNDS
        })
    }

    /// After the plugin was asked. `resting` is `None` unless it listed nobody.
    pub fn note(&mut self, device: &DeviceId, resting: Option<u64>) {
        match resting {
            Some(memory) => self.0.insert(device.clone(), (memory, 0)),
            None => self.0.remove(device),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calm_ends_when_memory_moves_and_in_any_case_after_a_while() {
        let (mut calm, device) = (Calm::default(), "a".parse().unwrap());
        assert!(!calm.lasts(&device, Some(7)));
        calm.note(&device, Some(7));
        assert_eq!(
            [Some(7), Some(8), None].map(|now| calm.lasts(&device, now)),
            [true, false, false]
        );
        calm.note(&device, Some(7));
        assert_eq!((0..100).take_while(|_| calm.lasts(&device, Some(7))).count(), 11);
    }
}
