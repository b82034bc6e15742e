//! Turns Fluent Bit's configuration into the routes of Joiner's agent.
//!
//! ```text
//! command line ──> document ──> inputs ──> filters ──> outputs ──> routes
//! ```
//!
//! Fluent Bit matches each record's tag against its filters and outputs while it runs. Here `flow`
//! does that beforehand, with tags whose variable parts stay open, and each way from an input to a
//! CloudWatch output becomes one route.
//!
//! Every plugin and key that can be carried over is listed. Anything else is a blocker, and the
//! routes that it lies on are left out, since it may be what keeps a secret out of the logs. A
//! message never repeats a value of the configuration, so that the caller can mask what it quotes.

mod accessor;
mod branch;
mod command_line;
mod document;
mod expression;
mod filters;
mod finding;
mod flow;
mod inputs;
mod outputs;
mod parsers;
mod quoting;
mod tag;
mod windows;

use std::collections::BTreeMap;

use serde_json::Value;

pub use finding::{Finding, Line, Severity};
pub use quoting::harmless_part;
pub use windows::convert_windows;

/// A container that runs Fluent Bit on each node.
pub struct Shipper<'a> {
    /// The name of its workload, with which the names of its routes begin.
    pub name: &'a str,
    /// The container's command and arguments. Without any, the image's own apply.
    pub command: Vec<String>,
    /// The text of each file that is mounted in it, by absolute path.
    pub files: BTreeMap<&'a str, &'a str>,
    /// Looks up one of its environment variables.
    pub variable: &'a dyn Fn(&str) -> Option<Variable>,
    /// Returns where a path of the container is on the node, if it is there.
    pub node_path: &'a dyn Fn(&str) -> Option<String>,
    /// The region that the agent would send to, if that is known.
    pub region: Option<&'a str>,
}

/// The value of an environment variable.
#[derive(Debug, Clone, PartialEq)]
pub enum Variable {
    Text(String),
    NodeName,
    NodeAddress,
    /// The name of Fluent Bit's own pod.
    PodName,
    /// The variable is set, but the caller cannot or must not say to what.
    Hidden,
}

/// What Fluent Bit's configuration comes to.
#[derive(Debug, Default)]
pub struct Conversion {
    /// A part of the agent's JSON. It is null if Fluent Bit sends nothing to CloudWatch, or if its
    /// configuration cannot be read.
    pub config: Value,
    pub findings: Vec<Finding>,
}

/// Converts the configuration of a Fluent Bit on Linux. Returns `None` if its main file is not
/// among the mounted ones.
pub fn convert(shipper: &Shipper) -> Option<Conversion> {
    let read = command_line::read(&shipper.command)
        .and_then(|arguments| document::read(shipper, &arguments));
    match read {
        Ok(document) => Some(flow::convert(shipper, &document?)),
        Err(findings) => Some(Conversion {
            config: Value::Null,
            findings,
        }),
    }
}
