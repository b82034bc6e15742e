//! Serves `CreateFleet` of type `instant`, with client tokens, insufficient capacity, refused
//! instance types, and errors that stop a whole fleet inside a successful response.

use std::time::Instant;

use joiner_apimachinery::json::text;
use serde_json::{Value, json};

use super::account::ACCOUNT;
use super::ec2::{Ec2, dry_run, now};
use super::request::invalid;
use super::resources::tag_set;
use super::xml::items;
use super::{Params, Reply, Request};

pub(super) const RESERVATION: &str =
    "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId";

/// Takes an instance type, a zone and a market, and returns an error code if there is no capacity.
pub(super) type Shortage = Box<dyn Fn(&str, &str, &str) -> Option<&'static str> + Send>;

/// The code and message of an error inside a successful response.
pub(super) type FleetError = (&'static str, String);

/// One override of a fleet with its launch template. EC2 calls this a capacity pool.
struct CapacityPool {
    template_name: String,
    template: Params,
    overrides: Params,
}

impl CapacityPool {
    fn error(&self, (code, message): &FleetError) -> Value {
        json!({
            "launchTemplateAndOverrides": self.echo(),
            "errorCode": code,
            "errorMessage": message,
        })
    }

    fn echo(&self) -> Value {
        let overrides = |key| self.overrides.get(key);
        json!({
            "launchTemplateSpecification": {
                "launchTemplateName": self.template_name,
                "version": "1",
            },
            "overrides": {
                "instanceType": overrides("InstanceType"),
                "subnetId": overrides("SubnetId"),
                "availabilityZone": overrides("AvailabilityZone"),
            },
        })
    }
}

/// Gives the first override an error and every other one a filler, as EC2 does when it stops a
/// fleet. AWS ParallelCluster's tests of its fleet manager record such a response.
fn with_fillers(pools: &[CapacityPool], error: &FleetError) -> Vec<Value> {
    let filler = (
        "UnfulfillableCapacity",
        "Failed to fulfill capacity. Please review errors in the response.".to_owned(),
    );
    let errors = std::iter::once(error).chain(std::iter::repeat(&filler));
    let entry = |(pool, error): (&CapacityPool, _)| pool.error(error);
    // Nothing promises that the real error comes first.
    let mut entries: Vec<_> = pools.iter().zip(errors).map(entry).collect();
    entries.reverse();
    entries
}

impl Ec2 {
    pub(super) fn create_fleet(&mut self, request: &Request) -> Result<Value, Reply> {
        let params = &request.params;
        let token = request.params.get("ClientToken");
        match self.fleets.get(token) {
            Some((first, answer)) if first == params => return Ok(answer.clone()),
            Some(_) => {
                return invalid(
                    "IdempotentParameterMismatch",
                    "The client token was used with other parameters.",
                );
            }
            None => {}
        }
        let count = params.get("TargetCapacitySpecification.TotalTargetCapacity");
        let (Ok(count @ 1..), "instant") = (count.parse::<usize>(), params.get("Type")) else {
            return invalid(
                "InvalidParameterValue",
                "only instant fleets of at least one instance are served",
            );
        };
        let pools = self.pools(params)?;
        if request.is_dry_run() {
            return Err(dry_run());
        }
        let stopped_by = match self.fleet_error.clone() {
            None if !self.instance_rate.has_room(count) => {
                self.over_instance_rate += 1;
                Some(("RequestLimitExceeded", "Request limit exceeded.".to_owned()))
            }
            error => error,
        };
        let (instances, errors) = match stopped_by {
            Some(error) => (Vec::new(), with_fillers(&pools, &error)),
            None => self.fill(params, &pools, count)?,
        };
        let answer = json!({
            "fleetId": format!("fleet-{}", self.fleets.len()),
            "errorSet": errors,
            "fleetInstanceSet": instances,
        });
        self.fleets
            .insert(token.to_owned(), (params.clone(), answer.clone()));
        Ok(answer)
    }

    /// Launches from each pool in turn until there are enough. Returns the instances and the errors.
    fn fill(
        &mut self,
        params: &Params,
        pools: &[CapacityPool],
        mut missing: usize,
    ) -> Result<(Vec<Value>, Vec<Value>), Reply> {
        let market = params.get("TargetCapacitySpecification.DefaultTargetCapacityType");
        let mut errors = Vec::new();
        let mut instances = Vec::new();
        for pool in pools {
            let mut ids = Vec::new();
            while missing > 0 {
                let error = self.refusal(pool).or_else(|| {
                    Some((
                        self.take_capacity(pool, market)?,
                        "None is left.".to_owned(),
                    ))
                });
                if let Some(error) = error {
                    errors.push(pool.error(&error));
                    break;
                }
                ids.push(self.run_instance(params, pool, market)?);
                self.instance_rate.take();
                missing -= 1;
            }
            if !ids.is_empty() {
                // EC2 lists instances in no order.
                ids.reverse();
                instances.push(json!({
                    "launchTemplateAndOverrides": pool.echo(),
                    "lifecycle": market,
                    "instanceIds": ids,
                    "instanceType": pool.overrides.get("InstanceType"),
                }));
            }
        }
        Ok((instances, errors))
    }

    /// Returns the denial of an instance type that the organization's policy does not allow.
    pub(super) fn denial(&self, instance_type: &str) -> Option<FleetError> {
        let allowed = self.allowed_types.as_ref()?;
        let message = format!(
            "You are not authorized to perform this operation. The role is not authorized to \
             perform: ec2:RunInstances on resource: arn:aws:ec2:{}:{ACCOUNT}:instance/* with an \
             explicit deny in a service control policy.",
            self.region
        );
        (!allowed.iter().any(|name| name == instance_type))
            .then_some(("UnauthorizedOperation", message))
    }

    /// Returns why a pool can launch nothing, however much capacity it has.
    fn refusal(&mut self, pool: &CapacityPool) -> Option<FleetError> {
        let name = pool.overrides.get("InstanceType");
        if let Some(denial) = self.denial(name) {
            return Some(denial);
        }
        let mut find = |action, field, value| self.resources.find(action, field, value).cloned();
        let Some(described) = find("DescribeInstanceTypes", "instanceType", name) else {
            return Some(("Unsupported", "This is not sold here.".to_owned()));
        };
        let image = find("DescribeImages", "imageId", pool.template.get("ImageId"));
        let architecture = &described["processorInfo"]["supportedArchitectures"][0];
        if image.is_none_or(|image| image["architecture"] != *architecture) {
            let message = "The image's architecture is not that of the specified instance type.";
            return Some(("InvalidParameterValue", message.to_owned()));
        }
        let group_id = pool.template.get("Placement.GroupId");
        let strategy = find("DescribePlacementGroups", "groupId", group_id)?["strategy"].take();
        let supported = items(&described["placementGroupInfo"]["supportedStrategies"]);
        let message = format!(
            "{} placement groups are not supported by the '{name}' instance type.",
            strategy.as_str()?
        );
        (!supported.contains(&strategy)).then_some(("InvalidParameterCombination", message))
    }

    /// Lists the request's overrides in the order of their priority.
    fn pools(&mut self, params: &Params) -> Result<Vec<CapacityPool>, Reply> {
        let mut pools = Vec::new();
        for configuration in params.each("LaunchTemplateConfigs") {
            let name = configuration.get("LaunchTemplateSpecification.LaunchTemplateName");
            let template = self.template(name)?;
            for overrides in configuration.each("Overrides") {
                let subnet =
                    self.resources
                        .find("DescribeSubnets", "subnetId", overrides.get("SubnetId"));
                if subnet.is_none_or(|subnet| {
                    subnet["availabilityZone"] != overrides.get("AvailabilityZone")
                }) {
                    return invalid(
                        "InvalidSubnetID.NotFound",
                        format!("no such subnet: {overrides:?}"),
                    );
                }
                pools.push(CapacityPool {
                    template_name: name.to_owned(),
                    template: template.clone(),
                    overrides,
                });
            }
        }
        pools.sort_by_key(|pool| {
            pool.overrides
                .get("Priority")
                .parse()
                .map_or(u32::MAX, |priority: f64| priority as u32)
        });
        Ok(pools)
    }

    /// Takes an address of the subnet and a slot of the capacity reservation, or returns the error
    /// code for what is lacking.
    fn take_capacity(&mut self, pool: &CapacityPool, market: &str) -> Option<&'static str> {
        let name = pool.overrides.get("InstanceType");
        let zone = pool.overrides.get("AvailabilityZone");
        if let Some(code) = self
            .shortage
            .as_ref()
            .and_then(|shortage| shortage(name, zone, market))
        {
            return Some(code);
        }
        let take = |item: Option<&mut Value>, field: &str| {
            let Some(item) = item else { return false };
            let count = item[field].as_i64().unwrap_or(0);
            if count > 0 {
                item[field] = (count - 1).into();
            }
            count > 0
        };
        let reservation = self.resources.find(
            "DescribeCapacityReservations",
            "capacityReservationId",
            pool.template.get(RESERVATION),
        );
        if pool.template.has(RESERVATION) && !take(reservation, "availableInstanceCount") {
            return Some("ReservationCapacityExceeded");
        }
        let subnet = self.resources.find(
            "DescribeSubnets",
            "subnetId",
            pool.overrides.get("SubnetId"),
        );
        if take(subnet, "availableIpAddressCount") {
            None
        } else {
            Some("InsufficientFreeAddressesInSubnet")
        }
    }

    fn run_instance(
        &mut self,
        params: &Params,
        pool: &CapacityPool,
        market: &str,
    ) -> Result<String, Reply> {
        // moto takes the first override, so it gets only the one that was chosen, for one instance.
        let mut chosen = params.clone();
        chosen
            .0
            .retain(|key, _| !key.starts_with("LaunchTemplateConfigs."));
        let total = "TargetCapacitySpecification.TotalTargetCapacity";
        chosen.0.insert(total.to_owned(), "1".to_owned());
        let specification = Params::of(&[
            ("LaunchTemplateName", &pool.template_name),
            ("Version", "$Latest"),
        ]);
        for (part, values) in [
            ("LaunchTemplateSpecification", &specification),
            ("Overrides.1", &pool.overrides),
        ] {
            chosen.0.extend(values.0.iter().map(|(key, value)| {
                (
                    format!("LaunchTemplateConfigs.1.{part}.{key}"),
                    value.clone(),
                )
            }));
        }
        let id = match self.ask_moto("CreateFleet", &chosen)? {
            Some(fleet) => text(&fleet["fleetInstanceSet"][0]["instanceIds"][0]).to_owned(),
            None => format!(
                "i-{:017x}",
                self.resources.all("DescribeInstances").len() + 1
            ),
        };
        let template = &pool.template;
        let overrides = &pool.overrides;
        let groups = template
            .values("NetworkInterface.1.SecurityGroupId")
            .into_iter()
            .map(|id| json!({"groupId": id}));
        let profile = format!(
            "arn:aws:iam::{ACCOUNT}:instance-profile/{}",
            template.get("IamInstanceProfile.Name")
        );
        let reservation = template.0.get(RESERVATION);
        let target = reservation
            .map(|id| json!({"capacityReservationTarget": {"capacityReservationId": id}}));
        self.resources.edit("DescribeInstances").push(json!({
            "instanceId": id,
            "instanceState": {"name": "running"},
            "instanceType": overrides.get("InstanceType"),
            "imageId": template.get("ImageId"),
            "subnetId": overrides.get("SubnetId"),
            "launchTime": now(),
            "placement": {
                "availabilityZone": overrides.get("AvailabilityZone"),
                "groupId": template.0.get("Placement.GroupId"),
            },
            "instanceLifecycle": (market == "spot").then_some("spot"),
            "groupSet": groups.collect::<Value>(),
            "capacityReservationId": reservation,
            "capacityReservationSpecification": target,
            "iamInstanceProfile": {"arn": profile},
            "launchTemplateName": pool.template_name,
            "tagSet": tag_set(params.tag_specifications().remove("instance").unwrap_or_default()),
        }));
        self.shows_at.insert(id.clone(), Instant::now() + self.lag);
        Ok(id)
    }
}
