//! Looks up users and groups. The user database may be on a server, so answers are cached.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hostler_core::User;
use nix::unistd::{self, Gid, Group, Uid};

use crate::Error;
use crate::runtime::{lock, off_thread};

const CACHE_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Account {
    pub user: User,
    /// May act on everybody's leases.
    pub admin: bool,
    /// Those of its groups that the configuration names, unless all have been looked up.
    pub groups: Vec<String>,
    /// The group that the caller runs with.
    gid: u32,
}

/// With the time of their lookup.
type GroupNames = (Instant, Vec<String>);

#[derive(Debug)]
pub struct Accounts {
    admin_group: Option<String>,
    groups: Arc<[(Gid, String)]>,
    cache: Mutex<HashMap<u32, (Instant, Account)>>,
    /// By uid and gid.
    all_groups: Mutex<HashMap<(u32, u32), GroupNames>>,
}

impl Accounts {
    /// This may block.
    pub fn new(admin_group: Option<String>, groups: BTreeSet<&String>) -> Result<Self, Error> {
        let group = |name: &String| match Group::from_name(name) {
            Ok(Some(group)) => Ok((group.gid, name.clone())),
            _ => Err(Error::Unusable(format!("there is no group {name:?}"))),
        };
        Ok(Self {
            admin_group,
            groups: groups.into_iter().map(group).collect::<Result<_, _>>()?,
            cache: Mutex::default(),
            all_groups: Mutex::default(),
        })
    }

    /// The account of a caller with these credentials.
    pub async fn of(&self, uid: u32, gid: u32) -> Account {
        let cache = || lock(&self.cache);
        let cached = cache().get(&uid).filter(|(at, _)| at.elapsed() < CACHE_LIFETIME).cloned();
        let mut account = match cached {
            Some((_, account)) => account,
            None => {
                let groups = self.groups.clone();
                let account = off_thread(move || look_up(uid, &groups)).await;
                cache().retain(|_, (at, _)| at.elapsed() < CACHE_LIFETIME);
                cache().insert(uid, (Instant::now(), account.clone()));
                account
            }
        };
        let present = self.groups.iter().filter(|(group, _)| group.as_raw() == gid);
        account.groups.extend(present.map(|(_, name)| name.clone()));
        account.admin |= self.admin_group.as_ref().is_some_and(|it| account.groups.contains(it));
        Account { gid, ..account }
    }

    /// The account with every group of its user, as a policy is shown them.
    pub async fn with_all_groups(&self, account: Account) -> Account {
        let (cache, key) = (|| lock(&self.all_groups), (account.user.uid, account.gid));
        let cached = cache().get(&key).filter(|(at, _)| at.elapsed() < CACHE_LIFETIME).cloned();
        let names = match cached {
            Some((_, names)) => names,
            None => {
                let names = off_thread(move || group_names(key.0, Some(key.1))).await;
                cache().retain(|_, (at, _)| at.elapsed() < CACHE_LIFETIME);
                cache().insert(key, (Instant::now(), names.clone()));
                names
            }
        };
        // The configuration may know a group by a second name.
        let all = BTreeSet::from_iter(names.into_iter().chain(account.groups));
        Account { groups: all.into_iter().collect(), ..account }
    }
}

fn look_up(uid: u32, groups: &[(Gid, String)]) -> Account {
    let entry = unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten();
    let own = match &entry {
        Some(entry) if !groups.is_empty() => groups_of(entry),
        _ => Vec::new(),
    };
    let groups = groups.iter().filter(|(gid, _)| own.contains(gid));
    let entry_gid = entry.as_ref().map_or(uid, |entry| entry.gid.as_raw());
    Account {
        groups: groups.map(|(_, name)| name.clone()).collect(),
        user: User { uid, name: entry.map_or_else(|| uid.to_string(), |entry| entry.name) },
        gid: entry_gid,
        // Whoever runs the daemon could stop it, too.
        admin: uid == 0 || uid == unistd::geteuid().as_raw(),
    }
}

/// This may block.
pub fn groups_of(user: &unistd::User) -> Vec<Gid> {
    let name = CString::new(user.name.as_str()).unwrap_or_default();
    unistd::getgrouplist(&name, user.gid).unwrap_or_default()
}

/// The sorted names of a user's groups, and of the group `gid`. One without a name has its number.
/// This may block.
pub fn group_names(uid: u32, gid: Option<u32>) -> Vec<String> {
    let entry = unistd::User::from_uid(Uid::from_raw(uid)).ok().flatten();
    let all = entry.iter().flat_map(groups_of).chain(gid.map(Gid::from_raw));
    let name = |gid| Group::from_gid(gid).ok().flatten().map_or(gid.to_string(), |it| it.name);
    BTreeSet::from_iter(all.map(name)).into_iter().collect()
}

/// A user's name, or the number if it has none. This may block.
pub fn name_of(uid: u32) -> String {
    look_up(uid, &[]).user.name
}

/// The uid for a name or a number. This may block.
pub fn uid_of(name: &str) -> Option<u32> {
    let entry = unistd::User::from_name(name).ok().flatten();
    entry.map(|entry| entry.uid.as_raw()).or_else(|| name.parse().ok())
}
