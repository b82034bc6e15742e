//! Converts EC2NodeClasses. An EKS Auto Mode NodeClass becomes the EC2NodeClass that comes nearest.

use std::sync::Arc;

use joiner_model::{
    ImageFamily, Kubelet, NodeClass, NodeClassSpec, NodeClassStatus, Object, SelectorTerm,
    VolumeSize, keys,
};
use serde_json::Value;

use super::fields::{self, read};
use super::{Converted, ObjectReader};
use crate::problem::{Result, Under, fail};
use crate::schema;

pub fn class(mut source: ObjectReader) -> Result<Converted> {
    let mut object = source.object.clone();
    let written_kubelet = object
        .get_mut("spec")
        .and_then(Value::as_object_mut)
        .and_then(|spec| spec.remove("kubelet"));
    let schema::Manifest::<NodeClassSpec, NodeClassStatus> {
        metadata,
        mut spec,
        status,
        ..
    } = source.parse_from(&object)?;
    let conditions =
        read(&object["status"]["conditions"], &mut |_| {}).under("status.conditions")?;
    let status = NodeClassStatus {
        conditions: fields::conditions(conditions),
        ..status.unwrap_or_default()
    };
    spec.kubelet = written_kubelet
        .map(|it| kubelet(&mut source, "spec.kubelet", it))
        .transpose()?
        .unwrap_or_default();
    check_aliases(&spec.ami_selector_terms)?;
    Ok(Converted::Plain(Object::NodeClass(Arc::new(NodeClass {
        name: source.name.to_owned(),
        deleted: fields::time(metadata.deletion_timestamp.as_ref()),
        finalizer: fields::has_finalizer(&metadata, keys::CLASS_FINALIZER),
        other_finalizers: fields::other_finalizers(&metadata, keys::CLASS_FINALIZER),
        uid: metadata.uid.unwrap_or_default(),
        resource_version: metadata.resource_version.unwrap_or_default(),
        generation: metadata.generation.unwrap_or_default(),
        annotations: fields::annotations(metadata.annotations),
        spec,
        status,
    }))))
}

/// Refuses an alias of an unknown family, which would otherwise be taken for AL2023.
fn check_aliases(terms: &[SelectorTerm]) -> Result<()> {
    for (index, alias) in terms
        .iter()
        .enumerate()
        .filter_map(|(index, term)| Some((index, term.alias.as_ref()?)))
    {
        if alias
            .split_once('@')
            .and_then(|(family, _)| ImageFamily::from_alias(family))
            .is_none()
        {
            let message = format!("expected an alias such as al2023@latest, not {alias:?}");
            return fail(
                format_args!("spec.amiSelectorTerms[{index}].alias"),
                fields::with_placeholder_hint(message),
            );
        }
    }
    Ok(())
}

/// Reads a kubelet block. The API server does not check this block, so unknown keys get a warning
/// even in a stored object.
pub fn kubelet(source: &mut ObjectReader, field: &str, mut kubelet: Value) -> Result<Kubelet> {
    // Quantities may be bare numbers.
    let maps = kubelet
        .as_object_mut()
        .into_iter()
        .flat_map(|block| block.values_mut())
        .filter_map(Value::as_object_mut);
    for number in maps
        .flat_map(|map| map.values_mut())
        .filter(|value| value.is_number())
    {
        *number = number.to_string().into();
    }
    read(&kubelet, &mut |path| {
        source.warn(format_args!("{field}.{path}"), "unknown field, ignored")
    })
    .under(field)
}

pub fn auto_mode_class(source: ObjectReader) -> Result<Converted> {
    let size = &source.object["spec"]["ephemeralStorage"]["size"];
    let size = read(size, &mut |_| {}).under("spec.ephemeralStorage.size")?;
    Ok(Converted::Plain(Object::NodeClass(Arc::new(auto_mode(
        source.name,
        size,
    )))))
}

/// Auto Mode runs Bottlerocket, with 80Gi for pods unless told otherwise, and at most 110 pods.
pub fn auto_mode(name: &str, storage: Option<VolumeSize>) -> NodeClass {
    let mut class = default_node_class(&auto_mode_name(name), ImageFamily::Bottlerocket);
    class.spec.kubelet.max_pods = Some(110);
    class.spec.block_device_mappings = class.disks();
    if let Some(disk) = class
        .spec
        .block_device_mappings
        .last_mut()
        .and_then(|mapping| mapping.ebs.as_mut())
    {
        disk.volume_size = storage.or(Some(VolumeSize(80 << 30)));
    }
    class
}

/// Names the class so that it differs from an EC2NodeClass of the same name.
pub fn auto_mode_name(name: &str) -> String {
    format!("{name}.auto-mode")
}

/// Returns a class with the family's latest AMI and every default.
pub fn default_node_class(name: &str, family: ImageFamily) -> NodeClass {
    let alias = Some(format!("{}@latest", family.as_str().to_lowercase()));
    let spec = NodeClassSpec {
        ami_selector_terms: vec![SelectorTerm {
            alias,
            ..SelectorTerm::default()
        }],
        ..NodeClassSpec::default()
    };
    NodeClass {
        name: name.to_owned(),
        spec,
        ..NodeClass::default()
    }
}
