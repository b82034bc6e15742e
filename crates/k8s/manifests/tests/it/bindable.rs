//! Tests which objects are left to kube-scheduler.

use joiner_k8s_manifests::Decoder;
use joiner_model::Object;

use crate::support::*;

fn needs_scheduler(yaml: &str) -> bool {
    let object = value(yaml);
    let decoded = Decoder::default().apply(object["kind"].as_str().unwrap(), &object);
    match &decoded.objects[..] {
        [Object::Pod(pod)] => pod.needs_scheduler,
        [Object::VolumeClaim { claim, .. }] => claim.needs_scheduler,
        [Object::Volume { volume, .. }] => volume.needs_scheduler,
        _ => panic!("{decoded:?}"),
    }
}

fn pod_needs_scheduler(spec: &str) -> bool {
    needs_scheduler(&pod("web", &format!("{CONTAINERS}, {spec}")))
}

fn node_terms(term: &str) -> String {
    format!("{{nodeSelectorTerms: [{{{term}}}]}}")
}

fn node_affinity(term: &str) -> String {
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    format!(
        "affinity: {{nodeAffinity: {{{required}: {}}}}}",
        node_terms(term)
    )
}

const IN_A_ZONE: &str =
    "matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: [a]}]";

#[test]
fn ordinary_pods_are_bindable() {
    for spec in [
        "schedulerName: default-scheduler, priority: 0, dnsPolicy: ClusterFirst, hostUsers: true",
        "schedulingGates: [], resourceClaims: null",
        "volumes: [{name: a, projected: {sources: []}}, {name: b, emptyDir: {}}]",
        "volumes: [{name: a, persistentVolumeClaim: {claimName: data}}]",
        "tolerations: [{key: a, operator: Exists, effect: NoExecute, tolerationSeconds: 300}]",
        "nodeSelector: {kubernetes.io/arch: arm64}",
        "topologySpreadConstraints: [{maxSkew: 1, topologyKey: a, whenUnsatisfiable: DoNotSchedule}]",
        &node_affinity(IN_A_ZONE),
    ] {
        assert!(!pod_needs_scheduler(spec), "{spec}");
    }
}

#[test]
fn a_pod_with_a_rule_that_joiner_does_not_judge_is_left_to_the_scheduler() {
    for spec in [
        "volumes: [{name: a, awsElasticBlockStore: {volumeID: vol-1}}]",
        "volumes: [{name: a, iscsi: {iqn: x, lun: 0, targetPortal: y}}]",
        "nodeSelector: {beta.kubernetes.io/instance-type: m5.large}",
        "hostUsers: false",
        &node_affinity("matchFields: [{key: metadata.name, operator: In, values: [n]}]"),
    ] {
        assert!(pod_needs_scheduler(spec), "{spec}");
    }
}

#[test]
fn a_pod_with_a_field_of_a_newer_kubernetes_is_left_to_the_scheduler() {
    for spec in [
        "gang: {name: trainers}",
        "volumes: [{name: a, tape: {}}]",
        "initContainers: [{name: a, image: b, needsFeature: c}]",
        "affinity: {rackAffinity: {}}",
        "tolerations: [{key: a, operator: Near, value: '1'}]",
    ] {
        assert!(pod_needs_scheduler(spec), "{spec}");
    }
}

#[test]
fn a_pod_that_is_read_only_in_part_is_left_to_the_scheduler() {
    let term = "matchExpressions: [{key: a, operator: Resembles, values: [b]}]";
    assert!(pod_needs_scheduler(&node_affinity(term)));
}

#[test]
fn only_a_confirmed_claim_that_pods_may_share_is_bindable() {
    let claim = |metadata: &str, mode: &str| {
        let spec = format!("spec: {{accessModes: [{mode}], volumeName: disk}}");
        needs_scheduler(&object("v1", "PersistentVolumeClaim", metadata, &spec))
    };
    let confirmed = "data, annotations: {pv.kubernetes.io/bind-completed: 'yes'}";
    assert!(!claim(confirmed, "ReadWriteOnce"));
    assert!(!claim(confirmed, "ReadWriteMany"));
    assert!(claim(confirmed, "ReadWriteOncePod"));
    assert!(claim("data", "ReadWriteOnce"));
}

#[test]
fn only_a_volume_whose_place_joiner_knows_is_bindable() {
    let volume = |metadata: &str, source: &str| {
        let affinity = node_terms(IN_A_ZONE);
        let spec = format!("spec: {{{source}, nodeAffinity: {{required: {affinity}}}}}");
        needs_scheduler(&object("v1", "PersistentVolume", metadata, &spec))
    };
    let csi = "csi: {driver: ebs.csi.aws.com, volumeHandle: vol-1}";
    assert!(!volume("disk", csi));
    assert!(volume(
        "disk, labels: {topology.kubernetes.io/region: far}",
        csi
    ));
    assert!(volume("disk", "local: {path: /mnt/a}"));
    assert!(volume("disk", "hostPath: {path: /mnt/a}"));
}
