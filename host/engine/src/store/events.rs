//! The rows of the event log.

use std::time::SystemTime;

use hostler_core::{DeviceId, Event, EventKind, LeaseId};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{AsJson, Error, Json, Store, stored_as_is};

/// The limit applies to each kind, so that busy jobs do not push out the history of faults.
const KEPT_PER_KIND: u32 = 10_000;

/// The field names are a stored format. The text is stored too, so that another release can show an
/// event whose details it does not know.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredEvent<Details = serde_json::Value> {
    pub id: u64,
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    pub kind: String,
    pub text: String,
    /// The details, in the API's spelling.
    #[serde(default)]
    pub details: Details,
    pub devices: Vec<DeviceId>,
    pub lease: Option<LeaseId>,
    pub plugin: Option<String>,
}

stored_as_is!(StoredEvent);

impl StoredEvent {
    pub fn new(event: &Event, time: SystemTime) -> Self {
        Self::with_details(event, time, serde_json::to_value(&event.details).unwrap_or_default())
    }
}

impl<Details> StoredEvent<Details> {
    /// The event gets its id when it is stored.
    pub(crate) fn with_details(event: &Event, time: SystemTime, details: Details) -> Self {
        Self {
            id: 0,
            time,
            kind: event.kind().word().into(),
            text: event.to_string(),
            details,
            devices: event.devices.clone(),
            lease: event.lease,
            plugin: event.plugin.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub struct EventQuery {
    /// Selects the first events after this id. `None` selects the latest events.
    pub after: Option<u64>,
    pub kind: Option<EventKind>,
    /// Selects the events that concern any of these devices.
    pub devices: Option<Vec<DeviceId>>,
    pub limit: u32,
}

impl Store {
    pub(crate) fn save_event(&self, event: &StoredEvent<impl Serialize>) -> Result<(), Error> {
        let sql = "INSERT INTO events (kind, event) VALUES (?1, ?2)";
        self.execute(sql, params![event.kind, AsJson(event)])
    }

    /// Returns the matching events, oldest first.
    pub fn events(&self, query: &EventQuery) -> Result<Vec<StoredEvent>, Error> {
        self.attempt("read", |db| {
            let order = if query.after.is_some() { "ASC" } else { "DESC" };
            let mut select = db.prepare_cached(&format!(
                "SELECT id, event FROM events WHERE id > ?1 AND (?2 IS NULL OR kind = ?2)
                 AND (?3 IS NULL OR EXISTS (SELECT 1 FROM json_each(event, '$.devices')
                                            WHERE value IN (SELECT value FROM json_each(?3))))
                 ORDER BY id {order} LIMIT ?4"
            ))?;
            let after = query.after.map_or(0, |id| i64::try_from(id).unwrap_or(i64::MAX));
            let kind = query.kind.map(EventKind::word);
            let devices = query.devices.as_ref().map(Json);
            let rows = select.query_map(params![after, kind, devices, query.limit], |row| {
                let Json(event) = row.get(1)?;
                Ok(StoredEvent { id: row.get::<_, i64>(0)?.cast_unsigned(), ..event })
            })?;
            let mut events: Vec<StoredEvent> = rows.collect::<Result<_, _>>()?;
            events.sort_by_key(|event| event.id);
            Ok(events)
        })
    }

    /// Drops the oldest events of each kind that has too many.
    pub fn prune_events(&self) -> Result<(), Error> {
        self.write(|db| {
            let mut prune = db.prepare_cached(
                "DELETE FROM events WHERE kind = ?1 AND id <=
                 (SELECT id FROM events WHERE kind = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
            )?;
            for kind in EventKind::ALL {
                prune.execute(params![kind.word(), KEPT_PER_KIND])?;
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use hostler_core::EventDetails::{DeviceAppeared, HealthNote, LeaseNamed};

    use super::*;

    #[test]
    fn filter_finds_the_events_of_each_of_its_devices() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), true).unwrap();
        let ids = ["a", "b", "c"].map(|id| id.parse::<DeviceId>().unwrap());
        for id in &ids {
            let event = Event::new(id.as_str(), DeviceAppeared).on([id]);
            store.save_event(&StoredEvent::new(&event, SystemTime::UNIX_EPOCH)).unwrap();
        }
        let query = EventQuery { devices: Some(ids[1..].into()), limit: 9, ..Default::default() };
        let texts = Vec::from_iter(store.events(&query).unwrap().into_iter().map(|it| it.text));
        assert_eq!(texts, ["b has appeared", "c has appeared"]);
    }

    #[test]
    fn busy_jobs_do_not_push_out_the_history_of_faults() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), true).unwrap();
        let save =
            |it| store.save_event(&StoredEvent::new(&Event::new("", it), SystemTime::UNIX_EPOCH));
        store
            .together(|| {
                save(HealthNote { note: "".into() })?;
                (0..KEPT_PER_KIND + 5).try_for_each(|_| save(LeaseNamed { workload: "".into() }))
            })
            .unwrap();
        store.prune_events().unwrap();
        let events = store.events(&EventQuery { limit: u32::MAX, ..Default::default() }).unwrap();
        assert_eq!(
            (events.len() as u32, &*events[0].kind, events[1].id),
            (KEPT_PER_KIND + 1, "health", 7)
        );
    }
}
