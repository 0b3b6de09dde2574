//! The operator's `[plugins.vfio.settings]`.

use hostler_sdk::pci::Function;
use hostler_sdk::{Attribute, Result, Value, settings};

use crate::group::{self, Group};

pub struct Settings {
    /// `None` if the operator has not chosen.
    devices: Option<Vec<Selector>>,
    without_reset: Vec<Selector>,
}

enum Selector {
    All,
    Nothing,
    Accelerators,
    Address(String),
    Product(String),
}

impl Settings {
    /// Any mistake is an error, since a guess could take a device from a virtual machine.
    pub fn read() -> Result<Self> {
        let mut read = Self { devices: None, without_reset: Vec::new() };
        for Attribute { name, value } in settings::all() {
            // The items of a list are named like `devices.0`.
            let item = name.split_once('.').filter(|(_, place)| place.parse::<u32>().is_ok());
            let key = item.map_or(&*name, |(key, _)| key);
            let list = match key {
                "devices" => read.devices.get_or_insert_default(),
                "without-reset" => &mut read.without_reset,
                _ => {
                    return Err(format!(
                        "plugins.vfio.settings has {key:?}, but its keys are devices and \
                         without-reset"
                    ));
                }
            };
            list.push(Selector::parse(&value).ok_or_else(|| {
                format!(
                    "plugins.vfio.settings.{name} must be an address like \"0000:3b:00.0\", a \
                     product like \"10de:2330\", \"accelerators\", \"all\" or \"none\""
                )
            })?);
        }
        Ok(read)
    }

    /// Being bound does not say whom a function is for. That of a stopped virtual machine or service
    /// looks free, and libvirt binds functions by itself, so the operator must choose.
    pub fn leases(&self, group: &Group) -> bool {
        self.devices.iter().flatten().any(|selector| selector.selects(group))
    }

    pub fn may_lack_reset(&self, function: &Function) -> bool {
        self.without_reset.iter().any(|selector| selector.matches(function))
    }

    /// Says why a device that the operator may expect is not listed.
    pub fn note(&self, chosen: &[Group], others: &[Group]) -> Option<String> {
        let Some(selectors) = &self.devices else {
            // A NIC or a disk on `vfio-pci` is rarely meant for jobs.
            let mut functions = others.iter().map(Group::main_function);
            let address = &functions.find(|it| group::is_accelerator(it))?.address;
            return Some(format!(
                "it leaves {address} alone, which may be a virtual machine's; set \
                 plugins.vfio.settings.devices to \"accelerators\" to lease it, or to \"none\""
            ));
        };
        let mut unused =
            selectors.iter().filter(|it| !chosen.iter().any(|group| it.selects(group)));
        unused.find_map(|selector| match selector {
            Selector::Address(name) | Selector::Product(name) => {
                Some(format!("its settings name {name}, which is not bound to vfio-pci"))
            }
            _ => None,
        })
    }
}

impl Selector {
    fn parse(value: &Value) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        let text = text.to_ascii_lowercase();
        let shape = text.replace(|c: char| c.is_ascii_hexdigit(), "0");
        Some(match (&*text, &*shape) {
            ("all", _) => Self::All,
            ("none", _) => Self::Nothing,
            ("accelerators", _) => Self::Accelerators,
            (_, "0000:0000") => Self::Product(text),
            // `lspci` leaves the first domain out.
            (_, "00:00.0") => Self::Address(format!("0000:{text}")),
            (_, "0000:00:00.0" | "00000:00:00.0") => Self::Address(text),
            _ => return None,
        })
    }

    fn selects(&self, group: &Group) -> bool {
        group.bound.iter().any(|function| self.matches(function))
    }

    fn matches(&self, function: &Function) -> bool {
        match self {
            Self::All => true,
            Self::Nothing => false,
            Self::Accelerators => group::is_accelerator(function),
            Self::Address(address) => function.address == *address,
            Self::Product(product) => group::product(function).as_ref() == Some(product),
        }
    }
}
