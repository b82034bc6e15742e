//! Chooses which offerings of a launch go into its fleet, and the launch template for each.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::mem::discriminant;
use std::sync::Arc;

use joiner_model::cloud::{Launch, LaunchCandidate};
use joiner_model::{CapacityType, NodeClaim, Offering, UnavailableOffering, keys};

use super::template::{DesiredTemplate, Market, TemplateVariant};
use crate::Aws;
use crate::error::{Result, invalid};

const MAX_TYPES: usize = 60;
/// This and the next are EC2's limits on one fleet.
const MAX_TEMPLATES: usize = 50;
const MAX_OVERRIDES: usize = 300;

/// An offering that goes into the fleet, with its launch template.
pub(super) struct FleetOffering<'a> {
    pub candidate: &'a LaunchCandidate,
    pub offering: &'a Offering,
    pub template: Arc<DesiredTemplate>,
}

impl Aws {
    /// Returns the offerings to try, best first. There are none if `unavailable_offerings` cover
    /// them all.
    pub(super) async fn offers<'a>(
        &self,
        launch: &'a Launch,
        unavailable_offerings: &[UnavailableOffering],
    ) -> Result<Vec<FleetOffering<'a>>> {
        let claim = &launch.claim;
        let class = &launch.class;
        let cluster = self.cluster(class.family()).await?;
        let placement_group_id = self.placement_group_id(class).await?;
        let common = TemplateVariant {
            dedicated: claim.is_dedicated(),
            partition: if placement_group_id.is_some() {
                partition(claim)
            } else {
                None
            },
            placement_group_id,
            ..TemplateVariant::default()
        };
        let taints = [
            claim.template.taints.as_slice(),
            &claim.template.startup_taints,
        ]
        .concat();
        let mut offers = Vec::new();
        let mut templates = Vec::<Arc<DesiredTemplate>>::new();
        let open = available_offerings(launch, unavailable_offerings);
        for &(candidate, offering) in &open {
            let Some(image) = class.status.image_for(&candidate.labels) else {
                continue;
            };
            let efa_interfaces = if claim.requests.get(keys::EFA) > 0 {
                candidate.capacity.get(keys::EFA)
            } else {
                0
            };
            let variant = TemplateVariant {
                image_id: image.id.clone(),
                max_pods: Some(candidate.capacity.pods).filter(|pods| *pods > 0),
                efa_interfaces: efa_interfaces.try_into().unwrap_or(0),
                market: market(offering),
                ..common.clone()
            };
            let template = match templates
                .iter()
                .find(|template| template.variant == variant)
            {
                Some(template) => Arc::clone(template),
                None if templates.len() == MAX_TEMPLATES => continue,
                None => {
                    let mut labels = claim.labels.clone();
                    labels.insert(
                        keys::CAPACITY_TYPE.to_owned(),
                        offering.capacity_type.to_string(),
                    );
                    let template = Arc::new(DesiredTemplate::new(
                        &self.settings,
                        &cluster,
                        class,
                        &labels,
                        &taints,
                        variant,
                    )?);
                    templates.push(Arc::clone(&template));
                    template
                }
            };
            offers.push(FleetOffering {
                candidate,
                offering,
                template,
            });
        }
        if offers.is_empty() && !open.is_empty() {
            return Err(invalid(
                "NoImage",
                format!(
                    "no image of {} suits the claim's instance types",
                    class.name
                ),
            ));
        }
        Ok(offers)
    }
}

/// Returns the available offerings that fit in one fleet. A fleet uses one kind of market, takes
/// each type once in a zone, and names at most one capacity block.
fn available_offerings<'a>(
    launch: &'a Launch,
    unavailable_offerings: &[UnavailableOffering],
) -> Vec<(&'a LaunchCandidate, &'a Offering)> {
    let of_candidate = |candidate: &'a LaunchCandidate| {
        let is_open = |offering: &&Offering| {
            !unavailable_offerings.iter().any(|unavailable| {
                unavailable.covers(&launch.class.name, &candidate.instance_type, offering)
            })
        };
        let mut offerings: Vec<_> = candidate
            .offerings
            .iter()
            .filter(is_open)
            .map(|one| (candidate, one))
            .collect();
        offerings.sort_by_key(|(_, offering)| {
            Reverse(offering.reservation.as_ref().map(|held| held.free_slots))
        });
        offerings
    };
    let by_type = launch
        .candidates
        .iter()
        .map(of_candidate)
        .filter(|offerings| !offerings.is_empty());
    let mut open: Vec<_> = by_type.take(MAX_TYPES).flatten().collect();
    let Some(first) = open.first().map(|(_, offering)| market(offering)) else {
        return open;
    };
    let mut pools = BTreeSet::new();
    open.retain(|&(candidate, offering)| {
        discriminant(&market(offering)) == discriminant(&first)
            && pools.insert((&candidate.instance_type, &offering.zone))
    });
    open.truncate(if matches!(first, Market::Block(_)) {
        1
    } else {
        MAX_OVERRIDES
    });
    open
}

fn market(offering: &Offering) -> Market {
    match &offering.reservation {
        Some(reservation) => Market::of_reservation(reservation),
        None if offering.capacity_type == CapacityType::Spot => Market::Spot,
        None => Market::OnDemand,
    }
}

/// Returns the placement group partition to ask for. EC2 picks one unless the NodeClaim restricts
/// it. A group has at most 7.
fn partition(claim: &NodeClaim) -> Option<i32> {
    let rules: Vec<_> = claim
        .template
        .requirements
        .iter()
        .filter(|rule| rule.key == keys::PLACEMENT_PARTITION)
        .collect();
    let allowed = |number: &i32| {
        rules
            .iter()
            .all(|rule| rule.accepts(Some(&number.to_string())))
    };
    if let Some(labelled) = claim
        .labels
        .get(keys::PLACEMENT_PARTITION)
        .and_then(|number| number.parse().ok())
    {
        return Some(labelled);
    }
    if (1..=7).all(|number| allowed(&number)) {
        None
    } else {
        (1..=7).find(allowed)
    }
}
