//! What is kept about a device from one check to the next, as lines of words.

use hostler_sdk::health::Occasion;

use super::Action;

/// Reports of one XID from one source that are this close are one history entry.
const BURST: u64 = 5_000_000;
/// The kernel log's clock drifts from the events' by minutes over a long uptime.
const DRIFT: u64 = 600_000_000;
/// Of each list, which keeps the whole well within the host's 4 KiB.
const MOST: usize = 24;

/// A stretch of time in which a GPU cannot have been reset, because we held it open.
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

/// An XID that only a reset or a repair ends.
pub struct Standing {
    pub code: u32,
    /// Before the operator's settings, which may change while it stands.
    pub default: Action,
    pub epoch: Epoch,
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
    pub xids: Vec<Standing>,
    /// When each source last told of an XID.
    heard: Vec<(u32, [Option<u64>; 2])>,
    /// The uncorrectable errors that have been accounted for.
    pub ecc_count: Option<i64>,
    pub ecc_fault: Option<Epoch>,
    pub throttled_since: Option<u64>,
    pub held: Option<Held>,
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
            notes.heard.clear();
            notes.throttled_since = None;
            notes.ecc_count = notes.ecc_count.map(|_| 0);
        }
        Self { boot: now.boot, ..notes }
    }

    fn take(&mut self, words: &[&str]) -> Option<()> {
        match *words {
            ["boot", boot] => self.boot = boot.parse().ok()?,
            ["xid", code, default, epoch] => self.xids.push(Standing {
                code: code.parse().ok()?,
                default: Action::parse(default)?,
                epoch: Epoch::parse(epoch)?,
            }),
            ["heard", code, log, event] => {
                self.heard.push((code.parse().ok()?, [log, event].map(|time| time.parse().ok())))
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
            _ => return None,
        }
        Some(())
    }

    pub fn write(&self) -> Vec<u8> {
        let mut lines = vec![format!("boot {}", self.boot)];
        for Standing { code, default, epoch } in &self.xids {
            lines.push(format!("xid {code} {} {}", default.word(), epoch.word()));
        }
        for (code, times) in &self.heard {
            let [log, event] = times.map(|time| time.map_or("-".into(), |time| time.to_string()));
            lines.push(format!("heard {code} {log} {event}"));
        }
        lines.extend(self.ecc_count.map(|count| format!("ecc-count {count}")));
        lines.extend(self.ecc_fault.map(|epoch| format!("ecc-fault {}", epoch.word())));
        lines.extend(self.throttled_since.map(|since| format!("throttled {since}")));
        if let Some(Held { action, evidence, epoch }) = &self.held {
            let evidence = evidence.as_deref().unwrap_or("-");
            lines.push(format!("held {} {evidence} {}", action.word(), epoch.word()));
        }
        lines.join("\n").into_bytes()
    }

    /// Whether this is news, and not more of a burst, or the other source's word for the same.
    pub fn hear(&mut self, code: u32, source: Source, time: u64) -> bool {
        let (own, other) = (source as usize, 1 - source as usize);
        if let Some((_, times)) = self.heard.iter_mut().find(|(heard, _)| *heard == code) {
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
        self.heard.retain(|(heard, _)| *heard != code);
        self.heard.insert(0, (code, times));
        self.heard.truncate(MOST);
        true
    }

    /// When there are too many, the gravest stay.
    pub fn stand(&mut self, new: Standing) {
        match self.xids.iter_mut().find(|old| old.code == new.code) {
            Some(old) if old.epoch == new.epoch => old.default = old.default.max(new.default),
            Some(old) => *old = new,
            None => self.xids.push(new),
        }
        if self.xids.len() > MOST {
            self.xids.sort_by_key(|xid| std::cmp::Reverse(xid.default));
            self.xids.truncate(MOST);
        }
    }

    pub fn hold(&mut self, action: Action, epoch: Epoch) {
        if self.held.as_ref().is_none_or(|held| held.action < action) {
            self.held = Some(Held { action, evidence: None, epoch });
        }
    }
}
