//! The evidence about one instance's join, as the controller and `joiner diagnose` both put it
//! together.

use std::collections::BTreeSet;

use joiner_diagnose_logs::{Diagnosis, Evidence, Facts, Milestone, mask};
use joiner_model::ConditionType::{Initialized, Launched, Ready, Registered};
use joiner_model::cloud::InstanceState::{Pending, Running};
use joiner_model::join::{CloudEvidence, Texts};
use joiner_model::{Condition, Node, NodeClaim};

use super::JoinFailureRecord;

/// The logs and facts from which a failed join is diagnosed.
#[derive(Debug, Clone, Default)]
pub struct JoinEvidence {
    pub texts: Texts,
    /// Why each source that gave nothing did so.
    pub gaps: Texts,
    pub facts: Facts,
    /// Whether the cloud says that the instance is pending or running.
    pub(super) runs: bool,
}

impl From<&JoinFailureRecord> for JoinEvidence {
    /// Restores the evidence of a stored record. The lines that proved the cause are added, since
    /// they may be older than the excerpts.
    fn from(record: &JoinFailureRecord) -> Self {
        let shown = record
            .diagnosis
            .causes
            .iter()
            .flat_map(|cause| cause.evidence.iter().zip(&cause.locations));
        let is_lost = |line: &str| !record.excerpts.values().any(|text| text.contains(line));
        let lost = shown.filter(|(line, place)| *place != "configuration" && is_lost(line));
        let lost: BTreeSet<_> = lost.map(|(line, _)| format!("{line}\n")).collect();
        let mut texts = record.excerpts.clone();
        if !lost.is_empty() {
            texts.insert("verdict".to_owned(), String::from_iter(lost));
        }
        Self {
            texts,
            gaps: record.gaps.clone(),
            facts: record.facts.clone(),
            runs: false,
        }
    }
}

impl JoinEvidence {
    pub fn add_cloud(&mut self, gathered: CloudEvidence) {
        self.facts.windows = gathered.windows.or(self.facts.windows);
        self.runs = gathered
            .instance
            .as_ref()
            .is_some_and(|it| matches!(it.state, Pending | Running));
        self.facts.reached.extend(
            gathered
                .instance
                .map(|instance| (Milestone::Launched, Some(instance.launched))),
        );
        self.gaps.extend(gathered.gaps);
        self.texts.extend(gathered.texts);
        self.gaps
            .retain(|source, _| !self.texts.contains_key(source));
    }

    pub fn add_claim(&mut self, claim: &NodeClaim) {
        let progress = [Launched, Registered, Initialized]
            .into_iter()
            .filter_map(|it| claim.status.conditions.get(it));
        self.add_conditions("nodeclaim", progress.filter(|it| it.status != Some(true)));
        for (kind, milestone) in [
            (Launched, Milestone::Launched),
            (Registered, Milestone::Registered),
        ] {
            self.facts.reached.extend(
                claim
                    .status
                    .conditions
                    .true_since(kind)
                    .map(|time| (milestone, Some(time))),
            );
        }
    }

    pub fn add_node(&mut self, node: &Node) {
        let ready = node.conditions.get(Ready);
        self.add_conditions(
            "node",
            ready.into_iter().filter(|ready| ready.status != Some(true)),
        );
        self.facts
            .reached
            .insert(Milestone::Registered, Some(node.created));
        if let Some(since) = node.conditions.true_since(Ready) {
            self.facts.reached.insert(Milestone::Ready, Some(since));
        }
    }

    fn add_conditions<'a>(
        &mut self,
        source: &str,
        conditions: impl Iterator<Item = &'a Condition>,
    ) {
        let line = |it: &Condition| {
            format!(
                "{:.0} {}: {}: {}\n",
                it.since, it.kind, it.reason, it.message
            )
        };
        match conditions.map(line).collect::<String>() {
            text if text.is_empty() => self.texts.remove(source),
            text => self.texts.insert(source.to_owned(), text),
        };
    }

    pub fn diagnose(&self) -> Diagnosis {
        let mut logs = Evidence::default();
        self.texts
            .iter()
            .for_each(|(source, text)| logs.add_text(source, text));
        logs.diagnose(&self.facts)
    }

    /// Returns the last whole lines of each text, with secrets masked, within `bytes` for all of
    /// them.
    pub(super) fn excerpts(&self, bytes: usize) -> Texts {
        // The kubelet's log, which the `ssm` source also holds, gets three times the room of
        // another source.
        let weight = |source: &str| {
            if source.contains("kubelet") || source == "ssm" {
                3
            } else {
                1
            }
        };
        let share = bytes
            / self
                .texts
                .keys()
                .map(|source| weight(source))
                .sum::<usize>()
                .max(1);
        let excerpt = |(source, text): (&String, &String)| {
            let masked = mask(text);
            let cut =
                masked.ceil_char_boundary(masked.len().saturating_sub(share * weight(source)));
            let tail = if cut == 0 {
                &masked
            } else {
                masked[cut..].split_once('\n')?.1
            };
            (!tail.is_empty()).then(|| (source.clone(), tail.to_owned()))
        };
        self.texts.iter().filter_map(excerpt).collect()
    }
}
