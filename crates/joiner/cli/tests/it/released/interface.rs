//! The released flags, exit statuses, JSON keys, metrics, settings, CRD fields and chart values.

use joiner_testbed::released::{Interface, read_fixture};
use serde_json::Value;

use super::{assert_has_released_keys, run_on_fixtures};
use crate::support::{joiner, root};

fn read(path: &str) -> String {
    std::fs::read_to_string(root().join(path)).unwrap()
}

#[test]
fn every_released_flag_keeps_its_variable_and_default() {
    Interface::of_help("joiner", &|| joiner(&[])).assert_includes_list("joiner-flags");
}

#[test]
fn recorded_commands_keep_their_exit_status_and_json_keys() {
    for line in read_fixture("commands.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
    {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let [status, output, args] = cells[..] else {
            panic!("{line}")
        };
        let ran = run_on_fixtures(args);
        assert_eq!(ran.code.to_string(), status, "joiner {args}: {ran:#?}");
        if output != "-" {
            // YAML includes JSON, so this reads both kinds of output.
            assert_has_released_keys(output, &serde_saphyr::from_str(&ran.stdout).unwrap());
        }
    }
}

#[test]
fn every_released_metric_is_documented_with_its_labels() {
    Interface::of_metrics_page("controller-metrics.md").assert_includes_list("controller-metrics");
}

/// The page is generated from the table of settings, and another test fails when it is stale.
#[test]
fn every_released_setting_keeps_its_place_and_default() {
    let mut settings = Interface::default();
    for section in read("docs/settings.md").split("<!-- generated: ").skip(1) {
        let (place, table) = section.split_once(" -->").unwrap();
        for row in table.lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<_> = row
                .split('|')
                .map(|cell| cell.trim().trim_matches('`'))
                .collect();
            settings.add(
                &format!("{place} {}", cells[1]),
                [format!("default {}", cells[2])],
            );
        }
    }
    settings.assert_includes_list("settings");
}

#[test]
fn the_crds_keep_every_released_field() {
    let mut fields = Interface::default();
    for crd in run_on_fixtures("crds -o json").json()["items"]
        .as_array()
        .unwrap()
    {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let spec = &crd["spec"];
        for version in spec["versions"].as_array().unwrap() {
            let name = format!(
                "{}/{}",
                text(&spec["names"]["kind"]),
                text(&version["name"])
            );
            fields.add(
                &name,
                [text(&crd["metadata"]["name"]), text(&spec["scope"])],
            );
            fields.add(
                &name,
                spec["names"]["shortNames"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(text),
            );
            fields.add_schema(&name, &version["schema"]["openAPIV3Schema"]);
        }
    }
    fields.assert_includes_list("crds");
}

#[test]
fn the_chart_keeps_every_released_value_with_its_type_and_default() {
    fn add_defaults(values: &mut Interface, path: &str, value: &Value) {
        match value {
            Value::Object(members) => {
                for (key, member) in members {
                    add_defaults(values, &format!("{path}.{key}"), member);
                }
            }
            Value::Null | Value::Array(_) => {}
            scalar => values.add(path, [format!("default {scalar}")]),
        }
    }
    let mut values = Interface::default();
    let schema = serde_json::from_str(&read("charts/joiner/values.schema.json")).unwrap();
    let defaults = serde_saphyr::from_str(&read("charts/joiner/values.yaml")).unwrap();
    values.add_schema("Values", &schema);
    add_defaults(&mut values, "Values", &defaults);
    values.assert_includes_list("chart-values");
}

/// `joiner infra` finds what it made earlier by these names and tags, and CloudFormation by these
/// logical ids. Long and odd cluster names are shortened with a digest.
#[test]
fn the_resources_in_aws_keep_their_names_and_tags() {
    let mut resources = Interface::default();
    for cluster in [
        "test",
        "a-rather-long-cluster-name.eu-west-1.k8s.example.com",
    ] {
        let template = run_on_fixtures(&format!(
            "infra render --format cloudformation --cluster-name {cluster} --region eu-west-1 \
             --account-id 111122223333 --agent-service-account agent \
             --self-managed --oidc-issuer https://example.com"
        ));
        let template: Value = serde_saphyr::from_str(&template.stdout).unwrap();
        for (id, resource) in template["Resources"].as_object().unwrap() {
            let entry = format!("{cluster} {id}");
            let properties = resource["Properties"].as_object().unwrap();
            let names = properties.iter().filter(|(key, _)| key.ends_with("Name"));
            let tags = resource["Properties"]["Tags"]
                .as_array()
                .into_iter()
                .flatten();
            resources.add(&entry, names.map(|(key, name)| format!("{key} {name}")));
            resources.add(
                &entry,
                tags.map(|tag| format!("tag {}={}", tag["Key"], tag["Value"])),
            );
        }
    }
    resources.assert_includes_list("aws-infra");
}
