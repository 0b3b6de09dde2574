//! The kernel features that Hostler can do without.

use serde::{Deserialize, Serialize};

/// Something that not every kernel offers. Each is probed, and can be turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    AncestorCgroupId,
    CgroupKill,
    CurrentProcess,
    PeerPidfd,
    PidfdExit,
    PinnedLinks,
    ProcessEvents,
    ZombieExit,
}
