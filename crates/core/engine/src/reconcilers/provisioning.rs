//! Finding room for the pods that wait: batch, plan off the loop, check again, act.

mod rebase;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{ObjectKey, Owner, Plan, Pod, SignedDuration, Timestamp};

use crate::cache::Changes;
use crate::context::Context;
use crate::interface::Decision;
use crate::names::{BUFFER_PREFIX, is_buffer_pod};
use crate::node_claims;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::signals::{CatalogState, ProvisioningStatus};
use crate::solve::packing::{Lane, Packed, Packing};
use crate::solve::{Problem, Solution};
use crate::time::{later, seconds};

/// Long enough to gather what one cause brings, such as the pods of several nodes or of several failed launches.
const SHORT_WINDOW: SignedDuration = SignedDuration::from_millis(100);
/// How soon pods without room are planned again after a change that is unlikely to help them.
const RECHECK: SignedDuration = seconds(30);
/// How long after a workload's pods were displaced its new pods count as their successors.
const SUCCESSION: SignedDuration = seconds(120);
/// For each plan, and for each reason why pods have no room. More would only crowd out other writes.
const EVENTS: usize = 10;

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

impl Reconciler for Provisioner {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let idle = cx.cache.settings().batch_idle;
        let longest = cx.cache.settings().batch_max;
        let may_help =
            changes.supply && (cx.cache.waiting().next().is_some() || !cx.signals.buffer_pods.get().is_empty());
        if changes.waiting || (may_help && self.unbound.window.is_none()) {
            self.unbound.extend(cx.now, idle, longest);
        }
        if !cx.signals.insufficient_capacity.take().is_empty() {
            self.unbound.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        if changes.waiting {
            self.uprooted.retain(|_, until| *until > cx.now);
        }
        let may_be_successor = changes.waiting && !self.uprooted.is_empty();
        if changes.displaced || may_be_successor || (may_help && self.displaced.unplaced > 0) {
            self.displaced.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        self.enabled = *cx.signals.catalog.get() == CatalogState::Ready;
        if self.enabled {
            self.start(cx, Lane::Displaced);
            self.start(cx, Lane::Unbound);
        }
        let status = ProvisioningStatus {
            planning_unbound: self.unbound.is_busy(),
            planning_displaced: self.displaced.is_busy(),
            unplaced_pods: self.unbound.unplaced + self.displaced.unplaced,
        };
        if cx.signals.provisioning.get().planning_displaced && !status.planning_displaced {
            cx.drainer.requeue_all(&mut cx.cache);
        }
        cx.signals.provisioning.publish(status);
    }

    fn on_job(&mut self, cx: &mut Context, solution: Solution) {
        let Solution::Provisioning(packed) = solution else { return };
        let Packed { lane, revision, mut plan, faults } = *packed;
        if let Some(fault) = faults.first() {
            cx.outbox.count("joiner_plans_rejected_total", &[]);
            cx.outbox.warn(format!(
                "a plan broke {} rules and was replaced by a simpler one; the first: {fault}",
                faults.len()
            ));
        }
        let batch = self.batch(lane);
        batch.running = false;
        batch.unplaced = plan.unplaced.iter().flat_map(|group| &group.pods).filter(|pod| !is_buffer_pod(pod)).count();
        explain(cx, &plan);
        cx.cache.fill_vacancies();
        let unchanged = cx.cache.revision() == revision;
        batch.overtaken = !unchanged && !rebase::rebase(&cx.cache, &mut plan, batch.overtaken);
        if batch.overtaken {
            cx.outbox.count("joiner_plans_overtaken_total", &[]);
            batch.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        carry_out(cx, &plan, if lane == Lane::Displaced { Priority::Urgent } else { Priority::Normal });
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.unbound.due().into_iter().chain(self.displaced.due()).min().filter(|_| self.enabled)
    }
}

impl Provisioner {
    fn batch(&mut self, lane: Lane) -> &mut Batch {
        match lane {
            Lane::Unbound => &mut self.unbound,
            Lane::Displaced => &mut self.displaced,
        }
    }

    fn start(&mut self, cx: &mut Context, lane: Lane) {
        let batch = self.batch(lane);
        let buffers = if lane == Lane::Unbound { cx.signals.buffer_pods.get().as_slice() } else { &[] };
        if (batch.unplaced > 0 || !buffers.is_empty()) && batch.planned_revision != cx.cache.revision() {
            batch.recheck.get_or_insert(cx.after(RECHECK));
        }
        if batch.due().is_none_or(|due| due > cx.now) {
            return;
        }
        cx.cache.fill_vacancies();
        let pending: Vec<_> = self.waiting_in(cx, lane).into_iter().chain(buffers.iter().cloned()).collect();
        let batch = self.batch(lane);
        let revision = cx.cache.revision();
        batch.window = None;
        batch.recheck = None;
        batch.planned_revision = revision;
        batch.running = !pending.is_empty();
        if batch.running {
            let packing = Packing { lane, revision, snapshot: cx.cache.snapshot_for(pending) };
            cx.outbox.solve(Problem::Provisioning(Box::new(packing)));
        } else {
            batch.unplaced = 0;
        }
    }

    /// A successor is in both lanes, and the plan that comes second is checked against the first.
    fn waiting_in(&mut self, cx: &Context, lane: Lane) -> Vec<Arc<Pod>> {
        let (mut bound, unbound): (Vec<_>, Vec<_>) =
            cx.cache.waiting().cloned().partition(|pod| pod.node_name.is_some());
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
}

fn real(pods: &[Arc<Pod>]) -> impl Iterator<Item = &Arc<Pod>> {
    pods.iter().filter(|pod| !is_buffer_pod(pod))
}

fn explain(cx: &mut Context, plan: &Plan) {
    plan.warnings
        .iter()
        .filter(|warning| !warning.contains(BUFFER_PREFIX))
        .for_each(|warning| cx.outbox.warn(warning.clone()));
    let useless = cx.cache.pools().filter(|pool| !plan.unplaced.is_empty() && cx.cache.offers_nothing(pool));
    for pool in useless.map(|pool| ObjectKey::pool(&pool.name)).collect::<Vec<_>>() {
        cx.outbox.warning_event(pool, "NoCompatibleInstanceTypes", "Its requirements rule out every instance type");
    }
    for group in &plan.unplaced {
        for pod in real(&group.pods).take(EVENTS) {
            cx.outbox.warning_event(
                ObjectKey::pod(pod),
                "FailedScheduling",
                format!("Failed to schedule pod, {}", group.reason),
            );
        }
        if let Some(first) = group.pods.first() {
            let others =
                if group.pods.len() > 1 { format!(" and {} more", group.pods.len() - 1) } else { String::new() };
            cx.outbox.warn(format!("no node for {}{others}: {}", first.id(), group.reason));
        }
    }
}

fn carry_out(cx: &mut Context, plan: &Plan, priority: Priority) {
    node_claims::nominate(cx, &plan.placements);
    let launched = node_claims::create(cx, &plan.nodes, "provisioned", priority);
    let on_claims = launched.iter().zip(&plan.nodes).map(|(name, node)| (format!("nodeclaim/{name}"), &node.pods));
    let on_state_nodes = plan.placements.iter().map(|placement| {
        let kind = if cx.cache.node(&placement.state_node).is_some() { "node" } else { "nodeclaim" };
        (format!("{kind}/{}", placement.state_node), &placement.pods)
    });
    let nominations =
        on_claims.chain(on_state_nodes).flat_map(|(target, pods)| real(pods).map(move |pod| (pod, target.clone())));
    for (pod, target) in nominations.take(EVENTS).collect::<Vec<_>>() {
        cx.outbox.event(ObjectKey::pod(pod), "Nominated", format!("Pod should schedule on: {target}"));
    }
    if plan.nodes.is_empty() {
        return;
    }
    let pods: usize = plan.nodes.iter().map(|node| node.pods.len()).sum();
    let noun = if pods == 1 { "pod" } else { "pods" };
    let message = format!("launch {} for {pods} {noun}, at ${:.4} an hour", shopping_list(plan), plan.hourly_cost());
    cx.outbox.decide_recurring(Decision {
        reason: "provisioned",
        message,
        launched,
        cost_change: plan.hourly_cost(),
        ..Decision::default()
    });
}

/// Such as `2 c6a.large, 1 m6a.xlarge`.
fn shopping_list(plan: &Plan) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    plan.nodes.iter().for_each(|node| *counts.entry(&node.instance_type).or_default() += 1);
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}
