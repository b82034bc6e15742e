//! Renders a run as text, for finding out why it went wrong.

use std::fmt::Write;

use joiner_model::cloud::CloudCall;
use joiner_model::{ApiCall, Conditions, Patch, Timestamp};

use super::Sim;
use crate::cluster::is_ready;

/// How many lines of each list [`Sim::describe`] shows.
const SHOWN: usize = 30;

/// Lists the types of the conditions that are true.
fn true_conditions(conditions: &Conditions) -> String {
    let true_conditions = conditions
        .0
        .iter()
        .filter(|condition| condition.status == Some(true));
    true_conditions
        .map(|condition| condition.kind.as_str())
        .collect::<Vec<_>>()
        .join(",")
}

fn api_line(call: &ApiCall) -> String {
    match call {
        ApiCall::CreateClaim(claim) => format!("create {}", claim.name),
        ApiCall::Patch { key, patch, .. } => match patch {
            Patch::ClaimStatus(status) => {
                format!(
                    "status {key}: {:?} {}",
                    status.node_name,
                    true_conditions(&status.conditions)
                )
            }
            Patch::Meta(meta) => format!(
                "patch {key}: {:?} finalizer={:?}",
                meta.annotations, meta.finalizer
            ),
            Patch::Node(it) => {
                let taints = it
                    .taints
                    .as_ref()
                    .map(|taints| taints.iter().map(|taint| &taint.key).collect::<Vec<_>>());
                format!(
                    "patch {key}: taints={taints:?} cordoned={:?} finalizer={:?}",
                    it.cordoned, it.meta.finalizer
                )
            }
            _ => format!("status {key}"),
        },
        ApiCall::Delete { key, grace, .. } => format!("delete {key} grace={grace:?}"),
        ApiCall::Bind { pod, node, .. } => format!("bind {pod} to {node}"),
        ApiCall::Evict { pod, .. } => format!("evict {pod}"),
        other => format!("{other:?}"),
    }
}

/// Describes a call that is about one instance. Other calls are left out.
fn cloud_line(call: &CloudCall) -> Option<String> {
    match call {
        CloudCall::Launch(launch) => Some(format!(
            "launch {} token={}",
            [std::slice::from_ref(&launch.claim.name), &launch.peers]
                .concat()
                .join(" "),
            launch.token
        )),
        CloudCall::FindInstance { .. }
        | CloudCall::FindFleet { .. }
        | CloudCall::Terminate { .. } => Some(format!("{call:?}")),
        _ => None,
    }
}

impl Sim {
    fn clock(&self, time: &Timestamp) -> String {
        format!("{:.2}s", time.duration_since(self.started).as_secs_f64())
    }

    /// Lists, in order, everything that the controller did and that was done to the cluster.
    pub fn story(&self) -> String {
        let log = &self.log;
        let mut lines: Vec<_> = log
            .outside
            .iter()
            .map(|(time, text)| (time, format!("** {text}")))
            .collect();
        lines.extend(
            log.decisions
                .iter()
                .map(|(time, it)| (time, format!("== {}: {}", it.reason, it.message))),
        );
        lines.extend(
            log.api_calls
                .iter()
                .map(|(time, call)| (time, api_line(call))),
        );
        lines.extend(
            log.cloud_calls
                .iter()
                .filter_map(|(time, call)| Some((time, cloud_line(call)?))),
        );
        lines.extend(log.events.iter().map(|(time, it)| {
            (
                time,
                format!("event {} {}: {}", it.object, it.reason, it.message),
            )
        }));
        lines.extend(
            log.warnings
                .iter()
                .chain(&log.violations)
                .map(|(time, text)| (time, format!("!! {text}"))),
        );
        lines.sort_by_key(|(time, _)| *time);
        lines
            .iter()
            .map(|(time, line)| format!("{} {line}", self.clock(time)))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Describes the cluster's state and the latest decisions, for the message of a failed test.
    pub fn describe(&self) -> String {
        let at = |time: &Timestamp| self.clock(time);
        let claims = self.cluster.claims().map(|claim| {
            let held = true_conditions(&claim.status.conditions);
            let deleted = claim.deleted.as_ref().map(at);
            format!(
                "{} {:?} {held} deleted={deleted:?}",
                claim.name, claim.status.node_name
            )
        });
        let nodes = self.cluster.node_infos().map(|info| {
            let node = &info.node;
            let pods = info.pods.keys().map(|key| key.name.as_str()).take(SHOWN);
            let bought = self.machine_of(node).map(|it| &it.instance);
            let bought =
                bought.map(|it| format!("{} {} {}", it.instance_type, it.zone, it.capacity_type));
            let taints: Vec<_> = node.taints.iter().map(ToString::to_string).collect();
            let ready = is_ready(node);
            let pods = pods.collect::<Vec<_>>().join(" ");
            format!(
                "{} {} ready={ready} {taints:?}: {pods}",
                node.name,
                bought.unwrap_or_default()
            )
        });
        let timed = |(time, text): &(_, String)| format!("{} {text}", at(time));
        let decisions = self
            .log
            .decisions
            .iter()
            .map(|(time, it)| format!("{} {}: {}", at(time), it.reason, it.message));
        let sections: [(&str, Vec<String>); 6] = [
            (
                "violations",
                self.log.violations.iter().map(timed).collect(),
            ),
            ("claims", claims.collect()),
            ("nodes", nodes.collect()),
            (
                "waiting",
                self.waiting_pods()
                    .into_iter()
                    .map(|pod| pod.id())
                    .collect(),
            ),
            ("decisions", decisions.collect()),
            ("warnings", self.log.warnings.iter().map(timed).collect()),
        ];
        let mut text = format!(
            "after {}, at {:.4} USD an hour",
            at(&self.now),
            self.hourly_cost()
        );
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            let latest = lines[lines.len().saturating_sub(SHOWN)..].join("\n  ");
            let _ = write!(text, "\n{title} ({}):\n  {latest}", lines.len());
        }
        text
    }
}
