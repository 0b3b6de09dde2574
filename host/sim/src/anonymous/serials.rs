//! Finds serial numbers without knowing a vendor: by their shape, by the name that they go under,
//! and by being what a plugin built an id from.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use hostler_core::{Attributes, Device, Value};
use regex_lite::{Captures, Regex};

use super::pattern;
use crate::recording::{Nvml, Recording};

const LONGEST: usize = 128;
const NAMES: &str = r"serial|uuid|guid|(?:unique|hive|asic)[ _-]?id|asset[ _-]?tag|(?:\b|_)s/?n\b";

static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?i){NAMES}")));
/// A name and its value, as plain text, JSON or XML has them.
static NAMED: LazyLock<Regex> = LazyLock::new(|| {
    let rest = r#"(?:[ _-]?(?:number|num|no|id|#))?["'.]*(?: is\b)?[ \t]*[:=> \t][ \t"']*"#;
    pattern(&format!(r"(?i)(?:{NAMES}){rest}([a-z0-9][\w.:-]*[a-z0-9])"))
});
/// A UUID; a GUID, alone or at the end of a GID; a hardware address; the id of an EC2 instance.
static SHAPED: LazyLock<Regex> = LazyLock::new(|| {
    let shapes =
        r"(H{8}(?:-H{4}){3}-H{12})|\b(?:H{4}:){0,4}((?:H{4}:){3}H{4})\b|\b((?:H{2}:){5,}H{2})\b";
    pattern(&format!(r"{shapes}|\bi-(H{{17}})\b").replace('H', "[[:xdigit:]]"))
});
static PCI_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(&r"^(?:H{4,8}:H{2}:H{2}(?:\.[0-7])?|H{2}:H{2}\.[0-7])$".replace('H', "[[:xdigit:]]"))
});

/// Blanks the serial numbers in a text that only people read, and that so needs no aliases.
pub(super) fn without_serials(text: &str) -> String {
    static LONG_NUMBER: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"\b(?:0x)?[[:xdigit:]]{13,}\b"));
    let labelled = |found: &Captures| match is_distinctive(&found[1]) {
        true => found[0].replace(&found[1], "…"),
        false => found[0].to_owned(),
    };
    let text = SHAPED.replace_all(text, "…");
    LONG_NUMBER.replace_all(&NAMED.replace_all(&text, labelled), "…").into_owned()
}

#[derive(Default)]
pub(super) struct Serials {
    /// As they are written, in lower case.
    pub found: BTreeSet<String>,
    pub too_short: BTreeSet<String>,
}

impl Serials {
    pub fn of(recording: &Recording, devices: &[Device]) -> Self {
        let mut serials = Self::default();
        recording.paths().for_each(|path| _ = serials.take_shaped(path));
        for (path, bytes) in &recording.files {
            if NAME.is_match(path.rsplit('/').next().unwrap_or_default())
                && let Some(bytes) = bytes
            {
                let text = String::from_utf8_lossy(&bytes.0);
                let values = text.split(['\n', '\0']).filter(|line| !NAMED.is_match(line));
                values.for_each(|value| serials.take(value));
            }
        }
        let mut words = BTreeSet::new();
        for text in recording.texts() {
            serials.take_shaped(&text);
            NAMED.captures_iter(&text).for_each(|named| serials.take(&named[1]));
            serials.take_columns(&text);
            let each = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.:".contains(c));
            // A colon may be part of a serial number, or come between it and its name.
            words.extend(each.flat_map(|word| word.split(':').chain([word])).map(String::from));
        }
        if let Nvml::Snapshot(snapshot) = &recording.nvml {
            for gpu in &snapshot.gpus {
                let instances = gpu.instances.iter().map(|each| (&each.uuid, &each.attributes));
                for (uuid, attributes) in instances.chain([(&gpu.uuid, &gpu.attributes)]) {
                    serials.take(uuid);
                    serials.take_attributes(attributes);
                }
            }
        }
        devices.iter().for_each(|device| serials.take_attributes(&device.attributes));
        for word in
            words.iter().filter(|word| identifies_a_card(word, devices) || is_code(word, devices))
        {
            if !recording.paths().any(|path| path.contains(word.as_str())) {
                serials.take(word);
            }
        }
        serials
    }

    /// Takes every UUID, GUID and hardware address in a text, and says whether there was any.
    fn take_shaped(&mut self, text: &str) -> bool {
        let each = SHAPED.captures_iter(text).filter_map(|found| found.iter().flatten().last());
        each.map(|shaped| self.insert(shaped.as_str())).count() > 0
    }

    /// Takes the values below a heading like `Serial`, in a table or in CSV.
    fn take_columns(&mut self, text: &str) {
        static GAP: LazyLock<Regex> = LazyLock::new(|| pattern(r"\s*[,|\t]\s*|\s{2,}"));
        let (mut width, mut columns) = (0, Vec::new());
        for line in text.lines() {
            let mut cells = Vec::from_iter(GAP.split(line.trim()));
            if cells.len() == 1 {
                cells = line.split_whitespace().collect();
            }
            let has_values = line.contains(|c: char| c.is_ascii_digit() || ":=".contains(c));
            if !has_values && NAME.is_match(line) {
                width = cells.len();
                columns = (0..width).filter(|&at| NAME.is_match(cells[at])).collect();
            } else if cells.len() == width {
                let values = columns.iter().map(|&at| cells[at]).filter(|cell| !cell.contains(' '));
                values.for_each(|value| self.take(value));
            }
        }
    }

    fn take_attributes(&mut self, attributes: &Attributes) {
        for (_, value) in attributes.iter().filter(|(name, _)| NAME.is_match(name)) {
            match value {
                Value::Text(text) => self.take(text),
                Value::Integer(number) => self.take(&number.to_string()),
                Value::Flag(_) | Value::Real(_) => {}
            }
        }
    }

    /// Takes what stands where a serial number should. It may be a word like `Unknown`.
    fn take(&mut self, value: &str) {
        let value = value.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        if self.take_shaped(value) || value.len() > LONGEST || PCI_ADDRESS.is_match(value) {
            return;
        }
        let value = value.strip_prefix("0x").unwrap_or(value);
        // Plugins may rely on a tag like `GPU-`.
        let is_tag = |tag: &str| {
            tag.bytes().all(|b| b.is_ascii_alphabetic())
                && !tag.bytes().all(|b| b.is_ascii_hexdigit())
        };
        let untagged = value.split_once(['-', '_', ':']).filter(|(tag, _)| is_tag(tag));
        let value =
            untagged.map(|(_, rest)| rest).filter(|rest| is_distinctive(rest)).unwrap_or(value);
        // Under such a name even a short number is one, unless it could be part of a PCI address.
        let is_number = value.len() >= 4 && !value.starts_with('0') && value.parse::<u32>().is_ok();
        if is_distinctive(value) || is_number {
            self.insert(value);
        } else if value.contains(|c| matches!(c, '1'..='9')) {
            self.too_short.insert(value.into());
        }
    }

    fn insert(&mut self, value: &str) {
        let value = value.to_ascii_lowercase();
        // All zeros or all ones mean that there is none.
        let is_only = |digit: char| value.chars().all(|c| c == digit || !c.is_ascii_alphanumeric());
        if !is_only('0') && !is_only('f') {
            self.found.insert(value);
        }
    }
}

/// Whether a value is unlikely to be anything else, wherever it occurs.
fn is_distinctive(value: &str) -> bool {
    let count = |class: fn(&u8) -> bool| value.bytes().filter(class).count();
    match (count(u8::is_ascii_digit), count(u8::is_ascii_alphabetic)) {
        (0, letters) => {
            let is_code = letters == count(u8::is_ascii_uppercase) && !value.contains(' ');
            letters >= 8 && (is_code || letters == count(u8::is_ascii_hexdigit))
        }
        (digits, 0) => digits >= 6,
        (digits, letters) => digits + letters >= 4,
    }
}

/// Whether a word is like `QX4817K2`, which is no number and no model.
fn is_code(word: &str, devices: &[Device]) -> bool {
    word.len() >= 8
        && word.bytes().all(|b| b.is_ascii_uppercase() || b.is_ascii_digit())
        && word.bytes().filter(u8::is_ascii_digit).count() >= 4
        && word.contains(|c| matches!(c, '1'..='9'))
        && !word.bytes().all(|b| b.is_ascii_hexdigit())
        && !devices.iter().any(|device| device.model.contains(word))
}

/// Whether a word is in the ids of one card's devices alone, and is not the card's model.
fn identifies_a_card(word: &str, devices: &[Device]) -> bool {
    let word = word.strip_prefix("0x").unwrap_or(word).to_ascii_lowercase();
    if word.len() < 6 || !word.contains(|c: char| c.is_ascii_digit()) {
        return false;
    }
    let has = |text: &str| text.to_ascii_lowercase().contains(&word);
    let mut owners = devices.iter().filter(|device| has(device.id.as_str()));
    owners.next().is_some_and(|first| {
        !has(&first.model) && owners.all(|other| other.pci.is_some() && other.pci == first.pci)
    })
}
