//! Works out what each pending pod's volumes and resource claims require of its node.
//!
//! The answer uses only means that the planner has anyway. A [`Reach`] narrows the pod's feasible
//! targets, a [`Counter`] is one more resource dimension, and a [`Tie`] is a topology rule between
//! the pending pods that use the same thing. What running pods use is known beforehand, so it only
//! narrows a reach or lowers a counter.

mod capacity;
mod devices;
mod free_volumes;
mod nodes;
mod reach;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use joiner_model::{
    DeviceRequest, Mount, Pod, PodResourceClaim, PodSpec, Requirement, Selector, Sharing, Snapshot,
    StateNode, keys,
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::capacity::Capacities;
use self::devices::DeviceSupply;
use self::free_volumes::FreeVolumes;
use self::nodes::Nodes;
pub use self::reach::Reach;
use self::reach::Reaches;
use super::topology::RuleKind;
use crate::resources::Counter;

/// What a pod's volumes and resource claims require of its node. Pods that are planned alike have
/// equal needs, although their claims have different names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ClaimNeeds<'a> {
    /// The node affinity of each volume that has one. One term of each list must match.
    pub node_terms: Vec<&'a [Selector]>,
    pub reaches: Vec<Reach<'a>>,
    /// The number of attachments that the pod needs from each CSI driver.
    pub by_driver: BTreeMap<&'a str, u32>,
    /// How much the pod takes of each [`Counter`], by its index.
    pub counters: BTreeMap<usize, u32>,
    pub ties: Vec<Tie<'a>>,
}

impl<'a> ClaimNeeds<'a> {
    fn attach(&mut self, driver: Option<&'a str>) {
        if let Some(driver) = driver {
            *self.by_driver.entry(driver).or_default() += 1;
        }
    }

    fn require(&mut self, node_terms: &'a [Selector]) {
        if !node_terms.is_empty() {
            self.node_terms.push(node_terms);
        }
    }
}

/// Something that several pods can use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shared<'a> {
    /// A PersistentVolumeClaim, by namespace and name.
    VolumeClaim(&'a str, &'a str),
    /// A ResourceClaim, by namespace and name.
    ResourceClaim(&'a str, &'a str),
    InlineDisk(&'a str),
    /// A node's devices, as the DRA driver of this name hands them out.
    Devices(&'a str),
}

impl fmt::Display for Shared<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::VolumeClaim(_, name) => write!(f, "volume claim {name}"),
            Self::ResourceClaim(_, name) => write!(f, "resource claim {name}"),
            Self::InlineDisk(id) => f.write_str(id),
            Self::Devices(driver) => write!(f, "{driver} devices"),
        }
    }
}

/// A pod's part in the topology group of the pending pods that use one thing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tie<'a> {
    pub shared: Shared<'a>,
    pub scope: TieScope,
    /// Whether the group counts the pod.
    pub is_member: bool,
    /// Whether the pod must be with the members or apart from them, if either.
    pub rule: Option<RuleKind>,
}

/// The topology domains of a [`Tie`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum TieScope {
    Node,
    Zone,
    Cluster,
}

/// The needs of the pending pods.
#[derive(Default)]
pub struct PendingClaims<'a> {
    /// The keys are indices of pending pods, and one that is not listed needs nothing. `Err` says
    /// why no node at all can help the pod.
    pub by_pod: FxHashMap<usize, Result<ClaimNeeds<'a>, String>>,
    pub counters: Vec<Counter<'a>>,
    /// Some shared disk has several leaders.
    pub overcounts_disks: bool,
}

/// A pending pod with its claims looked up.
struct Claimant<'a> {
    index: usize,
    pod: &'a Pod,
    mounts: Vec<(&'a str, Mount<'a>)>,
    devices: Vec<(&'a PodResourceClaim, &'a DeviceRequest)>,
}

impl<'a> Claimant<'a> {
    fn new(snapshot: &'a Snapshot, index: usize, holders: &Holders) -> Result<Self, String> {
        let pod = &*snapshot.pending[index];
        if pod.spec.resource_claims {
            if snapshot.settings.ignore_resource_claims {
                return Err("it has resource claims, and IGNORE_DRA_REQUESTS is on".to_owned());
            } else if pod.resource_claims.is_empty() {
                return Err(
                    "it has resource claims, which are not planned for a pod that is made \
                            from a buffer's template"
                        .to_owned(),
                );
            }
        }
        let mount = |name: &'a String| {
            let mount = (snapshot.storage.next_mount(pod, name))
                .map_err(|problem| format!("its volume claim {name} {problem}"))?;
            let holders = holders.get(&Shared::VolumeClaim(&pod.namespace, name));
            match holders.and_then(|holders| holders.first()) {
                Some((_, holder)) if mount.sharing == Sharing::OnePod => Err(format!(
                    "its volume claim {name} is ReadWriteOncePod, and pod {} has it",
                    holder.name
                )),
                _ => Ok((name.as_str(), mount)),
            }
        };
        let request = |entry: &'a PodResourceClaim| match snapshot.devices.next_request(pod, entry)
        {
            Ok(request) => Ok((entry, request)),
            Err(problem) => Err(format!("its resource claim {} {problem}", entry.name())),
        };
        Ok(Self {
            index,
            pod,
            mounts: pod.volume_claims.iter().unique().map(mount).try_collect()?,
            devices: pod.resource_claims.iter().map(request).try_collect()?,
        })
    }
}

/// The running and nominated pods that use each thing that a pending pod wants.
type Holders<'a> = FxHashMap<Shared<'a>, Vec<(&'a StateNode, &'a Pod)>>;

fn shared_by(pod: &Pod) -> impl Iterator<Item = Shared<'_>> {
    let namespace = pod.namespace.as_str();
    let volumes = (pod.volume_claims.iter()).map(move |name| Shared::VolumeClaim(namespace, name));
    let devices = pod
        .resource_claims
        .iter()
        .filter_map(PodResourceClaim::shareable);
    volumes
        .chain(devices.map(move |name| Shared::ResourceClaim(namespace, name)))
        .chain(pod.inline_disks.iter().map(|it| Shared::InlineDisk(&it.id)))
}

fn holders<'a>(snapshot: &'a Snapshot, nodes: &Nodes<'a>) -> Holders<'a> {
    let wanted = snapshot.pending.iter().flat_map(|pod| shared_by(pod));
    let mut holders: Holders = wanted.map(|shared| (shared, Vec::new())).collect();
    if holders.is_empty() {
        return holders;
    }
    for (node, pod) in nodes.pods() {
        for shared in shared_by(pod) {
            // A terminating pod is about to free its claims, so a node for the next pod does help.
            // Its inline disks count as its host ports do.
            if (pod.deleted.is_none() || matches!(shared, Shared::InlineDisk(_)))
                && let Some(holders) = holders.get_mut(&shared)
            {
                holders.push((node, pod));
            }
        }
    }
    holders
}

impl<'a> PendingClaims<'a> {
    /// With `leaders`, each shared claim has just one, and the pods with those indices come first.
    pub fn new(snapshot: &'a Snapshot, leaders: Option<&FixedBitSet>) -> Self {
        let mut pending = Self::default();
        let nodes = Nodes::new(snapshot);
        let holders = holders(snapshot, &nodes);
        let has_claims =
            |pod: &Arc<Pod>| pod.spec.resource_claims || shared_by(pod).next().is_some();
        let mut claimants = Vec::new();
        for index in snapshot.pending.iter().positions(has_claims) {
            match Claimant::new(snapshot, index, &holders) {
                Ok(claimant) => claimants.push(claimant),
                Err(obstacle) => drop(pending.by_pod.insert(index, Err(obstacle))),
            }
        }
        // The first pod gets what is scarce. A rollout that mends a pod leaves the old one pending.
        claimants.sort_by_key(|it| {
            let leads = leaders.is_some_and(|leaders| leaders.contains(it.index));
            Reverse((leads, it.pod.spec.priority, it.pod.created))
        });
        let mut resolver = Resolver {
            users: claimants.iter().flat_map(|it| shared_by(it.pod)).counts(),
            holders,
            leaders: FxHashSet::default(),
            leads_by_kind: leaders.is_none(),
            reaches: Reaches::default(),
            free_volumes: FreeVolumes::new(snapshot, &nodes, &claimants),
            capacities: Capacities::new(snapshot, &nodes),
            devices: DeviceSupply::new(snapshot, &nodes, &claimants, &mut pending.counters),
        };
        for claimant in &claimants {
            let needs = resolver.needs_of(claimant);
            pending.by_pod.insert(claimant.index, Ok(needs));
        }
        pending.overcounts_disks = !resolver.leaders.iter().map(|(it, _)| it).all_unique();
        resolver.free_volumes.add_counters(&mut pending);
        (resolver.devices).part_from_plugin_pods(&mut resolver.reaches, &mut pending);
        pending
    }

    fn needs_mut(&mut self, pod: usize) -> Option<&mut ClaimNeeds<'a>> {
        let entry = self.by_pod.entry(pod);
        entry
            .or_insert_with(|| Ok(ClaimNeeds::default()))
            .as_mut()
            .ok()
    }
}

/// Pods with the same spec and the same needs can run on the same nodes.
type PodKind<'a> = (*const PodSpec, ClaimNeeds<'a>);

/// Finds the needs of one pod after another.
struct Resolver<'n, 'a> {
    /// How many pending pods want each thing.
    users: std::collections::HashMap<Shared<'a>, usize>,
    holders: Holders<'a>,
    /// The things that have a leader, with the kind of pod that it leads if each has its own.
    leaders: FxHashSet<(Shared<'a>, Option<PodKind<'a>>)>,
    leads_by_kind: bool,
    reaches: Reaches<'a>,
    free_volumes: FreeVolumes<'n, 'a>,
    capacities: Capacities<'n, 'a>,
    devices: DeviceSupply<'n, 'a>,
}

impl<'a> Resolver<'_, 'a> {
    fn needs_of(&mut self, claimant: &Claimant<'a>) -> ClaimNeeds<'a> {
        let mut needs = ClaimNeeds::default();
        let pod = claimant.pod;
        for (_, mount) in &claimant.mounts {
            needs.require(&mount.volume.node_terms);
        }
        // Whether the pod leads the others with a claim depends on all its other needs.
        let needs_leader = |(name, mount): &(&'a str, Mount)| {
            let shared = Shared::VolumeClaim(&pod.namespace, name);
            mount.sharing == Sharing::OneNode
                && self.users[&shared] > 1
                && self.holders[&shared].is_empty()
        };
        let (led, others): (Vec<_>, Vec<_>) =
            claimant.mounts.iter().copied().partition(needs_leader);
        for (name, mount) in others {
            self.add_volume(claimant, name, mount, &mut needs);
        }
        for disk in &pod.inline_disks {
            let shared = Shared::InlineDisk(&disk.id);
            let conflicts = |holder: &Pod| {
                let mut same = holder.inline_disks.iter().filter(|it| it.id == disk.id);
                same.any(|held| !(held.read_only && disk.read_only))
            };
            let taken = self.holders[&shared].iter().filter(|(_, it)| conflicts(it));
            needs
                .reaches
                .extend(self.reaches.avoiding(taken.map(|(node, _)| *node)));
            let rule = (!disk.read_only).then_some(RuleKind::AntiAffinity);
            self.tie(shared, TieScope::Node, rule, &mut needs);
            needs.attach(disk.driver);
        }
        for &(entry, request) in &claimant.devices {
            let shared =
                (entry.shareable()).map(|name| Shared::ResourceClaim(&pod.namespace, name));
            if shared.is_none_or(|shared| self.keep_on_one_node(shared, None, &mut needs)) {
                self.devices
                    .add(pod, request, &mut self.reaches, &mut needs);
            }
        }
        for (name, mount) in led {
            self.add_volume(claimant, name, mount, &mut needs);
        }
        needs
    }

    fn add_volume(
        &mut self,
        claimant: &Claimant<'a>,
        name: &'a str,
        mount: Mount<'a>,
        needs: &mut ClaimNeeds<'a>,
    ) {
        let pod = claimant.pod;
        let shared = Shared::VolumeClaim(&pod.namespace, name);
        if let (None, Some(node)) = (&mount.claim.volume_name, &mount.claim.selected_node) {
            let why = format!("the volume of its claim {name} is being made for node {node}");
            needs.reaches.push(self.reaches.only([node.as_str()], why));
        }
        match mount.sharing {
            Sharing::OnePod => {
                self.tie(
                    shared,
                    TieScope::Cluster,
                    Some(RuleKind::AntiAffinity),
                    needs,
                );
            }
            Sharing::OneNode => {
                // With a leader for each kind of pod, one that fits nowhere holds up no other. That
                // counts an attachment too often, and would also take too many free volumes.
                let spec = (self.leads_by_kind && !mount.needs_free_volume())
                    .then_some(Arc::as_ptr(&pod.spec));
                if !self.keep_on_one_node(shared, spec, needs) {
                    return;
                }
            }
            Sharing::OneZone => self.keep_in_one_zone(shared, needs),
            Sharing::Anywhere => {}
        }
        if mount.needs_free_volume() {
            (self.free_volumes).add(claimant, name, mount, &mut self.reaches, needs);
        } else {
            needs.attach(mount.volume.driver.as_deref());
            needs.reaches.extend(self.capacities.reach(&mount));
        }
    }

    /// Makes the pod a member of the group of those that use a thing, unless it is the only one.
    fn tie(
        &self,
        shared: Shared<'a>,
        scope: TieScope,
        rule: Option<RuleKind>,
        needs: &mut ClaimNeeds<'a>,
    ) {
        if self.users[&shared] > 1 {
            needs.ties.push(Tie {
                shared,
                scope,
                is_member: true,
                rule,
            });
        }
    }

    /// Keeps a pod on the node of the others that use a claim, and returns whether it leads them.
    /// The node has to provide the claim only once, so only a leader asks for it, and the rest go
    /// only where a leader is.
    fn keep_on_one_node(
        &mut self,
        shared: Shared<'a>,
        spec: Option<*const PodSpec>,
        needs: &mut ClaimNeeds<'a>,
    ) -> bool {
        let holders = &self.holders[&shared];
        if let Some((node, holder)) = holders.first() {
            let why = format!(
                "its {shared} serves one node at a time, and pod {} has it on {}, where the pod \
                 does not fit",
                holder.name, node.name
            );
            let names = holders.iter().map(|(node, _)| node.name.as_str());
            needs.reaches.push(self.reaches.only(names, why));
            return false;
        }
        if self.users[&shared] == 1 {
            return true;
        }
        let leads = self
            .leaders
            .insert((shared, spec.map(|spec| (spec, needs.clone()))));
        needs.ties.push(Tie {
            shared,
            scope: TieScope::Node,
            is_member: leads,
            rule: Some(RuleKind::Affinity),
        });
        leads
    }

    fn keep_in_one_zone(&mut self, shared: Shared<'a>, needs: &mut ClaimNeeds<'a>) {
        let mut holders = self.holders[&shared].iter();
        match holders.find_map(|(node, _)| node.labels.get(keys::ZONE)) {
            Some(zone) => {
                let terms = vec![Selector(vec![Requirement::equals(keys::ZONE, zone)])];
                let why = format!("the volume of its {shared} will be made in {zone}");
                needs.reaches.push(self.reaches.matching(terms, why));
            }
            None => self.tie(shared, TieScope::Zone, Some(RuleKind::Affinity), needs),
        }
    }
}
