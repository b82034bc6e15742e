//! The order in which the followers of one class try the bundles of their leaders.
//!
//! A class ranks only about as many bundles as it has pods, and takes on more when those fail. The
//! next class starts where it stopped, so many classes share many leaders evenly in linear time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::draft::DraftPlan;
use crate::problem::SchedulingClass;
use crate::resources::{CPU, MEMORY};

/// A class ranks at least this many bundles at once, which for most is all that there are.
const LEAST_RANKED: usize = 16;

/// For each topology group, how many of its bundles the classes so far have set out to rank.
pub type NextLeaders = FxHashMap<usize, usize>;

/// A bundle that a follower may join. The least candidate is tried first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    /// The bundle would have to leave an existing node for a new one.
    pub needs_new_node: bool,
    /// How many pods of the class have joined it, so that replicas are dealt out evenly.
    pub joined: u32,
    /// The CPU and memory that it requests, negated where bundles are filled one by one.
    load: [i64; 2],
    pub bundle: usize,
}

/// How far a class has got through the bundles that satisfy one of its affinities.
struct Cursor {
    /// It goes round the first `round` of them from position `start`, and then takes the later ones.
    start: usize,
    round: usize,
    seen: usize,
}

/// The bundles that the pods of one class may still join.
#[derive(Default)]
pub struct Candidates {
    heap: BinaryHeap<Reverse<Candidate>>,
    cursors: Vec<Cursor>,
    /// How many bundles are ranked at once.
    batch: usize,
    fills: bool,
    /// How often one of them found no node to move to.
    pub failed_moves: u32,
}

impl Candidates {
    pub fn new(pods: usize, fills: bool) -> Self {
        Self {
            batch: pods.max(LEAST_RANKED),
            fills,
            ..Self::default()
        }
    }

    /// Returns whether the pods fill one bundle before the next, instead of being dealt out evenly.
    pub fn fills(&self) -> bool {
        self.fills
    }

    pub fn push(&mut self, candidate: Candidate) {
        self.heap.push(Reverse(candidate));
    }

    /// Takes out the best candidate.
    pub fn pop(
        &mut self,
        draft: &DraftPlan,
        class: &SchedulingClass,
        next_leaders: &mut NextLeaders,
    ) -> Option<Candidate> {
        loop {
            if self.heap.len() < self.batch {
                self.rank_more(draft, class, next_leaders);
            }
            let Reverse(candidate) = self.heap.pop()?;
            if draft.bundles.all[candidate.bundle].contents.is_empty() {
                continue;
            }
            // Pods of other classes may have joined the bundle since it was ranked.
            let load = load_of(draft, candidate.bundle, self.fills);
            if load == candidate.load {
                return Some(candidate);
            }
            self.push(Candidate { load, ..candidate });
        }
    }

    fn rank_more(
        &mut self,
        draft: &DraftPlan,
        class: &SchedulingClass,
        next_leaders: &mut NextLeaders,
    ) {
        for (at, (rule, _)) in class.hostname_affinity.iter().enumerate() {
            let leading = draft.bundles.leading(rule.group);
            if at == self.cursors.len() {
                let next = next_leaders.entry(rule.group).or_default();
                self.cursors.push(Cursor {
                    start: *next,
                    round: leading.len(),
                    seen: 0,
                });
                *next += self.batch;
            }
            let Cursor { start, round, seen } = &mut self.cursors[at];
            let end = leading.len().min(*seen + self.batch);
            for at in std::mem::replace(seen, end)..end {
                let position = if at < *round {
                    (*start + at) % *round
                } else {
                    at
                };
                let bundle = leading[position];
                self.heap.push(Reverse(Candidate {
                    needs_new_node: false,
                    joined: 0,
                    load: load_of(draft, bundle, self.fills),
                    bundle,
                }));
            }
        }
    }
}

fn load_of(draft: &DraftPlan, bundle: usize, negated: bool) -> [i64; 2] {
    let total = draft.load(&draft.bundles.all[bundle].contents).total;
    [total[CPU], total[MEMORY]].map(|amount| if negated { -amount } else { amount })
}
