//! Who a uid is. The user database may be on a server, so answers are kept for a while.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hostler_core::User;
use nix::unistd::{self, Gid, Group, Uid};

use crate::Error;
use crate::node::{lock, off_thread};

const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Account {
    pub user: User,
    /// May act on everybody's leases.
    pub admin: bool,
}

#[derive(Debug)]
pub struct Accounts {
    admin_group: Option<Gid>,
    known: Mutex<HashMap<u32, (Instant, Account)>>,
}

impl Accounts {
    pub fn new(admin_group: Option<&str>) -> Result<Self, Error> {
        let gid = |name: &str| match Group::from_name(name) {
            Ok(Some(group)) => Ok(group.gid),
            _ => Err(Error::Unusable(format!("admin-group: there is no group {name:?}"))),
        };
        Ok(Self { admin_group: admin_group.map(gid).transpose()?, known: Mutex::default() })
    }

    /// The account of a caller with these credentials.
    pub async fn of(&self, uid: u32, gid: u32) -> Account {
        let known = || lock(&self.known);
        let kept = known().get(&uid).filter(|(at, _)| at.elapsed() < KEPT_FOR).cloned();
        let mut account = match kept {
            Some((_, account)) => account,
            None => {
                let admin_group = self.admin_group;
                let account = off_thread(move || look_up(uid, admin_group)).await;
                known().retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
                known().insert(uid, (Instant::now(), account.clone()));
                account
            }
        };
        account.admin |= self.admin_group == Some(Gid::from_raw(gid));
        account
    }
}

fn look_up(uid: u32, admin_group: Option<Gid>) -> Account {
    let entry = unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten();
    let is_member = |group: Gid| {
        let entry = entry.as_ref()?;
        let groups = unistd::getgrouplist(&CString::new(entry.name.as_str()).ok()?, entry.gid);
        Some(groups.ok()?.contains(&group))
    };
    // Whoever runs the daemon could stop it, too.
    let admin = uid == 0
        || uid == unistd::geteuid().as_raw()
        || admin_group.and_then(is_member) == Some(true);
    Account { user: User { uid, name: entry.map_or_else(|| uid.to_string(), |e| e.name) }, admin }
}

/// A user's name, or the number if it has none. It may block.
pub fn name_of(uid: u32) -> String {
    look_up(uid, None).user.name
}

/// The uid for a name or a number. It may block.
pub fn uid_of(name: &str) -> Option<u32> {
    let entry = unistd::User::from_name(name).ok().flatten();
    entry.map(|entry| entry.uid.as_raw()).or_else(|| name.parse().ok())
}
