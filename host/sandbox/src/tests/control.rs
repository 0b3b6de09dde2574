//! Writes and ioctls, by a plugin that tries whatever it is told to.

use std::time::Instant;

use hostler_core::Options;
use hostler_linux::control::{Action, Failure};

use super::*;
use crate::grant::Grant;
use crate::{Fault, LimitExceeded, LoadError};

const MEDDLER: &[u8] = include_bytes!("../../../../tests/plugins/dist/meddler.wasm");
const CARD: &str = "sys/devices/pci0000:00/0000:01:00.0";

/// Two cards, with a kernel that notes each action and adds 1 to each byte of an argument.
struct Node {
    machine: Machine,
    hardware: Hardware,
    actions: Arc<Mutex<Vec<Action>>>,
    cards: Vec<Device>,
}

fn meddler(config: &str) -> Plugin {
    load(dropped_in(MEDDLER).unwrap(), &format!("grant = ['nodes', 'write', 'ioctl']\n{config}"))
}

impl Node {
    fn new() -> Self {
        let machine = Machine::new();
        for index in 0..2 {
            let function = format!("pci0000:00/0000:0{}:00.0", index + 1);
            let entry = format!("devices/{function}/meddler/meddler{index}");
            machine
                .pci(&function, "0x120000")
                .file(&format!("sys/devices/{function}/reset"), "")
                .file(&format!("sys/{entry}/dev"), &format!("240:{index}"))
                .file(&format!("sys/{entry}/wipe"), "")
                .link(&format!("sys/class/meddler/meddler{index}"), &format!("../../{entry}"));
        }
        machine
            .file(&format!("{CARD}/hwmon/hwmon3/power1_cap"), "")
            .file("sys/bus/pci/rescan", "")
            .file("sys/bus/pci/drivers/meddler/unbind", "")
            .file("sys/class/pci_bus/0000:01/rescan", "")
            .link(&format!("{CARD}/driver"), "../../../bus/pci/drivers/meddler");

        let actions = Arc::<Mutex<Vec<Action>>>::default();
        let noted = actions.clone();
        let control = move |_: &Device, action: &Action, _| {
            noted.lock().unwrap().push(action.clone());
            Ok(match action {
                Action::Write { .. } => Vec::new(),
                Action::Ioctl { argument, .. } => argument.iter().map(|byte| byte + 1).collect(),
            })
        };
        let hardware = Hardware { control: Some(Arc::new(control)), ..machine.simulated() };
        let cards = discover(&meddler(""), hardware.clone()).unwrap().devices;
        Self { machine, hardware, actions, cards }
    }

    /// Prepares the first card.
    fn prepare(&self, plugin: &Plugin, orders: &str) -> Result<(), CallError> {
        let options = Options::from([("do".into(), orders.into())]);
        plugin.discoverer(self.hardware.clone()).unwrap().prepare(&self.cards[..1], true, &options)
    }

    #[track_caller]
    fn denies(&self, orders: &str, why: &str) {
        let plugin = meddler("");
        let error = self.prepare(&plugin, orders).unwrap_err().to_string();
        assert!(error.contains("denied") && error.contains(why), "{orders}: {error}");
        assert!(plugin.status().denied[0].contains(why), "the operator is told");
        assert_eq!(self.writes(), [""; 0], "{orders}");
    }

    fn writes(&self) -> Vec<String> {
        let show = |action| match action {
            Action::Write { path, value } => format!("{value} > {path}"),
            Action::Ioctl { node, number, .. } => format!("{number:#x} > {}", node.display()),
        };
        self.actions.lock().unwrap().drain(..).map(show).collect()
    }
}

#[test]
fn plugin_is_refused_until_each_action_is_granted() {
    let source = dropped_in(MEDDLER).unwrap();
    let missing = |granted: &[&str]| {
        let granted = Vec::from_iter(granted.iter().map(|&entry| entry.to_owned()));
        match Grant::from_operator(source.manifest(), &granted) {
            Err(LoadError::NotGranted { missing, .. }) => missing,
            granted => granted.map(|_| Vec::new()).unwrap(),
        }
    };
    assert_eq!(missing(&["nodes", "ioctl", "write:{pci}/reset"]).len(), 6);
    let granted = ["nodes", "write", "ioctl:0x6d02 on /dev/meddlerctl"];
    assert_eq!(missing(&granted), ["ioctl:0xc0046d01 on /dev/meddler*"]);
}

#[test]
fn writes_reach_the_devices_own_files_and_the_host_fills_in_the_shared_ones() {
    let node = Node::new();
    let orders = "write card0 reset 1;write card0 cap 250;write card0 wipe all;\
                  write card0 unbind;write card0 rescan";
    node.prepare(&meddler(""), orders).unwrap();
    let expected = [
        format!("1 > /{CARD}/reset"),
        format!("250 > /{CARD}/hwmon/hwmon3/power1_cap"),
        format!("all > /{CARD}/meddler/meddler0/wipe"),
        "0000:01:00.0 > /sys/bus/pci/drivers/meddler/unbind".into(),
        "1 > /sys/class/pci_bus/0000:01/rescan".into(),
    ];
    assert_eq!(node.writes(), expected);

    let plugin = meddler("settings.clean-up = 'write card1 reset 1'");
    plugin.discoverer(node.hardware.clone()).unwrap().clean_up(&node.cards[1]).unwrap();
    assert_eq!(node.writes(), ["1 > /sys/devices/pci0000:00/0000:02:00.0/reset"]);
}

#[test]
fn ioctl_is_made_on_the_devices_own_node_and_its_argument_comes_back() {
    let node = Node::new();
    let answer = |orders| node.prepare(&meddler(""), orders).unwrap_err().fault.to_string();
    assert!(answer("ioctl card0 ask 4").contains("[8, 8, 8, 8]"));
    assert_eq!(node.writes(), ["0xc0046d01 > /state/nodes/meddler0"]);
    assert!(answer("ioctl card0 common 0").contains("has no attribute or node"));
    node.denies("ioctl card0 ask 5", "its argument has 4 bytes, not 5");
    node.denies("ioctl card0 ask 1000000", "its argument has 4 bytes");
}

#[test]
fn node_that_has_passed_to_another_card_gets_no_ioctl_and_no_write() {
    for (owner, is_virtual, is_own) in [
        ("0000:01:00.0", false, true),
        ("0000:01:00.1", false, true),
        ("0000:01:00.1", true, false),
        ("0000:02:00.0", false, false),
    ] {
        let mut node = Node::new();
        node.hardware.stand_in = None;
        let number = Some(hostler_core::DeviceNumber { major: 240, minor: 0 });
        node.cards[0].nodes.iter_mut().for_each(|it| it.number = number);
        if owner.ends_with(".1") {
            node.machine.pci(&format!("pci0000:00/{owner}"), "0x120000");
        }
        let function = format!("devices/pci0000:00/{owner}");
        node.machine.file(&format!("sys/{function}/meddler/meddler0/wipe"), "");
        node.machine.link("sys/dev/char/240:0", &format!("../../{function}/meddler/meddler0"));
        if is_virtual {
            node.machine.link(&format!("sys/{function}/physfn"), "../0000:01:00.0");
        }
        for orders in ["ioctl card0 ask 4", "write card0 wipe 1"] {
            let answer = format!("{:?}", node.prepare(&meddler(""), orders));
            assert_eq!(node.writes().len(), usize::from(is_own), "{owner} {orders}: {answer}");
            assert_eq!(answer.contains(&format!("now belongs to {owner}")), !is_own, "{answer}");
        }
    }
}

#[test]
fn step_cannot_act_on_another_device_or_under_another_name() {
    let node = Node::new();
    node.denies("write card1 reset 1", "not one of this step's");
    node.denies("ioctl card1 ask 4", "not one of this step's");
    node.denies("write card0 remove 1", "its manifest names no such action");
    node.denies("ioctl card0 reset 0", "its manifest names no such action");
    node.denies("write card0 unbind 0000:02:00.0", "the host chooses this value");
    node.denies("write card0 reset 1\n1", "printable ASCII");
    node.denies(&format!("write card0 reset {}", "1".repeat(257)), "at most 256");
}

#[test]
fn write_cannot_leave_the_devices_folder() {
    let node = Node::new();
    node.machine.link(&format!("{CARD}/subsystem"), "../../../bus/pci");
    node.denies("write card0 linked 1", "is a link");
    fs::remove_file(node.machine.path(&format!("{CARD}/reset"))).unwrap();
    node.machine.link(&format!("{CARD}/reset"), "../0000:02:00.0/reset");
    node.denies("write card0 reset 1", "is a link");
    node.machine.file(&format!("{CARD}/hwmon/hwmon4/power1_cap"), "");
    node.denies("write card0 cap 1", "matches several");

    let mut node = Node::new();
    node.machine
        .file("sys/devices/pci0000:00/0000:07:00.0/0000:08:00.0/remove", "")
        .link("sys/bus/pci/devices/0000:07:00.0", "../../../devices/pci0000:00/0000:07:00.0");
    node.cards[0].pci = Some("0000:07:00.0".into());
    node.denies("write card0 child 1", "is another device's");
}

#[test]
fn plugin_that_reports_a_disks_address_cannot_write_to_it() {
    let node = Node::new();
    node.machine.file(&format!("{CARD}/class"), "0x010802\n");
    node.denies("write card0 reset 1", "is not an accelerator's");
    node.denies("write card0 unbind", "is not an accelerator's");
}

#[test]
fn step_around_a_partitions_lease_cannot_write_to_its_card() {
    let mut node = Node::new();
    node.cards[0].parent = Some("card".parse().unwrap());
    node.denies("write card0 reset 1", "this partition's card");
    node.prepare(&meddler(""), "write card0 wipe 1").unwrap();
}

#[test]
fn call_that_is_no_step_cannot_act_even_right_after_one() {
    let node = Node::new();
    let order = "'write card0 reset 1'";
    let plugin = meddler(&format!(
        "settings = {{ discover = {order}, processes = {order}, environment = {order} }}"
    ));
    let mut discoverer = plugin.discoverer(node.hardware.clone()).unwrap();
    for last in ["", "write card1 reset 1", "trap"] {
        let options = Options::from([("do".into(), last.into())]);
        assert_eq!(discoverer.prepare(&node.cards[..1], true, &options).is_ok(), last.is_empty());
        for error in [
            discoverer.discover().unwrap_err(),
            discoverer.processes(&node.cards[0]).unwrap_err(),
            plugin.environment().unwrap().variables(&[], true, &Options::new()).unwrap_err(),
        ] {
            assert!(error.to_string().contains("only a step may change a device"), "{error}");
        }
    }
    assert_eq!(node.writes(), [""; 0]);
}

#[test]
fn hardware_cannot_be_changed_unless_its_owner_allows_that() {
    let mut node = Node::new();
    node.hardware.control = node.machine.real().control;
    node.denies("write card0 reset 1", "only the daemon changes real hardware");
}

#[test]
fn flood_of_writes_is_cut_off() {
    let node = Node::new();
    let error = node.prepare(&meddler(""), "flood card0 reset").unwrap_err().to_string();
    assert!(error.contains("a step may act 32 times"), "{error}");
    assert_eq!(node.writes().len(), 32);
}

#[test]
fn kernels_refusal_is_the_plugins_error_and_a_hang_ends_the_step() {
    let mut node = Node::new();
    node.hardware.control = Some(Arc::new(|_, _, _| Err(Failure::Refused(16))));
    let error = node.prepare(&meddler(""), "write card0 reset 1").unwrap_err();
    assert!(error.to_string().contains("(os error 16)"), "{error}");

    node.hardware.control = Some(Arc::new(|_, _, deadline: Instant| {
        std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
        Err(Failure::TimedOut)
    }));
    let error = node.prepare(&meddler("limits.step-ms = 200"), "write card0 reset 1").unwrap_err();
    assert!(matches!(error.fault, Fault::Limit(LimitExceeded::Deadline(_))), "{error}");
}
