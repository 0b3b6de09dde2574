//! Requests for leases and placements.

use hostler_core::{
    Amount, Amounts, Code, DeviceId, JobId, Options, Refusal, RequestSpec, Selector, WarningSignal,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// YARN's name for the choice of placement. It is an option in a request, and an environment
/// variable for `hostler run`.
pub const TOPO_POLICY: &str = "NVIDIA_TOPO_POLICY";

/// Defines the requests that have the fields of [`RequestSpec`] beside their own. Flattening would
/// do, but serde then cannot say which field is wrong.
macro_rules! requests {
    ($spec:tt $($name:ident $own:tt)*) => {

        $(requests!(@struct $name $spec $own); requests!(@convert $name $spec);)*
    };
    (@struct $name:ident { $($spec:tt)* } { $($own:tt)* }) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $($spec)* $($own)* }
    };
    (@convert $name:ident { $($(#[$doc:meta])* pub $field:ident: $kind:ty,)* }) => {
        impl $name {
            pub fn spec(&self) -> Result<RequestSpec, Refusal> {
                with_topo_policy(RequestSpec { $($field: self.$field.clone(),)* })
            }
        }

        impl From<RequestSpec> for $name {
            fn from(spec: RequestSpec) -> Self {
                Self { $($field: spec.$field,)* ..Default::default() }
            }
        }
    };
}

requests! {
    {
        /// How many devices of each class or resource. One amount may be a fraction of a device.
        pub resources: Amounts,
        /// Devices that the lease must include, each by id, index or PCI address.
        pub devices: Vec<String>,
        /// Options that are passed to plugins, such as `image`.
        pub options: Options,
        /// Book only this fraction of each GPU. If no GPU is requested, it applies to each device.
        pub share: Option<Amount>,
        /// Book only this many bytes of each device's memory.
        pub memory: Option<u64>,
        pub select: Selector,
        pub queue: Option<String>,
        /// The placement policy that chooses the devices. The default is the queue's.
        pub placement: Option<String>,
        /// Orders the request among its user's others in the same queue. The highest goes first.
        #[serde(skip_serializing_if = "is_default")]
        pub priority: i32,
        /// Let the job be ended for other work. In return it may run on devices that are spoken for.
        #[serde(skip_serializing_if = "is_default")]
        pub preemptible: bool,
        /// A signal and a time, like `USR1@2m`. The job gets the signal that long before its time
        /// limit, and when it is preempted.
        #[serde(skip_serializing_if = "is_default")]
        pub signal: Option<WarningSignal>,
    }
    NewLease {
        /// End the lease this long after it is granted.
        pub time_ms: Option<u64>,
        /// Wait in the queue if the devices are busy.
        pub wait: bool,
        /// Wait in the queue, but for no longer than this.
        pub wait_ms: Option<u64>,
        /// Make the calling process the lease's job.
        pub enter: bool,
        /// Hold the devices for all of the user's processes. A reservation has no job, so `enter`
        /// only withdraws the request if the calling process ends before the grant.
        pub reserve: bool,
        /// With `reserve`: book the devices from this time, in milliseconds since 1970.
        #[serde(skip_serializing_if = "is_default")]
        pub start_ms: Option<u64>,
        /// An idempotency key. If this user has a live lease with the same key, that lease is
        /// returned.
        pub key: Option<String>,
        /// The job's name, which every user can see.
        pub name: Option<String>,
        /// The job's command line, which only its user and admins can see.
        pub command: Vec<String>,
    }
    NewJobs {
        /// End each job this long after its lease is granted.
        pub time_ms: Option<u64>,
        /// The jobs' name, which every user can see.
        pub name: String,
        /// Only for showing. The runner takes the command from the user's own files.
        pub command: Vec<String>,
        /// The indexes of an array, in rising order. Without any, this is a single job.
        pub array: Vec<u32>,
        /// Only for showing: what each job of the array adds to `command`.
        pub lines: Vec<String>,
        /// The path of each job's output, in which `%j` is the job's id, `%A` the array's and `%a`
        /// the index.
        pub output: String,
        /// The most jobs of the array that run at a time.
        pub max_running: Option<u32>,
        /// How many more times a job that fails is run.
        pub retries: u32,
        /// The jobs and arrays that must succeed first.
        pub after: Vec<JobId>,
        /// The jobs and arrays that must end first.
        pub after_any: Vec<JobId>,
        pub hold: bool,
        /// The caller's name for the runner that is to start the jobs.
        pub runner: String,
        /// The runner's name for this submission. Sending the same key twice queues it once.
        pub key: String,
    }
    NewPlacement {
        /// Choose as if only these devices were free.
        pub among: Option<Vec<String>>,
        /// The job's time limit, on which its estimated start may depend.
        pub time_ms: Option<u64>,
        /// If too few devices are free, answer with no devices and an estimate, and do not refuse.
        pub wait: bool,
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Turns the option [`TOPO_POLICY`] into the placement policy that it stands for.
pub fn with_topo_policy(mut spec: RequestSpec) -> Result<RequestSpec, Refusal> {
    if let (Some(word), None) = (spec.options.remove(TOPO_POLICY), &spec.placement) {
        spec.placement = match word.trim() {
            word if word.eq_ignore_ascii_case("pack") => Some("topology".into()),
            word if word.eq_ignore_ascii_case("spread") => Some("spread".into()),
            word => {
                let word = String::from_iter(word.chars().take(128));
                let why = format!("{TOPO_POLICY} is PACK or SPREAD, not {word:?}");
                return Err(Refusal::new(Code::Invalid, why));
            }
        };
    }
    Ok(spec)
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    pub devices: Vec<DeviceId>,
    pub reason: String,
    /// Whether a job that was submitted now would not start at once. Always false with `among`.
    #[serde(default)]
    pub waits: bool,
    /// If it `waits`: when it would start if every job before it ran to its time limit.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<hostler_core::Timestamp>")]
    pub estimated_start: Option<std::time::SystemTime>,
    /// If it `waits`: why there is no `estimated_start`.
    #[serde(default)]
    pub no_estimate: Option<String>,
    /// What admission plugins have changed in the request, and why.
    #[serde(default)]
    pub admission: Vec<String>,
    pub simulated: bool,
}

/// What the job is, for a lease that has no name yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    pub name: Option<String>,
    pub command: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Extension {
    /// The lease's new total time, counted from its grant. Sending the same request twice is
    /// therefore safe.
    pub time_ms: u64,
}
