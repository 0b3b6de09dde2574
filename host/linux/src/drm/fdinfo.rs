//! Reads what a DRM driver says about one open file, in the format of the kernel's
//! `Documentation/gpu/drm-usage-stats.rst`.

use std::collections::BTreeMap;

/// How the drivers' names for a device's own memory start.
const DEVICE_REGIONS: [&str; 2] = ["vram", "local"];

/// One `open` of a DRM node. Descriptors that were duplicated or inherited are the same client.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Client {
    pub id: u64,
    pub engines: BTreeMap<String, Engine>,
    pub memory: Option<Memory>,
    /// Whether the device has yet to finish with some of its buffers.
    pub has_active_buffers: bool,
}

/// A group of identical engines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Engine {
    /// How long the group has worked for the client, in nanoseconds or in ticks of `clock`.
    pub busy: u64,
    /// The device's own clock, if the driver counts by that.
    pub clock: Option<u64>,
    pub capacity: u64,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    pub private: u64,
    /// Other clients count these buffers too.
    pub shared: u64,
}

/// The numbers of the `drm-` keys, by the rest of the key, with sizes in bytes.
struct Keys<'a>(BTreeMap<&'a str, u64>);

impl<'a> Keys<'a> {
    fn parse(text: &'a str) -> Self {
        let number = |line: &'a str| {
            let (key, value) = line.strip_prefix("drm-")?.split_once(':')?;
            let mut words = value.split_whitespace();
            let number: u64 = words.next()?.parse().ok()?;
            let unit = match words.next() {
                None | Some("ns") => 1,
                Some("KiB") => 1 << 10,
                Some("MiB") => 1 << 20,
                Some(_) => return None,
            };
            Some((key, number.checked_mul(unit)?))
        };
        Self(text.lines().filter_map(number).collect())
    }

    /// Each name that follows a prefix, with its number.
    fn named(&self, prefix: &'static str) -> impl Iterator<Item = (&'a str, u64)> {
        self.0.iter().filter_map(move |(key, &number)| Some((key.strip_prefix(prefix)?, number)))
    }

    fn get(&self, prefix: &str, name: &str) -> Option<u64> {
        self.0.get(format!("{prefix}{name}").as_str()).copied()
    }

    fn engines(&self) -> BTreeMap<String, Engine> {
        let timed = self.named("engine-").filter(|(name, _)| !name.starts_with("capacity-"));
        let timed = timed.map(|(name, busy)| (name, busy, None));
        // Cycles without a clock to compare them with come only beside a time.
        let clocked = self
            .named("total-cycles-")
            .filter_map(|(name, clock)| Some((name, self.get("cycles-", name)?, Some(clock))));
        let engine = |(name, busy, clock): (&str, u64, Option<u64>)| {
            let capacity = self.get("engine-capacity-", name).unwrap_or(1).max(1);
            (name.to_owned(), Engine { busy, clock, capacity })
        };
        clocked.chain(timed).map(engine).collect()
    }

    /// Only the device's own memory counts, unless it has none.
    fn memory(&self) -> Option<Memory> {
        // Of the keys for one region, the later says better what the client takes up.
        let all = self.named("total-").filter(|(name, _)| !name.starts_with("cycles-"));
        let mut regions =
            BTreeMap::from_iter(all.chain(self.named("memory-")).chain(self.named("resident-")));
        let is_the_devices = |name: &str| DEVICE_REGIONS.iter().any(|it| name.starts_with(it));
        if regions.keys().any(|name| is_the_devices(name)) {
            regions.retain(|name, _| is_the_devices(name));
        }
        let memory = |(name, bytes): (&str, u64)| {
            let shared = self.get("shared-", name).unwrap_or(0).min(bytes);
            Memory { private: bytes - shared, shared }
        };
        regions.into_iter().map(memory).reduce(|a, b| Memory {
            private: a.private.saturating_add(b.private),
            shared: a.shared.saturating_add(b.shared),
        })
    }
}

impl Client {
    /// `None` if the driver does not identify its clients.
    pub fn parse(fdinfo: &str) -> Option<Self> {
        let keys = Keys::parse(fdinfo);
        Some(Self {
            id: keys.get("client-id", "")?,
            engines: keys.engines(),
            memory: keys.memory(),
            has_active_buffers: keys.named("active-").any(|(_, bytes)| bytes > 0),
        })
    }
}
