//! Why a machine should be replaced although it may well be full.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{
    CapacityType, Node, NodeClaim, NodeClass, NodePhase, NodePool, Requirement, Resources, SignedDuration, keys,
};

use super::survey::Survey;
use crate::cache::{StateNodeId, is_initialized};
use crate::names::{DRIFTED, LAUNCHED};
use crate::static_drift::{CLASS_DRIFT, Current, Fields, POOL_DRIFT, awaits_opt_in};
use crate::time::{later, seconds};

/// A catalogue may lag behind a type's release, so only an older machine of an unlisted type has drifted.
const UNLISTED_AFTER: SignedDuration = seconds(3600);
/// How many changed fields a message names.
const FIELDS_NAMED: usize = 3;

/// The reason and message of the `Drifted` condition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Drift {
    pub reason: &'static str,
    pub message: String,
}

/// Why a machine is replaced within the budget for drift. The most urgent comes first.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("AWS has announced a {}", .0.replace('_', " "))]
    Notice(&'static str),
    #[error("DaemonSet {0} does not fit beside its pods")]
    DaemonSet(String),
    #[error("{}", .0.message)]
    Drift(Drift),
    #[error("it is older than its expireAfter")]
    Expiry,
}

impl Cause {
    /// Karpenter's word for it, in metrics.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Notice(word) => word,
            Self::DaemonSet(_) | Self::Drift(_) => "drifted",
            Self::Expiry => "expired",
        }
    }

    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::Notice(_) => 0,
            Self::DaemonSet(_) => 1,
            Self::Drift(_) => 2,
            Self::Expiry => 3,
        }
    }
}

fn drift(reason: &'static str, message: String) -> Option<Drift> {
    Some(Drift { reason, message })
}

impl Survey<'_> {
    pub fn cause(&self, claim: &NodeClaim, pool: &NodePool, drift: Option<Drift>) -> Option<Cause> {
        let repackable = || self.index.node_of(claim).filter(|_| !awaits_opt_in(claim, pool));
        let crowded_out = || self.crowded_out(claim, repackable()?).map(Cause::DaemonSet);
        let expired = || (pool.settings.disruption.gentle_expiry && self.is_expired(claim)).then_some(Cause::Expiry);
        (crate::interruption_record::wants_replacement(claim).map(Cause::Notice))
            .or_else(crowded_out)
            .or(drift.map(Cause::Drift))
            .or_else(expired)
    }

    pub fn is_expired(&self, claim: &NodeClaim) -> bool {
        claim.template.expire_after.length.is_some_and(|age| self.is_due(later(claim.created, age)))
    }

    pub fn drift(&self, claim: &NodeClaim, pool: &NodePool) -> Option<Drift> {
        if !claim.status.conditions.is_true(LAUNCHED) {
            return None;
        }
        let types = self.types.get(pool.name.as_str());
        let machine = types.zip(claim.labels.get(keys::INSTANCE_TYPE)).and_then(|(types, name)| types.get(name));
        let label = |key: &str| claim.labels.get(key).or_else(|| machine?.labels.get(key)).map(String::as_str);
        // A status that is being worked out again says nothing yet.
        let class = self
            .index
            .class(&claim.template.node_class)
            .filter(|class| self.index.class_problem(&class.name).is_none());
        (self.current.get(pool.name.as_str()).and_then(|current| static_drift(claim, current)))
            .or_else(|| requirement_drift(pool, label))
            .or_else(|| self.unlisted_type(claim))
            .or_else(|| image_drift(claim, class?, label))
            .or_else(|| self.network_drift(claim, class?))
            .or_else(|| reservation_drift(claim, class?))
            .or_else(|| self.placement_drift(claim, class?))
            .or_else(|| self.unverified_drift(claim, class))
    }

    /// A group that is deleted and made again keeps its name, so the class's spec stays the same.
    fn placement_drift(&self, claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
        let old = claim.labels.get(keys::PLACEMENT_GROUP_ID)?;
        let new = self.index.placement_group(&class.name)?;
        drift("PlacementGroupDrift", format!("its placement group changed from {old} to {new}")).filter(|_| old != new)
    }

    /// Drift that was found earlier, perhaps by Karpenter, and that cannot be checked for now.
    fn unverified_drift(&self, claim: &NodeClaim, class: Option<&Arc<NodeClass>>) -> Option<Drift> {
        let marked = claim.status.conditions.get(DRIFTED)?;
        let knows_network = class.is_some() && self.index.instance_of(claim).is_some();
        let checked = [
            ("InstanceTypeNotFound", self.listed.is_some()),
            ("AMIDrift", class.is_some()),
            ("CapacityReservationDrift", class.is_some()),
            ("SubnetDrift", knows_network),
            ("SecurityGroupDrift", knows_network),
            ("PlacementGroupDrift", class.is_some_and(|class| self.index.placement_group(&class.name).is_some())),
        ];
        let (reason, _) = checked.into_iter().find(|(reason, checked)| *reason == marked.reason && !checked)?;
        drift(reason, marked.message.clone())
    }

    /// A catalogue with caveats may be incomplete, and is no ground for replacing anything.
    fn unlisted_type(&self, claim: &NodeClaim) -> Option<Drift> {
        let name = claim.labels.get(keys::INSTANCE_TYPE)?;
        let zone = claim.labels.get(keys::ZONE)?;
        let listed = self.listed.as_ref()?.get(name.as_str()).is_some_and(|zones| zones.contains(zone));
        if listed || !self.is_due(later(claim.created, UNLISTED_AFTER)) {
            return None;
        }
        drift("InstanceTypeNotFound", format!("{name} is no longer offered in {zone}"))
    }

    fn network_drift(&self, claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
        let instance = self.index.instance_of(claim)?;
        let status = &class.status;
        let subnets: BTreeSet<_> = status.subnets.iter().map(|subnet| subnet.id.as_str()).collect();
        if !subnets.is_empty() && !instance.subnet_id.is_empty() && !subnets.contains(instance.subnet_id.as_str()) {
            return drift(
                "SubnetDrift",
                format!("its subnet is {}, and its class now has {}", instance.subnet_id, list(subnets)),
            );
        }
        let old: BTreeSet<_> = instance.security_group_ids.iter().map(String::as_str).collect();
        let new: BTreeSet<_> = status.security_groups.iter().map(|group| group.id.as_str()).collect();
        if old.is_empty() || new.is_empty() || old == new {
            return None;
        }
        drift("SecurityGroupDrift", format!("its security groups changed from {} to {}", list(old), list(new)))
    }

    /// A DaemonSet whose pod kube-scheduler has given up on, and that would fit here but for the movable pods.
    fn crowded_out(&self, claim: &NodeClaim, node: &Node) -> Option<String> {
        let waiting = self.stuck_daemons.get(node.name.as_str()).filter(|_| is_initialized(node))?;
        let state_node = self
            .index
            .state_node(&StateNodeId::Claim(claim.name.clone()))
            .filter(|state_node| state_node.state != NodePhase::Booting)?;
        let used: Resources =
            state_node.pods.iter().filter(|pod| pod.deleted.is_none()).map(|pod| &pod.spec.requests).sum();
        let mut free = state_node.allocatable.clone();
        free -= &used;
        let is_short = |(name, amount): (&str, i64)| amount > free.get(name) && state_node.allocatable.get(name) > 0;
        let pod = waiting.iter().find(|pod| pod.spec.requests.iter().any(is_short))?;
        Some(format!("{}/{}", pod.namespace, pod.owner.as_ref()?.name))
    }
}

fn list(ids: BTreeSet<&str>) -> String {
    Vec::from_iter(ids).join(", ")
}

fn static_drift(claim: &NodeClaim, current: &Current) -> Option<Drift> {
    if current.is_on(claim) {
        return None;
    }
    let old = current.stamp_of(claim);
    let new = &current.stamp;
    let changed = |reason, kind, old: &Option<Fields>, new: &Option<Fields>| match (old, new) {
        _ if old == new => None,
        (Some(old), Some(new)) => drift(reason, format!("its {kind}'s {}", differences(old, new))),
        _ => drift(reason, format!("its {kind} changed before Joiner took it over")),
    };
    changed(POOL_DRIFT, "NodePool", &old.pool, &new.pool)
        .or_else(|| changed(CLASS_DRIFT, "EC2NodeClass", &old.class, &new.class))
}

pub(super) fn changed_paths<'a>(old: &'a Fields, new: &'a Fields) -> BTreeSet<&'a String> {
    old.keys().chain(new.keys()).filter(|path| old.get(*path) != new.get(*path)).collect()
}

fn differences(old: &Fields, new: &Fields) -> String {
    let paths = changed_paths(old, new);
    let value = |fields: &Fields, path: &str| fields.get(path).map_or("unset".to_owned(), |value| format!("{value:?}"));
    let named = paths
        .iter()
        .take(FIELDS_NAMED)
        .map(|path| format!("{path} changed from {} to {}", value(old, path), value(new, path)));
    let rest = (paths.len() > FIELDS_NAMED).then(|| format!("and {} more", paths.len() - FIELDS_NAMED));
    named.chain(rest).collect::<Vec<_>>().join(", ")
}

fn requirement_drift<'a>(pool: &NodePool, label: impl Fn(&str) -> Option<&'a str>) -> Option<Drift> {
    let unmet = pool.template.requirements.iter().find(|requirement| !requirement.accepts(label(&requirement.key)))?;
    let has = label(&unmet.key).map_or("no such label".to_owned(), |value| format!("{value:?}"));
    drift("RequirementsDrifted", format!("its NodePool now requires {unmet}, and it has {has}"))
}

fn image_drift<'a>(claim: &NodeClaim, class: &NodeClass, label: impl Fn(&str) -> Option<&'a str>) -> Option<Drift> {
    let old = claim.status.image_id.as_ref().filter(|_| !class.status.amis.is_empty())?;
    let meets = |requirement: &Requirement| requirement.accepts(label(&requirement.key));
    match class.status.amis.iter().find(|image| image.requirements.iter().all(meets)) {
        Some(image) if image.id == *old => None,
        Some(image) => drift("AMIDrift", format!("its image changed from {old} to {}", image.id)),
        None => drift("AMIDrift", format!("its image is {old}, and its class now has none for its type")),
    }
}

fn reservation_drift(claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
    let id = claim
        .labels
        .get(keys::RESERVATION_ID)
        .filter(|_| CapacityType::from_labels(&claim.labels) == Some(CapacityType::Reserved))?;
    if class.status.subnets.is_empty() || class.status.capacity_reservations.iter().any(|held| held.id == *id) {
        return None;
    }
    drift("CapacityReservationDrift", format!("its class no longer selects reservation {id}"))
}
