//! Disruption budgets: how many of a NodePool's nodes may be disrupted now.
//!
//! The strictest active budget holds. Joiner's own settings can add windows outside which nothing
//! is disrupted, and a rate of nodes per period.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use joiner_model::annotations::RECENT_DISRUPTIONS;
use joiner_model::{
    ConditionType, DisruptionBudget, DisruptionReason, NodePool, ObjectKey, SignedDuration,
    Timestamp, Window,
};

use super::evaluator::Evaluator;
use crate::cache::{Index, is_initialized, is_ready, is_tainted};
use crate::context::Context;
use crate::solve::disruption::AllowedDisruptions;
use crate::time::{later, seconds};

/// Schedules are searched this far ahead for hours that no budget covers, and in at most this many
/// steps.
const HORIZON: SignedDuration = seconds(7 * 24 * 3600);
const HORIZON_STEPS: usize = 200;

fn time_zone(pool: &NodePool) -> TimeZone {
    pool.settings
        .disruption
        .time_zone
        .clone()
        .unwrap_or(TimeZone::UTC)
}

/// Counts of a NodePool's initialized nodes.
#[derive(Default, Clone, Copy)]
struct NodeCounts {
    total: u32,
    /// These nodes are being deleted, or are not ready.
    unavailable: u32,
    /// These nodes count against the budget: those that are unavailable, and those already tainted
    /// for disruption.
    disrupting: u32,
}

fn count_nodes(index: &Index, pool: &NodePool) -> NodeCounts {
    let mut count = NodeCounts::default();
    // The Node's label is written first, and a NodeClaim that is deleted then never gets the
    // condition.
    let initialized = (index.claims())
        .filter(|claim| claim.pool() == Some(&pool.name))
        .filter_map(|claim| Some((claim, index.node_of(claim)?)))
        .filter(|(claim, node)| {
            claim.status.conditions.is_true(ConditionType::Initialized) || is_initialized(node)
        });
    for (claim, node) in initialized {
        let deleted = claim.deleted.is_some() || node.deleted.is_some();
        let tainted = is_tainted(node);
        count.total += u32::from(
            !claim
                .status
                .conditions
                .is_true(ConditionType::InstanceTerminating),
        );
        count.unavailable += u32::from(deleted || !(tainted || is_ready(node)));
        count.disrupting += u32::from(deleted || tainted || !is_ready(node));
    }
    count
}

impl Evaluator<'_> {
    pub fn allowed(&self, pool: &NodePool, reason: DisruptionReason) -> AllowedDisruptions {
        let NodeCounts {
            total,
            unavailable,
            disrupting,
        } = count_nodes(self.index, pool);
        let settings = &pool.settings.disruption;
        let budgets = pool
            .disruption
            .budgets
            .iter()
            .filter(|budget| budget.covers(reason));
        let caps = budgets.filter_map(|budget| self.cap(pool, budget, total, reason, disrupting));
        // Every window is checked, so that the evaluator notes the next change of each.
        let open = settings
            .only_during
            .iter()
            .filter(|window| self.is_open(pool, window))
            .count();
        let mut closed = None;
        if open == 0 && !settings.only_during.is_empty() {
            let next = settings
                .only_during
                .iter()
                .filter_map(|window| window.next_change(self.now, &time_zone(pool)))
                .min();
            let next = next.map_or(String::new(), |at| format!(", next at {at:.0}"));
            closed = Some((
                0,
                format!("its pool is disrupted only during windows{next}"),
            ));
        }
        let (ceiling, why) = closed
            .into_iter()
            .chain(caps)
            .min_by_key(|(cap, _)| *cap)
            .unwrap_or((u32::MAX, "no budget is active".to_owned()));
        let at_once = ceiling.saturating_sub(disrupting);
        let Some(rate) = settings.rate else {
            return AllowedDisruptions {
                nodes: at_once,
                ceiling,
                unavailable,
                by_rate: u32::MAX,
                why,
            };
        };
        let recent = recent(pool)
            .into_iter()
            .filter(|(time, _)| !self.is_due(later(*time, rate.per)));
        let by_rate = recent.fold(rate.nodes, |left, (_, nodes)| left.saturating_sub(nodes));
        let why = if by_rate < at_once {
            format!("its pool's rate of {rate} leaves {by_rate}")
        } else {
            why
        };
        AllowedDisruptions {
            nodes: at_once.min(by_rate),
            ceiling,
            unavailable,
            by_rate,
            why,
        }
    }

    /// Returns how many nodes a budget allows, and a text that says so, if the budget is active.
    fn cap(
        &self,
        pool: &NodePool,
        budget: &DisruptionBudget,
        total: u32,
        reason: DisruptionReason,
        disrupting: u32,
    ) -> Option<(u32, String)> {
        let during = match budget.window() {
            Some(Err(error)) => {
                return Some((
                    0,
                    format!("a budget of its pool allows nothing, since {error}"),
                ));
            }
            Some(Ok(window)) if !self.is_open(pool, &window) => return None,
            Some(Ok(window)) => format!(" ({window})"),
            None => String::new(),
        };
        let cap = budget.nodes.of(total);
        Some((
            cap,
            format!(
                "its pool's budget for {reason}{during} is {cap} of {total} nodes, with \
                 {disrupting} leaving or not ready"
            ),
        ))
    }

    fn is_open(&self, pool: &NodePool, window: &Window) -> bool {
        if let Some(change) = window.next_change(self.now, &time_zone(pool)) {
            self.is_due(change);
        }
        window.is_open(self.now, &time_zone(pool))
    }
}

/// Reads how many nodes were disrupted at each recent time.
fn recent(pool: &NodePool) -> BTreeMap<Timestamp, u32> {
    let entry = |word: &str| {
        let (second, nodes) = word.split_once('=')?;
        Some((
            Timestamp::from_second(second.parse().ok()?).ok()?,
            nodes.parse().ok()?,
        ))
    };
    RECENT_DISRUPTIONS
        .read(&pool.annotations)
        .unwrap_or_default()
        .split(' ')
        .filter_map(entry)
        .collect()
}

/// Counts one more node against the NodePool's rate. The count is stored on the NodePool, so that a
/// restart forgets nothing.
pub(super) fn spend_rate(cx: &mut Context, pool: &str) {
    if let Some(annotation) = cx.cache.pool(pool).and_then(|pool| spent(pool, cx.now, 1)) {
        cx.cache.annotate(ObjectKey::pool(pool), [annotation]);
    }
}

/// Returns the annotation of a NodePool that has a rate, with `more` nodes counted against it.
pub(super) fn spent(pool: &NodePool, now: Timestamp, more: u32) -> Option<(String, String)> {
    let rate = pool.settings.disruption.rate?;
    let mut recent = recent(pool);
    recent.retain(|time, _| later(*time, rate.per) > now);
    let next_second = Timestamp::from_second(now.as_second() + 1).unwrap_or(now);
    recent
        .entry(next_second)
        .and_modify(|nodes| *nodes = nodes.saturating_add(more))
        .or_insert(more);
    let entries: Vec<_> = recent
        .iter()
        .map(|(time, nodes)| format!("{}={nodes}", time.as_second()))
        .collect();
    Some(RECENT_DISRUPTIONS.entry(entries.join(" ")))
}

/// Points out a likely mistake in a NodePool's budgets: a schedule that cannot be read, or hours
/// that no budget covers.
pub fn budget_warning(pool: &NodePool, now: Timestamp) -> Option<String> {
    let name = &pool.name;
    let budgets = &pool.disruption.budgets;
    if let Some(error) = budgets.iter().find_map(|budget| budget.window()?.err()) {
        return Some(format!(
            "NodePool {name}: a budget allows no disruption, since {error}"
        ));
    }
    if !pool.settings.disruption.only_during.is_empty() {
        return None;
    }
    DisruptionReason::ALL.into_iter().find_map(|reason| {
        let windows: Option<Vec<_>> = budgets
            .iter()
            .filter(|budget| budget.covers(reason))
            .map(|budget| budget.window()?.ok())
            .collect();
        let gap = first_gap(
            &windows.filter(|windows| !windows.is_empty())?,
            &time_zone(pool),
            now,
        )?;
        Some(format!(
            "NodePool {name}: no budget for {reason} is active at {gap:.0}, so any number of \
             nodes may go at once then"
        ))
    })
}

/// Returns the first time at which none of the windows is open.
fn first_gap(windows: &[Window], time_zone: &TimeZone, now: Timestamp) -> Option<Timestamp> {
    let covered_until = |time: Timestamp| {
        windows
            .iter()
            .filter(|window| window.is_open(time, time_zone))
            .filter_map(|window| window.next_change(time, time_zone))
            .max()
    };
    let times = std::iter::successors(Some(now), |time| covered_until(*time)).take(HORIZON_STEPS);
    times
        .take_while(|time| *time < later(now, HORIZON))
        .find(|time| covered_until(*time).is_none())
}
