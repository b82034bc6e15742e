//! When a pool's nodes may be disrupted.

use jiff::SignedDuration;

#[derive(Debug, Clone, PartialEq)]
pub struct Disruption {
    pub policy: ConsolidationPolicy,
    /// `None` is `Never`.
    pub consolidate_after: Option<SignedDuration>,
    pub budgets: Vec<Budget>,
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            policy: ConsolidationPolicy::default(),
            consolidate_after: Some(SignedDuration::ZERO),
            budgets: vec![Budget::default()],
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    Balanced,
    #[default]
    WhenEmptyOrUnderutilized,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Budget {
    pub nodes: Allowance,
    /// Empty for all.
    pub reasons: Vec<DisruptionReason>,
    /// A cron expression, and how long the budget is active after each hit.
    pub schedule: Option<(String, SignedDuration)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allowance {
    Count(u32),
    Percent(u32),
}

impl Default for Allowance {
    fn default() -> Self {
        Self::Percent(10)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DisruptionReason {
    Empty,
    Drifted,
    Underutilized,
}
