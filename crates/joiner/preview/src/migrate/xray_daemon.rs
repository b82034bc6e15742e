//! Carries over the X-Ray daemon's flags and its YAML file, as the agent's `traces` section.

use serde_json::{Value, json};

use super::Severity::Blocker;
use super::carried::Carried;
use super::container::{Container, normalize};
use super::{MigrationFinding, text};

const ID: &str = "xray-config";

/// One setting of the daemon. A flag wins over the file.
struct Setting {
    flags: &'static [&'static str],
    /// Its key in the file.
    key: &'static str,
    /// Its key under `traces`, if the agent has one.
    equivalent: Option<&'static str>,
}

const SETTINGS: [Setting; 7] = [
    Setting {
        flags: &["b", "bind"],
        key: "Socket.UDPAddress",
        equivalent: Some("traces_collected.xray.bind_address"),
    },
    Setting {
        flags: &["t", "bind-tcp"],
        key: "Socket.TCPAddress",
        equivalent: Some("traces_collected.xray.tcp_proxy.bind_address"),
    },
    Setting {
        flags: &["n", "region"],
        key: "Region",
        equivalent: Some("region_override"),
    },
    Setting {
        flags: &["r", "role-arn"],
        key: "RoleARN",
        equivalent: Some("credentials.role_arn"),
    },
    Setting {
        flags: &[],
        key: "Endpoint",
        equivalent: Some("endpoint_override"),
    },
    Setting {
        flags: &["p", "proxy-address"],
        key: "ProxyAddress",
        equivalent: None,
    },
    Setting {
        flags: &[],
        key: "NoVerifySSL",
        equivalent: None,
    },
];

/// Returns the last value of a flag. As in any Go program, it may have one dash or two.
fn flag<'a>(words: &[&'a str], names: &[&str]) -> Option<&'a str> {
    let value_at = |(index, word): (usize, &&'a str)| {
        let word = word.strip_prefix('-')?.trim_start_matches('-');
        let (name, value) = match word.split_once('=') {
            Some(both) => both,
            None => (word, *words.get(index + 1)?),
        };
        names.contains(&name).then_some(value)
    };
    words.iter().enumerate().rev().find_map(value_at)
}

pub(super) fn convert(container: &Container) -> Carried {
    let line = container.command_line();
    // The daemon may be started by a shell, whose script is one argument.
    let words: Vec<_> = line.iter().flat_map(|it| it.split_whitespace()).collect();
    let start = words.iter().rposition(|word| word.ends_with("xray"));
    let words = &words[start.unwrap_or(0)..];
    let file = match flag(words, &["c", "config"]) {
        Some(path) => match container.files().get(&normalize(path)) {
            Some(file) => Some(file),
            None => return Carried::not_found(container),
        },
        None => None,
    };
    let mut stated = Value::Null;
    if let Some(file) = file {
        let options = serde_saphyr::options! { with_snippet: false };
        match serde_saphyr::from_str_with_options(&file.text, options) {
            Ok(parsed) => stated = parsed,
            Err(error) => return Carried::blocked(file.blocker_for(ID, &error.to_string())),
        }
    }

    let mut traces = json!({"traces_collected": {"xray": {}}});
    let mut findings = Vec::new();
    for setting in &SETTINGS {
        let from_flag = flag(words, setting.flags);
        let value = match setting.key.split('.').fold(&stated, |it, key| &it[key]) {
            Value::Bool(true) => "true",
            other => text(other),
        };
        let value = from_flag.unwrap_or(value);
        match (setting.equivalent, file) {
            _ if value.is_empty() => {}
            (Some(key), _) if key.ends_with("bind_address") => {
                // The old pod's own address means nothing on the node, so only the port is kept.
                let port = value.rsplit(':').next().unwrap_or_default();
                if port != "2000" {
                    set(&mut traces, key, &format!(":{port}"));
                }
            }
            (Some(key), _) => set(&mut traces, key, value),
            (None, Some(file)) if from_flag.is_none() => {
                findings.push(file.blocker_for(ID, &format!("{} is not supported", setting.key)));
            }
            (None, _) => {
                let name = setting.flags.last().unwrap_or(&setting.key);
                let message = format!("{}: `--{name}` is not supported", container.workload());
                findings.push(MigrationFinding::new(Blocker, ID, message));
            }
        }
    }
    Carried {
        config: json!({"traces": traces}),
        values: Value::Null,
        findings,
    }
}

fn set(traces: &mut Value, key: &str, value: &str) {
    *key.split('.').fold(traces, |it, key| &mut it[key]) = value.into();
}
