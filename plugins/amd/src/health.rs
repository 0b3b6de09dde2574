//! Judges a GPU by its error counts, its readings, its links and the kernel log. A partition is
//! judged by its card's.

use hostler_sdk::health::{Baselines, Health, Occasion, Remedy, Report, Trigger, Verdict};
use hostler_sdk::sysfs::Entry;
use hostler_sdk::{Device, Result, pci};

use crate::kernel_log::{self, Event};
use crate::ras::{self, Block};
use crate::sensors::{self, Answer, Sample};
use crate::{Amd, losses, readings, xgmi};

/// There while a fault that needs a reset stands.
const FAULT: &str = "fault";
/// How many maintenances had ended before it. A state that 0.1.0 wrote lacks it.
const FAULT_AFTER: &str = "fault-after";
/// Once a check has counted uncorrectable errors since that fault: how many blocks it read.
const COUNTED: &str = "fault-counted";
/// When the reset that is under way began.
const RESETTING: &str = "resetting";
/// There once the driver has declined to reset the card.
const REFUSED: &str = "reset-refused";
/// There once the driver has said that the card has too many bad pages. It says so at each boot.
const WORN_OUT: &str = "worn-out";
/// When the present window of corrected errors began, and how many it has had.
const WINDOW_BEGAN: &str = "window-began";
const WINDOW_ERRORS: &str = "window-errors";

/// In microseconds. Older drivers log no end to a reset that another one overtakes.
const LONGEST_RESET: u64 = 120_000_000;
/// Corrected errors between two checks. A few are normal.
const BURST: u64 = 100;
/// Corrected errors in a window of ten minutes, however often the card is checked.
const STORM: u64 = 1000;
const WINDOW: u64 = 600_000_000;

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
            Trigger::Timer => check.examine(device, &pci::Function::at(address).entry(), previous),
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
            Event::Harmless(what) => what.into(),
            Event::ResetDone => {
                // The driver resets a card after every grave error, so this ends no fault.
                self.kept.forget(RESETTING);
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
            // A newer driver also says so while it loads, so the next timed check decides.
            Event::ResetRefused => return self.kept.set(REFUSED, 1),
            Event::Fatal(reason) => {
                self.needs_reset(reason.into());
                // The change of its health is the event, and the driver repeats these lines.
                return;
            }
            Event::Unresponsive => {
                let reason = "its power controller does not answer";
                return self.faults.push(Verdict::unhealthy(reason, Remedy::Time));
            }
            Event::TooManyBadPages => {
                self.kept.set(WORN_OUT, 1);
                return self.faults.push(worn_out());
            }
            // The driver says this only once it has brought the card up and tested its rings.
            Event::DriverLoaded => {
                for key in [FAULT, FAULT_AFTER, COUNTED, RESETTING, REFUSED] {
                    self.kept.forget(key);
                }
                return losses::forget_readings(&mut self.kept);
            }
        };
        self.report.events.push(happened);
    }

    fn examine(&mut self, device: &Device, card: &Entry, previous: Option<&Verdict>) {
        let holders = readings::memory_by_process(device).unwrap_or_default();
        let answer = sensors::ask(card, self.occasion.time, !holders.is_empty());
        let sample = match answer {
            Answer::Fresh(sample) | Answer::Recent(sample) => sample,
            Answer::Asleep => Sample { utilisation: Some(0.0), ..Sample::default() },
            Answer::PowerFailed => Sample::default(),
        };
        readings::report(device, card, &sample, &holders, &mut self.report);

        // The driver refuses every read for as long as a reset lasts, even one that hangs.
        let age = self.kept.get(RESETTING).map(|began| self.occasion.time.saturating_sub(began));
        let is_resetting = age.is_some_and(|age| age < LONGEST_RESET || sample.refuses_all);
        if is_resetting {
            self.faults.push(being_reset());
        } else {
            self.kept.forget(RESETTING);
        }

        // Reading the counts does not put off a suspend, but it needs the card to be awake.
        let is_awake = matches!(answer, Answer::Fresh(_) | Answer::Recent(_));
        let blocks = if is_awake { ras::blocks(card) } else { Vec::new() };
        self.count_errors(&blocks);
        self.look_for_restart(&blocks);
        let was_asked = matches!(answer, Answer::Fresh(_)) && !is_resetting;
        match answer {
            Answer::Fresh(_) if was_asked => {
                let has_counts = blocks.iter().any(|block| block.uncorrectable.is_some());
                losses::note_readings(&mut self.kept, &sample, has_counts);
            }
            // It cannot have been suspended without answering the driver.
            Answer::Asleep => losses::excuse_readings(&mut self.kept),
            Answer::PowerFailed => {
                let reason = "the kernel could not suspend or wake it";
                self.faults.push(Verdict::unhealthy(reason, Remedy::Time));
            }
            Answer::Fresh(_) | Answer::Recent(_) => {}
        }
        self.faults.extend(losses::of_readings(&self.kept));
        let links = if was_asked { xgmi::Links::of(device, card) } else { None };
        let counts = xgmi::counts(device, card, links.as_ref());
        self.faults.extend(losses::of_links(&mut self.kept, counts));
        self.report.measure("fabric-bandwidth", links.map(|it| it.bandwidth(&mut self.kept)));

        let has_page_list = self.count_bad_pages(card);
        self.recall_faults();
        self.report.fixed = self.faults.iter().all(|fault| fault.remedy == Remedy::Time)
            && previous.is_some_and(|fault| match fault.remedy {
                Remedy::Time => false,
                Remedy::Reset => true,
                Remedy::Repair => has_page_list,
            });
    }

    /// Says whether the driver's list could be read.
    fn count_bad_pages(&mut self, card: &Entry) -> bool {
        let Some(pages) = ras::bad_pages(card) else { return false };
        self.report.measure("retired-pages", Some(pages.retired.into()));
        if pages.failed > 0 {
            let reason = format!("bad memory pages could not be retired: {}", pages.failed);
            self.faults.push(Verdict::unhealthy(reason, Remedy::Repair));
        }
        if pages.pending > 0 {
            let reason = format!("bad memory pages wait to be retired: {}", pages.pending);
            self.faults.push(Verdict::degraded(reason, Remedy::Time));
        }
        true
    }

    /// Repeats the faults from earlier checks that still stand.
    fn recall_faults(&mut self) {
        if self.kept.get(REFUSED).is_some() {
            self.kept.forget(REFUSED);
            self.needs_reset("it hung, and the driver is set not to reset it".into());
        }
        if self.kept.get(WORN_OUT).is_some() {
            self.faults.push(worn_out());
        }
        // The count rises only if Hostler has reset the card, or the operator says so.
        if self.kept.get(FAULT_AFTER).is_some_and(|before| before != self.maintenances()) {
            self.end_fault();
        }
        if self.kept.get(FAULT).is_some() {
            self.kept.set(FAULT_AFTER, self.maintenances());
            let reason = "it has had a hardware error, and needs a reset";
            self.faults.push(Verdict::unhealthy(reason, Remedy::Reset));
        }
    }

    fn count_errors(&mut self, blocks: &[Block]) {
        let mut corrected = 0_u64;
        for Block { name, uncorrectable, correctable, deferred } in blocks {
            let key = format!("{name}-ue");
            if uncorrectable.is_some_and(|count| Some(count) < self.kept.get(&key)) {
                // Only a driver that starts afresh counts down.
                self.kept.forget(RESETTING);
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
        if self.add_to_window(corrected) >= STORM {
            let reason = format!("it corrected {STORM} errors or more within ten minutes");
            self.faults.push(Verdict::degraded(reason, Remedy::Time));
        }
        // A sum that lacks a block would look like a counter that fell.
        let total = |count: fn(&Block) -> Option<u64>| {
            let counts = blocks.iter().map(|block| count(block).map(|count| count as f64));
            if blocks.is_empty() { None } else { counts.sum::<Option<f64>>() }
        };
        self.report.measure("uncorrectable-errors-total", total(|block| block.uncorrectable));
        self.report.measure("correctable-errors-total", total(|block| block.correctable));
    }

    /// Gives the corrected errors of the present window, which begins with the first of them.
    fn add_to_window(&mut self, corrected: u64) -> u64 {
        let now = self.occasion.time;
        let began = self.kept.get(WINDOW_BEGAN).filter(|&began| now.saturating_sub(began) < WINDOW);
        let before = began.and_then(|_| self.kept.get(WINDOW_ERRORS)).unwrap_or(0);
        let errors = STORM.min(before.saturating_add(corrected));
        if corrected > 0 {
            self.kept.set(WINDOW_BEGAN, began.unwrap_or(now));
            self.kept.set(WINDOW_ERRORS, errors);
        }
        errors
    }

    fn needs_reset(&mut self, reason: String) {
        self.kept.set(FAULT, 1);
        self.kept.set(FAULT_AFTER, self.maintenances());
        self.kept.forget(COUNTED);
        self.faults.push(Verdict::unhealthy(reason, Remedy::Reset));
    }

    /// Only a driver that starts afresh takes the counts back to 0.
    fn look_for_restart(&mut self, blocks: &[Block]) {
        if self.kept.get(FAULT).is_none() {
            return;
        }
        let counts = || blocks.iter().map(|block| block.uncorrectable);
        if counts().any(|count| count > Some(0)) {
            self.kept.set(COUNTED, blocks.len() as u64);
        } else if self.kept.get(COUNTED) == Some(blocks.len() as u64)
            && counts().all(|count| count == Some(0))
        {
            self.end_fault();
        }
    }

    fn end_fault(&mut self) {
        self.kept.forget(FAULT);
        self.kept.forget(FAULT_AFTER);
        self.kept.forget(COUNTED);
    }

    fn maintenances(&self) -> u64 {
        self.occasion.maintenances.into()
    }
}

fn being_reset() -> Verdict {
    Verdict::unhealthy("the driver is resetting it", Remedy::Time)
}

fn worn_out() -> Verdict {
    Verdict::unhealthy("its bad memory pages have reached the driver's threshold", Remedy::Repair)
}
