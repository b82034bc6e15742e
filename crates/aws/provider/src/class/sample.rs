//! Makes up the launches with which an EC2NodeClass is tried in dry runs.
//!
//! An organization's policy may allow only some instance types, so the samples are of types that
//! the class's NodePools allow, and one that passes is enough.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_catalog::{InstanceTypeInputs, instance_types};
use joiner_model::{
    Catalog, Image, InstanceType, Labels, NodeClass, NodePool, Settings, Subnet, keys,
};

use super::{PlacementGroup, ResolveError, Resolved};
use crate::Aws;
use crate::launch::{DesiredTemplate, TemplateVariant};

/// Karpenter's IAM policy requires a NodePool tag on everything that is created.
const POOL: &str = "dry-run";
pub(super) const NOT_READY: &str = "DependenciesNotReady";
/// These are tried first if the pools allow them, because policies and images rarely rule them out.
const USUAL_X86: &str = "m5.large";
const USUAL_ARM: &str = "m6g.large";
/// A class that is denied outright costs this many dry runs each time that it is looked up.
const MAX_SAMPLES: usize = 6;

/// A made-up launch with which a class is tried.
pub(crate) struct SampleLaunch {
    pub template: DesiredTemplate,
    pub subnet: Subnet,
    pub instance_type: String,
}

/// An instance type, with the image that it would boot and a subnet in a zone that offers it.
type Choice<'a> = (String, &'a Image, &'a Subnet);

impl Aws {
    /// Makes up at least one launch for a class, which must have its resolved status.
    pub(crate) async fn samples(
        &self,
        class: &NodeClass,
        pools: &[Arc<NodePool>],
        group: Option<&PlacementGroup>,
    ) -> Resolved<Vec<SampleLaunch>> {
        let mut choices = allowed_choices(&self.catalog(), class, pools, group);
        if choices.is_empty() {
            let waiting = || ResolveError::new(NOT_READY, "waiting for an image and a subnet");
            choices.push(usual_choice(class).ok_or_else(waiting)?);
        }
        let cluster = self.cluster(class.family()).await?;
        let labels = Labels::from([(keys::NODE_POOL.to_owned(), POOL.to_owned())]);
        let mut samples = Vec::new();
        for (instance_type, image, subnet) in choices {
            let variant = TemplateVariant {
                image_id: image.id.clone(),
                placement_group_id: group.map(|group| group.id.clone()),
                dedicated: is_dedicated(pools),
                ..TemplateVariant::default()
            };
            let template =
                DesiredTemplate::new(&self.settings, &cluster, class, &labels, &[], variant)
                    .map_err(|error| ResolveError::new("UserDataInvalid", error.message))?;
            samples.push(SampleLaunch {
                template,
                subnet: subnet.clone(),
                instance_type,
            });
        }
        Ok(samples)
    }
}

/// A class is tried on dedicated hardware if its pools allow no other, since a policy may demand it.
fn is_dedicated(pools: &[Arc<NodePool>]) -> bool {
    !pools.is_empty() && pools.iter().all(|pool| pool.is_dedicated())
}

/// Picks types that the pools allow, or any if the class has no pool yet. The pools take turns, and
/// each gives one type of a family, since policies tend to name whole families.
fn allowed_choices<'a>(
    catalog: &Catalog,
    class: &'a NodeClass,
    pools: &[Arc<NodePool>],
    group: Option<&PlacementGroup>,
) -> Vec<Choice<'a>> {
    let settings = Settings::default();
    let inputs = InstanceTypeInputs {
        dedicated: is_dedicated(pools),
        placement_strategy: group.and_then(|group| group.strategy.as_deref()),
        ..InstanceTypeInputs::new(&settings)
    };
    let mut types = instance_types(catalog, class, &inputs);
    types.sort_by_cached_key(rank);
    let without_rules = [Arc::default()];
    let pools = if pools.is_empty() {
        &without_rules[..]
    } else {
        pools
    };
    let mut turns = Vec::new();
    for pool in pools {
        let mut families = BTreeSet::new();
        let allowed = types
            .iter()
            .filter(|one| one.is_allowed_by(pool) && families.insert(one.name.split('.').next()));
        turns.extend(allowed.take(MAX_SAMPLES).enumerate());
    }
    turns.sort_by_key(|(turn, _)| *turn);
    let mut seen = BTreeSet::new();
    turns.retain(|&(_, one)| seen.insert(&one.name));
    let choice = |(_, one): (usize, &InstanceType)| {
        let is_offered = |subnet: &&Subnet| one.offerings.iter().any(|it| it.zone == subnet.zone);
        let subnet = class.status.subnets.iter().find(is_offered)?;
        Some((
            one.name.clone(),
            class.status.image_for(&one.labels)?,
            subnet,
        ))
    };
    let choices = turns.into_iter().filter_map(choice);
    choices.take(MAX_SAMPLES).collect()
}

/// Sorts the usual types first, and then the others by size. Types with a GPU or an accelerator
/// come last, because their images may need larger disks than the class has.
fn rank(one: &InstanceType) -> (bool, bool, bool, i64, i64) {
    let has_device = ["gpu-name", "accelerator-name"].iter().any(|suffix| {
        one.labels
            .contains_key(&format!("{}{suffix}", keys::INSTANCE_PREFIX))
    });
    (
        one.name != USUAL_X86,
        one.name != USUAL_ARM,
        has_device,
        one.capacity.cpu,
        one.capacity.memory,
    )
}

/// Stands in while the catalogue has no type that the pools allow.
fn usual_choice(class: &NodeClass) -> Option<Choice<'_>> {
    let image = class.status.amis.first()?;
    let is_arm = image
        .requirements
        .iter()
        .any(|rule| rule.key == keys::ARCH && rule.accepts(Some("arm64")));
    let name = if is_arm { USUAL_ARM } else { USUAL_X86 };
    Some((name.to_owned(), image, class.status.subnets.first()?))
}
