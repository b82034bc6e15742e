//! Puts pods on nodes one at a time, in a given order and each in the place that it has chosen.

use std::cell::Cell;
use std::cmp::Reverse;
use std::ops::RangeInclusive;

use itertools::Itertools;

use crate::domain_counts::DomainCounts;
use crate::hostname_counts::{HostnameCounts, HostnameRules};
use crate::limits::RemainingLimits;
use crate::place::bundles::{Bundle, HostnameAffinity};
use crate::place::draft::{AssignedPod, DraftPlan, ShapeCounts, merge};
use crate::place::second_try::SecondTry;
use crate::place::{InstanceTypeOptions, PlacementResult};
use crate::problem::{RuleKind, SchedulingClass, SchedulingProblem, TopologyRule};
use crate::resources::{self, CPU};

/// A pod is tried on only this many of the existing nodes of a partition that have room for it.
const STATE_NODES_TRIED: usize = 6;

/// One pending pod's turn.
#[derive(Clone, Copy)]
pub struct Choice {
    /// The pod's index among the snapshot's pending pods.
    pub pod: usize,
    replica_group: usize,
    /// The pod passes over this many of its places, of which the best comes first.
    pub skip: usize,
}

/// Where the pods of one class may go within one of its partitions.
struct Region {
    shape: usize,
    /// The positions of existing nodes.
    state_nodes: Vec<usize>,
    /// Each pool's offers that hold one such pod within the limits. The heaviest pool comes first.
    offers: Vec<Vec<usize>>,
}

/// What all layouts of a problem have in common.
pub struct Places<'p, 'a> {
    /// This draft stays empty, and only numbers the shapes.
    draft: DraftPlan<'p, 'a>,
    /// These are indexed by class, then by partition.
    regions: Vec<Vec<Region>>,
    /// For each class, the rules that bind the pods which come later to its node. A spread does not,
    /// because kube-scheduler checks it only for the pod that carries it.
    lasting_rules: Vec<HostnameRules>,
    work: Cell<usize>,
}

impl<'p, 'a> Places<'p, 'a> {
    pub fn new(problem: &'p SchedulingProblem<'a>) -> Self {
        let mut draft = DraftPlan::new(problem, &SecondTry::default());
        let mut regions = Vec::new();
        for (number, class) in problem.classes.iter().enumerate() {
            let shapes = class
                .partitions
                .iter()
                .map(|partition| draft.shape(number, partition))
                .collect_vec();
            let each = shapes.into_iter().zip(class.partitions.iter());
            regions.push(
                each.map(|(shape, partition)| {
                    Region::new(&draft, class, shape, &partition.state_nodes)
                })
                .collect(),
            );
        }
        let lasting_rules = problem.classes.iter().map(|class| {
            let is_lasting = |rule: &TopologyRule| rule.kind == RuleKind::AntiAffinity;
            let rules = class.rules.iter().copied().filter(is_lasting).collect_vec();
            HostnameRules {
                caps: problem
                    .topology
                    .hostname_rules(&class.member_of, &rules)
                    .caps,
                ..problem.hostname_rules[class.hostname_rules].clone()
            }
        });
        Self {
            draft,
            regions,
            lasting_rules: lasting_rules.collect(),
            work: Cell::new(0),
        }
    }

    /// Returns how many places and offers all layouts have looked at.
    pub fn work(&self) -> usize {
        self.work.get()
    }

    fn add_work(&self, work: usize) {
        self.work.set(self.work.get() + work);
    }

    /// Returns a replica group's classes, from the strictest to the most relaxed.
    fn classes_of(&self, replica_group: usize) -> RangeInclusive<usize> {
        let problem = self.draft.problem;
        let end = problem.first_class.get(replica_group + 1).copied();
        problem.first_class[replica_group]..=end.unwrap_or(problem.classes.len()) - 1
    }

    /// Returns the pending pods, but for those that no node at all can help.
    pub fn pods(&self) -> impl Iterator<Item = usize> {
        let groups = self.draft.problem.replica_groups.iter();
        groups
            .filter(|group| group.obstacle.is_none())
            .flat_map(|group| group.pods.iter().copied())
    }

    /// Returns the pods that have some place if the other pending pods do as they need.
    pub fn hopeful_pods(&self) -> Vec<Choice> {
        let problem = self.draft.problem;
        let can_be_met = |rule: TopologyRule| {
            let has_member = |group| {
                problem
                    .classes
                    .iter()
                    .any(|it| it.member_of.contains(group))
            };
            let daemons = problem.topology.satisfying_daemons.get(&rule.group);
            rule.kind != RuleKind::AntiAffinity
                && (has_member(&rule.group) || daemons.is_some_and(has_member))
        };
        let mut choices = Vec::new();
        for (replica_group, group) in problem.replica_groups.iter().enumerate() {
            let class = problem.last_class(replica_group);
            let regions = &self.regions[*self.classes_of(replica_group).end()];
            let has_place = class
                .partitions
                .iter()
                .zip(regions)
                .any(|(partition, region)| {
                    let violated = problem.domain_counts.violated_rule(
                        &problem.topology,
                        class.topology_pod(),
                        partition.target,
                        true,
                    );
                    violated.is_none_or(can_be_met)
                        && !(region.state_nodes.is_empty() && region.offers.is_empty())
                });
            if has_place && group.obstacle.is_none() {
                choices.extend(group.pods.iter().map(|&pod| Choice {
                    pod,
                    replica_group,
                    skip: 0,
                }));
            }
        }
        choices
    }
}

impl Region {
    fn new(
        draft: &DraftPlan,
        class: &SchedulingClass,
        shape: usize,
        state_nodes: &[usize],
    ) -> Self {
        let problem = draft.problem;
        let all = &problem.targets.offers;
        let lacks_leaders = |position: &usize| {
            let counts = &problem.state_node_counts[*position];
            class
                .hostname_affinity
                .iter()
                .filter(|(rule, _)| counts.members(rule.group) == 0)
                .count()
        };
        let with_room = state_nodes
            .iter()
            .copied()
            .filter(|position| draft.room_for(&draft.state_nodes[*position], shape) > 0);
        let load = draft.load(&[(shape, 1)]);
        let offers = problem
            .targets
            .offers_in(&problem.masks[draft.shapes[shape].mask])
            .filter(|&offer| {
                problem.node_shapes.space(offer).holds(&load)
                    && draft
                        .remaining_limits
                        .affords(&problem.limits.limit_usage(all, &[offer]))
            });
        let pool = |offer: &usize| (Reverse(all[*offer].pool.weight), all[*offer].pool_index);
        let offers = offers
            .sorted_by_key(|offer| (pool(offer), !all[*offer].is_reserved()))
            .collect_vec();
        Self {
            shape,
            state_nodes: with_room
                .sorted_by_key(lacks_leaders)
                .take(STATE_NODES_TRIED)
                .collect(),
            offers: offers
                .chunk_by(|a, b| pool(a) == pool(b))
                .map(<[usize]>::to_vec)
                .collect(),
        }
    }
}

/// A node with at least one pending pod.
struct Node<'s> {
    /// The position of an existing node, or the offers that a new one could be for its first pod.
    origin: Origin<'s>,
    options: InstanceTypeOptions,
    counts: HostnameCounts,
    contents: ShapeCounts,
}

#[derive(Clone, Copy)]
enum Origin<'s> {
    Existing(usize),
    New(&'s [usize]),
}

impl Origin<'_> {
    fn is_state_node(self, position: usize) -> bool {
        matches!(self, Self::Existing(own) if own == position)
    }
}

/// A place that a pod may be tried in.
#[derive(Clone, Copy)]
struct Place<'s> {
    class: usize,
    partition: usize,
    origin: Origin<'s>,
    /// The index among the layout's nodes, if another pending pod is there already.
    node: Option<usize>,
}

/// The nodes that come of one list of choices.
pub struct Layout<'s, 'p, 'a> {
    places: &'s Places<'p, 'a>,
    nodes: Vec<Node<'s>>,
    /// Each pod that has a place, with its partition and the index of its node.
    placed: Vec<(AssignedPod, usize, usize)>,
    domain_counts: DomainCounts,
    remaining_limits: RemainingLimits,
}

impl<'s, 'p, 'a> Layout<'s, 'p, 'a> {
    pub fn new(places: &'s Places<'p, 'a>, choices: &[Choice]) -> Self {
        let problem = places.draft.problem;
        places.add_work(problem.topology.groups.values().len());
        let mut layout = Self {
            places,
            nodes: Vec::new(),
            placed: Vec::new(),
            domain_counts: problem.domain_counts.clone(),
            remaining_limits: problem.limits.remaining_limits.clone(),
        };
        // A pod that finds no place may be waiting for a later one, so it gets another turn.
        let mut waiting = choices.to_vec();
        loop {
            let before = waiting.len();
            waiting.retain(|choice| !layout.place(*choice));
            if waiting.len() == before {
                return layout;
            }
        }
    }

    fn place(&mut self, choice: Choice) -> bool {
        let mut open = self.open_places(choice.replica_group);
        self.places.add_work(open.len() + 1);
        let first = choice.skip.checked_rem(open.len()).unwrap_or(0);
        open.rotate_left(first);
        open.into_iter().any(|place| self.try_in(choice.pod, place))
    }

    /// Lists the places that the rules between pods allow. At each level of relaxation, the existing
    /// nodes come first and further new nodes last.
    fn open_places(&self, replica_group: usize) -> Vec<Place<'s>> {
        let places = self.places;
        let problem = places.draft.problem;
        let mut open = Vec::new();
        for number in places.classes_of(replica_group) {
            let class = &problem.classes[number];
            places.add_work(class.partitions.len());
            for (partition, region) in places.regions[number].iter().enumerate() {
                let target = class.partitions[partition].target;
                if self
                    .domain_counts
                    .violated_rule(
                        &problem.topology,
                        class.topology_pod(),
                        target,
                        class.last_resort,
                    )
                    .is_some()
                {
                    continue;
                }
                let existing = region.state_nodes.iter().map(|&position| {
                    let node = self
                        .nodes
                        .iter()
                        .position(|node| node.origin.is_state_node(position));
                    (Origin::Existing(position), node)
                });
                let bought = self
                    .nodes
                    .iter()
                    .enumerate()
                    .filter(|(_, node)| matches!(node.origin, Origin::New(_)));
                let all = existing
                    .chain(bought.map(|(at, node)| (node.origin, Some(at))))
                    .chain(
                        region
                            .offers
                            .iter()
                            .map(|offers| (Origin::New(offers), None)),
                    )
                    .map(|(origin, node)| Place {
                        class: number,
                        partition,
                        origin,
                        node,
                    });
                open.extend(all.filter(|place| self.meets_hostname_rules(*place)));
            }
        }
        open.sort_by_key(|place| match place.origin {
            Origin::Existing(_) => (place.class, 0),
            Origin::New(_) => (place.class, 1 + usize::from(place.node.is_none())),
        });
        open
    }

    fn counts_in(&self, place: Place) -> Option<&HostnameCounts> {
        match (place.node, place.origin) {
            (Some(at), _) => Some(&self.nodes[at].counts),
            (None, Origin::Existing(position)) => {
                Some(&self.places.draft.problem.state_node_counts[position])
            }
            (None, Origin::New(_)) => None,
        }
    }

    fn meets_hostname_rules(&self, place: Place) -> bool {
        let problem = self.places.draft.problem;
        let class = &problem.classes[place.class];
        let counts = self.counts_in(place);
        counts.is_none_or(|counts| counts.allows(&problem.hostname_rules[class.hostname_rules]) > 0)
            && class.hostname_affinity.iter().all(|(rule, by_daemon)| {
                counts.is_some_and(|counts| counts.members(rule.group) > 0)
                    || if *by_daemon {
                        matches!(place.origin, Origin::New(_))
                    } else {
                        self.domain_counts.may_be_first(class.topology_pod(), rule)
                    }
            })
    }

    /// Puts a pod in a place if it has room, for which a new node may change its type.
    fn try_in(&mut self, pod: usize, place: Place<'s>) -> bool {
        let places = self.places;
        let problem = places.draft.problem;
        let shape = places.regions[place.class][place.partition].shape;
        let old = place.node.map(|at| &self.nodes[at]);
        let mut contents = old.map(|node| node.contents.clone()).unwrap_or_default();
        merge(&mut contents, shape, 1);
        let mut remaining_limits = self.remaining_limits.clone();
        old.iter()
            .for_each(|node| remaining_limits.refund(&node.options.limit_usage));
        let options = match place.origin {
            Origin::Existing(position) => {
                let mut free = problem.state_node_rooms[position].clone();
                let before = old.iter().flat_map(|node| &node.contents);
                before.for_each(|&(shape, count)| {
                    resources::take(&mut free, places.draft.request(shape), count)
                });
                resources::fits(places.draft.request(shape), &free)
                    .then(InstanceTypeOptions::default)
            }
            Origin::New(offers) => self.best_offer(offers, &contents, &remaining_limits),
        };
        let Some(options) = options else {
            return false;
        };
        remaining_limits.spend(&options.limit_usage);
        self.remaining_limits = remaining_limits;
        let mut counts = self.counts_in(place).cloned().unwrap_or_default();
        counts.add(&places.lasting_rules[place.class], 1);
        let node = Node {
            origin: place.origin,
            options,
            counts,
            contents,
        };
        let at = place.node.unwrap_or(self.nodes.len());
        match self.nodes.get_mut(at) {
            Some(old) => *old = node,
            None => self.nodes.push(node),
        }
        let class = &problem.classes[place.class];
        let target = class.partitions[place.partition].target;
        self.domain_counts
            .add(&problem.topology, class.topology_pod(), target, 1);
        self.placed.push((
            AssignedPod {
                pod,
                class: place.class,
            },
            place.partition,
            at,
        ));
        true
    }

    /// Returns the offer that holds the pods and takes the least of the limits, and then the cheapest.
    fn best_offer(
        &self,
        offers: &[usize],
        contents: &ShapeCounts,
        remaining_limits: &RemainingLimits,
    ) -> Option<InstanceTypeOptions> {
        let draft = &self.places.draft;
        let problem = draft.problem;
        let (load, allowed) = (draft.load(contents), draft.common_targets(contents));
        let mut holding = (offers.iter().copied())
            .inspect(|_| self.places.add_work(1))
            .filter(|offer| {
                allowed.contains(*offer) && problem.node_shapes.space(*offer).holds(&load)
            })
            .filter_map(|offer| {
                let listed =
                    InstanceTypeOptions::meeting_min_values(problem, offer, &load, &allowed).ok();
                let may_fall_short = problem.snapshot.settings.min_values_best_effort;
                let alone = may_fall_short.then(|| InstanceTypeOptions::single(problem, offer));
                listed
                    .into_iter()
                    .chain(alone)
                    .find(|options| remaining_limits.affords(&options.limit_usage))
            });
        let first = holding.next()?;
        if first.limit_usage.is_empty() {
            return Some(first);
        }
        let share = |options: &InstanceTypeOptions| {
            let shares = options
                .limit_usage
                .iter()
                .map(|usage| remaining_limits.share(&vec![*usage]));
            shares.sum::<f64>()
        };
        [first]
            .into_iter()
            .chain(holding)
            .min_by(|a, b| share(a).total_cmp(&share(b)))
    }

    /// Returns the indices of the pending pods that have no place.
    pub fn left_out(&self) -> impl Iterator<Item = usize> {
        let all = self.places.pods();
        all.filter(|pod| self.placed.iter().all(|(placed, ..)| placed.pod != *pod))
    }

    /// Returns what speaks against the layout, in the planner's order: preferences that were given
    /// up, pods in lighter pools, and the cost.
    pub fn drawbacks(&self) -> (usize, Reverse<u64>, f64) {
        let draft = &self.places.draft;
        let problem = draft.problem;
        let relaxed = self.placed.iter().map(|(pod, ..)| {
            pod.class - problem.first_class[problem.classes[pod.class].replica_group]
        });
        let weights = self.placed.iter().map(|(.., at)| {
            let offer = self.nodes[*at].options.offers.first();
            u64::from(offer.map_or(u32::MAX, |offer| problem.targets.offers[*offer].pool.weight))
        });
        let costs = self.nodes.iter().filter_map(|node| {
            Some(problem.cost(
                *node.options.offers.first()?,
                draft.load(&node.contents).total[CPU],
            ))
        });
        (relaxed.sum(), Reverse(weights.sum()), costs.sum())
    }

    pub fn into_result(self) -> PlacementResult<'p, 'a> {
        let problem = self.places.draft.problem;
        let mut unplaced = Vec::new();
        for (number, group) in problem.replica_groups.iter().enumerate() {
            let pods = self
                .left_out()
                .filter(|pod| group.pods.contains(pod))
                .collect_vec();
            if !pods.is_empty() {
                unplaced.push((*self.places.classes_of(number).end(), pods));
            }
        }
        let mut draft = DraftPlan::new(problem, &SecondTry::default());
        for (at, node) in self.nodes.into_iter().enumerate() {
            // The pods may need each other or their order, so no later step may part them.
            let mut bundle = Bundle::default();
            for &(pod, partition, _) in self.placed.iter().filter(|(.., own)| *own == at) {
                let class = &problem.classes[pod.class];
                let shape = draft.shape(pod.class, &class.partitions[partition]);
                draft.pods_by_shape[shape].push(pod);
                merge(&mut bundle.contents, shape, 1);
                bundle
                    .met_outside
                    .extend(class.hostname_affinity.iter().map(HostnameAffinity::of));
            }
            let bin = match node.origin {
                Origin::Existing(position) => {
                    for &(shape, count) in &bundle.contents {
                        DraftPlan::put(
                            problem,
                            &draft.shapes,
                            &mut draft.state_nodes[position],
                            shape,
                            count,
                        );
                    }
                    position
                }
                Origin::New(_) => {
                    let bin = draft.node(node.options, bundle.contents.clone());
                    draft.nodes.push(bin);
                    draft.state_nodes.len() + draft.nodes.len() - 1
                }
            };
            let number = draft.bundles.store(bundle, &[]);
            draft.bin_mut(bin).bundles.push(number);
        }
        draft.remaining_limits = self.remaining_limits;
        PlacementResult {
            draft,
            domain_counts: self.domain_counts,
            unplaced,
        }
    }
}
