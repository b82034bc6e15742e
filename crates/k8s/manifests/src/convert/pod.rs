//! Converts pods and pod templates.

use std::sync::Arc;

use joiner_model::{
    DoNotDisrupt, HostPort, InlineDisk, Labels, Owner, Phase, Pod, PodResourceClaim, PodSpec,
    Requirement, Selector, SignedDuration, VolumeClaim, keys, parse_duration,
};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::bindable::is_bindable_pod;
use super::fields::{self, non_empty, required};
use super::requests::{PodRequests, is_sidecar};
use super::{Converted, ObjectReader, devices, selector, storage};
use crate::admission::{add_new, system_priority};
use crate::interner::Interner;
use crate::problem::{Result, Under, each, fail};

const DEFAULT_GRACE_SECONDS: i64 = 30;

/// A pod's spec before admission.
#[derive(Debug, Clone, Default)]
pub struct PodSpecDraft {
    /// The spec, whose requests and priority are not set yet.
    pub spec: PodSpec,
    pub requests: PodRequests,
    pub priority: Option<i32>,
    pub priority_class: Option<String>,
    /// Whether its `preemptionPolicy` is `Never`, if it states one.
    pub never_preempts: Option<bool>,
    pub runtime_class: Option<String>,
    pub host_network: bool,
    pub volumes: Volumes,
    pub resource_claims: Vec<PodResourceClaim>,
}

/// The volumes of a pod that bear on where it can run.
#[derive(Debug, Clone, Default)]
pub struct Volumes {
    /// The claims that every replica mounts.
    shared: Vec<String>,
    /// The name of each ephemeral volume, with the claim that a pod gets for it.
    pub ephemeral: Vec<(String, VolumeClaim)>,
    pub inline_disks: Vec<InlineDisk>,
}

impl Volumes {
    fn read(volumes: Option<Vec<core::Volume>>) -> Result<Self> {
        let mut own = Self::default();
        for (index, volume) in volumes.into_iter().flatten().enumerate() {
            add_new(&mut own.inline_disks, &storage::inline_disks(&volume));
            if let Some(claim) = volume.persistent_volume_claim {
                add_new(&mut own.shared, &[claim.claim_name]);
            } else if let Some(template) = volume
                .ephemeral
                .and_then(|ephemeral| ephemeral.volume_claim_template)
            {
                let claim =
                    storage::claim_spec(&template.metadata.unwrap_or_default(), template.spec)
                        .under(format_args!(
                            "volumes[{index}].ephemeral.volumeClaimTemplate"
                        ))?;
                own.ephemeral.push((volume.name, claim));
            }
        }
        Ok(own)
    }

    pub fn claims_of(&self, pod: &str) -> Vec<String> {
        let own = self
            .ephemeral
            .iter()
            .map(|(volume, _)| format!("{pod}-{volume}"));
        self.shared.iter().cloned().chain(own).collect()
    }
}

impl PodSpecDraft {
    /// Returns the spec without applying admission, for a pod that has been through it.
    pub fn into_spec(self) -> PodSpec {
        PodSpec {
            requests: self.requests.total(),
            priority: self.priority.unwrap_or(0),
            ..self.spec
        }
    }

    /// Reads a template, whose `spec.nodeName` pins every replica. The volumes in `replaced` are
    /// left out.
    pub fn from_template(template: core::PodTemplateSpec, replaced: &[&str]) -> Result<Self> {
        let mut spec = required("spec", template.spec)?;
        if let Some(volumes) = &mut spec.volumes {
            volumes.retain(|volume| !replaced.contains(&volume.name.as_str()));
        }
        let node = non_empty(spec.node_name.take());
        let mut draft =
            Self::read(template.metadata.unwrap_or_default(), spec, None).under("spec")?;
        draft
            .spec
            .node_selector
            .0
            .extend(node.map(|node| Requirement::equals(keys::HOSTNAME, &node)));
        Ok(draft)
    }

    fn read(
        metadata: ObjectMeta,
        mut pod: core::PodSpec,
        status: Option<&core::PodStatus>,
    ) -> Result<Self> {
        if pod.containers.is_empty() {
            return fail("containers", "needs at least one container");
        }
        let annotations = metadata.annotations.unwrap_or_default();
        let labels = metadata.labels.unwrap_or_default();
        let host_ports = host_ports(&pod)?;
        let requests = PodRequests::read(&mut pod, status)?;
        let priority_class = non_empty(pod.priority_class_name);
        let resource_claims = devices::of_pod(pod.resource_claims, status);
        let mut spec = PodSpec {
            node_selector: node_selector(pod.node_selector, pod.os),
            tolerations: selector::tolerations(pod.tolerations)?,
            spread: each(
                "topologySpreadConstraints",
                pod.topology_spread_constraints,
                |spread| selector::spread(spread, &labels),
            )?,
            labels,
            host_ports,
            critical: priority_class
                .as_deref()
                .and_then(system_priority)
                .is_some(),
            other_scheduler: non_empty(pod.scheduler_name)
                .is_some_and(|name| name != "default-scheduler"),
            gated: pod.scheduling_gates.is_some_and(|gates| !gates.is_empty()),
            resource_claims: !resource_claims.is_empty(),
            do_not_disrupt: do_not_disrupt(&annotations),
            termination_grace: grace(pod.termination_grace_period_seconds),
            deletion_cost: deletion_cost(&annotations),
            ..PodSpec::default()
        };
        selector::affinity(pod.affinity.unwrap_or_default(), &mut spec).under("affinity")?;
        Ok(Self {
            spec,
            requests,
            priority: pod.priority,
            priority_class,
            never_preempts: pod.preemption_policy.map(|policy| policy == "Never"),
            runtime_class: non_empty(pod.runtime_class_name),
            host_network: pod.host_network == Some(true),
            volumes: Volumes::read(pod.volumes)?,
            resource_claims,
        })
    }
}

/// A pod whose spec has not been finished or shared yet.
#[derive(Debug)]
pub struct PodDraft {
    /// The pod, whose spec and owner are not set yet.
    pub pod: Pod,
    pub owner: Option<Owner>,
    pub draft: PodSpecDraft,
}

impl PodDraft {
    pub fn finish(
        self,
        admit: impl FnOnce(PodSpecDraft) -> PodSpec,
        specs: &mut Interner<PodSpec>,
        owners: &mut Interner<Owner>,
    ) -> Arc<Pod> {
        let spec = specs.share(admit(self.draft));
        let owner = self.owner.map(|owner| owners.share(owner));
        Arc::new(Pod {
            spec,
            owner,
            ..self.pod
        })
    }
}

pub fn pod(mut source: ObjectReader) -> Result<Converted> {
    let core::Pod {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let mut spec = required("spec", spec)?;
    let status = status.unwrap_or_default();
    let condition = |kind: &str| {
        status
            .conditions
            .iter()
            .flatten()
            .find(|condition| condition.type_ == kind)
    };
    let mut pod = Pod {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        uid: metadata.uid.clone().unwrap_or_default(),
        node_name: non_empty(spec.node_name.take()),
        phase: phase(status.phase.as_deref()),
        ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
        unschedulable: condition("PodScheduled").is_some_and(|scheduled| {
            scheduled.status == "False" && scheduled.reason.as_deref() == Some("Unschedulable")
        }),
        nominated_node: non_empty(status.nominated_node_name.clone()),
        created: fields::time(metadata.creation_timestamp.as_ref()).unwrap_or_default(),
        started: fields::time(status.start_time.as_ref()),
        deleted: fields::time(metadata.deletion_timestamp.as_ref()),
        ..Pod::default()
    };
    pod.needs_scheduler = pod.node_name.is_none() && !is_bindable_pod(source.object);
    let owner = fields::owner(&metadata);
    let mut draft = PodSpecDraft::read(metadata, spec, Some(&status)).under("spec")?;
    pod.never_preempts = draft.never_preempts == Some(true);
    pod.volume_claims = draft.volumes.claims_of(source.name);
    pod.inline_disks = std::mem::take(&mut draft.volumes.inline_disks);
    pod.resource_claims = std::mem::take(&mut draft.resource_claims);
    if pod.node_name.is_some()
        && owner
            .as_ref()
            .is_some_and(|owner| owner.kind == "DaemonSet")
    {
        // The DaemonSet controller pins each pod to one node by affinity. Once the pod is bound,
        // that term only keeps the pods from sharing one spec.
        draft
            .spec
            .node_terms
            .retain(|term| !term.0.iter().all(|rule| keys::names_node(&rule.key)));
    }
    Ok(Converted::Pod(Box::new(PodDraft { pod, owner, draft })))
}

fn phase(phase: Option<&str>) -> Phase {
    match phase {
        Some("Running" | "Unknown") => Phase::Running,
        Some("Succeeded") => Phase::Succeeded,
        Some("Failed") => Phase::Failed,
        _ => Phase::Pending,
    }
}

fn node_selector(labels: Option<Labels>, os: Option<core::PodOS>) -> Selector {
    let mut selector = selector::node_labels(labels);
    add_new(
        &mut selector.0,
        os.map(|os| Requirement::equals(keys::OS, &os.name))
            .as_slice(),
    );
    selector
}

/// On the host's network, every port of a container is a host port.
fn host_ports(pod: &core::PodSpec) -> Result<Vec<HostPort>> {
    let sidecars = pod
        .init_containers
        .iter()
        .flatten()
        .filter(|container| is_sidecar(container));
    let mut taken = Vec::new();
    for port in sidecars
        .chain(&pod.containers)
        .flat_map(|container| container.ports.iter().flatten())
    {
        let implied = (pod.host_network == Some(true)).then_some(port.container_port);
        let Some(number) = port.host_port.filter(|number| *number != 0).or(implied) else {
            continue;
        };
        let address = port
            .host_ip
            .as_ref()
            .and_then(|address| address.parse::<std::net::IpAddr>().ok());
        let port = HostPort {
            protocol: non_empty(port.protocol.clone()).unwrap_or_else(|| "TCP".to_owned()),
            port: u16::try_from(number)
                .or_else(|_| fail("containers", format_args!("{number} is not a port")))?,
            address: address.filter(|address| !address.is_unspecified()),
        };
        add_new(&mut taken, &[port]);
    }
    Ok(taken)
}

fn do_not_disrupt(annotations: &Labels) -> DoNotDisrupt {
    match annotations.get(keys::DO_NOT_DISRUPT).map(String::as_str) {
        Some("true") => DoNotDisrupt::Always,
        text => text
            .and_then(|text| parse_duration(text).ok())
            .filter(SignedDuration::is_positive)
            .map_or(DoNotDisrupt::None, DoNotDisrupt::For),
    }
}

/// Returns the grace period, capped so that adding it to a time cannot overflow.
fn grace(seconds: Option<i64>) -> SignedDuration {
    SignedDuration::from_secs(
        seconds
            .unwrap_or(DEFAULT_GRACE_SECONDS)
            .clamp(0, i32::MAX.into()),
    )
}

fn deletion_cost(annotations: &Labels) -> i32 {
    annotations
        .get("controller.kubernetes.io/pod-deletion-cost")
        .and_then(|cost| cost.parse().ok())
        .unwrap_or(0)
}
