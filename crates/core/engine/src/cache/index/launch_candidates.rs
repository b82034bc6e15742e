//! The instance types and offerings that satisfy a NodeClaim's or a NodePool's requirements.

use std::sync::Arc;

use joiner_model::annotations::PLANNED_PODS;
use joiner_model::cloud::LaunchCandidate;
use joiner_model::{
    CapacityType, InstanceType, Labels, NodeClaim, NodePool, Offering, Operator, Requirement, keys,
};

use super::{Index, StateNodeId};

/// One launch offers EC2 at most this many instance types.
const MAX_INSTANCE_TYPES: usize = 60;

impl Index {
    /// Returns what a NodeClaim can be launched as, best first. All candidates have the same
    /// capacity type, which is the most preferred one that has any.
    pub(crate) fn launch_candidates(
        &self,
        claim: &NodeClaim,
        skip_unavailable: bool,
    ) -> Vec<LaunchCandidate> {
        let Some(types) = self.types_of_claim(claim) else {
            return Vec::new();
        };
        let is_usable = |instance_type: &InstanceType, offering: &Offering| {
            satisfies(
                &claim.template.requirements,
                &claim.labels,
                instance_type,
                offering,
            ) && !(skip_unavailable
                && self.unavailable_offerings.covers(
                    &claim.template.node_class,
                    &instance_type.name,
                    offering,
                ))
        };
        let mut instance_types: Vec<_> = match listed_values(claim, keys::INSTANCE_TYPE) {
            [] => types.list.iter().collect(),
            names => names.iter().filter_map(|name| types.get(name)).collect(),
        };
        instance_types.retain(|instance_type| claim.requests.fits_in(&instance_type.allocatable));
        let mut offered = Vec::new();
        for capacity_type in CapacityType::ALL {
            for instance_type in &instance_types {
                let offerings = instance_type
                    .offerings
                    .iter()
                    .filter(|offering| offering.capacity_type == capacity_type);
                let mut offerings: Vec<_> = offerings
                    .filter(|offering| is_usable(instance_type, offering))
                    .cloned()
                    .collect();
                if !offerings.is_empty() {
                    offerings.sort_by(|a, b| a.price.total_cmp(&b.price));
                    offered.push((*instance_type, offerings));
                }
            }
            if !offered.is_empty() {
                break;
            }
        }
        // A NodeClaim that Joiner created lists its instance types and zones best first. Any other
        // gets the cheapest first.
        if PLANNED_PODS.is_present(&claim.annotations) {
            self.keep_next_zones(claim, &instance_types, &mut offered);
        } else {
            offered.sort_by(|(_, a), (_, b)| a[0].price.total_cmp(&b[0].price));
        }
        let candidate = |(instance_type, offerings): (&InstanceType, _)| LaunchCandidate {
            instance_type: instance_type.name.clone(),
            labels: instance_type.labels.clone(),
            capacity: instance_type.capacity.clone(),
            offerings,
        };
        offered
            .into_iter()
            .take(MAX_INSTANCE_TYPES)
            .map(candidate)
            .collect()
    }

    /// Keeps the offerings of a NodeClaim's planned zone or, if it has none left, those of its
    /// fallback zones that cost no more than on-demand would.
    fn keep_next_zones(
        &self,
        claim: &NodeClaim,
        listed: &[&InstanceType],
        offered: &mut Vec<(&InstanceType, Vec<Offering>)>,
    ) {
        let [planned, _, ..] = listed_values(claim, keys::ZONE) else {
            return;
        };
        let mut all = offered.iter().flat_map(|(_, offerings)| offerings);
        // A pod that was nominated for the NodeClaim after its plan may count on the zone.
        let stays = all.any(|offering| offering.zone == *planned)
            || self
                .nominated_pods(&StateNodeId::Claim(claim.name.clone()))
                .any(|pod| pod.minds_zone());
        let on_demand_price = (listed.iter().flat_map(|listed| &listed.offerings))
            .filter(|offering| offering.capacity_type == CapacityType::OnDemand)
            .fold(f64::INFINITY, |least, offering| least.min(offering.price));
        offered.retain_mut(|(_, offerings)| {
            offerings.retain(|offering| {
                offering.zone == *planned || (!stays && offering.price <= on_demand_price)
            });
            !offerings.is_empty()
        });
    }

    /// Returns whether a NodePool's requirements rule out everything that its EC2NodeClass can
    /// launch.
    pub(crate) fn has_no_compatible_instance_types(&self, pool: &Arc<NodePool>) -> bool {
        let supply = self.supply_of(pool);
        let template = &pool.template;
        let labels = Labels::from([(keys::NODE_CLASS.to_owned(), template.node_class.clone())]);
        let is_compatible = |instance_type: &InstanceType| {
            instance_type
                .offerings
                .iter()
                .any(|offering| satisfies(&template.requirements, &labels, instance_type, offering))
        };
        supply.blocked.is_none() && !supply.types.iter().any(is_compatible)
    }
}

/// Returns the values of the NodeClaim's first `In` requirement for a key.
pub(super) fn listed_values<'a>(claim: &'a NodeClaim, key: &str) -> &'a [String] {
    let is_list =
        |requirement: &&Requirement| requirement.key == key && requirement.operator == Operator::In;
    claim
        .template
        .requirements
        .iter()
        .find(is_list)
        .map_or(&[], |requirement| &requirement.values)
}

/// Checks the requirements on labels that an instance type or an offering decides. `labels`
/// supplies any that both lack.
fn satisfies(
    requirements: &[Requirement],
    labels: &Labels,
    instance_type: &InstanceType,
    offering: &Offering,
) -> bool {
    requirements
        .iter()
        .filter(|wanted| keys::is_set_by_instance(&wanted.key))
        .all(|wanted| {
            let of_offering = offering
                .labels()
                .find(|(key, _)| *key == wanted.key)
                .map(|(_, value)| value);
            let of_type = || {
                instance_type
                    .labels
                    .get(&wanted.key)
                    .or(labels.get(&wanted.key))
                    .map(String::as_str)
            };
            let value = of_offering.or_else(of_type);
            // EC2 picks the partition of a placement group, so no instance type or offering knows
            // it.
            wanted.accepts(value)
                || (value.is_none() && wanted.key.starts_with("karpenter.k8s.aws/placement-group-"))
        })
}
