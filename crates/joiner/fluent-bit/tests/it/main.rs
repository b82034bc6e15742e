//! What a configuration is converted to, and what blocks. The agent's own tests run the routes, and
//! compare their records with those of the real Fluent Bit.

mod blockers;
mod files;
mod routes;

use std::collections::BTreeMap;

use joiner_fluent_bit::{Conversion, Severity, Shipper, Variable};
use serde_json::Value;

const MAIN: &str = "/fluent-bit/etc/fluent-bit.conf";
const INPUT: &str =
    "[INPUT]; Name tail; Tag kube.*; Path /var/log/containers/*.log; multiline.parser docker, cri";
const OUTPUT: &str =
    "[OUTPUT]; Name cloudwatch_logs; Match *; log_group_name logs; log_stream_prefix from-";

/// Writes sections in the classic syntax, with a new line in place of each semicolon.
fn classic(sections: &[&str]) -> String {
    sections.join("\n").replace("; ", "\n    ")
}

fn convert_files(command: &[&str], files: &[(&str, &str)]) -> Option<Conversion> {
    let variable = |name: &str| match name {
        "CLUSTER" => Some(Variable::Text("prod".into())),
        "NODE" => Some(Variable::NodeName),
        "HOSTNAME" => Some(Variable::PodName),
        "SECRET" => Some(Variable::Hidden),
        _ => None,
    };
    let node_path = |path: &str| {
        let on_node = path.strip_prefix("/host").unwrap_or(path);
        on_node.starts_with("/var/").then(|| on_node.to_owned())
    };
    joiner_fluent_bit::convert(&Shipper {
        name: "fb",
        command: command.iter().map(|word| (*word).to_owned()).collect(),
        files: BTreeMap::from_iter(files.iter().copied()),
        variable: &variable,
        node_path: &node_path,
        region: Some("eu-west-1"),
    })
}

fn convert(sections: &[&str]) -> Conversion {
    convert_files(&[], &[(MAIN, &classic(sections))]).unwrap()
}

fn routes_of(conversion: &Conversion) -> &[Value] {
    let routes = conversion.config["joiner"]["logs"]["routes"].as_array();
    routes.map_or(&[], Vec::as_slice)
}

/// Returns the routes of a configuration that has no blocker.
fn routes(sections: &[&str]) -> Vec<Value> {
    let conversion = convert(sections);
    assert_eq!(lines(&conversion, Severity::Blocker, sections), [""; 0]);
    routes_of(&conversion).to_vec()
}

/// Returns the line that each finding of a severity is about.
fn lines(conversion: &Conversion, severity: Severity, sections: &[&str]) -> Vec<String> {
    let text = classic(sections);
    let findings = conversion.findings.iter();
    findings
        .filter(|finding| finding.severity == severity)
        .map(|finding| match &finding.line {
            Some(line) => text.lines().nth(line.number - 1).unwrap().trim().to_owned(),
            None => finding.message.clone(),
        })
        .collect()
}
