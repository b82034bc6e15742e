//! How far a node came, and which of its errors it has left behind.

use std::collections::BTreeMap;

use crate::evidence::Sighting;
use crate::signs::{Sign, TABLE};
use crate::{Facts, Milestone, Stage, Step};

/// An error this close to the end of its log, in seconds, is taken to last.
const RECENT: i64 = 90;
/// Fewer errors than this, after the node got past their stage, are a hiccup.
const RELAPSE: u64 = 3;

/// The names that `data/signs.yaml` gives the milestones.
const MILESTONES: [(Milestone, &str); 8] = [
    (Milestone::Launched, "launched"),
    (Milestone::Booted, "booted"),
    (Milestone::UserData, "userData"),
    (Milestone::Runtime, "runtime"),
    (Milestone::Kubelet, "kubelet"),
    (Milestone::KubeletRunning, "kubeletRunning"),
    (Milestone::Registered, "registered"),
    (Milestone::Ready, "ready"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Stands,
    /// The node went on to a later stage, but nothing shows that this was put right.
    Overtaken,
    Over,
}

pub struct Progress<'a> {
    marks: Vec<(&'static str, &'a Sighting)>,
    facts: &'a Facts,
}

fn milestone(mark: &str) -> Option<Milestone> {
    MILESTONES.iter().find(|(_, name)| *name == mark).map(|(milestone, _)| *milestone)
}

/// A milestone implies those before it.
fn implies(seen: &str, wanted: &str) -> bool {
    seen == wanted || milestone(wanted).is_some_and(|wanted| milestone(seen) >= Some(wanted))
}

/// The marks that show a stage to be passed.
fn exits(stage: Stage) -> &'static [&'static str] {
    match stage {
        Stage::Launch => &["launched"],
        Stage::Boot | Stage::Kubelet => &["kubeletRunning", "answered"],
        Stage::Network => &["answered", "registered"],
        Stage::Identity => &["registered"],
        Stage::Readiness => &["ready"],
    }
}

impl<'a> Progress<'a> {
    pub fn of(sightings: &'a BTreeMap<usize, Sighting>, facts: &'a Facts) -> Self {
        let marks = sightings.iter().filter_map(|(sign, seen)| Some((TABLE.signs[*sign].rule.mark.as_deref()?, seen)));
        Self { marks: marks.collect(), facts }
    }

    pub fn has(&self, mark: &str) -> bool {
        match (mark, self.facts.windows) {
            ("windows", Some(windows)) => windows,
            // Whoever watches the node knows better than a condition that every new claim has.
            ("overdue", _) if self.facts.overdue || !self.facts.reached.is_empty() => self.facts.overdue,
            _ => self.is_vouched(mark) || self.sightings(mark).next().is_some(),
        }
    }

    pub fn sightings(&self, mark: &str) -> impl Iterator<Item = &'a Sighting> {
        self.marks.iter().filter(move |(seen, _)| implies(seen, mark)).map(|(_, sighting)| *sighting)
    }

    fn is_vouched(&self, mark: &str) -> bool {
        milestone(mark).is_some_and(|wanted| self.facts.reached.keys().any(|reached| *reached >= wanted))
    }

    pub fn has_passed(&self, stage: Stage) -> bool {
        exits(stage).iter().any(|mark| self.has(mark))
    }

    /// Whether the mark was seen, and the error is not known to have come after it.
    fn follows(&self, mark: &str, error: &Sighting) -> bool {
        self.is_vouched(mark) || self.sightings(mark).any(|seen| !error.last.is_after(seen.last))
    }

    pub fn state(&self, sign: &Sign, stage: Stage, error: &Sighting) -> State {
        let rule = &sign.rule;
        let applies = rule.when.iter().all(|mark| self.has(mark)) && !rule.unless.iter().any(|mark| self.has(mark));
        let has_stopped = rule.repeats.zip(error.silence).is_some_and(|(every, silence)| silence > every)
            || rule.last.is_some_and(|lines| error.lines_after >= lines);
        if !applies || has_stopped || rule.until.iter().any(|mark| self.follows(mark, error)) {
            return State::Over;
        }
        if !self.has_passed(stage) || self.outlives_stage(sign, stage, error) {
            return State::Stands;
        }
        let came_back = !exits(stage).iter().any(|mark| self.follows(mark, error))
            && error.silence.is_none_or(|silence| silence <= RECENT)
            && match stage {
                Stage::Launch => true,
                Stage::Boot => false,
                Stage::Kubelet => !self.has("ready") || error.count >= RELAPSE,
                Stage::Network | Stage::Identity | Stage::Readiness => error.count >= RELAPSE,
            };
        match (came_back, stage == Stage::Launch || self.has("registered")) {
            (true, _) => State::Stands,
            (false, true) => State::Over,
            (false, false) => State::Overtaken,
        }
    }

    /// Some faults strike after the launch or leave the node Ready. Their signs name a later mark that ends them.
    fn outlives_stage(&self, sign: &Sign, stage: Stage, error: &Sighting) -> bool {
        let only_before_ready = self.sightings("ready").any(|ready| ready.first.is_after(error.last));
        !sign.rule.until.is_empty() && !matches!(stage, Stage::Boot | Stage::Kubelet) && !only_before_ready
    }

    pub fn timeline(&self) -> Vec<Step> {
        let step = |(milestone, name): &(Milestone, &str)| {
            let line = self.first(name).and_then(|seen| seen.lines.first());
            let vouched = self.facts.reached.get(milestone);
            (line.is_some() || vouched.is_some()).then(|| Step {
                milestone: *milestone,
                time: vouched.copied().flatten().or(line.and_then(|line| line.time)),
                text: line.map(|line| line.text.clone()).unwrap_or_default(),
            })
        };
        MILESTONES.iter().filter_map(step).collect()
    }

    fn first(&self, mark: &str) -> Option<&'a Sighting> {
        let seen = self.marks.iter().filter(|(name, _)| *name == mark).map(|(_, seen)| *seen);
        seen.reduce(|a, b| if a.first.is_after(b.first) { b } else { a })
    }

    /// Seconds from the first milestone that has a time to the last.
    pub fn duration(&self) -> Option<i64> {
        let mut clocks = MILESTONES.iter().filter_map(|(_, name)| self.first(name)?.first.clock);
        let start = clocks.next()?;
        clocks.map(|clock| clock.seconds_after(start)).max()
    }
}
