//! The namespace of the metrics under `metrics`, and the dimensions that say which node they come
//! from.

use crate::config::ConfigFile;
use crate::host::Host;

pub const DEFAULT_NAMESPACE: &str = "CWAgent";

pub fn namespace(config: &ConfigFile) -> &str {
    let stated = config.metrics.namespace.as_ref();
    stated.map_or(DEFAULT_NAMESPACE, |namespace| &namespace.0)
}

/// Returns the dimensions that `append_dimensions` names.
pub fn appended_keys(config: &ConfigFile) -> Vec<&'static str> {
    let all = config.metrics.append_dimensions.iter().flat_map(|stated| {
        [
            ("InstanceId", &stated.instance_id),
            ("InstanceType", &stated.instance_type),
            ("ImageId", &stated.image_id),
            ("AutoScalingGroupName", &stated.auto_scaling_group_name),
        ]
    });
    let asked = all.filter(|(_, value)| value.is_some());
    asked.map(|(key, _)| key).collect()
}

/// Returns StatsD's dimensions: those of `append_dimensions`, or else `host`, unless that is omitted.
pub fn common_keys(config: &ConfigFile, in_container: bool) -> Vec<&'static str> {
    let omitted = config.agent.omit_hostname.unwrap_or(in_container);
    if omitted || config.metrics.append_dimensions.is_some() {
        appended_keys(config)
    } else {
        vec!["host"]
    }
}

/// Returns each of these dimensions whose value is known by now.
pub fn with_values(keys: &[&str], host: &Host) -> Vec<(String, String)> {
    let details = &host.instance.details;
    let value = |key: &str| match key {
        "InstanceId" => host.instance.id.as_ref().or(Some(&host.node)),
        "InstanceType" => details.instance_type.get(),
        "ImageId" => details.image.get(),
        "AutoScalingGroupName" => details.auto_scaling_group.get(),
        _ => Some(&host.node),
    };
    let pair = |key: &&str| Some(((*key).to_owned(), value(key)?.clone()));
    keys.iter().filter_map(pair).collect()
}
