//! Steers a bundle to a topology domain that the followers who are still to join it can enter.
//!
//! A bundle can move to another node later, but not out of a domain that counts one of its pods.

use super::draft::DraftPlan;
use crate::domain_counts::DomainCounts;
use crate::problem::{DomainPartition, RuleKind, SchedulingClass, SchedulingProblem};
use crate::resources;

/// A set of replica groups of followers, with one bit for each. Further ones are not looked at.
type Followers = u16;
/// The followers are looked for among this many of the replica groups that are tied to a class.
const RELATIVES_SEARCHED: usize = 64;

/// What the followers that are tied to one class make of each of its partitions.
pub struct Lookahead {
    /// For each partition, the followers that could not share a node with the class's pod there.
    excluded: Vec<Followers>,
    /// The followers that could join none of its pods so far.
    unserved: Followers,
}

impl Lookahead {
    pub fn new(draft: &DraftPlan, domain_counts: &DomainCounts, class: usize) -> Self {
        let problem = draft.problem;
        let class = &problem.classes[class];
        let most = if class.partitions.len() > 1 {
            RELATIVES_SEARCHED
        } else {
            0
        };
        let relatives = draft
            .bundles
            .relatives(problem, &[class.replica_group], most);
        let followers = (relatives[1..].iter())
            .map(|relative| problem.last_class(*relative))
            .filter(|relative| !relative.hostname_affinity.is_empty())
            .take(Followers::BITS as usize);
        let excluded = |partition: &DomainPartition| {
            let bits = followers.clone().enumerate().map(|(bit, follower)| {
                let follows = can_follow(problem, domain_counts, class, partition, follower);
                Followers::from(!follows) << bit
            });
            bits.sum()
        };
        Self {
            excluded: class.partitions.iter().map(excluded).collect(),
            unserved: Followers::MAX,
        }
    }

    /// Moves the partitions that exclude the fewest followers to the front.
    pub fn order(&self, partitions: &mut [usize]) {
        partitions.sort_by_key(|partition| self.rank(*partition));
    }

    pub fn rank(&self, partition: usize) -> [u32; 2] {
        let excluded = self.excluded[partition];
        [excluded & self.unserved, excluded].map(Followers::count_ones)
    }

    pub fn note_pod_in(&mut self, partition: usize) {
        self.unserved &= self.excluded[partition];
    }
}

fn can_follow(
    problem: &SchedulingProblem,
    domain_counts: &DomainCounts,
    class: &SchedulingClass,
    partition: &DomainPartition,
    follower: &SchedulingClass,
) -> bool {
    let mut both = problem.request(class).to_vec();
    resources::add(&mut both, problem.request(follower), 1);
    let room = |target: usize| match target.checked_sub(problem.targets.offers.len()) {
        Some(position) => &problem.state_node_rooms[position],
        None => &problem.node_shapes.space(target).room,
    };
    follower.partitions.iter().any(|own| {
        // A spread or an affinity that fails now may hold once more pods are placed.
        let violated = domain_counts.violated_rule(
            &problem.topology,
            follower.topology_pod(),
            own.target,
            true,
        );
        violated.is_none_or(|rule| rule.kind != RuleKind::AntiAffinity)
            && problem.masks[own.mask]
                .intersection(&problem.masks[partition.mask])
                .any(|target| resources::fits(&both, room(target)))
    })
}
