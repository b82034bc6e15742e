//! Converts PersistentVolumes and their claims, StorageClasses, CSINodes and VolumeAttachments.

use joiner_model::{
    Object, Operator, Requirement, Selector, StorageClass, Volume, VolumeAttachment, VolumeClaim,
    keys,
};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1 as storage;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::bindable::{is_bindable_claim, is_bindable_volume};
use super::fields::{either, non_empty, required};
use super::{Converted, ObjectReader, selector};
use crate::problem::{Result, Under};

/// Returns a claim's storage class as written. An empty name asks for no class, and an absent one
/// for the default.
pub fn class_name(metadata: &ObjectMeta, spec: &core::PersistentVolumeClaimSpec) -> Option<String> {
    let annotated = metadata
        .annotations
        .as_ref()
        .and_then(|all| all.get("volume.beta.kubernetes.io/storage-class"));
    annotated.or(spec.storage_class_name.as_ref()).cloned()
}

pub fn claim(mut source: ObjectReader) -> Result<Converted> {
    let core::PersistentVolumeClaim {
        metadata,
        spec,
        status,
    } = source.parse()?;
    let spec = spec.unwrap_or_default();
    let class_name = class_name(&metadata, &spec);
    let claim = VolumeClaim {
        // A manifest's empty name is kept, so that the default class is not put in its place.
        class_name: if source.is_stored() {
            non_empty(class_name)
        } else {
            class_name
        },
        volume_name: non_empty(spec.volume_name),
        lost: status.is_some_and(|status| status.phase.as_deref() == Some("Lost")),
        deleting: metadata.deletion_timestamp.is_some(),
        needs_scheduler: !is_bindable_claim(source.object),
    };
    Ok(Converted::Plain(Object::VolumeClaim {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        claim,
    }))
}

pub fn volume(mut source: ObjectReader) -> Result<Converted> {
    let core::PersistentVolume { metadata, spec, .. } = source.parse()?;
    let spec = required("spec", spec)?;
    let mut node_terms =
        selector::node_terms(spec.node_affinity.and_then(|affinity| affinity.required))
            .under("spec.nodeAffinity.required")?;
    if spec.local.is_some() || spec.host_path.is_some() {
        // Such a volume goes away with its node, and its pod needs another node all the same.
        // Karpenter ignores the hostname too.
        node_terms
            .iter_mut()
            .for_each(|term| term.0.retain(|rule| rule.key != keys::HOSTNAME));
    }
    if node_terms.is_empty() {
        // Volumes older than node affinity say where they are with a label.
        let zones = metadata
            .labels
            .iter()
            .flatten()
            .find(|(key, _)| keys::canonical(key) == keys::ZONE);
        node_terms.extend(zones.map(|(_, zones)| {
            Selector(vec![Requirement::new(
                keys::ZONE,
                Operator::In,
                zones.split("__"),
            )])
        }));
    }
    let in_tree = spec
        .aws_elastic_block_store
        .map(|_| keys::EBS_DRIVER.to_owned());
    let volume = Volume {
        driver: spec.csi.map(|csi| csi.driver).or(in_tree),
        node_terms,
        needs_scheduler: !is_bindable_volume(source.object),
    };
    Ok(Converted::Plain(Object::Volume {
        name: source.name.to_owned(),
        volume,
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
