//! An event's XML, and the records made from it.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Bookmark;
use crate::rules::LogRules;

const AUDIT_FAILURE: u64 = 1 << 52;
const AUDIT_SUCCESS: u64 = 1 << 53;

/// The parts of an event's XML that records are made from.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct WindowsEvent {
    system: System,
    #[serde(default)]
    event_data: EventData,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct System {
    provider: Element,
    #[serde(rename = "EventID")]
    event_id: Element,
    level: u8,
    task: u16,
    keywords: String,
    time_created: Element,
    #[serde(rename = "EventRecordID")]
    record: u64,
    channel: String,
    computer: String,
    security: Element,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct EventData {
    data: Vec<Element>,
    binary: String,
}

/// The text and the attributes of any element that is read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Element {
    #[serde(rename = "$text")]
    text: String,
    #[serde(rename = "@Name")]
    name: String,
    #[serde(rename = "@EventSourceName")]
    source_name: Option<String>,
    #[serde(rename = "@Qualifiers")]
    qualifiers: String,
    #[serde(rename = "@SystemTime")]
    time: Option<Timestamp>,
    #[serde(rename = "@UserID")]
    user: String,
}

impl WindowsEvent {
    pub fn parse(xml: &str) -> Result<Self, quick_xml::DeError> {
        quick_xml::de::from_str(xml)
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark {
            record: self.system.record,
            time: self.system.time_created.time.unwrap_or_default(),
        }
    }

    pub fn id(&self) -> u16 {
        self.system.event_id.text.parse().unwrap_or_default()
    }

    /// Returns the level. Level 0, which means "log always", counts as information.
    pub fn level(&self) -> u8 {
        if self.system.level == 0 {
            4
        } else {
            self.system.level
        }
    }

    #[cfg(windows)]
    pub fn provider(&self) -> &str {
        &self.system.provider.name
    }

    pub fn inserts(&self) -> Vec<&str> {
        self.event_data
            .data
            .iter()
            .map(|data| data.text.as_str())
            .collect()
    }

    /// Returns the keys that Fluent Bit gives an event, except `Message`.
    pub fn fields(&self, rules: &LogRules) -> Value {
        let System {
            provider,
            event_id,
            task,
            keywords,
            record,
            channel,
            computer,
            security,
            ..
        } = &self.system;
        let keywords =
            u64::from_str_radix(keywords.trim_start_matches("0x"), 16).unwrap_or_default();
        let kind = match self.level() {
            _ if keywords & AUDIT_FAILURE != 0 => "FailureAudit",
            _ if keywords & AUDIT_SUCCESS != 0 => "SuccessAudit",
            1 | 2 => "Error",
            3 => "Warning",
            _ => "Information",
        };
        let time = self
            .bookmark()
            .time
            .strftime("%Y-%m-%d %H:%M:%S +0000")
            .to_string();
        json!({
            "RecordNumber": record,
            "TimeGenerated": time,
            "TimeWritten": time,
            "EventID": self.id(),
            "Qualifiers": event_id.qualifiers.parse::<u16>().unwrap_or_default(),
            "EventType": kind,
            "EventCategory": task,
            "Channel": channel,
            "SourceName": provider.source_name.as_ref().unwrap_or(&provider.name),
            "ComputerName": computer,
            "Data": self.event_data.binary.to_lowercase(),
            "Sid": security.user,
            "StringInserts": self.inserts().into_iter().map(
                |insert| rules.redact(insert)
            ).collect::<Vec<_>>(),
        })
    }

    /// Renders the event in the CloudWatch agent's `text` format.
    pub fn text(&self, message: &str) -> String {
        let System {
            channel,
            provider,
            computer,
            ..
        } = &self.system;
        let level = super::LEVELS
            .get(usize::from(self.level()) - 1)
            .unwrap_or(&"UNKNOWN");
        format!(
            "[{channel}] [{level}] [{}] [{}] [{computer}] [{message}]",
            self.id(),
            provider.name
        )
    }
}

pub fn with_message(xml: &str, message: &str) -> String {
    let start = xml.trim_end().trim_end_matches("</Event>");
    let message = quick_xml::escape::escape(message);
    format!("{start}<RenderingInfo><Message>{message}</Message></RenderingInfo></Event>")
}
