//! Bad input is named by file, line and field, and costs no more than the object that it is in.

use joiner_k8s_manifests::{Manifests, Options};
use serde_json::Value;

use crate::support::*;

const DEPLOYMENT: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: first
        - name: second
          resources:
            requests:
              cpu: 1
";

/// Returns the errors and warnings of a document that starts at line 3, between two good ones.
fn diagnostics(document: &str) -> Vec<String> {
    let contents = read(format!(
        "{}\n---\n{document}\n---\n{}",
        pod("before", CONTAINERS),
        pod("after", CONTAINERS)
    ));
    assert!(
        ["default/before", "default/after"]
            .iter()
            .all(|id| pod_ids(&contents).contains(&id.to_string()))
    );
    [texts(&contents.errors), texts(&contents.warnings)].concat()
}

#[test]
fn a_bad_field_is_named_with_its_line() {
    let container = "spec.template.spec.containers[1]";
    for (good, bad, line, message) in [
        (
            "cpu: 1",
            "cpu: banana",
            16,
            format!("{container}.resources.requests.cpu: \"banana\" is not a quantity"),
        ),
        (
            "cpu: 1",
            "nvidia.com/gpu: -1",
            16,
            format!("{container}.resources.requests.nvidia.com/gpu: \"-1\" is negative"),
        ),
        (
            "cpu: 1",
            "cpus: 1",
            14,
            format!("{container}.resources: \"cpus\" is not cpu, memory"),
        ),
        (
            "resources:",
            "resourcez:",
            14,
            format!("{container}.resourcez: unknown field, ignored"),
        ),
        (
            "name: second",
            "name: 2",
            13,
            format!("{container}.name: integer `2`, expected a string; put it in quotes"),
        ),
        (
            "replicas: 2",
            "replicas: -2",
            8,
            "spec.replicas: -2 is negative".into(),
        ),
        (
            "replicas: 2",
            "replicas: ${COUNT}",
            8,
            "spec.replicas: string \"${COUNT}\", expected a whole number below 2^31; fill in the \
             placeholder"
                .into(),
        ),
        (
            "replicas: 2",
            "replicas: 2000000000",
            8,
            "spec.replicas: 2000000000 replicas would pass the limit of 1000000 pods".into(),
        ),
    ] {
        let remarks = diagnostics(&DEPLOYMENT.replace(good, bad));
        let expected = format!("in.yaml:{line}: Deployment default/web: {message}");
        assert!(
            remarks.len() == 1 && remarks[0].starts_with(&expected),
            "{expected}\n{remarks:#?}"
        );
    }
}

#[test]
fn lines_are_right_within_lists_and_in_json() {
    let bad = value(&DEPLOYMENT.replace("cpu: 1", "cpu: banana"));
    let list = serde_json::json!({
        "apiVersion": "v1",
        "kind": "List",
        "items": [value(&pod("fine", CONTAINERS)), bad],
    });
    for text in [
        serde_saphyr::to_string(&list).unwrap(),
        format!("{{}}\n{list:#}"),
        format!("{:#}", list["items"]),
    ] {
        let contents = read(&text);
        let line = text
            .lines()
            .position(|line| line.contains("banana"))
            .unwrap()
            + 1;
        assert_eq!(
            (contents.errors[0].line, pods(&contents).len()),
            (Some(line), 1),
            "{text}"
        );
    }
}

#[test]
fn a_syntax_error_costs_one_document() {
    let remarks = diagnostics(&DEPLOYMENT.replace("  replicas: 2", "  replicas: 2: 3"));
    assert!(
        remarks.len() == 1 && remarks[0].starts_with("in.yaml:8: not valid YAML: "),
        "{remarks:?}"
    );
    let template =
        self::diagnostics(&DEPLOYMENT.replace("replicas: 2", "replicas: {{ .Values.count }}"));
    assert!(
        template[0].starts_with("in.yaml:8: ") && template[0].contains("`helm template`"),
        "{template:?}"
    );
}

#[test]
fn a_pool_with_a_syntax_error_gets_no_default_in_its_place() {
    let contents = read("kind: NodePool\nmetadata:\n\tname: a");
    assert!(
        pools(&contents).is_empty()
            && contents
                .no_pool
                .is_some_and(|cause| cause.contains("not valid YAML"))
    );
}

#[test]
fn a_name_that_kubernetes_would_refuse_is_warned_of() {
    assert_eq!(
        diagnostics(&pod("web, namespace: shop.", CONTAINERS)).len(),
        1
    );
    assert_eq!(
        diagnostics(&pod("'${APP}', namespace: Shop", CONTAINERS)),
        [
            "in.yaml:3: Pod Shop/${APP}: metadata.namespace: \"Shop\" is not a name that \
             Kubernetes allows",
            "in.yaml:3: Pod Shop/${APP}: metadata.name: \"${APP}\" holds a placeholder",
        ]
    );
}

#[test]
fn an_error_does_not_quote_what_may_be_a_secret() {
    for env in ["[PASSWORD=81726354]", "[{name: PASSWORD, value: 81726354}]"] {
        let remarks = diagnostics(&pod(
            "web",
            &format!("containers: [{{name: a, env: {env}}}]"),
        ));
        assert!(
            remarks[0].contains("containers[0].env[0]") && !remarks[0].contains("81726354"),
            "{remarks:?}"
        );
    }
}

#[test]
fn a_version_that_is_no_longer_served_is_named() {
    assert_eq!(
        diagnostics(&DEPLOYMENT.replace("apps/v1", "extensions/v1beta1")),
        [
            "in.yaml:3: Deployment web: apiVersion: extensions/v1beta1 is not read for this kind; \
             use apps/v1"
        ]
    );
}

#[test]
fn the_limit_on_pods_holds_for_autoscalers_and_buffers_too() {
    let target = "scaleTargetRef: {kind: Deployment, name: web}, maxReplicas: 2000000000";
    let autoscaler = object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "h",
        &format!("spec: {{{target}}}"),
    );
    let contents = read_with(
        Options {
            at_max: true,
            ..Options::default()
        },
        format!("{DEPLOYMENT}---\n{autoscaler}"),
    );
    assert!(contents.errors[0].message.contains("limit of 1000000 pods"));
    for size in ["replicas: 2000000000", "percentage: 2000000000"] {
        let spec = format!("spec: {{scalableRef: {{kind: Deployment, name: web}}, {size}}}");
        let contents = read(format!(
            "{DEPLOYMENT}---\n{}",
            object("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", "b", &spec)
        ));
        assert!(
            contents.errors[0].message.contains("limit of 1000000 pods"),
            "{size}"
        );
    }
    let pool = object(
        "karpenter.sh/v1",
        "NodePool",
        "p",
        "spec: {replicas: 2000000000, template: {spec: {}}}",
    );
    assert!(
        read(pool).errors[0]
            .message
            .contains("limit of 100000 nodes")
    );
}

#[test]
fn alias_bombs_and_deep_nesting_are_refused_by_their_limits() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let bomb = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(5000));
    let blocks: String = (0..500)
        .map(|depth| format!("{}a:\n", " ".repeat(depth)))
        .collect();
    let nested =
        |open: &str, close: &str| format!("{}1{}", open.repeat(100_000), close.repeat(100_000));
    for (text, limit) in [
        (bomb, "aliases expand beyond the limit of 100000 values"),
        (
            wide,
            "aliases expand beyond the limit of 100000 values or 16 MiB",
        ),
        (blocks, "deeper than the limit of 64 levels"),
        (nested("[", "]"), "deeper than the limit of 64 levels"),
        (nested("{\"a\":", "}"), "deeper than the limit of 64 levels"),
    ] {
        let errors = texts(&read(&text).errors);
        assert!(
            errors.len() == 1 && errors[0].contains(limit),
            "{limit}: {errors:?}"
        );
    }
}

#[test]
fn text_that_is_not_utf8_is_refused_with_its_line() {
    let error = Manifests::default()
        .read("in.yaml", &b"a: b\n# gr\xf6\xdfe\n"[..])
        .unwrap_err();
    assert!(
        error.to_string().starts_with("line 2 is not UTF-8"),
        "{error}"
    );
}

/// Every value of the examples in turn is replaced by each odd one.
#[test]
fn no_value_in_any_field_causes_a_panic() {
    let odd = value(
        "[null, -1, 2147483647, 1e300, '', 9223372036854775807Ei, '\u{e9}[0].', true, [], [[]], \
         {}, {a: {}}]",
    );
    let examples = [
        include_str!("../../../../../examples/shop.yaml"),
        include_str!("../../../../../examples/nodepool.yaml"),
        include_str!("data/full.yaml"),
    ];
    let mut refused = 0;
    for original in serde_saphyr::from_multiple::<Value>(&examples.join("\n---\n")).unwrap() {
        for pointer in pointers(&original) {
            for replacement in odd.as_array().unwrap() {
                let mut object = original.clone();
                *object.pointer_mut(&pointer).unwrap() = replacement.clone();
                refused += read(object.to_string()).errors.len();
            }
        }
    }
    assert!(refused > 1000, "{refused}");
}
