//! What a fault costs a device, and until when.

use hostler_sdk::health::{Remedy, Verdict};

/// From mildest to gravest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    #[default]
    Ignore,
    Degrade,
    DegradeUntilReset,
    Withhold,
    Reset,
    Repair,
}

impl Action {
    pub const ALL: [Self; 6] = [
        Self::Ignore,
        Self::Degrade,
        Self::DegradeUntilReset,
        Self::Withhold,
        Self::Reset,
        Self::Repair,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Self::Ignore => "ignore",
            Self::Degrade => "degrade",
            Self::DegradeUntilReset => "degrade-until-reset",
            Self::Withhold => "withhold",
            Self::Reset => "reset",
            Self::Repair => "repair",
        }
    }

    pub fn parse(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|action| action.word() == word)
    }

    /// Whether it takes more than time to end.
    pub fn lasts(self) -> bool {
        matches!(self, Self::DegradeUntilReset | Self::Reset | Self::Repair)
    }

    pub fn verdict(self, reason: &str) -> Option<Verdict> {
        Some(match self {
            Self::Ignore => return None,
            Self::Degrade => Verdict::degraded(reason, Remedy::Time),
            Self::DegradeUntilReset => Verdict::degraded(reason, Remedy::Reset),
            Self::Withhold => Verdict::unhealthy(reason, Remedy::Time),
            Self::Reset => Verdict::unhealthy(reason, Remedy::Reset),
            Self::Repair => Verdict::unhealthy(reason, Remedy::Repair),
        })
    }
}

/// Something that is wrong with a device now.
pub struct Finding {
    pub action: Action,
    pub reason: String,
    /// The attribute of the snapshot that shows it, and must show that it is gone.
    pub evidence: Option<&'static str>,
}

impl Finding {
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        Self { action, reason: reason.into(), evidence: None }
    }
}
