//! The evidence about one machine, as the controller and `joiner diagnose` both put it together.

use std::collections::BTreeSet;

use joiner_diagnose_logs::{Diagnosis, Evidence, Facts, Milestone, mask};
use joiner_model::cloud::InstanceState::{Pending, Running};
use joiner_model::join::{Gathered, Texts};
use joiner_model::{Condition, Node, NodeClaim};

use super::Record;
use crate::cache::is_ready;
use crate::join_timeout::time_of;
use crate::names::{INITIALIZED, LAUNCHED, READY, REGISTERED};

#[derive(Debug, Clone, Default)]
pub struct Dossier {
    pub texts: Texts,
    /// For each source that gave nothing, why.
    pub gaps: Texts,
    pub facts: Facts,
    /// The cloud says that the instance is pending or running.
    pub(super) runs: bool,
}

impl From<&Record> for Dossier {
    /// The lines that proved the cause may be older than the excerpts.
    fn from(record: &Record) -> Self {
        let shown = record.diagnosis.causes.iter().flat_map(|cause| cause.evidence.iter().zip(&cause.locations));
        let is_lost = |line: &str| !record.excerpts.values().any(|text| text.contains(line));
        let lost = shown.filter(|(line, place)| *place != "configuration" && is_lost(line));
        let lost: BTreeSet<_> = lost.map(|(line, _)| format!("{line}\n")).collect();
        let mut texts = record.excerpts.clone();
        texts.extend((!lost.is_empty()).then(|| ("verdict".to_owned(), String::from_iter(lost))));
        Self { texts, gaps: record.gaps.clone(), facts: record.facts.clone(), runs: false }
    }
}

impl Dossier {
    pub fn add_cloud(&mut self, gathered: Gathered) {
        self.facts.windows = gathered.windows.or(self.facts.windows);
        self.runs = gathered.instance.as_ref().is_some_and(|it| matches!(it.state, Pending | Running));
        self.facts.reached.extend(gathered.instance.map(|instance| (Milestone::Launched, Some(instance.launched))));
        self.gaps.extend(gathered.gaps);
        self.texts.extend(gathered.texts);
        self.gaps.retain(|source, _| !self.texts.contains_key(source));
    }

    pub fn add_claim(&mut self, claim: &NodeClaim) {
        let progress = [LAUNCHED, REGISTERED, INITIALIZED].into_iter().filter_map(|it| claim.status.conditions.get(it));
        self.add_conditions("nodeclaim", progress.filter(|it| it.status != Some(true)));
        for (kind, milestone) in [(LAUNCHED, Milestone::Launched), (REGISTERED, Milestone::Registered)] {
            self.facts.reached.extend(time_of(claim, kind).map(|time| (milestone, Some(time))));
        }
    }

    pub fn add_node(&mut self, node: &Node) {
        let ready = node.conditions.get(READY);
        self.add_conditions("node", ready.into_iter().filter(|_| !is_ready(node)));
        self.facts.reached.insert(Milestone::Registered, Some(node.created));
        self.facts.reached.extend(ready.filter(|_| is_ready(node)).map(|ready| (Milestone::Ready, Some(ready.since))));
    }

    fn add_conditions<'a>(&mut self, source: &str, conditions: impl Iterator<Item = &'a Condition>) {
        let line = |it: &Condition| format!("{:.0} {}: {}: {}\n", it.since, it.kind, it.reason, it.message);
        match conditions.map(line).collect::<String>() {
            text if text.is_empty() => self.texts.remove(source),
            text => self.texts.insert(source.to_owned(), text),
        };
    }

    pub fn diagnose(&self) -> Diagnosis {
        let mut evidence = Evidence::default();
        self.texts.iter().for_each(|(source, text)| evidence.add_text(source, text));
        evidence.diagnose(&self.facts)
    }

    /// The last whole lines of each text, masked, within `bytes` for all of them.
    pub(super) fn excerpts(&self, bytes: usize) -> Texts {
        // The kubelet's log counts three times.
        let weight = |source: &str| if source.contains("kubelet") || source == "ssm" { 3 } else { 1 };
        let share = bytes / self.texts.keys().map(|source| weight(source)).sum::<usize>().max(1);
        let excerpt = |(source, text): (&String, &String)| {
            let masked = mask(text);
            let cut = masked.ceil_char_boundary(masked.len().saturating_sub(share * weight(source)));
            let tail = if cut == 0 { &masked } else { masked[cut..].split_once('\n')?.1 };
            (!tail.is_empty()).then(|| (source.clone(), tail.to_owned()))
        };
        self.texts.iter().filter_map(excerpt).collect()
    }
}
