//! The plan in the making: lots of pods, and the hosts and new nodes that hold them.

use rustc_hash::FxHashMap;

use super::listing::Listing;
use crate::amounts::{self, Amounts, CPU, Load};
use crate::intern::Interner;
use crate::limits::RemainingLimits;
use crate::problem::{Cell, Problem, SiteSet};
use crate::tally::Tally;

/// Pods that can stand in for each other on any node, whatever their workload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lot {
    pub request: usize,
    pub mask: usize,
    pub footprint: usize,
    /// Keeps workloads apart where a pool caps one workload's share of a node.
    pub cohort: Option<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct Member {
    /// Its place among the snapshot's pending pods.
    pub pod: usize,
    pub class: usize,
}

/// How many pods of which lots.
pub type Contents = Vec<(usize, u32)>;

#[derive(Debug, Clone)]
pub struct Bin {
    pub site: usize,
    pub free: Amounts,
    pub tally: Tally,
    pub contents: Contents,
    /// Empty for a host.
    pub listing: Listing,
    /// It uses a reservation or a commitment, so it stays what it is.
    pub prepaid: bool,
}

pub struct Layout<'p, 'a> {
    pub problem: &'p Problem<'a>,
    pub lots: Interner<Lot>,
    /// By lot. Bins hold only counts; which pod goes where is dealt at the end.
    pub members: Vec<Vec<Member>>,
    /// By lot: the members that no bin holds.
    pub waiting: Vec<u32>,
    pub state_nodes: Vec<Bin>,
    pub nodes: Vec<Bin>,
    pub budget: RemainingLimits,
    caps_shares: bool,
}

impl<'p, 'a> Layout<'p, 'a> {
    pub fn new(problem: &'p Problem<'a>) -> Self {
        let state_nodes =
            (problem.state_node_rooms.iter().zip(&problem.state_node_tallies).zip(problem.sites.offers.len()..))
                .map(|((free, tally), site)| Bin {
                    site,
                    free: free.clone(),
                    tally: tally.clone(),
                    contents: Vec::new(),
                    listing: Listing::default(),
                    prepaid: false,
                })
                .collect();
        Self {
            problem,
            lots: Interner::default(),
            members: Vec::new(),
            waiting: Vec::new(),
            state_nodes,
            nodes: Vec::new(),
            budget: problem.meters.budget.clone(),
            caps_shares: problem.snapshot.pools.iter().any(|supply| supply.pool.settings.max_workload_share.is_some()),
        }
    }

    pub fn lot(&mut self, class: usize, cell: &Cell) -> usize {
        let class = &self.problem.classes[class];
        let number = self.lots.intern(Lot {
            request: self.problem.request_of[class.cohort],
            mask: cell.mask,
            footprint: class.footprint,
            cohort: self.caps_shares.then_some(class.cohort),
        });
        self.members.resize_with(self.lots.values().len(), Vec::new);
        self.waiting.resize(self.members.len(), 0);
        number
    }

    pub fn request(&self, lot: usize) -> &'p [i64] {
        &self.problem.requests[self.lots[lot].request]
    }

    pub fn load(&self, contents: &[(usize, u32)]) -> Load {
        Load::of(self.problem.dimensions.len(), contents.iter().map(|(lot, count)| (self.request(*lot), *count)))
    }

    /// The sites that all of these pods may use.
    pub fn common_sites(&self, contents: &[(usize, u32)]) -> SiteSet {
        let mut masks: Vec<_> = contents.iter().map(|(lot, _)| self.lots[*lot].mask).collect();
        masks.sort_unstable();
        masks.dedup();
        let mut common = self.problem.sites.all();
        masks.into_iter().for_each(|mask| common.intersect_with(&self.problem.masks[mask]));
        common
    }

    pub fn cost(&self, node: &Bin) -> f64 {
        self.problem.cost(node.site, self.problem.rooms.space(node.site).room[CPU] - node.free[CPU])
    }

    /// How many more pods of a lot a bin can take as it is.
    pub fn room_for(&self, bin: &Bin, lot: usize) -> u32 {
        let (request, Lot { mask, footprint, .. }) = (self.request(lot), self.lots[lot]);
        if !amounts::fits(request, &bin.free) || !self.problem.masks[mask].contains(bin.site) {
            return 0;
        }
        let room = amounts::copies(request, &bin.free).min(bin.tally.allows(&self.problem.footprints[footprint]));
        if room == 0 || bin.site >= self.problem.sites.offers.len() {
            return room;
        }
        // Every type that the claim must list has to hold them too.
        let mut room =
            room.min(self.problem.rooms.space(bin.site).pods_within_share(request).saturating_sub(held(bin, lot)));
        if bin.listing.offers.len() > 1 {
            let used = self.load(&bin.contents).total;
            for &offer in &bin.listing.offers[1..] {
                let mut free = self.problem.rooms.space(offer).room.clone();
                amounts::take(&mut free, &used, 1);
                room = room.min(if self.problem.masks[mask].contains(offer) {
                    amounts::copies(request, &free)
                } else {
                    0
                });
            }
        }
        room
    }

    /// Adds pods to a bin. The caller has made sure of the room, and keeps [`Layout::waiting`].
    pub fn put(problem: &Problem, lots: &Interner<Lot>, bin: &mut Bin, lot: usize, count: u32) {
        amounts::take(&mut bin.free, &problem.requests[lots[lot].request], count);
        bin.tally.add(&problem.footprints[lots[lot].footprint], count);
        merge(&mut bin.contents, lot, count);
    }

    /// A new node with these contents. The caller pays for its listing.
    pub fn node(&self, listing: Listing, contents: Contents) -> Bin {
        let site = listing.offers[0];
        let mut free = self.problem.rooms.space(site).room.clone();
        let mut tally = Tally::default();
        for &(lot, count) in &contents {
            amounts::take(&mut free, self.request(lot), count);
            tally.add(&self.problem.footprints[self.lots[lot].footprint], count);
        }
        Bin { site, free, tally, contents, listing, prepaid: self.problem.sites.offers[site].is_reserved() }
    }

    /// Puts waiting pods into the room that new nodes have left.
    pub fn top_up(&mut self, lots: &[usize]) {
        for &lot in lots {
            for node in 0..self.nodes.len() {
                if self.waiting[lot] == 0 {
                    break;
                }
                let count = self.room_for(&self.nodes[node], lot).min(self.waiting[lot]);
                if count > 0 {
                    Self::put(self.problem, &self.lots, &mut self.nodes[node], lot, count);
                    self.waiting[lot] -= count;
                }
            }
        }
    }

    /// Takes the waiting pods out of their lots, by class. Of pods that are alike, the least important lose.
    pub fn withdraw_waiting(&mut self) -> Vec<(usize, Vec<usize>)> {
        let problem = self.problem;
        let mut by_class: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        for (members, waiting) in self.members.iter_mut().zip(&mut self.waiting).filter(|(_, waiting)| **waiting > 0) {
            members.sort_by_key(|member| {
                let class = &problem.classes[member.class];
                (!class.zoned, std::cmp::Reverse(problem.cohorts[class.cohort].spec.priority))
            });
            for member in members.split_off(members.len() - std::mem::take(waiting) as usize) {
                by_class.entry(member.class).or_default().push(member.pod);
            }
        }
        let mut withdrawn: Vec<_> = by_class.into_iter().collect();
        withdrawn.sort_unstable();
        withdrawn
    }
}

fn held(bin: &Bin, lot: usize) -> u32 {
    bin.contents.iter().rev().find(|(held, _)| *held == lot).map_or(0, |(_, count)| *count)
}

pub fn merge(contents: &mut Contents, lot: usize, count: u32) {
    match contents.iter_mut().rev().find(|(held, _)| *held == lot) {
        Some((_, held)) => *held += count,
        None => contents.push((lot, count)),
    }
}
