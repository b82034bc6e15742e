//! Decides by kind and version whether an object is read, skipped, or refused as too old.

use serde_json::Value;

use crate::convert::ObjectId;
use crate::problem::{Result, fail, has_placeholder, suggestion};
use crate::resource::{DEVICES, KARPENTER, KARPENTER_AWS};
use crate::{InputProblem, Resource};

/// The versions that are read besides the one that the controller watches.
const OLDER_VERSIONS: [(&str, &str); 9] = [
    ("CSIDriver", "v1beta1"),
    ("CSIStorageCapacity", "v1beta1"),
    ("NodePool", "v1beta1"),
    ("NodeClaim", "v1beta1"),
    ("EC2NodeClass", "v1beta1"),
    ("CapacityBuffer", "v1alpha1"),
    ("HorizontalPodAutoscaler", "v1"),
    ("HorizontalPodAutoscaler", "v2beta1"),
    ("HorizontalPodAutoscaler", "v2beta2"),
];

const RENAMED_KINDS: [(&str, &str); 3] = [
    ("Provisioner", "NodePool"),
    ("AWSNodeTemplate", "EC2NodeClass"),
    ("Machine", "NodeClaim"),
];

/// What is to be done with a document.
pub enum Handling {
    Read(&'static Resource),
    /// The kind is not read. It has a warning if it looks as though it affects nodes.
    Skip(Option<InputProblem>),
    /// The document is not a Kubernetes object; it may be the values file of a chart.
    NoObject,
}

pub fn classify(object: &Value) -> Result<Handling> {
    let (api_version, kind) = match (object["apiVersion"].as_str(), object["kind"].as_str()) {
        (Some(api_version), Some(kind)) => (api_version, kind),
        (None, Some(kind)) if Resource::named(kind).is_some() => {
            return fail("apiVersion", "is missing");
        }
        (Some(_), None) if object["metadata"].is_object() => return fail("kind", "is missing"),
        _ => return Ok(Handling::NoObject),
    };
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let is_karpenters = [KARPENTER, KARPENTER_AWS].contains(&group);
    if let Some((_, now)) = RENAMED_KINDS
        .iter()
        .find(|(old, _)| is_karpenters && *old == kind)
    {
        return fail(
            "apiVersion",
            format_args!("{api_version} is too old to be read; convert this {kind} to a v1 {now}"),
        );
    }
    // A custom resource may share a name with one of Kubernetes' own kinds.
    let is_meant =
        |resource: &&Resource| resource.group == group || is_karpenters || !group.contains('.');
    match Resource::named(kind).filter(is_meant) {
        // Their converters read every version.
        Some(it) if it.group == DEVICES && group == DEVICES => Ok(Handling::Read(it)),
        Some(it)
            if it.group == group
                && (it.version == version || OLDER_VERSIONS.contains(&(kind, version))) =>
        {
            Ok(Handling::Read(it))
        }
        Some(it) => fail(
            "apiVersion",
            format_args!(
                "{api_version} is not read for this kind; use {}",
                it.api_version()
            ),
        ),
        None if is_karpenters
            || makes_pods(object)
            || group == "apps" && kind != "ControllerRevision" =>
        {
            let hint = suggestion(
                kind,
                Resource::all()
                    .map(|resource| resource.kind)
                    .filter(|known| *known != kind),
            );
            Ok(Handling::Skip(Some(InputProblem::at(
                "kind",
                format_args!("this kind is not read, so the plan leaves it out{hint}"),
            ))))
        }
        None => Ok(Handling::Skip(None)),
    }
}

/// Says whether an object would make pods that the plan lacks. The pods of a stored object exist
/// already.
fn makes_pods(object: &Value) -> bool {
    let spec = &object["spec"];
    object["metadata"]["uid"].is_null()
        && [
            spec,
            &spec["template"]["spec"],
            &spec["jobTemplate"]["spec"]["template"]["spec"],
        ]
        .iter()
        .any(|spec| spec["containers"].is_array())
}

/// Says whether the object is a NodePool of any version. No default pool is assumed in place of one
/// that is refused.
pub fn is_pool(object: &Value) -> bool {
    matches!(object["kind"].as_str(), Some("NodePool" | "Provisioner"))
}

/// Warns of names that Kubernetes would refuse. Such an object is still planned, but other objects
/// may refer to it by another name.
pub fn invalid_names(identity: &ObjectId) -> Vec<InputProblem> {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let is_plain =
        |name: &str| name.bytes().all(is_allowed) && name.trim_matches(['-', '.']) == name;
    let names = [
        ("metadata.namespace", &identity.namespace),
        ("metadata.name", &identity.name),
    ];
    let odd = names.into_iter().filter(|(_, name)| !is_plain(name));
    odd.map(|(field, name)| {
        let cause = if has_placeholder(name) {
            "holds a placeholder"
        } else {
            "is not a name that Kubernetes allows"
        };
        InputProblem::at(field, format_args!("{name:?} {cause}"))
    })
    .collect()
}
