//! Which values the chart takes: those of the charts that it replaces, and those of other charts
//! that share the file.

use serde_json::Value;

use super::{CHART, helm};
use crate::support::{Ran, run};

/// Renders the objects and the notes, with no cluster.
fn install(values: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let args = format!(
        "install joiner {CHART} --dry-run=client --output=json --values=- \
         --set=clusterName=demo,crds.enabled=false"
    );
    run(&mut helm(&folder.path().join("none"), &args), values)
}

/// Returns the manifests and the notes.
#[track_caller]
fn rendered(values: &str) -> [String; 2] {
    let ran = install(values);
    assert_eq!(ran.code, 0, "{values}: {}", ran.stderr);
    let release = ran.json();
    [&release["manifest"], &release["info"]["notes"]].map(|it| it.as_str().unwrap().to_owned())
}

fn object(manifests: &str, kind: &str, name: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifests).unwrap();
    let is_wanted = |it: &Value| it["kind"] == kind && it["metadata"]["name"] == name;
    objects.into_iter().find(is_wanted).unwrap()
}

#[test]
fn foreign_keys_change_nothing_and_are_listed() {
    let [manifests, notes] = rendered(
        "{nodePool: {cpu: 4}, startupTaints: [], rds: true, stage: a, nodeClass: {}, \
         settings: {aws: {a: b}, spotToSpotConsolidation: true, featureGates: {warpDrive: 1}}, \
         kubeStateMetrics: {enabled: true}, manager: {rolling: true}}",
    );
    assert_eq!(manifests, rendered("{}")[0]);
    let foreign = "no effect: nodeClass, nodePool, rds, stage, startupTaints, settings.aws, \
                   settings.spotToSpotConsolidation, settings.featureGates.warpDrive.";
    assert!(notes.contains(foreign), "{notes}");
    assert!(
        notes.contains("no effect: kubeStateMetrics, manager.rolling."),
        "{notes}"
    );
}

#[test]
fn a_misspelt_key_is_refused_with_the_right_one() {
    for (values, message) in [
        ("setings: {}", "did you mean settings?"),
        ("dryrun: true", "did you mean dryRun?"),
        ("dry_run: true", "did you mean dryRun?"),
        ("tollerations: []", "did you mean tolerations?"),
        ("wehbook: {}", "did you mean webhook?"),
        ("crd: {}", "did you mean crds?"),
        (
            "settings: {intteruptionQueue: q}",
            "did you mean settings.interruptionQueue?",
        ),
        (
            "settings: {featureGates: {nodeRepeir: true}}",
            "featureGates.nodeRepair?",
        ),
        ("agent: {anything: 1}", "anything"),
    ] {
        let ran = install(values);
        assert!(
            ran.code != 0 && ran.stderr.contains(message),
            "{values}: {}",
            ran.stderr
        );
    }
}

#[test]
fn the_looser_forms_of_the_replaced_charts_give_valid_objects() {
    let [manifests, _] = rendered(
        "
replicas: '3'
terminationGracePeriodSeconds: '45'
podDisruptionBudget: {maxUnavailable: '2'}
logLevel: ''
useDualstackEndpoint: true
controller: {metrics: {port: '9090'}}
settings:
  batchIdleDuration: ''
  preferencePolicy: ''
  disableClusterStateObservability: true
  awsFeatureGates: {nodeClassCEL: false}
  featureGates: {StaticCapacity: false, staticCapacity: true}
agent: {config: 'default:otel', nodeSelector: null}
manager: {autoInstrumentationImage: {java: {repositoryDomain: mirror.example}}}
",
    );
    let spec = &object(&manifests, "Deployment", "joiner")["spec"];
    let pod = &spec["template"]["spec"];
    let budget = object(&manifests, "PodDisruptionBudget", "joiner");
    let numbers = [
        &spec["replicas"],
        &pod["terminationGracePeriodSeconds"],
        &budget["spec"]["maxUnavailable"],
        &pod["containers"][0]["ports"][0]["containerPort"],
    ];
    assert_eq!(numbers, [3, 45, 2, 9090]);
    for part in [
        "DISABLE_CLUSTER_STATE_OBSERVABILITY",
        "AWS_USE_DUALSTACK_ENDPOINT",
        "StaticCapacity=true",
        "0.0.0.0:4317",
        "java-image=mirror.example/adot-autoinstrumentation-java:v",
    ] {
        assert!(manifests.contains(part), "{part}");
    }
    for part in [
        "BATCH_IDLE_DURATION",
        "PREFERENCE_POLICY",
        "StaticCapacity=false",
    ] {
        assert!(!manifests.contains(part), "{part}");
    }
}

#[test]
fn reconciles_are_scraped_under_the_job_that_karpenters_dashboard_names() {
    let rules = |more: &str| {
        let own = "metricRelabelings: [{action: drop, regex: a}]";
        let [manifests, _] = rendered(&format!(
            "{{serviceMonitor: {{enabled: true, {own}}}, {more}}}"
        ));
        let monitor = object(&manifests, "ServiceMonitor", "joiner");
        monitor["spec"]["endpoints"][0]["metricRelabelings"].clone()
    };
    let both = rules("");
    assert_eq!(
        [
            &both[0]["targetLabel"],
            &both[0]["replacement"],
            &both[1]["action"]
        ],
        ["job", "karpenter", "drop"]
    );
    assert_eq!(rules("dryRun: true").as_array().unwrap().len(), 1);
}
