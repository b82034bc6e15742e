//! Subnets, security groups and placement groups.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::{Filter, PlacementGroupState};
use joiner_model::{NodeClass, SecurityGroup, SelectorTerm, Subnet};

use super::{Problem, Resolved};
use crate::Aws;
use crate::error::{Result, invalid, optional};
use crate::tags::{filter, selector_filters};

const NO_PLACEMENT_GROUP: &str = "PlacementGroupNotFound";

impl Aws {
    /// Also counts their free addresses anew.
    pub(super) async fn subnets(&self, class: &NodeClass) -> Resolved<Vec<Subnet>> {
        let terms = &class.spec.subnet_selector_terms;
        let mut subnets = BTreeMap::new();
        for filters in queries(terms, "subnet-id") {
            let request = self.session.ec2.describe_subnets().set_filters(Some(filters)).max_results(1000);
            let page = |token| request.clone().set_next_token(token).send();
            for subnet in self.session.list("ec2:DescribeSubnets", page, |page| (page.subnets, page.next_token)).await?
            {
                let (Some(id), Some(zone)) = (subnet.subnet_id, subnet.availability_zone) else { continue };
                let free = subnet.available_ip_address_count.filter(|_| subnet.ipv6_native != Some(true));
                self.launches.addresses.count(&id, free);
                subnets.insert((zone.clone(), id.clone()), Subnet { id, zone, zone_id: subnet.availability_zone_id });
            }
        }
        if subnets.is_empty() {
            return Err(Problem::no_match("SubnetsNotFound", "subnetSelectorTerms", terms));
        }
        Ok(subnets.into_values().collect())
    }

    pub(super) async fn security_groups(&self, class: &NodeClass) -> Resolved<Vec<SecurityGroup>> {
        let terms = &class.spec.security_group_selector_terms;
        let mut groups = BTreeMap::new();
        for filters in queries(terms, "group-id") {
            let request = self.session.ec2.describe_security_groups().set_filters(Some(filters)).max_results(1000);
            let page = |token| request.clone().set_next_token(token).send();
            let found =
                self.session.list("ec2:DescribeSecurityGroups", page, |page| (page.security_groups, page.next_token));
            groups.extend(found.await?.into_iter().filter_map(|group| Some((group.group_id?, group.group_name?))));
        }
        if groups.is_empty() {
            return Err(Problem::no_match("SecurityGroupsNotFound", "securityGroupSelectorTerms", terms));
        }
        Ok(groups.into_iter().map(|(id, name)| SecurityGroup { id, name }).collect())
    }

    pub(super) async fn placement_group(&self, class: &NodeClass) -> Resolved<Option<String>> {
        self.placement_group_id(class).await.map_err(|error| match error.code.as_str() {
            NO_PLACEMENT_GROUP => Problem::new(NO_PLACEMENT_GROUP, error.message),
            _ => error.into(),
        })
    }

    /// The status has no field for it, so launches ask too.
    pub(crate) async fn placement_group_id(&self, class: &NodeClass) -> Result<Option<String>> {
        let Some(term) = &class.spec.placement_group_selector else { return Ok(None) };
        let described = super::describe(term);
        let fetch = async {
            let request = match &term.id {
                Some(id) => self.session.ec2.describe_placement_groups().group_ids(id),
                None => self.session.ec2.describe_placement_groups().filters(filter("group-name", &term.name)),
            };
            let found = match self.session.send("ec2:DescribePlacementGroups", || request.clone().send()).await {
                Err(error) if error.code == "InvalidPlacementGroup.Unknown" => None,
                other => optional(other)?,
            };
            let groups = found.and_then(|found| found.placement_groups).unwrap_or_default();
            let available = groups.into_iter().find(|group| group.state == Some(PlacementGroupState::Available));
            available.and_then(|group| group.group_id).ok_or_else(|| {
                let message = format!("no available group matches spec.placementGroupSelector: {described}");
                invalid(NO_PLACEMENT_GROUP, message)
            })
        };
        self.placement_groups.get(&described, fetch).await.map(Some)
    }
}

/// The filters of each call: one call for all ids, and one for each other term. An empty term selects nothing.
fn queries(terms: &[SelectorTerm], id_filter: &str) -> Vec<Vec<Filter>> {
    let ids: Vec<_> = terms.iter().filter_map(|term| term.id.as_ref()).collect();
    let by_id = (!ids.is_empty()).then(|| vec![filter(id_filter, ids)]);
    let others = terms.iter().filter(|term| term.id.is_none()).map(|term| {
        let name = term.name.iter().map(|name| filter("group-name", [name]));
        name.chain(selector_filters(&term.tags)).collect::<Vec<_>>()
    });
    by_id.into_iter().chain(others).filter(|filters| !filters.is_empty()).collect()
}
