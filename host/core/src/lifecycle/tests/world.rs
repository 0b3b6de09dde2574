//! The store, the kernel and the processes. They know nothing of the ledger, and fail the test by
//! themselves.

use super::*;

#[derive(Default)]
pub struct World {
    pub store_fails: bool,
    /// One bit for each of the next writes, which fails if the bit is set.
    pub failing_writes: u32,
    pub failed_writes: u64,
    pub kernel_fails: bool,
    /// The daemon dies once it has had this many more effects on the world.
    pub effects_left: Option<u32>,
    pub stored: BTreeMap<LeaseId, Lease>,
    /// How each lease ended that has been closed.
    pub closed: BTreeMap<LeaseId, Outcome>,
    /// The steps that have been started and not finished.
    pub running: BTreeSet<(LeaseId, Step)>,
    /// The outermost leases whose processes may have a device open, or have left data on it, with
    /// their shares of it.
    pub users: BTreeMap<(LeaseId, DeviceId), u32>,
    pub statuses: BTreeMap<LeaseId, ProcessStatus>,
}

impl World {
    pub fn daemon_is_dead(&self) -> bool {
        self.effects_left == Some(0)
    }

    /// A daemon's steps die with it, and the next one enforces the grants that it finds stored.
    pub fn recover(&mut self) {
        self.running.clear();
        for lease in self.stored.clone().values().filter(|it| it.outcome.is_none()) {
            self.open(lease);
        }
    }

    /// Counts one effect, and returns whether the daemon lived to have it.
    fn takes_effect(&mut self) -> bool {
        let lives = !self.daemon_is_dead();
        self.effects_left = self.effects_left.map(|left| left.saturating_sub(1));
        lives
    }

    fn next_write_fails(&mut self) -> bool {
        let fails = self.store_fails || self.failing_writes & 1 == 1;
        self.failing_writes >>= 1;
        self.failed_writes += u64::from(fails);
        fails
    }

    fn open(&mut self, lease: &Lease) {
        for held in if lease.within.is_none() { lease.devices() } else { &[] } {
            let others =
                self.users.iter().filter(|((id, it), _)| *id != lease.id && *it == held.id);
            let used: u32 = others.map(|(_, share)| share).sum();
            assert!(used + held.share <= WHOLE, "{} is still in use: {:?}", held.id, self.users);
            if lease.was_usable() && lease.kind != NO_JOB {
                self.users.insert((lease.id, held.id.clone()), held.share);
            }
        }
    }

    fn check_shares(&self, lease: &Lease) {
        for held in lease.devices() {
            let pool = self.stored.values().filter(|it| it.within == lease.within);
            let shares = pool.flat_map(Lease::devices).filter(|it| it.id == held.id);
            let taken: u32 = shares.map(|it| it.share).sum();
            assert!(taken <= WHOLE, "{} has two owners: {:?}", held.id, self.stored);
        }
    }

    fn split(&mut self, before: &Lease, lease: &Lease, split: &Lease) {
        let parts = [lease.devices(), split.devices()].concat();
        assert!(before.devices().iter().all(|it| parts.contains(it)), "a device is lost");
        assert_eq!(before.devices().len(), parts.len());
        assert!(self.stored.insert(split.id, split.clone()).is_none());
        for held in split.devices() {
            self.users.remove(&(lease.id, held.id.clone()));
            self.users.insert((split.id, held.id.clone()), held.share);
        }
    }
}

impl Executor for World {
    fn store(&mut self, Transition { lease, change, .. }: &Transition) -> Result<(), String> {
        if !self.takes_effect() || self.next_write_fails() {
            return Err("the disk is full".into());
        }
        assert!(!self.closed.contains_key(&lease.id), "lease {} has come back", lease.id);
        if matches!(change, Change::Close(_)) {
            let has_inner = self.stored.values().any(|it| it.within == Some(lease.id));
            assert!(!has_inner, "an inner lease is left");
            self.stored.remove(&lease.id);
            self.closed.insert(lease.id, lease.outcome.unwrap());
            return Ok(());
        }
        let before = self.stored.insert(lease.id, lease.clone());
        if let Change::Split(split) = change {
            self.split(&before.unwrap(), lease, split);
        }
        self.check_shares(lease);
        Ok(())
    }

    fn enforce(&mut self, _: &Ledger, lease: &Lease) -> Result<(), String> {
        if !self.takes_effect() {
            return Ok(());
        }
        assert_eq!(self.stored.get(&lease.id), Some(lease), "it is enforced before it is stored");
        if self.kernel_fails {
            return Err("the kernel refuses".into());
        }
        self.open(lease);
        Ok(())
    }

    fn applied(&mut self, ledger: &mut Ledger, transition: &Transition, _: Option<LeaseState>) {
        // The fence follows the ledger here, and would open a device that is in no lease.
        let held = BTreeSet::from_iter(ledger.holding().flat_map(Lease::devices).map(|it| &it.id));
        let is_restoring = transition.change == Change::InMemory;
        assert!(is_restoring || self.users.keys().all(|(_, device)| held.contains(device)));
        let Lease { outcome, terms, .. } = &transition.lease;
        assert!(terms.preemptible || *outcome != Some(Outcome::Preempted), "it never agreed");
    }

    fn start(&mut self, id: LeaseId, step: Step) {
        if self.takes_effect() {
            assert!(self.running.insert((id, step)), "{step:?} of lease {id} runs twice at once");
        }
    }

    fn process_status(&self, waiter: &Lease) -> ProcessStatus {
        self.statuses.get(&waiter.id).copied().unwrap_or(ProcessStatus::Running)
    }
}
