//! Launches a simulated instance as an instant fleet does, with EC2's rules for client tokens.

use std::net::Ipv4Addr;

use joiner_catalog::InstanceTypeInputs;
use joiner_model::cloud::{
    CLAIM_TAG, CloudCall, CloudError, CloudReply, ErrorKind, Instance, InstanceState, Launch,
    LaunchCandidate, LaunchOutcome,
};
use joiner_model::{
    Catalog, InstanceType, NodeClass, Offering, Timestamp, UnavailableOffering, keys,
};
use serde::{Deserialize, Serialize};

use super::classes::digest;
use super::{BootStage, KubeletRegistration, Machine, SimCloud, Step};
use crate::time::later;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(10, 0, 0, 0).to_bits();

/// What a client token was used for, so that a repeated call gets the same reply.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenUse {
    parameters: u64,
    /// This is `None` if there was no capacity.
    instance_id: Option<String>,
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

fn unavailable(&(candidate, offering): &Choice) -> UnavailableOffering {
    UnavailableOffering {
        instance_type: Some(candidate.instance_type.clone()),
        zone: Some(offering.zone.clone()),
        capacity_type: Some(offering.capacity_type),
        reservation_id: offering.reservation.as_ref().map(|held| held.id.clone()),
        node_class: None,
    }
}

fn no_capacity(tried: &[Choice]) -> LaunchOutcome {
    let error = CloudError::new(
        ErrorKind::Unavailable,
        "InsufficientInstanceCapacity",
        "no listed type has capacity",
    );
    LaunchOutcome::NoCapacity {
        unavailable_offerings: tried.iter().map(unavailable).collect(),
        error,
        token_spent: true,
    }
}

impl SimCloud {
    pub(super) fn launch(&mut self, now: Timestamp, launch: &Launch) -> LaunchOutcome {
        let choices = choices(launch);
        let listed: Vec<_> = choices
            .iter()
            .map(|(kind, offering)| (&kind.instance_type, &offering.zone))
            .collect();
        let parameters = digest(&(&launch.claim.name, launch.class.generation, listed));
        if let Some(used) = self.state.tokens.get(&launch.token) {
            return match used.instance_id.as_deref().and_then(|id| self.machine(id)) {
                _ if used.parameters != parameters => LaunchOutcome::TokenMismatch,
                Some(machine) => LaunchOutcome::Launched {
                    instance: machine.instance.clone().into(),
                    unavailable_offerings: vec![],
                },
                None => no_capacity(&choices),
            };
        }
        let picked = self.pick(launch, &choices);
        let instance = picked.map(|index| self.new_instance(now, launch, choices[index]));
        let instance_id = instance.as_ref().map(|instance| instance.id.clone());
        self.state.tokens.insert(
            launch.token.clone(),
            TokenUse {
                parameters,
                instance_id,
            },
        );
        let Some((index, instance)) = picked.zip(instance) else {
            return no_capacity(&choices);
        };
        let unavailable_offerings = choices[..index]
            .iter()
            .filter(|choice| !self.has_capacity(launch, choice))
            .map(unavailable)
            .collect();
        self.boot(now, launch, choices[index], instance.clone());
        LaunchOutcome::Launched {
            instance: instance.into(),
            unavailable_offerings,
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
        tags.insert(CLAIM_TAG.into(), launch.claim.name.clone());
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
            || self.broken_classes.contains_key(&launch.class.name);
        let stage = if fails {
            BootStage::Booting
        } else {
            BootStage::Joined
        };
        let delay = self.stretched(self.timing.join);
        self.after(now, delay, &instance.id, Step::Reach(stage));
        self.add_machine(Machine {
            instance,
            price: offering.price,
            node_name,
            kubelet,
            since: now,
            token: launch.token.clone(),
            visible_from: later(now, self.faults.visibility_delay),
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

    /// Boots and terminates machines to match the reply of another cloud. `launch_of` finds a
    /// NodeClaim's last launch.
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
                    outcome: LaunchOutcome::Launched { instance, .. },
                    ..
                },
            ) => std::slice::from_ref(&**instance),
            (_, CloudReply::Instances(instances)) => instances,
            (CloudCall::Terminate { id }, CloudReply::Terminating(_)) => {
                return self.terminate(now, id);
            }
            _ => return,
        };
        for instance in instances {
            let launch = match call {
                CloudCall::Launch(launch) => Some(&**launch),
                _ => instance.claim().and_then(&launch_of),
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
