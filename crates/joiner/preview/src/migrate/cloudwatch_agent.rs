//! Carries over the CloudWatch agent's JSON and its Prometheus file. The agent's own parsers say
//! what of them cannot be carried.

use joiner_agent_base::config::{ConfigFile, variables};
use joiner_agent_logs::settings::LogSettings;
use joiner_agent_metrics::prometheus::{self, config::PrometheusConfig};
use joiner_apimachinery::json::entries;
use serde_json::{Value, json};

use super::carried::{Carried, add};
use super::container::{Container, Variable, below, normalize};
use super::mounted_file::MountedFile;
use super::telemetry::example_host;
use super::{MigrationFinding, items, kind, text};

const ID: &str = "agent-config";
const PROMETHEUS_ID: &str = "prometheus-config";
/// The agent joins all files of a folder with this name, on Linux and on Windows.
const CONFIG_FOLDER: &str = "cwagentconfig";
/// It reads these files too.
const CONFIG_FILES: [&str; 2] = ["default_linux_config.json", "amazon-cloudwatch-agent.json"];
const CONFIG_VARIABLE: &str = "CW_CONFIG_CONTENT";
const PROMETHEUS: &str = "/logs/metrics_collected/prometheus";
const PROMETHEUS_PATH: &str = "prometheus_config_path";
const FILES: &str = "/logs/logs_collected/files/collect_list";
/// Joiner's pods have these files too.
const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Converts the agent of a workload or of an AmazonCloudWatchAgent.
pub(super) fn convert(container: &Container) -> Carried {
    let files = config_files(container);
    if files.is_empty() {
        return Carried::not_found(container);
    }
    let convert = |file: &MountedFile| (file.origin.clone(), convert_file(container, file));
    Carried::join(files.iter().map(convert).collect())
}

/// Returns a field of an AmazonCloudWatchAgent as a file, unless it is empty.
fn field_as_file(container: &Container, pointer: &str) -> Option<MountedFile> {
    if kind(container.object) != "AmazonCloudWatchAgent" {
        return None;
    }
    let text = match container.object.pointer(pointer)? {
        Value::String(text) => text.clone(),
        map if entries(map).next().is_some() => serde_saphyr::to_string(map).ok()?,
        _ => return None,
    };
    let field = pointer[1..].replace('/', ".");
    let origin = format!("{}, {field}", container.workload());
    (!text.trim().is_empty()).then_some(MountedFile { origin, text })
}

fn variable_as_file(container: &Container, name: &str) -> Option<MountedFile> {
    let Variable::Text(text) = container.variable(name)? else {
        return None;
    };
    let origin = format!("{}, variable {name}", container.workload());
    Some(MountedFile { origin, text })
}

fn config_files(container: &Container) -> Vec<MountedFile> {
    // The variable takes the place of every file.
    if let Some(file) = variable_as_file(container, CONFIG_VARIABLE) {
        return vec![file];
    }
    let is_read = |path: &str| {
        let mut names = path.rsplit('/');
        let file = names.next().unwrap_or_default();
        CONFIG_FILES.contains(&file) || names.next() == Some(CONFIG_FOLDER)
    };
    let mounted = container.files().iter().filter(|(path, _)| is_read(path));
    let fields = ["/spec/config", "/spec/otelConfig"];
    let fields = fields.map(|pointer| field_as_file(container, pointer));
    let mounted = mounted.map(|(_, file)| file.clone());
    fields.into_iter().flatten().chain(mounted).collect()
}

fn convert_file(container: &Container, file: &MountedFile) -> Carried {
    if !file.text.trim_start().starts_with('{') {
        let line = file.text.lines().position(|line| !line.trim().is_empty());
        let why = "only the agent's JSON can be carried over, and no OpenTelemetry pipeline";
        return Carried::blocked(file.blocker(ID, line.unwrap_or(0) + 1, why));
    }
    let config = match serde_json::from_str(&file.text) {
        Ok(config) => config,
        Err(error) => {
            let why = format!("it is not valid JSON: {error}");
            return Carried::blocked(file.blocker_for(ID, &why));
        }
    };
    let mut conversion = Conversion {
        container,
        file,
        carried: Carried {
            config,
            ..Carried::default()
        },
    };
    conversion.carry_variables();
    if conversion.is_valid() {
        conversion.drop_debugging();
        conversion.carry_files();
        conversion.carry_prometheus();
    } else {
        conversion.carried.config = Value::Null;
    }
    conversion.carried
}

/// The conversion of one JSON file.
struct Conversion<'a> {
    container: &'a Container<'a>,
    file: &'a MountedFile,
    carried: Carried,
}

impl Conversion<'_> {
    fn block(&mut self, message: &str) {
        let finding = self.file.blocker_for(ID, message);
        self.carried.findings.push(finding);
    }

    fn add_agent_values(&mut self, values: Value) {
        add(&mut self.carried.values, &json!({"agent": values}));
    }

    /// Gives Joiner's agents each variable that the file names.
    fn carry_variables(&mut self) {
        for (index, line) in self.file.text.lines().enumerate() {
            for name in &variables::expand(line, &|_| None).1 {
                let entry = match self.container.variable(name) {
                    // An unset variable stays as it is written, unless the chart sets it.
                    None => continue,
                    // Kubernetes would expand a `$(NAME)` in the value once more.
                    Some(Variable::Text(value)) => {
                        json!({"name": name, "value": value.replace("$(", "$$(")})
                    }
                    Some(Variable::Field(path)) => {
                        json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
                    }
                    Some(Variable::Hidden) => {
                        let why = format!(
                            "{name} comes from a Secret, or from a ConfigMap that the input lacks"
                        );
                        let finding = self.file.blocker(ID, index + 1, &why);
                        self.carried.findings.push(finding);
                        continue;
                    }
                };
                self.add_agent_values(json!({"env": [entry]}));
            }
        }
    }

    /// Reports what Joiner's agent would ignore, and returns false if it would refuse the file.
    fn is_valid(&mut self) -> bool {
        let lookup = |name: &str| match self.container.variable(name) {
            Some(Variable::Text(value)) => Some(value),
            _ => Some("any".to_owned()),
        };
        let (text, _) = variables::expand(&self.file.text, &lookup);
        let checked = ConfigFile::parse(&text).and_then(|(config, ignored)| {
            LogSettings::new(&config, &example_host("any"))?;
            if let Some(settings) = &config.logs.metrics_collected.prometheus {
                prometheus::log_group(settings, &example_host("any"))?;
            }
            Ok(ignored)
        });
        match &checked {
            Ok(ignored) => {
                for key in ignored {
                    self.block(&format!("{key} is not supported"));
                }
            }
            Err(error) => self.block(&format!("{error:#}")),
        }
        checked.is_ok()
    }

    /// One program's debugging would flood the log of every agent.
    fn drop_debugging(&mut self) {
        if let Some(Value::Object(agent)) = self.carried.config.get_mut("agent") {
            agent.remove("debug");
            agent.remove("aws_sdk_log_level");
        }
    }

    /// Turns each `file_path` into the node's own path, which is what Joiner's agent takes.
    fn carry_files(&mut self) {
        let mut list = self.carried.config.pointer(FILES).cloned();
        let entries = list.iter_mut().filter_map(Value::as_array_mut).flatten();
        for (index, entry) in entries.enumerate() {
            let path = text(&entry["file_path"]);
            // A Windows agent is a HostProcess, which sees the node's own drives.
            if !path.starts_with('/') {
                continue;
            }
            match self.container.host_path(path) {
                Some(on_node) => {
                    self.add_agent_values(log_mount(&on_node));
                    entry["file_path"] = on_node.into();
                }
                None => self.block(&format!(
                    "logs.logs_collected.files.collect_list[{index}].file_path is on no hostPath \
                     volume, and Joiner's agent reads only the node's files"
                )),
            }
        }
        if let Some((place, list)) = self.carried.config.pointer_mut(FILES).zip(list) {
            *place = list;
        }
    }

    /// Moves the Prometheus file to `agent.prometheus.config`, whose path is the agent's default.
    fn carry_prometheus(&mut self) {
        let Some(Value::Object(section)) = self.carried.config.pointer_mut(PROMETHEUS) else {
            return;
        };
        let path = section.remove(PROMETHEUS_PATH).unwrap_or_default();
        let Some(file) = prometheus_file(self.container, text(&path)) else {
            return self.block(&format!(
                "logs.metrics_collected.prometheus.{PROMETHEUS_PATH} names a file that is in no \
                 ConfigMap of the input"
            ));
        };
        let (config, findings) = convert_prometheus(&file);
        self.carried.findings.extend(findings);
        if config.is_object() {
            self.add_agent_values(json!({"prometheus": {"config": config}}));
        }
    }
}

/// Returns the values under `agent` that let the Linux agent see the node's files at `pattern`. The
/// chart mounts `/var/log` by itself.
pub(super) fn log_mount(pattern: &str) -> Value {
    let fixed = pattern.split(['*', '?', '[', '{']).next().unwrap_or("");
    let folder = fixed.rsplit_once('/').map_or("", |(folder, _)| folder);
    if below("/var/log", folder).is_some() {
        return Value::Null;
    }
    let words = folder.split(|letter: char| !letter.is_ascii_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    let mut name = format!("logs-{}", words.join("-").to_lowercase());
    name.truncate(63);
    let name = name.trim_end_matches('-');
    let on_node = if folder.is_empty() { "/" } else { folder };
    json!({"linux": {
        "extraVolumes": [{"name": name, "hostPath": {"path": on_node}}],
        "extraVolumeMounts": [{"name": name, "mountPath": format!("/host{folder}"), "readOnly": true}],
    }})
}

fn prometheus_file(container: &Container, path: &str) -> Option<MountedFile> {
    if let Some(name) = path.strip_prefix("env:") {
        return variable_as_file(container, name);
    }
    let mounted = container.files().get(&normalize(path)).cloned();
    mounted.or_else(|| field_as_file(container, "/spec/prometheus/config"))
}

fn convert_prometheus(file: &MountedFile) -> (Value, Vec<MigrationFinding>) {
    let blocker = |message: &str| file.masked_blocker_for(PROMETHEUS_ID, message);
    let warnings = match PrometheusConfig::parse(&file.text) {
        Ok((_, warnings)) => warnings,
        Err(error) => return (Value::Null, vec![blocker(&format!("{error:#}"))]),
    };
    let config: Value = serde_saphyr::from_str(&file.text).unwrap_or_default();
    let mut messages: Vec<_> = warnings
        .iter()
        .map(|warning| warning.replace(", and is ignored", ""))
        .collect();
    for (index, job) in items(&config["scrape_configs"]).enumerate() {
        foreign_files(job, &format!("scrape_configs[{index}]"), &mut messages);
    }
    (config, messages.iter().map(|it| blocker(it)).collect())
}

/// Reports each file of a job, such as a `password_file`, that only the old pod has.
fn foreign_files(section: &Value, place: &str, messages: &mut Vec<String>) {
    for (key, value) in entries(section) {
        let place = format!("{place}.{key}");
        let path = text(value);
        if key.ends_with("_file") && !path.is_empty() && below(ACCOUNT_FOLDER, path).is_none() {
            messages.push(format!("{place} names a file that Joiner's pods lack"));
        }
        foreign_files(value, &place, messages);
    }
}
