//! From Karpenter to Joiner and back, on the real control plane and the stand-in for AWS. Karpenter
//! itself does not run here: its objects are written as it leaves them, and its rules are applied
//! by the test.

use std::collections::{BTreeMap, BTreeSet};

use joiner_bench::karpenter::{self, Launched, condition, hashed_class, hashed_pool, long_ago};
use joiner_model::{Requirement, Timestamp, keys};
use joiner_testbed::aws::{CLUSTER, Request, StrictAws, items, tag_set, tags_of};
use joiner_testbed::{Cluster, Controller, has_condition, is_ready, until};
use serde_json::{Value, json};

use crate::aws::instance_id;
use crate::running::{self, *};

const POOL: &str = "/apis/karpenter.sh/v1/nodepools/default";
const CLASS: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses/default";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/default/leases/karpenter-leader-election";
const IMAGE: &str = "ami-0a12023";
/// The name of each NodeClaim, with the CPU request of the one pod on its four-core node.
const FLEET: [(&str, Option<&str>); 5] = [
    ("empty", None),
    ("full", Some("3850m")),
    ("idle", Some("100m")),
    ("old-hash", Some("100m")),
    ("old-image", Some("100m")),
];
const DRIFTED: [&str; 2] = ["old-hash", "old-image"];

struct Scene {
    cluster: Cluster,
    aws: StrictAws,
    _kubelets: tokio::runtime::Runtime,
}

fn launched(number: usize, claim: &str) -> Launched {
    let labels = [
        (keys::INSTANCE_TYPE, "m5.xlarge"),
        (keys::ARCH, "amd64"),
        (keys::OS, "linux"),
        ("karpenter.k8s.aws/instance-category", "m"),
        ("karpenter.k8s.aws/instance-cpu", "4"),
    ];
    let instance = format!("i-{:017x}", 0xa000 + number);
    Launched {
        claim: claim.into(),
        node: instance.clone(),
        instance,
        zone: "us-east-1a".into(),
        labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
        capacity: json!({
            "cpu": "4",
            "memory": "15155Mi",
            "pods": "58",
            "ephemeral-storage": "20Gi",
        }),
        allocatable: json!({
            "cpu": "3920m",
            "memory": "14162Mi",
            "pods": "58",
            "ephemeral-storage": "17Gi",
        }),
    }
}

/// The tags by which Karpenter finds its instances, and which its stock IAM policy requires.
fn owner_tags() -> [(&'static str, &'static str); 4] {
    [
        ("kubernetes.io/cluster/test", "owned"),
        ("eks:eks-cluster-name", CLUSTER),
        (keys::NODE_POOL, "default"),
        (keys::NODE_CLASS, "default"),
    ]
}

impl Scene {
    /// Builds an underutilized cluster. Only drift is held back by a disruption budget.
    fn left_by_karpenter() -> Self {
        let cluster = running::start();
        let aws = StrictAws::alone("us-east-1");
        let mut class = hashed_class(node_class());
        let mut pool = hashed_pool(pool(4));
        class["spec"].as_object_mut().unwrap().remove("role");
        class["spec"]["instanceProfile"] = "node".into();
        let budgets = json!([{"nodes": "100%"}, {"nodes": "0", "reasons": ["Drifted"]}]);
        pool["spec"]["disruption"] = json!({"consolidateAfter": "0s", "budgets": budgets});
        cluster.apply(&list_of([class, pool]));
        let scene = Self {
            _kubelets: joiner_bench::kubelets(&cluster),
            cluster,
            aws,
        };
        FLEET
            .iter()
            .enumerate()
            .for_each(|(number, (claim, cpu))| scene.add(&launched(number, claim), *cpu));
        until("the pods to run", || {
            scene
                .cluster
                .workload_pods()
                .iter()
                .filter(|pod| is_ready(pod))
                .count()
                == 4
        });
        scene.cluster.apply(&daemon_set("agent").to_string());
        until("the agent to run where it fits", || {
            pods_of(&scene.cluster, "agent")
                .iter()
                .filter(|pod| is_ready(pod))
                .count()
                == 4
        });
        scene
    }

    fn add(&self, launched: &Launched, cpu: Option<&str>) {
        let image = if launched.claim == "old-image" {
            "ami-0001d"
        } else {
            IMAGE
        };
        let instance = json!({
            "instanceId": launched.instance,
            "instanceState": {"name": "running"},
            "instanceType": "m5.xlarge",
            "imageId": image,
            "subnetId": "subnet-0a",
            "groupSet": [{"groupId": "sg-01"}],
            "launchTime": long_ago(),
            "placement": {"availabilityZone": launched.zone},
            "tagSet": tag_set(
                owner_tags().into_iter().chain([("karpenter.sh/nodeclaim", &*launched.claim)])
            ),
        });
        self.aws.edit("DescribeInstances", |all| all.push(instance));
        let mut claim = launched.claim(&self.cluster.get(POOL).unwrap(), &["m5.xlarge".into()]);
        claim["status"]["imageID"] = image.into();
        match &*launched.claim {
            // This NodeClaim has drifted, but Karpenter had no time to mark it.
            "old-hash" => claim["metadata"]["annotations"][keys::POOL_HASH] = "1".into(),
            "old-image" => claim["status"]["conditions"]
                .as_array_mut()
                .unwrap()
                .push(condition("Drifted", "AMIDrift")),
            _ => {}
        }
        let stored = self.create(&claim);
        self.create(&launched.node(&stored["metadata"]["uid"]));
        let status = json!({"status": claim["status"]}).to_string();
        self.cluster.kubectl(&[
            "patch",
            "nodeclaim",
            &launched.claim,
            "--subresource=status",
            "--type=merge",
            "-p",
            &status,
        ]);
        if let Some(cpu) = cpu {
            let mut pod = deployment(&launched.claim, 1, cpu, "128Mi")["spec"]["template"].take();
            pod["metadata"]["name"] = json!(launched.claim);
            pod["spec"]["nodeName"] = json!(launched.node);
            self.create(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": pod["metadata"],
                "spec": pod["spec"],
            }));
        }
    }

    fn create(&self, object: &Value) -> Value {
        let output = self
            .cluster
            .try_kubectl(&["create", "-f", "-", "-o", "json"], &object.to_string());
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    fn start_joiner(&self) -> Controller {
        self.cluster.controller(
            &["--cluster-name=test"],
            &[("AWS_ENDPOINT_URL", &self.aws.endpoint())],
        )
    }

    fn wait_for_takeover(&self) {
        until("the pool and the class to be stamped", || {
            let version = |path, key: &str| {
                self.cluster.get(path).unwrap()["metadata"]["annotations"][key].take()
            };
            version(POOL, keys::POOL_HASH_VERSION) == "joiner-v1"
                && version(CLASS, keys::CLASS_HASH_VERSION) == "joiner-v1"
        });
    }

    /// Starts a Karpenter in a namespace, as far as the API server can tell.
    fn start_karpenter(&self, namespace: &str) {
        let metadata = json!({
            "name": "karpenter",
            "namespace": namespace,
            "labels": {"app.kubernetes.io/name": "karpenter"},
        });
        let containers = json!([{"name": "controller", "image": "example.com/karpenter"}]);
        let spec = json!({"nodeName": launched(2, "idle").node, "containers": containers});
        self.create(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
        );
        until("Karpenter to run", || {
            is_ready(
                &self
                    .cluster
                    .get(&format!("/api/v1/namespaces/{namespace}/pods/karpenter"))
                    .unwrap(),
            )
        });
    }

    fn drifted(&self) -> Vec<String> {
        self.cluster
            .claims()
            .iter()
            .filter(|claim| has_condition(claim, "Drifted"))
            .map(|claim| name(claim).to_owned())
            .collect()
    }

    /// Lists each NodeClaim, Node and pod that is neither being deleted nor closed to new pods.
    fn untouched(&self) -> BTreeSet<String> {
        let all = [
            self.cluster.claims(),
            self.cluster.nodes(),
            self.cluster.list("/api/v1/namespaces/default/pods"),
        ]
        .concat();
        let stays = |object: &&Value| {
            object["metadata"]["deletionTimestamp"].is_null() && object["spec"]["taints"].is_null()
        };
        all.iter()
            .filter(stays)
            .map(|object| format!("{} {}", name(object), object["metadata"]["uid"]))
            .collect()
    }

    fn changes_in_ec2(&self) -> usize {
        let is_change =
            |name: &str| ["CreateFleet", "TerminateInstances", "CreateTags"].contains(&name);
        self.aws
            .requests()
            .iter()
            .filter(|request| is_change(request.name()) && !request.is_dry_run())
            .count()
    }
}

#[test]
fn joiner_waits_for_karpenter_to_stop_and_then_disrupts_nothing() {
    let scene = Scene::left_by_karpenter();
    let cluster = &scene.cluster;
    scene.start_karpenter("kube-system");
    // This controller competes for the same Lease, which keeps it from acting.
    scene.start_karpenter("default");
    let before = scene.untouched();
    let claims = cluster.claims();
    let mut joiner = scene.start_joiner();
    joiner.wait_until_ready();
    until("the warning", || {
        joiner
            .log()
            .contains("waiting, since Karpenter runs in pod kube-system/karpenter")
    });
    assert_eq!(
        (
            joiner.metric("joiner_rival_controllers"),
            cluster.get(LEASE),
            cluster.claims()
        ),
        (1.0, None, claims)
    );

    cluster.kubectl(&["delete", "pod", "karpenter", "--namespace=kube-system"]);
    scene.wait_for_takeover();
    // Instances are listed every 20 s, and in that time every node is evaluated twice.
    let is_listing = |request: &&Request| {
        request.name() == "DescribeInstances" && !request.params.has("NextToken")
    };
    until("a third listing of instances", || {
        scene.aws.requests().iter().filter(is_listing).count() >= 3
    });
    assert_eq!((scene.untouched(), scene.changes_in_ec2()), (before, 0));
    assert_eq!(scene.drifted(), DRIFTED);

    cluster.kubectl(&[
        "annotate",
        "nodepool",
        "default",
        "joiner.sh/consolidate-adopted=true",
    ]);
    until("the empty node to go", || {
        cluster.claims().iter().all(|claim| name(claim) != "empty")
    });
    let metrics = joiner.metrics();
    for series in [
        r#"karpenter_nodeclaims_terminated_total{nodepool="default",capacity_type="on-demand",zone="us-east-1a"}"#,
        r#"karpenter_nodes_terminated_total{nodepool="default",zone="us-east-1a"}"#,
        r#"karpenter_voluntary_disruption_decisions_total{decision="delete",reason="empty",consolidation_type="empty"}"#,
        r#"karpenter_nodes_total_pod_requests{node_name="i-0000000000000a001",nodepool="default",instance_type="m5.xlarge",capacity_type="on-demand",zone="us-east-1a",arch="amd64",os="linux",resource_type="cpu"} 3.85"#,
    ] {
        assert!(metrics.contains(series), "{series} in {metrics}");
    }

    let lease =
        json!({"holderIdentity": "elsewhere", "renewTime": format!("{:.6}", Timestamp::now())});
    let metadata = json!({"name": "karpenter-leader-election", "namespace": "kube-system"});
    scene.create(&json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": metadata,
        "spec": lease,
    }));
    until("Joiner to give way", || joiner.exit_status().is_some());
    assert!(
        joiner
            .log()
            .contains("elsewhere holds the Lease kube-system/karpenter-leader-election")
    );
}

#[test]
fn karpenter_would_take_everything_back_as_it_is() {
    let scene = Scene::left_by_karpenter();
    let cluster = &scene.cluster;
    let crds = || cluster.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
    let crds_before = crds();
    let pool_before = cluster.get(POOL).unwrap();
    let mut joiner = scene.start_joiner();
    cluster.apply(&apart(deployment("new", 6, "3", "1Gi")).to_string());
    scene.wait_for_takeover();
    until(
        "the new pods to run, and their nodes to open and be tagged",
        || {
            let is_done = |claim: &Value| {
                is_ready(claim) && claim["metadata"]["annotations"][keys::TAGGED] == "true"
            };
            pods_of(cluster, "new")
                .iter()
                .filter(|pod| is_ready(pod))
                .count()
                == 6
                && cluster.claims().iter().all(is_done)
                && cluster
                    .nodes()
                    .iter()
                    .all(|node| node["spec"]["unschedulable"].is_null())
        },
    );
    assert!(
        joiner
            .metrics()
            .contains(r#"karpenter_pods_startup_duration_seconds{quantile="0.99"}"#)
    );
    assert!(joiner.terminate().success());

    assert_eq!(
        cluster.get(LEASE).unwrap()["spec"]["holderIdentity"],
        "",
        "Karpenter can lead at once"
    );
    let pool = cluster.get(POOL).unwrap();
    let class = cluster.get(CLASS).unwrap();
    let claims = cluster.claims();
    assert_eq!(
        (crds(), &pool["spec"], &pool["metadata"]["uid"]),
        (
            crds_before,
            &pool_before["spec"],
            &pool_before["metadata"]["uid"]
        )
    );
    assert_eq!(
        class["metadata"]["finalizers"],
        json!([keys::CLASS_FINALIZER])
    );
    assert!(claims.len() > FLEET.len());

    let static_drift = |claim: &&Value| {
        drifts_on_return(
            claim,
            &pool,
            [keys::POOL_HASH, keys::POOL_HASH_VERSION],
            karpenter::POOL_HASH_VERSION,
        ) || drifts_on_return(
            claim,
            &class,
            [keys::CLASS_HASH, keys::CLASS_HASH_VERSION],
            karpenter::CLASS_HASH_VERSION,
        )
    };
    assert_eq!(
        Vec::from_iter(claims.iter().filter(static_drift).map(name)),
        DRIFTED
    );

    let instances: BTreeMap<_, _> = scene
        .aws
        .instances()
        .into_iter()
        .map(|one| (one["instanceId"].as_str().unwrap().to_owned(), one))
        .collect();
    let claimed: BTreeSet<_> = claims
        .iter()
        .map(|claim| {
            instance_id(claim)
                .expect("it would be launched again")
                .to_owned()
        })
        .collect();
    assert_eq!(
        claimed,
        instances.keys().cloned().collect(),
        "no instance and no claim is garbage"
    );
    for claim in &claims {
        let instance = &instances[instance_id(claim).unwrap()];
        let tags = tags_of(instance);
        assert!(
            owner_tags().iter().all(|(key, value)| tags[*key] == *value),
            "{tags:?}"
        );
        assert_owned(cluster, claim, &pool);
        if !DRIFTED.contains(&name(claim)) {
            assert_no_dynamic_drift(claim, instance, &pool, &class);
        }
    }
    for claim in claims
        .iter()
        .filter(|claim| name(claim).starts_with("default-"))
    {
        let profile = &claim["metadata"]["annotations"][keys::INSTANCE_PROFILE_NAME];
        assert_eq!(
            *profile, class["status"]["instanceProfile"],
            "the sweep of profiles spares it"
        );
    }
}

/// Karpenter rewrites a NodeClaim's hash only if its NodePool or class has another hash version,
/// and never that of a drifted one.
fn drifts_on_return(
    claim: &Value,
    parent: &Value,
    [hash, version]: [&str; 2],
    own_version: &str,
) -> bool {
    let annotations = |object: &Value| {
        [hash, version].map(|key| {
            object["metadata"]["annotations"][key]
                .as_str()
                .unwrap()
                .to_owned()
        })
    };
    let [_, parent_version] = annotations(parent);
    let [claim_hash, claim_version] = annotations(claim);
    assert_ne!(
        parent_version,
        own_version,
        "{} would never drift again",
        name(claim)
    );
    assert_ne!(
        claim_version, own_version,
        "{claim_hash} would be compared with Karpenter's own hash"
    );
    items(&claim["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == "Drifted")
}

fn assert_owned(cluster: &Cluster, claim: &Value, pool: &Value) {
    let node = cluster
        .get(&format!(
            "/api/v1/nodes/{}",
            claim["status"]["nodeName"].as_str().unwrap()
        ))
        .unwrap();
    for (child, parent) in [(claim, pool), (&node, claim)] {
        assert_eq!(
            child["metadata"]["ownerReferences"][0]["uid"],
            parent["metadata"]["uid"]
        );
        assert_eq!(
            child["metadata"]["finalizers"],
            json!([keys::TERMINATION_FINALIZER])
        );
    }
    assert_eq!(
        [keys::REGISTERED, keys::INITIALIZED].map(|key| &node["metadata"]["labels"][key]),
        ["true"; 2]
    );
    assert!(
        node["metadata"]["annotations"]["joiner.sh/landing"].is_null(),
        "{node}"
    );
}

fn assert_no_dynamic_drift(claim: &Value, instance: &Value, pool: &Value, class: &Value) {
    let meets = |requirements: &Value| {
        let requirements: Vec<Requirement> = serde_json::from_value(requirements.clone()).unwrap();
        requirements
            .iter()
            .all(|wanted| wanted.accepts(claim["metadata"]["labels"][&wanted.key].as_str()))
    };
    assert!(
        meets(&pool["spec"]["template"]["spec"]["requirements"]),
        "{claim}"
    );
    let image = items(&class["status"]["amis"])
        .iter()
        .find(|image| meets(&image["requirements"]))
        .unwrap();
    assert_eq!(
        (&claim["status"]["imageID"], &instance["imageId"]),
        (&image["id"], &image["id"])
    );
    let ids = |list: &Value, field: &str| {
        BTreeSet::from_iter(items(list).iter().map(|item| item[field].to_string()))
    };
    assert!(ids(&class["status"]["subnets"], "id").contains(&instance["subnetId"].to_string()));
    assert_eq!(
        ids(&class["status"]["securityGroups"], "id"),
        ids(&instance["groupSet"], "groupId")
    );
}
