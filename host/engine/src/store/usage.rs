//! The history of leases: adding it up, and dropping what is too old.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use hostler_core::{UsageBy, UsageRow, WHOLE, Workload};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::leases::millis;
use super::{Error, Json, Store, stored_as_is};

/// Leases are dropped in batches of this size, so that no request waits long for the store.
const DROPPED_AT_ONCE: u32 = 200;
const DROPPED_UNTIL: &str = "dropped-until";

/// The part of a stored allocation that a report needs. The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct StoredShare {
    id: String,
    resource: String,
    share: f64,
}

stored_as_is!(StoredShare);

impl Store {
    /// Sums up the leases of a period, which may take seconds. A lease that extends beyond the
    /// period counts in proportion. The arguments are times of the wall clock, which is `stepped`
    /// milliseconds ahead of the clock of this boot's leases.
    pub fn usage(
        &self,
        by: UsageBy,
        [since, until, now]: [SystemTime; 3],
        stepped: i64,
    ) -> Result<Vec<UsageRow>, Error> {
        let name = match by {
            UsageBy::User => "user",
            UsageBy::Queue => "terms ->> 'queue'",
            UsageBy::Device => "''",
            UsageBy::Workload => "terms ->> 'workload'",
            UsageBy::Namespace => "terms ->> '$.workload.namespace'",
            UsageBy::Application => "terms ->> '$.workload.application'",
        };
        // An inner lease counts as part of the one around it, unless only it has the name.
        let outer_is_named = match by {
            UsageBy::Workload => "(SELECT terms ->> 'workload' FROM leases WHERE id = it.within)",
            _ => "within",
        };
        let select = format!(
            "SELECT id, {name}, devices, granted, ended, terms ->> '$.reservation.split_from'
             FROM leases AS it
             WHERE {outer_is_named} IS NULL AND {name} IS NOT NULL AND granted < ?2"
        );
        let [since, until, now] = [since, until, now].map(millis);
        let clock = self.boot_clock()?.unwrap_or_default();
        self.attempt("read", |db| {
            let mut leases = db.prepare(&format!(
                "{select} AND ended IS NULL UNION ALL {select} AND ended > ?1"
            ))?;
            let mut uses =
                db.prepare("SELECT used, measured FROM uses WHERE lease = ?1 AND device = ?2")?;
            // Each sum has the id of the last lease in it. Grouping in SQL would sort every row.
            let mut sums: BTreeMap<(String, String), (UsageRow, i64)> = BTreeMap::new();
            let mut leases = leases.query([since - stepped.max(0), until - stepped.min(0)])?;
            while let Some(lease) = leases.next()? {
                let id: i64 = lease.get(0)?;
                let step = if clock.dates(id) { stepped } else { 0 };
                let granted = lease.get::<_, i64>(3)? + step;
                let ended = lease.get::<_, Option<i64>>(4)?.map(|ended| ended + step);
                if granted >= until || ended.is_some_and(|ended| ended <= since) {
                    continue;
                }
                let name = match by {
                    UsageBy::Device => None,
                    UsageBy::Workload => Some(lease.get::<_, Json<Workload>>(1)?.0.to_string()),
                    _ => Some(lease.get(1)?),
                };
                let ended = ended.unwrap_or(now);
                let hours = |millis: i64| millis.max(0) as f64 / 3_600_000.0;
                let inside = hours(ended.min(until) - granted.max(since));
                let whole = hours(ended - granted);
                // What a reservation has given back is no further lease of its user's.
                let counts = by == UsageBy::Device || lease.get::<_, Option<i64>>(5)?.is_none();
                let Json::<Vec<StoredShare>>(shares) = lease.get(2)?;
                for StoredShare { id: device, resource, share } in shares {
                    let tally = uses.query_row(params![id, device], |row| {
                        Ok([row.get::<_, f64>(0)?, row.get(1)?].map(|seconds| seconds / 3600.0))
                    });
                    let (sum, last) =
                        sums.entry((name.clone().unwrap_or(device), resource)).or_default();
                    let share = share / f64::from(WHOLE);
                    sum.leases += u64::from(std::mem::replace(last, id) != id && counts);
                    sum.held_hours += share * inside;
                    if let Some([used, measured]) = tally.optional()?
                        && measured > 0.0
                        && whole > 0.0
                    {
                        sum.measured_hours += share * measured.min(whole) * (inside / whole);
                        *sum.used_hours.get_or_insert(0.0) += used * (inside / whole);
                    }
                }
            }
            let row = |((name, resource), (sum, _))| UsageRow { name, resource, ..sum };
            Ok(sums.into_iter().map(row).collect())
        })
    }

    /// When the last lease that has been dropped ended.
    pub fn dropped_until(&self) -> Result<Option<SystemTime>, Error> {
        let millis: Option<u64> = self.json_fact(DROPPED_UNTIL)?;
        Ok(millis.map(|millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis)))
    }

    /// Drops some of the leases that ended more than `keep` before the last one did, and says
    /// whether there may be more. The newest stays, so that no id is used twice.
    pub fn drop_old_leases(&self, keep: Duration, now: SystemTime) -> Result<bool, Error> {
        self.write(|db| {
            // A clock that is wrong for a while cannot empty the history of an idle node.
            let mut drop = db.prepare_cached(
                "DELETE FROM leases WHERE id IN (
                     SELECT id FROM leases
                     WHERE ended < min(?1, (SELECT max(ended) FROM leases WHERE ended IS NOT NULL)) - ?2
                         AND id < (SELECT max(id) FROM leases)
                     ORDER BY ended LIMIT ?3
                 ) RETURNING id, ended",
            )?;
            let wanted = params![millis(now), keep.as_millis() as i64, DROPPED_AT_ONCE];
            let dropped = drop.query_map(wanted, |row| Ok((row.get(0)?, row.get(1)?)))?;
            let dropped: Vec<(i64, i64)> = dropped.collect::<Result<_, _>>()?;
            for (lease, _) in &dropped {
                db.prepare_cached("DELETE FROM uses WHERE lease = ?1")?.execute([lease])?;
            }
            if let Some(ended) = dropped.iter().map(|&(_, ended)| ended).max() {
                super::set_fact(db, DROPPED_UNTIL, &Json(&ended))?;
            }
            Ok(dropped.len() == DROPPED_AT_ONCE as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use hostler_core::{Allocation, Grant, Lease, LeaseId, Tally, Terms, Uptime, User};

    use super::*;

    fn hour(hours: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(3600 * hours)
    }

    /// Each device is its id, the share that is held, and the hours that were used and measured.
    fn record(
        store: &Store,
        (id, user, within): (u64, &str, Option<u64>),
        (from, to): (u64, Option<u64>),
        devices: &[(&str, u32, f64, f64)],
    ) {
        let held = |&(id, share, ..): &(&str, u32, f64, f64)| Allocation {
            id: id.parse().unwrap(),
            resource: id[..3].into(),
            class: id[..3].into(),
            share,
            memory: None,
            parent: None,
            card_share: None,
            nodes: Vec::new(),
            steps: Default::default(),
        };
        let grant = Grant::of(devices.iter().map(held).collect(), String::new(), hour(from));
        let user = User { uid: 1, name: user.into() };
        let terms = Terms { queue: "q".into(), ..Default::default() };
        let lease = Lease::new(LeaseId(id), user, Default::default(), terms, hour(0));
        let lease = Lease { grant: Some(grant), within: within.map(LeaseId), ..lease };
        to.map_or_else(|| store.save(&lease, None), |to| store.close(&lease, hour(to))).unwrap();
        for &(device, _, used, measured) in devices.iter().filter(|device| device.3 > 0.0) {
            let (used_seconds, measured_seconds) = (3600.0 * used, 3600.0 * measured);
            let tally = Tally { used_seconds, measured_seconds, peak_memory: None };
            store.save_use(lease.id, &device.parse().unwrap(), tally).unwrap();
        }
    }

    fn history(folder: &tempfile::TempDir) -> Store {
        let store = Store::open(folder.path(), true).unwrap();
        record(&store, (1, "ann", None), (0, Some(4)), &[("gpu0", 1000, 4.0, 4.0)]);
        let three = [("gpu0", 1000, 4.0, 8.0), ("gpu1", 1000, 1.0, 4.0), ("nic0", 1000, 0.0, 0.0)];
        record(&store, (2, "ann", None), (6, Some(14)), &three);
        record(&store, (3, "ann", Some(2)), (7, Some(13)), &three[..1]);
        record(&store, (4, "ben", None), (16, None), &[("gpu1", 250, 0.5, 4.0)]);
        store
    }

    fn rows(store: &Store, by: UsageBy, since: u64, until: u64) -> Vec<String> {
        let rows = store.usage(by, [since, until, 20].map(hour), 0).unwrap();
        let line = |row| {
            let UsageRow { name, resource, leases, held_hours, measured_hours, used_hours, .. } =
                row;
            format!("{name} {resource} {leases} {held_hours} {measured_hours} {used_hours:?}")
        };
        rows.into_iter().map(line).collect()
    }

    #[test]
    fn hours_are_cut_to_the_period_weighed_by_share_and_counted_once() {
        let folder = tempfile::tempdir().unwrap();
        let store = history(&folder);
        assert_eq!(
            rows(&store, UsageBy::User, 10, 20),
            ["ann gpu 1 8 6 Some(2.5)", "ann nic 1 4 0 None", "ben gpu 1 1 1 Some(0.5)"]
        );
        assert_eq!(rows(&store, UsageBy::Queue, 0, 20)[0], "q gpu 3 21 17 Some(9.5)");
        assert_eq!(rows(&store, UsageBy::Device, 2, 5), ["gpu0 gpu 1 2 2 Some(2.0)"]);
    }

    #[test]
    fn step_moves_only_the_leases_of_its_boot_and_for_good_only_if_it_outlasts_the_boot() {
        const HOUR: i64 = 3_600_000;
        let held = |store: &Store, (since, until), stepped| {
            let rows = store.usage(UsageBy::User, [since, until, until].map(hour), stepped);
            rows.unwrap().iter().map(|row| row.held_hours).sum::<f64>()
        };
        for (stepped, next_boot, begins) in
            [(50, 160, 150), (50, 110, 100), (-50, 60, 50), (-50, 110, 100)]
        {
            let folder = tempfile::tempdir().unwrap();
            let store = Store::open(folder.path(), true).unwrap();
            record(&store, (1, "ann", None), (0, Some(4)), &[("gpu0", 1000, 0.0, 0.0)]);
            store.start_clock(99 * HOUR).unwrap();
            record(&store, (2, "ann", None), (100, Some(103)), &[("gpu0", 1000, 0.0, 0.0)]);
            store.save_clock_step(stepped * HOUR, hour(104)).unwrap();
            let shown = (100 + stepped) as u64;
            assert_eq!(held(&store, (shown, shown + 3), stepped * HOUR), 3.0);
            assert_eq!(held(&store, (0, 4), stepped * HOUR), 4.0);
            store.begin_boot("next", hour(next_boot), Uptime(Duration::ZERO)).unwrap();
            assert_eq!([(begins, begins + 3), (0, 4)].map(|it| held(&store, it, 0)), [3.0, 4.0]);
        }
    }

    #[test]
    fn only_leases_that_ended_long_ago_are_dropped_whatever_the_clock_says() {
        let folder = tempfile::tempdir().unwrap();
        let store = history(&folder);
        assert!(!store.drop_old_leases(Duration::from_secs(5 * 3600), hour(1_000_000)).unwrap());
        assert_eq!(store.dropped_until().unwrap(), Some(hour(4)));
        assert_eq!(rows(&store, UsageBy::Queue, 0, 20)[0], "q gpu 2 17 13 Some(5.5)");
        assert_eq!(store.last_id().unwrap(), LeaseId(4));
    }
}
