//! Adds followers to the bundles of their leaders.
//!
//! A bundle always has a legal place. When a follower does not fit there, the whole bundle moves to
//! a node that holds them all, so a leader's first place never strands its followers. Its pods stay
//! in the topology domains that count them.

use itertools::Itertools;

use super::affordable::AffordableRoom;
use super::bundles::{Bundle, HostnameAffinity};
use super::candidates::{Candidates, NextLeaders};
use super::draft::DraftPlan;
use super::first_fit;
use super::lookahead::Lookahead;
use crate::problem::SchedulingClass;
use crate::resources;

/// Moving a bundle looks at every node and offer, so a class gives it up after this many failures.
const FAILED_MOVES: u32 = 32;
/// While a node can be added, a bundle looks for room only on this many of the newest. The packer
/// chooses the nodes anew in any case.
const NEWEST_NODES: usize = 32;

/// Keeps track of where each bundle is while pods are being assigned.
pub struct Colocator {
    /// For each bundle, the number of its bin.
    homes: Vec<usize>,
    affordable_room: AffordableRoom,
    next_leaders: NextLeaders,
}

impl Colocator {
    pub fn new(draft: &DraftPlan) -> Self {
        let mut homes = vec![0; draft.bundles.all.len()];
        for (home, bin) in draft.bins().enumerate() {
            bin.bundles.iter().for_each(|bundle| homes[*bundle] = home);
        }
        Self {
            homes,
            affordable_room: AffordableRoom::default(),
            next_leaders: NextLeaders::default(),
        }
    }

    /// Records a bundle whose pods are in a bin already.
    pub fn settle(&mut self, draft: &mut DraftPlan, bundle: Bundle, parts: &[usize], home: usize) {
        for part in parts {
            let bundles = &mut draft.bin_mut(self.homes[*part]).bundles;
            bundles.retain(|other| other != part);
        }
        let number = draft.bundles.store(bundle, parts);
        draft.bin_mut(home).bundles.push(number);
        self.homes.resize(draft.bundles.all.len(), home);
        self.homes[number] = home;
    }

    /// Adds one pod to a bundle that satisfies its affinities, and returns the partition that it is
    /// then in. `open` lists the partitions that it may enter.
    pub fn join(
        &mut self,
        draft: &mut DraftPlan,
        number: usize,
        needs: &[HostnameAffinity],
        open: &[usize],
        lookahead: &Lookahead,
        candidates: &mut Candidates,
    ) -> Option<usize> {
        let class = &draft.problem.classes[number];
        let mut later = Vec::new();
        let found = loop {
            let Some(mut candidate) = candidates.pop(draft, class, &mut self.next_leaders) else {
                break None;
            };
            let leaders = &draft.bundles.all[candidate.bundle];
            let common = draft.common_targets(&leaders.contents);
            let is_near = |partition: &usize| {
                !common.is_disjoint(&draft.problem.masks[class.partitions[*partition].mask])
            };
            let mut near = open.iter().copied().filter(is_near).collect_vec();
            let home = self.homes[candidate.bundle];
            let may_buy = candidate.needs_new_node || home >= draft.state_nodes.len();
            // Among the partitions that suit the pods still to come, the bundle's present one is
            // best, because it need not move there.
            near.sort_by_key(|partition| {
                let mask = &draft.problem.masks[class.partitions[*partition].mask];
                (
                    lookahead.rank(*partition),
                    !mask.contains(draft.bin(home).target),
                )
            });
            if !may_buy && let Some(&best) = near.first() {
                near.retain(|partition| lookahead.rank(*partition) == lookahead.rank(best));
            }
            let joined = near.into_iter().find(|partition| {
                let shape = draft.shape(number, &class.partitions[*partition]);
                self.parts(draft, class, shape, needs, candidate.bundle)
                    .is_some_and(|(bundle, parts)| {
                        self.house(draft, bundle, &parts, shape, may_buy, candidates)
                    })
            });
            if joined.is_some() {
                candidate.joined += u32::from(!candidates.fills());
                candidates.push(candidate);
                break joined;
            } else if !may_buy {
                candidate.needs_new_node = true;
                candidates.push(candidate);
            } else if open.len() < class.partitions.len() || needs.len() > 1 {
                // A spread may open the bundle's zone again, or another leader may yet be placed.
                later.push(candidate);
            }
        };
        later
            .into_iter()
            .for_each(|candidate| candidates.push(candidate));
        found
    }

    /// Returns the bundle that the pod would form with `first`, and the present bundles that it
    /// would absorb. There are several if the pod has affinities that `first` does not satisfy.
    fn parts(
        &self,
        draft: &DraftPlan,
        class: &SchedulingClass,
        shape: usize,
        needs: &[HostnameAffinity],
        first: usize,
    ) -> Option<(Bundle, Vec<usize>)> {
        let problem = draft.problem;
        let bundles = &draft.bundles;
        let mut parts = vec![first];
        let mut bundle = bundles.all[first].clone();
        let mut pod = Bundle {
            contents: vec![(shape, 1)],
            met_outside: Vec::new(),
            leads: bundles.led_by(class),
        };
        for need in needs {
            if bundle.leads.contains(&need.group) {
                continue;
            }
            let is_met_here = need.holds_on(problem, draft.bin(self.homes[first]).target);
            let gets_along = |other: &&usize| {
                let other = &bundles.all[**other].contents;
                let all = [&bundle.contents[..], other, &pod.contents].concat();
                !other.is_empty()
                    && !draft.common_targets(&all).is_clear()
                    && draft.may_share(None, &all)
            };
            let mut others = bundles.leading(need.group).iter().filter(gets_along);
            match others.next().filter(|_| !is_met_here) {
                Some(&other) => {
                    bundle.absorb(&bundles.all[other]);
                    parts.push(other);
                }
                None if need.by_daemon || need.has_running_leader(problem) => {
                    pod.met_outside.push(*need)
                }
                None => return None,
            }
        }
        bundle.absorb(&pod);
        Some((bundle, parts))
    }

    /// Finds one bin for a bundle that is made of `parts` and one more pod of `shape`. Returns
    /// whether it did, and changes nothing otherwise.
    fn house(
        &mut self,
        draft: &mut DraftPlan,
        bundle: Bundle,
        parts: &[usize],
        shape: usize,
        may_buy: bool,
        candidates: &mut Candidates,
    ) -> bool {
        let homes = parts.iter().map(|part| self.homes[*part]).unique();
        let homes = homes.collect_vec();
        if let [home] = homes[..]
            && bundle.may_run_on(draft, draft.bin(home).target)
            && draft.room_for(draft.bin(home), shape) > 0
        {
            draft.put_one(home, shape);
            self.settle(draft, bundle, parts, home);
            return true;
        }
        if candidates.failed_moves >= FAILED_MOVES || !draft.may_share(None, &bundle.contents) {
            return false;
        }
        let before = homes.iter().map(|home| draft.bin(*home).clone());
        let before = before.collect_vec();
        for &part in parts {
            let home = self.homes[part];
            *draft.bin_mut(home) =
                draft.without(draft.bin(home), &draft.bundles.all[part].contents);
        }
        if let Some(home) = find_home(draft, &mut self.affordable_room, &bundle, &homes, may_buy) {
            self.settle(draft, bundle, parts, home);
            return true;
        }
        candidates.failed_moves += u32::from(may_buy);
        for (home, bin) in homes.into_iter().zip(before) {
            *draft.bin_mut(home) = bin;
        }
        false
    }
}

/// Puts a bundle's pods into the first bin with room, or else on a node that is grown or added for
/// them. Returns the bin's number.
fn find_home(
    draft: &mut DraftPlan,
    affordable_room: &mut AffordableRoom,
    bundle: &Bundle,
    former_homes: &[usize],
    may_buy: bool,
) -> Option<usize> {
    let request = draft.load(&bundle.contents).total;
    let existing = draft.state_nodes.len();
    let into_one_of = |draft: &mut DraftPlan, numbers: &mut dyn Iterator<Item = usize>| {
        for number in numbers {
            let bin = draft.bin(number);
            if resources::fits(&request, &bin.free)
                && bundle.may_run_on(draft, bin.target)
                && let Some(bin) = draft.with(bin.clone(), &bundle.contents)
            {
                *draft.bin_mut(number) = bin;
                return Some(number);
            }
        }
        None
    };
    // A bundle that is on new nodes was too large for the existing ones before it grew.
    let was_on_state_node = former_homes.iter().any(|home| *home < existing);
    if was_on_state_node && let Some(number) = into_one_of(draft, &mut (0..existing)) {
        return Some(number);
    }
    if !may_buy
        || bundle
            .met_outside
            .iter()
            .any(|affinity| !affinity.by_daemon)
    {
        return None;
    }
    let all = existing + draft.nodes.len();
    let newest = all.saturating_sub(NEWEST_NODES).max(existing)..all;
    if let Some(number) = into_one_of(draft, &mut former_homes.iter().copied().chain(newest)) {
        return Some(number);
    }
    let former = former_homes.iter();
    let former = former.filter_map(|home| home.checked_sub(existing));
    let former = former.collect_vec();
    match first_fit::make_room_for_all(draft, affordable_room, &bundle.contents, &former) {
        Some(change) => Some(existing + change.apply(draft)),
        None => into_one_of(draft, &mut (0..all)),
    }
}
