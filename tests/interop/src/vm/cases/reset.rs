//! Cards that the kernel has given up after a fatal PCIe error, and that Hostler resets by itself.

use anyhow::{Result, ensure};
use hostler_api::Health;

use crate::checks::{Checks, same};
use crate::vm::cards::{Card, End, GPUS, Severity};
use crate::vm::machine::Vm;
use crate::vm::wait::eventually;

pub fn after_fatal_error(vm: &mut Vm, checks: &mut Checks) -> Result<()> {
    // The first card shows the kernel's console.
    let [other, busy, idle] = GPUS;
    vm.configure("[health]\nauto-reset = true")?;
    let (holder, bystander) = (vm.root().job_on(busy)?, vm.root().job_on(other)?);
    same("recovered", vm.inject(busy, End::Device, Severity::Fatal)?, false)?;
    vm.wait_for(&[busy], Health::Unhealthy)?;
    same("recovered", vm.inject(idle, End::RootPort, Severity::Fatal)?, false)?;

    checks.check("an idle card is reset, and a job gets it in working order", || heals(vm, idle));
    checks.check("a card that failed earlier is left alone while its job runs", || {
        same("writes", writes_to(vm, busy)?, "")?;
        same("memory address", memory_address(vm, busy)?, 0)?;
        vm.has_health(&[busy], Health::Unhealthy)
    });
    holder.end()?;
    checks.check("once that job has ended, its card is reset too", || heals(vm, busy));
    checks.check("a job that ran all along still has its own card, and no other", || {
        vm.has_health(&[other], Health::Healthy)?;
        vm.opens_only(&bystander, &[other])
    });
    bystander.end()?;
    checks.check("the card that shows the console is not reset", || {
        let answer = vm.sh(&format!("! hostler reset {} 2>&1", other.address()))?;
        ensure!(answer.contains("shows the kernel's console"), "it says: {answer}");
        same("writes", writes_to(vm, other)?, "")
    });
    Ok(())
}

fn heals(vm: &Vm, card: Card) -> Result<()> {
    eventually(|| same("writes", writes_to(vm, card)?, "unbind reset remove rescan"))?;
    vm.wait_for(&[card], Health::Healthy)?;
    ensure!(memory_address(vm, card)? != 0, "the card has no memory address");
    // The driver learns the modes from the card, so it has had an answer since the reset.
    vm.sh(&format!("grep -q x {}/drm/card*/card*-Virtual-*/modes", card.sysfs()))?;
    let job = vm.root().job_on(card)?;
    vm.opens_only(&job, &[card])?;
    job.end()
}

/// The names of the files that plugins have written to for this card, as the events have them.
fn writes_to(vm: &Vm, card: Card) -> Result<String> {
    let events = vm.sh("hostler events")?;
    let start = format!("gpu {} gets a write", GPUS.iter().take_while(|&&it| it != card).count());
    let own = events.lines().filter(|line| line.contains(&start));
    let paths = own.filter_map(|line| line.split(' ').find(|word| word.starts_with("/sys/")));
    Ok(Vec::from_iter(paths.filter_map(|path| path.rsplit('/').next())).join(" "))
}

/// The card's own record of where its registers are, which a reset of its link wipes.
fn memory_address(vm: &Vm, card: Card) -> Result<u32> {
    let register = vm.sh(&format!("setpci -s {} BASE_ADDRESS_1", card.address()))?;
    Ok(u32::from_str_radix(&register, 16)?)
}
