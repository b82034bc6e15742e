//! DaemonSet overhead, and the room that it leaves for pods on each offer.

use itertools::Itertools;
use joiner_model::{DaemonSet, Resources, Snapshot};
use rustc_hash::FxHashMap;

use super::targets::{PlacementTargets, TargetSet};
use super::topology::{RuleKind, Topology, TopologyRule};
use crate::domain_counts::TopologyPod;
use crate::resources::{self, CPU, MEMORY, NodeSpace, ResourceDimensions, ResourceVector};

/// When Joiner does not bind pods, at most this share of a node is left free because kube-scheduler
/// places them in a different order.
const MOST_SLACK: f64 = 0.1;

/// A DaemonSet with its scheduling rules evaluated.
pub struct DaemonPlacement<'a> {
    pub set: &'a DaemonSet,
    /// The targets that it runs on.
    pub targets: TargetSet,
    pub rules: Vec<TopologyRule>,
    /// The topology groups that count its pods.
    pub member_of: Vec<usize>,
}

impl DaemonPlacement<'_> {
    /// Returns the topology keys wider than a node on which a required anti-affinity parts its pods
    /// from this pod. Wherever such a key has a value, the two cannot share a node either.
    pub fn keys_parting_from(&self, topology: &Topology, pod: TopologyPod) -> Vec<usize> {
        let counts = |rule: &TopologyRule, member_of: &[usize]| {
            let (counted, exempt) = topology.counted_and_exempt(rule.group);
            member_of.contains(&counted) && exempt.is_none_or(|exempt| !member_of.contains(&exempt))
        };
        let own = self.rules.iter().filter(|rule| counts(rule, pod.member_of));
        let of_pod = pod
            .rules
            .iter()
            .filter(|rule| counts(rule, &self.member_of));
        own.chain(of_pod)
            .filter(|rule| rule.required && rule.kind == RuleKind::AntiAffinity)
            .filter_map(|rule| topology.groups[rule.group].topology_key())
            .collect()
    }
}

/// The room that each offer has for pods once its DaemonSets are subtracted.
pub struct NodeShapes {
    /// The sums of DaemonSet requests.
    overheads: Vec<Resources>,
    shapes: Vec<NodeShape>,
    /// For each offer, the index of its shape.
    shape_of: Vec<usize>,
    /// The offers that are large enough for their own DaemonSets.
    pub viable: TargetSet,
}

/// The room on offers that have the same instance type and run the same DaemonSets.
struct NodeShape {
    first_offer: usize,
    overhead: usize,
    /// Allocatable minus the DaemonSets' requests.
    legal: NodeSpace,
    /// The same minus the pool's headroom and the slack for kube-scheduler, if a setting calls for
    /// either.
    usable: Option<NodeSpace>,
}

impl NodeShapes {
    pub fn new(
        snapshot: &Snapshot,
        targets: &PlacementTargets,
        daemons: &[DaemonPlacement],
        dimensions: &ResourceDimensions,
        requests: &[ResourceVector],
    ) -> Self {
        let (overheads, overhead_of) = overheads(snapshot, targets, daemons);
        let taken = overheads
            .iter()
            .map(|overhead| dimensions.request(overhead, &[].into()))
            .collect_vec();
        let mut node_shapes = Self {
            overheads,
            shapes: Vec::new(),
            shape_of: Vec::new(),
            viable: targets.none(),
        };
        for (index, offer) in targets.offers.iter().enumerate() {
            let overhead = overhead_of[index];
            let same_type = node_shapes.shapes.last().filter(|last| {
                last.overhead == overhead
                    && offer.has_same_type_as(&targets.offers[last.first_offer])
            });
            let viable = same_type.map(|same_type| node_shapes.viable[same_type.first_offer]);
            if viable.is_none() {
                let mut room = dimensions.room_of_type(offer.instance_type);
                resources::take(&mut room, &taken[overhead], 1);
                node_shapes.shapes.push(NodeShape {
                    first_offer: index,
                    overhead,
                    legal: NodeSpace {
                        room,
                        share: NodeSpace::UNSHARED,
                    },
                    usable: None,
                });
            }
            node_shapes.viable.set(
                index,
                viable.unwrap_or_else(|| {
                    node_shapes.overheads[overhead].fits_in(&offer.instance_type.allocatable)
                }),
            );
            node_shapes.shape_of.push(node_shapes.shapes.len() - 1);
        }
        set_usable_room(&mut node_shapes.shapes, snapshot, targets, requests);
        node_shapes
    }

    /// Returns the sum of the requests of the DaemonSets that run on an offer.
    pub fn overhead(&self, offer: usize) -> &Resources {
        &self.overheads[self.shapes[self.shape_of[offer]].overhead]
    }

    /// Returns all the room that pods could legally take on an offer.
    pub fn legal(&self, offer: usize) -> &NodeSpace {
        &self.shapes[self.shape_of[offer]].legal
    }

    /// Returns the room that the plan lets pods take, which leaves out headroom and slack.
    pub fn space(&self, offer: usize) -> &NodeSpace {
        let shape = &self.shapes[self.shape_of[offer]];
        shape.usable.as_ref().unwrap_or(&shape.legal)
    }
}

/// Returns the sums of the requests of DaemonSets that run together, and each offer's index among
/// them.
fn overheads(
    snapshot: &Snapshot,
    targets: &PlacementTargets,
    daemons: &[DaemonPlacement],
) -> (Vec<Resources>, Vec<usize>) {
    let mut by_targets: FxHashMap<(&TargetSet, bool), Resources> = FxHashMap::default();
    for daemon in daemons {
        let is_placeholder = snapshot.settings.is_below_cutoff(&daemon.set.spec);
        *by_targets
            .entry((&daemon.targets, is_placeholder))
            .or_default() += &daemon.set.spec.requests;
    }
    let mut overheads = vec![Resources::default()];
    let mut overhead_of = vec![0; targets.offers.len()];
    for ((runs_on, is_placeholder), requests) in by_targets {
        let mut raised = vec![None; overheads.len()];
        for offer in targets
            .offers_in(runs_on)
            .filter(|offer| !(is_placeholder && targets.offers[*offer].preempts))
        {
            let before = overhead_of[offer];
            overhead_of[offer] = *raised[before].get_or_insert_with(|| {
                overheads.push([&overheads[before], &requests].into_iter().sum());
                overheads.len() - 1
            });
        }
    }
    (overheads, overhead_of)
}

/// Sets the usable room of each shape from the pools' headroom and workload share, and from the
/// slack that kube-scheduler needs.
fn set_usable_room(
    shapes: &mut [NodeShape],
    snapshot: &Snapshot,
    targets: &PlacementTargets,
    requests: &[ResourceVector],
) {
    // Pods of one size pack the same in any order, so they need no slack.
    let needs_slack = !snapshot.settings.bind_pods && !requests.iter().all_equal();
    let mut settings = snapshot.pools.iter().map(|supply| &supply.pool.settings);
    if !needs_slack
        && settings.all(|pool| pool.headroom == 0.0 && pool.max_workload_share.is_none())
    {
        return;
    }
    let sizes = [CPU, MEMORY].map(|at| {
        requests
            .iter()
            .map(|request| request[at])
            .sorted_unstable()
            .collect_vec()
    });
    for NodeShape {
        first_offer,
        legal,
        usable,
        ..
    } in shapes
    {
        let offer = &targets.offers[*first_offer];
        let settings = &offer.pool.settings;
        let mut space = legal.clone();
        for (at, whole) in [
            (CPU, offer.instance_type.allocatable.cpu),
            (MEMORY, offer.instance_type.allocatable.memory),
        ] {
            let room = legal.room[at];
            let slack = if needs_slack {
                slack(room, &sizes[at])
            } else {
                0
            };
            space.room[at] =
                (room - slack.max((whole as f64 * settings.headroom).ceil() as i64)).max(0);
            space.share[at] = settings
                .max_workload_share
                .map_or(i64::MAX, |share| (whole as f64 * share) as i64);
        }
        *usable = Some(space);
    }
}

/// Returns how much of one resource to leave free. Room for one more of the largest pod lets pods
/// arrive in any order, but the slack must not keep that pod off the node.
fn slack(room: i64, ascending_sizes: &[i64]) -> i64 {
    let largest = ascending_sizes[..ascending_sizes.partition_point(|size| *size <= room)]
        .last()
        .copied()
        .unwrap_or(0);
    largest
        .min((room as f64 * MOST_SLACK) as i64)
        .min(room - largest)
}
