//! Converts the kinds of dynamic resource allocation. They are read as JSON, since their fields move
//! between API versions, and a request with a field that is not known here must not be planned.

use std::collections::BTreeMap;

use joiner_apimachinery::json::{entries, is_deleting, items, text};
use joiner_model::{
    Accelerator, DeviceCount, DeviceProblem, DeviceRequest, Object, PodResourceClaim, Requirement,
    ResourceClaim, ResourceSlice, keys,
};
use k8s_openapi::api::core::v1 as core;
use serde_json::Value;

use super::{Converted, ObjectReader};

/// The fields of a request that are either planned for, or cannot keep it from being allocated.
const KNOWN_FIELDS: [&str; 6] = [
    "allocationMode",
    "count",
    "deviceClassName",
    "name",
    "selectors",
    "tolerations",
];

/// Returns a pod's `spec.resourceClaims`, with the names of the claims that its templates have made.
pub fn of_pod(
    claims: Option<Vec<core::PodResourceClaim>>,
    status: Option<&core::PodStatus>,
) -> Vec<PodResourceClaim> {
    let made = |name: &str| {
        let mut statuses = status?.resource_claim_statuses.iter().flatten();
        statuses
            .find(|it| it.name == name)?
            .resource_claim_name
            .clone()
    };
    let convert = |entry: core::PodResourceClaim| PodResourceClaim {
        claim: entry.resource_claim_name.or_else(|| made(&entry.name)),
        template: entry.resource_claim_template_name,
    };
    claims.into_iter().flatten().map(convert).collect()
}

pub fn claim(source: &ObjectReader) -> Converted {
    let allocation = &source.object["status"]["allocation"];
    let allocated = allocation.is_object().then(|| {
        let mut counts = BTreeMap::new();
        // A device that is held for administrative access stays free for other claims.
        items(&allocation["devices"]["results"])
            .filter(|result| result["adminAccess"] != true)
            .filter_map(|result| Accelerator::of_driver(text(&result["driver"])))
            .for_each(|accelerator| *counts.entry(accelerator).or_default() += 1);
        counts
    });
    let request = if is_deleting(source.object) {
        Err(DeviceProblem::Deleting)
    } else {
        request(&source.object["spec"]).map_err(DeviceProblem::NotPlanned)
    };
    Converted::Plain(Object::ResourceClaim {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        claim: ResourceClaim { request, allocated },
    })
}

pub fn template(source: &ObjectReader) -> Converted {
    Converted::Plain(Object::ResourceClaimTemplate {
        namespace: source.namespace.to_owned(),
        name: source.name.to_owned(),
        claim: ResourceClaim {
            request: request(&source.object["spec"]["spec"]).map_err(DeviceProblem::NotPlanned),
            allocated: None,
        },
    })
}

/// Reads a claim's spec. `Err` says what in it is not planned for.
fn request(spec: &Value) -> Result<DeviceRequest, String> {
    let devices = &spec["devices"];
    if items(&devices["constraints"]).next().is_some() {
        return Err("has constraints".to_owned());
    }
    let mut all = DeviceRequest::default();
    for request in items(&devices["requests"]) {
        // Before v1beta2, the fields of `exactly` were in the request itself.
        let request = request.get("exactly").unwrap_or(request);
        let is_unknown = |(name, value): &(&String, &Value)| {
            !(KNOWN_FIELDS.contains(&name.as_str()) || value.is_null() || **value == false)
        };
        if let Some((name, _)) = entries(request).find(is_unknown) {
            return Err(format!("sets {name}"));
        }
        let class = text(&request["deviceClassName"]);
        let accelerator =
            Accelerator::of_driver(class).ok_or_else(|| format!("asks for class {class:?}"))?;
        let count = match (text(&request["allocationMode"]), &request["count"]) {
            ("All", _) => DeviceCount::All,
            ("" | "ExactCount", Value::Null) => DeviceCount::Exactly(1),
            ("" | "ExactCount", count) => (count.as_u64())
                .and_then(|count| u32::try_from(count.max(1)).ok())
                .map(DeviceCount::Exactly)
                .ok_or_else(|| format!("has the count {count}"))?,
            (mode, _) => return Err(format!("has the allocationMode {mode}")),
        };
        all.counts.push((accelerator, count));
        for selector in items(&request["selectors"]) {
            let instance_type = selected_instance_type(text(&selector["cel"]["expression"]))
                .filter(|_| accelerator == Accelerator::Neuron)
                .ok_or("selects devices by a CEL expression")?;
            (all.node_selector.0).push(Requirement::equals(keys::INSTANCE_TYPE, &instance_type));
        }
    }
    Ok(all)
}

/// Reads the one selector that is understood, which AWS's examples for Neuron all have.
fn selected_instance_type(expression: &str) -> Option<String> {
    let plain = expression
        .replace(char::is_whitespace, "")
        .replace('"', "'");
    let name = plain
        .strip_prefix("device.attributes['neuron.aws.com'].instanceType=='")?
        .strip_suffix('\'')?;
    (!name.contains('\'')).then(|| name.to_owned())
}

pub fn slice(source: &ObjectReader) -> Converted {
    let spec = &source.object["spec"];
    let Some(accelerator) = Accelerator::of_driver(text(&spec["driver"])) else {
        return Converted::Skipped;
    };
    let is_usable = |device: &&Value| {
        let device = device.get("basic").unwrap_or(device);
        // NVIDIA's driver also lists MIG partitions, under another type.
        let is_part = accelerator == Accelerator::NvidiaGpu
            && !matches!(text(&device["attributes"]["type"]["string"]), "" | "gpu");
        !is_part && items(&device["taints"]).all(|taint| taint["effect"] == "None")
    };
    let usable = items(&spec["devices"]).filter(is_usable).count();
    Converted::Plain(Object::ResourceSlice {
        name: source.name.to_owned(),
        slice: ResourceSlice {
            accelerator,
            node_name: text(&spec["nodeName"]).to_owned(),
            devices: u32::try_from(usable).unwrap_or(u32::MAX),
        },
    })
}

pub fn class(source: &ObjectReader) -> Converted {
    Converted::Plain(Object::DeviceClass {
        name: source.name.to_owned(),
    })
}
