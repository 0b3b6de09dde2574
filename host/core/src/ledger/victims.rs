//! Finds the set of jobs whose end lets a waiter start and loses the least work.
//!
//! That is a weighted covering problem. A greedy search takes the cheapest devices first, and then
//! spares each job that turns out not to be needed. If the jobs are few, every set is tried as well.

use std::cmp::Reverse;

use crate::LeaseId;
use crate::alternatives::Alternative;

/// Among at most this many jobs, the result is the best there is.
const EXACT: usize = 12;

/// A job that a waiter may preempt.
pub(super) struct Victim {
    pub id: LeaseId,
    /// The work that its end would lose. It is never 0.
    pub loss: u128,
    /// The positions of its devices, and its share of each.
    pub frees: Vec<(usize, u32)>,
    /// If it may be taken only while its queue or its user has too much: the number of that
    /// surplus, and the thousandths that it has of it.
    pub surplus: Option<(usize, u64)>,
}

/// An amount by which a waiter exceeds one of its limits.
pub(super) struct Deficit {
    pub amount: u64,
    /// For each victim, how much its end lowers the amount.
    pub relief: Vec<u64>,
}

/// One way to start the waiter.
pub(super) struct Goal<'a> {
    pub alternative: &'a Alternative,
    pub deficits: Vec<Deficit>,
}

pub(super) struct Search {
    pub victims: Vec<Victim>,
    pub surpluses: Vec<u64>,
    /// Whether a victim that comes back within its guarantee or limit could preempt the waiter.
    pub waiter_is_preemptible: bool,
    /// The thousandths of each device that will be free without any victim.
    pub room: Vec<u32>,
    /// The most that the waiter may take of each device, however much is free.
    pub ceiling: Vec<u32>,
}

/// A set of victims, with the room that it leaves.
struct Selection<'a> {
    search: &'a Search,
    /// Numbers of victims.
    members: Vec<usize>,
    room: Vec<u32>,
}

impl Search {
    /// The numbers of the victims to end, and of the goal that this meets.
    pub fn cheapest(&self, goals: &[Goal<'_>]) -> Option<(Vec<usize>, usize)> {
        let everything = self.room_without(&Vec::from_iter(0..self.victims.len()));
        let mut on_device = vec![Vec::new(); self.room.len()];
        for (number, victim) in self.victims.iter().enumerate() {
            victim.frees.iter().for_each(|&(at, share)| on_device[at].push((number, share)));
        }
        for victims in &mut on_device {
            victims.sort_by_key(|&(number, share)| self.victims[number].loss / u128::from(share));
        }
        let mut best: Option<(u128, Vec<usize>, usize)> = None;
        for (number, goal) in goals.iter().enumerate() {
            if !goal.alternative.fits(&|at| everything[at]) {
                continue;
            }
            let mut offer = |members: Vec<usize>| {
                let loss = self.loss(&members);
                if best.as_ref().is_none_or(|(least, ..)| loss < *least) {
                    best = Some((loss, members, number));
                }
                best.as_ref().map_or(u128::MAX, |(least, ..)| *least)
            };
            // A job with several devices is dear for one of them, and may be cheap for all.
            let greedy = [false, true].map(|spread| self.greedy(goal, &on_device, spread));
            let mut bound = greedy.into_iter().flatten().map(&mut offer).min().unwrap_or(u128::MAX);
            if self.victims.len() <= EXACT {
                self.try_all(goal, &mut self.select(), 0, &mut bound, &mut offer);
            }
        }
        best.map(|(_, members, goal)| (members, goal))
    }

    /// What the waiter could take of each device once these victims have gone.
    pub fn room_without(&self, members: &[usize]) -> Vec<u32> {
        let mut selection = self.select();
        members.iter().for_each(|&number| selection.add(number));
        (0..self.room.len()).map(|at| selection.room(at)).collect()
    }

    fn select(&self) -> Selection<'_> {
        Selection { search: self, members: Vec::new(), room: self.room.clone() }
    }

    fn loss(&self, members: &[usize]) -> u128 {
        members.iter().map(|&number| self.victims[number].loss).sum()
    }

    /// With `spread`, a victim's loss is divided among its devices.
    fn greedy(
        &self,
        goal: &Goal<'_>,
        on_device: &[Vec<(usize, u32)>],
        spread: bool,
    ) -> Option<Vec<usize>> {
        let price = |&number: &usize| {
            let Victim { loss, frees, .. } = &self.victims[number];
            loss / if spread { frees.len().max(1) as u128 } else { 1 }
        };
        let covers = goal.alternative.candidates().filter_map(|(at, takes, named)| {
            let cover = self.cover(at, takes, &on_device[at])?;
            Some((!named, cover.iter().map(price).sum::<u128>(), cover))
        });
        let mut covers = Vec::from_iter(covers);
        covers.sort_by_key(|&(optional, price, _)| (optional, price));
        let mut selection = self.select();
        for (.., cover) in covers {
            if selection.has_room(goal) {
                break;
            }
            selection.add_all_or_none(&cover);
        }
        for deficit in &goal.deficits {
            let mut helpful =
                Vec::from_iter((0..self.victims.len()).filter(|&it| deficit.relief[it] > 0));
            helpful.sort_by_key(|&it| self.victims[it].loss / u128::from(deficit.relief[it]));
            for number in helpful {
                if selection.relieves(deficit) {
                    break;
                }
                selection.add_all_or_none(&[number]);
            }
        }
        selection.meets(goal).then(|| selection.without_needless(goal))
    }

    /// Cheap victims whose end leaves `takes` of one device free.
    fn cover(&self, at: usize, takes: u32, victims: &[(usize, u32)]) -> Option<Vec<usize>> {
        if self.ceiling[at] < takes {
            return None;
        }
        let lacking = takes.saturating_sub(self.room[at]);
        let (mut several, mut freed) = (Vec::new(), 0);
        for &(number, share) in victims {
            if freed >= lacking {
                break;
            }
            several.push(number);
            freed += share;
        }
        let large = victims.iter().filter(|&&(_, share)| share >= lacking);
        let single = large.map(|&(number, _)| number).min_by_key(|&it| self.victims[it].loss);
        let covers =
            (freed >= lacking).then_some(several).into_iter().chain(single.map(|it| vec![it]));
        covers.min_by_key(|cover| self.loss(cover))
    }

    /// Offers each set that extends `selection` by later victims and loses less than `bound`.
    fn try_all(
        &self,
        goal: &Goal<'_>,
        selection: &mut Selection<'_>,
        from: usize,
        bound: &mut u128,
        offer: &mut impl FnMut(Vec<usize>) -> u128,
    ) {
        if self.loss(&selection.members) >= *bound || !selection.is_allowed() {
            return;
        }
        if selection.meets(goal) {
            *bound = offer(selection.members.clone());
            return;
        }
        for number in from..self.victims.len() {
            selection.add(number);
            self.try_all(goal, selection, number + 1, bound, offer);
            selection.remove(number);
        }
    }
}

impl Selection<'_> {
    fn add(&mut self, number: usize) {
        self.members.push(number);
        self.search.victims[number].frees.iter().for_each(|&(at, share)| self.room[at] += share);
    }

    fn remove(&mut self, number: usize) {
        self.members.retain(|&it| it != number);
        self.search.victims[number].frees.iter().for_each(|&(at, share)| self.room[at] -= share);
    }

    fn add_all_or_none(&mut self, numbers: &[usize]) {
        let new = Vec::from_iter(numbers.iter().copied().filter(|it| !self.members.contains(it)));
        new.iter().for_each(|&number| self.add(number));
        if !self.is_allowed() {
            new.iter().for_each(|&number| self.remove(number));
        }
    }

    fn room(&self, at: usize) -> u32 {
        self.room[at].min(self.search.ceiling[at])
    }

    /// Whether the victims can go one by one, each while its queue or user still has too much. For a
    /// preemptible waiter that must hold in any order, so that no victim can take its devices back.
    fn is_allowed(&self) -> bool {
        self.search.surpluses.iter().enumerate().all(|(surplus, &amount)| {
            let parts = self.members.iter().filter_map(|&it| self.search.victims[it].surplus);
            let parts = parts.filter(|part| part.0 == surplus).map(|part| part.1);
            let sum: u64 = parts.clone().sum();
            let last = if self.search.waiter_is_preemptible { parts.min() } else { parts.max() };
            sum - last.unwrap_or(0) < amount
        })
    }

    fn has_room(&self, goal: &Goal<'_>) -> bool {
        goal.alternative.fits(&|at| self.room(at))
    }

    fn relieves(&self, deficit: &Deficit) -> bool {
        self.members.iter().map(|&it| deficit.relief[it]).sum::<u64>() >= deficit.amount
    }

    fn meets(&self, goal: &Goal<'_>) -> bool {
        self.has_room(goal) && goal.deficits.iter().all(|deficit| self.relieves(deficit))
    }

    /// Spares every victim that it can, the dearest first.
    fn without_needless(mut self, goal: &Goal<'_>) -> Vec<usize> {
        let mut dearest = self.members.clone();
        dearest.sort_by_key(|&it| Reverse(self.search.victims[it].loss));
        for number in dearest {
            self.remove(number);
            if !self.meets(goal) {
                self.add(number);
            }
        }
        self.members
    }
}
