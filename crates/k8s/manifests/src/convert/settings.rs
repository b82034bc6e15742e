//! Reads Joiner's settings from its ConfigMap and from annotations, by the table in the model.

use joiner_apimachinery::json;
use joiner_model::join::ClassSettings;
use joiner_model::{
    ANNOTATION_PREFIX, CLASS_SETTINGS, CLUSTER_SETTINGS, Labels, POOL_SETTINGS, PoolSettings,
    Setting, Settings,
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{Converted, ObjectReader};
use crate::problem::{Result, suggestion};

pub fn config_map(mut source: ObjectReader) -> Result<Converted> {
    let ConfigMap { data, .. } = source.parse()?;
    let data = data.unwrap_or_default();
    for (key, text) in &data {
        if let Err(message) = set(CLUSTER_SETTINGS, &mut Settings::default(), key, text) {
            source.warn(format_args!("data.{key}"), message);
        }
    }
    Ok(Converted::Config(data))
}

/// Returns the settings of the flags, overridden by the ConfigMap's data.
pub fn configured(flags: &Settings, data: &Labels) -> Settings {
    let mut settings = flags.clone();
    for (key, text) in data {
        // A malformed value got its warning when the ConfigMap was read.
        let _ = set(CLUSTER_SETTINGS, &mut settings, key, text);
    }
    settings
}

pub fn pool_settings(
    source: &mut ObjectReader,
    annotations: &Labels,
    template_annotations: &Labels,
) -> PoolSettings {
    let mut settings = PoolSettings::default();
    for (key, text) in annotations {
        // Joiner keeps its own records in these annotations, which are not settings.
        let Some(name) = key.strip_prefix(ANNOTATION_PREFIX).filter(|name| {
            !["recent-disruptions", "recent-moves", "futile-launches"].contains(name)
        }) else {
            continue;
        };
        if let Err(message) = set(POOL_SETTINGS, &mut settings, name, text) {
            source.warn(format_args!("metadata.annotations.{key}"), message);
        }
    }
    for key in template_annotations
        .keys()
        .filter(|key| key.starts_with(ANNOTATION_PREFIX))
    {
        let field = format!("spec.template.metadata.annotations.{key}");
        source.warn(
            field,
            "has no effect on the template; move it to the NodePool's own metadata",
        );
    }
    settings
}

/// Checks the settings on an EC2NodeClass, and warns of any on a kind that takes none. A NodePool's
/// are checked by [`pool_settings`]. Nodes and NodeClaims carry Joiner's own records under the same
/// prefix.
pub fn warn_of_misplaced(source: &mut ObjectReader, kind: &str) {
    if ["NodePool", "Node", "NodeClaim"].contains(&kind) {
        return;
    }
    for (key, value) in json::entries(&source.object["metadata"]["annotations"]) {
        let Some(name) = key.strip_prefix(ANNOTATION_PREFIX) else {
            continue;
        };
        if key == joiner_model::annotations::BACKOFF.key {
            continue;
        }
        let checked = match kind {
            "EC2NodeClass" => set(
                CLASS_SETTINGS,
                &mut ClassSettings::default(),
                name,
                json::text(value),
            ),
            _ => Err(
                "has no effect here; only NodePools and EC2NodeClasses take settings".to_owned(),
            ),
        };
        if let Err(message) = checked {
            source.warn(format_args!("metadata.annotations.{key}"), message);
        }
    }
}

fn set<T>(
    table: &[Setting<T>],
    target: &mut T,
    key: &str,
    text: &str,
) -> std::result::Result<(), String> {
    let Some(setting) = table.iter().find(|setting| setting.key == key) else {
        return Err(format!(
            "unknown setting, ignored{}",
            suggestion(key, table.iter().map(|setting| setting.key))
        ));
    };
    (setting.set)(target, text.trim())
        .map_err(|expected| format!("{text:?} is ignored: {expected}"))
}
