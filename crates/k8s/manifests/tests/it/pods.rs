//! Tests that a pod's spec is read as admission and kube-scheduler read it.

use joiner_model::{DoNotDisrupt, Effect, Object, SignedDuration, Taint, keys};

use crate::support::*;

fn requests(spec: &str, others: &[&str]) -> String {
    spec_of(spec, others).requests.to_string()
}

fn asking(name: &str, cpu: &str, more: &str) -> String {
    format!("{{name: {name}, resources: {{requests: {{cpu: {cpu}}}}}, {more}}}")
}

#[test]
fn a_limit_stands_in_only_for_a_missing_request() {
    let spec = "containers: [{name: a, resources: {requests: {cpu: 0}, limits: {cpu: 2, memory: \
                1Gi, nvidia.com/gpu: 1}}}]";
    assert_eq!(requests(spec, &[]), "memory=1Gi, pods=1, nvidia.com/gpu=1");
}

#[test]
fn sidecars_add_to_the_containers_and_to_later_init_containers() {
    let main = asking("main", "1500m", "");
    let sidecar = asking("side", "1", "restartPolicy: Always");
    let total = |init: String| {
        requests(
            &format!("containers: [{main}], initContainers: [{init}]"),
            &[],
        )
    };
    let setup = asking("setup", "3", "");
    assert_eq!(total(sidecar.clone()), "cpu=2500m, pods=1");
    assert_eq!(total(format!("{setup}, {sidecar}")), "cpu=3, pods=1");
    assert_eq!(total(format!("{sidecar}, {setup}")), "cpu=4, pods=1");
}

#[test]
fn pod_level_resources_replace_the_containers_sum() {
    let total = |pod: &str| {
        requests(
            &format!(
                "containers: [{}], resources: {pod}",
                asking("main", "1", "")
            ),
            &[],
        )
    };
    assert_eq!(total("{requests: {cpu: 3}}"), "cpu=3, pods=1");
    assert_eq!(
        total("{limits: {cpu: 4, memory: 2Gi}}"),
        "cpu=1, memory=2Gi, pods=1"
    );
}

#[test]
fn a_limit_range_fills_missing_requests_in_its_own_namespace() {
    let limits = "spec: {limits: [{type: Pod, max: {cpu: 9}}, {type: Container, defaultRequest: \
                  {cpu: 250m}, max: {memory: 1Gi}}]}";
    let spec = "containers: [{name: a}, {name: b, resources: {limits: {cpu: 1}}}]";
    assert_eq!(
        requests(spec, &[&object("v1", "LimitRange", "r", limits)]),
        "cpu=1250m, memory=2Gi, pods=1"
    );
    assert_eq!(
        requests(
            spec,
            &[&object("v1", "LimitRange", "r, namespace: other", limits)]
        ),
        "cpu=1, pods=1"
    );
    let admitted = clean(&[
        &pod("web, uid: u", spec),
        &object("v1", "LimitRange", "r", limits),
    ]);
    assert_eq!(
        pods(&admitted)[0].spec.requests.to_string(),
        "cpu=1, pods=1"
    );
}

#[test]
fn a_runtime_class_adds_overhead_selector_and_tolerations() {
    let fields = "handler: kata, overhead: {podFixed: {cpu: 250m}}, scheduling: {nodeSelector: \
                  {sandbox: kata}, tolerations: [{key: sandbox, operator: Exists}]}";
    let class = object("node.k8s.io/v1", "RuntimeClass", "kata", fields);
    let spec = spec_of(
        &format!(
            "runtimeClassName: kata, containers: [{}]",
            asking("main", "1", "")
        ),
        &[&class],
    );
    assert_eq!(spec.requests.cpu, 1250);
    assert_eq!(spec.node_selector.to_string(), "sandbox In [kata]");
    assert!(spec.tolerates(&Taint::new("sandbox", Effect::NoSchedule)));
}

#[test]
fn priority_comes_from_the_named_class_or_the_default_one() {
    let class = |name, fields| object("scheduling.k8s.io/v1", "PriorityClass", name, fields);
    let classes = [
        class("low", "value: -20"),
        class("usual", "value: 5, globalDefault: true"),
    ];
    let of = |field: &str| {
        spec_of(
            &format!("{CONTAINERS}, {field}"),
            &[&classes[0], &classes[1]],
        )
    };
    assert_eq!(
        (of("priorityClassName: low").priority, of("").priority),
        (-20, 5)
    );
    let critical = of("priorityClassName: system-node-critical");
    assert_eq!(
        (critical.priority, critical.critical),
        (2_000_001_000, true)
    );
    let missing = read(pod(
        "web",
        &format!("{CONTAINERS}, priorityClassName: gone"),
    ));
    assert!(
        missing.warnings[0]
            .message
            .starts_with("PriorityClass gone is not in the input")
    );
}

#[test]
fn the_preemption_policy_comes_from_the_pod_or_its_class() {
    let fields = "value: 7, preemptionPolicy: Never";
    let class = object("scheduling.k8s.io/v1", "PriorityClass", "patient", fields);
    for (field, expected) in [
        ("", false),
        ("preemptionPolicy: Never", true),
        ("priorityClassName: patient", true),
    ] {
        let spec = format!("{CONTAINERS}, {field}");
        let template = format!("spec: {{template: {{spec: {{{spec}}}}}}}");
        let job = object("batch/v1", "Job", "batch", &template);
        let contents = clean(&[&class, &pod("web", &spec), &job]);
        let policies = Vec::from_iter(pods(&contents).iter().map(|pod| pod.never_preempts));
        assert_eq!(policies, [expected; 2], "{field}");
    }
}

#[test]
fn a_container_being_resized_holds_the_larger_size_unless_it_cannot_have_it() {
    let cpu = |wanted: &str, conditions: &str| {
        let status = "containerStatuses: [{name: main, resources: {requests: {cpu: 2}}}]";
        let fields = format!(
            "spec: {{containers: [{}]}}, status: {{{status}, {conditions}}}",
            asking("main", wanted, "")
        );
        pods(&clean(&[&object("v1", "Pod", "web, uid: u", &fields)]))[0]
            .spec
            .requests
            .cpu
    };
    assert_eq!((cpu("1", ""), cpu("3", "")), (2000, 3000));
    assert_eq!(
        cpu(
            "900",
            "conditions: [{type: PodResizePending, status: 'True', reason: Infeasible}]"
        ),
        2000
    );
}

#[test]
fn on_the_host_network_every_port_is_a_host_port() {
    let ports = |network: &str| {
        let containers = "containers: [{name: a, ports: [{containerPort: 80}, {containerPort: 53, \
                          hostPort: 53, protocol: UDP, hostIP: 0.0.0.0}]}], initContainers: \
                          [{name: once, ports: [{containerPort: 1, hostPort: 1}]}]";
        let spec = spec_of(&format!("{containers}, {network}"), &[]);
        spec.host_ports
            .iter()
            .map(|it| format!("{}/{}/{:?}", it.port, it.protocol, it.address))
            .collect::<Vec<_>>()
    };
    assert_eq!(ports(""), ["53/UDP/None"]);
    assert_eq!(ports("hostNetwork: true"), ["80/TCP/None", "53/UDP/None"]);
}

#[test]
fn a_windows_pod_off_the_host_network_needs_an_address() {
    let addresses = |fields: &str| {
        spec_of(&format!("{CONTAINERS}, {fields}"), &[])
            .requests
            .get(keys::WINDOWS_ADDRESS)
    };
    assert_eq!(
        addresses("nodeSelector: {beta.kubernetes.io/os: windows}"),
        1
    );
    assert_eq!(addresses("os: {name: windows}"), 1);
    assert_eq!(addresses("os: {name: windows}, hostNetwork: true"), 0);
    assert_eq!(addresses("os: {name: linux}"), 0);
}

#[test]
fn label_keys_are_merged_into_selectors() {
    let spec = spec_of(
        &format!(
            "{CONTAINERS}, topologySpreadConstraints: [{{topologyKey: \
             failure-domain.beta.kubernetes.io/zone, maxSkew: 2, whenUnsatisfiable: \
             ScheduleAnyway, labelSelector: {{matchLabels: {{app: web}}}}, matchLabelKeys: [tier, \
             absent]}}], affinity: {{podAntiAffinity: \
             {{requiredDuringSchedulingIgnoredDuringExecution: [{{topologyKey: rack, \
             labelSelector: {{}}, mismatchLabelKeys: [tier]}}, {{topologyKey: rack}}]}}}}"
        ),
        &[],
    );
    let spread = &spec.spread[0];
    assert_eq!(
        (
            spread.topology_key.as_str(),
            spread.max_skew,
            spread.required
        ),
        (keys::ZONE, 2, false)
    );
    assert_eq!(
        spread.selector.to_string(),
        "app In [web] and tier In [front]"
    );
    assert_eq!(
        spec.anti_affinity[0].selector.to_string(),
        "tier NotIn [front]"
    );
    assert!(
        !spec.anti_affinity[1].selector.matches(&spec.labels),
        "an absent selector selects nothing"
    );
}

#[test]
fn equal_tolerates_only_its_own_value() {
    let spec = spec_of(
        &format!(
            "{CONTAINERS}, tolerations: [{{key: team}}, {{key: gpu, value: a, effect: NoExecute}}]"
        ),
        &[],
    );
    let tolerates = |key: &str, value: &str, effect| {
        spec.tolerates(&Taint {
            value: value.into(),
            ..Taint::new(key, effect)
        })
    };
    assert!(
        tolerates("team", "", Effect::NoSchedule) && !tolerates("team", "x", Effect::NoSchedule)
    );
    assert!(tolerates("gpu", "a", Effect::NoExecute) && !tolerates("gpu", "a", Effect::NoSchedule));
}

#[test]
fn a_daemon_set_tolerates_a_cordon_but_no_other_taint() {
    let contents = clean(&[&workload("DaemonSet", "agent", "")]);
    let Object::DaemonSet(set) = &contents.objects[0] else {
        panic!("{:?}", contents.objects)
    };
    assert!(
        set.spec
            .tolerates(&Taint::new(keys::UNSCHEDULABLE_TAINT, Effect::NoSchedule))
    );
    assert!(!set.spec.tolerates(&Taint::new(
        "node.kubernetes.io/network-unavailable",
        Effect::NoSchedule
    )));
    assert!(pods(&contents).is_empty());
}

#[test]
fn do_not_disrupt_is_true_or_a_duration() {
    let do_not_disrupt = |text: &str| {
        let metadata = format!("web, annotations: {{karpenter.sh/do-not-disrupt: '{text}'}}");
        pods(&clean(&[&pod(&metadata, CONTAINERS)]))[0]
            .spec
            .do_not_disrupt
    };
    assert_eq!(do_not_disrupt("true"), DoNotDisrupt::Always);
    assert_eq!(
        do_not_disrupt("1h30m"),
        DoNotDisrupt::For(SignedDuration::from_mins(90))
    );
    assert_eq!(
        (do_not_disrupt("false"), do_not_disrupt("0s")),
        (DoNotDisrupt::None, DoNotDisrupt::None)
    );
}
