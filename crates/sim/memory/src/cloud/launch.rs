//! Launches simulated instances as an instant fleet does, with EC2's rules for client tokens.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use joiner_catalog::InstanceTypeInputs;
use joiner_model::cloud::{
    CloudCall, CloudError, CloudReply, ErrorKind, Instance, InstanceState, Launch, LaunchCandidate,
    LaunchOutcome,
};
use joiner_model::{
    Catalog, InstanceType, NodeClass, Offering, Timestamp, UnavailableOffering, keys,
};
use serde::{Deserialize, Serialize};

use super::classes::digest;
use super::{BootStage, KubeletRegistration, Machine, SimCloud, Step, throttled};
use crate::time::later;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(10, 0, 0, 0).to_bits();

/// What a client token was used for, so that a repeated call gets the same reply.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenUse {
    parameters: u64,
    /// This is `None` if nothing was launched.
    instance_id: Option<String>,
    /// The other instances of a shared fleet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    more_instance_ids: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    throttled: bool,
}

type Choice<'a> = (&'a LaunchCandidate, &'a Offering);

/// Returns a launch's offerings, cheapest first, and in the caller's order at equal prices.
fn choices(launch: &Launch) -> Vec<Choice<'_>> {
    let mut choices: Vec<_> = (launch.candidates.iter())
        .flat_map(|candidate| {
            candidate
                .offerings
                .iter()
                .map(move |offering| (candidate, offering))
        })
        .collect();
    choices.sort_by(|(_, left), (_, right)| left.price.total_cmp(&right.price));
    choices
}

impl SimCloud {
    pub(super) fn launch(&mut self, now: Timestamp, launch: &Launch) -> LaunchOutcome {
        let choices = choices(launch);
        let listed: Vec<_> = choices
            .iter()
            .map(|(kind, offering)| (&kind.instance_type, &offering.zone))
            .collect();
        let asker = match launch.count() {
            1 => launch.claim.name.clone(),
            count => format!("{count} instances"),
        };
        let parameters = digest(&(asker, launch.class.generation, listed));
        match self.state.tokens.get(&launch.token) {
            Some(used) if used.parameters != parameters => LaunchOutcome::TokenMismatch,
            Some(used) => self.outcome(launch, &choices, used, Vec::new()),
            None => {
                let throttled = self.happens(self.faults.throttled_fleets);
                let count = if throttled { 0 } else { launch.count() };
                let (ids, passed_over) = self.run_instances(now, launch, &choices, count);
                let mut ids = ids.into_iter();
                let used = TokenUse {
                    parameters,
                    instance_id: ids.next(),
                    more_instance_ids: ids.collect(),
                    throttled,
                };
                let outcome = self.outcome(launch, &choices, &used, passed_over);
                self.state.tokens.insert(launch.token.clone(), used);
                outcome
            }
        }
    }

    /// Launches up to `count` instances. Returns their ids, and the offerings that failed on the way.
    fn run_instances(
        &mut self,
        now: Timestamp,
        launch: &Launch,
        choices: &[Choice],
        count: usize,
    ) -> (Vec<String>, Vec<UnavailableOffering>) {
        let mut ids = Vec::new();
        let mut passed_over = BTreeSet::new();
        while ids.len() < count && (ids.is_empty() || !self.happens(self.faults.short_fleets)) {
            let picked = self.pick(launch, choices);
            let tried = choices[..picked.unwrap_or(choices.len())].iter();
            let failed = tried.filter(|choice| !self.has_capacity(launch, choice));
            passed_over.extend(failed.map(|choice| self.mark_for(launch, choice)));
            let Some(index) = picked else { break };
            let instance = self.new_instance(now, launch, choices[index]);
            ids.push(instance.id.clone());
            self.boot(now, launch, choices[index], instance);
        }
        (ids, passed_over.into_iter().collect())
    }

    fn outcome(
        &self,
        launch: &Launch,
        choices: &[Choice],
        used: &TokenUse,
        unavailable_offerings: Vec<UnavailableOffering>,
    ) -> LaunchOutcome {
        let ids = used.instance_id.iter().chain(&used.more_instance_ids);
        let instances: Vec<_> = ids
            .filter_map(|id| Some(self.machine(id)?.instance.clone()))
            .collect();
        if !instances.is_empty() {
            return LaunchOutcome::Launched {
                instances,
                unavailable_offerings,
            };
        }
        if used.throttled {
            return LaunchOutcome::Refused {
                error: throttled(),
                token_spent: true,
            };
        }
        let first = choices.first().map(|(kind, _)| &kind.instance_type);
        let error = match first.filter(|name| self.refused_types.contains(*name)) {
            Some(name) => CloudError::new(
                ErrorKind::Invalid,
                "InvalidParameterCombination",
                format!("the instance type {name} is not supported"),
            ),
            None => CloudError::new(
                ErrorKind::Unavailable,
                "InsufficientInstanceCapacity",
                "no listed type has capacity",
            ),
        };
        let marks = choices.iter().map(|choice| self.mark_for(launch, choice));
        LaunchOutcome::NoCapacity {
            unavailable_offerings: BTreeSet::from_iter(marks).into_iter().collect(),
            error,
            token_spent: true,
        }
    }

    /// Returns what the failure of an offering makes unavailable.
    fn mark_for(&self, launch: &Launch, &(candidate, offering): &Choice) -> UnavailableOffering {
        let name = &candidate.instance_type;
        let capacity_type = Some(offering.capacity_type);
        match &offering.reservation {
            _ if self.refused_types.contains(name) => UnavailableOffering {
                capacity_type,
                ..UnavailableOffering::unusable_type(&launch.class.name, name)
            },
            Some(held) => UnavailableOffering {
                reservation_id: Some(held.id.clone()),
                ..UnavailableOffering::default()
            },
            None => UnavailableOffering {
                instance_type: Some(name.clone()),
                zone: Some(offering.zone.clone()),
                capacity_type,
                ..UnavailableOffering::default()
            },
        }
    }

    fn pick(&mut self, launch: &Launch, choices: &[Choice]) -> Option<usize> {
        let open: Vec<_> = (0..choices.len())
            .filter(|index| self.has_capacity(launch, &choices[*index]))
            .collect();
        if self.happens(self.faults.other_type) {
            self.rng.choice(open)
        } else {
            open.first().copied()
        }
    }

    fn has_capacity(&self, launch: &Launch, &(candidate, offering): &Choice) -> bool {
        !self
            .shortages
            .iter()
            .any(|short| short.covers(&launch.class.name, &candidate.instance_type, offering))
            && !self.refused_types.contains(&candidate.instance_type)
            && offering
                .reservation
                .as_ref()
                .is_none_or(|held| self.free_slots(&held.id) > 0)
    }

    fn new_instance(
        &self,
        now: Timestamp,
        launch: &Launch,
        (candidate, offering): Choice,
    ) -> Instance {
        let status = &launch.class.status;
        let subnet = status
            .subnets
            .iter()
            .find(|subnet| subnet.zone == offering.zone);
        let mut tags = launch.class.spec.tags.clone();
        tags.extend([launch.tag()]);
        tags.insert(keys::NODE_CLASS.into(), launch.class.name.clone());
        tags.extend(
            launch
                .claim
                .pool()
                .map(|pool| (keys::NODE_POOL.into(), pool.into())),
        );
        Instance {
            id: format!("i-{:017x}", self.state.launches + 1),
            state: InstanceState::Pending,
            instance_type: candidate.instance_type.clone(),
            zone: offering.zone.clone(),
            capacity_type: offering.capacity_type,
            image_id: status
                .image_for(&candidate.labels)
                .map(|image| image.id.clone())
                .unwrap_or_default(),
            subnet_id: subnet.map(|subnet| subnet.id.clone()).unwrap_or_default(),
            security_group_ids: status
                .security_groups
                .iter()
                .map(|group| group.id.clone())
                .collect(),
            reservation_id: offering.reservation.as_ref().map(|held| held.id.clone()),
            placement_group_id: super::classes::placement_group(&launch.class),
            instance_profile: status.instance_profile.clone(),
            launched: now,
            tags,
            ..Instance::default()
        }
    }

    fn boot(
        &mut self,
        now: Timestamp,
        launch: &Launch,
        (candidate, offering): Choice,
        instance: Instance,
    ) {
        self.state.launches += 1;
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.wrapping_add(self.state.launches as u32));
        let node_name = format!("ip-{}.ec2.internal", address.to_string().replace('.', "-"));
        let mut kubelet =
            KubeletRegistration::new(&launch.claim, &self.hardware(launch, candidate));
        kubelet
            .labels
            .insert(keys::HOSTNAME.into(), node_name.clone());
        kubelet
            .labels
            .insert(keys::ZONE.into(), offering.zone.clone());
        kubelet.labels.extend(
            offering
                .zone_id
                .clone()
                .map(|id| (keys::ZONE_ID.into(), id)),
        );
        let fails = self.happens(self.faults.boot_failures)
            || self.unbootable_types.contains(&candidate.instance_type)
            || self.broken_classes.contains_key(&launch.class.name);
        let stage = if fails {
            BootStage::Booting
        } else {
            BootStage::Joined
        };
        let delay = self.stretched(self.timing.join);
        self.after(now, delay, &instance.id, Step::Reach(stage));
        let mut unseen_for = self.faults.visibility_delay;
        if launch.count() > 1 && !unseen_for.is_zero() {
            unseen_for = unseen_for.mul_f64(self.rng.f64());
        }
        self.add_machine(Machine {
            instance,
            price: offering.price,
            node_name,
            kubelet,
            since: now,
            token: launch.token.clone(),
            visible_from: later(now, unseen_for),
            billed_from: Some(now),
            ..Machine::default()
        });
    }

    /// Returns what a kubelet of this class finds on this instance type, whatever the controller
    /// believes about the type.
    pub fn machine_type(&self, class: &NodeClass, name: &str) -> Option<InstanceType> {
        let types = self
            .catalog
            .types
            .iter()
            .filter(|kind| kind.name == name)
            .cloned()
            .collect();
        let catalog = Catalog {
            region: self.catalog.region.clone(),
            types,
            ..Catalog::default()
        };
        let inputs = InstanceTypeInputs::new(&self.settings);
        let mut hardware = joiner_catalog::instance_types(&catalog, class, &inputs).pop()?;
        if let Some(real) = self.real_memory.get(name) {
            hardware.capacity.memory += real - hardware.allocatable.memory;
            hardware.allocatable.memory = *real;
        }
        Some(hardware)
    }

    fn hardware(&self, launch: &Launch, candidate: &LaunchCandidate) -> InstanceType {
        let mut hardware = self
            .machine_type(&launch.class, &candidate.instance_type)
            .unwrap_or_else(|| {
                let capacity = candidate.capacity.clone();
                let allocatable = candidate.capacity.clone();
                InstanceType {
                    labels: candidate.labels.clone(),
                    capacity,
                    allocatable,
                    ..InstanceType::default()
                }
            });
        // A NodeOverlay's capacity is taken on trust.
        for (name, amount) in &candidate.capacity.extended {
            hardware.capacity.set(name, *amount);
            hardware.allocatable.set(name, *amount);
        }
        hardware
    }

    /// Boots and terminates machines to match the reply of another cloud. `launch_of` finds the
    /// last launch whose [`Launch::tag`] had a value.
    pub(crate) fn mirror<'a>(
        &mut self,
        now: Timestamp,
        (call, reply): (&CloudCall, &CloudReply),
        launch_of: impl Fn(&str) -> Option<&'a Launch>,
    ) {
        let instances = match (call, reply) {
            (
                _,
                CloudReply::Launch {
                    outcome: LaunchOutcome::Launched { instances, .. },
                    ..
                },
            )
            | (_, CloudReply::Instances(instances)) => instances,
            (CloudCall::Terminate { id }, CloudReply::Terminating(_)) => {
                return self.terminate(now, id);
            }
            _ => return,
        };
        for instance in instances {
            let launch = match call {
                CloudCall::Launch(launch) => Some(&**launch),
                _ => instance
                    .fleet_token()
                    .or(instance.claim())
                    .and_then(&launch_of),
            };
            let is_bought = |(candidate, offering): &Choice| {
                candidate.instance_type == instance.instance_type && offering.zone == instance.zone
            };
            if instance.state.is_ending() {
                self.terminate(now, &instance.id);
            } else if self.machine(&instance.id).is_none()
                && let Some(launch) = launch
                && let Some(choice) = choices(launch).into_iter().find(is_bought)
            {
                self.boot(now, launch, choice, instance.clone());
            }
        }
    }
}
