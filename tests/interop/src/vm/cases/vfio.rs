//! The `vfio` plugin, on the real `vfio-pci` driver and through its real ioctls.

use anyhow::{Result, ensure};
use hostler_api::Health;

use crate::checks::{Checks, same};
use crate::vm::cards::{Card, End, GPUS, VFIO};
use crate::vm::machine::Vm;
use crate::vm::shell::Process;
use crate::vm::wait::eventually;

/// What a job runs to read its card's register, or with a value to set it.
const REGISTER: &str = "vfio-register group $VFIO_PCI_ADDRESSES $VFIO_GROUPS";

pub fn leases(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let card = GPUS[2];
    let address = card.address();
    bind(vm, &address)?;
    vm.configure("[plugins.vfio.settings]\ndevices = 'accelerators'")?;
    checks.check("a rule of `generic` keeps a GPU that moves to vfio-pci", || {
        eventually(|| same("class", vm.device(card)?.class, "vfio"))?;
        eventually(|| vm.is_leased(card))?;
        same("plugin", vm.device(card)?.plugin, "generic")?;
        same("resets", resets(vm)?, "")
    });
    remove_generic_rule(vm)?;
    checks.check(
        "without that rule, `vfio` takes the GPU and leaves the other cards alone",
        || {
            eventually(|| same("plugin", vm.device(card)?.plugin, "vfio"))?;
            same("devices", vm.status()?.devices.len(), GPUS.len())
        },
    );
    let group = vm.device(card)?.index;
    let outside = format!("vfio-register group {address} {group}");

    let (alice, bob) = (vm.log_in("alice")?, vm.log_in("bob")?);
    vm.wait_for(&[card], Health::Healthy)?;
    let job = alice.job_on(card)?;
    checks.check("a job opens its group and its device, and writes to a register", || {
        same("register", job.sh(&format!("{REGISTER} 3"))?, "3")
    });
    checks.check("another user and another job are denied the group", || {
        let other = bob.job_on(GPUS[1])?;
        let refused = format!("! {outside} 2>&1");
        let denial = format!("vfio-register: /dev/vfio/{group}: Operation not permitted");
        same("the login", bob.sh(&refused)?, denial.as_str())?;
        same("the job", other.sh(&refused)?, denial.as_str())?;
        other.end()
    });
    // The driver resets a card when it is opened or closed. This write escapes that, so only
    // Hostler's own reset can undo it.
    let behind = format!("vfio-register sysfs {address} -");
    vm.sh(&format!("echo on >{}/power/control; {behind} 3", card.sysfs()))?;
    same("the register during the lease", vm.sh(&behind)?, "3")?;
    job.end()?;
    checks.check("what one lease left in the card is gone for the next", || {
        let next = bob.job(&format!("--device {address}"))?;
        same("resets", resets(vm)?, address.as_str())?;
        same("the register before any open", vm.sh(&behind)?, "0")?;
        same("the register in the job", next.sh(REGISTER)?, "0")?;
        next.end()
    });
    eventually(|| same("leases", vm.status()?.leases.len(), 0))?;

    let earlier = resets(vm)?;
    let hold = format!("vfio-register hold {address} {group} 3 >/tmp/held & echo $!");
    let holder = vm.sh(&format!("{hold}; until test -s /tmp/held; do sleep 0.1; done"))?;
    checks.check("a program without a lease keeps its card, which nothing resets", || {
        vm.sh("systemctl restart hostler")?;
        let in_use = format!("a process without a lease is using IOMMU group {group}");
        for command in [format!("run --device {address} -- true"), format!("reset {address}")] {
            let answer = vm.sh(&format!("! hostler {command} 2>&1"))?;
            ensure!(answer.contains(&in_use), "`hostler {command}` says: {answer}");
        }
        same("resets", resets(vm)?, earlier.as_str())?;
        vm.sh(&format!("kill -USR1 {holder}"))?;
        eventually(|| same("the register", vm.sh("cat /tmp/held")?, "3\n3"))
    });
    vm.sh(&format!("kill {holder}"))?;
    checks.check("once that has ended, the operator can reset the card", || {
        vm.sh(&format!("hostler reset {address}"))?;
        same("resets", resets(vm)?, format!("{earlier} {address}"))
    });
    checks.check("`doctor` says so if only root may open the group", || {
        let note = vm.sh(&format!("chmod 600 {}; hostler doctor", vm.nodes(card)?.join(" ")))?;
        ensure!(note.contains("only root may open"), "it says: {note}");
        Ok(())
    });
    checks.check("`selftest` agrees with lspci, and resets nothing", || {
        let before = resets(vm)?;
        super::selftest::has_passed(vm, "vfio", &["discovery", "all-nodes"])?;
        same("resets", resets(vm)?, before)
    });
    Ok(())
}

/// A card with two functions, which the IOMMU cannot tell apart.
pub fn groups(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let card = VFIO[0];
    let (first, second) = (card.address(), card.address().replace(".0", ".1"));
    super::hotplug::pull(vm, card)?;
    remove_generic_rule(vm)?;
    vm.configure("[plugins.vfio.settings]\ndevices = 'all'")?;
    // The kernel looks at a slot once its first function is there. It puts a plugged function into
    // a neighbour's group only if both say that they have neighbours.
    let balloon = format!("virtio-balloon-pci,bus={}", card.id(End::RootPort));
    for (definition, function) in [(balloon, 1), (card.definition(End::Device), 0)] {
        vm.monitor(&format!("device_add {definition},addr=0.{function},multifunction=on"))?;
    }
    let group = |address| format!("readlink --verbose /sys/bus/pci/devices/{address}/iommu_group");
    let groups = eventually(|| Ok([vm.sh(&group(&first))?, vm.sh(&group(&second))?]))?;
    same("the second function's group", &groups[1], &groups[0])?;

    checks.check("a group with a function on another driver is listed, and refused", || {
        is_withheld(vm, card, &format!("not viable, because virtio-pci drives {second}"))
    });
    bind(vm, &second)?;
    checks.check("with both functions bound, a job gets both, and both are reset after it", || {
        vm.wait_for(&[card], Health::Healthy)?;
        let job = vm.log_in("alice")?.job_on(card)?;
        same("addresses", job.sh("echo $VFIO_PCI_ADDRESSES")?, format!("{first},{second}"))?;
        same("register", job.sh(&format!("vfio-register group {second} $VFIO_GROUPS 1"))?, "1")?;
        vm.opens_only(&job, &[card])?;
        job.end()?;
        eventually(|| same("resets", resets(vm)?, format!("{first} {second}")))
    });
    // Linux has this file since 5.15.
    let methods = format!("/sys/bus/pci/devices/{second}/reset_method");
    if vm.sh(&format!("test -e {methods}")).is_ok() {
        let job = vm.root().job(&format!("--device {first}"))?;
        vm.sh(&format!("echo >{methods}"))?;
        job.end()?;
        checks.check("a group that can no longer be reset goes to no other job", || {
            is_withheld(vm, card, &format!("{second} has no reset method"))
        });
    }
    Ok(())
}

fn bind(vm: &Vm, address: &str) -> Result<()> {
    vm.sh(&format!(
        "cd /sys/bus/pci/devices/{address}
        echo vfio-pci >driver_override
        echo {address} >driver/unbind
        echo {address} >/sys/bus/pci/drivers_probe
        udevadm settle"
    ))
    .map(drop)
}

fn remove_generic_rule(vm: &Vm) -> Result<()> {
    vm.sh("sed --in-place '/^vfio = /d' /etc/hostler/hostler.toml; systemctl reload hostler")
        .map(drop)
}

fn is_withheld(vm: &Vm, card: Card, words: &str) -> Result<()> {
    eventually(|| {
        let reason = vm.device(card)?.reason.unwrap_or_default();
        ensure!(reason.contains(words), "the reason is {reason:?}");
        Ok(())
    })?;
    vm.is_refused(card).map(drop)
}

/// The addresses of the functions that have been reset, as the events have them.
fn resets(vm: &Vm) -> Result<String> {
    let events = vm.sh("hostler events")?;
    let folders = events.split(' ').filter_map(|word| word.strip_suffix("/reset"));
    Ok(Vec::from_iter(folders.filter_map(|folder| folder.rsplit('/').next())).join(" "))
}
