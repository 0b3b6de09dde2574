//! Judges a GPU by its error counts and the kernel log. A partition is judged by its card's.

use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Device, Result, pci};

use crate::kernel_log::{self, Event};
use crate::ras::{self, Block};
use crate::{Amd, readings};

/// While a fault that needs a reset stands: how many maintenances had ended before it.
const FAULT: &str = "fault";
/// There once the card has been reset since that fault.
const WAS_RESET: &str = "was-reset";
/// When the reset that is under way began.
const RESETTING: &str = "resetting";

/// In microseconds. The driver logs no end to a reset that it finds needless.
const LONGEST_RESET: u64 = 120_000_000;
/// Corrected errors between two checks. A few are normal.
const BURST: u64 = 100;

struct Check<'a> {
    occasion: &'a Occasion,
    kept: Baselines,
    faults: Vec<Verdict>,
    report: Report,
}

impl Health for Amd {
    fn check(
        device: &Device,
        occasion: &Occasion,
        previous: Option<&Verdict>,
        state: &[u8],
    ) -> Result<Report> {
        let address = device.pci.as_deref().ok_or("it has no PCI address")?;
        let kept = Baselines::recall(state, occasion);
        let mut check = Check { occasion, kept, faults: Vec::new(), report: Report::new(None) };
        match &occasion.trigger {
            Trigger::Timer => {
                let card = pci::Function::at(address).entry();
                readings::take(device, &card, &mut check.report);
                check.examine(&card, previous);
            }
            Trigger::KernelLog(line) => {
                kernel_log::event(line, address).into_iter().for_each(|event| check.hear(event))
            }
            Trigger::DriverEvent(_) => {}
        }
        let judged = matches!(occasion.trigger, Trigger::Timer) || !check.faults.is_empty();
        let verdict = judged.then(|| Verdict::worst(check.faults));
        Ok(Report { verdict, state: check.kept.state(), ..check.report })
    }
}

impl Check<'_> {
    fn hear(&mut self, event: Event) {
        let happened = match event {
            // A job's endless kernel does that. If it harmed the card, a reset follows.
            Event::RingTimeout(ring) => format!("ring {ring} timed out"),
            Event::ResetBegan => {
                self.kept.set(RESETTING, self.occasion.time);
                self.faults.push(being_reset());
                "a GPU reset began".into()
            }
            Event::ResetResuming => "the GPU is resuming after a reset".into(),
            Event::MemoryLost => "the reset lost what was in the GPU's memory".into(),
            Event::ResetDone => {
                self.note_reset();
                "the GPU reset succeeded".into()
            }
            Event::ResetFailed => {
                self.kept.forget(RESETTING);
                self.needs_reset("the driver could not reset it".into());
                "the GPU reset failed".into()
            }
            Event::Uncorrectable => {
                self.needs_reset("it had an uncorrectable hardware error".into());
                "an uncorrectable hardware error was logged".into()
            }
            Event::DriverLoaded => return self.note_reset(),
        };
        self.report.events.push(happened);
    }

    fn examine(&mut self, card: &Entry, previous: Option<&Verdict>) {
        self.count_errors(&ras::blocks(card));
        let pages = ras::bad_pages(card);
        if let Some(pages) = &pages {
            self.report.measure("retired-pages", Some(pages.retired.into()));
            if pages.failed > 0 {
                let reason = format!("bad memory pages could not be retired: {}", pages.failed);
                self.faults.push(Verdict::unhealthy(reason, Remedy::Repair));
            }
            if pages.pending > 0 {
                let reason = format!("bad memory pages wait to be retired: {}", pages.pending);
                self.faults.push(Verdict::degraded(reason, Remedy::Time));
            }
        }

        match self.kept.get(RESETTING).map(|began| self.occasion.time.saturating_sub(began)) {
            Some(..LONGEST_RESET) => self.faults.push(being_reset()),
            _ => self.kept.forget(RESETTING),
        }

        // The driver resets a card after every such error, so that alone shows nothing.
        let attended = self.kept.get(FAULT).is_some_and(|before| before != self.maintenances());
        if attended && self.kept.get(WAS_RESET).is_some() {
            self.kept.forget(FAULT);
            self.kept.forget(WAS_RESET);
        }
        if self.kept.get(FAULT).is_some() {
            let reason = "it has had a hardware error, and needs a reset";
            self.faults.push(Verdict::unhealthy(reason, Remedy::Reset));
        }
        self.report.fixed = self.faults.iter().all(|fault| fault.remedy == Remedy::Time)
            && previous.is_some_and(|fault| match fault.remedy {
                Remedy::Time => false,
                Remedy::Reset => true,
                Remedy::Repair => pages.is_some(),
            });
    }

    fn count_errors(&mut self, blocks: &[Block]) {
        let mut corrected = 0_u64;
        for Block { name, uncorrectable, correctable, deferred } in blocks {
            let key = format!("{name}-ue");
            if uncorrectable.is_some_and(|count| Some(count) < self.kept.get(&key)) {
                // Only a driver that starts afresh counts down.
                self.note_reset();
            }
            if let rise @ 1.. = self.kept.rise(&key, *uncorrectable) {
                self.needs_reset(format!(
                    "uncorrectable errors in its {name} block rose by {rise}"
                ));
            }
            if let rise @ 1.. = self.kept.rise(&format!("{name}-de"), *deferred) {
                let reason = format!("deferred errors in its {name} block rose by {rise}");
                self.faults.push(Verdict::degraded(reason, Remedy::Time));
            }
            corrected =
                corrected.saturating_add(self.kept.rise(&format!("{name}-ce"), *correctable));
        }
        if corrected >= BURST {
            let reason = format!("it corrected {corrected} errors since the last check");
            self.faults.push(Verdict::degraded(reason, Remedy::Time));
        }
        // A sum that lacks a block would look like a counter that fell.
        let total = |count: fn(&Block) -> Option<u64>| {
            let counts = blocks.iter().map(|block| count(block).map(|count| count as f64));
            counts.sum::<Option<f64>>().filter(|_| !blocks.is_empty())
        };
        self.report.measure("uncorrectable-errors-total", total(|block| block.uncorrectable));
        self.report.measure("correctable-errors-total", total(|block| block.correctable));
    }

    fn needs_reset(&mut self, reason: String) {
        self.kept.set(FAULT, self.maintenances());
        self.kept.forget(WAS_RESET);
        self.faults.push(Verdict::unhealthy(reason, Remedy::Reset));
    }

    fn note_reset(&mut self) {
        self.kept.forget(RESETTING);
        if self.kept.get(FAULT).is_some() {
            self.kept.set(WAS_RESET, 1);
        }
    }

    fn maintenances(&self) -> u64 {
        self.occasion.maintenances.into()
    }
}

fn being_reset() -> Verdict {
    Verdict::unhealthy("the driver is resetting it", Remedy::Time)
}
