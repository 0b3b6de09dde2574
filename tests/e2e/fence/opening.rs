//! Opening the fence to one user, with the test in the daemon's place.

use std::collections::{BTreeMap, BTreeSet};

use hostler_core::{DeviceNumber, Uptime};
use hostler_linux::{Feature, Fence, Isolator, Version};

use crate::rig::*;

fn numbers(minors: &[u32]) -> BTreeSet<DeviceNumber> {
    minors.iter().map(|&minor| DeviceNumber { major: 60, minor }).collect()
}

#[test]
fn fence_is_open_to_a_user_for_the_given_nodes_alone() {
    on(V2, |rig| {
        let nodes = [0, 1, 2].map(|minor| {
            let node = rig.path(&format!("node{minor}"));
            make_node(&node, 60, minor);
            node
        });
        let old = [Feature::AncestorCgroupId, Feature::CurrentProcess, Feature::PinnedLinks];
        let disabled = if rig.kernel == Kernel::OldV2 { &old[..] } else { &[] };
        let token = format!("{:07x}{}", std::process::id(), disabled.len());
        let start = || Isolator::probe(Version::V2, &token, disabled).unwrap();
        let (alice, bob) = (rig.login(Some(ALICE)), rig.login(Some(BOB)));
        let opened = || (alice.opens(&nodes), bob.opens(&nodes));

        let isolator = start();
        isolator.guard(&numbers(&[0, 1, 2])).unwrap();
        isolator.open_fence(&[(ALICE, numbers(&[0, 1]))].into()).unwrap();
        let mut fence = Fence::plan(&isolator, &[rig.arena().name.clone()], true).unwrap();
        fence.put_up(&BTreeSet::new(), &[]).unwrap();
        assert_eq!(opened(), (vec![0, 1], vec![]));
        let denied = fence.denials(Uptime(Default::default())).unwrap();
        let of_alice = denied.iter().filter(|denial| denial.uid == ALICE);
        assert_eq!(BTreeSet::from_iter(of_alice.map(|denial| denial.node)), numbers(&[2]));

        drop((isolator, fence));
        let isolator = start();
        isolator.retain(std::iter::empty()).unwrap();
        assert_eq!(opened(), (vec![0, 1], vec![]));
        isolator.open_fence(&[(ALICE, numbers(&[0])), (BOB, numbers(&[1]))].into()).unwrap();
        assert_eq!(opened(), (vec![0], vec![1]));
        isolator.open_fence(&BTreeMap::new()).unwrap();
        assert_eq!(opened(), (NONE.into(), NONE.into()));
    });
}
