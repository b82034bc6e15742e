//! Tests Joiner's own settings, and the page that is generated from their table.

use std::fmt::Debug;

use joiner_model::{
    ANNOTATION_PREFIX, CLASS_SETTINGS, CLUSTER_SETTINGS, Commitment, POOL_SETTINGS, Setting,
};

use crate::support::*;

fn markdown<T>(prefix: &str, table: &[Setting<T>]) -> String {
    let row = |Setting {
                   key,
                   default,
                   example,
                   meaning,
                   ..
               }: &Setting<T>| {
        let default = if default.is_empty() {
            "none".to_owned()
        } else {
            format!("`{default}`")
        };
        format!("| `{prefix}{key}` | {default} | `{example}` | {meaning} |\n")
    };
    format!(
        "\n| Key | Default | Example | Meaning |\n|---|---|---|---|\n{}\n",
        table.iter().map(row).collect::<String>()
    )
}

#[test]
fn the_page_is_up_to_date() {
    let mut fresh =
        std::fs::read_to_string(joiner_testbed::checkout().join("docs/settings.md")).unwrap();
    for (name, table) in [
        ("cluster", markdown("", CLUSTER_SETTINGS)),
        ("pool", markdown(ANNOTATION_PREFIX, POOL_SETTINGS)),
        ("class", markdown(ANNOTATION_PREFIX, CLASS_SETTINGS)),
    ] {
        let opening = format!("<!-- generated: {name} -->\n");
        let start = fresh.find(&opening).unwrap() + opening.len();
        let end = start + fresh[start..].find("<!-- end -->").unwrap();
        fresh.replace_range(start..end, &table);
    }
    joiner_testbed::manual::assert_fresh("settings.md", &fresh);
}

#[test]
fn stated_defaults_are_the_real_ones_and_examples_change_something() {
    fn check<T: Default + PartialEq + Debug>(table: &[Setting<T>]) {
        for Setting {
            key,
            default,
            example,
            set,
            ..
        } in table
        {
            let after = |text: &str| {
                let mut settings = T::default();
                set(&mut settings, text).map(|()| settings)
            };
            assert!(
                default.is_empty() || after(default) == Ok(T::default()),
                "{key}"
            );
            assert_ne!(after(example).unwrap(), T::default(), "{key}");
        }
    }
    check(CLUSTER_SETTINGS);
    check(POOL_SETTINGS);
    check(CLASS_SETTINGS);
}

#[test]
fn the_config_map_sets_limits_and_commitments() {
    let data = r#"data: {limits: "cpu=10, nodes=3", savings-plans: "compute=1.5\nm6i=2", reserved-instances: c6a.large@us-east-1a=4}"#;
    let settings = clean(&[&object("v1", "ConfigMap", "joiner-settings", data)]).settings;
    assert_eq!(
        (
            settings.cluster_limits["cpu"],
            settings.cluster_limits["nodes"]
        ),
        (10_000, 3)
    );
    assert_eq!(
        settings.commitments,
        [
            Commitment::ReservedInstances {
                instance_type: "c6a.large".into(),
                zone: Some("us-east-1a".into()),
                count: 4
            },
            Commitment::SavingsPlan {
                family: None,
                hourly: 1.5
            },
            Commitment::SavingsPlan {
                family: Some("m6i".into()),
                hourly: 2.0
            },
        ]
    );
}

#[test]
fn unknown_malformed_and_misplaced_settings_are_warned_of_and_the_rest_hold() {
    let contents = read(
        "apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: a
  annotations:
    joiner.sh/node-cost: '0.02'
    joiner.sh/headroom: '0.2'
    joiner.sh/on-demand-flor: '2'
spec:
  template:
    metadata:
      annotations: {joiner.sh/gentle-expiry: 'true'}
    spec: {}",
    );
    assert_eq!(
        texts(&contents.warnings),
        [
            "in.yaml:7: NodePool a: metadata.annotations.joiner.sh/headroom: \"0.2\" is ignored: \
             expected a percentage from 0% to 90%",
            "in.yaml:8: NodePool a: metadata.annotations.joiner.sh/on-demand-flor: unknown \
             setting, ignored; did you mean on-demand-floor?",
            "in.yaml:12: NodePool a: spec.template.metadata.annotations.joiner.sh/gentle-expiry: \
             has no effect on the template; move it to the NodePool's own metadata",
        ]
    );
    assert_eq!(
        pools(&contents)[0].settings,
        joiner_model::PoolSettings {
            node_cost: 0.02,
            ..Default::default()
        }
    );
}

#[test]
fn a_setting_on_another_kind_and_a_second_config_map_are_warned_of() {
    let config = |namespace: &str| {
        object(
            "v1",
            "ConfigMap",
            &format!("joiner-settings, namespace: {namespace}"),
            "",
        )
    };
    let misplaced = workload(
        "Deployment",
        "web, annotations: {joiner.sh/headroom: 10%}",
        "",
    );
    let warnings = texts(&read([misplaced, config("a"), config("b")].join("\n---\n")).warnings);
    assert!(
        warnings[0].ends_with(
            "joiner.sh/headroom: has no effect here; only NodePools and EC2NodeClasses take \
             settings"
        ),
        "{warnings:?}"
    );
    assert!(
        warnings[1].contains("b/joiner-settings: another namespace has a ConfigMap of this name"),
        "{warnings:?}"
    );
}

#[test]
fn a_node_class_takes_its_own_settings() {
    let name = "a, annotations: {joiner.sh/boot-log: 'true', joiner.sh/join-timeout: 0s, \
                joiner.sh/backoff: v1}";
    let class = object(
        "karpenter.k8s.aws/v1",
        "EC2NodeClass",
        name,
        "spec: {amiSelectorTerms: [{alias: al2023@latest}]}",
    );
    let warnings = texts(&read(class).warnings);
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(
        warnings[0].ends_with("unknown setting, ignored; did you mean boot-logs?"),
        "{warnings:?}"
    );
    assert!(
        warnings[1].ends_with("is ignored: expected a duration from 10s to 168h"),
        "{warnings:?}"
    );
}
