//! Which objects of a file are read, which are passed over, and which are too old.

use serde_json::Value;

use crate::convert::Identity;
use crate::problem::{Result, fail, has_placeholder, suggestion};
use crate::resource::{KARPENTER, KARPENTER_AWS};
use crate::{Problem, Resource};

/// Besides the one that the controller watches.
const OLDER_VERSIONS: [(&str, &str); 7] = [
    ("NodePool", "v1beta1"),
    ("NodeClaim", "v1beta1"),
    ("EC2NodeClass", "v1beta1"),
    ("CapacityBuffer", "v1alpha1"),
    ("HorizontalPodAutoscaler", "v1"),
    ("HorizontalPodAutoscaler", "v2beta1"),
    ("HorizontalPodAutoscaler", "v2beta2"),
];

const RENAMED_KINDS: [(&str, &str); 3] =
    [("Provisioner", "NodePool"), ("AWSNodeTemplate", "EC2NodeClass"), ("Machine", "NodeClaim")];

pub enum Verdict {
    Read(&'static Resource),
    /// Of a kind that has no bearing on nodes, with a warning if it looks as though it should.
    Skip(Option<Problem>),
    /// Such as the values file of a chart.
    NoObject,
}

pub fn judge(object: &Value) -> Result<Verdict> {
    let (api_version, kind) = match (object["apiVersion"].as_str(), object["kind"].as_str()) {
        (Some(api_version), Some(kind)) => (api_version, kind),
        (None, Some(kind)) if Resource::named(kind).is_some() => return fail("apiVersion", "is missing"),
        (Some(_), None) if object["metadata"].is_object() => return fail("kind", "is missing"),
        _ => return Ok(Verdict::NoObject),
    };
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let is_karpenters = [KARPENTER, KARPENTER_AWS].contains(&group);
    if let Some((_, now)) = RENAMED_KINDS.iter().find(|(old, _)| is_karpenters && *old == kind) {
        return fail(
            "apiVersion",
            format_args!("{api_version} is too old to be read; convert this {kind} to a v1 {now}"),
        );
    }
    // A custom resource may share a name with one of Kubernetes' own kinds.
    let is_meant = |resource: &&Resource| resource.group == group || is_karpenters || !group.contains('.');
    match Resource::named(kind).filter(is_meant) {
        Some(it) if it.group == group && (it.version == version || OLDER_VERSIONS.contains(&(kind, version))) => {
            Ok(Verdict::Read(it))
        }
        Some(it) => {
            fail("apiVersion", format_args!("{api_version} is not read for this kind; use {}", it.api_version()))
        }
        None if is_karpenters || makes_pods(object) || group == "apps" && kind != "ControllerRevision" => {
            let hint = suggestion(kind, Resource::all().map(|resource| resource.kind).filter(|known| *known != kind));
            Ok(Verdict::Skip(Some(Problem::at(
                "kind",
                format_args!("this kind is not read, so the plan leaves it out{hint}"),
            ))))
        }
        None => Ok(Verdict::Skip(None)),
    }
}

/// The pods of a stored object speak for themselves.
fn makes_pods(object: &Value) -> bool {
    let spec = &object["spec"];
    object["metadata"]["uid"].is_null()
        && [spec, &spec["template"]["spec"], &spec["jobTemplate"]["spec"]["template"]["spec"]]
            .iter()
            .any(|spec| spec["containers"].is_array())
}

/// Whether it is a NodePool of any version, so that no default pool should stand in for it.
pub fn is_pool(object: &Value) -> bool {
    matches!(object["kind"].as_str(), Some("NodePool" | "Provisioner"))
}

/// A name that Kubernetes would refuse is planned as it is, but may not be the one that other objects refer to.
pub fn odd_names(identity: &Identity) -> Vec<Problem> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let is_plain = |name: &str| name.bytes().all(is_allowed) && name.trim_matches(['-', '.']) == name;
    let names = [("metadata.namespace", &identity.namespace), ("metadata.name", &identity.name)];
    let odd = names.into_iter().filter(|(_, name)| !is_plain(name));
    odd.map(|(field, name)| {
        let cause = if has_placeholder(name) { "holds a placeholder" } else { "is not a name that Kubernetes allows" };
        Problem::at(field, format_args!("{name:?} {cause}"))
    })
    .collect()
}
