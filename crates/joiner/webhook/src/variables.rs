//! Checks an Instrumentation's variables as the API server will check them in a pod. One bad
//! variable gets the whole pod refused.

use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource};

const POD_FIELDS: [&str; 9] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
const MAX_NAME_BYTES: usize = 253;
const ONE_SOURCE: &str = "needs either a value or one source in valueFrom";

/// Returns the first fault among the variables. It never quotes a value, which may be a secret.
pub fn check(field: &str, env: &[EnvVar]) -> Result<(), String> {
    let first = env
        .iter()
        .enumerate()
        .find_map(|(at, variable)| Some((at, &variable.name, fault(variable)?)));
    first.map_or(Ok(()), |(at, name, fault)| {
        Err(format!("{field}[{at}]: {name:?} {fault}"))
    })
}

fn fault(
    EnvVar {
        name,
        value,
        value_from,
    }: &EnvVar,
) -> Option<&'static str> {
    if !name.starts_with("OTEL_") && !name.starts_with("SPLUNK_") {
        return Some("does not start with OTEL_ or SPLUNK_");
    }
    if !is_key(name) {
        return Some("is not the name of a variable");
    }
    let source = value_from.as_ref()?;
    if value.as_ref().is_some_and(|value| !value.is_empty()) {
        Some(ONE_SOURCE)
    } else {
        source_fault(source)
    }
}

fn source_fault(source: &EnvVarSource) -> Option<&'static str> {
    let entry = |name, key| {
        (!is_object_name(name) || !is_key(key)).then_some("needs a valid name and key in valueFrom")
    };
    match (
        &source.field_ref,
        &source.resource_field_ref,
        &source.config_map_key_ref,
        &source.secret_key_ref,
    ) {
        (Some(field), None, None, None) => {
            let is_v1 = matches!(field.api_version.as_deref(), None | Some("" | "v1"));
            (!is_v1 || !is_pod_field(&field.field_path))
                .then_some("has a fieldRef that pods do not offer")
        }
        (None, Some(amount), None, None) => (!is_amount(&amount.resource))
            .then_some("has a resourceFieldRef that is not like limits.cpu"),
        (None, None, Some(map), None) => entry(&map.name, &map.key),
        (None, None, None, Some(secret)) => entry(&secret.name, &secret.key),
        _ => Some(ONE_SOURCE),
    }
}

fn is_key(text: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_legal)
}

fn is_word(text: &str) -> bool {
    let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
    is_key(text) && text.starts_with(is_alphanumeric) && text.ends_with(is_alphanumeric)
}

fn is_object_name(text: &str) -> bool {
    is_key(text)
        && text.split('.').all(is_word)
        && !text
            .bytes()
            .any(|byte| byte == b'_' || byte.is_ascii_uppercase())
}

fn is_pod_field(path: &str) -> bool {
    let subscript = |map| {
        path.strip_prefix(map)?
            .strip_prefix("['")?
            .strip_suffix("']")
    };
    match ["metadata.labels", "metadata.annotations"]
        .into_iter()
        .find_map(subscript)
    {
        Some(key) => key.splitn(2, '/').all(is_word),
        None => POD_FIELDS.contains(&path),
    }
}

fn is_amount(resource: &str) -> bool {
    let name = resource
        .strip_prefix("limits.")
        .or_else(|| resource.strip_prefix("requests."));
    name.is_some_and(|name| {
        matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-")
    })
}
