//! The limits that EC2 documents for request rates and parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::request::invalid;
use super::resources::LISTS;
use super::{Params, Reply, Request};

/// Enforces EC2's request rates, with a token bucket for each action.
pub(super) struct RequestRates {
    pub factor: f64,
    used: BTreeMap<String, (f64, Instant)>,
}

impl Default for RequestRates {
    fn default() -> Self {
        Self {
            factor: 1.0,
            used: BTreeMap::new(),
        }
    }
}

impl RequestRates {
    pub fn admits(&mut self, name: &str) -> bool {
        let (size, refill) = match name {
            "RunInstances" => (5.0, 2.0),
            "CreateTags" | "DeleteTags" => (100.0, 10.0),
            "TerminateInstances" => (100.0, 5.0),
            _ if name.starts_with("Describe") || name.starts_with("Get") => (100.0, 20.0),
            _ => (50.0, 5.0),
        };
        let (used, since) = self
            .used
            .entry(name.to_owned())
            .or_insert((0.0, Instant::now()));
        let elapsed = std::mem::replace(since, Instant::now()).elapsed();
        *used = (*used - elapsed.as_secs_f64() * refill * self.factor).max(0.0);
        let admitted = *used + 1.0 <= size * self.factor;
        *used += f64::from(u8::from(admitted));
        admitted
    }
}

/// Enforces EC2's resource rate limit for launches: a bucket of 1,000 instances that refills by two
/// a second.
pub(super) struct InstanceRate {
    pub factor: f64,
    used: f64,
    since: Instant,
}

impl Default for InstanceRate {
    fn default() -> Self {
        Self {
            factor: 1.0,
            used: 0.0,
            since: Instant::now(),
        }
    }
}

impl InstanceRate {
    pub fn has_room(&mut self, instances: usize) -> bool {
        let elapsed = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        self.used = (self.used - elapsed.as_secs_f64() * 2.0 * self.factor).max(0.0);
        self.used + instances as f64 <= 1000.0 * self.factor
    }

    pub fn take(&mut self) {
        self.used += 1.0;
    }
}

pub(super) fn check(request: &Request) -> Result<(), Reply> {
    let params = &request.params;
    let data = params.under("LaunchTemplateData");
    let filters = params.each("Filter");
    let page_size = params
        .0
        .get("MaxResults")
        .map(|size| size.parse().unwrap_or(usize::MAX));
    let page_bounds = LISTS
        .iter()
        .find(|list| list.0 == request.name())
        .map_or(1..=1000, |list| list.2..=list.3);
    let tag_sets = params
        .tag_specifications()
        .into_values()
        .chain(data.tag_specifications().into_values());
    let tag_sets: Vec<_> = tag_sets.chain([params.tags("Tag")]).collect();
    let bad_tag = |(key, value): (&String, &String)| {
        key.len() > 128 || value.len() > 256 || key.starts_with("aws:")
    };
    let user_data = BASE64_STANDARD.decode(data.get("UserData"));
    let interfaces = data.each("NetworkInterface");
    let addressed = |one: &Params| one.0.keys().any(|key| key.contains("Ip"));
    let broken = [
        (
            page_size.is_some_and(|size| !page_bounds.contains(&size)),
            "MaxResults is out of range",
        ),
        (
            page_size.is_some() && params.has("InstanceId.1"),
            "MaxResults cannot be used with instance ids",
        ),
        (
            filters
                .iter()
                .flat_map(|one| one.values("Value"))
                .any(|value| value.len() > 255),
            "a filter value is too long",
        ),
        (filters.len() > 50, "more than 50 filters"),
        (
            filters
                .iter()
                .map(|filter| filter.values("Value").len())
                .sum::<usize>()
                > 200,
            "more than 200 filter values",
        ),
        (
            filters.iter().any(|filter| !filter.has("Value.1")),
            "a filter has no value",
        ),
        (params.has("InstanceId.1001"), "more than 1000 instance ids"),
        (
            tag_sets
                .iter()
                .any(|tags| tags.len() > 50 || tags.iter().any(bad_tag)),
            "a tag limit is exceeded",
        ),
        (
            params.get("ClientToken").len() > 64 || !params.get("ClientToken").is_ascii(),
            "the client token is malformed",
        ),
        (
            params.get("LaunchTemplateName").len() > 128,
            "the template name is too long",
        ),
        (
            !user_data.is_ok_and(|bytes| bytes.len() <= 16384),
            "user data must be base64 of at most 16384 bytes",
        ),
        (
            !interfaces.is_empty() && data.has("SecurityGroupId.1"),
            "groups belong on the network interfaces",
        ),
        (
            interfaces
                .iter()
                .any(|one| one.get("InterfaceType") == "efa-only" && addressed(one)),
            "efa-only takes no address",
        ),
    ];
    match broken
        .into_iter()
        .chain(fleet_limits(params))
        .find(|(is_broken, _)| *is_broken)
    {
        Some((_, message)) => invalid("InvalidParameterValue", message),
        None => Ok(()),
    }
}

fn fleet_limits(params: &Params) -> [(bool, &'static str); 4] {
    let configurations = params.each("LaunchTemplateConfigs");
    let overrides: Vec<_> = configurations
        .iter()
        .flat_map(|one| one.each("Overrides"))
        .collect();
    let pools: BTreeSet<_> = overrides
        .iter()
        .map(|one| (one.get("InstanceType"), one.get("SubnetId")))
        .collect();
    let is_fraction = |one: &Params| {
        one.get("Priority")
            .parse::<f64>()
            .is_ok_and(|priority| priority.fract() != 0.0)
    };
    [
        (
            configurations.len() > 50,
            "more than 50 launch template configurations",
        ),
        (overrides.len() > 300, "more than 300 overrides"),
        (
            pools.len() < overrides.len(),
            "the fleet has duplicate instance pools",
        ),
        (
            overrides.iter().any(is_fraction),
            "a priority must be a whole number",
        ),
    ]
}
