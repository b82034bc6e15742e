//! Resource claims for whole GPUs and Neuron devices.

use std::sync::Arc;

use joiner_model::Accelerator::{Neuron, NvidiaGpu};
use joiner_model::DeviceCount::{All, Exactly};
use joiner_model::*;

use crate::support::*;
use crate::volumes::{Cluster, assert_left, broken_rule, placed};

/// Turns planning on, and adds templates that are named after what they ask for and the claim
/// `shared`.
pub fn add_templates(snapshot: &mut Snapshot) {
    Arc::make_mut(&mut snapshot.settings).ignore_resource_claims = false;
    let devices = Arc::make_mut(&mut snapshot.devices);
    devices.classes = Accelerator::ALL.map(|it| it.driver().to_owned()).into();
    let claim = |request| ResourceClaim {
        request,
        allocated: None,
    };
    for (name, count) in [
        ("gpu", (NvidiaGpu, Exactly(1))),
        ("three-gpus", (NvidiaGpu, Exactly(3))),
        ("all-gpus", (NvidiaGpu, All)),
        ("two-neurons", (Neuron, Exactly(2))),
    ] {
        let request = DeviceRequest {
            counts: vec![count],
            ..Default::default()
        };
        devices
            .templates
            .insert(format!("default/{name}"), claim(Ok(request)));
    }
    let other = claim(Err(DeviceProblem::NotPlanned("has constraints".into())));
    devices.templates.insert("default/other".into(), other);
    devices.claims.insert(
        "default/shared".into(),
        devices.templates["default/gpu"].clone(),
    );
}

fn cluster() -> Cluster {
    let mut cluster = Cluster::new(&["m5", "g5", "inf2"]);
    add_templates(&mut cluster.0);
    cluster
}

pub fn entry(source: &str) -> PodResourceClaim {
    PodResourceClaim {
        claim: (source == "shared").then(|| source.into()),
        template: (source != "shared").then(|| source.into()),
    }
}

fn claiming(name: &str, count: usize, source: &str) -> Vec<Arc<Pod>> {
    let mut pods = replicas(
        count,
        PodSpec {
            resource_claims: true,
            ..app(name, 100, 64)
        },
    );
    for pod in &mut pods {
        Arc::make_mut(pod).resource_claims = vec![entry(source)];
    }
    pods
}

/// Adds a node of four GPUs without a device plugin, whose driver may have listed some of them.
fn gpu_node(cluster: &mut Cluster, name: &str, listed: Option<u32>, pods: Vec<Arc<Pod>>) {
    cluster
        .node(name, "g5.12xlarge", pods)
        .allocatable
        .set(keys::NVIDIA_GPU, 0);
    let slice = |devices| {
        (
            name.into(),
            ResourceSlice {
                accelerator: NvidiaGpu,
                node_name: name.into(),
                devices,
            },
        )
    };
    Arc::make_mut(&mut cluster.0.devices)
        .slices
        .extend(listed.map(slice));
}

fn types_for(pods: Vec<Arc<Pod>>) -> Vec<String> {
    let plan = full_plan(&Snapshot {
        pending: pods,
        ..cluster().0
    });
    types(&plan).into_iter().map(String::from).collect()
}

#[test]
fn a_claim_buys_a_type_with_enough_devices() {
    assert_eq!(types_for(claiming("a", 2, "gpu")), ["g5.xlarge"; 2]);
    assert_eq!(types_for(claiming("a", 1, "three-gpus")), ["g5.12xlarge"]);
    assert_eq!(
        types_for(claiming("a", 1, "two-neurons")),
        ["inf2.24xlarge"]
    );
    assert_eq!(types_for(claiming("a", 5, "shared")), ["g5.xlarge"]);
}

#[test]
fn no_device_is_given_both_to_a_claim_and_by_a_plugin() {
    let by_plugin = replicas(1, asking(app("b", 100, 64), keys::NVIDIA_GPU, 1));
    assert_eq!(
        types_for([claiming("a", 1, "gpu"), by_plugin].concat()),
        ["g5.xlarge"; 2]
    );
    let mut cluster = cluster();
    cluster.node("plugin", "g5.xlarge", Vec::new());
    cluster.0.pending = claiming("a", 1, "gpu");
    assert_eq!(full_plan(&cluster.0).nodes.len(), 1);
}

#[test]
fn a_node_has_the_devices_that_are_listed_and_not_in_use() {
    let with_listed = |listed| {
        let mut cluster = cluster();
        gpu_node(&mut cluster, "gpu", listed, claiming("old", 1, "gpu"));
        Snapshot {
            pending: claiming("new", 3, "gpu"),
            ..cluster.0
        }
    };
    assert_eq!(placed(&full_plan(&with_listed(Some(2)))), [("gpu", 1)]);
    assert_eq!(placed(&full_plan(&with_listed(None))), [("gpu", 3)]);
    let broken = broken_rule(&with_listed(Some(4)), &with_listed(Some(2)));
    assert_eq!(
        broken,
        "lacks the free gpu.nvidia.com devices that its pods claim"
    );
}

#[test]
fn a_claim_for_all_devices_needs_a_node_of_its_own() {
    let mut cluster = cluster();
    gpu_node(&mut cluster, "busy", Some(4), claiming("old", 1, "gpu"));
    gpu_node(&mut cluster, "idle", Some(4), Vec::new());
    cluster.0.pending = claiming("new", 2, "all-gpus");
    let plan = full_plan(&cluster.0);
    assert_eq!((placed(&plan), plan.nodes.len()), (vec![("idle", 1)], 1));
}

#[test]
fn a_pod_moves_only_to_devices_that_are_listed_or_new() {
    for (listed, new_nodes) in [(Some(4), 0), (None, 1)] {
        let mut cluster = cluster();
        gpu_node(&mut cluster, "home", Some(4), claiming("train", 1, "gpu"));
        gpu_node(&mut cluster, "other", listed, Vec::new());
        cluster.node("plain", "m5.large", Vec::new());
        assert_eq!(full_plan(&cluster.without("home")).nodes.len(), new_nodes);
    }
}

#[test]
fn a_claim_that_is_not_planned_keeps_its_pod_where_it_is_and_says_why() {
    let reason_contains = |source, edit: fn(&mut Snapshot), words| {
        let mut cluster = cluster();
        gpu_node(&mut cluster, "home", Some(4), claiming("train", 1, source));
        gpu_node(&mut cluster, "other", Some(4), Vec::new());
        edit(&mut cluster.0);
        assert_left(&plan(&cluster.without("home")), 1, words);
    };
    reason_contains(
        "other",
        |_| (),
        "claim other has constraints, and Joiner plans only",
    );
    reason_contains("absent", |_| (), "claim absent does not exist");
    reason_contains(
        "gpu",
        |it| Arc::make_mut(&mut it.devices).classes.clear(),
        "needs DeviceClass gpu.nvidia.com",
    );
    reason_contains(
        "gpu",
        |it| it.settings = Arc::default(),
        "IGNORE_DRA_REQUESTS is on",
    );
}
