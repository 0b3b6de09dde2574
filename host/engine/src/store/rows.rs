//! The JSON that the store holds. Each of core's stored types has a row type here that spells out
//! its field names, so renaming a field there changes no format. A change here is one of format,
//! and so is a change to a type that is declared with [`stored_as_is`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use hostler_core::{
    Allocation, Attributes, Booking, CardShare, Claim, Comparison, Condition, Device, DeviceId,
    DeviceNode, DeviceNumber, Drain, Fault, Findings, HealthRecord, Labels, Lease, LeaseId,
    LeaseKind, Link, MaintenanceWindow, Nomination, Options, PastUse, Portion, Quantities, Remedy,
    Request, Reservation, Reset, ResetAttempts, ResetMethod, ResetStage, Restriction, Scope,
    Selector, Shares, Steps, Terms, Value, Verdict, WarningSignal, Workload,
};
use hostler_linux::JobRecord;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A value that has a stored form.
pub trait Stored: Sized {
    type Row: Serialize + DeserializeOwned;
    fn to_row(&self) -> Self::Row;
    fn from_row(row: Self::Row) -> Self;
}

/// Declares types that are their own stored form. Their field names are then a stored format.
macro_rules! stored_as_is {
    ($($type:ty),*) => {$(
        impl $crate::store::Stored for $type {
            type Row = Self;
            fn to_row(&self) -> Self {
                Clone::clone(self)
            }
            fn from_row(row: Self) -> Self {
                row
            }
        }
    )*};
}
pub(crate) use stored_as_is;

stored_as_is!(bool, u8, i32, u32, i64, u64, usize, f64, String, PathBuf, Duration, SystemTime);
// The API's spelling of these is released too, and a job's record exists only to be stored.
stored_as_is!(DeviceId, LeaseId, Condition, Remedy, Scope, Portion, Value, JobRecord);
stored_as_is!(Comparison, WarningSignal);
stored_as_is!(ResetStage);
stored_as_is!(serde_json::Value, TermsRow);

macro_rules! stored_lists {
    ($($list:ident $(where T: $bound:ident)?),*) => {$(
        impl<T: Stored $(+ $bound)?> Stored for $list<T> {
            type Row = Vec<T::Row>;
            fn to_row(&self) -> Self::Row {
                self.iter().map(T::to_row).collect()
            }
            fn from_row(row: Self::Row) -> Self {
                row.into_iter().map(T::from_row).collect()
            }
        }
    )*};
}
stored_lists!(Vec, BTreeSet where T: Ord);

impl<T: Stored> Stored for Option<T> {
    type Row = Option<T::Row>;
    fn to_row(&self) -> Self::Row {
        self.as_ref().map(T::to_row)
    }
    fn from_row(row: Self::Row) -> Self {
        row.map(T::from_row)
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Row = (A::Row, B::Row);
    fn to_row(&self) -> Self::Row {
        (self.0.to_row(), self.1.to_row())
    }
    fn from_row((a, b): Self::Row) -> Self {
        (A::from_row(a), B::from_row(b))
    }
}

impl<K: Clone + Ord + Serialize + DeserializeOwned, V: Stored> Stored for BTreeMap<K, V> {
    type Row = BTreeMap<K, V::Row>;
    fn to_row(&self) -> Self::Row {
        self.iter().map(|(key, value)| (key.clone(), value.to_row())).collect()
    }
    fn from_row(row: Self::Row) -> Self {
        row.into_iter().map(|(key, value)| (key, V::from_row(value))).collect()
    }
}

/// Declares a row type for a struct, with each field as `"stored name" field: Type`.
macro_rules! rows {
    ($($(#[$outer:meta])* $row:ident for $type:ident { $($(#[$inner:meta])* $name:literal $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Serialize, Deserialize)]
        $(#[$outer])*
        pub struct $row {
            $($(#[$inner])* #[serde(rename = $name)] $field: <$kind as Stored>::Row,)*
        }

        impl Stored for $type {
            type Row = $row;
            fn to_row(&self) -> $row {
                $row { $($field: self.$field.to_row(),)* }
            }
            fn from_row(row: $row) -> Self {
                Self { $($field: Stored::from_row(row.$field),)* }
            }
        }
    )*};
}

rows! {
    RequestRow for Request {
        "resources" resources: BTreeMap<String, u32>,
        "devices" devices: BTreeSet<DeviceId>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")] "options" options: Options,
        #[serde(flatten)] "part" part: Option<Portion>,
        #[serde(default, skip_serializing_if = "is_default")] "select" select: Selector,
        #[serde(default, skip_serializing_if = "Vec::is_empty")] "restrictions" restrictions: Vec<Restriction>,
    }
    #[derive(Default, PartialEq)] #[serde(default)]
    SelectorRow for Selector {
        "models" models: Vec<String>, "min_memory" min_memory: Option<u64>,
        "labels" labels: Labels, "linked" linked: bool, "same_numa" same_numa: bool,
        #[serde(skip_serializing_if = "is_default")] "attributes" attributes: Vec<Comparison>,
        #[serde(skip_serializing_if = "is_default")] "connected_by" connected_by: Option<String>,
    }
    RestrictionRow for Restriction {
        "plugin" plugin: String, "only" only: Option<BTreeSet<DeviceId>>,
        "except" except: BTreeSet<DeviceId>,
    }
    AllocationRow for Allocation {
        "id" id: DeviceId, "resource" resource: String, "class" class: String, "share" share: u32,
        "memory" memory: Option<u64>, "parent" parent: Option<DeviceId>,
        "nodes" nodes: Vec<DeviceNode>, "steps" steps: Steps,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "card_share" card_share: Option<CardShare>,
    }
    CardShareRow for CardShare {
        "resource" resource: String, "class" class: String, "share" share: u32,
    }
    #[derive(Default)] #[serde(default)]
    ReservationRow for Reservation {
        "asker" requester: Option<(i32, u64)>, "terminals" terminals: Vec<u32>,
        "numbered" numbered: BTreeSet<Vec<u64>>,
        #[serde(skip_serializing_if = "Option::is_none")] "booking" booking: Option<Booking>,
        #[serde(skip_serializing_if = "Vec::is_empty")] "given_back" given_back: Vec<DeviceId>,
        #[serde(skip_serializing_if = "Option::is_none")] "split_from" split_from: Option<LeaseId>,
    }
    BookingRow for Booking {
        "start" start: SystemTime, "end" end: SystemTime, "devices" devices: Shares,
        "kinds" kinds: Vec<(String, String)>, "reason" reason: String, "used" used: bool,
    }
    NominationRow for Nomination {
        "devices" devices: Shares, "reason" reason: String, "victims" victims: BTreeSet<LeaseId>,
        "time" time: SystemTime, "due" due: SystemTime,
    }
    WorkloadRow for Workload {
        "front_end" front_end: String, "namespace" namespace: Option<String>,
        "pod" pod: Option<String>, "application" application: Option<String>,
        "container" container: Option<String>,
    }
    PastUseRow for PastUse { "used" used: Quantities, "at" at: Option<SystemTime>, }

    FindingsRow for Findings {
        "devices" devices: Vec<Device>, "links" links: Vec<Link>, "notes" notes: Vec<String>,
        #[serde(default)] "denied" denied: BTreeSet<DeviceNumber>,
    }
    DeviceRow for Device {
        "id" id: DeviceId, "index" index: u32, "resource" resource: String, "class" class: String,
        "model" model: String, "pci" pci: Option<String>, "numa_node" numa_node: Option<u32>,
        "parent" parent: Option<DeviceId>, "withheld" withheld: Option<String>,
        "nodes" nodes: Vec<DeviceNode>, "absent_nodes" absent_nodes: Vec<PathBuf>,
        "attributes" attributes: Attributes, "steps" steps: Steps,
        #[serde(skip)] "ambiguous" ambiguous: bool,
    }
    DeviceNodeRow for DeviceNode {
        "path" path: PathBuf, "claim" claim: PathBuf, "scope" scope: Scope,
        "number" number: Option<DeviceNumber>,
    }
    DeviceNumberRow for DeviceNumber { "major" major: u32, "minor" minor: u32, }
    StepsRow for Steps { "prepare" prepare: bool, "clean_up" clean_up: bool, }
    LinkRow for Link {
        "a" a: usize, "b" b: usize, "kind" kind: String, "count" count: u32,
        "bandwidth" bandwidth: Option<u32>,
    }

    #[derive(Default)] #[serde(default)]
    HealthRecordRow for HealthRecord {
        "passing" passing: Option<Fault>, "lasting" lasting: Option<Fault>,
        "unknown" unknown: Option<Fault>, "better" better_checks: u32, "flaps" flaps: u32,
        "cleared" cleared: Option<SystemTime>, "improved" improved: Option<SystemTime>,
        "state" state: Vec<u8>, "log_read" log_read: Option<(String, u64)>,
        "untold" unreported_maintenances: u32,
        #[serde(skip_serializing_if = "is_default")] "resets" resets: u32,
    }
    FaultRow for Fault { "verdict" verdict: Verdict, "since" since: SystemTime, }
    VerdictRow for Verdict {
        "condition" condition: Condition, "reason" reason: String, "remedy" remedy: Remedy,
        "attributes" attributes: Attributes,
    }
    ResetRow for Reset {
        "method" method: ResetMethod, "user" user: Option<String>, "stage" stage: ResetStage,
        "since" since: SystemTime, "boot" boot: String, "error" error: Option<String>,
    }
    ResetMethodRow for ResetMethod {
        "plugin" plugin: String, "card" card: Device, "companions" companions: Vec<Device>,
        "services" services: Vec<String>, "attributes" attributes: Attributes,
    }
    ResetAttemptsRow for ResetAttempts { "count" count: u32, "last" last: Option<SystemTime>, }
    MaintenanceWindowRow for MaintenanceWindow {
        "user" user: String, "note" note: Option<String>, "start" start: SystemTime,
        "end" end: Option<SystemTime>,
    }
    DrainRow for Drain {
        "user" user: String, "note" note: Option<String>,
        #[serde(with = "humantime_serde")] "since" since: SystemTime,
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A lease's terms, its kind, and whatever else has no column. The field names are a stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TermsRow {
    queue: String,
    time: Option<Duration>,
    placement: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    workload: Option<WorkloadRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reservation: Option<ReservationRow>,
    #[serde(skip_serializing_if = "is_default")]
    container: bool,
    #[serde(skip_serializing_if = "is_default")]
    external: bool,
    #[serde(skip_serializing_if = "is_default")]
    units: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pod_confined: bool,
    #[serde(skip_serializing_if = "is_default")]
    as_user: bool,
    #[serde(skip_serializing_if = "is_default")]
    name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    command: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    job: Option<LeaseId>,
    #[serde(skip_serializing_if = "is_default")]
    priority: i32,
    #[serde(skip_serializing_if = "is_default")]
    front: bool,
    #[serde(skip_serializing_if = "is_default")]
    place: Option<LeaseId>,
    #[serde(skip_serializing_if = "is_default")]
    preemptible: bool,
    #[serde(skip_serializing_if = "is_default")]
    preemptions: u32,
    #[serde(skip_serializing_if = "is_default")]
    signal: Option<WarningSignal>,
    #[serde(skip_serializing_if = "is_default")]
    groups: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    admission: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) nomination: Option<NominationRow>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) lent_by: Vec<LeaseId>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) warned: bool,
}

impl TermsRow {
    pub fn of(lease: &Lease) -> Self {
        let Terms {
            queue,
            time,
            placement,
            workload,
            name,
            command,
            job,
            priority,
            front,
            place,
            preemptible,
            preemptions,
            signal,
            groups,
            admission,
        } = lease.terms.clone();
        let Claim { units, confined, as_user } = lease.claim().cloned().unwrap_or_default();
        Self {
            queue,
            time,
            placement,
            units,
            name,
            command,
            job,
            priority,
            front,
            place,
            preemptible,
            preemptions,
            signal,
            groups: groups.to_vec(),
            admission,
            nomination: lease.nomination.to_row(),
            lent_by: lease.grant.as_ref().map(|it| it.lent_by.clone()).unwrap_or_default(),
            warned: lease.grant.as_ref().is_some_and(|it| it.warned),
            workload: workload.to_row(),
            reservation: lease.reservation().map(Stored::to_row),
            container: lease.is_container(),
            external: lease.is_external(),
            pod_confined: confined,
            as_user,
        }
    }

    /// Whether a job is `attached` is stored with the job.
    pub fn split(self, attached: bool) -> (Terms, LeaseKind) {
        // Hostler 0.1.0 stored no kind, so the kind is inferred from the front end's name.
        let is_of = |name| self.workload.as_ref().is_some_and(|it| it.front_end == name);
        let kind = match self.reservation {
            Some(row) => LeaseKind::Reservation(Stored::from_row(row)),
            None if self.external || is_of("kubernetes") => {
                let (confined, as_user) = (self.pod_confined, self.as_user);
                LeaseKind::External(Claim { units: self.units, confined, as_user })
            }
            None => LeaseKind::Job { attached, container: self.container || is_of("containers") },
        };
        let terms = Terms {
            queue: self.queue,
            time: self.time,
            placement: self.placement,
            workload: Stored::from_row(self.workload),
            name: self.name,
            command: self.command,
            job: self.job,
            priority: self.priority,
            front: self.front,
            place: self.place,
            preemptible: self.preemptible,
            preemptions: self.preemptions,
            signal: self.signal,
            groups: self.groups.into(),
            admission: self.admission,
        };
        (terms, kind)
    }
}
