//! Judges the evidence of each node, and adds the verdicts up.

use anyhow::ensure;

use super::batch::evidence::Submission;
use super::checker::Rule;
use super::evidence::{Evidence, Job, Outcome};
use super::{batch, booking, checker, outage, preemption};
use crate::checks::Checks;

/// The first rule of each group says what a campaign has left untried.
pub const RULES: [&[(&str, Rule)]; 5] = [
    &checker::RULES,
    &batch::checker::RULES,
    &preemption::RULES,
    &booking::checker::RULES,
    &outage::checker::RULES,
];
const SHOWN: usize = 5;

#[derive(Default)]
pub struct Report {
    pub kills: usize,
    /// How often each thing happened, in the order in which they are printed.
    counts: Vec<(usize, String)>,
    /// For each rule, in order.
    violations: Vec<Vec<String>>,
    /// Why nodes did not get to their end.
    pub breakdowns: Vec<String>,
}

impl Report {
    /// `name` tells the reader where to find the evidence.
    pub fn of(name: &str, evidence: &Evidence) -> Self {
        let rules = RULES.iter().flat_map(|group| group.iter().enumerate());
        let violations = rules.map(|(at, (_, rule))| match at {
            0 => rule(evidence),
            _ => rule(evidence).iter().map(|it| format!("{name}: {it}")).collect(),
        });
        let (kills, violations) = (evidence.kills.len(), violations.collect());
        Self { kills, counts: counts(evidence), violations, breakdowns: Vec::new() }
    }

    /// Something is untried only if no node has tried it.
    pub fn add(&mut self, other: Self) {
        self.kills += other.kills;
        self.breakdowns.extend(other.breakdowns);
        for (count, what) in other.counts {
            match self.counts.iter_mut().find(|it| it.1 == what) {
                Some((sum, _)) => *sum += count,
                None => self.counts.push((count, what)),
            }
        }
        if self.violations.is_empty() {
            self.violations = other.violations;
            return;
        }
        for ((own, more), at) in self.violations.iter_mut().zip(other.violations).zip(places()) {
            match at {
                0 => own.retain(|lack| more.contains(lack)),
                _ => own.extend(more),
            }
        }
    }

    /// All that went wrong, without what was left untried.
    pub fn failures(&self) -> impl Iterator<Item = &String> {
        let broken = self.violations.iter().zip(places()).filter(|&(_, at)| at > 0);
        self.breakdowns.iter().chain(broken.flat_map(|(violations, _)| violations))
    }

    /// Prints it, and exits with 1 if a rule was broken.
    pub fn finish(self) -> ! {
        println!("# {} kills of the daemon", self.kills);
        self.counts.iter().for_each(|(count, what)| println!("# {count} {what}"));
        let mut checks = Checks::default();
        let claims = RULES.iter().flat_map(|group| group.iter().map(|(claim, _)| *claim));
        let ended = ("every node got to its end, and no daemon ended by itself", &self.breakdowns);
        for (claim, violations) in claims.zip(&self.violations).chain([ended]) {
            checks.check(claim, || {
                let first = &violations[..violations.len().min(SHOWN)];
                ensure!(violations.is_empty(), "{} times: {}", violations.len(), first.join("; "));
                Ok(())
            });
        }
        checks.finish()
    }
}

/// Each rule's place in its group.
fn places() -> impl Iterator<Item = usize> {
    RULES.iter().flat_map(|group| 0..group.len())
}

fn counts(evidence: &Evidence) -> Vec<(usize, String)> {
    let is_booking = |job: &Job| {
        job.lease.as_ref().is_some_and(|lease| evidence.bookings.iter().any(|it| it.id == lease.id))
    };
    let jobs = Vec::from_iter(evidence.jobs.iter().filter(|job| !is_booking(job)));
    let ended = jobs.iter().filter(|job| job.outcome == Outcome::Ended).count();
    let sum = |of: fn(&Submission) -> usize| evidence.submissions.iter().map(of).sum::<usize>();
    let of_jobs = [
        (jobs.iter().filter(|job| job.lease.is_some()).count(), "jobs that ran"),
        (sum(|it| it.starts.len()), "of them were attempts of submitted jobs"),
        (ended, "jobs that were killed, released or out of time"),
        (sum(|it| it.id.iter().count()), "acknowledged submissions"),
        (sum(|it| it.listed.len()), "submitted jobs"),
        (sum(|it| it.bans.len()), "acknowledged holds and cancellations"),
    ];
    let injected = evidence.done.iter().map(|(what, &count)| (count as usize, what.as_str()));
    let counts = injected.chain(of_jobs).chain(preemption::counts(evidence));
    let counts = counts.chain(booking::checker::counts(evidence));
    counts.chain(outage::checker::counts(evidence)).map(|(count, it)| (count, it.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crash::evidence::planted::seen;

    #[test]
    fn sum_has_every_nodes_violations_and_only_what_all_have_left_untried() {
        let quiet = Evidence { kills: vec![1], leaks: vec!["a pin".into()], ..Evidence::default() };
        let tried =
            Evidence { kills: vec![1, 2], outsider: vec![seen(0, [])], ..Evidence::default() };
        let lacks = |report: &Report| report.violations[0].iter().any(|it| it.contains("outsider"));
        let mut sum = Report::default();
        sum.add(Report::of("a", &quiet));
        assert!(lacks(&sum));
        sum.add(Report::of("b", &tried));
        sum.add(Report::of("c", &quiet));
        assert_eq!((sum.kills, lacks(&sum), sum.violations[0].is_empty()), (4, false, false));
        assert_eq!(Vec::from_iter(sum.failures()), ["a: a pin", "c: a pin"]);
    }
}
