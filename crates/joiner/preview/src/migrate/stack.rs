//! The old stack as a whole: its programs, and the one configuration that takes their place.

use std::collections::BTreeSet;

use joiner_apimachinery::json::entries;
use serde_json::{Value, json};

use super::Severity::{Blocker, Warning};
use super::carried::{Carried, NOT_FOUND, add};
use super::chart::{self, ChartValues};
use super::container::{ConfigMaps, Container, Variable};
use super::{
    MigrationFinding, cloudwatch, cloudwatch_agent, fluent_bit, name, namespace_or_default,
    of_kind, text, xray_daemon,
};

pub(super) const CLOUDWATCH_AGENT: &str = "cloudwatch-agent";
pub(super) const XRAY_DAEMON: &str = "xray-daemon";
pub(super) const FLUENT_BIT: &str = "fluent-bit";
pub(super) const FLUENTD: &str = "fluentd";

/// The keys of the agent's JSON that only hold other sections, each of which one program provides.
const SECTION_HOLDERS: [&str; 7] = [
    "agent",
    "logs",
    "logs_collected",
    "metrics_collected",
    "traces",
    "traces_collected",
    "joiner",
];

/// What is known of the cluster, apart from the old stack's configuration.
#[derive(Debug, Clone)]
pub(super) struct Cluster {
    pub name: Option<String>,
    pub region: Option<String>,
}

/// A program that Joiner's agent replaces.
pub(super) struct Program<'a> {
    /// One of the constants above.
    pub id: &'static str,
    pub container: Container<'a>,
    /// The equivalent of its configuration, or null if it has none.
    pub config: Value,
    /// Its configuration could not be read, and so may hold anything.
    pub is_unread: bool,
}

/// The programs of the old stack, and what is carried over from them.
pub(super) struct OldStack<'a> {
    pub programs: Vec<Program<'a>>,
    pub carried: Carried,
    /// The cluster's name in log groups and dimensions, which need not be Karpenter's.
    pub cluster_name: Option<String>,
}

impl<'a> OldStack<'a> {
    pub fn find(objects: &'a [Value], config_maps: &'a ConfigMaps<'a>, cluster: Cluster) -> Self {
        let cluster_name = cluster.name.as_deref();
        let resources: Vec<_> = of_kind(objects, "AmazonCloudWatchAgent")
            .filter(|it| it["spec"]["mode"] != "sidecar")
            .collect();
        let key = |it: &'a Value| (namespace_or_default(it), name(it));
        let by_operator: BTreeSet<_> = resources.iter().map(|it| key(it)).collect();
        let resources = resources
            .into_iter()
            .map(|it| (CLOUDWATCH_AGENT, it, &it["spec"]));
        let workloads = objects.iter().filter_map(|it| {
            let (id, spec) = cloudwatch::program(it)?;
            let is_sender = [CLOUDWATCH_AGENT, XRAY_DAEMON, FLUENT_BIT, FLUENTD].contains(&id);
            is_sender.then_some((id, it, spec))
        });
        let mut programs: Vec<_> = resources
            .chain(workloads)
            .map(|(id, object, spec)| Program {
                id,
                container: Container::new(object, spec, config_maps),
                config: Value::Null,
                is_unread: false,
            })
            .collect();
        // The agent comes first, since its configuration may name the cluster for the others.
        programs.sort_by_key(|program| program.id != CLOUDWATCH_AGENT);

        let mut stated = None;
        let mut parts = Vec::<(String, Carried)>::new();
        for program in &mut programs {
            let Program { id, container, .. } = &*program;
            let object = container.object;
            // An AmazonCloudWatchAgent's workload only repeats it.
            if *id == CLOUDWATCH_AGENT
                && object["kind"] != "AmazonCloudWatchAgent"
                && by_operator.contains(&key(object))
            {
                let resource = format!("AmazonCloudWatchAgent {}/{}", key(object).0, name(object));
                let part = parts.iter().find(|(name, _)| *name == resource);
                program.config = part.map_or(Value::Null, |(_, part)| part.config.clone());
                continue;
            }
            let own = || match container.variable("CLUSTER_NAME") {
                Some(Variable::Text(name)) if cluster_name.is_none() => Some(name),
                _ => None,
            };
            stated = stated.or_else(|| own().filter(|_| *id != CLOUDWATCH_AGENT));
            let known = Cluster {
                name: stated.clone().or(cluster.name.clone()),
                region: cluster.region.clone(),
            };
            let part = convert(program, &known);
            let insights = &part.config["logs"]["metrics_collected"]["kubernetes"];
            let named = Some(text(&insights["cluster_name"]));
            let named = named.filter(|name| !name.is_empty() && !name.contains("${"));
            stated = stated.or(named.map(str::to_owned));
            program.is_unread =
                part.config.is_null() && part.findings.iter().any(|it| it.severity == Blocker);
            program.config = part.config.clone();
            parts.push((program.container.workload(), part));
        }

        // A Fluent Bit that sends nothing to CloudWatch stays, so pods and taints may go on naming it.
        programs.retain(|it| it.id != FLUENT_BIT || it.is_unread || !it.config.is_null());

        let mut carried = Carried::join(parts);
        carried.findings.extend(own_roles(&programs, objects));
        if let Some(name) = stated.as_deref().filter(|it| Some(*it) != cluster_name) {
            let values = match cluster_name {
                Some(_) => json!({"agent": {"env": [{"name": "CLUSTER_NAME", "value": name}]}}),
                None => json!({"settings": {"clusterName": name}}),
            };
            add(&mut carried.values, &values);
        }
        Self {
            programs,
            carried,
            cluster_name: stated.or(cluster_name.map(str::to_owned)),
        }
    }

    /// Whether one of these programs runs with a configuration that could not be read.
    pub fn has_unread(&self, ids: &[&str]) -> bool {
        let is_unread = |it: &Program| ids.contains(&it.id) && it.is_unread;
        self.programs.iter().any(is_unread)
    }

    /// Returns the chart values that carry the stack over. `installed` has those of a Joiner that
    /// runs already, whose sections stay unless a program that is still there provides them.
    pub fn values(&self, installed: Option<&ChartValues>) -> Value {
        let mut values = json!({});
        add(&mut values, &self.carried.values);
        let has_agent = self
            .programs
            .iter()
            .any(|it| it.id == CLOUDWATCH_AGENT && !it.config.is_null());
        let mut config = installed.map_or_else(
            || chart::default_config().clone(),
            ChartValues::agent_config,
        );
        // The chart's default is no choice of the user's until it is in use.
        let is_in_use = installed
            .is_some_and(|it| it.is_on("containerInsights") || it.is_on("applicationSignals"));
        if has_agent && !is_in_use && is_default(&config) {
            let own = entries(&config).filter(|(key, _)| *key == "joiner");
            config = own.map(|(key, it)| (key.clone(), it.clone())).collect();
        }
        replace_sections(&mut config, &self.carried.config);
        // An agent that reads only its listed files must not start to ship every container's log.
        let has_shipper = self.programs.iter().any(|it| {
            [FLUENT_BIT, FLUENTD].contains(&it.id) && (it.is_unread || !it.config.is_null())
        });
        let lists_files = self.carried.config["logs"]["logs_collected"].is_object();
        if lists_files && !has_shipper && !installed.is_some_and(|it| it.is_on("containerLogs")) {
            let off = json!({"enabled": false});
            let logs = json!({"containers": off, "dataplane": off, "host": off});
            add(&mut config, &json!({"joiner": {"logs": logs}}));
        }
        if config != *chart::default_config() {
            values["agent"]["config"] = config;
        }
        if let Some(scraping) = installed.map(ChartValues::prometheus_config)
            && entries(&scraping).next().is_some()
            && values.pointer("/agent/prometheus").is_none()
        {
            values["agent"]["prometheus"]["config"] = scraping;
        }
        values
    }
}

fn convert(program: &Program, cluster: &Cluster) -> Carried {
    let container = &program.container;
    match program.id {
        CLOUDWATCH_AGENT => cloudwatch_agent::convert(container),
        FLUENT_BIT => fluent_bit::convert(container, cluster),
        XRAY_DAEMON => xray_daemon::convert(container),
        _ => not_converted(container),
    }
}

/// Reports a shipper whose kind of configuration has no conversion, unless it sends elsewhere.
fn not_converted(container: &Container) -> Carried {
    let files = container.files().values().map(|file| &*file.text);
    let mut texts = files.chain([text(&container.spec["image"])]);
    if !texts.any(|text| text.contains("cloudwatch")) {
        return Carried::default();
    }
    let message = format!(
        "the configuration of {} cannot be carried over: only Fluent Bit's is converted",
        container.workload()
    );
    let step = "write its equivalent as agent.config, and check that with --with-values";
    Carried::blocked(MigrationFinding::new(Blocker, NOT_FOUND, message).with_step(step))
}

/// Whether a configuration has only sections of the chart's default. The chart leaves some out
/// while their signal is off.
fn is_default(config: &Value) -> bool {
    let mut with_default = chart::default_config().clone();
    replace_sections(&mut with_default, config);
    if let Some(sections) = with_default.as_object_mut() {
        sections.remove("joiner");
    }
    with_default == *chart::default_config()
}

fn replace_sections(config: &mut Value, sections: &Value) {
    if !config.is_object() {
        *config = json!({});
    }
    for (key, section) in entries(sections) {
        if SECTION_HOLDERS.contains(&key.as_str()) && section.is_object() {
            replace_sections(&mut config[key], section);
        } else {
            config[key] = section.clone();
        }
    }
}

/// Warns of programs that have an IAM role of their own, since the node's role may not do.
fn own_roles(programs: &[Program], objects: &[Value]) -> Option<MigrationFinding> {
    let role = |program: &Program| {
        let Container { object, pod, .. } = program.container;
        let mut accounts = of_kind(objects, "ServiceAccount");
        let account = accounts.find(|it| {
            namespace_or_default(it) == namespace_or_default(object)
                && name(it) == text(&pod["serviceAccountName"])
        })?;
        let role = account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].as_str()?;
        Some(format!("{} has {role}", program.container.workload()))
    };
    let roles: Vec<_> = programs.iter().filter_map(role).collect();
    let message = format!(
        "Joiner's agents use the node's IAM role unless they are given one, but {}",
        roles.join(", and ")
    );
    let step = "let the node's role do the same, or give the agents a role with `joiner infra \
                --agent-service-account`";
    (!roles.is_empty())
        .then(|| MigrationFinding::new(Warning, "agent-role", message).with_step(step))
}
