//! One release from install to uninstall, whose pods really run with what the chart gives them.

use std::fs;
use std::net::UdpSocket;
use std::path::Path;

use joiner_model::Timestamp;
use joiner_testbed::aws::StrictAws;
use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::objects::{deployment, list_of, name, node_class, pool};
use joiner_testbed::xray::XRay;
use joiner_testbed::{ControlPlane, Kubelets, free_port, is_ready};
use serde_json::{Value, json};

use super::{CHART, helm};

const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";

/// Creates two nodes outside any NodePool, and runs kubelets for those that the controller
/// launches, until the runtime is dropped.
pub fn kubelets(plane: &ControlPlane) -> (Kubelets<'_>, tokio::runtime::Runtime) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(joiner_sim_live::run_kubelets_for_claims(
        runtime.block_on(plane.client()),
    ));
    (
        Kubelets::new(plane, Path::new(env!("CARGO_BIN_EXE_joiner")), &["a", "b"]),
        runtime,
    )
}

/// Keeps the pods on loopback. Services lead nowhere here, so the pods behind them are put on the
/// node `a`.
pub fn local_values(
    kubelets: &Kubelets,
    controller_aws: &str,
    agent_aws: &[(&str, &str)],
) -> Value {
    let variables = |all: &[(&str, &str)]| {
        Value::from_iter(
            all.iter()
                .map(|(name, value)| json!({"name": name, "value": value})),
        )
    };
    let on_a = json!({"kubernetes.io/hostname": "a"});
    let quickly = json!({
        "force_flush_interval": 1,
        "metrics_collected": {"kubernetes": {"metrics_collection_interval": 2}},
    });
    json!({
        "controller": {"env": variables(&[("AWS_ENDPOINT_URL", controller_aws)])},
        "webhook": {
            "replicas": 1,
            "hostNetwork": true,
            "nodeSelector": on_a,
            "url": format!("https://{}:9443", kubelets.address("a")),
        },
        "agent": {
            "env": variables(agent_aws),
            "bindAddress": "$(HOST_IP)",
            "kubeletPort": free_port(),
            "cluster": {"nodeSelector": on_a},
            "defaultConfig": {"logs": quickly},
        },
    })
}

fn write_on_a(kubelets: &Kubelets, path: &str, text: &str) {
    let file = kubelets.host_path("a", path);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

/// Writes a log line as a container on the node `a` would.
pub fn write_log(kubelets: &Kubelets, line: &str) {
    let path = format!(
        "/var/log/containers/web_default_app-{:x}.log",
        fastrand::u64(..)
    );
    write_on_a(
        kubelets,
        &path,
        &format!("{:.9} stdout F {line}\n", Timestamp::now()),
    );
}

/// Sends an X-Ray segment to the port that the Service `cloudwatch-agent` leads to.
fn send_segment(plane: &ControlPlane, kubelets: &Kubelets) {
    let service = plane
        .get("/api/v1/namespaces/amazon-cloudwatch/services/cloudwatch-agent")
        .unwrap();
    let port = service["spec"]["ports"]
        .as_array()
        .unwrap()
        .iter()
        .find(|port| port["name"] == "xray")
        .unwrap();
    let now = Timestamp::now().as_second();
    let segment = json!({
        "name": "web",
        "id": "00000000000000a1",
        "trace_id": format!("1-{now:08x}-{:024x}", 1),
        "start_time": now,
        "end_time": now,
    });
    let datagram = format!("{}\n{segment}", json!({"format": "json", "version": 1}));
    let address = format!("{}:{}", kubelets.address("a"), port["targetPort"]);
    UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .send_to(datagram.as_bytes(), address)
        .unwrap();
}

fn is_injected(plane: &ControlPlane) -> bool {
    let annotation = "--annotations=instrumentation.opentelemetry.io/inject-java=true";
    plane
        .kubectl(&[
            "run",
            "app",
            "--image=example.com/app",
            annotation,
            "--dry-run=server",
            "-o",
            "json",
        ])
        .contains("-javaagent:")
}

fn ready_pods(plane: &ControlPlane) -> usize {
    plane
        .list("/api/v1/namespaces/default/pods")
        .iter()
        .filter(|pod| is_ready(pod))
        .count()
}

#[test]
fn the_charts_pods_do_their_jobs_and_uninstalling_deletes_no_node() {
    let plane = ControlPlane::start();
    let strict = StrictAws::alone("us-east-1");
    let cloudwatch = CloudWatch::start();
    let (mut kubelets, _pool_nodes) = kubelets(&plane);
    let values = plane.folder().join("values.json");
    let xray = XRay::start();
    let agent_aws = [
        ("AWS_ENDPOINT_URL", &*cloudwatch.endpoint()),
        ("AWS_ENDPOINT_URL_XRAY", &*xray.endpoint()),
    ];
    write_on_a(
        &kubelets,
        "/proc/stat",
        "cpu 1 0 1 8 0 0 0 0\ncpu0 1 0 1 8 0 0 0 0\n",
    );
    write_on_a(
        &kubelets,
        "/proc/meminfo",
        "MemTotal: 8388608 kB\nMemFree: 4194304 kB\n",
    );
    fs::write(
        &values,
        local_values(&kubelets, &strict.endpoint(), &agent_aws).to_string(),
    )
    .unwrap();
    let run_helm = |kubelets: &mut Kubelets, args: &str| {
        let (code, output) = kubelets.run(&mut helm(&plane.kubeconfig(), args));
        assert_eq!(code, Some(0), "{output}");
    };
    let install = format!(
        "upgrade --install joiner {CHART} --wait --set settings.clusterName=test --set \
         settings.interruptionQueue=test --set controller.resources.requests.cpu=1 --set \
         controller.resources.limits.memory=1Gi --values {}",
        values.display()
    );
    run_helm(&mut kubelets, &install);
    assert_eq!(kubelets.running(), 6);

    let mut class = node_class();
    class["spec"].as_object_mut().unwrap().remove("role");
    class["spec"]["instanceProfile"] = "node".into();
    plane.apply(&list_of([class, pool(2), deployment("web", 2, "1", "1Gi")]));
    kubelets.until("the pods to get nodes", |_| ready_pods(&plane) == 2);
    kubelets.until("Joiner to have bound them", |pods| {
        pods.get("http-metrics", "/metrics")
            .contains("joiner_pods_bound_total")
    });
    let drained = name(&plane.list(CLAIMS)[0]).to_owned();
    plane.kubectl(&["delete", "nodeclaim", &drained, "--wait=false"]);
    kubelets.until("a drained node to be replaced", |_| {
        plane.get(&format!("{CLAIMS}/{drained}")).is_none() && ready_pods(&plane) == 2
    });

    kubelets.until("a pod to be instrumented", |_| is_injected(&plane));
    let is_shipped = |text: &str| {
        cloudwatch
            .service()
            .events()
            .any(|event| event.message.contains(text))
    };
    write_log(&kubelets, "before the upgrade");
    kubelets.until("a log line and an event", |_| {
        is_shipped("before the upgrade") && is_shipped("ScalingReplicaSet")
    });
    let is_measured = |name| {
        cloudwatch
            .service()
            .metrics()
            .iter()
            .any(|metric| metric.name == name)
    };
    kubelets.until("Container Insights", |_| {
        is_measured("cluster_node_count") && is_measured("node_memory_limit")
    });
    send_segment(&plane, &kubelets);
    kubelets.until("the segment", |_| !xray.service().segments.is_empty());
    assert_nothing_was_refused(&kubelets);

    let machines = || {
        let names = |path| {
            plane
                .list(path)
                .iter()
                .filter(|object| is_ready(object))
                .map(|object| name(object).to_owned())
                .collect()
        };
        let running = strict
            .instances()
            .iter()
            .filter(|instance| instance["instanceState"]["name"] == "running")
            .count();
        (
            [CLAIMS, "/api/v1/nodes"].map(names) as [Vec<String>; 2],
            running,
        )
    };
    let before = machines();
    assert_eq!((before.0[0].len(), before.0[1].len(), before.1), (2, 4, 2));
    let authority = || {
        plane.kubectl(&[
            "get",
            "mutatingwebhookconfigurations",
            "-o",
            "jsonpath={..caBundle}",
        ])
    };
    let trusted = authority();
    run_helm(
        &mut kubelets,
        &format!("{install} --set image.tag=next,dcgmExporter.enabled=true"),
    );
    let exporter = "/apis/apps/v1/namespaces/amazon-cloudwatch/daemonsets/dcgm-exporter";
    kubelets.until("the exporter's DaemonSet", |_| {
        plane.get(exporter).is_some()
    });
    assert_eq!(authority(), trusted);
    write_log(&kubelets, "after the upgrade");
    kubelets.until("the new pods to work", |_| {
        is_shipped("after the upgrade") && is_injected(&plane)
    });
    assert_eq!(
        cloudwatch
            .service()
            .events()
            .filter(|event| event.message.contains("before the upgrade"))
            .count(),
        1
    );
    assert_nothing_was_refused(&kubelets);

    run_helm(&mut kubelets, "uninstall joiner --wait");
    kubelets.until("the pods to end", |pods| pods.running() == 0);
    assert_eq!(machines(), before);
    assert_eq!(plane.list("/apis/karpenter.sh/v1/nodepools").len(), 1);
    assert_eq!(cloudwatch.service().violations, []);
}

/// Fails if a pod's log has the API server's word for a request that RBAC does not allow.
#[track_caller]
fn assert_nothing_was_refused(kubelets: &Kubelets) {
    let logs = kubelets.logs("");
    let refused: Vec<_> = logs
        .lines()
        .filter(|line| {
            ["orbidden", "RBAC", "not supported"]
                .iter()
                .any(|word| line.contains(word))
        })
        .collect();
    assert!(refused.is_empty(), "{refused:#?}");
}
