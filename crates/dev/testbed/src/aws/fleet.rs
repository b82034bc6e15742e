//! Serves `CreateFleet` of type `instant`, with client tokens and insufficient capacity.

use std::time::Instant;

use joiner_apimachinery::json::text;
use serde_json::{Value, json};

use super::account::{ACCOUNT, TYPES};
use super::ec2::{Ec2, dry_run, now};
use super::request::invalid;
use super::resources::tag_set;
use super::{Params, Reply, Request};

pub(super) const RESERVATION: &str =
    "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId";

/// Takes an instance type, a zone and a market, and returns an error code if there is no capacity.
pub(super) type Shortage = Box<dyn Fn(&str, &str, &str) -> Option<&'static str> + Send>;

/// One override of a fleet with its launch template. EC2 calls this a capacity pool.
struct CapacityPool {
    template_name: String,
    template: Params,
    overrides: Params,
}

impl CapacityPool {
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
        if params.get("Type") != "instant"
            || params.get("TargetCapacitySpecification.TotalTargetCapacity") != "1"
        {
            return invalid(
                "InvalidParameterValue",
                "only instant fleets of one instance are served",
            );
        }
        let pools = self.pools(params)?;
        if request.is_dry_run() {
            return Err(dry_run());
        }
        let market = params.get("TargetCapacitySpecification.DefaultTargetCapacityType");
        let mut errors = Vec::new();
        let mut instances = Vec::new();
        for pool in &pools {
            if let Some(code) = self.take_capacity(pool, market) {
                errors.push(json!({
                    "launchTemplateAndOverrides": pool.echo(),
                    "errorCode": code,
                    "errorMessage": "None is left.",
                }));
                continue;
            }
            let id = self.run_instance(params, pool, market)?;
            instances.push(json!({
                "launchTemplateAndOverrides": pool.echo(),
                "lifecycle": market,
                "instanceIds": [id],
                "instanceType": pool.overrides.get("InstanceType"),
            }));
            break;
        }
        let answer = json!({
            "fleetId": format!("fleet-{}", self.fleets.len()),
            "errorSet": errors,
            "fleetInstanceSet": instances,
        });
        self.fleets
            .insert(token.to_owned(), (params.clone(), answer.clone()));
        Ok(answer)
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
        let Some((_, architecture, ..)) = TYPES.iter().find(|known| known.0 == name) else {
            return Some("Unsupported");
        };
        let image = self
            .resources
            .find("DescribeImages", "imageId", pool.template.get("ImageId"));
        if image.is_none_or(|image| image["architecture"] != *architecture) {
            return Some("InvalidParameterValue");
        }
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
        // moto takes the first override, so it gets only the one that was chosen.
        let mut chosen = params.clone();
        chosen
            .0
            .retain(|key, _| !key.starts_with("LaunchTemplateConfigs."));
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
