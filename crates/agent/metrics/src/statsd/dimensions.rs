//! The namespace of the metrics under `metrics`, and the dimensions that say which node they come
//! from.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::context::AgentContext;
use joiner_k8s_client::json::text;
use serde_json::Value;

use super::line::Tags;
use crate::kubernetes;

const INSTANCE_TYPE: &str = "InstanceType";

pub fn namespace(config: &ConfigFile) -> &str {
    let stated = config.metrics.namespace.as_ref();
    stated.map_or("CWAgent", |namespace| &namespace.0)
}

/// Returns the dimensions that `append_dimensions` names, or else `host`, unless that is omitted.
pub fn common_keys(config: &ConfigFile, in_container: bool) -> Vec<&'static str> {
    let Some(appended) = &config.metrics.append_dimensions else {
        let omitted = config.agent.omit_hostname.unwrap_or(in_container);
        return Vec::from_iter((!omitted).then_some("host"));
    };
    let all = [
        ("InstanceId", &appended.instance_id),
        (INSTANCE_TYPE, &appended.instance_type),
        ("ImageId", &appended.image_id),
        ("AutoScalingGroupName", &appended.auto_scaling_group_name),
    ];
    let asked = all.into_iter().filter(|(_, value)| value.is_some());
    asked.map(|(key, _)| key).collect()
}

/// Returns each of [`common_keys`] whose value is known. `node` keeps the Node, once it is read.
pub async fn of_node(context: &AgentContext, node: &mut Option<Value>) -> Tags {
    let host = &context.host;
    let keys = common_keys(&context.config, context.options.in_container);
    if keys.contains(&INSTANCE_TYPE) && node.is_none() && !context.stop.is_cancelled() {
        *node = kubernetes::node(context).await;
    }
    let labels = &node.as_ref().unwrap_or(&Value::Null)["metadata"]["labels"];
    let id = host.expand("{instance_id}");
    let value = |key| match key {
        "InstanceId" => &*id,
        INSTANCE_TYPE => text(&labels["node.kubernetes.io/instance-type"]),
        "ImageId" => host.instance.details.image.get().map_or("", String::as_str),
        "AutoScalingGroupName" => host.auto_scaling_group().unwrap_or_default(),
        _ => &host.node,
    };
    keys.into_iter()
        .map(|key| (key.to_owned(), value(key).to_owned()))
        .filter(|(_, value)| !value.is_empty())
        .collect()
}
