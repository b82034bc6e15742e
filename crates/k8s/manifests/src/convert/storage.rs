//! Converts PersistentVolumes and their claims, inline disks, StorageClasses and the CSI kinds.

use std::sync::Arc;

use joiner_model::quantity::{self, QuantityError};
use joiner_model::{
    AccessMode, CsiDriver, InlineDisk, NO_PROVISIONER, Object, Operator, Requirement, Selector,
    StorageCapacity, StorageClass, Volume, VolumeAttachment, VolumeClaim, VolumeDetails,
    VolumeRequest, VolumeTraits, keys,
};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::bindable::{is_bindable_claim, is_bindable_volume};
use super::fields::{either, non_empty, owner, required, variant, with_placeholder_hint};
use super::{Converted, ObjectReader, selector};
use crate::admission::add_new;
use crate::problem::{Result, Under, each, fail};

const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    metadata.annotations.as_ref()?.get(key)
}

/// Reads a size. Drivers report a huge one to mean that there is no limit.
fn bytes(field: &str, size: Option<&Quantity>) -> Result<i64> {
    match size.map_or(Ok(0), |size| quantity::parse("storage", &size.0)) {
        Err(QuantityError::TooLarge(_)) => Ok(i64::MAX),
        parsed => parsed.or_else(|error| fail(field, with_placeholder_hint(error.to_string()))),
    }
}

fn access_modes(modes: Option<Vec<String>>) -> Result<Vec<AccessMode>> {
    each("accessModes", modes, |mode| variant("", &mode))
}

/// Reads a claim, or a template for one. Its class is as written: an empty name asks for no class,
/// and an absent one for the default.
pub fn claim_spec(
    metadata: &ObjectMeta,
    spec: core::PersistentVolumeClaimSpec,
) -> Result<VolumeClaim> {
    let requests = spec
        .resources
        .and_then(|it| it.requests)
        .unwrap_or_default();
    let request = VolumeRequest {
        traits: VolumeTraits {
            bytes: bytes("spec.resources.requests.storage", requests.get("storage"))?,
            access_modes: access_modes(spec.access_modes).under("spec")?,
            block: spec.volume_mode.as_deref() == Some("Block"),
            attributes_class: non_empty(spec.volume_attributes_class_name),
        },
        selector: selector::label_selector(
            "spec.selector",
            Some(spec.selector.unwrap_or_default()),
        )?,
    };
    Ok(VolumeClaim {
        class_name: (annotation(metadata, CLASS_ANNOTATION).cloned()).or(spec.storage_class_name),
        volume_name: non_empty(spec.volume_name),
        request: Arc::new(request),
        ..VolumeClaim::default()
    })
}

pub fn claim(mut source: ObjectReader) -> Result<Converted> {
    let core::PersistentVolumeClaim {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let written = claim_spec(&metadata, spec.unwrap_or_default())?;
    let phase = status.and_then(|status| status.phase);
    // A manifest's claim has yet to meet the volume controller, so it is taken at its word.
    let is_judged = source.is_stored() || phase.as_deref() == Some("Pending");
    let claim = VolumeClaim {
        // A manifest's empty name is kept, so that the default class is not put in its place.
        class_name: (written.class_name).filter(|name| !(source.is_stored() && name.is_empty())),
        selected_node: annotation(&metadata, "volume.kubernetes.io/selected-node").cloned(),
        owner_pod: owner(&metadata)
            .filter(|it| it.kind == "Pod")
            .map(|pod| pod.name),
        unconfirmed: is_judged
            && written.volume_name.is_some()
            && annotation(&metadata, "pv.kubernetes.io/bind-completed").is_none(),
        lost: phase.as_deref() == Some("Lost"),
        deleting: metadata.deletion_timestamp.is_some(),
        needs_scheduler: !is_bindable_claim(source.object),
        ..written
    };
    Ok(Converted::Plain(Object::VolumeClaim {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        claim,
    }))
}

pub fn volume(mut source: ObjectReader) -> Result<Converted> {
    let core::PersistentVolume {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = required("spec", spec)?;
    let class_name = (annotation(&metadata, CLASS_ANNOTATION).cloned()).or(spec.storage_class_name);
    let labels = metadata.labels.unwrap_or_default();
    let mut node_terms =
        selector::node_terms(spec.node_affinity.and_then(|affinity| affinity.required))
            .under("spec.nodeAffinity.required")?;
    // Volumes older than node affinity say where they are with labels, which hold on top of it.
    for (key, values) in &labels {
        let key = keys::canonical(key);
        if matches!(key, keys::ZONE | keys::REGION) {
            let rule = [Requirement::new(key, Operator::In, values.split("__"))];
            node_terms.resize(node_terms.len().max(1), Selector::default());
            node_terms
                .iter_mut()
                .for_each(|term| add_new(&mut term.0, &rule));
        }
    }
    let traits = VolumeTraits {
        bytes: bytes(
            "spec.capacity.storage",
            spec.capacity.unwrap_or_default().get("storage"),
        )?,
        access_modes: access_modes(spec.access_modes).under("spec")?,
        block: spec.volume_mode.as_deref() == Some("Block"),
        attributes_class: non_empty(spec.volume_attributes_class_name),
    };
    let in_tree = spec
        .aws_elastic_block_store
        .map(|_| keys::EBS_DRIVER.to_owned());
    let phase = status.and_then(|status| status.phase);
    let volume = Volume {
        driver: spec.csi.map(|csi| csi.driver).or(in_tree),
        node_terms,
        details: Arc::new(VolumeDetails {
            class_name: class_name.unwrap_or_default(),
            labels,
            traits,
        }),
        claim: spec.claim_ref.map(|claim| {
            let [namespace, name] = [claim.namespace, claim.name].map(Option::unwrap_or_default);
            format!("{namespace}/{name}")
        }),
        spent: matches!(phase.as_deref(), Some("Released" | "Failed")),
        deleting: metadata.deletion_timestamp.is_some(),
        needs_scheduler: !is_bindable_volume(source.object),
    };
    Ok(Converted::Plain(Object::Volume {
        name: source.name.to_owned(),
        volume,
    }))
}

/// Returns what a pod's volume conflicts by, if it is a disk that kube-scheduler checks for
/// conflicts. A Ceph image has one entry for each monitor, since one in common is a conflict.
pub fn inline_disks(volume: &core::Volume) -> Vec<InlineDisk> {
    let disk = |id, read_only: Option<bool>| InlineDisk {
        id,
        read_only: read_only == Some(true),
        driver: None,
    };
    let ebs = volume.aws_elastic_block_store.iter().map(|it| InlineDisk {
        driver: Some(keys::EBS_DRIVER),
        ..disk(format!("EBS volume {}", it.volume_id), None)
    });
    let gce = (volume.gce_persistent_disk.iter())
        .map(|it| disk(format!("GCE disk {}", it.pd_name), it.read_only));
    let iscsi =
        (volume.iscsi.iter()).map(|it| disk(format!("iSCSI target {}", it.iqn), it.read_only));
    let rbd = volume.rbd.iter().flat_map(|it| {
        let pool = it.pool.as_deref().unwrap_or("rbd");
        let id = move |monitor| format!("RBD image {pool}/{} at {monitor}", it.image);
        it.monitors
            .iter()
            .map(move |monitor| disk(id(monitor), it.read_only))
    });
    ebs.chain(gce).chain(iscsi).chain(rbd).collect()
}

pub fn csi_driver(mut source: ObjectReader) -> Result<Converted> {
    let storage::CSIDriver { spec, .. } = source.parse()?;
    Ok(Converted::Plain(Object::CsiDriver {
        name: source.name.to_owned(),
        driver: CsiDriver {
            attaches: spec.attach_required != Some(false),
            reports_capacity: spec.storage_capacity == Some(true),
        },
    }))
}

pub fn capacity(mut source: ObjectReader) -> Result<Converted> {
    let reported: storage::CSIStorageCapacity = source.parse()?;
    let mut nodes = selector::label_selector("nodeTopology", reported.node_topology)?;
    for rule in &mut nodes.0 {
        rule.key = keys::canonical(&rule.key).to_owned();
    }
    let largest_volume = match &reported.maximum_volume_size {
        Some(size) => bytes("maximumVolumeSize", Some(size))?,
        None => bytes("capacity", reported.capacity.as_ref())?,
    };
    Ok(Converted::Plain(Object::StorageCapacity {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        capacity: StorageCapacity {
            class_name: reported.storage_class_name,
            nodes,
            largest_volume,
        },
    }))
}

pub fn class(mut source: ObjectReader) -> Result<Converted> {
    let storage::StorageClass {
        metadata,
        provisioner,
        allowed_topologies,
        volume_binding_mode,
        ..
    } = source.parse()?;
    let term = |term: core::TopologySelectorTerm| {
        let expressions = term.match_label_expressions.into_iter().flatten();
        Selector(
            expressions
                .map(|it| Requirement::new(keys::canonical(&it.key), Operator::In, it.values))
                .collect(),
        )
    };
    let driver = if provisioner == "kubernetes.io/aws-ebs" {
        keys::EBS_DRIVER.to_owned()
    } else {
        provisioner
    };
    // Only provisioning heeds `allowedTopologies`.
    let allowed_topologies = allowed_topologies.filter(|_| driver != NO_PROVISIONER);
    let mode = volume_binding_mode.as_deref().unwrap_or("Immediate");
    let class = StorageClass {
        volume: Volume {
            driver: Some(driver),
            node_terms: allowed_topologies.into_iter().flatten().map(term).collect(),
            ..Volume::default()
        },
        waits_for_consumer: either(
            "volumeBindingMode",
            mode,
            "WaitForFirstConsumer",
            "Immediate",
        )?,
    };
    let is_default = metadata.annotations.iter().flatten().any(|(key, value)| {
        key.starts_with("storageclass.")
            && key.ends_with("kubernetes.io/is-default-class")
            && value == "true"
    });
    let object = Object::StorageClass {
        name: source.name.to_owned(),
        class,
    };
    Ok(if is_default {
        Converted::DefaultStorageClass(object)
    } else {
        Converted::Plain(object)
    })
}

pub fn csi_node(mut source: ObjectReader) -> Result<Converted> {
    let storage::CSINode { spec, .. } = source.parse()?;
    let limit = |driver: storage::CSINodeDriver| {
        Some((driver.name, driver.allocatable?.count?.try_into().ok()?))
    };
    let limits = spec.drivers.into_iter().filter_map(limit).collect();
    Ok(Converted::Plain(Object::CsiNode {
        name: source.name.to_owned(),
        limits,
    }))
}

pub fn attachment(mut source: ObjectReader) -> Result<Converted> {
    let storage::VolumeAttachment { spec, .. } = source.parse()?;
    Ok(Converted::Plain(Object::VolumeAttachment(
        VolumeAttachment {
            name: source.name.to_owned(),
            node_name: spec.node_name,
            volume_name: spec.source.persistent_volume_name,
        },
    )))
}
