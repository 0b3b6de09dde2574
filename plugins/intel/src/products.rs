//! What a PCI device id says about an Intel GPU.

/// The family of a card. An integrated GPU has none.
fn family(id: u16) -> Option<&'static str> {
    match id {
        0x4905..=0x4909 => Some("DG1"),
        0x5690..=0x56bf => Some("Arc A-series"),
        0x56c0..=0x56cf => Some("Data Center GPU Flex"),
        0x0b69 | 0x0b6e | 0x0bd0..=0x0bdb | 0x0be0 | 0x0be1 | 0x0be5 => Some("Data Center GPU Max"),
        0xe200..=0xe2ff => Some("Arc B-series"),
        0x674c..=0x6750 => Some("Crescent Island"),
        _ => None,
    }
}

pub fn is_discrete(id: u16) -> bool {
    family(id).is_some()
}

pub fn model(id: Option<u16>) -> String {
    let Some(id) = id else { return "Intel GPU".into() };
    let family = family(id).unwrap_or("GPU");
    let name = match id {
        0x0bd5 | 0x0bd6 => "Data Center GPU Max 1550",
        0x0bd9..=0x0bdb => "Data Center GPU Max 1100",
        0x56c0 => "Data Center GPU Flex 170",
        0x56c1 => "Data Center GPU Flex 140",
        0x56a0 => "Arc A770",
        0x56a1 => "Arc A750",
        0x56a2 => "Arc A580",
        0x56a5 => "Arc A380",
        0x56a6 => "Arc A310",
        0xe20b => "Arc B580",
        0xe20c => "Arc B570",
        0xe211 => "Arc Pro B60",
        0xe212 => "Arc Pro B50",
        0xe222 => "Arc Pro B65",
        0xe223 => "Arc Pro B70",
        _ => return format!("Intel {family} {id:04x}"),
    };
    format!("Intel {name}")
}
