//! The kinds of thing that the history tells of.

use crate::words::words;

words! {
    EventKind {
        /// A device's condition changed, or its plugin has something to tell.
        Health = "health",
        /// A device appeared or vanished.
        Device = "device",
        Lease = "lease",
        Plugin = "plugin",
        /// The configuration was reloaded, or refused.
        Config = "config",
        /// A drain, a cleared fault, or maintenance.
        Operator = "operator",
    }
}
