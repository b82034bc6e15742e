//! Shares out the free volumes of the storage classes that provision none.
//!
//! Local volumes are counted on each node, like any resource. Volumes that several nodes reach are
//! dealt out to the claims beforehand. A new node is expected to bring local volumes for one pod,
//! if it is of a kind that can have any.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use joiner_model::{
    Mount, Operator, Pod, Requirement, Selector, Snapshot, StateNode, Volume, VolumeRequest, keys,
    quantity,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::nodes::{Nodes, instance_store_of, label, meets};
use super::reach::{Reach, Reaches};
use super::{ClaimNeeds, Claimant, PendingClaims};
use crate::intern::Numbering;
use crate::resources::{Counter, NewNodeAmount, UNLIMITED};

/// The volumes of the classes that some pending pod needs a free one of.
pub struct FreeVolumes<'n, 'a> {
    nodes: &'n Nodes<'a>,
    classes: BTreeMap<&'a str, ClassVolumes<'a>>,
}

/// The volumes of one class, and the pending claims on them. Each list is ordered by size.
#[derive(Default)]
struct ClassVolumes<'a> {
    /// Every local volume, free or not, with its node if that exists.
    local: Vec<(Option<&'a StateNode>, &'a Volume)>,
    has_network_volumes: bool,
    /// The indices in `local` of each node's free volumes.
    free_local: FxHashMap<&'a str, Vec<usize>>,
    /// The free volumes that are not tied to one node.
    free_network: Vec<&'a Volume>,
    /// The volumes that are set aside for a claim, by its `namespace/name`.
    reserved: FxHashMap<&'a str, &'a Volume>,
    /// The nodes whose nominated pods wait for a volume that has yet to appear.
    spoken_for: FxHashSet<&'a str>,
    /// How many pending claims have yet to be served.
    claims_left: usize,
    /// For each request, its reach and the index in `matches` of the volumes that would do.
    requests: FxHashMap<&'a VolumeRequest, (Reach<'a>, usize)>,
    /// The distinct sets of free local volumes that satisfy some request.
    matches: Numbering<BTreeSet<usize>>,
    /// Each pending claim on a local volume, as its pod's index and an index in `matches`.
    local_claims: Vec<(usize, usize)>,
}

impl<'n, 'a> FreeVolumes<'n, 'a> {
    pub fn new(snapshot: &'a Snapshot, nodes: &'n Nodes<'a>, claimants: &[Claimant<'a>]) -> Self {
        let mut classes: BTreeMap<_, ClassVolumes> = BTreeMap::new();
        let mounts = claimants.iter().flat_map(|claimant| &claimant.mounts);
        for class in mounts.filter_map(|(_, mount)| static_class(mount)) {
            classes.entry(class).or_default().claims_left += 1;
        }
        if classes.is_empty() {
            return Self { nodes, classes };
        }
        let volumes = snapshot.storage.volumes.values();
        for volume in volumes.sorted_by_key(|volume| volume.details.traits.bytes) {
            if let Some(class) = classes.get_mut(volume.details.class_name.as_str()) {
                class.insert(volume, nodes);
            }
        }
        let mut served = FxHashSet::default();
        for (node, pod) in nodes.pods() {
            for name in &pod.volume_claims {
                if let Ok(mount) = snapshot.storage.next_mount(pod, name)
                    && let Some(class) = static_class(&mount).and_then(|it| classes.get_mut(it))
                    // A pod that runs has its volumes, but the replacement of one may not.
                    && pod.node_name.as_ref() != Some(&node.name)
                    && class.reserved_for(pod, name, &mount).is_none()
                    && served.insert((&pod.namespace, name))
                {
                    class.take_on(node, &mount.claim.request);
                }
            }
        }
        Self { nodes, classes }
    }

    /// Adds to a pod's needs those of a claim that has to get a free volume.
    pub fn add(
        &mut self,
        claimant: &Claimant<'a>,
        name: &str,
        mount: Mount<'a>,
        reaches: &mut Reaches<'a>,
        needs: &mut ClaimNeeds<'a>,
    ) {
        let Some((class_name, class)) =
            static_class(&mount).and_then(|it| Some((it, self.classes.get_mut(it)?)))
        else {
            return;
        };
        let request = &*mount.claim.request;
        let dealt = match class.reserved_for(claimant.pod, name, &mount) {
            Some(volume) => vec![volume],
            None => class.deal(claimant, request, needs),
        };
        class.claims_left -= 1;
        needs.attach(dealt.first().and_then(|volume| volume.driver.as_deref()));
        match &dealt[..] {
            [] => {
                let (reach, set) = class.local_matches(class_name, request, self.nodes);
                needs.reaches.push(reach);
                class.local_claims.push((claimant.index, set));
            }
            [only] => needs.require(&only.node_terms),
            several if several.iter().any(|volume| volume.node_terms.is_empty()) => {}
            several => {
                let terms = several.iter().flat_map(|volume| &volume.node_terms);
                let why = format!("its nodes reach no free volume of storage class {class_name}");
                needs
                    .reaches
                    .push(reaches.matching(terms.unique().cloned().collect(), why));
            }
        }
    }

    /// Adds the counters of local volumes, once every claim is known.
    pub fn add_counters(&self, pending: &mut PendingClaims<'a>) {
        for (name, class) in self
            .classes
            .iter()
            .filter(|(_, it)| !it.local_claims.is_empty())
        {
            class.add_new_node_counter(name, self.nodes, pending);
            class.add_volume_counters(name, self.nodes, pending);
        }
    }
}

fn static_class<'a>(mount: &Mount<'a>) -> Option<&'a str> {
    (mount.claim.class_name.as_deref()).filter(|_| mount.needs_free_volume())
}

impl<'a> ClassVolumes<'a> {
    fn insert(&mut self, volume: &'a Volume, nodes: &Nodes<'a>) {
        let is_usable = !volume.spent && !volume.deleting;
        let is_free = is_usable && volume.claim.is_none();
        if let Some(claim) = volume.claim.as_ref().filter(|_| is_usable) {
            self.reserved.insert(claim, volume);
        }
        if volume.hostname().is_none() {
            self.has_network_volumes = true;
            self.free_network.extend(is_free.then_some(volume));
            return;
        }
        let node = nodes.matching(&volume.node_terms[0]).pop();
        if let Some(node) = node.filter(|_| is_free) {
            self.free_local
                .entry(&node.name)
                .or_default()
                .push(self.local.len());
        }
        self.local.push((node, volume));
    }

    fn reserved_for(&self, pod: &Pod, name: &str, mount: &Mount) -> Option<&'a Volume> {
        let volume = self
            .reserved
            .get(format!("{}/{name}", pod.namespace).as_str())?;
        let is_large_enough = volume.details.traits.bytes >= mount.claim.request.traits.bytes;
        // A claim that names a volume is here only because the next pod gets another.
        (is_large_enough && mount.claim.volume_name.is_none()).then_some(*volume)
    }

    /// Takes the volume that kube-scheduler would choose for a claim on this node: the smallest.
    fn take_on(&mut self, node: &'a StateNode, request: &VolumeRequest) {
        let is_in_reach = |volume: &Volume| {
            volume.node_terms.is_empty() || volume.node_terms.iter().any(|term| meets(node, term))
        };
        let own = self.free_local.entry(&node.name).or_default();
        let mut network = self.free_network.iter();
        if let Some(at) = own
            .iter()
            .position(|it| self.local[*it].1.satisfies(request))
        {
            own.remove(at);
        } else if let Some(at) = network.position(|it| it.satisfies(request) && is_in_reach(it)) {
            self.free_network.remove(at);
        } else {
            self.spoken_for.insert(&node.name);
        }
    }

    /// Takes a claim's fair share of the network volumes, of which it will use any one.
    fn deal(
        &mut self,
        claimant: &Claimant,
        request: &VolumeRequest,
        needs: &ClaimNeeds,
    ) -> Vec<&'a Volume> {
        let spec = &claimant.pod.spec;
        let suits = |volume: &Volume| {
            let own = [std::slice::from_ref(&spec.node_selector), &spec.node_terms];
            let mut rules = own.iter().chain(&needs.node_terms);
            volume.satisfies(request) && rules.all(|terms| may_overlap(&volume.node_terms, terms))
        };
        let mut own_claims = claimant
            .mounts
            .iter()
            .filter(|(_, it)| it.needs_free_volume());
        // A pod's next claim must know where this one's volume is.
        let share = if own_claims.nth(1).is_some() {
            1
        } else {
            (self.free_network.len() / self.claims_left).max(1)
        };
        let suitable = self.free_network.extract_if(.., |volume| suits(volume));
        suitable.take(share).collect()
    }

    /// Returns the reach of a claim on a local volume, and the index of the volumes that would do.
    fn local_matches(
        &mut self,
        class_name: &str,
        request: &'a VolumeRequest,
        nodes: &Nodes<'a>,
    ) -> (Reach<'a>, usize) {
        if let Some(known) = self.requests.get(request) {
            return known.clone();
        }
        let free = self.free_local.values().flatten().copied();
        let matches: BTreeSet<_> = free
            .filter(|it| self.local[*it].1.satisfies(request))
            .collect();
        let new_nodes = self.new_nodes_for(request);
        let size = quantity::format(keys::MEMORY, request.traits.bytes);
        let why = format!(
            "the pod needs a free volume of {size} in storage class {class_name}, which provisions \
             none; no node with room has one, and {}",
            if new_nodes.is_empty() {
                "a new node would bring none"
            } else {
                "none of its types has the instance store for one"
            }
        );
        let booting = self.awaiting_volumes(nodes).into_iter();
        let existing = (matches.iter().filter_map(|it| self.local[*it].0))
            .chain(booting.filter(|node| new_nodes.iter().any(|term| meets(node, term))))
            .map(|node| node.name.as_str())
            .collect();
        let found = (
            Reach::new(existing, new_nodes, why),
            self.matches.intern(matches),
        );
        self.requests.insert(request, found.clone());
        found
    }

    /// Returns the terms for the new nodes that can be expected to bring a volume for a request.
    /// Those are the types with enough instance store, unless their running nodes show otherwise,
    /// and the pools whose nodes have such volumes without instance store.
    fn new_nodes_for(&self, request: &VolumeRequest) -> Vec<Selector> {
        let mut any_size = request.clone();
        any_size.traits.bytes = 0;
        let is_plausible = match &self.local[..] {
            [] => !self.has_network_volumes,
            local => local.iter().any(|(_, volume)| volume.satisfies(&any_size)),
        };
        if !is_plausible {
            return Vec::new();
        }
        let mut pools = BTreeSet::new();
        let mut served_by_type: BTreeMap<&str, bool> = BTreeMap::new();
        for (node, volume) in self
            .local
            .iter()
            .filter_map(|(node, it)| Some(((*node)?, it)))
        {
            let serves = volume.satisfies(request);
            if label(node, keys::LOCAL_NVME).is_none() {
                pools.extend(node.pool.as_deref().filter(|_| serves));
            } else if let Some(instance_type) = label(node, keys::INSTANCE_TYPE) {
                *served_by_type.entry(instance_type).or_default() |= serves;
            }
        }
        served_by_type.retain(|_, served| !*served);
        vec![
            Selector(vec![
                instance_store_of(request.traits.bytes),
                Requirement::new(
                    keys::INSTANCE_TYPE,
                    Operator::NotIn,
                    served_by_type.into_keys(),
                ),
            ]),
            Selector(vec![Requirement::new(keys::NODE_POOL, Operator::In, pools)]),
        ]
    }

    /// Returns the nodes whose volumes have yet to appear. They count as new nodes do.
    fn awaiting_volumes(&self, nodes: &Nodes<'a>) -> Vec<&'a StateNode> {
        let with_volumes: FxHashSet<_> = self
            .local
            .iter()
            .filter_map(|(node, _)| Some(&(*node)?.name))
            .collect();
        let booting = nodes.iter().filter(|node| node.may_gain_storage());
        booting
            .filter(|node| !with_volumes.contains(&node.name))
            .collect()
    }

    /// Lets a node whose volumes are not known yet take one pod.
    fn add_new_node_counter(&self, name: &str, nodes: &Nodes<'a>, pending: &mut PendingClaims<'a>) {
        let slots = |node: &'a StateNode| {
            let name = node.name.as_str();
            (name, u32::from(!self.spoken_for.contains(name)))
        };
        let counter = pending.counters.len();
        pending.counters.push(Counter {
            name: format!("set of local volumes of {name}"),
            on_new_node: NewNodeAmount::Fixed(1),
            by_node: self
                .awaiting_volumes(nodes)
                .into_iter()
                .map(slots)
                .collect(),
            on_other_nodes: UNLIMITED,
        });
        for (pod, _) in &self.local_claims {
            if let Some(needs) = pending.needs_mut(*pod) {
                needs.counters.insert(counter, 1);
            }
        }
    }

    /// Adds a counter for each set of volumes that claims compete for. A claim takes from every set
    /// that overlaps its own, except from a smaller one within it: kube-scheduler gives it the
    /// smallest volume that will do, so the larger volumes go last.
    fn add_volume_counters(&self, name: &str, nodes: &Nodes<'a>, pending: &mut PendingClaims<'a>) {
        let sets = self.matches.values();
        let pods_by_set = self
            .local_claims
            .iter()
            .map(|(pod, set)| (*set, *pod))
            .into_group_map();
        let sets_by_volume = (sets.iter().enumerate())
            .flat_map(|(number, set)| set.iter().map(move |volume| (*volume, number)))
            .into_group_map();
        let awaiting = self.awaiting_volumes(nodes);
        for set in sets {
            let overlapping = set
                .iter()
                .flat_map(|volume| &sets_by_volume[volume])
                .unique();
            let takers = overlapping
                .filter(|other| sets[**other].len() <= set.len() || !set.is_subset(&sets[**other]))
                .flat_map(|other| &pods_by_set[other])
                .collect_vec();
            // The reach is enough for a claim that has no rival.
            if takers.len() < 2 {
                continue;
            }
            let mut by_node: FxHashMap<_, _> = awaiting
                .iter()
                .map(|node| (node.name.as_str(), UNLIMITED))
                .collect();
            for node in set.iter().filter_map(|volume| self.local[*volume].0) {
                *by_node.entry(&node.name).or_default() += 1;
            }
            let counter = pending.counters.len();
            pending.counters.push(Counter {
                name: format!("free local volumes of {name}"),
                on_new_node: NewNodeAmount::Fixed(UNLIMITED),
                by_node,
                on_other_nodes: 0,
            });
            for pod in takers {
                if let Some(needs) = pending.needs_mut(*pod) {
                    *needs.counters.entry(counter).or_default() += 1;
                }
            }
        }
    }
}

/// Returns whether some node could match both a term of a volume and one of `others`, as far as the
/// values that the volume lists can tell. An empty list matches any node.
fn may_overlap(of_volume: &[Selector], others: &[Selector]) -> bool {
    let agree = |(term, other): (&Selector, &Selector)| {
        let mut listing = term.0.iter().filter(|rule| rule.operator == Operator::In);
        listing.all(|rule| {
            let on_key = || other.0.iter().filter(|it| it.key == rule.key);
            rule.values
                .iter()
                .any(|value| on_key().all(|it| it.accepts(Some(value))))
        })
    };
    of_volume.is_empty()
        || others.is_empty()
        || of_volume.iter().cartesian_product(others).any(agree)
}
