//! The ledger's leases, in a table that is cheap to copy however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Lease, LeaseId};

/// How many consecutive ids share a page.
const PAGE: u64 = 64;

type Page = BTreeMap<LeaseId, Arc<Lease>>;

/// A copy shares every page with its original. A change copies only the page that it touches.
#[derive(Clone, Debug, Default)]
pub(super) struct LeaseTable {
    pages: BTreeMap<u64, Arc<Page>>,
    len: usize,
}

impl LeaseTable {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.pages.get(&(id.0 / PAGE))?.get(&id).map(Arc::as_ref)
    }

    /// In the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.pages.values().flat_map(|page| page.values())
    }

    pub fn insert(&mut self, lease: Arc<Lease>) {
        let page = Arc::make_mut(self.pages.entry(lease.id.0 / PAGE).or_default());
        self.len += usize::from(page.insert(lease.id, lease).is_none());
    }

    pub fn remove(&mut self, id: LeaseId) -> Option<Arc<Lease>> {
        let page = Arc::make_mut(self.pages.get_mut(&(id.0 / PAGE))?);
        let lease = page.remove(&id)?;
        if page.is_empty() {
            self.pages.remove(&(id.0 / PAGE));
        }
        self.len -= 1;
        Some(lease)
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{Request, Terms, User};

    fn lease(id: u64, uid: u32) -> Arc<Lease> {
        let (user, created) = (User { uid, name: String::new() }, SystemTime::UNIX_EPOCH);
        Arc::new(Lease::new(LeaseId(id), user, Request::default(), Terms::default(), created))
    }

    #[test]
    fn copy_keeps_its_leases_and_shares_the_pages_that_have_not_changed() {
        let mut table = LeaseTable::default();
        [3 * PAGE, 1, PAGE, 2].into_iter().for_each(|id| table.insert(lease(id, 0)));
        let copy = table.clone();
        table.insert(lease(1, 7));
        assert!(table.remove(LeaseId(PAGE)).is_some() && table.remove(LeaseId(3)).is_none());

        let rows = |it: &LeaseTable| Vec::from_iter(it.iter().map(|it| (it.id.0, it.user.uid)));
        assert_eq!(rows(&copy), [(1, 0), (2, 0), (PAGE, 0), (3 * PAGE, 0)]);
        assert_eq!(rows(&table), [(1, 7), (2, 0), (3 * PAGE, 0)]);
        assert_eq!((copy.len(), table.len(), table.pages.len()), (4, 3, 2));
        assert!(Arc::ptr_eq(&copy.pages[&3], &table.pages[&3]));
    }
}
