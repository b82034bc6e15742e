//! Text with placeholders, for the names of groups and streams and the values of fields.

use std::str::FromStr;

use serde::Deserialize;

use super::field::FieldPath;

/// Text in which `{NAME}` is a [`Placeholder`]. `{{` and `}}` are literal braces.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(pub Vec<Part>);

/// A piece of a [`Template`].
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Placeholder(Placeholder),
}

/// Something that a template fills in. It may have no value, as a label that the pod lacks.
#[derive(Clone, Debug, PartialEq)]
pub enum Placeholder {
    /// One of the names that `Host::expand` fills in, such as `{cluster_name}`, with its braces.
    Host(String),
    /// `{availability_zone}`
    Zone,
    /// `{namespace}`
    Namespace,
    /// `{pod}`
    Pod,
    /// `{container}`
    Container,
    /// `{container_id}`
    ContainerId,
    /// `{workload}` is the name of the pod's Deployment, DaemonSet and so on, or else its own.
    Workload,
    /// `{labels.KEY}`, where all the rest is the key.
    Label(String),
    /// `{annotations.KEY}`, where all the rest is the key.
    Annotation(String),
    /// `{file_name}` is the last part of `{file_path}`.
    FileName,
    /// `{file_path}` is the path on the node. A container's is that of its link.
    FilePath,
    /// `{dotted_path}` is the path as in Fluent Bit's tags, such as `var.log.containers.NAME.log`.
    DottedPath,
    /// `{unit}` is the systemd unit of a journal entry.
    Unit,
    /// `{record.PATH}` is a field of the record: text as it is, and anything else as JSON.
    Field(FieldPath),
    /// `{vars.NAME}` is what a `let` step has stored.
    Variable(String),
}

impl FromStr for Placeholder {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Ok(match name.split_once('.').unwrap_or((name, "")) {
            ("cluster_name" | "hostname" | "local_hostname" | "aws_region", "")
            | ("instance_id" | "ip_address", "") => Self::Host(format!("{{{name}}}")),
            ("availability_zone", "") => Self::Zone,
            ("namespace", "") => Self::Namespace,
            ("pod", "") => Self::Pod,
            ("container", "") => Self::Container,
            ("container_id", "") => Self::ContainerId,
            ("workload", "") => Self::Workload,
            ("file_name", "") => Self::FileName,
            ("file_path", "") => Self::FilePath,
            ("dotted_path", "") => Self::DottedPath,
            ("unit", "") => Self::Unit,
            ("labels", key) if !key.is_empty() => Self::Label(key.to_owned()),
            ("annotations", key) if !key.is_empty() => Self::Annotation(key.to_owned()),
            ("vars", key) if !key.is_empty() => Self::Variable(key.to_owned()),
            ("record", path) => Self::Field(path.parse()?),
            _ => {
                return Err(format!(
                    "{{{name}}} is not a placeholder; some are {{namespace}}, {{pod}}, \
                     {{labels.KEY}} and {{record.FIELD}}"
                ));
            }
        })
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut rest = text.as_str();
        while let Some(at) = rest.find(['{', '}']) {
            let (before, from_brace) = rest.split_at(at);
            parts.push(Part::Text(before.to_owned()));
            if from_brace.starts_with("{{") || from_brace.starts_with("}}") {
                parts.push(Part::Text(from_brace[..1].to_owned()));
                rest = &from_brace[2..];
                continue;
            }
            let (name, after) = from_brace
                .strip_prefix('{')
                .and_then(|inside| inside.split_once('}'))
                .ok_or_else(|| format!("{text:?} has a lone brace; write it twice"))?;
            parts.push(Part::Placeholder(name.parse()?));
            rest = after;
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| *part != Part::Text(String::new()));
        Ok(Self(parts))
    }
}

/// The name of a group or a stream: a template, or a list of them. The first is used whose
/// placeholders all have values. If none is, the last is used, with `unknown` for what it lacks.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "OneOrMany")]
pub struct NameTemplates(pub Vec<Template>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of templates")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl TryFrom<OneOrMany> for NameTemplates {
    type Error = String;

    fn try_from(texts: OneOrMany) -> Result<Self, String> {
        let texts = match texts {
            OneOrMany::One(text) => vec![text],
            OneOrMany::Many(texts) => texts,
        };
        if texts.is_empty() || texts.iter().any(String::is_empty) {
            return Err("it is empty".to_owned());
        }
        let templates = texts.into_iter().map(Template::try_from);
        templates.collect::<Result<_, _>>().map(Self)
    }
}
