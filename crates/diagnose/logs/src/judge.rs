//! From what was seen to the causes: the earliest stage that still fails, narrowed by what else is known.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use ipnet::Ipv4Net;

use crate::evidence::{Line, Sighting};
use crate::progress::{Progress, State};
use crate::signs::{Rank, TABLE};
use crate::{Cause, Confidence, Diagnosis, Facts, Finding, Outcome, Stage, Step, UNKNOWN, cause, mask};

const MOST_LINES: usize = 5;
/// In seconds: longer than Karpenter waits, and too short to be the gap between two boots.
const SLOW_BOOT: Range<i64> = 15 * 60..2 * 3600;

/// A sign that was seen, or a fault that shows in another way.
#[derive(Clone)]
struct Clue {
    stage: Stage,
    rank: Rank,
    /// Empty if the cause is unknown.
    causes: Vec<&'static Cause>,
    is_proof: bool,
    hides: &'static [String],
    lines: Vec<Line>,
}

impl Clue {
    fn of(cause: &'static Cause, lines: Vec<Line>) -> Self {
        Self { stage: cause.stage, rank: Rank::Sign, causes: vec![cause], is_proof: false, hides: &[], lines }
    }
}

pub fn judge(sightings: &BTreeMap<usize, Sighting>, facts: &Facts) -> Diagnosis {
    let progress = Progress::of(sightings, facts);
    let timeline = progress.timeline();
    let mut clues = clues(sightings, &progress, facts, State::Stands);
    clues.extend(wrong_service_range(&progress));
    clues.extend(configured(&progress, facts));
    if !clues.iter().any(|clue| clue.rank == Rank::Sign) {
        clues.extend(overtaken(sightings, &progress, facts, !clues.is_empty()));
    }
    // An error of no known kind says nothing about its stage.
    if let Some(last) = timeline.last() {
        clues.iter_mut().filter(|clue| clue.rank == Rank::Hint).for_each(|clue| clue.stage = last.milestone.stage());
    }
    let mut causes = findings(clues, facts);
    if causes.is_empty() {
        causes.extend(silent(sightings, &progress, facts, &timeline));
    }
    let outcome = match causes.first() {
        Some(_) => Outcome::Failed,
        None if progress.has("registered") => Outcome::Joined,
        None => Outcome::Undecided,
    };
    Diagnosis { outcome, stage: causes.first().map(|first| first.stage), causes, timeline }
}

fn clues(sightings: &BTreeMap<usize, Sighting>, progress: &Progress, facts: &Facts, state: State) -> Vec<Clue> {
    let clue = |(sign, seen): (&usize, &Sighting)| {
        let sign = &TABLE.signs[*sign];
        let stage = sign.stage?;
        let mut causes = sign.causes.clone();
        causes.retain(|cause| !facts.ruled_out.contains(&cause.id));
        let mut is_proof = !sign.rule.likely && sign.rule.rank == Rank::Sign && sign.causes.len() == 1;
        // A check sees today's configuration, and the log what the node had. A sign with one cause needs no check.
        if causes.is_empty() && is_proof {
            causes = sign.causes.clone();
            is_proof = false;
        }
        let rank = sign.rule.rank;
        let hides = &sign.rule.hides[..];
        let lines = seen.lines.clone();
        (progress.state(sign, stage, seen) == state).then_some(Clue { stage, rank, causes, is_proof, hides, lines })
    };
    sightings.iter().filter_map(clue).collect()
}

/// A kubelet that crashes gets some way each time, so a fatal error counts even if the log ends further on. Any
/// error from before it ran counts if the node shows symptoms that nothing else explains.
fn overtaken(sightings: &BTreeMap<usize, Sighting>, progress: &Progress, facts: &Facts, is_ailing: bool) -> Vec<Clue> {
    let clues = clues(sightings, progress, facts, State::Overtaken).into_iter();
    let early = clues.filter(|clue| clue.stage <= Stage::Kubelet);
    early
        .filter(|clue| clue.causes.iter().any(|cause| cause.fatal || is_ailing))
        .map(|clue| Clue { is_proof: false, ..clue })
        .collect()
}

/// The causes that configuration shows, in the stages where this node can have met them.
fn configured(progress: &Progress, facts: &Facts) -> Vec<Clue> {
    let is_open = |cause: &&Cause| {
        !progress.has_passed(cause.stage) && (cause.stage < Stage::Readiness || progress.has("registered"))
    };
    facts.confirmed.keys().filter_map(|id| cause(id)).filter(is_open).map(|it| Clue::of(it, Vec::new())).collect()
}

/// No line says this: the range in the node's CNI configuration does not hold the cluster's Services.
fn wrong_service_range(progress: &Progress) -> Option<Clue> {
    fn words(line: &Line) -> impl DoubleEndedIterator<Item = &str> {
        line.text.split(|c: char| !c.is_ascii_digit() && c != '.' && c != '/')
    }
    let line = |mark| progress.sightings(mark).next()?.lines.last();
    let own = line("nodeServiceRange")?;
    let cluster = line("serviceAddress")?;
    let range: Ipv4Net = words(own).find_map(|word| word.parse().ok())?;
    let address: Ipv4Addr = words(cluster).rev().find_map(|word| word.split('/').next()?.parse().ok())?;
    let clue = Clue { is_proof: true, ..Clue::of(cause("W8")?, vec![own.clone(), cluster.clone()]) };
    (progress.has("windows") && !range.contains(&address)).then_some(clue)
}

fn findings(mut clues: Vec<Clue>, facts: &Facts) -> Vec<Finding> {
    let Some((rank, stage)) = clues.iter().map(|clue| (clue.rank, clue.stage)).min() else { return Vec::new() };
    let hidden: Vec<_> = clues.iter().filter(|clue| clue.rank == rank).flat_map(|clue| clue.hides).collect();
    let is_hidden = |clue: &Clue| clue.causes.iter().any(|cause| hidden.contains(&&cause.id));
    if clues.iter().any(is_hidden) {
        clues.retain(|clue| !is_hidden(clue));
        return findings(clues, facts);
    }
    let known = |clue: &&Clue| clue.rank == rank && !clue.causes.is_empty();
    let earliest: Vec<_> = clues.iter().filter(known).filter(|clue| clue.stage == stage).collect();
    if !earliest.is_empty() {
        return named(&earliest, facts);
    }
    let mut unexplained: Vec<_> = clues.iter().filter(|clue| clue.causes.is_empty()).collect();
    unexplained.sort_by_key(|clue| (clue.rank, clue.stage));
    let mut found = vec![unknown(stage, unexplained.iter().flat_map(|clue| &clue.lines))];
    if rank == Rank::Sign {
        let later = named(&clues.iter().filter(known).collect::<Vec<_>>(), facts);
        found.extend(later.into_iter().map(|finding| Finding { confidence: Confidence::Possible, ..finding }));
    }
    found
}

fn named(clues: &[&Clue], facts: &Facts) -> Vec<Finding> {
    let is_singled_out = |cause: &&Cause| clues.iter().any(|clue| clue.causes == [*cause]);
    let mut found: Vec<(&Cause, Confidence, Vec<&Line>)> = Vec::new();
    for clue in clues {
        let narrowed: Vec<_> = clue.causes.iter().copied().filter(is_singled_out).collect();
        let candidates = if narrowed.is_empty() { &clue.causes } else { &narrowed };
        for &cause in candidates {
            let is_confirmed = facts.confirmed.contains_key(&cause.id) && !clue.lines.is_empty();
            let confidence = match candidates.len() {
                _ if is_confirmed => Confidence::Certain,
                1 if clue.is_proof => Confidence::Certain,
                1 => Confidence::Likely,
                _ => Confidence::Possible,
            };
            match found.iter_mut().find(|(other, ..)| other.id == cause.id) {
                Some((_, best, lines)) => {
                    *best = confidence.max(*best);
                    lines.extend(&clue.lines);
                }
                None => found.push((cause, confidence, clue.lines.iter().collect())),
            }
        }
    }
    // What a log shows comes before what configuration alone predicts.
    found.sort_by_key(|(_, confidence, lines)| (lines.is_empty(), *confidence != Confidence::Certain));
    found.into_iter().map(|(cause, confidence, lines)| finding(cause, confidence, lines, facts)).collect()
}

/// A node that is late although nothing shows an error.
fn silent(
    sightings: &BTreeMap<usize, Sighting>,
    progress: &Progress,
    facts: &Facts,
    timeline: &[Step],
) -> Vec<Finding> {
    let is_slow = progress.duration().is_some_and(|seconds| SLOW_BOOT.contains(&seconds));
    let is_windows = progress.has("windows") && !progress.has("registered");
    let is_late =
        if facts.overdue { !progress.has("ready") } else { progress.has("overdue") && !progress.has("registered") };
    if !(is_late || is_windows && is_slow) {
        return Vec::new();
    }
    let marks = ["overdue", "launched"].into_iter().flat_map(|mark| progress.sightings(mark));
    let lines: Vec<_> = marks.filter_map(|seen| seen.lines.first()).collect();
    let ids = match (is_windows && (is_slow || !progress.has("kubeletRunning")), progress.has("userData")) {
        (false, _) => &[][..],
        (true, true) => &["W5"],
        (true, false) => &["W5", "W3"],
    };
    let open: Vec<_> = ids.iter().filter(|id| !facts.ruled_out.contains(**id)).filter_map(|id| cause(id)).collect();
    if open.is_empty() {
        let hints = sightings.iter().filter(|(sign, _)| TABLE.signs[**sign].rule.rank == Rank::Hint);
        let stage = timeline.last().map_or(Stage::Boot, |last| last.milestone.stage());
        return vec![unknown(stage, lines.into_iter().chain(hints.flat_map(|(_, seen)| &seen.lines)))];
    }
    let confidence = if open.len() == 1 { Confidence::Likely } else { Confidence::Possible };
    open.into_iter().map(|cause| finding(cause, confidence, lines.iter().copied(), facts)).collect()
}

fn finding<'a>(
    cause: &Cause,
    confidence: Confidence,
    lines: impl IntoIterator<Item = &'a Line>,
    facts: &Facts,
) -> Finding {
    let Cause { id, stage, title, fix, fatal } = cause.clone();
    let why = facts.confirmed.get(&id).map(|why| (mask(why).into_owned(), "configuration".to_owned()));
    let mut shown = distinct(lines);
    shown.truncate(MOST_LINES - usize::from(why.is_some()));
    let (evidence, locations) = shown.into_iter().chain(why).unzip();
    Finding { id, stage, title, confidence, fatal, evidence, locations, fix }
}

fn unknown<'a>(stage: Stage, lines: impl IntoIterator<Item = &'a Line>) -> Finding {
    let (evidence, locations) = distinct(lines).into_iter().take(MOST_LINES).unzip();
    Finding {
        id: UNKNOWN.to_owned(),
        stage,
        title: "The failure matches no known cause".to_owned(),
        confidence: Confidence::Possible,
        fatal: false,
        evidence,
        locations,
        fix: "Start from the first of these lines. The console output and the logs of the bootstrap and the kubelet \
              may say more."
            .to_owned(),
    }
}

/// Text and location of the lines that differ in more than their numbers.
fn distinct<'a>(lines: impl IntoIterator<Item = &'a Line>) -> Vec<(String, String)> {
    let letters = |text: &str| text.chars().filter(|c| c.is_alphabetic()).collect::<String>();
    let mut seen = std::collections::BTreeSet::new();
    let new = lines.into_iter().filter(|line| seen.insert(letters(&line.text)));
    new.map(|line| (line.text.clone(), line.location.clone())).collect()
}
