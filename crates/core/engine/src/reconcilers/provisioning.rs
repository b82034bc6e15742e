//! Provisioning: finding room for the pods that wait for a plan.
//!
//! The provisioner batches the pods, has a job plan for them off the loop, and checks the plan
//! against the cluster as it is by then. It then nominates the pods and creates a NodeClaim for
//! each new node.

mod batch;
mod rebase;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::metrics::{Counter, PlansOvertaken, PlansRejected};
use joiner_model::{ObjectKey, Owner, Plan, Pod, SignedDuration, Timestamp};

use self::batch::PodBatch;
use crate::buffer_pods::{BUFFER_PREFIX, is_buffer_pod};
use crate::cache::{Changes, restore_preferences};
use crate::context::Context;
use crate::decision_reason::DecisionReason;
use crate::futile_launches;
use crate::interface::Decision;
use crate::node_claims;
use crate::outbox::Priority;
use crate::reconciler::Reconciler;
use crate::signals::{CatalogState, ProvisioningStatus};
use crate::solve::provisioning::{BatchKind, ProvisioningProblem, ProvisioningSolution};
use crate::solve::{Problem, Solution};
use crate::time::seconds;

/// An urgent batch waits this long, which is enough to gather the pods of one cause, such as
/// several nodes that are interrupted together.
const SHORT_WINDOW: SignedDuration = SignedDuration::from_millis(100);
/// Pods without room are planned again this soon after a change that is unlikely to help them.
const RECHECK_INTERVAL: SignedDuration = seconds(30);
/// For this long after a workload's pods were displaced, its new pods count as their replacements.
const REPLACEMENT_WINDOW: SignedDuration = seconds(120);
/// This limits the events for one plan, and for one reason why pods have no room. More would only
/// crowd out other writes.
const MAX_EVENTS: usize = 10;

/// Turns waiting pods into nominations and NodeClaims.
#[derive(Debug, Default)]
pub(crate) struct Provisioner {
    unbound: PodBatch,
    displaced: PodBatch,
    /// Until the time given, the new pods of these workloads are as urgent as displaced pods. A pod
    /// that is displaced a moment later may take the room that was launched for an evicted pod,
    /// whose replacement then has none.
    displaced_workloads: BTreeMap<(String, Arc<Owner>), Timestamp>,
    /// Nothing is planned until the catalogue is ready.
    catalog_is_ready: bool,
}

impl Reconciler for Provisioner {
    fn reconcile(&mut self, cx: &mut Context, changes: &Changes) {
        let idle = cx.cache.settings().batch_idle;
        let longest = cx.cache.settings().batch_max;
        let may_help = changes.supply
            && (cx.cache.waiting().next().is_some() || !cx.signals.buffer_pods.get().is_empty());
        if changes.unbound_pod_waits || (may_help && self.unbound.window.is_none()) {
            self.unbound.extend(cx.now, idle, longest);
        }
        if !cx.signals.insufficient_capacity.take().is_empty() {
            self.unbound.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        if changes.unbound_pod_waits {
            self.displaced_workloads.retain(|_, until| *until > cx.now);
        }
        let may_be_replacement = changes.unbound_pod_waits && !self.displaced_workloads.is_empty();
        if changes.displaced_pod_waits
            || may_be_replacement
            || (may_help && self.displaced.unplaced > 0)
        {
            self.displaced.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        self.catalog_is_ready = *cx.signals.catalog.get() == CatalogState::Ready;
        if self.catalog_is_ready {
            self.start(cx, BatchKind::Displaced);
            self.start(cx, BatchKind::Unbound);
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
        let Solution::Provisioning(solution) = solution else {
            return;
        };
        let ProvisioningSolution {
            kind,
            revision,
            verified,
        } = *solution;
        if let Some(warning) = verified.warning() {
            cx.outbox.measure(PlansRejected.increment());
            cx.outbox.warn(warning);
        }
        let mut plan = verified.plan;
        let batch = self.batch(kind);
        batch.running = false;
        restore_preferences(&mut plan);
        note_unplaced(cx, batch, &mut plan);
        cx.cache.fill_vacant_nominations();
        let unchanged = cx.cache.revision() == revision;
        batch.overtaken = !unchanged && !rebase::rebase(&cx.cache, &mut plan, batch.overtaken);
        if !futile_launches::allows_plan(cx, &plan, batch.history_revision) {
            return batch.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        if batch.overtaken {
            cx.outbox.measure(PlansOvertaken.increment());
            batch.extend(cx.now, SHORT_WINDOW, SHORT_WINDOW);
        }
        carry_out(
            cx,
            &plan,
            if kind == BatchKind::Displaced {
                Priority::Urgent
            } else {
                Priority::Normal
            },
        );
    }

    fn next_wake(&self) -> Option<Timestamp> {
        if !self.catalog_is_ready {
            return None;
        }
        self.unbound
            .due()
            .into_iter()
            .chain(self.displaced.due())
            .min()
    }
}

impl Provisioner {
    fn batch(&mut self, kind: BatchKind) -> &mut PodBatch {
        match kind {
            BatchKind::Unbound => &mut self.unbound,
            BatchKind::Displaced => &mut self.displaced,
        }
    }

    /// Starts a job for a batch if its window has closed or its recheck is due.
    fn start(&mut self, cx: &mut Context, kind: BatchKind) {
        let batch = self.batch(kind);
        let buffers = if kind == BatchKind::Unbound {
            cx.signals.buffer_pods.get().as_slice()
        } else {
            &[]
        };
        if (batch.unplaced > 0 || !buffers.is_empty())
            && batch.planned_revision != cx.cache.revision()
        {
            batch.recheck.get_or_insert(cx.after(RECHECK_INTERVAL));
        }
        if batch.due().is_none_or(|due| due > cx.now) {
            return;
        }
        cx.cache.fill_vacant_nominations();
        let mut pending: Vec<_> = self
            .waiting_in(cx, kind)
            .into_iter()
            .chain(buffers.iter().cloned())
            .collect();
        let batch = self.batch(kind);
        let revision = cx.cache.revision();
        batch.held = cx.cache.hold_back(&mut pending);
        batch.history_revision = cx.cache.launches.revision;
        batch.window = None;
        batch.recheck = None;
        batch.planned_revision = revision;
        batch.running = !pending.is_empty();
        if batch.running {
            let problem = ProvisioningProblem {
                kind,
                revision,
                snapshot: cx.cache.snapshot_for(pending),
            };
            cx.outbox.solve(Problem::Provisioning(Box::new(problem)));
        } else {
            note_unplaced(cx, batch, &mut Plan::default());
        }
    }

    /// Returns the pods of a batch. The replacement of a displaced pod is in both batches, and the
    /// plan that comes second is checked against the first.
    fn waiting_in(&mut self, cx: &Context, kind: BatchKind) -> Vec<Arc<Pod>> {
        let (mut bound, unbound): (Vec<_>, Vec<_>) = cx
            .cache
            .waiting()
            .cloned()
            .partition(|pod| pod.node_name.is_some());
        if kind == BatchKind::Unbound {
            return unbound;
        }
        let workload = |pod: &Pod| Some((pod.namespace.clone(), pod.owner.clone()?));
        self.displaced_workloads.extend(
            bound
                .iter()
                .filter_map(|pod| Some((workload(pod)?, cx.after(REPLACEMENT_WINDOW)))),
        );
        let is_replacement = |pod: &Arc<Pod>| {
            workload(pod)
                .and_then(|key| self.displaced_workloads.get(&key))
                .is_some_and(|until| *until > cx.now)
        };
        bound.extend(unbound.into_iter().filter(is_replacement));
        bound
    }
}

/// Leaves out the placeholder pods of CapacityBuffers.
fn real_pods(pods: &[Arc<Pod>]) -> impl Iterator<Item = &Arc<Pod>> {
    pods.iter().filter(|pod| !is_buffer_pod(pod))
}

/// Adds the pods that were held back to a plan's unplaced pods, and counts and reports them all.
fn note_unplaced(cx: &mut Context, batch: &mut PodBatch, plan: &mut Plan) {
    plan.unplaced.append(&mut batch.held);
    let groups = plan.unplaced.iter();
    batch.unplaced = groups.flat_map(|group| real_pods(&group.pods)).count();
    report_unplaced(cx, plan);
}

/// Passes on the plan's warnings, and says why each group of pods has no room.
fn report_unplaced(cx: &mut Context, plan: &Plan) {
    for warning in &plan.warnings {
        // A CapacityBuffer's pods only hold room, so advice about its replicas would mislead.
        if !warning
            .named_workloads()
            .iter()
            .any(|workload| workload.name.starts_with(BUFFER_PREFIX))
        {
            cx.outbox.warn(warning.to_string());
        }
    }
    let useless = cx.cache.pools().filter(|pool| {
        !plan.unplaced.is_empty() && cx.cache.has_no_compatible_instance_types(pool)
    });
    for pool in useless
        .map(|pool| ObjectKey::pool(&pool.name))
        .collect::<Vec<_>>()
    {
        cx.outbox.warning_event(
            pool,
            "NoCompatibleInstanceTypes",
            "Its requirements rule out every instance type",
        );
    }
    for group in &plan.unplaced {
        for pod in real_pods(&group.pods).take(MAX_EVENTS) {
            cx.outbox.warning_event(
                ObjectKey::pod(pod),
                "FailedScheduling",
                format!("Failed to schedule pod, {}", group.reason),
            );
        }
        if let Some(first) = group.pods.first() {
            let others = if group.pods.len() > 1 {
                format!(" and {} more", group.pods.len() - 1)
            } else {
                String::new()
            };
            cx.outbox.warn(format!(
                "no node for {}{others}: {}",
                first.id(),
                group.reason
            ));
        }
    }
}

/// Nominates the plan's pods, creates its NodeClaims and reports both.
fn carry_out(cx: &mut Context, plan: &Plan, priority: Priority) {
    node_claims::nominate(cx, &plan.placements);
    let launched = node_claims::create(cx, &plan.nodes, DecisionReason::Provisioned, priority);
    let on_claims = launched
        .iter()
        .zip(&plan.nodes)
        .map(|(name, node)| (format!("nodeclaim/{name}"), &node.pods));
    let on_state_nodes = plan.placements.iter().map(|placement| {
        let kind = if cx.cache.node(&placement.state_node).is_some() {
            "node"
        } else {
            "nodeclaim"
        };
        (format!("{kind}/{}", placement.state_node), &placement.pods)
    });
    let nominations = on_claims
        .chain(on_state_nodes)
        .flat_map(|(target, pods)| real_pods(pods).map(move |pod| (pod, target.clone())));
    for (pod, target) in nominations.take(MAX_EVENTS).collect::<Vec<_>>() {
        cx.outbox.event(
            ObjectKey::pod(pod),
            "Nominated",
            format!("Pod should schedule on: {target}"),
        );
    }
    if plan.nodes.is_empty() {
        return;
    }
    let pods: usize = plan.nodes.iter().map(|node| node.pods.len()).sum();
    let noun = if pods == 1 { "pod" } else { "pods" };
    let message = format!(
        "launch {} for {pods} {noun}, at ${:.4} an hour",
        count_by_instance_type(plan),
        plan.hourly_cost()
    );
    cx.outbox.decide_recurring(Decision {
        reason: DecisionReason::Provisioned,
        message,
        launched,
        cost_change: plan.hourly_cost(),
        ..Decision::default()
    });
}

/// Returns a text such as `2 c6a.large, 1 m6a.xlarge`.
fn count_by_instance_type(plan: &Plan) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for node in &plan.nodes {
        *counts.entry(&node.instance_type).or_default() += 1;
    }
    counts
        .iter()
        .map(|(name, count)| format!("{count} {name}"))
        .collect::<Vec<_>>()
        .join(", ")
}
