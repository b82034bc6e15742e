//! Works out how far a node came, and which of its errors it has recovered from.
//!
//! A signature of progress sets a mark. A mark is a [`Milestone`], or any other name that an
//! error's signature refers to, such as `windows`.

use std::collections::BTreeMap;

use crate::evidence::SignatureMatches;
use crate::signatures::{Signature, TABLE};
use crate::{Facts, Milestone, Stage, TimelineEntry};

/// An error within this many seconds of the end of its log is taken to be still active.
const RECENT: i64 = 90;
/// After the node got past a stage, an error of that stage must come this often to count again.
const RELAPSE: u64 = 3;

/// The names that `data/signatures.yaml` gives the milestones.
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

/// Whether an error that was logged still matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorState {
    /// The error still keeps the node from joining.
    Active,
    /// The node went on to a later stage, but nothing shows that the error was fixed.
    Superseded,
    /// The node recovered from the error, or the error does not apply to it.
    Resolved,
}

/// The marks that a node's logs and facts have set.
pub struct Progress<'a> {
    marks: Vec<(&'static str, &'a SignatureMatches)>,
    facts: &'a Facts,
}

fn milestone(mark: &str) -> Option<Milestone> {
    MILESTONES
        .iter()
        .find(|(_, name)| *name == mark)
        .map(|(milestone, _)| *milestone)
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
    pub fn of(matches: &'a BTreeMap<usize, SignatureMatches>, facts: &'a Facts) -> Self {
        let marks = matches.iter().filter_map(|(signature, seen)| {
            Some((TABLE.signatures[*signature].spec.mark.as_deref()?, seen))
        });
        Self {
            marks: marks.collect(),
            facts,
        }
    }

    pub fn has(&self, mark: &str) -> bool {
        match (mark, self.facts.windows) {
            ("windows", Some(windows)) => windows,
            // The caller's facts outweigh the text of a condition, which every new NodeClaim has.
            ("overdue", _) if self.facts.overdue || !self.facts.reached.is_empty() => {
                self.facts.overdue
            }
            _ => self.is_reported(mark) || self.matches(mark).next().is_some(),
        }
    }

    pub fn matches(&self, mark: &str) -> impl Iterator<Item = &'a SignatureMatches> {
        self.marks
            .iter()
            .filter(move |(seen, _)| implies(seen, mark))
            .map(|(_, seen)| *seen)
    }

    /// Whether EC2 or the API server reports this milestone or a later one.
    fn is_reported(&self, mark: &str) -> bool {
        milestone(mark)
            .is_some_and(|wanted| self.facts.reached.keys().any(|reached| *reached >= wanted))
    }

    pub fn has_passed(&self, stage: Stage) -> bool {
        exits(stage).iter().any(|mark| self.has(mark))
    }

    /// Whether the mark was seen, and the error is not known to have come after it.
    fn follows(&self, mark: &str, error: &SignatureMatches) -> bool {
        self.is_reported(mark)
            || self
                .matches(mark)
                .any(|seen| !error.last.is_after(seen.last))
    }

    /// Decides whether a matched error is still active.
    pub fn state(
        &self,
        signature: &Signature,
        stage: Stage,
        error: &SignatureMatches,
    ) -> ErrorState {
        let spec = &signature.spec;
        let applies = spec.when.iter().all(|mark| self.has(mark))
            && !spec.unless.iter().any(|mark| self.has(mark));
        let has_stopped = spec
            .repeats
            .zip(error.silence)
            .is_some_and(|(every, silence)| silence > every)
            || spec.last.is_some_and(|lines| error.lines_after >= lines);
        if !applies || has_stopped || spec.until.iter().any(|mark| self.follows(mark, error)) {
            return ErrorState::Resolved;
        }
        if !self.has_passed(stage) || self.outlives_stage(signature, stage, error) {
            return ErrorState::Active;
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
            (true, _) => ErrorState::Active,
            (false, true) => ErrorState::Resolved,
            (false, false) => ErrorState::Superseded,
        }
    }

    /// Whether an error still counts although its stage is passed. Some faults strike after the
    /// launch, or leave the node Ready. Their signatures name, in `until`, the later mark that ends
    /// them.
    fn outlives_stage(
        &self,
        signature: &Signature,
        stage: Stage,
        error: &SignatureMatches,
    ) -> bool {
        let only_before_ready = self
            .matches("ready")
            .any(|ready| ready.first.is_after(error.last));
        !signature.spec.until.is_empty()
            && !matches!(stage, Stage::Boot | Stage::Kubelet)
            && !only_before_ready
    }

    pub fn timeline(&self) -> Vec<TimelineEntry> {
        let step = |(milestone, name): &(Milestone, &str)| {
            let line = self.first(name).and_then(|seen| seen.lines.first());
            let reported = self.facts.reached.get(milestone);
            if line.is_none() && reported.is_none() {
                return None;
            }
            Some(TimelineEntry {
                milestone: *milestone,
                time: reported
                    .copied()
                    .flatten()
                    .or(line.and_then(|line| line.time)),
                text: line.map(|line| line.text.clone()).unwrap_or_default(),
            })
        };
        MILESTONES.iter().filter_map(step).collect()
    }

    fn first(&self, mark: &str) -> Option<&'a SignatureMatches> {
        let seen = self
            .marks
            .iter()
            .filter(|(name, _)| *name == mark)
            .map(|(_, seen)| *seen);
        seen.reduce(|a, b| if a.first.is_after(b.first) { b } else { a })
    }

    /// Returns the seconds from the first milestone that has a time to the last.
    pub fn duration(&self) -> Option<i64> {
        let mut clocks = MILESTONES
            .iter()
            .filter_map(|(_, name)| self.first(name)?.first.clock);
        let start = clocks.next()?;
        clocks.map(|clock| clock.seconds_after(start)).max()
    }
}
