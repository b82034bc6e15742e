//! How many of a pool's nodes may be disrupted now.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use joiner_model::{DisruptionBudget, DisruptionReason, NodePool, ObjectKey, SignedDuration, Timestamp, Window};

use super::survey::Survey;
use crate::cache::{Index, is_ready, is_tainted};
use crate::context::Context;
use crate::names::{FORMAT, INITIALIZED, INSTANCE_TERMINATING};
use crate::solve::disruption::Allowed;
use crate::time::{later, seconds};

/// On a pool with a rate: the version of this format, then `unix-seconds=nodes` for each recent disruption.
const RECENT: &str = "joiner.sh/recent-disruptions";
/// How far ahead schedules are searched for hours that no budget covers, and in how many steps at most.
const HORIZON: SignedDuration = seconds(7 * 24 * 3600);
const HORIZON_STEPS: usize = 200;

fn zone(pool: &NodePool) -> TimeZone {
    pool.settings.disruption.time_zone.clone().unwrap_or(TimeZone::UTC)
}

/// Of a pool's initialized nodes.
#[derive(Default, Clone, Copy)]
struct HeadCount {
    total: u32,
    /// Being deleted, or not ready.
    lost: u32,
    /// Those, and the ones that are only tainted so far.
    out: u32,
}

fn head_count(index: &Index, pool: &NodePool) -> HeadCount {
    let mut count = HeadCount::default();
    let initialized =
        index.claims().filter(|claim| claim.pool() == Some(&pool.name) && claim.status.conditions.is_true(INITIALIZED));
    for (claim, node) in initialized.filter_map(|claim| Some((claim, index.node_of(claim)?))) {
        let deleted = claim.deleted.is_some() || node.deleted.is_some();
        let tainted = is_tainted(node);
        count.total += u32::from(!claim.status.conditions.is_true(INSTANCE_TERMINATING));
        count.lost += u32::from(deleted || !(tainted || is_ready(node)));
        count.out += u32::from(deleted || tainted || !is_ready(node));
    }
    count
}

impl Survey<'_> {
    pub fn allowed(&self, pool: &NodePool, reason: DisruptionReason) -> Allowed {
        let HeadCount { total, lost, out } = head_count(self.index, pool);
        let settings = &pool.settings.disruption;
        let budgets = pool.disruption.budgets.iter().filter(|budget| budget.covers(reason));
        let caps = budgets.filter_map(|budget| self.cap(pool, budget, total, reason, out));
        // Every window is asked, so that the next change of each is noted.
        let open = settings.only_during.iter().filter(|window| self.is_open(pool, window)).count();
        let closed = (open == 0 && !settings.only_during.is_empty()).then(|| {
            let next = settings.only_during.iter().filter_map(|window| window.next_change(self.now, &zone(pool))).min();
            (
                0,
                format!(
                    "its pool is disrupted only during windows{}",
                    next.map_or(String::new(), |at| format!(", next at {at:.0}"))
                ),
            )
        });
        let (ceiling, why) = closed
            .into_iter()
            .chain(caps)
            .min_by_key(|(cap, _)| *cap)
            .unwrap_or((u32::MAX, "no budget is active".to_owned()));
        let at_once = ceiling.saturating_sub(out);
        let Some(rate) = settings.rate else {
            return Allowed { nodes: at_once, ceiling, lost, by_rate: u32::MAX, why };
        };
        let recent = recent(pool).into_iter().filter(|(time, _)| !self.is_due(later(*time, rate.per)));
        let by_rate = recent.fold(rate.nodes, |left, (_, nodes)| left.saturating_sub(nodes));
        let why = if by_rate < at_once { format!("its pool's rate of {rate} leaves {by_rate}") } else { why };
        Allowed { nodes: at_once.min(by_rate), ceiling, lost, by_rate, why }
    }

    /// What a budget allows, if it is active.
    fn cap(
        &self,
        pool: &NodePool,
        budget: &DisruptionBudget,
        total: u32,
        reason: DisruptionReason,
        out: u32,
    ) -> Option<(u32, String)> {
        let during = match budget.window() {
            Some(Err(error)) => return Some((0, format!("a budget of its pool allows nothing, since {error}"))),
            Some(Ok(window)) if !self.is_open(pool, &window) => return None,
            Some(Ok(window)) => format!(" ({window})"),
            None => String::new(),
        };
        let cap = budget.nodes.of(total);
        Some((
            cap,
            format!(
                "its pool's budget for {reason}{during} is {cap} of {total} nodes, with {out} leaving or not ready"
            ),
        ))
    }

    fn is_open(&self, pool: &NodePool, window: &Window) -> bool {
        if let Some(change) = window.next_change(self.now, &zone(pool)) {
            self.is_due(change);
        }
        window.is_open(self.now, &zone(pool))
    }
}

fn recent(pool: &NodePool) -> BTreeMap<Timestamp, u32> {
    let entry = |word: &str| {
        let (second, nodes) = word.split_once('=')?;
        Some((Timestamp::from_second(second.parse().ok()?).ok()?, nodes.parse().ok()?))
    };
    let words = pool.annotations.get(RECENT).and_then(|text| text.strip_prefix(FORMAT)?.strip_prefix(' '));
    words.unwrap_or_default().split(' ').filter_map(entry).collect()
}

/// Counts one more node against the pool's rate. It is kept on the pool, so that a restart forgets nothing.
pub(super) fn spend_rate(cx: &mut Context, pool: &str) {
    if let Some(annotation) = cx.cache.pool(pool).and_then(|pool| spent(pool, cx.now, 1)) {
        cx.cache.annotate(ObjectKey::pool(pool), [annotation]);
    }
}

/// The annotation of a pool with a rate, once so many more nodes are counted against it.
pub(super) fn spent(pool: &NodePool, now: Timestamp, more: u32) -> Option<(String, String)> {
    let rate = pool.settings.disruption.rate?;
    let mut recent = recent(pool);
    recent.retain(|time, _| later(*time, rate.per) > now);
    let next_second = Timestamp::from_second(now.as_second() + 1).unwrap_or(now);
    recent.entry(next_second).and_modify(|nodes| *nodes = nodes.saturating_add(more)).or_insert(more);
    let text =
        recent.iter().fold(FORMAT.to_owned(), |text, (time, nodes)| format!("{text} {}={nodes}", time.as_second()));
    Some((RECENT.to_owned(), text))
}

/// What is likely a mistake in a pool's budgets: a schedule that cannot be read, or hours that none covers.
pub fn budget_warning(pool: &NodePool, now: Timestamp) -> Option<String> {
    let name = &pool.name;
    let budgets = &pool.disruption.budgets;
    if let Some(error) = budgets.iter().find_map(|budget| budget.window()?.err()) {
        return Some(format!("NodePool {name}: a budget allows no disruption, since {error}"));
    }
    DisruptionReason::ALL.into_iter().filter(|_| pool.settings.disruption.only_during.is_empty()).find_map(|reason| {
        let windows: Option<Vec<_>> =
            budgets.iter().filter(|budget| budget.covers(reason)).map(|budget| budget.window()?.ok()).collect();
        let gap = first_gap(&windows.filter(|windows| !windows.is_empty())?, &zone(pool), now)?;
        Some(format!(
            "NodePool {name}: no budget for {reason} is active at {gap:.0}, so any number of nodes may go at once then"
        ))
    })
}

fn first_gap(windows: &[Window], zone: &TimeZone, now: Timestamp) -> Option<Timestamp> {
    let covered_until = |time: Timestamp| {
        windows
            .iter()
            .filter(|window| window.is_open(time, zone))
            .filter_map(|window| window.next_change(time, zone))
            .max()
    };
    let times = std::iter::successors(Some(now), |time| covered_until(*time)).take(HORIZON_STEPS);
    times.take_while(|time| *time < later(now, HORIZON)).find(|time| covered_until(*time).is_none())
}
