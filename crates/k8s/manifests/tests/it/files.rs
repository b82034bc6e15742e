//! Tests that the same objects are read however a person or a program has saved them.

use serde_json::{Value, json};

use crate::support::*;

const PLAIN: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  annotations:
    script: |
      ---not a separator
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: main
          resources:
            requests: {cpu: 0.5, memory: 1e9}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: arm # größe
spec:
  template:
    spec:
      requirements: [{key: kubernetes.io/arch, operator: In, values: [arm64]}]
";

#[test]
fn every_way_of_saving_gives_the_same_objects() {
    let values: Vec<Value> = serde_saphyr::from_multiple(PLAIN).unwrap();
    let list = json!({"apiVersion": "v1", "items": values, "kind": "List"});
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{PLAIN}")
            .encode_utf16()
            .flat_map(bytes)
            .collect::<Vec<_>>()
    };
    let (first, second) = PLAIN.split_once("\n---\n").unwrap();
    let texts = [
        ("CRLF", PLAIN.replace('\n', "\r\n")),
        ("CR", PLAIN.replace('\n', "\r")),
        ("BOM", format!("\u{feff}{PLAIN}")),
        (
            "files with BOMs, joined",
            format!("\u{feff}{first}\n---\n\u{feff}{second}"),
        ),
        (
            "comments",
            format!("# top\n{first} # end\n--- # next\n# Source: chart\n{second}# bottom"),
        ),
        (
            "empty documents",
            format!("---\n---\n# nothing\n---\n{first}\n---\nnull\n---\n{{}}\n---\n{second}---\n"),
        ),
        (
            "directives and end markers",
            format!("# top\n%YAML 1.1\n---\n{first}\n...\n%YAML 1.1\n---\n{second}...\n"),
        ),
        (
            "empty keys",
            PLAIN
                .replace("  replicas: 2\n", "  replicas: 2\n  strategy:\n")
                .replace("  name: web", "  labels: {a: }\n  name: web"),
        ),
        (
            "a whole number with a point",
            PLAIN.replace("replicas: 2", "replicas: 2.0"),
        ),
        (
            "a repeated key",
            PLAIN.replace("  replicas: 2\n", "  replicas: 7\n  replicas: 2\n"),
        ),
        (
            "a merge key",
            PLAIN.replace("  replicas: 2\n", "  <<: &two {replicas: 2}\n"),
        ),
        ("YAML list", serde_saphyr::to_string(&list).unwrap()),
        ("JSON list", serde_json::to_string_pretty(&list).unwrap()),
        (
            "JSON with tabs",
            serde_json::to_string_pretty(&list)
                .unwrap()
                .replace("    ", "\t"),
        ),
        ("JSON array", json!(values).to_string()),
        ("JSON lines", format!("{}\n{}\n", values[0], values[1])),
        (
            "JSON documents",
            format!("---\n{}\n---\n{}\n", values[0], values[1]),
        ),
        (
            "a list in a list",
            json!({"apiVersion": "v1", "kind": "List", "items": [list]}).to_string(),
        ),
    ];
    let encoded = [
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
    ];
    let expected = clean(&[PLAIN]);
    assert_eq!(
        pods(&expected)[1].spec.requests.to_string(),
        "cpu=500m, memory=1000000000, pods=1"
    );
    for (name, bytes) in texts
        .map(|(name, text)| (name, text.into_bytes()))
        .into_iter()
        .chain(encoded)
    {
        let contents = read(bytes);
        assert_eq!(
            (contents.errors, contents.warnings),
            (vec![], vec![]),
            "{name}"
        );
        assert_eq!(contents.objects, expected.objects, "{name}");
    }
}

#[test]
fn the_items_of_a_typed_list_take_its_kind() {
    let list = format!(
        "{{items: [{{metadata: {{name: web}}, spec: {{{CONTAINERS}}}}}], kind: PodList, \
         apiVersion: v1}}"
    );
    assert_eq!(pod_ids(&clean(&[&list])), ["default/web"]);
}

#[test]
fn one_anchor_can_be_used_thousands_of_times() {
    let item = |number| {
        format!("- {{apiVersion: v1, kind: Pod, metadata: {{name: p{number}}}, spec: *spec}}\n")
    };
    let items: String = (0..3000).map(item).collect();
    assert_eq!(
        pods(&clean(&[&format!(
            "shared: &spec {{{CONTAINERS}}}\nitems:\n{items}"
        )]))
        .len(),
        3000
    );
}

#[test]
fn other_kinds_are_skipped_and_only_those_with_pods_are_mentioned() {
    let contents = read(
        [
            object("v1", "Secret", "s", "stringData: {password: 12}"),
            object("example.com/v1", "Node", "not-ours", "spec: {size: 3}"),
            object(
                "argoproj.io/v1alpha1",
                "Rollout",
                "r",
                &format!("spec: {{template: {{spec: {{{CONTAINERS}}}}}}}"),
            ),
            workload("Deploymnet", "web", ""),
            "replicaCount: 3".to_owned(),
        ]
        .join("\n---\n"),
    );
    assert_eq!(
        texts(&contents.warnings),
        [
            "in.yaml:5: Rollout r: kind: this kind is not read, so the plan leaves it out",
            "in.yaml:7: Deploymnet web: kind: this kind is not read, so the plan leaves it out; \
             did you mean Deployment?",
            "in.yaml:9: skipped, because it has no apiVersion and kind",
        ]
    );
    assert!(contents.errors.is_empty());
}

#[test]
fn of_two_objects_with_one_name_the_last_counts() {
    let contents = read(
        [
            workload("Deployment", "web", "replicas: 5"),
            workload("Deployment", "web", ""),
        ]
        .join("\n---\n"),
    );
    assert_eq!(pods(&contents).len(), 1);
    assert_eq!(
        texts(&contents.warnings),
        ["in.yaml:3: Deployment default/web: appears more than once; the last one counts"]
    );
}
