//! Parses user data as each AMI family would, into the settings that the checks compare. No value
//! that may be a secret is kept.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use joiner_apimachinery::json::{self, items, text};
use mail_parser::{MessageParser, MimeHeaders};
use regex::Regex;
use serde_json::Value;
use toml_edit::{DocumentMut, Item};

/// An operating system, which decides what format the user data must have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NodeOs {
    Al2,
    Al2023,
    Bottlerocket,
    Windows,
}

/// Whether a value is computed when the script runs, so that it cannot be checked.
pub(super) fn is_computed(value: &str) -> bool {
    value.contains(['$', '`']) || value.starts_with('(')
}

/// What a node's user data says about joining the cluster.
#[derive(Debug, Clone, Default)]
pub(super) struct ParsedUserData {
    /// The system whose bootstrap the user data uses. It is `None` for any other, such as kOps's.
    pub joins_as: Option<NodeOs>,
    pub calls_bootstrap_sh: bool,
    pub is_powershell: bool,
    pub node_config_error: Option<String>,
    /// The user data parsed as TOML. The error is the number of the line that is wrong.
    pub toml: Option<Result<DocumentMut, usize>>,
    /// The scripts' lines, without comments.
    pub script: String,
    pub cluster_name: Option<String>,
    pub endpoint: Option<String>,
    pub ca_bundle: Option<String>,
    pub service_cidr: Option<String>,
    /// The kubelet's flags, each as its name without dashes and its value.
    pub flags: Vec<(String, String)>,
    pub labels: Vec<String>,
    /// The reserved amounts, by flag (such as `kube-reserved`) and resource.
    pub reserved: BTreeMap<(&'static str, String), String>,
}

const RESERVATIONS: [(&str, &str); 2] = [
    ("kube-reserved", "kubeReserved"),
    ("system-reserved", "systemReserved"),
];

impl ParsedUserData {
    pub fn read(data: &str) -> Self {
        let data = data.replace("\r\n", "\n");
        let mut parsed = Self::default();
        let header = data
            .trim_start()
            .split(':')
            .next()
            .unwrap_or_default()
            .to_lowercase();
        if ["mime-version", "content-type"].contains(&header.as_str()) {
            parsed.read_archive(data.trim_start());
        } else if data.contains("<powershell>")
            || data.contains("AWS::EC2Launch")
            || data.contains("executeScript")
        {
            parsed.is_powershell = true;
            parsed.read_script(&data);
        } else if data.contains("node.eks.aws/") && !data.trim_start().starts_with("#!") {
            parsed.read_node_config(&data);
        } else {
            parsed.read_script(&data);
            parsed.read_toml(&data);
        }
        for (name, value) in parsed.flags.clone() {
            let pairs = value.split(',').filter_map(|pair| pair.split_once('='));
            if name == "node-labels" {
                parsed.labels.extend(pairs.map(|(key, _)| key.to_owned()));
            } else if let Some((flag, _)) = RESERVATIONS.iter().find(|(flag, _)| *flag == name) {
                parsed.reserved.extend(
                    pairs.map(|(resource, amount)| {
                        ((*flag, resource.to_owned()), amount.to_owned())
                    }),
                );
            }
        }
        parsed
    }

    fn read_archive(&mut self, data: &str) {
        let Some(message) = MessageParser::default().parse(data) else {
            return;
        };
        for part in message.parts.iter().filter(|part| !part.is_multipart()) {
            let body = String::from_utf8_lossy(part.contents());
            if part.is_content_type("application", "node.eks.aws") {
                self.read_node_config(&body);
            } else {
                self.read_script(&body);
            }
        }
    }

    /// Reads one NodeConfig. A later one overrides the settings of earlier ones, and adds to their
    /// flags.
    fn read_node_config(&mut self, body: &str) {
        let options =
            serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        let config = match serde_saphyr::from_multiple_with_options::<Value>(body, options) {
            Ok(documents) => documents.into_iter().next().unwrap_or_default(),
            Err(error) => {
                let place = error
                    .location()
                    .map(|place| format!(" at its line {}", place.line()))
                    .unwrap_or_default();
                self.node_config_error = Some(format!("is not valid YAML{place}"));
                return;
            }
        };
        self.node_config_error = self
            .node_config_error
            .take()
            .or_else(|| node_config_fault(&config));
        self.joins_as = Some(NodeOs::Al2023);
        let cluster = &config["spec"]["cluster"];
        let kubelet = &config["spec"]["kubelet"];
        self.set_cluster(
            ["name", "apiServerEndpoint", "certificateAuthority", "cidr"]
                .map(|key| cluster[key].as_str()),
        );
        items(&kubelet["flags"]).for_each(|flag| self.read_flags(text(flag)));
        for (flag, key) in RESERVATIONS {
            for (resource, amount) in json::entries(&kubelet["config"][key]) {
                let amount = amount
                    .as_str()
                    .map_or_else(|| amount.to_string(), str::to_owned);
                self.reserved.insert((flag, resource.clone()), amount);
            }
        }
    }

    fn read_toml(&mut self, data: &str) {
        let line = |error: toml_edit::TomlError| {
            error
                .span()
                .and_then(|span| data.get(..span.start))
                .unwrap_or_default()
                .split('\n')
                .count()
        };
        let parsed = data.parse::<DocumentMut>().map_err(line);
        if let Some(kubernetes) = parsed
            .as_ref()
            .ok()
            .and_then(|all| all.get("settings")?.get("kubernetes"))
        {
            self.joins_as = Some(NodeOs::Bottlerocket);
            let [name, endpoint, ca_bundle] = ["cluster-name", "api-server", "cluster-certificate"]
                .map(|key| kubernetes.get(key).and_then(Item::as_str));
            self.set_cluster([name, endpoint, ca_bundle, None]);
            let entries = |key| {
                kubernetes
                    .get(key)
                    .and_then(Item::as_table_like)
                    .into_iter()
                    .flat_map(|table| table.iter())
            };
            self.labels
                .extend(entries("node-labels").map(|(key, _)| key.to_owned()));
            for (flag, _) in RESERVATIONS {
                let amounts = entries(flag)
                    .filter_map(|(resource, amount)| Some((resource, amount.as_str()?)));
                self.reserved
                    .extend(amounts.map(|(resource, amount)| {
                        ((flag, resource.to_owned()), amount.to_owned())
                    }));
            }
        }
        self.toml = Some(parsed);
    }

    fn read_script(&mut self, body: &str) {
        static BOOTSTRAP: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?m)(?:^|&&|;)[ \t]*(?:- +|sudo +|exec +|(?:/bin/)?bash +)*/etc/eks/bootstrap\.sh[ \t]+(.*)")
                .expect("a valid expression")
        });
        let lines = body
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let script = (lines.collect::<Vec<_>>().join("\n") + "\n")
            .replace("\\\n", " ")
            .replace("`\n", " ");
        for call in BOOTSTRAP.captures_iter(&script) {
            self.calls_bootstrap_sh = true;
            self.joins_as = self.joins_as.or(Some(NodeOs::Al2));
            let words = shlex::split(&call[1]).unwrap_or_default();
            let names = [
                "--apiserver-endpoint",
                "--b64-cluster-ca",
                "--service-ipv6-cidr",
                "--kubelet-extra-args",
            ];
            let [endpoint, ca_bundle, range, flags] = names.map(|name| word_after(&words, name));
            self.set_cluster([first_operand(&words), endpoint, ca_bundle, range]);
            self.read_flags(flags.unwrap_or_default());
        }
        // On Windows, the bootstrap script's path is often in a variable, so its call is recognized
        // by its one required parameter.
        for call in script
            .lines()
            .filter_map(|line| line.find("-EKSClusterName").map(|at| &line[at..]))
        {
            self.joins_as = Some(NodeOs::Windows);
            let words = shlex::split(&call.replace('\\', "/")).unwrap_or_default();
            let names = [
                "-EKSClusterName",
                "-APIServerEndpoint",
                "-Base64ClusterCA",
                "-ServiceCIDR",
            ];
            self.set_cluster(names.map(|name| word_after(&words, name)));
            self.read_flags(word_after(&words, "-KubeletExtraArgs").unwrap_or_default());
        }
        self.script += &script;
    }

    fn set_cluster(&mut self, values: [Option<&str>; 4]) {
        let fields = [
            &mut self.cluster_name,
            &mut self.endpoint,
            &mut self.ca_bundle,
            &mut self.service_cidr,
        ];
        for (field, value) in fields.into_iter().zip(values) {
            *field = value
                .filter(|value| !value.is_empty())
                .map(str::to_owned)
                .or(field.take());
        }
    }

    fn read_flags(&mut self, line: &str) {
        for word in line
            .split_whitespace()
            .map(|word| word.replace(['"', '\''], ""))
        {
            match (word.strip_prefix("--"), self.flags.last_mut()) {
                (Some(flag), _) => {
                    let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
                    self.flags.push((name.replace('_', "-"), value.to_owned()));
                }
                (None, Some((_, value))) if value.is_empty() => *value = word,
                (None, _) => {}
            }
        }
    }
}

fn node_config_fault(config: &Value) -> Option<String> {
    let spec = &config["spec"];
    let is_text_list = |value: &Value| {
        value
            .as_array()
            .is_some_and(|list| list.iter().all(Value::is_string))
    };
    type Fits = fn(&Value) -> bool;
    let shapes: [(&str, &str, Fits); 6] = [
        ("/cluster", "a mapping", Value::is_object),
        ("/cluster/name", "text", Value::is_string),
        ("/kubelet", "a mapping", Value::is_object),
        ("/kubelet/config", "a mapping", Value::is_object),
        ("/kubelet/flags", "a list of texts", is_text_list),
        ("/containerd/config", "text", Value::is_string),
    ];
    if config["apiVersion"] != "node.eks.aws/v1alpha1" || config["kind"] != "NodeConfig" {
        return Some("lacks apiVersion node.eks.aws/v1alpha1 or kind NodeConfig".to_owned());
    }
    let (path, shape, _) = shapes.iter().find(|(path, _, fits)| {
        spec.pointer(path)
            .is_some_and(|value| !value.is_null() && !fits(value))
    })?;
    Some(format!(
        "has a spec{} that is not {shape}",
        path.replace('/', ".")
    ))
}

fn word_after<'a>(words: &'a [String], name: &str) -> Option<&'a str> {
    words
        .windows(2)
        .rfind(|pair| pair[0].eq_ignore_ascii_case(name))
        .map(|pair| pair[1].as_str())
}

/// Returns the cluster's name from the arguments of bootstrap.sh. Each option takes a value, so
/// only every second word can be the name.
fn first_operand(words: &[String]) -> Option<&str> {
    words
        .iter()
        .step_by(2)
        .find(|word| !word.starts_with("--"))
        .map(String::as_str)
}
