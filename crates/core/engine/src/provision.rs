//! Finding room for the pods that wait: batch, plan off the loop, check again, act.

mod packing;
mod rebase;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ObjectKey, Owner, Plan, Pod, SignedDuration, Timestamp};

pub(crate) use packing::{Packed, Packing};

use crate::context::{Context, Part, Priority};
use crate::index::Changes;
use crate::names::{BUFFER_PREFIX, is_buffer_pod};
use crate::time::{later, seconds};
use crate::{Decision, Job};

/// Long enough to gather what one cause brings, such as the pods of several nodes or of several failed launches.
const SHORT_WINDOW: SignedDuration = SignedDuration::from_millis(100);
/// How soon pods without room are planned again after a change that is unlikely to help them.
const RECHECK: SignedDuration = seconds(30);
/// How long after a workload's pods were displaced its new pods count as their successors.
const SUCCESSION: SignedDuration = seconds(120);
/// For each plan, and for each reason why pods have no room. More would only crowd out other writes.
const EVENTS: usize = 10;

/// The two lanes plan at the same time, so that an interruption never waits for a large batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Unbound,
    Displaced,
}

#[derive(Debug, Default)]
struct Batch {
    /// When it closes unless another pod comes, and when at the latest.
    window: Option<(Timestamp, Timestamp)>,
    running: bool,
    /// Its last plan was overtaken by events.
    overtaken: bool,
    unplaced: usize,
    planned_revision: u64,
    recheck: Option<Timestamp>,
}

impl Batch {
    fn extend(&mut self, now: Timestamp, idle: SignedDuration, longest: SignedDuration) {
        let end = self.window.map_or(Timestamp::MAX, |(_, end)| end).min(later(now, longest));
        self.window = Some((later(now, idle), end));
    }

    fn due(&self) -> Option<Timestamp> {
        self.window.map(|(idle, end)| idle.min(end)).into_iter().chain(self.recheck).min().filter(|_| !self.running)
    }

    fn is_busy(&self) -> bool {
        self.running || self.window.is_some()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Provisioner {
    unbound: Batch,
    displaced: Batch,
    /// Workloads whose new pods are as urgent as displaced ones, and until when. A pod that is displaced a moment
    /// later may take the room that was bought for an evicted one, whose successor then has none.
    uprooted: BTreeMap<(String, Arc<Owner>), Timestamp>,
    /// Nothing is planned until the catalogue is known.
    enabled: bool,
}

impl Part for Provisioner {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let idle = cx.index.settings().batch_idle;
        let longest = cx.index.settings().batch_max;
        let may_help = changes.supply && (cx.index.waiting().next().is_some() || !cx.buffer_pods.is_empty());
        if changes.waiting || (may_help && self.unbound.window.is_none()) {
            self.unbound.extend(cx.now, idle, longest);
        }
        if std::mem::take(&mut cx.hurry) {
            self.unbound.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        if changes.waiting {
            self.uprooted.retain(|_, until| *until > cx.now);
        }
        let may_be_successor = changes.waiting && !self.uprooted.is_empty();
        if changes.displaced || may_be_successor || (may_help && self.displaced.unplaced > 0) {
            self.displaced.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        self.enabled = cx.catalog_known;
        if self.enabled {
            self.start(cx, Lane::Displaced);
            self.start(cx, Lane::Unbound);
        }
        let was_replacing = std::mem::replace(&mut cx.replacing, self.displaced.is_busy());
        if was_replacing && !cx.replacing {
            cx.resume_drains();
        }
        cx.provisioning = self.unbound.is_busy() || cx.replacing;
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.unbound.due().into_iter().chain(self.displaced.due()).min().filter(|_| self.enabled)
    }
}

impl Provisioner {
    pub fn unplaced(&self) -> usize {
        self.unbound.unplaced + self.displaced.unplaced
    }

    fn batch(&mut self, lane: Lane) -> &mut Batch {
        match lane {
            Lane::Unbound => &mut self.unbound,
            Lane::Displaced => &mut self.displaced,
        }
    }

    fn start(&mut self, cx: &mut Context, lane: Lane) {
        let batch = self.batch(lane);
        let buffers = if lane == Lane::Unbound { cx.buffer_pods.as_slice() } else { &[] };
        if (batch.unplaced > 0 || !buffers.is_empty()) && batch.planned_revision != cx.index.revision() {
            batch.recheck.get_or_insert(cx.after(RECHECK));
        }
        if batch.due().is_none_or(|due| due > cx.now) {
            return;
        }
        cx.index.fill_vacancies();
        let pending: Vec<_> = self.waiting_in(cx, lane).into_iter().chain(buffers.iter().cloned()).collect();
        let batch = self.batch(lane);
        let revision = cx.index.revision();
        batch.window = None;
        batch.recheck = None;
        batch.planned_revision = revision;
        batch.running = !pending.is_empty();
        if batch.running {
            cx.run(Job::provision(Packing { lane, revision, snapshot: cx.index.snapshot_for(pending) }));
        } else {
            batch.unplaced = 0;
        }
    }

    /// A successor is in both lanes, and the plan that comes second is checked against the first.
    fn waiting_in(&mut self, cx: &Context, lane: Lane) -> Vec<Arc<Pod>> {
        let (mut bound, unbound): (Vec<_>, Vec<_>) =
            cx.index.waiting().cloned().partition(|pod| pod.node_name.is_some());
        if lane == Lane::Unbound {
            return unbound;
        }
        let workload = |pod: &Pod| Some((pod.namespace.clone(), pod.owner.clone()?));
        self.uprooted.extend(bound.iter().filter_map(|pod| Some((workload(pod)?, cx.after(SUCCESSION)))));
        let is_successor =
            |pod: &Arc<Pod>| workload(pod).and_then(|key| self.uprooted.get(&key)).is_some_and(|until| *until > cx.now);
        bound.extend(unbound.into_iter().filter(is_successor));
        bound
    }

    pub fn on_job(&mut self, cx: &mut Context, packed: Packed) {
        let Packed { lane, revision, mut plan, faults } = packed;
        if let Some(fault) = faults.first() {
            cx.count("joiner_plans_rejected_total", &[]);
            cx.warn(format!(
                "a plan broke {} rules and was replaced by a simpler one; the first: {fault}",
                faults.len()
            ));
        }
        let batch = self.batch(lane);
        batch.running = false;
        batch.unplaced = plan.unplaced.iter().flat_map(|group| &group.pods).filter(|pod| !is_buffer_pod(pod)).count();
        explain(cx, &plan);
        cx.index.fill_vacancies();
        let unchanged = cx.index.revision() == revision;
        batch.overtaken = !unchanged && !rebase::rebase(&cx.index, &mut plan, batch.overtaken);
        if batch.overtaken {
            cx.count("joiner_plans_overtaken_total", &[]);
            batch.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        carry_out(cx, &plan, if lane == Lane::Displaced { Priority::Urgent } else { Priority::Normal });
    }
}

fn real(pods: &[Arc<Pod>]) -> impl Iterator<Item = &Arc<Pod>> {
    pods.iter().filter(|pod| !is_buffer_pod(pod))
}

fn explain(cx: &mut Context, plan: &Plan) {
    plan.warnings
        .iter()
        .filter(|warning| !warning.contains(BUFFER_PREFIX))
        .for_each(|warning| cx.warn(warning.clone()));
    let useless = cx.index.pools().filter(|pool| !plan.unplaced.is_empty() && cx.index.offers_nothing(pool));
    for pool in useless.map(|pool| ObjectKey::pool(&pool.name)).collect::<Vec<_>>() {
        cx.warning_event(pool, "NoCompatibleInstanceTypes", "Its requirements rule out every instance type");
    }
    for group in &plan.unplaced {
        for pod in real(&group.pods).take(EVENTS) {
            cx.warning_event(
                ObjectKey::pod(pod),
                "FailedScheduling",
                format!("Failed to schedule pod, {}", group.reason),
            );
        }
        if let Some(first) = group.pods.first() {
            let others =
                if group.pods.len() > 1 { format!(" and {} more", group.pods.len() - 1) } else { String::new() };
            cx.warn(format!("no node for {}{others}: {}", first.id(), group.reason));
        }
    }
}

fn carry_out(cx: &mut Context, plan: &Plan, priority: Priority) {
    cx.promise(&plan.placements);
    let launched = cx.launch(&plan.nodes, "provisioned", priority);
    let on_claims = launched.iter().zip(&plan.nodes).map(|(name, node)| (format!("nodeclaim/{name}"), &node.pods));
    let on_state_nodes = plan.placements.iter().map(|placement| {
        let kind = if cx.index.node(&placement.state_node).is_some() { "node" } else { "nodeclaim" };
        (format!("{kind}/{}", placement.state_node), &placement.pods)
    });
    let nominations =
        on_claims.chain(on_state_nodes).flat_map(|(target, pods)| real(pods).map(move |pod| (pod, target.clone())));
    for (pod, target) in nominations.take(EVENTS).collect::<Vec<_>>() {
        cx.event(ObjectKey::pod(pod), "Nominated", format!("Pod should schedule on: {target}"));
    }
    if plan.nodes.is_empty() {
        return;
    }
    let pods: usize = plan.nodes.iter().map(|node| node.pods.len()).sum();
    let noun = if pods == 1 { "pod" } else { "pods" };
    let message =
        format!("launch {} for {pods} {noun}, at ${:.4} an hour", packing::shopping_list(plan), plan.hourly_cost());
    if !cx.dry_run || cx.is_news(message.clone()) {
        cx.decide(Decision {
            reason: "provisioned",
            message,
            launched,
            cost_change: plan.hourly_cost(),
            ..Decision::default()
        });
    }
}
