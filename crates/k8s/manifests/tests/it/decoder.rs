//! Tests the decoding of objects as a watch delivers them.

use std::sync::Arc;

use joiner_k8s_manifests::{Decoder, RESOURCES, Resource};
use joiner_model::{Object, Settings};

use crate::support::*;

fn apply(decoder: &mut Decoder, yaml: &str) -> Vec<Object> {
    let object = value(yaml);
    let decoded = decoder.apply(object["kind"].as_str().unwrap(), &object);
    assert_eq!((decoded.error, decoded.warnings), (None, vec![]));
    decoded.objects
}

#[test]
fn the_pods_of_a_daemon_set_share_one_spec_and_owner() {
    let mut decoder = Decoder::default();
    let [a, b] = ["a", "b"].map(|node| {
        let pin = format!(
            "{{nodeSelectorTerms: [{{matchFields: [{{key: metadata.name, operator: In, values: \
             [{node}]}}]}}]}}"
        );
        let spec = format!(
            "{CONTAINERS}, nodeName: {node}, affinity: {{nodeAffinity: \
             {{requiredDuringSchedulingIgnoredDuringExecution: {pin}}}}}"
        );
        let metadata = format!(
            "agent-{node}, ownerReferences: [{{kind: DaemonSet, name: agent, controller: true}}]"
        );
        let Object::Pod(pod) = apply(&mut decoder, &pod(&metadata, &spec)).remove(0) else {
            panic!()
        };
        pod
    });
    assert!(
        Arc::ptr_eq(&a.spec, &b.spec)
            && Arc::ptr_eq(a.owner.as_ref().unwrap(), b.owner.as_ref().unwrap())
    );
}

#[test]
fn a_limit_range_changes_the_daemon_sets_of_its_namespace_as_it_comes_and_goes() {
    let cpu = |objects: Vec<Object>| match &objects[..] {
        [Object::DaemonSet(set)] => set.spec.requests.cpu,
        other => panic!("{other:?}"),
    };
    let mut decoder = Decoder::default();
    apply(
        &mut decoder,
        &workload("DaemonSet", "elsewhere, namespace: other", ""),
    );
    assert_eq!(
        cpu(apply(&mut decoder, &workload("DaemonSet", "agent", ""))),
        0
    );
    let range = object(
        "v1",
        "LimitRange",
        "r",
        "spec: {limits: [{type: Container, defaultRequest: {cpu: 1}}]}",
    );
    assert_eq!(cpu(apply(&mut decoder, &range)), 1000);
    assert_eq!(cpu(decoder.delete("LimitRange", "default", "r")), 0);
    decoder.delete("DaemonSet", "default", "agent");
    assert_eq!(apply(&mut decoder, &range), []);
}

#[test]
fn the_config_map_is_laid_over_the_flags_until_it_is_deleted() {
    let flags = Settings {
        reserved_enis: 1,
        ..Settings::default()
    };
    let mut decoder = Decoder::new(flags.clone());
    let config = |name| object("v1", "ConfigMap", name, "data: {bind-pods: 'false'}");
    assert_eq!(apply(&mut decoder, &config("other")), []);
    let configured = Settings {
        bind_pods: false,
        ..flags.clone()
    };
    assert_eq!(
        apply(&mut decoder, &config("joiner-settings")),
        [Object::Settings(Arc::new(configured))]
    );
    assert_eq!(
        decoder.delete("ConfigMap", "default", "joiner-settings"),
        [Object::Settings(Arc::new(flags))]
    );
}

#[test]
fn pools_and_claims_of_auto_mode_are_left_to_it() {
    let spec = "{nodeClassRef: {group: eks.amazonaws.com, kind: NodeClass, name: default}, \
                requirements: []}";
    let mut decoder = Decoder::default();
    assert_eq!(
        apply(
            &mut decoder,
            &object(
                "karpenter.sh/v1",
                "NodePool",
                "p",
                &format!("spec: {{template: {{spec: {spec}}}}}")
            )
        ),
        []
    );
    assert_eq!(
        apply(
            &mut decoder,
            &object(
                "karpenter.sh/v1",
                "NodeClaim",
                "c",
                &format!("spec: {spec}")
            )
        ),
        []
    );
}

#[test]
fn a_claim_with_a_bad_field_stays_in_view() {
    let fields = "spec: {requirements: []}, status: {providerID: 'aws:///a/i-1', capacity: {cpu: \
                  2, nvidia.com/gpu: -1}}";
    let decoded = Decoder::default().apply(
        "NodeClaim",
        &value(&object("karpenter.sh/v1", "NodeClaim", "c", fields)),
    );
    let [Object::NodeClaim(claim)] = &decoded.objects[..] else {
        panic!("{decoded:?}")
    };
    assert_eq!(
        (
            claim.status.provider_id.as_deref(),
            claim.status.capacity.cpu
        ),
        (Some("aws:///a/i-1"), 2000)
    );
    assert_eq!(
        texts(&decoded.warnings),
        ["NodeClaim c: status.capacity.nvidia.com/gpu: \"-1\" is negative; ignored"]
    );
}

#[test]
fn an_object_that_is_read_in_part_says_so() {
    let is_partly_read = |yaml: String| {
        let object = value(&yaml);
        let decoded = Decoder::default().apply(object["kind"].as_str().unwrap(), &object);
        match &decoded.objects[..] {
            [Object::Pod(pod)] => pod.partly_read,
            [Object::Node(node)] => node.partly_read,
            [Object::NodeClaim(claim)] => claim.partly_read,
            [Object::PodDisruptionBudget(budget)] => budget.partly_read,
            _ => panic!("{decoded:?}"),
        }
    };
    for (effect, operator, expected) in [("NoSchedule", "In", false), ("Novel", "Novel", true)] {
        let taints = format!("[{{key: a, effect: {effect}}}]");
        let selector =
            format!("{{matchExpressions: [{{key: a, operator: {operator}, values: [b]}}]}}");
        let claim = format!("spec: {{requirements: [], taints: {taints}}}");
        let budget = format!("spec: {{selector: {selector}}}");
        let objects = [
            pod("p", &format!("{CONTAINERS}, tolerations: {taints}")),
            object("v1", "Node", "node", &format!("spec: {{taints: {taints}}}")),
            object("karpenter.sh/v1", "NodeClaim", "c", &claim),
            object("policy/v1", "PodDisruptionBudget", "b", &budget),
        ];
        assert_eq!(objects.map(is_partly_read), [expected; 4]);
    }
}

#[test]
fn a_daemon_set_with_a_bad_field_keeps_its_room() {
    let mut set = value(&workload("DaemonSet", "agent", ""));
    let spec = &mut set["spec"]["template"]["spec"];
    spec["tolerations"] = value("[{key: a, effect: Novel}]");
    spec["containers"][0]["resources"] = value("{requests: {cpu: 1}}");
    let decoded = Decoder::default().apply("DaemonSet", &set);
    assert_eq!(decoded.warnings.len(), 1);
    assert!(
        matches!(&decoded.objects[..], [Object::DaemonSet(set)] if set.spec.requests.cpu == 1000)
    );
}

#[test]
fn a_volume_that_can_no_longer_be_read_is_withdrawn() {
    let withdrawn = |operator: &str| {
        let term = format!("{{matchExpressions: [{{key: a, operator: {operator}, values: [b]}}]}}");
        let spec = format!("spec: {{nodeAffinity: {{required: {{nodeSelectorTerms: [{term}]}}}}}}");
        let volume = value(&object("v1", "PersistentVolume", "disk", &spec));
        let decoded = Decoder::default().apply("PersistentVolume", &volume);
        decoded.withdrawn.map(|key| key.to_string())
    };
    assert_eq!(withdrawn("In"), None);
    assert_eq!(withdrawn("Novel").unwrap(), "PersistentVolume disk");
}

#[test]
fn a_budget_whose_status_lags_allows_nothing() {
    let allowed = |observed: u32| {
        let fields = format!(
            "spec: {{minAvailable: 50%}}, status: {{observedGeneration: {observed}, \
             disruptionsAllowed: 3}}"
        );
        match &apply(
            &mut Decoder::default(),
            &object(
                "policy/v1",
                "PodDisruptionBudget",
                "b, generation: 2",
                &fields,
            ),
        )[0]
        {
            Object::PodDisruptionBudget(budget) => budget.disruptions_allowed,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!((allowed(2), allowed(1)), (3, 0));
}

#[test]
fn each_kind_of_record_has_one_resource() {
    for resource in RESOURCES {
        if let Some(kind) = resource.record {
            assert_eq!(
                (Resource::of(kind), kind.as_str()),
                (resource, resource.kind)
            );
        }
    }
}

#[test]
fn a_field_names_the_node_and_an_empty_spread_selector_counts_no_pod() {
    let spec = format!(
        "{CONTAINERS}, affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: \
         {{nodeSelectorTerms: [{{matchFields: [{{key: metadata.name, operator: In, values: \
         [a]}}]}}]}}}}}}, topologySpreadConstraints: [{{topologyKey: zone, maxSkew: 1, \
         whenUnsatisfiable: DoNotSchedule, labelSelector: {{}}}}]"
    );
    let Object::Pod(pod) = apply(&mut Decoder::default(), &pod("web", &spec)).remove(0) else {
        panic!()
    };
    assert_eq!(pod.spec.node_terms[0].to_string(), "metadata.name In [a]");
    assert!(!pod.spec.spread[0].selector.matches(&pod.spec.labels));
}
