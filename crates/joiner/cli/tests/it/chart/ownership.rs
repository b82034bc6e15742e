//! Each way to install and remove Joiner, none of which may delete a CRD.

use std::fs;
use std::path::Path;

use joiner_testbed::objects::{list_of, node_class, pool};
use joiner_testbed::{ControlPlane, with_helm};
use serde_json::{Value, json};

use super::{CHART, helm, succeed};
use crate::support::{joiner, root, run};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const POOL: &str = "/apis/karpenter.sh/v1/nodepools/default";

fn write_chart(folder: &Path, name: &str, objects: impl IntoIterator<Item = Value>) -> String {
    let chart = folder.join(name);
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        json!({"apiVersion": "v2", "name": name, "version": "1.0.0"}).to_string(),
    )
    .unwrap();
    for (number, object) in objects.into_iter().enumerate() {
        fs::write(
            chart.join(format!("templates/{number}.yaml")),
            object.to_string(),
        )
        .unwrap();
    }
    chart.display().to_string()
}

/// Installs Karpenter's two releases, as far as Helm can tell. Nothing marks its CRDs to be kept.
fn install_karpenter(plane: &ControlPlane) {
    let mut crds =
        run(&mut joiner(&["crds", "--only=nodes", "-o", "json"]), "").json()["items"].take();
    for crd in crds.as_array_mut().unwrap() {
        crd["metadata"]["annotations"] = json!({});
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] =
            "Karpenter's".into();
    }
    let labels =
        json!({"app.kubernetes.io/name": "karpenter", "app.kubernetes.io/instance": "karpenter"});
    let pod = json!({
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "controller", "image": "example.com/karpenter"}]},
    });
    let metadata = json!({"name": "karpenter"});
    let release = [
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {"selector": {"matchLabels": labels}, "template": pod},
        }),
    ];
    for (name, objects) in [
        ("karpenter-crd", crds.as_array().unwrap().clone()),
        ("karpenter", release.into()),
    ] {
        let chart = write_chart(plane.folder(), name, objects);
        succeed(
            &mut helm(&plane.kubeconfig(), &format!("install {name} {chart}")),
            "",
        );
    }
}

fn image(plane: &ControlPlane, deployment: &str) -> Option<String> {
    let deployment = plane.get(&format!(
        "/apis/apps/v1/namespaces/kube-system/deployments/{deployment}"
    ))?;
    deployment["spec"]["template"]["spec"]["containers"][0]["image"]
        .as_str()
        .map(str::to_owned)
}

#[test]
fn karpenters_crds_are_adopted_and_outlive_helm_helmfile_and_kubectl() {
    let plane = ControlPlane::start_api_server();
    let helm = |args: &str| helm(&plane.kubeconfig(), args);
    install_karpenter(&plane);
    plane.kubectl(&[
        "wait",
        "crds",
        "--all",
        "--for=condition=Established",
        "--timeout=5m",
    ]);
    plane.apply(&list_of([node_class(), pool(4)]));
    let uid = || plane.get(POOL).unwrap()["metadata"]["uid"].clone();
    let first = uid();
    let assert_kept = || {
        let crds = plane.list(CRDS);
        assert!(
            crds.len() == 9
                && crds
                    .iter()
                    .all(|crd| crd["metadata"]["deletionTimestamp"].is_null())
        );
        assert_eq!(uid(), first);
    };

    let swap = format!("upgrade karpenter {CHART} --set=settings.clusterName=test");
    assert!(
        run(&mut helm(&swap), "")
            .stderr
            .contains("invalid ownership metadata")
    );
    succeed(
        &mut helm(&format!("{swap} --take-ownership --force-conflicts")),
        "",
    );
    assert!(image(&plane, "karpenter").unwrap().contains("/joiner:"));
    assert!(
        !json!(plane.list(CRDS))
            .to_string()
            .contains("Karpenter's\"")
    );
    plane.kubectl(&[
        "delete",
        "secrets",
        "--namespace=kube-system",
        "--selector=owner=helm,name=karpenter-crd",
    ]);
    succeed(&mut helm("rollback karpenter"), "");
    assert_eq!(image(&plane, "karpenter").unwrap(), "example.com/karpenter");
    succeed(&mut helm("uninstall karpenter"), "");
    assert_kept();

    // Nothing runs pods here, so this copy of the example does not wait for them.
    let example = fs::read_to_string(root().join("deploy/helmfile/helmfile.yaml.gotmpl")).unwrap();
    let example = example.replace("../../", &format!("{}/", root().display()));
    let file = plane.folder().join("helmfile.yaml.gotmpl");
    fs::write(&file, example.replace("wait: true", "takeOwnership: true")).unwrap();
    let helmfile = |action: &str, tag: &str| {
        let variables = [
            ("CLUSTER_NAME", "test"),
            ("INTERRUPTION_QUEUE", "q"),
            ("REGISTRY", "example.com"),
            ("TAG", tag),
        ];
        succeed(
            with_helm("helmfile", &plane.kubeconfig())
                .args([action, "--file"])
                .arg(&file)
                .envs(variables),
            "",
        );
    };
    for tag in ["1", "2"] {
        helmfile("sync", tag);
        assert_eq!(
            image(&plane, "joiner").unwrap(),
            format!("example.com/joiner:{tag}")
        );
    }
    helmfile("destroy", "2");
    assert_eq!(image(&plane, "joiner"), None);
    assert_kept();

    let manifest = fs::read_to_string(root().join("deploy/joiner.yaml")).unwrap();
    plane.apply(&manifest.replace("QUEUE_NAME_HERE", "the-queue"));
    let variables = plane.kubectl(&[
        "set",
        "env",
        "--list",
        "--namespace=kube-system",
        "deployment/joiner",
    ]);
    assert!(
        variables.contains("INTERRUPTION_QUEUE=the-queue\n"),
        "{variables}"
    );
    let kinds = "deployments,daemonsets,services,poddisruptionbudgets,configmaps,secrets,\
                 serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
                 mutatingwebhookconfigurations,validatingwebhookconfigurations,priorityclasses";
    assert!(
        fs::read_to_string(root().join("docs/install.md"))
            .unwrap()
            .contains(kinds)
    );
    plane.kubectl(&[
        "delete",
        kinds,
        "--all-namespaces",
        "--selector=app.kubernetes.io/part-of=joiner",
    ]);
    assert_eq!(image(&plane, "joiner"), None);
    assert_kept();

    plane.apply(
        &fs::read_to_string(root().join("deploy/kops/nodepool.yaml"))
            .unwrap()
            .replace("name: default", "name: kops"),
    );
    let options = "--values=deploy/kops/values.yaml \
                   --set=dcgmExporter.enabled=true,neuronMonitor.enabled=true,agent.linux.\
                   readGPUs=true,agent.hostNetwork=false,agent.bindAddress=::,joinerSettings.\
                   priority-cutoff=-10";
    succeed(
        &mut helm(&format!(
            "install joiner {CHART} --take-ownership --force-conflicts --set=clusterName=test \
             {options}"
        )),
        "",
    );
    let settings = plane
        .get("/api/v1/namespaces/kube-system/configmaps/joiner-settings")
        .unwrap();
    assert_eq!(settings["data"], json!({"priority-cutoff": "-10"}));
}
