//! Keeps the fence as the configuration wants it.

use hostler_linux::{Fence, Isolator, Version};

use crate::config::{Config, FenceMode, Mistake, Source};
use crate::node::Node;
use crate::store::Store;
use crate::{Error, accounts, upkeep};

/// Puts the fence where the configuration wants it, and lifts it from anywhere else.
pub fn put_up(config: &Config, store: &Store, isolator: &Isolator) -> Result<Option<Fence>, Error> {
    let wanted = if config.fence.mode == FenceMode::Off { &[][..] } else { &config.fence.cgroups };
    let earlier = store.fences()?;
    if wanted.is_empty() && earlier.is_empty() {
        return Ok(None);
    }
    if wanted.is_empty() && isolator.version() != Ok(Version::V2) {
        return Err(Error::Unusable(format!(
            "the fence is still on {}, and would deny every job there\n  \
             help: start the daemon once as root on cgroup v2, with fence.mode = \"off\"",
            hostler_core::and_list(earlier)
        )));
    }
    let exempt = config.fence.exempt_users.iter().filter_map(|name| accounts::uid_of(name));
    let mut fence = Fence::new(isolator, wanted, &exempt.collect())?;
    store.set_fences(&[&earlier, wanted].concat())?;
    upkeep::mend(&mut fence);
    fence.lift_others(&earlier)?;
    store.set_fences(wanted)?;
    Ok((!wanted.is_empty()).then_some(fence))
}

/// Follows a new configuration. It may block.
pub fn change(node: &Node, config: &Config) -> Result<(), Error> {
    if config.fence != node.config().fence {
        let store = node.second_store();
        let mut fence = node.fence();
        *fence = put_up(config, &store, &node.isolator)?;
    }
    Ok(())
}

pub fn blame(source: &Source, error: Error) -> Error {
    source.blame(Mistake::at(&["fence", "mode"], error))
}
