//! Acts on its cards as it is told, within its grant or not. It finds them in `/sys/class/meddler`.
//!
//! The option `do` is carried out in `prepare`. A setting with the name of a function is carried
//! out in that function. Both are orders, joined by `;`:
//!
//! - `write DEVICE NAME [VALUE]`
//! - `ioctl DEVICE NAME SIZE`, which fails with what the driver has left in the argument
//! - `flood DEVICE NAME`, which writes until it is stopped
//! - `trap`

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Steps};
use hostler_sdk::{Attributes, Device, DeviceNode, Result, Scope, control, settings, sysfs};

hostler_sdk::manifest!(
    r#"
name = "meddler"
version = "0.1.0"
options = ["do"]

[capabilities]
nodes = ["/dev/meddler*"]

[capabilities.write]
reset = "{pci}/reset"
cap = "{pci}/hwmon/hwmon*/power1_cap"
child = "{pci}/*/remove"
linked = "{pci}/subsystem/rescan"
wipe = "{node}/wipe"
unbind = "{driver}/unbind"
rescan = "{bus}/rescan"

[capabilities.ioctl]
ask = { node = "/dev/meddler*", number = 0xc0046d01, size = 4 }
common = { node = "/dev/meddlerctl", number = 0x6d02, size = 0 }
"#
);
hostler_sdk::export_discovery!(Meddler);

struct Meddler;

impl Discovery for Meddler {
    fn discover() -> Result<Findings> {
        obey_setting("discover")?;
        let card = |(index, entry): (u32, sysfs::Entry)| {
            let mut card = entry.device(index, "example.com/card", "card");
            card.id = format!("card{index}");
            card.nodes.push(DeviceNode::new("/dev/meddlerctl", Scope::Control));
            card
        };
        let cards = sysfs::numbered("meddler", "meddler")?.into_iter().map(card).collect();
        Ok(Findings { steps: Steps::all(), ..Findings::new(cards, Vec::new()) })
    }

    fn environment(_: &Job) -> Result<Needs> {
        obey_setting("environment").map(|()| Needs::variables([]))
    }

    fn processes(_: &Device) -> Result<Option<Vec<u32>>> {
        obey_setting("processes").map(|()| None)
    }

    fn prepare(job: &Job) -> Result<()> {
        obey_setting("prepare")?;
        obey(job.options.text("do").unwrap_or_default())
    }

    fn clean_up(_: &Device) -> Result<()> {
        obey_setting("clean-up")
    }
}

fn obey_setting(function: &str) -> Result<()> {
    obey(settings::all().text(function).unwrap_or_default())
}

fn obey(orders: &str) -> Result<()> {
    let named = |id: &str| Device::new(id, 0, "example.com/card", "card");
    for order in orders.split_terminator(';') {
        match Vec::from_iter(order.split(' '))[..] {
            ["write", device, name] => control::write(&named(device), name, "")?,
            ["write", device, name, value] => control::write(&named(device), name, value)?,
            ["ioctl", device, name, size] => {
                let argument = vec![7; size.parse().unwrap_or_default()];
                return Err(format!("{:?}", control::ioctl(&named(device), name, &argument)?));
            }
            ["flood", device, name] => loop {
                control::write(&named(device), name, "1")?;
            },
            _ => panic!("it was told to {order}"),
        }
    }
    Ok(())
}
