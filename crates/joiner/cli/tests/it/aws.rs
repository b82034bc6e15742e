//! `joiner controller --cloud aws` on the real control plane.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_testbed::aws::{StrictAws, items, tags_of};
use joiner_testbed::{Cluster, Controller, eventually_within, is_ready, until};
use serde_json::{Value, json};

use crate::running::{self, apart, deployment, list_of, name, node_class, pods_of, pool};

pub fn controller(cluster: &Cluster, strict: &StrictAws, args: &[&str]) -> Controller {
    let args = [&["--cluster-name=test", "--disable-leader-election"], args].concat();
    cluster.controller(&args, &[("AWS_ENDPOINT_URL", &strict.endpoint())])
}

/// Starts simulated kubelets, which run until the returned runtime is dropped.
pub fn kubelets(cluster: &Cluster) -> tokio::runtime::Runtime {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(joiner_sim_live::run_kubelets_for_claims(
        runtime.block_on(cluster.client()),
    ));
    runtime
}

pub fn instance_id(claim: &Value) -> Option<&str> {
    joiner_model::cloud::instance_id(claim["status"]["providerID"].as_str()?)
}

pub fn windows_objects() -> [Value; 3] {
    let mut class = node_class();
    let mut pool = pool(4);
    let mut app = deployment("iis", 1, "1", "1Gi");
    class["metadata"]["name"] = "windows".into();
    class["spec"]["amiSelectorTerms"] = json!([{"alias": "windows2022@latest"}]);
    class["spec"]["tags"] = json!({"team": "billing"});
    pool["metadata"]["name"] = "windows".into();
    pool["spec"]["template"]["spec"]["nodeClassRef"]["name"] = "windows".into();
    app["spec"]["template"]["spec"]["nodeSelector"] =
        json!({"kubernetes.io/os": "windows", running::ZONE: "us-east-1b"});
    [class, pool, app]
}

#[test]
fn linux_and_windows_pods_get_instances_that_end_with_their_claims() {
    let cluster = running::start();
    let strict = StrictAws::with_moto(&[]);
    let _kubelets = kubelets(&cluster);
    strict.create_role("node");
    strict.deny("pricing:GetProducts");
    strict.set_lag(Duration::from_secs(2));
    let mut linux = deployment("web", 1, "1", "1Gi");
    linux["spec"]["template"]["spec"]["nodeSelector"] =
        json!({"kubernetes.io/os": "linux", running::ZONE: "us-east-1a"});
    cluster.apply(&list_of(
        [node_class(), pool(4), linux]
            .into_iter()
            .chain(windows_objects()),
    ));
    let controller = controller(&cluster, &strict, &[]);
    until("both pods to run", || {
        cluster
            .workload_pods()
            .iter()
            .filter(|pod| is_ready(pod))
            .count()
            == 2
    });

    let in_moto = |id: &str| {
        strict.ask_moto("DescribeInstances", &[("InstanceId.1", id)])["reservationSet"][0]
            ["instancesSet"][0]
            .clone()
    };
    let claims = cluster.claims();
    for (app, pool, image, zone, script) in [
        (
            "web",
            "default",
            "ami-0a12023",
            "us-east-1a",
            "node.eks.aws/v1alpha1",
        ),
        (
            "iis",
            "windows",
            "ami-0002022",
            "us-east-1b",
            "Start-EKSBootstrap.ps1",
        ),
    ] {
        let node = pods_of(&cluster, app)[0]["spec"]["nodeName"].clone();
        let claim = claims
            .iter()
            .find(|claim| claim["status"]["nodeName"] == node)
            .unwrap();
        let id = instance_id(claim).unwrap();
        until("the Name tag", || {
            tags_of(&in_moto(id))
                .get("Name")
                .is_some_and(|name| node == **name)
        });
        let instance = in_moto(id);
        let subnet = &strict.ask_moto(
            "DescribeSubnets",
            &[("SubnetId.1", instance["subnetId"].as_str().unwrap())],
        )["subnetSet"][0];
        assert_eq!(
            (&instance["imageId"], &subnet["availabilityZone"]),
            (&json!(image), &json!(zone))
        );
        assert_eq!(tags_of(subnet)["karpenter.sh/discovery"], "test");

        let tags = tags_of(&instance);
        let keys = [
            "kubernetes.io/cluster/test",
            "eks:eks-cluster-name",
            "karpenter.sh/nodepool",
            "karpenter.k8s.aws/ec2nodeclass",
            "karpenter.sh/nodeclaim",
        ];
        assert_eq!(
            keys.map(|key| tags[key].as_str()),
            ["owned", "test", pool, pool, name(claim)]
        );
        assert_eq!(tags.contains_key("team"), app == "iis");

        let attribute = strict.ask_moto(
            "DescribeInstanceAttribute",
            &[("InstanceId", id), ("Attribute", "userData")],
        );
        let data = String::from_utf8(
            BASE64_STANDARD
                .decode(attribute["userData"]["value"].as_str().unwrap())
                .unwrap(),
        )
        .unwrap();
        let parts = [
            script,
            "https://eks.example.com",
            "karpenter.sh/unregistered",
            &format!("karpenter.sh/nodepool={pool}"),
        ];
        assert!(parts.iter().all(|part| data.contains(part)), "{data}");
    }

    cluster.kubectl(&["delete", "deployments", "--all"]);
    cluster.kubectl(&["delete", "nodeclaims", "--all", "--wait=false"]);
    until("the claims and nodes to go", || {
        cluster.claims().is_empty() && cluster.nodes().is_empty()
    });
    let all = strict.ask_moto("DescribeInstances", &[]);
    let states: Vec<_> = items(&all["reservationSet"])
        .iter()
        .map(|held| &held["instancesSet"][0]["instanceState"]["name"])
        .collect();
    assert_eq!(states, ["terminated", "terminated"]);

    cluster.kubectl(&[
        "delete",
        "nodepools,ec2nodeclasses",
        "--all",
        "--timeout=120s",
    ]);
    assert_eq!(
        (
            strict.templates().len(),
            strict.requests_for("iam:DeleteInstanceProfile").len()
        ),
        (0, 2)
    );
    assert_eq!(
        controller
            .log()
            .lines()
            .filter(|line| line.contains("pricing:GetProducts"))
            .count(),
        1,
        "a denial is reported once"
    );
    assert_eq!(
        (strict.over_rate(), strict.beyond_stock_policy()),
        (0, BTreeSet::new())
    );
}

/// Set `JOINER_TEST_NODES=1000` to run this test at its full size.
#[test]
fn faults_and_kills_leave_one_instance_for_each_claim() {
    let nodes: usize =
        std::env::var("JOINER_TEST_NODES").map_or(30, |count| count.parse().unwrap());
    let cluster = running::start();
    let strict = StrictAws::alone("us-east-1");
    let _kubelets = kubelets(&cluster);
    strict.set_rate_factor(5.0);
    strict.set_lag(Duration::from_secs(3));
    strict.inject_faults(0.2, 1);
    let mut class = node_class();
    class["spec"].as_object_mut().unwrap().remove("role");
    class["spec"]["instanceProfile"] = "node".into();
    cluster.apply(&list_of([
        class,
        pool(2),
        apart(deployment("web", nodes, "1", "1Gi")),
    ]));

    let start = || {
        controller(
            &cluster,
            &strict,
            &["--aws-rate-factor=5", "--ami-refresh-interval=5s"],
        )
    };
    let launched = || strict.edit("DescribeInstances", |all| all.len());
    let mut random = fastrand::Rng::with_seed(1);
    let mut kills = 0;
    let patience = joiner_testbed::PATIENCE + Duration::from_secs(nodes as u64);
    while launched() < nodes {
        let _killed = start();
        let next = nodes.min(launched() + random.usize(1..=nodes.div_ceil(4)));
        eventually_within(patience, "more launches", || {
            (launched() >= next).then_some(())
        });
        strict.set_price_factor(1.0 + random.f64());
        kills += 1;
    }
    let _controller = start();
    let claims = eventually_within(patience, "every pod and claim to be ready", || {
        let claims = cluster.claims();
        let pods = cluster.workload_pods();
        (pods.len() == nodes && pods.iter().chain(&claims).all(is_ready)).then_some(claims)
    });

    let instances = strict.instances();
    println!(
        "{kills} kills, {} instances, {:#?}",
        instances.len(),
        strict.counts()
    );
    assert_eq!(instances.len(), nodes, "a claim bought twice");
    let running = instances
        .iter()
        .filter(|instance| instance["instanceState"]["name"] == "running");
    let running: BTreeSet<_> = running
        .map(|instance| instance["instanceId"].as_str())
        .collect();
    assert_eq!(running, claims.iter().map(instance_id).collect());
}
