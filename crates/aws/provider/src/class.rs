//! Resolves an EC2NodeClass's selectors into its status.

mod images;
mod network;
mod profile;
mod reservations;
mod sample;
mod validate;

use std::sync::Arc;

use joiner_model::cloud::{ClassProblem, CloudError, ResolvedClass};
use joiner_model::{ConditionType, Conditions, NodeClass, NodeClassStatus, NodePool, SelectorTerm};

pub(crate) use self::network::PlacementGroup;
pub(crate) use self::sample::SampleLaunch;
use crate::Aws;
use crate::error::{Result, is_transient};

/// Why a part of a class's status could not be resolved.
pub(crate) struct ResolveError {
    pub shown: ClassProblem,
    pub failed_lookup: Option<CloudError>,
}

impl ResolveError {
    /// Builds the error for a class that is itself at fault, as opposed to a lookup that failed.
    fn new(reason: &str, message: impl Into<String>) -> Self {
        let shown = ClassProblem {
            reason: reason.to_owned(),
            message: message.into(),
            transient: false,
        };
        Self {
            shown,
            failed_lookup: None,
        }
    }

    fn no_match(reason: &str, field: &str, terms: &[SelectorTerm]) -> Self {
        let terms: Vec<_> = terms.iter().map(describe).collect();
        Self::new(
            reason,
            format!("nothing matches spec.{field}: {}", terms.join(" or ")),
        )
    }
}

/// A failed lookup says nothing about what a selector matches, even if it was denied.
impl From<CloudError> for ResolveError {
    fn from(error: CloudError) -> Self {
        let reason = if is_transient(&error) {
            "LookupFailed"
        } else {
            "LookupRefused"
        };
        let shown = ClassProblem {
            reason: reason.to_owned(),
            message: error.to_string(),
            transient: true,
        };
        Self {
            shown,
            failed_lookup: Some(error),
        }
    }
}

type Resolved<T> = Result<T, ResolveError>;

impl Aws {
    pub(crate) async fn resolve_class(
        &self,
        class: &NodeClass,
        pools: &[Arc<NodePool>],
    ) -> ResolvedClass {
        let (subnets, groups, images, profile, reservations, placement) = tokio::join!(
            self.subnets(class),
            self.security_groups(class),
            self.images(class),
            self.profile(class),
            self.reservations(class),
            self.placement_group(class),
        );
        let mut resolved = ResolvedClass::default();
        let old = class.status.clone();
        let reserved = (old.capacity_reservations, Default::default());
        let (capacity_reservations, free_slots) = resolved_or_old(
            &mut resolved,
            ConditionType::CapacityReservationsReady,
            reservations,
            reserved,
        );
        resolved.free_slots = free_slots;
        let placement = resolved_or_old(
            &mut resolved,
            ConditionType::PlacementGroupReady,
            placement,
            None,
        );
        resolved.placement_group_id = placement.as_ref().map(|group| group.id.clone());
        resolved.placement_strategy = placement.as_ref().and_then(|group| group.strategy.clone());
        resolved.status = NodeClassStatus {
            subnets: resolved_or_old(
                &mut resolved,
                ConditionType::SubnetsReady,
                subnets,
                old.subnets,
            ),
            security_groups: resolved_or_old(
                &mut resolved,
                ConditionType::SecurityGroupsReady,
                groups,
                old.security_groups,
            ),
            amis: resolved_or_old(&mut resolved, ConditionType::AMIsReady, images, old.amis),
            instance_profile: resolved_or_old(
                &mut resolved,
                ConditionType::InstanceProfileReady,
                profile,
                old.instance_profile,
            ),
            capacity_reservations,
            conditions: Conditions::default(),
        };
        let validated = self
            .validate(class, pools, placement.as_ref(), &resolved)
            .await;
        resolved_or_old(
            &mut resolved,
            ConditionType::ValidationSucceeded,
            validated,
            (),
        );
        resolved
    }

    pub(crate) async fn release_class(&self, class: &NodeClass) -> Result<()> {
        self.delete_templates_of(&class.name).await?;
        self.delete_profiles_of(class).await
    }
}

/// Returns what one part of the status should hold, and records its problem if it has one.
fn resolved_or_old<T: Default>(
    resolved: &mut ResolvedClass,
    condition: ConditionType,
    found: Resolved<T>,
    old: T,
) -> T {
    found.unwrap_or_else(|ResolveError { shown: problem, .. }| {
        let value = if problem.transient { old } else { T::default() };
        resolved.problems.insert(condition, problem);
        value
    })
}

fn describe(term: &SelectorTerm) -> String {
    let fields = [
        ("alias", &term.alias),
        ("id", &term.id),
        ("name", &term.name),
        ("owner", &term.owner),
        ("ssmParameter", &term.ssm_parameter),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(field, value)| Some(format!("{field} {}", value.as_ref()?)));
    let tags = term
        .tags
        .iter()
        .map(|(key, value)| format!("tag {key}={value}"));
    format!("({})", fields.chain(tags).collect::<Vec<_>>().join(", "))
}
