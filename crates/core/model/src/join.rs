//! What is asked about a machine that has not joined its cluster, and the settings for it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::cloud::Instance;
use crate::{ANNOTATION_PREFIX, CLASS_SETTINGS, LabelChanges, NodeClass};

/// The ConfigMap, in the controller's namespace, that holds the record of failed joins.
pub const RECORDS: &str = "joiner-join-failures";
/// On a node class: `v1`, a space, and a [`Backoff`] as JSON.
pub const BACKOFF: &str = "joiner.sh/backoff";
/// On a deleted claim: `v1`, a space, and the time until which its machine is left running.
pub const KEPT_UNTIL: &str = "joiner.sh/kept-until";
/// A condition of a claim. It is `Unknown` while the claim is only late, and its reason is the cause.
pub const JOIN_FAILED: &str = "JoinFailed";

/// The boot shipper writes each instance's lines to the stream named after its id, each as `[SOURCE] LINE`.
pub fn log_group(cluster: &str) -> String {
    format!("/aws/containerinsights/{cluster}/boot")
}

#[derive(Debug, Clone, PartialEq)]
pub struct JoinSettings {
    pub timeout: SignedDuration,
    pub windows_timeout: SignedDuration,
    pub end_early: bool,
    /// Failures in a row. Zero never backs off.
    pub backoff_after: u32,
    pub backoff: SignedDuration,
    pub keep: u32,
    pub keep_for: SignedDuration,
}

impl Default for JoinSettings {
    fn default() -> Self {
        let minutes = SignedDuration::from_mins;
        Self {
            timeout: minutes(15),
            windows_timeout: minutes(30),
            end_early: true,
            backoff_after: 3,
            backoff: minutes(5),
            keep: 0,
            keep_for: minutes(60),
        }
    }
}

/// Those of one node class.
#[derive(Debug, Clone, PartialEq)]
pub struct ClassSettings {
    pub boot_logs: bool,
    pub boot_logs_for: SignedDuration,
    pub join_timeout: Option<SignedDuration>,
}

impl Default for ClassSettings {
    fn default() -> Self {
        Self { boot_logs: false, boot_logs_for: SignedDuration::from_mins(30), join_timeout: None }
    }
}

/// A node class whose machines keep failing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backoff {
    pub cause: String,
    /// Of the class. An edit ends the back-off.
    pub generation: i64,
    /// How often the class has been backed off since a machine of it last joined.
    pub rounds: u32,
    /// When the latest round began.
    pub since: Timestamp,
    /// Nothing is launched while this is set. Once it is gone, a single failure starts the next round.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

impl Backoff {
    pub fn annotation(&self) -> String {
        format!("v1 {}", serde_json::json!(self))
    }
}

impl NodeClass {
    /// What is malformed was warned of when the class was read.
    pub fn settings(&self) -> ClassSettings {
        let mut settings = ClassSettings::default();
        for setting in CLASS_SETTINGS {
            if let Some(text) = self.annotations.get(&format!("{ANNOTATION_PREFIX}{}", setting.key)) {
                let _ = (setting.set)(&mut settings, text.trim());
            }
        }
        settings
    }

    /// One that cannot be read, or is older than the last edit, counts as none.
    pub fn backoff(&self) -> Option<Backoff> {
        let backoff: Backoff = serde_json::from_str(self.annotations.get(BACKOFF)?.strip_prefix("v1 ")?).ok()?;
        (backoff.generation == self.generation).then_some(backoff)
    }
}

/// Texts by name.
pub type Texts = BTreeMap<String, String>;

/// What the cloud knows of one machine's boot.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Gathered {
    /// `None` once EC2 has forgotten it.
    pub instance: Option<Instance>,
    /// EC2 answered that it does not list the instance, as opposed to not answering.
    pub not_listed: bool,
    pub windows: Option<bool>,
    /// `ec2`, `console`, `boot/SOURCE` and `ssm`.
    pub texts: Texts,
    /// For each source that gave nothing, why.
    pub gaps: Texts,
}

/// A call to the Kubernetes API that is answered with [`Texts`].
#[derive(Debug, Clone, PartialEq)]
pub enum Inquiry {
    /// Gives `events` and `csrs`, where there are any. A source that cannot be read is left out.
    Evidence { claim: String, instance_id: String, node: Option<String> },
    /// Changes keys of [`RECORDS`], which is created if need be, and gives all its data. With no changes it only reads.
    Records(LabelChanges),
}
