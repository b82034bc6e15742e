//! `CreateFleet` of type `instant`, with client tokens and shortages.

use std::time::Instant;

use serde_json::{Value, json};

use super::account::{ACCOUNT, TYPES};
use super::ec2::{Ec2, dry_run, now};
use super::memory::tag_set;
use super::request::invalid;
use super::xml::text;
use super::{Params, Reply, Request};

pub(super) const RESERVATION: &str = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId";

/// From instance type, zone and market to the code of the error, if there is one.
pub(super) type Shortage = Box<dyn Fn(&str, &str, &str) -> Option<&'static str> + Send>;

/// One override with its template.
struct Pool {
    template_name: String,
    template: Params,
    place: Params,
}

impl Pool {
    fn echo(&self) -> Value {
        let place = |key| self.place.get(key);
        json!({
            "launchTemplateSpecification": {"launchTemplateName": self.template_name, "version": "1"},
            "overrides": {"instanceType": place("InstanceType"), "subnetId": place("SubnetId"),
                "availabilityZone": place("AvailabilityZone")},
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
                return invalid("IdempotentParameterMismatch", "The client token was used with other parameters.");
            }
            None => {}
        }
        if params.get("Type") != "instant" || params.get("TargetCapacitySpecification.TotalTargetCapacity") != "1" {
            return invalid("InvalidParameterValue", "only instant fleets of one instance are served");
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
                errors.push(json!({"launchTemplateAndOverrides": pool.echo(), "errorCode": code, "errorMessage": "None is left."}));
                continue;
            }
            let id = self.run_instance(params, pool, market)?;
            instances.push(json!({"launchTemplateAndOverrides": pool.echo(), "lifecycle": market, "instanceIds": [id],
                "instanceType": pool.place.get("InstanceType")}));
            break;
        }
        let answer = json!({"fleetId": format!("fleet-{}", self.fleets.len()), "errorSet": errors, "fleetInstanceSet": instances});
        self.fleets.insert(token.to_owned(), (params.clone(), answer.clone()));
        Ok(answer)
    }

    /// In the order of their priority.
    fn pools(&mut self, params: &Params) -> Result<Vec<Pool>, Reply> {
        let mut pools = Vec::new();
        for configuration in params.each("LaunchTemplateConfigs") {
            let name = configuration.get("LaunchTemplateSpecification.LaunchTemplateName");
            let template = self.template(name)?;
            for place in configuration.each("Overrides") {
                let subnet = self.memory.find("DescribeSubnets", "subnetId", place.get("SubnetId"));
                if subnet.is_none_or(|subnet| subnet["availabilityZone"] != place.get("AvailabilityZone")) {
                    return invalid("InvalidSubnetID.NotFound", format!("no such subnet: {place:?}"));
                }
                pools.push(Pool { template_name: name.to_owned(), template: template.clone(), place });
            }
        }
        pools.sort_by_key(|pool| pool.place.get("Priority").parse().map_or(u32::MAX, |priority: f64| priority as u32));
        Ok(pools)
    }

    /// Takes an address and a reservation's slot, or gives the code of what is lacking.
    fn take_capacity(&mut self, pool: &Pool, market: &str) -> Option<&'static str> {
        let name = pool.place.get("InstanceType");
        let zone = pool.place.get("AvailabilityZone");
        let Some((_, architecture, ..)) = TYPES.iter().find(|known| known.0 == name) else {
            return Some("Unsupported");
        };
        let image = self.memory.find("DescribeImages", "imageId", pool.template.get("ImageId"));
        if image.is_none_or(|image| image["architecture"] != *architecture) {
            return Some("InvalidParameterValue");
        }
        if let Some(code) = self.shortage.as_ref().and_then(|shortage| shortage(name, zone, market)) {
            return Some(code);
        }
        let take = |item: Option<&mut Value>, field: &str| {
            let count = item.map(|item| &mut item[field]).filter(|count| count.as_i64() > Some(0));
            count.map(|count| *count = (count.as_i64().unwrap_or(0) - 1).into()).is_some()
        };
        let reservation =
            self.memory.find("DescribeCapacityReservations", "capacityReservationId", pool.template.get(RESERVATION));
        if pool.template.has(RESERVATION) && !take(reservation, "availableInstanceCount") {
            return Some("ReservationCapacityExceeded");
        }
        let subnet = self.memory.find("DescribeSubnets", "subnetId", pool.place.get("SubnetId"));
        (!take(subnet, "availableIpAddressCount")).then_some("InsufficientFreeAddressesInSubnet")
    }

    fn run_instance(&mut self, params: &Params, pool: &Pool, market: &str) -> Result<String, Reply> {
        // moto takes the first override, so it gets only the one that was chosen.
        let mut chosen = params.clone();
        chosen.0.retain(|key, _| !key.starts_with("LaunchTemplateConfigs."));
        let specification = Params::of(&[("LaunchTemplateName", &pool.template_name), ("Version", "$Latest")]);
        for (part, values) in [("LaunchTemplateSpecification", &specification), ("Overrides.1", &pool.place)] {
            chosen.0.extend(
                values.0.iter().map(|(key, value)| (format!("LaunchTemplateConfigs.1.{part}.{key}"), value.clone())),
            );
        }
        let id = match self.ask_moto("CreateFleet", &chosen)? {
            Some(fleet) => text(&fleet["fleetInstanceSet"][0]["instanceIds"][0]).to_owned(),
            None => format!("i-{:017x}", self.memory.all("DescribeInstances").len() + 1),
        };
        let template = &pool.template;
        let place = &pool.place;
        let groups = template.values("NetworkInterface.1.SecurityGroupId").into_iter().map(|id| json!({"groupId": id}));
        let profile = format!("arn:aws:iam::{ACCOUNT}:instance-profile/{}", template.get("IamInstanceProfile.Name"));
        let reservation = template.0.get(RESERVATION);
        let aim = reservation.map(|id| json!({"capacityReservationTarget": {"capacityReservationId": id}}));
        self.memory.edit("DescribeInstances").push(json!({
            "instanceId": id, "instanceState": {"name": "running"}, "instanceType": place.get("InstanceType"),
            "imageId": template.get("ImageId"), "subnetId": place.get("SubnetId"), "launchTime": now(),
            "placement": {"availabilityZone": place.get("AvailabilityZone"), "groupId": template.0.get("Placement.GroupId")},
            "instanceLifecycle": (market == "spot").then_some("spot"), "groupSet": groups.collect::<Value>(),
            "capacityReservationId": reservation, "capacityReservationSpecification": aim,
            "iamInstanceProfile": {"arn": profile}, "launchTemplateName": pool.template_name,
            "tagSet": tag_set(params.tag_specifications().remove("instance").unwrap_or_default()),
        }));
        self.shows_at.insert(id.clone(), Instant::now() + self.lag);
        Ok(id)
    }
}
