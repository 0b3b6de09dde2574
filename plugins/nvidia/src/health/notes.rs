//! What is kept about a device from one check to the next, as lines of words.

use hostler_sdk::health::Occasion;

use super::ecc::Corrected;
use super::nvlinks::Wiring;
use super::readings::Answers;
use super::{Action, Fault};

/// Reports of one fault from one source that are this close are one history entry.
const BURST: u64 = 5_000_000;
/// The kernel log's clock drifts from the events' by minutes over a long uptime.
const DRIFT: u64 = 600_000_000;
/// These keep the whole within the host's 4 KiB.
const MOST_STANDING: usize = 16;
const MOST_HEARD: usize = 12;

/// It ends with a reboot, or when Hostler resets the GPU or is told of a reset.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epoch {
    boot: u64,
    maintenances: u32,
}

#[derive(Clone, Copy)]
pub enum Source {
    Log,
    Event,
}

/// How Hostler came to know of a fault.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    /// From an NVML event alone.
    Event,
    /// From a log line. It has the line's time until the next timed check.
    Logged(Option<u64>),
    /// From a line that was logged while nobody was checking, so a reset may have followed unseen.
    Replayed,
}

/// A reported fault that only a reset or a repair ends.
pub struct Standing {
    pub fault: Fault,
    /// Before the operator's settings, which may change while it stands.
    pub default: Action,
    pub epoch: Epoch,
    pub arrival: Arrival,
    /// The driver has started the GPU afresh since.
    pub restarted: bool,
    /// A bit for each sign that only a reset removes, and that a check has seen since.
    pub signs: u8,
}

/// The lasting fault that the host holds.
pub struct Held {
    pub action: Action,
    pub evidence: Option<String>,
    pub epoch: Epoch,
}

#[derive(Default)]
pub struct Notes {
    boot: u64,
    /// The device has had no timed check in this boot, so its log lines are from before the start.
    pub replaying: bool,
    /// The GPU was in persistence mode at the last timed check.
    pub persistent: bool,
    pub standing: Vec<Standing>,
    /// When each source last told of a fault, by the fault's key.
    heard: Vec<(String, [Option<u64>; 2])>,
    /// The uncorrectable errors that have been accounted for.
    pub ecc_count: Option<i64>,
    pub ecc_fault: Option<Epoch>,
    pub throttled_since: Option<u64>,
    pub held: Option<Held>,
    pub corrected: Option<Corrected>,
    pub answers: Answers,
    pub wiring: Wiring,
}

impl Epoch {
    pub fn is_in_boot_of(self, other: Self) -> bool {
        self.boot == other.boot
    }

    pub fn of(occasion: &Occasion) -> Self {
        // FNV-1a, since a boot's id may be any text.
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self {
            boot: occasion.boot.bytes().fold(0xcbf2_9ce4_8422_2325, mix),
            maintenances: occasion.maintenances,
        }
    }

    fn parse(word: &str) -> Option<Self> {
        let (boot, maintenances) = word.split_once('/')?;
        Some(Self { boot: boot.parse().ok()?, maintenances: maintenances.parse().ok()? })
    }

    fn word(self) -> String {
        format!("{}/{}", self.boot, self.maintenances)
    }
}

impl Notes {
    /// A line that another version wrote is skipped.
    pub fn read(state: &[u8], now: Epoch) -> Self {
        let mut notes = Self::default();
        for line in String::from_utf8_lossy(state).lines() {
            notes.take(&Vec::from_iter(line.split(' ')));
        }
        // Times and volatile counts start from 0 with each boot.
        if notes.boot != now.boot {
            let Self { standing, ecc_fault, held, .. } = notes;
            let (boot, ecc_count) = (now.boot, notes.ecc_count.map(|_| 0));
            let fresh = Self { boot, replaying: true, ..Self::default() };
            return Self { standing, ecc_count, ecc_fault, held, ..fresh };
        }
        notes
    }

    fn take(&mut self, words: &[&str]) -> Option<()> {
        match *words {
            ["boot", boot] => self.boot = boot.parse().ok()?,
            ["replaying"] => self.replaying = true,
            ["persistent"] => self.persistent = true,
            ["xid", fault, default, epoch, ref marks @ ..] => self.standing.push(Standing {
                fault: Fault::parse(fault)?,
                default: Action::parse(default)?,
                epoch: Epoch::parse(epoch)?,
                arrival: match marks.first() {
                    Some(&"event") => Arrival::Event,
                    Some(&"replayed") => Arrival::Replayed,
                    time => Arrival::Logged(time.and_then(|time| time.parse().ok())),
                },
                restarted: marks.contains(&"restarted"),
                signs: marks
                    .iter()
                    .find_map(|mark| mark.strip_prefix("signs=")?.parse().ok())
                    .unwrap_or(0),
            }),
            ["heard", key, log, event] => {
                self.heard.push((key.into(), [log, event].map(|time| time.parse().ok())))
            }
            ["corrected", count, since, last_storm] => {
                let (count, since) = (count.parse().ok()?, since.parse().ok()?);
                self.corrected =
                    Some(Corrected { count, since, last_storm: last_storm.parse().ok() });
            }
            ["answers", given, bad_checks] => {
                self.answers =
                    Answers { given: given.parse().ok()?, bad_checks: bad_checks.parse().ok()? };
            }
            ["ecc-count", count] => self.ecc_count = count.parse().ok(),
            ["ecc-fault", epoch] => self.ecc_fault = Epoch::parse(epoch),
            ["throttled", since] => self.throttled_since = since.parse().ok(),
            ["held", action, evidence, epoch] => {
                let evidence = (evidence != "-").then(|| evidence.into());
                self.held = Some(Held {
                    action: Action::parse(action)?,
                    evidence,
                    epoch: Epoch::parse(epoch)?,
                });
            }
            _ => self.wiring.take(words)?,
        }
        Some(())
    }

    pub fn write(&self) -> Vec<u8> {
        let mut lines = vec![format!("boot {}", self.boot)];
        let word = |time: Option<u64>| time.map_or("-".into(), |time| time.to_string());
        lines.extend(self.replaying.then(|| "replaying".into()));
        lines.extend(self.persistent.then(|| "persistent".into()));
        for Standing { fault, default, epoch, arrival, restarted, signs } in &self.standing {
            let arrival = match arrival {
                Arrival::Event => "event".into(),
                Arrival::Replayed => "replayed".into(),
                Arrival::Logged(time) => word(*time),
            };
            let (fault, default, epoch) = (fault.word(), default.word(), epoch.word());
            let restarted = if *restarted { " restarted" } else { "" };
            let signs = if *signs == 0 { String::new() } else { format!(" signs={signs}") };
            lines.push(format!("xid {fault} {default} {epoch} {arrival}{restarted}{signs}"));
        }
        for (key, times) in &self.heard {
            let [log, event] = times.map(word);
            lines.push(format!("heard {key} {log} {event}"));
        }
        if let Some(Corrected { count, since, last_storm }) = self.corrected {
            lines.push(format!("corrected {count} {since} {}", word(last_storm)));
        }
        lines.push(format!("answers {} {}", self.answers.given, self.answers.bad_checks));
        lines.extend(self.wiring.lines());
        lines.extend(self.ecc_count.map(|count| format!("ecc-count {count}")));
        lines.extend(self.ecc_fault.map(|epoch| format!("ecc-fault {}", epoch.word())));
        lines.extend(self.throttled_since.map(|since| format!("throttled {since}")));
        if let Some(Held { action, evidence, epoch }) = &self.held {
            let evidence = evidence.as_deref().unwrap_or("-");
            lines.push(format!("held {} {evidence} {}", action.word(), epoch.word()));
        }
        lines.join("\n").into_bytes()
    }

    pub fn has_heard(&self, fault: &Fault) -> bool {
        self.heard.iter().any(|(heard, _)| *heard == fault.key())
    }

    /// Whether this is news, and not more of a burst, or the other source's word for the same.
    pub fn hear(&mut self, fault: &Fault, source: Source, time: u64) -> bool {
        let key = fault.key();
        let (own, other) = (source as usize, 1 - source as usize);
        if let Some((_, times)) = self.heard.iter_mut().find(|(heard, _)| *heard == key) {
            match (times[own], times[other]) {
                (Some(last), _) if last.abs_diff(time) < BURST => return false,
                (None, Some(twin)) if twin.abs_diff(time) < DRIFT => {
                    times[own] = Some(time);
                    return false;
                }
                _ => {}
            }
        }
        let mut times = [None; 2];
        times[own] = Some(time);
        self.heard.retain(|(heard, _)| *heard != key);
        self.heard.insert(0, (key, times));
        self.heard.truncate(MOST_HEARD);
        true
    }

    /// When there are too many, the gravest stay.
    pub fn stand(&mut self, new: Standing) {
        match self.standing.iter_mut().find(|old| old.fault.key() == new.fault.key()) {
            Some(old) if old.epoch == new.epoch && !old.restarted => {
                old.default = old.default.max(new.default);
                // This report may be from after the reset that removes them.
                old.signs = 0;
                // An event that follows a replayed line shows that the fault is current.
                if new.arrival != Arrival::Event || old.arrival == Arrival::Replayed {
                    old.arrival = new.arrival;
                }
            }
            Some(old) => *old = new,
            None => self.standing.push(new),
        }
        if self.standing.len() > MOST_STANDING {
            self.standing.sort_by_key(|it| (it.restarted, std::cmp::Reverse(it.default)));
            self.standing.truncate(MOST_STANDING);
        }
    }

    pub fn hold(&mut self, action: Action, epoch: Epoch) {
        if self.held.as_ref().is_none_or(|held| held.action < action) {
            self.held = Some(Held { action, evidence: None, epoch });
        }
    }
}
