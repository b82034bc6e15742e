//! `joiner plan` and `joiner crds`, from arguments to output and exit status.

use std::fs;

use joiner_testbed::{ControlPlane, until};
use serde_json::{Value, json};

use crate::support::{POOL, Ran, joiner, root, run};

fn deployment(name: &str, replicas: u32, cpu: &str, pod_fields: &str) -> String {
    format!(
        "
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec: {{containers: [{{name: main, image: app, resources: {{requests: {{cpu: {cpu}}}}}}}], \
         {pod_fields}}}
"
    )
}

fn plan(input: &str, flags: &[&str]) -> Ran {
    run(&mut joiner(&[&["plan", "-f", "-"], flags].concat()), input)
}

fn plan_json(input: &str, flags: &[&str]) -> Value {
    plan(input, &[flags, &["-o", "json"]].concat()).json()
}

fn column<'a>(plan: &'a Value, list: &str, field: &str) -> Vec<&'a Value> {
    plan[list]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item[field])
        .collect()
}

fn pods_in(plan: &Value, list: &str) -> usize {
    column(plan, list, "pods")
        .iter()
        .map(|pods| pods.as_array().unwrap().len())
        .sum()
}

#[test]
fn the_examples_are_placed_without_a_warning() {
    let ran = run(&mut joiner(&["plan", "-f", "examples", "-o", "json"]), "");
    let plan = ran.json();
    assert_eq!(
        (ran.code, pods_in(&plan, "nodes"), &plan["warnings"]),
        (0, 18, &json!([]))
    );
    let prices: f64 = column(&plan, "nodes", "hourlyCost")
        .iter()
        .map(|price| price.as_f64().unwrap())
        .sum();
    let cost = plan["hourlyCost"].as_f64().unwrap();
    let bound = plan["lowerBound"].as_f64().unwrap();
    assert!(
        (cost - prices).abs() < 1e-6 && 0.0 < bound && bound <= cost,
        "{plan}"
    );
    let at_max = run(
        &mut joiner(&["plan", "-f", "examples", "--at-max", "-o", "yaml"]),
        "",
    );
    assert_eq!(
        pods_in(&serde_saphyr::from_str(&at_max.stdout).unwrap(), "nodes"),
        69
    );
}

#[test]
fn a_plan_has_the_documented_keys_and_names_what_has_no_node() {
    let input = [
        POOL,
        &deployment("web", 1, "3", ""),
        &deployment("huge", 3, "900", ""),
    ]
    .concat();
    let ran = plan(&input, &["-o", "json"]);
    let document = ran.json();
    assert_eq!(
        (ran.code, &document["apiVersion"], &document["hourlyCost"]),
        (1, &json!("joiner.sh/v1"), &json!(0.153))
    );
    let node = &document["nodes"][0];
    let keys = ["name", "nodePool", "instanceType", "capacityType", "pods"].map(|key| &node[key]);
    assert_eq!(
        json!(keys),
        json!([
            "default-1",
            "default",
            "c6a.xlarge",
            "on-demand",
            ["default/web-0"]
        ])
    );
    assert_eq!(
        column(&document, "unschedulable", "pod"),
        ["default/huge-0", "default/huge-1", "default/huge-2"]
    );

    let table = plan(&input, &[]).stdout;
    assert!(
        table.contains("1 new node for 1 pod: $0.1530 an hour, $111.69 a month"),
        "{table}"
    );
    assert!(table.contains("default/huge (3 pods)"), "{table}");
    assert_eq!(
        table
            .matches(document["unschedulable"][0]["reason"].as_str().unwrap())
            .count(),
        1,
        "{table}"
    );
}

#[test]
fn a_large_plan_is_summarised_by_type() {
    let input = POOL.replace(
        "instance-family, operator: In, values: [c6a]",
        "instance-family, operator: In, values: [c6a]}\n        - {key: \
         karpenter.k8s.aws/instance-size, operator: In, values: [large]",
    ) + &deployment("web", 50, "1500m", "");
    let row: Vec<_> = plan(&input, &[])
        .stdout
        .lines()
        .nth(1)
        .unwrap()
        .split_whitespace()
        .map(str::to_owned)
        .collect();
    assert_eq!(
        row,
        [
            "default",
            "c6a.large",
            "on-demand",
            "50",
            "50",
            "78%",
            "0%",
            "3.8250"
        ]
    );
    assert_eq!(
        plan(&input, &["--all-nodes"])
            .stdout
            .matches("c6a.large")
            .count(),
        50
    );
}

#[test]
fn files_saved_in_other_ways_give_the_same_plan() {
    let names = ["nodepool.yaml", "shop.yaml", "system.yaml"];
    let text = names
        .map(|name| fs::read_to_string(root().join("examples").join(name)).unwrap())
        .join("---\n");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
    let windows = format!("\u{feff}---\n# saved on Windows\n---\n{text}").replace('\n', "\r\n");
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let expected = run(&mut joiner(&["plan", "-f", "examples", "-o", "json"]), "").stdout;
    for bytes in [windows.into_bytes(), utf16, list.into_bytes()] {
        assert_eq!(
            run(&mut joiner(&["plan", "-f", "-", "-o", "json"]), bytes).stdout,
            expected
        );
    }
}

#[test]
fn a_folder_is_read_to_its_depth_without_hidden_and_other_files() {
    let folder = tempfile::tempdir().unwrap();
    for (name, workload) in [
        ("a.yml", "a"),
        ("deep/b.YAML", "b"),
        (".git/c.yaml", "c"),
        ("d.yaml.bak", "d"),
    ] {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, deployment(workload, 1, "100m", "")).unwrap();
    }
    let all = folder.path().to_str().unwrap();
    let one = folder.path().join("a.yml");
    let plan = plan_json(
        POOL,
        &["-f", all, "-f", one.to_str().unwrap(), "-n", "shop"],
    );
    assert_eq!(
        (&plan["nodes"][0]["pods"], &plan["warnings"]),
        (&json!(["shop/a-0", "shop/b-0"]), &json!([]))
    );
}

#[test]
fn a_bad_object_is_left_out_and_the_rest_is_planned() {
    let input = [
        POOL,
        &deployment("many", 2_000_000_000, "1", ""),
        &deployment("web", 1, "1", ""),
    ]
    .concat();
    let ran = plan(&input, &["-o", "json"]);
    let error = "<stdin>:18: Deployment default/many: spec.replicas: 2000000000 replicas would \
                 pass the limit of 1000000";
    assert!(ran.stderr.contains(&format!("error: {error}")), "{ran:?}");
    assert_eq!((ran.code, pods_in(&ran.json(), "nodes")), (2, 1));
    assert!(ran.json()["errors"][0].as_str().unwrap().starts_with(error));
}

#[test]
fn input_that_cannot_be_used_gives_status_2_and_no_plan() {
    for (flags, message) in [
        (&["plan", "-f", "-"][..], "holds no Kubernetes object"),
        (&["plan", "-f", "absent.yaml"], "cannot read absent.yaml"),
        (
            &["plan", "-f", "crates/joiner/cli/src"],
            "holds no .yaml, .yml or .json file",
        ),
        (&["plan", "-f", "examples", "--region", "mars-1"], "mars-1"),
        (
            &["plan", "-f", "examples", "--catalog", "Cargo.toml"],
            "cannot read the catalogue Cargo.toml",
        ),
        (
            &["plan", "-f", "examples", "--feature-gates", "NodeRepair"],
            "expected NAME=VALUE",
        ),
        (&["plan"], "without -f the cluster is read"),
    ] {
        let ran = run(&mut joiner(flags), "");
        assert!(
            ran.code == 2 && ran.stdout.is_empty() && ran.stderr.contains(message),
            "{flags:?}: {ran:?}"
        );
    }
}

#[test]
fn an_old_pool_is_the_reason_that_pods_have_no_node() {
    let old = "{apiVersion: karpenter.sh/v1alpha5, kind: Provisioner, metadata: {name: old}}";
    let plan = plan_json(&[old, &deployment("web", 1, "1", "")].concat(), &[]);
    assert!(
        plan["unschedulable"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("karpenter.sh/v1alpha5 is too old"),
        "{plan}"
    );
}

#[test]
fn the_region_is_that_of_the_inputs_zones_unless_one_is_given() {
    let input = deployment(
        "web",
        1,
        "1",
        "nodeSelector: {topology.kubernetes.io/zone: eu-west-1b}",
    );
    let implied = plan_json(&input, &[]);
    assert_eq!(
        (&implied["region"], &implied["nodes"][0]["zone"]),
        (&json!("eu-west-1"), &json!("eu-west-1b"))
    );
    assert!(
        implied["notes"].to_string().contains("us-east-1"),
        "the prices are another region's: {implied}"
    );
    let given = plan(&input, &["--region", "us-west-2"]);
    assert!(
        given.code == 1
            && given
                .stderr
                .contains("names zone eu-west-1b, but the region in use is us-west-2"),
        "{given:?}"
    );
}

#[test]
fn a_catalogue_file_and_karpenters_variables_decide_what_fits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let types = json!([
        {
            "name": "m9x.large",
            "arch": "amd64",
            "vcpus": 2,
            "memory_mib": 8192,
            "max_enis": 3,
            "ipv4_per_eni": 10,
            "zones": ["ap-south-1a"],
            "on_demand": 0.5,
        }
    ]);
    fs::write(&file, types.to_string()).unwrap();
    let cost = |reserved: &str| {
        let mut command = joiner(&[
            "plan",
            "-f",
            "-",
            "-o",
            "json",
            "--catalog",
            file.path().to_str().unwrap(),
        ]);
        run(
            command.env("RESERVED_ENIS", reserved),
            deployment("web", 29, "1m", ""),
        )
        .json()["hourlyCost"]
            .clone()
    };
    assert_eq!((cost("0"), cost("1")), (json!(0.5), json!(1.0)));
}

#[test]
fn an_overlay_applies_without_its_gate_and_extras_stand_beside_the_cost() {
    let overlay = "\n---\n{apiVersion: karpenter.sh/v1alpha1, kind: NodeOverlay, metadata: {name: \
                   half}, spec: {requirements: [], priceAdjustment: -50%}}";
    let pool = POOL.replace(
        "{name: default}",
        "{name: default, annotations: {joiner.sh/node-cost: '0.01'}}",
    );
    let input = [&pool, overlay, &deployment("web", 1, "3", "")].concat();
    let document = plan_json(&input, &[]);
    assert_eq!(
        (&document["hourlyCost"], &document["extras"]["nodeCost"]),
        (&json!(0.0765), &json!(0.01))
    );
    let says_so = |flags| {
        plan(&input, flags)
            .stderr
            .contains("needs --feature-gates NodeOverlay=true")
    };
    assert!(says_so(&[]) && !says_so(&["--feature-gates", "NodeOverlay=true"]));
}

#[test]
fn a_static_pool_is_bought_whole_and_pods_use_its_nodes() {
    let pool = POOL.replace("spec:\n  template:", "spec:\n  replicas: 3\n  template:");
    let plan = plan_json(&[pool, deployment("web", 1, "1", "")].concat(), &[]);
    assert_eq!(column(&plan, "nodes", "instanceType"), ["c6a.large"; 3]);
    assert_eq!(
        (
            pods_in(&plan, "nodes"),
            &plan["hourlyCost"],
            &plan["existingNodes"]
        ),
        (1, &json!(0.2295), &json!([]))
    );
}

#[test]
fn explain_gives_a_pod_the_node_that_plan_gives_it() {
    let fixed = POOL.replace("spec:\n  template:", "spec:\n  replicas: 1\n  template:");
    let buffer = "\n---\n{apiVersion: autoscaling.x-k8s.io/v1beta1, kind: CapacityBuffer, \
                  metadata: {name: spare}, spec: {scalableRef: {kind: Deployment, name: web}, \
                  replicas: 2}}";
    for supply in [fixed, [POOL, buffer].concat()] {
        let input = supply + &deployment("web", 1, "1", "");
        let plan = plan_json(&input, &[]);
        let explain = ["explain", "pod", "web-0", "-f", "-", "-o", "json"];
        let found = run(&mut joiner(&explain), &input).json()["destination"].take();
        let mut nodes = plan["nodes"].as_array().unwrap().iter();
        let planned = nodes.find(|node| node["pods"].to_string().contains("default/web-0"));
        let planned = planned.unwrap();
        assert_eq!(found["node"], planned["name"]);
        assert_eq!(found["new"]["instanceType"], planned["instanceType"]);
    }
}

#[test]
fn a_pod_that_selects_a_node_class_fits_the_new_nodes_of_a_static_pool() {
    let pool = POOL.replace("spec:\n  template:", "spec:\n  replicas: 1\n  template:");
    let web = deployment(
        "web",
        1,
        "1",
        "nodeSelector: {karpenter.k8s.aws/ec2nodeclass: default}",
    );
    assert_eq!(pods_in(&plan_json(&[pool, web].concat(), &[]), "nodes"), 1);
}

#[test]
fn a_capacity_buffer_gets_room() {
    let buffer = "\n---\n{apiVersion: autoscaling.x-k8s.io/v1beta1, kind: CapacityBuffer, \
                  metadata: {name: spare}, spec: {scalableRef: {kind: Deployment, name: web}, \
                  percentage: 50}}";
    assert_eq!(
        pods_in(
            &plan_json(
                &[POOL, buffer, &deployment("web", 4, "1", "")].concat(),
                &[]
            ),
            "nodes"
        ),
        6
    );
}

#[test]
fn timings_go_to_stderr_and_names_cannot_steer_the_terminal() {
    let ran = plan(
        &deployment("web", 1, "1", "nodeSelector: {team: \"\\e[2J\"}"),
        &["--timings"],
    );
    for label in ["read: ", "solve: ", "verify: ", "peak memory: "] {
        assert!(
            ran.stderr.lines().any(|line| line.starts_with(label)) && !ran.stdout.contains(label),
            "{ran:?}"
        );
    }
    assert!(
        ran.stdout.contains("[2J") && !ran.stdout.contains('\u{1b}'),
        "{ran:?}"
    );
}

#[test]
fn a_cluster_and_its_dump_give_the_same_plan() {
    let cluster = ControlPlane::start();
    cluster.install_crds(&run(&mut joiner(&["crds"]), "").stdout);
    let node = "\n---\n{apiVersion: v1, kind: Node, metadata: {name: old}, status: {allocatable: \
                {cpu: 2, memory: 4Gi, pods: 9}, conditions: [{type: Ready, status: 'True'}]}}";
    cluster.apply(&[POOL, node, &deployment("web", 5, "1", "")].concat());
    until("two of five pods are bound", || {
        let pods = cluster.list("/api/v1/pods");
        pods.len() == 5
            && pods
                .iter()
                .filter(|pod| pod["spec"]["nodeName"] == "old")
                .count()
                == 2
    });
    let as_user = |kubeconfig| {
        run(
            joiner(&["plan", "-o", "json"]).env("KUBECONFIG", kubeconfig),
            "",
        )
    };
    let live = as_user(cluster.kubeconfig());
    assert_eq!(
        (
            live.code,
            pods_in(&live.json(), "nodes"),
            &live.json()["hourlyCost"]
        ),
        (0, 3, &json!(0.153)),
        "{live:?}"
    );
    let dump = cluster.kubectl(&["get", "all,nodes,nodepools", "-A", "-o", "yaml"]);
    assert_eq!(plan_json(&dump, &[]), live.json());

    let denied = as_user(cluster.account("nobody", json!([])));
    assert!(
        denied.code == 3 && denied.stderr.contains("cannot list nodepools"),
        "{denied:?}"
    );
}
