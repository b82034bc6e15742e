//! Sums a pod's resource requests as kube-scheduler does.

use std::collections::BTreeMap;

use joiner_model::quantity::{self, QuantityError};
use joiner_model::{Resources, keys};
use k8s_openapi::api::core::v1::{self as core, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::fields::with_placeholder_hint;
use crate::problem::{Result, Under, each, fail};

/// Amounts of resources as they were written. A zero differs from a missing entry, which a default
/// may fill.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ResourceList(Vec<(String, i64)>);

impl ResourceList {
    pub fn read(
        field: &str,
        quantities: Option<BTreeMap<String, impl Into<Quantity>>>,
    ) -> Result<Self> {
        let quantities = quantities.unwrap_or_default();
        let mut amounts = Vec::with_capacity(quantities.len());
        for (name, text) in quantities {
            match quantity::parse(&name, text.into().0.trim()) {
                Ok(amount) => amounts.push((name, amount)),
                // Kubernetes stores such an amount, and no node will ever have it.
                Err(QuantityError::TooLarge(_)) => amounts.push((name, i64::MAX)),
                Err(error) => {
                    return fail(
                        format_args!("{field}.{name}"),
                        with_placeholder_hint(error.to_string()),
                    );
                }
            }
        }
        Ok(Self(amounts))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn fill_from(&mut self, defaults: &Self) {
        for (name, amount) in &defaults.0 {
            if !self.has(name) {
                self.0.push((name.clone(), *amount));
            }
        }
    }

    pub fn into_map(self) -> BTreeMap<String, i64> {
        self.0.into_iter().collect()
    }

    pub fn resources(&self) -> Resources {
        self.0
            .iter()
            .map(|(name, amount)| (name, *amount))
            .collect()
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(own, _)| own == name)
    }

    fn raise_to(&mut self, other: &Self) {
        self.fill_from(other);
        let floor = other.resources();
        self.0
            .iter_mut()
            .for_each(|(name, amount)| *amount = floor.get(name).max(*amount));
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Role {
    Main,
    Init,
    Sidecar,
}

/// The requests of one container.
#[derive(Debug, Clone, PartialEq)]
pub struct Container {
    role: Role,
    pub requests: ResourceList,
}

/// The parts of a pod's resource requests, kept apart so that admission can fill in defaults.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodRequests {
    /// The init containers in their order, and then the others.
    pub containers: Vec<Container>,
    pod_requests: ResourceList,
    pod_limits: ResourceList,
    pub overhead: ResourceList,
}

pub fn is_sidecar(container: &core::Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

impl PodRequests {
    /// Reads the requests, and takes the containers out of `spec` to avoid a copy.
    pub fn read(spec: &mut core::PodSpec, status: Option<&core::PodStatus>) -> Result<Self> {
        let mut containers = each("initContainers", spec.init_containers.take(), |container| {
            let role = if is_sidecar(&container) {
                Role::Sidecar
            } else {
                Role::Init
            };
            Container::read(role, container, status)
        })?;
        let main = Some(std::mem::take(&mut spec.containers));
        containers.extend(each("containers", main, |container| {
            Container::read(Role::Main, container, status)
        })?);
        containers.shrink_to_fit();
        let ResourceRequirements {
            requests, limits, ..
        } = spec.resources.take().unwrap_or_default();
        Ok(Self {
            containers,
            pod_requests: ResourceList::read("resources.requests", requests)?,
            pod_limits: ResourceList::read("resources.limits", limits)?,
            overhead: ResourceList::read("overhead", spec.overhead.take())?,
        })
    }

    /// Returns what the pod takes of a node.
    pub fn total(&self) -> Resources {
        let mut total = Resources::default();
        let mut peak_while_starting = Resources::default();
        for container in &self.containers {
            let mut requests = container.requests.resources();
            if container.role == Role::Init {
                // An init container runs alongside the sidecars that started before it.
                requests += &total;
                peak_while_starting.raise_to(&requests);
            } else {
                total += &requests;
            }
        }
        total.raise_to(&peak_while_starting);
        // A pod-level limit serves as the request only if no container requests the resource. Huge
        // pages cannot be overcommitted, so their limit always does.
        let replaces_request = |name: &str| {
            name.starts_with("hugepages-")
                || !self
                    .containers
                    .iter()
                    .any(|container| container.requests.has(name))
        };
        for (name, amount) in self
            .pod_limits
            .0
            .iter()
            .filter(|(name, _)| replaces_request(name))
            .chain(&self.pod_requests.0)
        {
            if name == keys::CPU || name == keys::MEMORY || name.starts_with("hugepages-") {
                total.set(name, *amount);
            }
        }
        total += &self.overhead.resources();
        total.pods = 1;
        total
    }
}

impl Container {
    fn read(
        role: Role,
        container: core::Container,
        status: Option<&core::PodStatus>,
    ) -> Result<Self> {
        let ResourceRequirements {
            requests, limits, ..
        } = container.resources.unwrap_or_default();
        let mut requests = ResourceList::read("resources.requests", requests)?;
        requests.fill_from(&ResourceList::read("resources.limits", limits)?);
        if let Some((name, _)) = requests.0.iter().find(|(name, _)| !is_resource(name)) {
            let message = format!(
                "{name:?} is not cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME"
            );
            return fail("resources", message);
        }
        if let Some(status) = status
            && role != Role::Init
        {
            count_resize(&mut requests, &container.name, status).under("status")?;
        }
        Ok(Self { role, requests })
    }
}

fn is_resource(name: &str) -> bool {
    [keys::CPU, keys::MEMORY, keys::EPHEMERAL_STORAGE].contains(&name)
        || name.starts_with("hugepages-")
        || name.contains('/')
}

/// Accounts for an in-place resize. A container holds the larger of what it has and what it wants,
/// unless the resize is infeasible.
fn count_resize(
    requests: &mut ResourceList,
    container: &str,
    status: &core::PodStatus,
) -> Result<()> {
    let mut statuses = status
        .container_statuses
        .iter()
        .chain(&status.init_container_statuses)
        .flatten();
    let Some(own) = statuses.find(|own| own.name == container) else {
        return Ok(());
    };
    let Some(actual) = &own.resources else {
        return Ok(());
    };
    let mut held = ResourceList::read("resources.requests", actual.requests.clone())?;
    held.raise_to(&ResourceList::read(
        "allocatedResources",
        own.allocated_resources.clone(),
    )?);
    let infeasible = (status.conditions.iter().flatten()).any(|condition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    });
    if infeasible {
        *requests = held;
    } else {
        requests.raise_to(&held);
    }
    Ok(())
}
