//! Tests the CRDs, and the JSON that is written, against a real API server.

use std::sync::Arc;

use joiner_k8s_manifests::{Decoder, Resource, write};
use joiner_model::{
    BufferStatus, CapacityReservation, ClaimStatus, Condition, Conditions, Image, NodeClaim,
    NodeClassStatus, Object, PoolStatus, Resources, SecurityGroup, Subnet, Timestamp, keys,
};
use joiner_testbed::ControlPlane;
use serde_json::{Value, json};

use crate::support::*;

/// Each case changes one field of `data/full.yaml` (`null` removes it), and has words that the
/// refusal must contain. A case with no words must be accepted.
const CHANGES: &[(&str, &str, &str, &str)] = &[
    (
        "EC2NodeClass",
        "/instanceProfile",
        "own",
        "exactly one of role and instanceProfile",
    ),
    ("EC2NodeClass", "/amiFamily", "null", "amiFamily is needed"),
    (
        "EC2NodeClass",
        "/amiSelectorTerms",
        "[{alias: al2023@v20260101}]",
        "",
    ),
    (
        "EC2NodeClass",
        "/amiSelectorTerms",
        "[{alias: al2@latest}]",
        "the alias's own family",
    ),
    (
        "EC2NodeClass",
        "/amiSelectorTerms",
        "[{alias: al2023@latest}, {id: ami-1}]",
        "the only term",
    ),
    (
        "EC2NodeClass",
        "/amiSelectorTerms",
        "[{alias: windows2022@v1}]",
        "should match",
    ),
    (
        "EC2NodeClass",
        "/amiSelectorTerms/1/name",
        "x",
        "stand alone",
    ),
    (
        "EC2NodeClass",
        "/subnetSelectorTerms",
        "[{}]",
        "needs id or tags",
    ),
    (
        "EC2NodeClass",
        "/subnetSelectorTerms/0/tags",
        "{a: ''}",
        "cannot be empty",
    ),
    (
        "EC2NodeClass",
        "/placementGroupSelector/id",
        "pg-1",
        "exactly one of id and name",
    ),
    (
        "EC2NodeClass",
        "/tags",
        "{karpenter.sh/nodepool: a}",
        "set by the controller",
    ),
    ("EC2NodeClass", "/kubelet/newerKey", "{a: [1]}", ""),
    (
        "EC2NodeClass",
        "/blockDeviceMappings/1/rootVolume",
        "true",
        "only one disk",
    ),
    (
        "EC2NodeClass",
        "/blockDeviceMappings/1/ebs/volumeSize",
        "59Ti",
        "at most 59000Gi",
    ),
    (
        "EC2NodeClass",
        "/networkInterfaces/2/networkCardIndex",
        "0",
        "one efa-only",
    ),
    ("NodePool", "/replicas", "1", "has no weight"),
    (
        "NodePool",
        "/template/spec/kubelet",
        "{maxPods: 1}",
        "unknown field",
    ),
    (
        "NodePool",
        "/template/spec/resources",
        "{}",
        "unknown field",
    ),
    (
        "NodePool",
        "/template/spec/requirements",
        "null",
        "Required value",
    ),
    (
        "NodePool",
        "/template/spec/requirements/0/minValues",
        "3",
        "minValues cannot exceed",
    ),
    (
        "NodePool",
        "/template/spec/requirements/0/values",
        "['<<AZ>>', b]",
        "",
    ),
    (
        "NodePool",
        "/template/spec/requirements/0/key",
        "karpenter.k8s.aws/other",
        "not a known label",
    ),
    (
        "NodePool",
        "/template/spec/requirements/0/key",
        "karpenter.sh/nodepool",
        "the pool's name",
    ),
    (
        "NodePool",
        "/template/spec/requirements/1/values",
        "['1', '2']",
        "exactly one whole number",
    ),
    (
        "NodePool",
        "/template/metadata/labels",
        "{kubernetes.io/hostname: a}",
        "set by the node",
    ),
    (
        "NodePool",
        "/disruption/budgets/1/duration",
        "null",
        "go together",
    ),
    (
        "NodePool",
        "/disruption/budgets/0/nodes",
        "101%",
        "should match",
    ),
    (
        "NodeOverlay",
        "/requirements/0/minValues",
        "1",
        "unknown field",
    ),
    ("NodeOverlay", "/price", "'1'", "exclude each other"),
    (
        "NodeOverlay",
        "/capacity",
        "{memory: 1Gi}",
        "only add extended resources",
    ),
    (
        "CapacityBuffer",
        "/podTemplateRef",
        "{name: t}",
        "exclude each other",
    ),
];

const FULL: &str = include_str!("data/full.yaml");

#[test]
fn the_server_takes_the_crds_and_keeps_what_is_written() {
    let server = ControlPlane::start_api_server();
    server.install_crds(&serde_saphyr::to_string_multiple(&joiner_k8s_manifests::crds()).unwrap());
    let objects: Vec<Value> = serde_saphyr::from_multiple(FULL).unwrap();
    invalid_objects_are_refused(&server, &objects);
    server.apply(FULL);
    for object in &objects {
        assert_eq!(
            server
                .get(&path(object["kind"].as_str().unwrap(), "full"))
                .unwrap()["spec"],
            object["spec"]
        );
    }
    clean(&[FULL]);
    a_claim_comes_back_as_it_was_written(&server);
    statuses_come_back_as_they_were_written(&server);
}

fn invalid_objects_are_refused(server: &ControlPlane, objects: &[Value]) {
    for (kind, pointer, replacement, refusal) in CHANGES {
        let mut object = objects
            .iter()
            .find(|object| object["kind"] == *kind)
            .unwrap()
            .clone();
        let (parent, field) = pointer.rsplit_once('/').unwrap();
        object["spec"].pointer_mut(parent).unwrap()[field] = value(replacement);
        let output = server.try_kubectl(
            &["create", "--dry-run=server", "-f", "-"],
            &object.to_string(),
        );
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() == refusal.is_empty() && said.contains(refusal),
            "{pointer}={replacement}: {said}"
        );
    }
}

fn path(kind: &str, name: &str) -> String {
    let resource = Resource::named(kind).unwrap();
    let scope = if resource.namespaced {
        "namespaces/default/"
    } else {
        ""
    };
    format!(
        "/apis/{}/{scope}{}/{name}",
        resource.api_version(),
        resource.plural
    )
}

fn stored(server: &ControlPlane, kind: &str, name: &str) -> Object {
    let mut decoded = Decoder::default().apply(kind, &server.get(&path(kind, name)).unwrap());
    assert_eq!((decoded.error, decoded.warnings), (None, vec![]));
    decoded.objects.remove(0)
}

fn a_claim_comes_back_as_it_was_written(server: &ControlPlane) {
    let Object::NodePool(pool) = stored(server, "NodePool", "full") else {
        panic!()
    };
    let mut claim = NodeClaim {
        name: "full-abcde".into(),
        labels: [(keys::NODE_POOL.into(), "full".into())].into(),
        annotations: pool.template.annotations.clone(),
        finalizer: true,
        other_finalizers: vec!["example.com/keep".into()],
        pool_uid: Some(pool.uid.clone()),
        template: pool.template.clone(),
        requests: Resources::from_iter([("cpu", 1500), ("memory", 3 << 20), ("nvidia.com/gpu", 1)]),
        ..NodeClaim::default()
    };
    claim.template.labels.clear();
    claim.template.annotations.clear();
    assert!(
        server
            .try_kubectl(&["create", "-f", "-"], &write::claim(&claim).to_string())
            .status
            .success()
    );
    let Object::NodeClaim(back) = stored(server, "NodeClaim", &claim.name) else {
        panic!()
    };
    let NodeClaim {
        uid,
        resource_version,
        generation,
        created,
        ..
    } = Arc::unwrap_or_clone(back.clone());
    assert_eq!(
        *back,
        NodeClaim {
            uid,
            resource_version,
            generation,
            created,
            ..claim
        }
    );
    let edit = [
        "patch",
        "nodeclaim",
        "full-abcde",
        "--type=merge",
        "-p",
        r#"{"spec": {"expireAfter": "1h"}}"#,
    ];
    assert!(
        String::from_utf8_lossy(&server.try_kubectl(&edit, "").stderr)
            .contains("cannot be changed")
    );
}

fn statuses_come_back_as_they_were_written(server: &ControlPlane) {
    let with_status = |kind: &str, status: Value| {
        let patch = json!([{"op": "add", "path": "/status", "value": status}]).to_string();
        server.kubectl(&[
            "patch",
            kind,
            "full",
            "--subresource=status",
            "--type=json",
            "-p",
            &patch,
        ]);
        stored(server, kind, "full")
    };
    let since = Timestamp::from_second(1_800_000_000).unwrap();
    let condition = Condition {
        kind: "Ready".into(),
        status: Some(false),
        reason: "No".into(),
        since,
        ..Condition::default()
    };
    let conditions = Conditions(vec![condition.clone()]);
    let resources = Resources::from_iter([("cpu", 1930), ("memory", 6903 << 20)]);

    let claim = ClaimStatus {
        node_name: Some("node".into()),
        provider_id: Some("aws:///us-east-1a/i-1".into()),
        image_id: Some("ami-1".into()),
        capacity: resources.clone(),
        allocatable: resources.clone(),
        last_pod_event: Some(since),
        conditions: conditions.clone(),
    };
    assert!(
        matches!(with_status("NodeClaim", write::claim_status(&claim)), Object::NodeClaim(it) if it.status == claim)
    );
    let pool = PoolStatus {
        resources,
        nodes: 2,
        node_class_observed_generation: 3,
        conditions: conditions.clone(),
    };
    assert!(
        matches!(with_status("NodePool", write::pool_status(&pool)), Object::NodePool(it) if it.status == pool)
    );
    let class = class_status(conditions.clone(), since);
    assert!(
        matches!(with_status("EC2NodeClass", write::class_status(&class)), Object::NodeClass(it) if it.status == class)
    );
    let buffer = BufferStatus {
        replicas: Some(4),
        conditions,
    };
    assert!(
        matches!(with_status("CapacityBuffer", write::buffer_status(&buffer)), Object::CapacityBuffer(it) if it.status == buffer)
    );

    let unruly = Condition {
        reason: "InvalidSubnetID.NotFound".into(),
        message: "é".repeat(40_000),
        ..condition
    };
    let Object::NodeOverlay(overlay) = with_status(
        "NodeOverlay",
        write::overlay_status(&Conditions(vec![unruly])),
    ) else {
        panic!()
    };
    assert_eq!(overlay.conditions.0[0].reason, "InvalidSubnetIDNotFound");
}

fn class_status(conditions: Conditions, end: Timestamp) -> NodeClassStatus {
    NodeClassStatus {
        subnets: vec![Subnet {
            id: "subnet-1".into(),
            zone: "us-east-1a".into(),
            zone_id: Some("use1-az2".into()),
        }],
        security_groups: vec![SecurityGroup {
            id: "sg-1".into(),
            name: "nodes".into(),
        }],
        amis: vec![Image {
            id: "ami-1".into(),
            name: "eks".into(),
            deprecated: true,
            requirements: Vec::new(),
        }],
        instance_profile: Some("profile".into()),
        capacity_reservations: vec![CapacityReservation {
            id: "cr-1".into(),
            availability_zone: "us-east-1a".into(),
            instance_type: "p5.48xlarge".into(),
            owner_id: "111122223333".into(),
            instance_match_criteria: "targeted".into(),
            end_time: Some(end),
            interruptible: true,
            reservation_type: "capacity-block".into(),
            state: "expiring".into(),
        }],
        conditions,
    }
}
