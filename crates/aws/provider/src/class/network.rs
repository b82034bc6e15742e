//! Resolves an EC2NodeClass's subnets, security groups and placement group.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{self as ec2, Filter, PlacementGroupState};
use joiner_model::{NodeClass, SecurityGroup, SelectorTerm, Subnet};

use super::{ResolveError, Resolved};
use crate::Aws;
use crate::error::{Result, invalid, optional};
use crate::tags::{filter, selector_filters};

const NO_PLACEMENT_GROUP: &str = "PlacementGroupNotFound";

/// The placement group that a class selects.
#[derive(Debug, Clone)]
pub(crate) struct PlacementGroup {
    pub id: String,
    pub strategy: Option<String>,
}

impl Aws {
    /// Returns the class's subnets, and updates the count of their free addresses.
    pub(crate) async fn subnets(&self, class: &NodeClass) -> Resolved<Vec<Subnet>> {
        let mut subnets = BTreeMap::new();
        for subnet in self.selected_subnets(class).await? {
            let (Some(id), Some(zone)) = (subnet.subnet_id, subnet.availability_zone) else {
                continue;
            };
            let free = if subnet.ipv6_native == Some(true) {
                None
            } else {
                subnet.available_ip_address_count
            };
            self.launches.addresses.count(&id, free);
            subnets.insert(
                (zone.clone(), id.clone()),
                Subnet {
                    id,
                    zone,
                    zone_id: subnet.availability_zone_id,
                },
            );
        }
        if subnets.is_empty() {
            return Err(ResolveError::no_match(
                "SubnetsNotFound",
                "subnetSelectorTerms",
                &class.spec.subnet_selector_terms,
            ));
        }
        Ok(subnets.into_values().collect())
    }

    /// A subnet that matches several terms is returned several times.
    pub(crate) async fn selected_subnets(&self, class: &NodeClass) -> Result<Vec<ec2::Subnet>> {
        let mut found = Vec::new();
        for filters in queries(&class.spec.subnet_selector_terms, "subnet-id") {
            found.extend(self.describe_subnets(filters).await?);
        }
        Ok(found)
    }

    pub(crate) async fn describe_subnets(&self, filters: Vec<Filter>) -> Result<Vec<ec2::Subnet>> {
        let request = self
            .session
            .ec2
            .describe_subnets()
            .set_filters(Some(filters))
            .max_results(1000);
        let page = |token| request.clone().set_next_token(token).send();
        self.session
            .list("ec2:DescribeSubnets", page, |page| {
                (page.subnets, page.next_token)
            })
            .await
    }

    pub(crate) async fn security_groups(&self, class: &NodeClass) -> Resolved<Vec<SecurityGroup>> {
        let found = self.selected_groups(class).await?.into_iter();
        let groups: Vec<_> = found
            .filter_map(|group| {
                Some(SecurityGroup {
                    id: group.group_id?,
                    name: group.group_name?,
                })
            })
            .collect();
        if groups.is_empty() {
            let terms = &class.spec.security_group_selector_terms;
            return Err(ResolveError::no_match(
                "SecurityGroupsNotFound",
                "securityGroupSelectorTerms",
                terms,
            ));
        }
        Ok(groups)
    }

    /// Returns the class's security groups in the order of their ids.
    pub(crate) async fn selected_groups(
        &self,
        class: &NodeClass,
    ) -> Result<Vec<ec2::SecurityGroup>> {
        let mut found = BTreeMap::new();
        for filters in queries(&class.spec.security_group_selector_terms, "group-id") {
            found.extend(
                self.describe_groups(filters)
                    .await?
                    .into_iter()
                    .map(|group| (group.group_id.clone(), group)),
            );
        }
        Ok(found.into_values().collect())
    }

    pub(crate) async fn describe_groups(
        &self,
        filters: Vec<Filter>,
    ) -> Result<Vec<ec2::SecurityGroup>> {
        let request = self
            .session
            .ec2
            .describe_security_groups()
            .set_filters(Some(filters))
            .max_results(1000);
        let page = |token| request.clone().set_next_token(token).send();
        self.session
            .list("ec2:DescribeSecurityGroups", page, |page| {
                (page.security_groups, page.next_token)
            })
            .await
    }

    pub(super) async fn placement_group(
        &self,
        class: &NodeClass,
    ) -> Resolved<Option<PlacementGroup>> {
        self.selected_placement_group(class)
            .await
            .map_err(|error| match error.code.as_str() {
                NO_PLACEMENT_GROUP => ResolveError::new(NO_PLACEMENT_GROUP, error.message),
                _ => error.into(),
            })
    }

    /// The status has no field for the placement group, so each launch calls this too.
    pub(crate) async fn placement_group_id(&self, class: &NodeClass) -> Result<Option<String>> {
        let group = self.selected_placement_group(class).await?;
        Ok(group.map(|group| group.id))
    }

    async fn selected_placement_group(&self, class: &NodeClass) -> Result<Option<PlacementGroup>> {
        let Some(term) = &class.spec.placement_group_selector else {
            return Ok(None);
        };
        let described = super::describe(term);
        let fetch = async {
            let request = match &term.id {
                Some(id) => self.session.ec2.describe_placement_groups().group_ids(id),
                None => self
                    .session
                    .ec2
                    .describe_placement_groups()
                    .filters(filter("group-name", &term.name)),
            };
            let found = match self
                .session
                .send("ec2:DescribePlacementGroups", || request.clone().send())
                .await
            {
                Err(error) if error.code == "InvalidPlacementGroup.Unknown" => None,
                other => optional(other)?,
            };
            let groups = found
                .and_then(|found| found.placement_groups)
                .unwrap_or_default();
            let available = groups
                .into_iter()
                .find(|group| group.state == Some(PlacementGroupState::Available));
            let group = available.and_then(|group| {
                Some(PlacementGroup {
                    id: group.group_id?,
                    strategy: group.strategy.map(|name| name.as_str().to_owned()),
                })
            });
            group.ok_or_else(|| {
                let message =
                    format!("no available group matches spec.placementGroupSelector: {described}");
                invalid(NO_PLACEMENT_GROUP, message)
            })
        };
        self.placement_groups.get(&described, fetch).await.map(Some)
    }
}

/// Returns the filters of each call to make: one call for all ids, and one for each other term. An
/// empty term selects nothing.
fn queries(terms: &[SelectorTerm], id_filter: &str) -> Vec<Vec<Filter>> {
    let ids: Vec<_> = terms.iter().filter_map(|term| term.id.as_ref()).collect();
    let by_id = (!ids.is_empty()).then(|| vec![filter(id_filter, ids)]);
    let others = terms.iter().filter(|term| term.id.is_none()).map(|term| {
        let name = term.name.iter().map(|name| filter("group-name", [name]));
        name.chain(selector_filters(&term.tags)).collect::<Vec<_>>()
    });
    by_id
        .into_iter()
        .chain(others)
        .filter(|filters| !filters.is_empty())
        .collect()
}
