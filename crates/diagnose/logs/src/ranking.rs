//! Turns matched signatures into ranked causes. It takes the earliest stage that still fails, and
//! narrows its causes by what else is known.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;

use ipnet::Ipv4Net;

use crate::evidence::{MatchedLine, SignatureMatches};
use crate::progress::{ErrorState, Progress};
use crate::signatures::{Rank, TABLE};
use crate::{
    Cause, Confidence, Diagnosis, Facts, Finding, JoinOutcome, Stage, TimelineEntry, UNKNOWN,
    cause, mask,
};

const MAX_LINES: usize = 5;
/// A boot of this many seconds counts as slow. That is longer than Karpenter waits for a node, and
/// too short to be the gap between two boots.
const SLOW_BOOT: Range<i64> = 15 * 60..2 * 3600;

/// A reason to suspect some causes: a signature that matched, or a fault that shows in another way.
#[derive(Clone)]
struct CauseCandidate {
    stage: Stage,
    rank: Rank,
    /// This is empty for a failure with no known cause.
    causes: Vec<&'static Cause>,
    /// The signature has exactly one possible cause.
    is_proof: bool,
    /// The ids of causes whose signatures are only consequences of this one.
    hides: &'static [String],
    lines: Vec<MatchedLine>,
}

impl CauseCandidate {
    fn of(cause: &'static Cause, lines: Vec<MatchedLine>) -> Self {
        Self {
            stage: cause.stage,
            rank: Rank::Signature,
            causes: vec![cause],
            is_proof: false,
            hides: &[],
            lines,
        }
    }
}

pub fn diagnose(matches: &BTreeMap<usize, SignatureMatches>, facts: &Facts) -> Diagnosis {
    let progress = Progress::of(matches, facts);
    let timeline = progress.timeline();
    let mut candidates = candidates(matches, &progress, facts, ErrorState::Active);
    candidates.extend(wrong_service_range(&progress));
    candidates.extend(configured(&progress, facts));
    if !candidates
        .iter()
        .any(|candidate| candidate.rank == Rank::Signature)
    {
        candidates.extend(superseded(
            matches,
            &progress,
            facts,
            !candidates.is_empty(),
        ));
    }
    // An error of no known kind says nothing about its stage.
    if let Some(last) = timeline.last() {
        candidates
            .iter_mut()
            .filter(|candidate| candidate.rank == Rank::Hint)
            .for_each(|candidate| candidate.stage = last.milestone.stage());
    }
    let mut causes = findings(candidates, facts);
    if causes.is_empty() {
        causes.extend(late_without_error(matches, &progress, facts, &timeline));
    }
    let outcome = match causes.first() {
        Some(_) => JoinOutcome::Failed,
        None if progress.has("registered") => JoinOutcome::Joined,
        None => JoinOutcome::Undecided,
    };
    Diagnosis {
        outcome,
        stage: causes.first().map(|first| first.stage),
        causes,
        timeline,
    }
}

/// Returns a candidate for each matched error that is in the given state.
fn candidates(
    matches: &BTreeMap<usize, SignatureMatches>,
    progress: &Progress,
    facts: &Facts,
    state: ErrorState,
) -> Vec<CauseCandidate> {
    let candidate = |(signature, seen): (&usize, &SignatureMatches)| {
        let signature = &TABLE.signatures[*signature];
        let stage = signature.stage?;
        let mut causes = signature.causes.clone();
        causes.retain(|cause| !facts.ruled_out.contains(&cause.id));
        let mut is_proof = !signature.spec.likely
            && signature.spec.rank == Rank::Signature
            && signature.causes.len() == 1;
        // A check sees today's configuration, while the log shows what the node had. So a signature
        // with only one cause still counts, less surely, when a check rules that cause out.
        if causes.is_empty() && is_proof {
            causes = signature.causes.clone();
            is_proof = false;
        }
        let rank = signature.spec.rank;
        let hides = &signature.spec.hides[..];
        let lines = seen.lines.clone();
        if progress.state(signature, stage, seen) != state {
            return None;
        }
        Some(CauseCandidate {
            stage,
            rank,
            causes,
            is_proof,
            hides,
            lines,
        })
    };
    matches.iter().filter_map(candidate).collect()
}

/// Returns the errors up to the kubelet's start that count although the node got further. A
/// crashing kubelet makes some progress on each try, so a fatal error always counts. Any other
/// counts if the node shows symptoms that nothing else explains.
fn superseded(
    matches: &BTreeMap<usize, SignatureMatches>,
    progress: &Progress,
    facts: &Facts,
    has_symptoms: bool,
) -> Vec<CauseCandidate> {
    let candidates = candidates(matches, progress, facts, ErrorState::Superseded).into_iter();
    let early = candidates.filter(|candidate| candidate.stage <= Stage::Kubelet);
    early
        .filter(|candidate| {
            candidate
                .causes
                .iter()
                .any(|cause| cause.fatal || has_symptoms)
        })
        .map(|candidate| CauseCandidate {
            is_proof: false,
            ..candidate
        })
        .collect()
}

/// Returns the causes that the configuration confirms, in the stages where this node can have met
/// them.
fn configured(progress: &Progress, facts: &Facts) -> Vec<CauseCandidate> {
    let is_open = |cause: &&Cause| {
        !progress.has_passed(cause.stage)
            && (cause.stage < Stage::Readiness || progress.has("registered"))
    };
    facts
        .confirmed
        .keys()
        .filter_map(|id| cause(id))
        .filter(is_open)
        .map(|it| CauseCandidate::of(it, Vec::new()))
        .collect()
}

/// Detects a Windows node whose CNI configuration has a service CIDR that does not hold the
/// cluster's Services. No single line shows this, so two are compared.
fn wrong_service_range(progress: &Progress) -> Option<CauseCandidate> {
    fn words(line: &MatchedLine) -> impl DoubleEndedIterator<Item = &str> {
        line.text
            .split(|c: char| !c.is_ascii_digit() && c != '.' && c != '/')
    }
    let line = |mark| progress.matches(mark).next()?.lines.last();
    let own = line("nodeServiceRange")?;
    let cluster = line("serviceAddress")?;
    let range: Ipv4Net = words(own).find_map(|word| word.parse().ok())?;
    let address: Ipv4Addr = words(cluster)
        .rev()
        .find_map(|word| word.split('/').next()?.parse().ok())?;
    let candidate = CauseCandidate {
        is_proof: true,
        ..CauseCandidate::of(cause("W8")?, vec![own.clone(), cluster.clone()])
    };
    if progress.has("windows") && !range.contains(&address) {
        Some(candidate)
    } else {
        None
    }
}

/// Picks the candidates of the best rank and the earliest stage, and returns their causes.
fn findings(mut candidates: Vec<CauseCandidate>, facts: &Facts) -> Vec<Finding> {
    let Some((rank, stage)) = candidates
        .iter()
        .map(|candidate| (candidate.rank, candidate.stage))
        .min()
    else {
        return Vec::new();
    };
    let hidden: Vec<_> = candidates
        .iter()
        .filter(|candidate| candidate.rank == rank)
        .flat_map(|candidate| candidate.hides)
        .collect();
    let is_hidden = |candidate: &CauseCandidate| {
        candidate
            .causes
            .iter()
            .any(|cause| hidden.contains(&&cause.id))
    };
    if candidates.iter().any(is_hidden) {
        candidates.retain(|candidate| !is_hidden(candidate));
        return findings(candidates, facts);
    }
    let known =
        |candidate: &&CauseCandidate| candidate.rank == rank && !candidate.causes.is_empty();
    let earliest: Vec<_> = candidates
        .iter()
        .filter(known)
        .filter(|candidate| candidate.stage == stage)
        .collect();
    if !earliest.is_empty() {
        return named(&earliest, facts);
    }
    let mut unexplained: Vec<_> = candidates
        .iter()
        .filter(|candidate| candidate.causes.is_empty())
        .collect();
    unexplained.sort_by_key(|candidate| (candidate.rank, candidate.stage));
    let mut found = vec![unknown(
        stage,
        unexplained.iter().flat_map(|candidate| &candidate.lines),
    )];
    if rank == Rank::Signature {
        let later = named(&candidates.iter().filter(known).collect::<Vec<_>>(), facts);
        found.extend(later.into_iter().map(|finding| Finding {
            confidence: Confidence::Possible,
            ..finding
        }));
    }
    found
}

/// Merges candidates into one finding for each known cause, and rates its confidence.
fn named(candidates: &[&CauseCandidate], facts: &Facts) -> Vec<Finding> {
    let is_singled_out = |cause: &&Cause| {
        candidates
            .iter()
            .any(|candidate| candidate.causes == [*cause])
    };
    let mut found: Vec<(&Cause, Confidence, Vec<&MatchedLine>)> = Vec::new();
    for candidate in candidates {
        let narrowed: Vec<_> = candidate
            .causes
            .iter()
            .copied()
            .filter(is_singled_out)
            .collect();
        let possible = if narrowed.is_empty() {
            &candidate.causes
        } else {
            &narrowed
        };
        for &cause in possible {
            let is_confirmed =
                facts.confirmed.contains_key(&cause.id) && !candidate.lines.is_empty();
            let confidence = match possible.len() {
                _ if is_confirmed => Confidence::Certain,
                1 if candidate.is_proof => Confidence::Certain,
                1 => Confidence::Likely,
                _ => Confidence::Possible,
            };
            match found.iter_mut().find(|(other, ..)| other.id == cause.id) {
                Some((_, best, lines)) => {
                    *best = confidence.max(*best);
                    lines.extend(&candidate.lines);
                }
                None => found.push((cause, confidence, candidate.lines.iter().collect())),
            }
        }
    }
    // What a log shows comes before what configuration alone predicts.
    found.sort_by_key(|(_, confidence, lines)| {
        (lines.is_empty(), *confidence != Confidence::Certain)
    });
    found
        .into_iter()
        .map(|(cause, confidence, lines)| finding(cause, confidence, lines, facts))
        .collect()
}

/// Returns the findings for a node that is late although no log shows an error.
fn late_without_error(
    matches: &BTreeMap<usize, SignatureMatches>,
    progress: &Progress,
    facts: &Facts,
    timeline: &[TimelineEntry],
) -> Vec<Finding> {
    let is_slow = progress
        .duration()
        .is_some_and(|seconds| SLOW_BOOT.contains(&seconds));
    let is_windows = progress.has("windows") && !progress.has("registered");
    let is_late = if facts.overdue {
        !progress.has("ready")
    } else {
        progress.has("overdue") && !progress.has("registered")
    };
    if !(is_late || is_windows && is_slow) {
        return Vec::new();
    }
    let marks = ["overdue", "launched"]
        .into_iter()
        .flat_map(|mark| progress.matches(mark));
    let lines: Vec<_> = marks.filter_map(|seen| seen.lines.first()).collect();
    let ids = match (
        is_windows && (is_slow || !progress.has("kubeletRunning")),
        progress.has("userData"),
    ) {
        (false, _) => &[][..],
        (true, true) => &["W5"],
        (true, false) => &["W5", "W3"],
    };
    let open: Vec<_> = ids
        .iter()
        .filter(|id| !facts.ruled_out.contains(**id))
        .filter_map(|id| cause(id))
        .collect();
    if open.is_empty() {
        let hints = matches
            .iter()
            .filter(|(signature, _)| TABLE.signatures[**signature].spec.rank == Rank::Hint);
        let stage = timeline
            .last()
            .map_or(Stage::Boot, |last| last.milestone.stage());
        return vec![unknown(
            stage,
            lines
                .into_iter()
                .chain(hints.flat_map(|(_, seen)| &seen.lines)),
        )];
    }
    let confidence = if open.len() == 1 {
        Confidence::Likely
    } else {
        Confidence::Possible
    };
    open.into_iter()
        .map(|cause| finding(cause, confidence, lines.iter().copied(), facts))
        .collect()
}

fn finding<'a>(
    cause: &Cause,
    confidence: Confidence,
    lines: impl IntoIterator<Item = &'a MatchedLine>,
    facts: &Facts,
) -> Finding {
    let Cause {
        id,
        stage,
        title,
        fix,
        fatal,
    } = cause.clone();
    let why = facts
        .confirmed
        .get(&id)
        .map(|why| (mask(why).into_owned(), "configuration".to_owned()));
    let mut shown = distinct(lines);
    shown.truncate(MAX_LINES - usize::from(why.is_some()));
    let (evidence, locations) = shown.into_iter().chain(why).unzip();
    Finding {
        id,
        stage,
        title,
        confidence,
        fatal,
        evidence,
        locations,
        fix,
    }
}

fn unknown<'a>(stage: Stage, lines: impl IntoIterator<Item = &'a MatchedLine>) -> Finding {
    let (evidence, locations) = distinct(lines).into_iter().take(MAX_LINES).unzip();
    Finding {
        id: UNKNOWN.to_owned(),
        stage,
        title: "The failure matches no known cause".to_owned(),
        confidence: Confidence::Possible,
        fatal: false,
        evidence,
        locations,
        fix: "Start from the first of these lines. The console output and the logs of the \
              bootstrap and the kubelet may say more."
            .to_owned(),
    }
}

/// Returns the text and location of each line, without those that repeat an earlier one with other
/// numbers.
fn distinct<'a>(lines: impl IntoIterator<Item = &'a MatchedLine>) -> Vec<(String, String)> {
    let letters = |text: &str| {
        text.chars()
            .filter(|c| c.is_alphabetic())
            .collect::<String>()
    };
    let mut seen = std::collections::BTreeSet::new();
    let new = lines
        .into_iter()
        .filter(|line| seen.insert(letters(&line.text)));
    new.map(|line| (line.text.clone(), line.location.clone()))
        .collect()
}
