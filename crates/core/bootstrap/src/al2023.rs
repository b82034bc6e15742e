//! User data for Amazon Linux 2023: the user's parts, then a NodeConfig. nodeadm merges NodeConfigs
//! in order, so Joiner's settings win.

use serde_json::{Value, json};

use crate::mime::{self, MimePart};
use crate::{Error, UserDataInputs};

pub fn write(inputs: &UserDataInputs) -> Result<String, Error> {
    let mut parts = custom_parts(&inputs.custom)?;
    // nodeadm reads YAML 1.1, in which an unquoted `no`, `0644` or `1_000` is not a string.
    let options = serde_saphyr::ser_options! { quote_all: true };
    let yaml = serde_saphyr::to_string_with_options(&node_config(inputs)?, options)
        .expect("JSON is valid YAML");
    parts.push(MimePart::new(mime::NODE_CONFIG, &yaml));
    Ok(inputs.archive(parts))
}

fn custom_parts(text: &str) -> Result<Vec<MimePart>, Error> {
    let start = text.trim_start();
    let is_other =
        mime::is_archive(text) || start.starts_with("#!") || start.starts_with("#cloud-");
    let names_api = text.contains("node.eks.aws/");
    if is_other || !names_api {
        return mime::custom_parts(text);
    }
    // nodeadm reads only the first document of a part, so each document gets a part of its own.
    match serde_saphyr::from_multiple::<Value>(text) {
        Ok(documents) if documents.len() > 1 => Ok(documents
            .iter()
            .map(|document| MimePart::new(mime::NODE_CONFIG, &format!("{document:#}\n")))
            .collect()),
        Ok(_) => Ok(vec![MimePart::new(mime::NODE_CONFIG, text)]),
        Err(error) => {
            let place = error
                .location()
                .map(|place| format!(" at line {}", place.line()))
                .unwrap_or_default();
            Err(Error::Unreadable(format!(
                "looks like a NodeConfig, but is not valid YAML{place}"
            )))
        }
    }
}

fn node_config(inputs: &UserDataInputs) -> Result<Value, Error> {
    let cidr = inputs
        .cluster
        .service_cidr
        .as_ref()
        .ok_or(Error::Unknown("service range"))?;
    let mut spec = json!({
        "cluster": {
            "name": inputs.cluster.name,
            "apiServerEndpoint": inputs.cluster.endpoint,
            "cidr": cidr,
        },
        "kubelet": {"config": inputs.kubelet.config, "flags": [inputs.kubelet.label_flag()]},
    });
    spec["kubelet"]["config"]["registerWithTaints"] = json!(inputs.kubelet.taints);
    if let Some(bundle) = &inputs.cluster.ca_bundle {
        spec["cluster"]["certificateAuthority"] = json!(bundle);
    }
    if inputs.wants_raid() {
        spec["instance"] = json!({"localStorage": {"strategy": "RAID0"}});
    }
    let mut config =
        json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec});
    config.sort_all_objects();
    Ok(config)
}
