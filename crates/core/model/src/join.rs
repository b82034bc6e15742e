//! The settings for nodes that fail to join the cluster, and the evidence that is gathered about
//! them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::cloud::Instance;
use crate::{ANNOTATION_PREFIX, CLASS_SETTINGS, LabelChanges, NodeClass, annotations};

/// The ConfigMap, in the controller's namespace, that holds the record of failed joins.
pub const RECORDS: &str = "joiner-join-failures";

/// Returns the log group for boot logs. The boot shipper writes each instance's lines to the stream
/// that is named after its id, each as `[SOURCE] LINE`.
pub fn log_group(cluster: &str) -> String {
    format!("/aws/containerinsights/{cluster}/boot")
}

/// How long the controller waits for a node to join, and what it does when one does not.
#[derive(Debug, Clone, PartialEq)]
pub struct JoinSettings {
    pub timeout: SignedDuration,
    pub windows_timeout: SignedDuration,
    /// Whether a NodeClaim is deleted before its timeout once the cause of its failure is certain.
    pub end_early: bool,
    /// How many failures in a row make an EC2NodeClass back off. Zero means never.
    pub backoff_after: u32,
    pub backoff: SignedDuration,
    /// How many failed instances are kept running for inspection.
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

/// Joiner's own settings for one EC2NodeClass, which come from its annotations.
#[derive(Debug, Clone, PartialEq)]
pub struct ClassSettings {
    pub boot_logs: bool,
    pub boot_logs_for: SignedDuration,
    pub join_timeout: Option<SignedDuration>,
}

impl Default for ClassSettings {
    fn default() -> Self {
        Self {
            boot_logs: false,
            boot_logs_for: SignedDuration::from_mins(30),
            join_timeout: None,
        }
    }
}

/// The pause in launches from an EC2NodeClass whose nodes keep failing to join.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Backoff {
    pub cause: String,
    /// The generation of the class. An edit of the class ends the back-off.
    pub generation: i64,
    /// How often the class has been backed off since one of its nodes last joined.
    pub rounds: u32,
    /// When the latest round began.
    pub since: Timestamp,
    /// Nothing is launched while this is set. Once it is gone, a single failure starts the next
    /// round.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

impl Backoff {
    /// Returns the payload of [`annotations::BACKOFF`].
    pub fn payload(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl NodeClass {
    /// Reads the class's settings. A malformed value is skipped, since it was reported when the
    /// class was read.
    pub fn settings(&self) -> ClassSettings {
        let mut settings = ClassSettings::default();
        for setting in CLASS_SETTINGS {
            if let Some(text) = self
                .annotations
                .get(&format!("{ANNOTATION_PREFIX}{}", setting.key))
            {
                let _ = (setting.set)(&mut settings, text.trim());
            }
        }
        settings
    }

    /// Returns the class's back-off, unless it cannot be read or is older than the last edit of the
    /// class.
    pub fn backoff(&self) -> Option<Backoff> {
        let backoff: Backoff = annotations::BACKOFF.read_json(&self.annotations)?;
        (backoff.generation == self.generation).then_some(backoff)
    }
}

/// Pieces of text, each under the name of its source or its key in a ConfigMap.
pub type Texts = BTreeMap<String, String>;

/// What the cloud knows about one instance's boot.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CloudEvidence {
    /// This is `None` once EC2 has forgotten the instance.
    pub instance: Option<Instance>,
    /// EC2 answered that it does not list the instance, as opposed to not answering.
    pub not_listed: bool,
    pub windows: Option<bool>,
    /// The sources are `ec2`, `console`, `boot/SOURCE` and `ssm`.
    pub texts: Texts,
    /// Why each source that gave nothing did so.
    pub gaps: Texts,
}

/// A call to the Kubernetes API that is answered with [`Texts`].
#[derive(Debug, Clone, PartialEq)]
pub enum Inquiry {
    /// Returns the sources `events` and `csrs`, if they have any lines. A source that cannot be
    /// read is left out.
    Evidence {
        claim: String,
        instance_id: String,
        node: Option<String>,
    },
    /// Changes keys of the ConfigMap [`RECORDS`], creating it if need be, and returns all its data.
    /// With no changes it only reads.
    Records(LabelChanges),
}
