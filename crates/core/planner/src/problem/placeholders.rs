//! Placeholder DaemonSets: those below the priority cutoff, which hold room until a pod preempts
//! them.
//!
//! They take no room from a pod that preempts. A target is therefore of one of two kinds: its room
//! includes that of the placeholders and it takes only such pods, or its room leaves them alone.

use joiner_model::{NodePhase, Pod, Preemptors, Snapshot};

use super::daemons::DaemonPlacement;
use super::replica_groups::ReplicaGroup;
use super::running_pods::free_room;
use super::targets::{PlacementTargets, TargetSet};
use crate::intern::Numbering;
use crate::resources::{self, ResourceDimensions, ResourceVector};

/// Returns whether the pod may get a new node, and yet must fit beside the placeholders.
fn never_preempts(snapshot: &Snapshot, preemptors: &Preemptors, pod: &Pod) -> bool {
    !snapshot.settings.is_below_cutoff(&pod.spec) && !preemptors.includes(pod)
}

/// Returns the values of [`Offer::preempts`](super::Offer::preempts) that the pending pods need.
pub fn offer_kinds(snapshot: &Snapshot) -> &'static [bool] {
    let preemptors = Preemptors::of(snapshot);
    let mut daemons = snapshot.daemon_sets.iter();
    if !daemons.any(|daemon| snapshot.settings.is_below_cutoff(&daemon.spec)) {
        &[false]
    } else if (snapshot.pending.iter()).any(|pod| never_preempts(snapshot, &preemptors, pod)) {
        &[false, true]
    } else {
        &[true]
    }
}

/// Returns the free room of each existing node, and the targets whose room includes that of
/// placeholders.
///
/// A node leaves its placeholders alone if that makes it a place for a pod that never preempts.
pub fn rooms_and_preempting_targets(
    snapshot: &Snapshot,
    targets: &PlacementTargets,
    daemons: &[DaemonPlacement],
    dimensions: &ResourceDimensions,
    requests: &Numbering<ResourceVector>,
    request_of: &[usize],
    replica_groups: &[ReplicaGroup],
) -> (Vec<ResourceVector>, TargetSet) {
    let settings = &snapshot.settings;
    let preemptors = Preemptors::of(snapshot);
    let any_preempts = (replica_groups.iter()).any(|group| preemptors.includes(group.sample));
    let patient: Vec<_> = (replica_groups.iter().zip(request_of))
        .filter(|(group, _)| any_preempts && never_preempts(snapshot, &preemptors, group.sample))
        .map(|(_, request)| &requests[*request])
        .collect();
    let mut preempting = targets.none();
    preempting.extend((0..targets.offers.len()).filter(|offer| targets.offers[*offer].preempts));
    let mut rooms = Vec::new();
    for (state_node, target) in targets.state_nodes.iter().zip(targets.offers.len()..) {
        let room =
            |preempts| free_room(snapshot, state_node, target, daemons, dimensions, preempts);
        let mut free = room(false);
        let is_placeholder = |pod: &Pod| settings.is_below_cutoff(&pod.spec) && pod.is_daemon();
        if any_preempts
            && (state_node.state == NodePhase::Booting
                || state_node.pods.iter().any(|pod| is_placeholder(pod)))
            && !patient
                .iter()
                .any(|request| resources::fits(request, &free))
        {
            let more = room(true);
            preempting.set(target, more != free);
            free = more;
        }
        rooms.push(free);
    }
    (rooms, preempting)
}
