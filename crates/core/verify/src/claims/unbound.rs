//! Checks that each claim without a volume can get one on its pod's node.
//!
//! What a new or booting node will offer is not known, so it passes unless something that is known
//! already speaks against it.

use joiner_model::{Mount, Pod, Snapshot, Storage, Volume, keys};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Destination, staying};
use crate::node_view::NodeView;
use crate::{Rule, Violation};

pub(super) fn check(
    snapshot: &Snapshot,
    destinations: &[Destination],
    violations: &mut Vec<Violation>,
) {
    let storage = &*snapshot.storage;
    let mut seen = FxHashSet::default();
    let mut matching = None;
    for destination in destinations {
        let node = destination.node;
        for &pod in &destination.pods {
            for (name, mount) in unbound_claims(storage, pod) {
                let selected = (mount.claim.selected_node.as_deref())
                    .filter(|_| mount.claim.volume_name.is_none());
                let can_be_had = if selected.is_some_and(|it| it != node.name) {
                    false
                } else if !mount.needs_free_volume() {
                    !storage.needs_capacity(&mount) || has_capacity(storage, destination, &mount)
                } else {
                    let matching =
                        matching.get_or_insert_with(|| Matching::new(snapshot, &mut seen));
                    !seen.insert((pod.namespace.as_str(), name))
                        || (destination.is_fresh() && matching.may_appear_on(node, &mount))
                        || matching.add(node, pod, name, &mount)
                };
                if !can_be_had {
                    violations.push(Violation::new(
                        node.name,
                        pod,
                        Rule::NoVolume(name.to_owned()),
                    ));
                }
            }
        }
    }
}

fn unbound_claims<'a>(
    storage: &'a Storage,
    pod: &'a Pod,
) -> impl Iterator<Item = (&'a str, Mount<'a>)> {
    let claims = pod.volume_claims.iter();
    let mounts =
        claims.filter_map(|name| Some((name.as_str(), storage.next_mount(pod, name).ok()?)));
    mounts.filter(|(_, mount)| !mount.bound)
}

fn has_capacity(storage: &Storage, destination: &Destination, mount: &Mount) -> bool {
    let bytes = mount.claim.request.traits.bytes;
    let largest = (storage.capacities.values())
        .filter(|it| Some(&it.class_name) == mount.claim.class_name.as_ref())
        .filter(|it| destination.node.meets_any(std::slice::from_ref(&it.nodes)))
        .map(|it| it.largest_volume)
        .max();
    bytes == 0 || largest.map_or(destination.is_fresh(), |largest| largest >= bytes)
}

type NamedVolume<'a> = (&'a str, &'a Volume);

/// A maximum matching of claims to free volumes, which grows by one claim at a time.
struct Matching<'a> {
    /// The volumes by class and, for a local volume, by hostname.
    volumes: FxHashMap<(&'a str, Option<&'a str>), Vec<NamedVolume<'a>>>,
    classes_with_local_volumes: FxHashSet<&'a str>,
    /// For each claim, the names of the volumes that it could get.
    choices: Vec<Vec<&'a str>>,
    claim_by_volume: FxHashMap<&'a str, usize>,
}

impl<'a> Matching<'a> {
    /// Starts with the claims of the pods that are nominated for a node, and adds them to `seen`.
    fn new(snapshot: &'a Snapshot, seen: &mut FxHashSet<(&'a str, &'a str)>) -> Self {
        let mut matching = Self {
            volumes: FxHashMap::default(),
            classes_with_local_volumes: FxHashSet::default(),
            choices: Vec::new(),
            claim_by_volume: FxHashMap::default(),
        };
        for (name, volume) in &snapshot.storage.volumes {
            let (class, hostname) = (volume.details.class_name.as_str(), volume.hostname());
            matching
                .volumes
                .entry((class, hostname))
                .or_default()
                .push((name, volume));
            matching
                .classes_with_local_volumes
                .extend(hostname.map(|_| class));
        }
        for node in staying(snapshot) {
            for pod in (node.pods.iter()).filter(|pod| pod.node_name.as_ref() != Some(&node.name)) {
                for (name, mount) in unbound_claims(&snapshot.storage, pod) {
                    if mount.needs_free_volume() && seen.insert((&pod.namespace, name)) {
                        matching.add(NodeView::of(node), pod, name, &mount);
                    }
                }
            }
        }
        matching
    }

    /// Whether the class is one of local volumes, and the node shows none of them yet.
    fn may_appear_on(&self, node: NodeView, mount: &Mount) -> bool {
        let class = mount.claim.class_name.as_deref().unwrap_or_default();
        let is_local = self.classes_with_local_volumes.contains(class)
            || !self.volumes.contains_key(&(class, None));
        is_local
            && !self
                .volumes
                .contains_key(&(class, node.label(keys::HOSTNAME)))
    }

    /// Adds a claim, and returns whether it and the earlier ones can all have a volume.
    fn add(&mut self, node: NodeView<'a>, pod: &Pod, name: &str, mount: &Mount<'a>) -> bool {
        let class = mount.claim.class_name.as_deref().unwrap_or_default();
        let id = format!("{}/{name}", pod.namespace);
        let request = &mount.claim.request;
        let suits = |volume: &Volume| match &volume.claim {
            Some(claim) => *claim == id && volume.details.traits.bytes >= request.traits.bytes,
            None => volume.satisfies(request),
        };
        let nearby = [node.label(keys::HOSTNAME), None]
            .into_iter()
            .filter_map(|hostname| self.volumes.get(&(class, hostname)))
            .flatten();
        let choices = nearby
            .filter(|(_, it)| {
                !it.spent && !it.deleting && suits(it) && node.meets_any(&it.node_terms)
            })
            .map(|(name, _)| *name)
            .collect();
        self.choices.push(choices);
        self.augment(self.choices.len() - 1)
    }

    /// Searches breadth first for a free volume that the claim can get if others change theirs.
    fn augment(&mut self, first: usize) -> bool {
        // Each entry is a claim, with the entry that wants its volume and the name of that volume.
        let mut queue: Vec<(usize, Option<(usize, &str)>)> = vec![(first, None)];
        let mut reached = FxHashSet::default();
        let mut at = 0;
        while let Some(&(claim, _)) = queue.get(at) {
            for &volume in self.choices[claim].iter().filter(|it| reached.insert(**it)) {
                if let Some(&holder) = self.claim_by_volume.get(volume) {
                    queue.push((holder, Some((at, volume))));
                    continue;
                }
                let mut step = Some((at, volume));
                while let Some((entry, volume)) = step {
                    self.claim_by_volume.insert(volume, queue[entry].0);
                    step = queue[entry].1;
                }
                return true;
            }
            at += 1;
        }
        false
    }
}
