//! Drift, and the other causes for replacing a node although it may be well used.

mod crowding;

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::annotations::CLUSTER_CA;
use joiner_model::{
    CapacityType, ConditionType, DriftReason, NodeClaim, NodeClass, NodePool, Requirement,
    SignedDuration, keys,
};

use super::evaluator::Evaluator;
use super::expiration::Expiration;
use crate::decision_reason::DecisionReason;
use crate::interruption_record::wants_replacement;
use crate::static_drift::{DesiredSpec, Fields, awaits_opt_in};
use crate::time::{later, seconds};

/// A catalogue may lag behind the release of an instance type, so a node of an unlisted type has
/// drifted only once it is this old.
const UNLISTED_AFTER: SignedDuration = seconds(3600);
/// A message names at most this many changed fields.
const FIELDS_NAMED: usize = 3;
const NEW_CLUSTER_CA: &str = "the cluster's CA has changed since it was launched";

/// The reason and message of the `Drifted` condition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Drift {
    pub reason: DriftReason,
    pub message: String,
}

/// Why a node is replaced within the budget for drift. The most urgent cause comes first.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ReplacementCause {
    #[error("AWS has announced a {}", .0.as_str().replace('_', " "))]
    Notice(DecisionReason),
    #[error("DaemonSet {0} does not fit beside its pods")]
    DaemonSet(String),
    #[error("{}", .0.message)]
    Drift(Drift),
    #[error("it is older than its expireAfter")]
    Expiry,
}

impl ReplacementCause {
    /// Returns Karpenter's word for the cause, as metrics and decisions show it.
    pub fn decision_reason(&self) -> DecisionReason {
        match self {
            Self::Notice(label) => *label,
            Self::DaemonSet(_) | Self::Drift(_) => DecisionReason::Drifted,
            Self::Expiry => DecisionReason::Expired,
        }
    }

    /// Candidates with a lower rank are replaced first.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::Notice(_) => 0,
            Self::DaemonSet(_) => 1,
            Self::Drift(_) => 2,
            Self::Expiry => 3,
        }
    }
}

fn drift(reason: DriftReason, message: String) -> Option<Drift> {
    Some(Drift { reason, message })
}

impl Evaluator<'_> {
    /// Returns the most urgent cause for replacing a NodeClaim, if there is any.
    pub fn cause(
        &self,
        claim: &NodeClaim,
        pool: &NodePool,
        drift: Option<Drift>,
    ) -> Option<ReplacementCause> {
        if let Some(notice) = wants_replacement(claim) {
            return Some(ReplacementCause::Notice(notice));
        }
        if !awaits_opt_in(claim, pool)
            && let Some(node) = self.index.node_of(claim)
            && let Some(pod) = self.crowded_daemon(claim, node)
            && let Some(owner) = &pod.owner
        {
            let daemon_set = format!("{}/{}", pod.namespace, owner.name);
            return Some(ReplacementCause::DaemonSet(daemon_set));
        }
        if let Some(drift) = drift {
            return Some(ReplacementCause::Drift(drift));
        }
        if self.is_expired(claim, pool, Expiration::Gentle) {
            return Some(ReplacementCause::Expiry);
        }
        None
    }

    /// Returns the first way in which a NodeClaim differs from what its NodePool would launch now.
    pub fn drift(&self, claim: &NodeClaim, pool: &NodePool) -> Option<Drift> {
        if !claim.status.conditions.is_true(ConditionType::Launched) {
            return None;
        }
        let types = self.types.get(pool.name.as_str());
        let instance_type = types
            .zip(claim.labels.get(keys::INSTANCE_TYPE))
            .and_then(|(types, name)| types.get(name));
        // A node that does not state its tenancy is on shared hardware, whatever its NodePool buys
        // now.
        let own_label = |key: &str| {
            let shared = (key == keys::TENANCY).then_some("default");
            claim.labels.get(key).map(String::as_str).or(shared)
        };
        let label =
            |key: &str| own_label(key).or_else(|| Some(instance_type?.labels.get(key)?.as_str()));
        // The status of an EC2NodeClass that is not ready may be incomplete, so nothing is compared
        // with it.
        let class = self
            .index
            .class(&claim.template.node_class)
            .filter(|class| self.index.class_problem(&class.name).is_none());
        (self
            .desired
            .get(pool.name.as_str())
            .and_then(|desired| static_drift(claim, desired)))
        .or_else(|| self.cluster_ca_drift(claim))
        // A label that the instance type has gained since the launch can prevent drift, but never
        // cause it.
        .or_else(|| requirement_drift(pool, own_label).and(requirement_drift(pool, label)))
        .or_else(|| self.unlisted_type(claim))
        .or_else(|| image_drift(claim, class?, own_label).and(image_drift(claim, class?, label)))
        .or_else(|| self.network_drift(claim, class?))
        .or_else(|| reservation_drift(claim, class?))
        .or_else(|| self.placement_drift(claim, class?))
        .or_else(|| self.unverified_drift(claim, class))
    }

    /// Only the controller knows the cluster's CA, so a preview goes by what the controller found.
    fn cluster_ca_drift(&self, claim: &NodeClaim) -> Option<Drift> {
        let old = CLUSTER_CA.read(&claim.annotations)?;
        let has_changed = match &self.index.settings().cluster_ca {
            Some(new) => old != new,
            None => claim.status.conditions.get(ConditionType::Drifted)?.message == NEW_CLUSTER_CA,
        };
        drift(DriftReason::NodeClassDrift, NEW_CLUSTER_CA.to_owned()).filter(|_| has_changed)
    }

    /// A placement group that is deleted and created again keeps its name, so only its id shows the
    /// change.
    fn placement_drift(&self, claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
        let old = claim.labels.get(keys::PLACEMENT_GROUP_ID)?;
        let new = self.index.placement_group(&class.name)?;
        if old == new {
            return None;
        }
        drift(
            DriftReason::PlacementGroupDrift,
            format!("its placement group changed from {old} to {new}"),
        )
    }

    /// Keeps a `Drifted` condition that was set earlier, perhaps by Karpenter, for as long as it
    /// cannot be checked.
    fn unverified_drift(&self, claim: &NodeClaim, class: Option<&Arc<NodeClass>>) -> Option<Drift> {
        let marked = claim.status.conditions.get(ConditionType::Drifted)?;
        let knows_network = class.is_some() && self.index.instance_of(claim).is_some();
        let checked = [
            (DriftReason::InstanceTypeNotFound, self.listed.is_some()),
            (DriftReason::AMIDrift, class.is_some()),
            (DriftReason::CapacityReservationDrift, class.is_some()),
            (DriftReason::SubnetDrift, knows_network),
            (DriftReason::SecurityGroupDrift, knows_network),
            (
                DriftReason::PlacementGroupDrift,
                class.is_some_and(|class| self.index.placement_group(&class.name).is_some()),
            ),
        ];
        let (reason, _) = checked
            .into_iter()
            .find(|(reason, checked)| reason.as_str() == marked.reason && !checked)?;
        drift(reason, marked.message.clone())
    }

    /// Checks that the node's instance type is still offered in its zone. A catalogue with caveats
    /// may be incomplete, and is no ground for replacing anything.
    fn unlisted_type(&self, claim: &NodeClaim) -> Option<Drift> {
        let name = claim.labels.get(keys::INSTANCE_TYPE)?;
        let zone = claim.labels.get(keys::ZONE)?;
        let listed = self
            .listed
            .as_ref()?
            .get(name.as_str())
            .is_some_and(|zones| zones.contains(zone));
        if listed || !self.is_due(later(claim.created, UNLISTED_AFTER)) {
            return None;
        }
        drift(
            DriftReason::InstanceTypeNotFound,
            format!("{name} is no longer offered in {zone}"),
        )
    }

    fn network_drift(&self, claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
        let instance = self.index.instance_of(claim)?;
        let status = &class.status;
        let subnets: BTreeSet<_> = status
            .subnets
            .iter()
            .map(|subnet| subnet.id.as_str())
            .collect();
        if !subnets.is_empty()
            && !instance.subnet_id.is_empty()
            && !subnets.contains(instance.subnet_id.as_str())
        {
            return drift(
                DriftReason::SubnetDrift,
                format!(
                    "its subnet is {}, and its class now has {}",
                    instance.subnet_id,
                    list(subnets)
                ),
            );
        }
        let old: BTreeSet<_> = instance
            .security_group_ids
            .iter()
            .map(String::as_str)
            .collect();
        let new: BTreeSet<_> = status
            .security_groups
            .iter()
            .map(|group| group.id.as_str())
            .collect();
        if old.is_empty() || new.is_empty() || old == new {
            return None;
        }
        drift(
            DriftReason::SecurityGroupDrift,
            format!(
                "its security groups changed from {} to {}",
                list(old),
                list(new)
            ),
        )
    }
}

fn list(ids: BTreeSet<&str>) -> String {
    Vec::from_iter(ids).join(", ")
}

fn static_drift(claim: &NodeClaim, desired: &DesiredSpec) -> Option<Drift> {
    if desired.matches(claim) {
        return None;
    }
    let old = desired.launched_with(claim);
    let new = &desired.spec;
    let changed = |reason, kind, old: &Option<Fields>, new: &Option<Fields>| match (old, new) {
        _ if old == new => None,
        (Some(old), Some(new)) => drift(reason, format!("its {kind}'s {}", differences(old, new))),
        _ => drift(
            reason,
            format!("its {kind} changed before Joiner took it over"),
        ),
    };
    changed(
        DriftReason::NodePoolDrifted,
        "NodePool",
        &old.pool,
        &new.pool,
    )
    .or_else(|| {
        changed(
            DriftReason::NodeClassDrift,
            "EC2NodeClass",
            &old.class,
            &new.class,
        )
    })
}

pub(super) fn changed_paths<'a>(old: &'a Fields, new: &'a Fields) -> BTreeSet<&'a String> {
    old.keys()
        .chain(new.keys())
        .filter(|path| old.get(*path) != new.get(*path))
        .collect()
}

fn differences(old: &Fields, new: &Fields) -> String {
    let paths = changed_paths(old, new);
    let value = |fields: &Fields, path: &str| {
        fields
            .get(path)
            .map_or("unset".to_owned(), |value| format!("{value:?}"))
    };
    let mut parts: Vec<_> = paths
        .iter()
        .take(FIELDS_NAMED)
        .map(|path| {
            format!(
                "{path} changed from {} to {}",
                value(old, path),
                value(new, path)
            )
        })
        .collect();
    if paths.len() > FIELDS_NAMED {
        parts.push(format!("and {} more", paths.len() - FIELDS_NAMED));
    }
    parts.join(", ")
}

fn requirement_drift<'a>(
    pool: &NodePool,
    label: impl Fn(&str) -> Option<&'a str>,
) -> Option<Drift> {
    let unmet = pool
        .template
        .requirements
        .iter()
        .find(|requirement| !requirement.accepts(label(&requirement.key)))?;
    let has = label(&unmet.key).map_or("no such label".to_owned(), |value| format!("{value:?}"));
    drift(
        DriftReason::RequirementsDrifted,
        format!("its NodePool now requires {unmet}, and it has {has}"),
    )
}

fn image_drift<'a>(
    claim: &NodeClaim,
    class: &NodeClass,
    label: impl Fn(&str) -> Option<&'a str>,
) -> Option<Drift> {
    if class.status.amis.is_empty() {
        return None;
    }
    let old = claim.status.image_id.as_ref()?;
    let meets = |requirement: &Requirement| requirement.accepts(label(&requirement.key));
    match class
        .status
        .amis
        .iter()
        .find(|image| image.requirements.iter().all(meets))
    {
        Some(image) if image.id == *old => None,
        Some(image) => drift(
            DriftReason::AMIDrift,
            format!("its image changed from {old} to {}", image.id),
        ),
        None => drift(
            DriftReason::AMIDrift,
            format!("its image is {old}, and its class now has none for its type"),
        ),
    }
}

fn reservation_drift(claim: &NodeClaim, class: &NodeClass) -> Option<Drift> {
    if CapacityType::from_labels(&claim.labels) != Some(CapacityType::Reserved) {
        return None;
    }
    let id = claim.labels.get(keys::RESERVATION_ID)?;
    if class.status.subnets.is_empty()
        || class
            .status
            .capacity_reservations
            .iter()
            .any(|held| held.id == *id)
    {
        return None;
    }
    drift(
        DriftReason::CapacityReservationDrift,
        format!("its class no longer selects reservation {id}"),
    )
}
