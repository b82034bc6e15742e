//! Amazon Linux 2023: the user's parts, then a NodeConfig. nodeadm merges them in order, so ours wins.

use serde_json::{Value, json};

use crate::mime::{self, Part};
use crate::{Error, Job};

pub fn write(job: &Job) -> Result<String, Error> {
    let mut parts = own_parts(&job.own)?;
    // nodeadm reads YAML 1.1, in which a bare `no`, `0644` or `1_000` is not text.
    let options = serde_saphyr::ser_options! { quote_all: true };
    let yaml = serde_saphyr::to_string_with_options(&node_config(job)?, options).expect("JSON is valid YAML");
    parts.push(Part::new(mime::NODE_CONFIG, &yaml));
    Ok(job.archive(parts))
}

fn own_parts(text: &str) -> Result<Vec<Part>, Error> {
    let start = text.trim_start();
    let is_other = mime::is_archive(text) || start.starts_with("#!") || start.starts_with("#cloud-");
    let names_api = text.contains("node.eks.aws/");
    if is_other || !names_api {
        return mime::own_parts(text);
    }
    // nodeadm reads only the first document of a part.
    match serde_saphyr::from_multiple::<Value>(text) {
        Ok(documents) if documents.len() > 1 => {
            Ok(documents.iter().map(|document| Part::new(mime::NODE_CONFIG, &format!("{document:#}\n"))).collect())
        }
        Ok(_) => Ok(vec![Part::new(mime::NODE_CONFIG, text)]),
        Err(error) => {
            let place = error.location().map(|place| format!(" at line {}", place.line())).unwrap_or_default();
            Err(Error::Unreadable(format!("looks like a NodeConfig, but is not valid YAML{place}")))
        }
    }
}

fn node_config(job: &Job) -> Result<Value, Error> {
    let cidr = job.cluster.service_cidr.as_ref().ok_or(Error::Unknown("service range"))?;
    let mut spec = json!({
        "cluster": {"name": job.cluster.name, "apiServerEndpoint": job.cluster.endpoint, "cidr": cidr},
        "kubelet": {"config": job.registration.config, "flags": [job.registration.label_flag()]},
    });
    spec["kubelet"]["config"]["registerWithTaints"] = json!(job.registration.taints);
    if let Some(bundle) = &job.cluster.ca_bundle {
        spec["cluster"]["certificateAuthority"] = json!(bundle);
    }
    if job.wants_raid() {
        spec["instance"] = json!({"localStorage": {"strategy": "RAID0"}});
    }
    let mut config = json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec});
    config.sort_all_objects();
    Ok(config)
}
