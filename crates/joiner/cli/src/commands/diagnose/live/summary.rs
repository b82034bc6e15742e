//! Summarizes recent failed joins beside the successful ones, by cause, EC2NodeClass, AMI, instance
//! type and zone.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use joiner_engine::join_failure::{JoinFailureRecord, JoinTally, LaunchShape, TALLY_DAYS};
use joiner_model::Timestamp;
use joiner_model::join::Texts;
use serde::Serialize;

use crate::output::table;

/// A table has at most this many rows. JSON output has them all.
const MAX_ROWS: usize = 10;

/// What `joiner diagnose` prints when it is given no name.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JoinSummary {
    days: i64,
    joined: u64,
    pub failed: u64,
    causes: Vec<CauseCount>,
    node_classes: Vec<JoinCounts>,
    images: Vec<JoinCounts>,
    instance_types: Vec<JoinCounts>,
    zones: Vec<JoinCounts>,
    /// The recorded failures, newest first.
    recent: Vec<RecentFailure>,
}

#[derive(Serialize)]
struct CauseCount {
    id: String,
    title: &'static str,
    failed: u64,
}

/// The counts of the joins that have one thing in common, such as a zone.
#[derive(Default, Serialize)]
struct JoinCounts {
    name: String,
    joined: u64,
    failed: u64,
    /// The number of failures for each cause.
    causes: BTreeMap<String, u64>,
}

#[derive(Serialize)]
struct RecentFailure {
    claim: String,
    instance: Option<String>,
    time: Timestamp,
    cause: String,
    #[serde(flatten)]
    shape: LaunchShape,
}

/// Groups the joins by `name_of`. The groups with the most failures come first.
fn counts_by(tally: &JoinTally, name_of: fn(&LaunchShape) -> &str) -> Vec<JoinCounts> {
    let mut by_name = BTreeMap::<&str, JoinCounts>::new();
    for (group, count) in &tally.0 {
        let counts = by_name.entry(name_of(&group.shape)).or_default();
        let count = u64::from(*count);
        match &group.cause {
            None => counts.joined += count,
            Some(cause) => {
                counts.failed += count;
                *counts.causes.entry(cause.clone()).or_default() += count;
            }
        }
    }
    let mut counts_by: Vec<_> = by_name
        .into_iter()
        .map(|(name, counts)| JoinCounts {
            name: name.to_owned(),
            ..counts
        })
        .collect();
    counts_by.sort_by_key(|counts| Reverse((counts.failed, counts.joined)));
    counts_by
}

fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

impl JoinSummary {
    pub fn new(now: Timestamp, data: &Texts) -> Self {
        let tally = JoinTally::read(now, data);
        let all = counts_by(&tally, |_| "").pop().unwrap_or_default();
        let title = |id: &str| {
            joiner_diagnose_logs::cause(id)
                .map_or("No known cause fits", |cause| cause.title.as_ref())
        };
        let mut causes: Vec<_> = all
            .causes
            .into_iter()
            .map(|(id, failed)| CauseCount {
                title: title(&id),
                id,
                failed,
            })
            .collect();
        causes.sort_by_key(|cause| Reverse(cause.failed));
        let failure = |JoinFailureRecord {
                           claim,
                           instance,
                           time,
                           cause,
                           shape,
                           ..
                       }| RecentFailure {
            claim,
            instance,
            time,
            cause,
            shape,
        };
        Self {
            days: TALLY_DAYS,
            joined: all.joined,
            failed: all.failed,
            causes,
            node_classes: counts_by(&tally, |shape| &shape.node_class),
            images: counts_by(&tally, |shape| &shape.image),
            instance_types: counts_by(&tally, |shape| &shape.instance_type),
            zones: counts_by(&tally, |shape| &shape.zone),
            recent: JoinFailureRecord::all(data)
                .into_iter()
                .map(failure)
                .collect(),
        }
    }

    pub fn text(&self) -> String {
        let head = format!(
            "In the last {} days: {} joined, {} failed",
            self.days, self.joined, self.failed
        );
        if self.failed == 0 {
            return head;
        }
        let causes = self.causes.iter().map(|cause| {
            [
                cause.id.clone(),
                cause.failed.to_string(),
                cause.title.to_owned(),
            ]
        });
        let mut parts = vec![head, table(&["CAUSE", "FAILED", "WHAT"], causes)];
        for (what, counts_by) in [
            ("NODECLASS", &self.node_classes),
            ("IMAGE", &self.images),
            ("TYPE", &self.instance_types),
            ("ZONE", &self.zones),
        ] {
            parts.push(table(
                &[what, "FAILED", "JOINED", "RATE", "CAUSES"],
                counts_by.iter().take(MAX_ROWS).map(JoinCounts::row),
            ));
        }
        let recent = self.recent.iter().take(MAX_ROWS).map(
            |RecentFailure {
                 claim,
                 instance,
                 time,
                 cause,
                 ..
             }| {
                [
                    claim.clone(),
                    or_dash(instance.as_deref().unwrap_or_default()),
                    format!("{time:.0}"),
                    cause.clone(),
                ]
            },
        );
        parts.push(table(&["NODECLAIM", "INSTANCE", "TIME", "CAUSE"], recent));
        parts.push("`joiner diagnose NODECLAIM` shows the evidence and the fix.".to_owned());
        parts.join("\n\n")
    }
}

impl JoinCounts {
    fn row(&self) -> [String; 5] {
        let rate = 100.0 * self.failed as f64 / (self.failed + self.joined).max(1) as f64;
        let causes: Vec<_> = self
            .causes
            .iter()
            .map(|(id, count)| format!("{id}={count}"))
            .collect();
        [
            or_dash(&self.name),
            self.failed.to_string(),
            self.joined.to_string(),
            format!("{rate:.0}%"),
            causes.join(" "),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_that_fails_now_and_then_comes_first() {
        let tally = r#"v1 [[{"day":"1970-01-01","zone":"a"},40],[{"day":"1970-01-01","zone":"b"},12],
            [{"day":"1970-01-01","zone":"b","cause":"K5"},3],[{"day":"1970-01-02","zone":"b","cause":"unknown"},1]]"#;
        let text = JoinSummary::new(
            Timestamp::UNIX_EPOCH,
            &[("tally".into(), tally.into())].into(),
        )
        .text();
        assert!(
            text.starts_with("In the last 7 days: 52 joined, 4 failed"),
            "{text}"
        );
        let zones = "ZONE   FAILED   JOINED   RATE   CAUSES\nb      4        12       25%    K5=3 \
                     unknown=1\na      0        40       0%\n";
        assert!(text.contains(zones), "{text}");
    }
}
