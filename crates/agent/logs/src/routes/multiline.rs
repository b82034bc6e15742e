//! A route's own rules for joining lines, as a state machine for the framer.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use joiner_agent_base::config::routes::multiline::MultilineRule;
use joiner_agent_base::config::routes::pattern::Pattern;

const START: &str = "start_state";
/// No line continues a record in this state.
const COMPLETE: usize = 0;

/// Decides which lines belong together. A state is a number.
#[derive(Debug)]
pub enum LineRules {
    /// Every line continues the record before, unless it matches.
    Start(Pattern),
    Machine {
        starts: Vec<Transition>,
        /// The transitions out of each state.
        continuations: Vec<Vec<Transition>>,
    },
}

/// A pattern, and the state that a matching line leads to.
type Transition = (Pattern, usize);

impl LineRules {
    pub(super) fn machine(rules: &[MultilineRule]) -> anyhow::Result<Self> {
        let mut states = BTreeMap::from([(START, COMPLETE)]);
        for name in rules.iter().flat_map(|rule| &rule.from) {
            let next = states.len();
            states.entry(name).or_insert(next);
        }
        let is_start = |rule: &MultilineRule| rule.from.iter().any(|name| name == START);
        let mut starts = Vec::new();
        let mut continuations = vec![Vec::new(); states.len()];
        for (index, rule) in rules.iter().enumerate() {
            let to = *states.get(rule.to.as_str()).with_context(|| {
                format!("rules[{index}].to: no rule is from the state {:?}", rule.to)
            })?;
            if is_start(rule) {
                starts.push((rule.matches.clone(), to));
                continue;
            }
            let completes = rules
                .iter()
                .any(|other| is_start(other) && other.from.contains(&rule.to));
            for from in &rule.from {
                let transition = (rule.matches.clone(), if completes { COMPLETE } else { to });
                continuations[states[from.as_str()]].push(transition);
            }
        }
        ensure!(!starts.is_empty(), "rules: none is from {START:?}");
        Ok(Self::Machine {
            starts,
            continuations,
        })
    }

    /// Returns the state of a record that begins with `line`.
    pub fn begin(&self, line: &[u8]) -> usize {
        match self {
            Self::Start(_) => COMPLETE + 1,
            Self::Machine { starts, .. } => follow(starts, line).unwrap_or(COMPLETE),
        }
    }

    /// Returns the state after `line`, if that line continues a record in `state`.
    pub fn next(&self, state: usize, line: &[u8]) -> Option<usize> {
        match self {
            Self::Start(start) => {
                (!start.try_match(&String::from_utf8_lossy(line))?).then_some(state)
            }
            Self::Machine { continuations, .. } => follow(continuations.get(state)?, line),
        }
    }

    pub fn expects_more(&self, state: usize) -> bool {
        match self {
            Self::Start(_) => true,
            Self::Machine { continuations, .. } => continuations
                .get(state)
                .is_some_and(|transitions| !transitions.is_empty()),
        }
    }
}

/// A search that is given up ends the record, because a turn can end only between records.
fn follow(transitions: &[Transition], line: &[u8]) -> Option<usize> {
    let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Into::into);
    for (pattern, to) in transitions {
        if pattern.try_match(&line)? {
            return Some(*to);
        }
    }
    None
}
