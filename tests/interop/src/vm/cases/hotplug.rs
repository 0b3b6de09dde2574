//! Cards that leave the bus or lose their driver, and come back.

use anyhow::{Result, ensure};
use hostler_api::Health;

use crate::checks::{Checks, same};
use crate::vm::cards::{Card, End, GPUS, VFIO};
use crate::vm::machine::Vm;
use crate::vm::shell::Job;
use crate::vm::wait::eventually;

pub fn remove(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let card = GPUS[0];
    let leave = format!("echo 1 >{}/remove", card.sysfs());
    leaves_and_returns(vm, checks, card, || vm.sh(&leave), || vm.sh("echo 1 >/sys/bus/pci/rescan"))
}

pub fn unplug(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let card = VFIO[0];
    let come_back = || vm.monitor(&format!("device_add {}", card.definition(End::Device)));
    leaves_and_returns(vm, checks, card, || pull(vm, card), come_back)
}

/// Takes a card out of its slot.
pub fn pull(vm: &Vm, card: Card) -> Result<String> {
    vm.monitor(&format!("device_del {}", card.id(End::Device)))?;
    // qemu lets go of the card when the kernel has turned its slot off.
    eventually(|| {
        let id = format!("id \"{}\"", card.id(End::Device));
        ensure!(!vm.monitor("info pci")?.contains(&id), "the card is still in its slot");
        vm.sh(&format!("test ! -e {}", card.sysfs()))
    })
}

fn leaves_and_returns(
    vm: &Vm,
    checks: &mut Checks,
    card: Card,
    leave: impl FnOnce() -> Result<String>,
    come_back: impl FnOnce() -> Result<String>,
) -> Result<()> {
    let id = vm.device(card)?.id;
    let bystander = vm.root().job_on(GPUS[2])?;
    leave()?;
    checks
        .check("a card that has left is refused", || eventually(|| vm.is_refused(card)).map(drop));
    checks.check("the other cards are healthy", || {
        vm.has_health(&[GPUS[1], GPUS[2], VFIO[1]], Health::Healthy)
    });
    come_back()?;
    checks.check("once it is back, a job that ran all along is denied its nodes", || {
        eventually(|| vm.opens_only(&bystander, &[GPUS[2]]))
    });
    checks.check("it has its old id, and is leased with its nodes", || {
        let job = job_once_back(vm, card)?;
        same("id", vm.device(card)?.id, id)?;
        vm.opens_only(&job, &[card])
    });
    Ok(())
}

pub fn unbind(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    let [held, free, other] = GPUS;
    let (holder, bystander) = (vm.root().job_on(held)?, vm.root().job_on(other)?);
    let old_nodes = vm.nodes(held)?;
    for card in [held, free] {
        vm.sh(&format!("echo {} >{}/driver/unbind", card.address(), card.sysfs()))?;
    }
    checks.check("a card without its driver is refused, and the others are healthy", || {
        eventually(|| vm.is_refused(free))?;
        vm.has_health(&[other, VFIO[0], VFIO[1]], Health::Healthy)
    });

    // The first to be bound gets the lowest free minors, so the two trade theirs.
    for card in [free, held] {
        vm.sh(&format!("echo {} >/sys/bus/pci/drivers_probe; udevadm settle", card.address()))?;
    }
    same("the nodes of the card that was bound first", vm.nodes(free)?, old_nodes)?;
    checks.check("when two cards have traded minors, a lease follows its card", || {
        eventually(|| vm.opens_only(&holder, &[held]))?;
        vm.opens_only(&bystander, &[other])
    });
    checks.check("the free card is leased with its new nodes", || {
        vm.opens_only(&job_once_back(vm, free)?, &[free])
    });
    Ok(())
}

fn job_once_back(vm: &Vm, card: Card) -> Result<Job> {
    vm.wait_for(&[card], Health::Healthy)?;
    vm.root().job_on(card)
}
