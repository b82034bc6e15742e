//! Draining a node: the eviction order, and deleting pods when a deadline leaves no time to evict
//! them.
//!
//! A drain taints the node and waits a moment for the plan that replaces it. It then evicts
//! ordinary pods, DaemonSet pods and critical pods, in that order. The log agent is stopped last,
//! so that it can ship the others' last lines.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::metrics::{Counter, PodsDrained};
use joiner_model::{
    ApiCall, ApiError, ApiResult, DoNotDisrupt, Kind, ObjectKey, Pod, SignedDuration, Timestamp,
    keys,
};

use crate::cache::{Cache, Changes, Index, NodeEdit, disrupted_taint, is_ready};
use crate::caller::Caller;
use crate::dry_run::{RunMode, SideEffect};
use crate::outbox::{Outbox, Priority};
use crate::time::{backoff, later, seconds};
use crate::timers::Timers;

/// Evictions wait this long for the plan that replaces the node, because a pod that is gone cannot
/// be planned for.
const PLAN_WAIT: SignedDuration = seconds(2);
/// A pod that still exists this long after its grace period has lost its kubelet.
const STUCK_AFTER: SignedDuration = seconds(60);
/// The agent gets this long to send the last logs of the pods that left before it.
const AGENT_WAIT: SignedDuration = seconds(30);
const AGENT_LABEL: (&str, &str) = ("app.kubernetes.io/name", "joiner-agent");

/// The drains that are under way. Termination and interruption share it, so that a pod is never
/// evicted twice at once.
#[derive(Debug)]
pub(crate) struct Drainer {
    mode: RunMode,
    by_node: BTreeMap<String, Drain>,
}

/// What a drain borrows from the engine's context.
pub(crate) struct DrainContext<'a> {
    pub now: Timestamp,
    pub cache: &'a mut Cache,
    pub outbox: &'a mut Outbox,
    pub timers: &'a mut Timers,
    /// The provisioner is planning for the pods of nodes that are being drained.
    pub planning_displaced: bool,
    /// The pod watch is behind, so a node that looks empty may not be.
    pub pods_are_stale: bool,
}

/// The progress of one node's drain.
#[derive(Debug, Default)]
struct Drain {
    started: Timestamp,
    /// The key is a pod and its uid.
    removals: BTreeMap<(ObjectKey, String), Removal>,
    /// These agent pods were told to stop, and are waited for until this time. Their replacements
    /// are left alone.
    agents: Option<(Vec<Arc<Pod>>, Timestamp)>,
}

/// The progress of evicting or deleting one pod.
#[derive(Debug, Default)]
struct Removal {
    in_flight: bool,
    failures: u32,
    retry_at: Timestamp,
    /// The last call was a deletion, not an eviction.
    forced: bool,
    done: bool,
}

/// Returns whether a drain removes this pod and waits for it. A pod that tolerates the taint would
/// only come back.
pub(crate) fn is_drainable(pod: &Pod, now: Timestamp) -> bool {
    !pod.is_static()
        && !pod.spec.tolerates(&disrupted_taint())
        && pod.deleted.is_none_or(|end| now < later(end, STUCK_AFTER))
}

fn is_agent(pod: &Pod) -> bool {
    pod.spec
        .labels
        .get(AGENT_LABEL.0)
        .is_some_and(|name| name == AGENT_LABEL.1)
}

/// Pods with a lower value leave first. Ordinary pods may need the critical and DaemonSet pods
/// until their end.
fn eviction_order(pod: &Pod) -> (bool, bool) {
    (pod.spec.critical, pod.is_daemon())
}

impl Drainer {
    pub fn new(mode: RunMode) -> Self {
        Self {
            mode,
            by_node: BTreeMap::new(),
        }
    }

    /// Takes the next step in draining a node, and returns whether the drain is done. The caller
    /// must call it again whenever the node is among the changes. It taints the node, and has the
    /// node's pods planned for.
    pub fn drain(
        &mut self,
        cx: &mut DrainContext,
        node: &str,
        deadline: Option<Timestamp>,
    ) -> bool {
        let key = ObjectKey::node(node);
        if cx.cache.node(node).is_none() {
            return true;
        }
        if !self.mode.allows(SideEffect::Write) {
            return false;
        }
        cx.cache.taint_for_drain(
            node,
            if deadline.is_some() {
                Priority::Urgent
            } else {
                Priority::Normal
            },
        );
        cx.cache.set_draining(node, true);
        let is_new = !self.by_node.contains_key(node);
        let drain = self.by_node.entry(node.to_owned()).or_insert(Drain {
            started: cx.now,
            ..Drain::default()
        });
        if is_new {
            cx.cache.requeue(&key);
        }
        if (is_new || cx.planning_displaced)
            && !cx.timers.is_due(&key, later(drain.started, PLAN_WAIT))
        {
            return false;
        }
        cx.cache.is_stored(&key)
            && drain.remove_pods(cx, &key, deadline)
            && (!cx.pods_are_stale
                || deadline.is_some_and(|deadline| cx.timers.is_due(&key, deadline)))
            && drain.stop_agents(cx, &key, deadline)
    }

    pub fn is_draining(&self, node: &str) -> bool {
        self.by_node.contains_key(node)
    }

    /// Calls off a drain, and removes the taint and the label that it set.
    pub fn cancel(&mut self, cache: &mut Cache, node: &str) {
        self.by_node.remove(node);
        cache.set_draining(node, false);
        cache.edit_node(node, NodeEdit::untaint(), Priority::Normal);
    }

    /// Drops the drain of a node that no longer exists.
    pub fn forget(&mut self, node: &str) {
        self.by_node.remove(node);
    }

    /// Lets every drain take another step, as when the plan that they waited for has arrived.
    pub fn requeue_all(&self, index: &mut Index) {
        for node in self.by_node.keys() {
            index.requeue(&ObjectKey::node(node));
        }
    }

    /// Ends the backoff of an eviction as soon as the pod's PodDisruptionBudget allows a disruption
    /// again.
    pub fn retry_blocked_evictions(
        &mut self,
        index: &mut Index,
        now: Timestamp,
        changes: &Changes,
    ) {
        if !changes
            .others
            .iter()
            .any(|key| key.kind == Kind::PodDisruptionBudget)
        {
            return;
        }
        for (node, drain) in &mut self.by_node {
            for ((key, _), removal) in drain
                .removals
                .iter_mut()
                .filter(|(_, removal)| removal.retry_at > now)
            {
                let has_changed = |name: &str| {
                    changes.others.contains(&ObjectKey::new(
                        Kind::PodDisruptionBudget,
                        &key.namespace,
                        name,
                    ))
                };
                let is_unblocked = |pod: &Arc<Pod>| {
                    index
                        .pdbs_of(pod)
                        .any(|pdb| pdb.disruptions_allowed > 0 && has_changed(&pdb.name))
                };
                if index
                    .pod(&key.namespace, &key.name)
                    .is_some_and(is_unblocked)
                {
                    removal.retry_at = now;
                    index.requeue(&ObjectKey::node(node));
                }
            }
        }
    }

    /// Takes in the answer to an eviction or a deletion.
    pub fn on_result(
        &mut self,
        cache: &mut Cache,
        outbox: &mut Outbox,
        now: Timestamp,
        call: ApiCall,
        result: ApiResult,
    ) {
        let (key, uid, grace) = match call {
            ApiCall::Evict { pod, uid } => (pod, uid, None),
            ApiCall::Delete { key, uid, grace } => (key, uid, grace),
            _ => return,
        };
        if result.is_ok() {
            record_removal(outbox, &key, grace);
        }
        let Some(pod) = cache
            .pod(&key.namespace, &key.name)
            .filter(|pod| pod.uid == uid)
            .cloned()
        else {
            return;
        };
        let node = ObjectKey::node(pod.node_name.as_deref().unwrap_or_default());
        let done = matches!(result, Ok(_) | Err(ApiError::NotFound));
        let removal = self
            .by_node
            .get_mut(&node.name)
            .and_then(|drain| drain.removals.get_mut(&(key.clone(), uid)));
        if let Some(removal) = removal {
            removal.in_flight = false;
            removal.done = done;
            removal.failures += u32::from(!done);
            removal.retry_at = later(now, backoff(removal.failures));
        }
        cache.requeue(&node);
        match result {
            Err(error) if !done => {
                let message = format!(
                    "Failed to drain node, cannot evict pod {}: {error}",
                    pod.id()
                );
                outbox.warning_event(node, "FailedDraining", message);
            }
            _ => cache.assume_deleted(
                &key,
                later(now, grace.unwrap_or(pod.spec.termination_grace)),
            ),
        }
    }
}

impl Drain {
    /// Returns whether every pod but the agent is gone, or is terminating and past the deadline.
    fn remove_pods(
        &mut self,
        cx: &mut DrainContext,
        node: &ObjectKey,
        deadline: Option<Timestamp>,
    ) -> bool {
        let remains =
            |pod: &&Arc<Pod>| !pod.is_finished() && is_drainable(pod, cx.now) && !is_agent(pod);
        let pods: Vec<_> = cx
            .cache
            .pods_on(&node.name)
            .filter(remains)
            .cloned()
            .collect();
        let first_to_go = pods.iter().map(|pod| eviction_order(pod)).min();
        for pod in &pods {
            if let Some(end) = pod.deleted {
                cx.timers.requeue_at(node.clone(), later(end, STUCK_AFTER));
            }
            // A pod is deleted, whatever protects it, once its own grace period would run past the
            // deadline.
            let forced_by = deadline.filter(|deadline| {
                cx.timers
                    .is_due(node, later(*deadline, -pod.spec.termination_grace))
            });
            if let Some(deadline) = forced_by {
                if pod.deleted.is_none_or(|end| end > deadline) {
                    self.remove_pod(cx, node, pod, Some(deadline));
                }
            } else if pod.deleted.is_none()
                && Some(eviction_order(pod)) == first_to_go
                && !is_protected(cx, node, pod)
            {
                self.remove_pod(cx, node, pod, None);
            }
        }
        let overdue = deadline.is_some_and(|deadline| cx.timers.is_due(node, deadline));
        pods.iter().all(|pod| overdue && pod.deleted.is_some())
    }

    /// Evicts a pod, or deletes it so that it is gone by `end`.
    fn remove_pod(
        &mut self,
        cx: &mut DrainContext,
        node: &ObjectKey,
        pod: &Pod,
        end: Option<Timestamp>,
    ) {
        let key = ObjectKey::pod(pod);
        let uid = pod.uid.clone();
        let removal = self.removals.entry((key.clone(), uid.clone())).or_default();
        let escalates = end.is_some() && !removal.forced;
        if removal.in_flight
            || (!escalates && (removal.done || !cx.timers.is_due(node, removal.retry_at)))
        {
            return;
        }
        removal.in_flight = true;
        removal.forced = end.is_some();
        removal.done = false;
        let call = match end {
            // With no grace at all the pod would vanish while it still runs, and a StatefulSet
            // would start its twin.
            Some(end) => ApiCall::Delete {
                key,
                uid,
                grace: Some(seconds(end.duration_since(cx.now).as_secs().max(1))),
            },
            None => ApiCall::Evict { pod: key, uid },
        };
        cx.outbox
            .call_api_as(Caller::Drainer, call, Priority::Normal);
    }

    /// Returns whether the node's agent has stopped, or is no longer worth waiting for.
    fn stop_agents(
        &mut self,
        cx: &mut DrainContext,
        node: &ObjectKey,
        deadline: Option<Timestamp>,
    ) -> bool {
        let (agents, until) = self.agents.get_or_insert_with(|| {
            let agents = cx
                .cache
                .pods_on(&node.name)
                .filter(|pod| is_agent(pod) && !pod.is_finished());
            (agents.cloned().collect(), later(cx.now, AGENT_WAIT))
        });
        let until = deadline.map_or(*until, |deadline| deadline.min(*until));
        let is_running = |agent: &&Arc<Pod>| {
            cx.cache
                .pod(&agent.namespace, &agent.name)
                .is_some_and(|pod| pod.uid == agent.uid && !pod.is_finished())
        };
        let agents: Vec<_> = agents.iter().filter(is_running).cloned().collect();
        for agent in &agents {
            self.remove_pod(cx, node, agent, Some(until));
        }
        agents.is_empty()
            || !cx.cache.node(&node.name).is_some_and(|node| is_ready(node))
            || cx.timers.is_due(node, until)
    }
}

/// Returns whether the `karpenter.sh/do-not-disrupt` annotation keeps a pod from being evicted, and
/// warns if it does.
fn is_protected(cx: &mut DrainContext, node: &ObjectKey, pod: &Pod) -> bool {
    let protected = match pod.spec.do_not_disrupt {
        DoNotDisrupt::None => false,
        DoNotDisrupt::Always => true,
        DoNotDisrupt::For(span) => !cx
            .timers
            .is_due(node, later(pod.started.unwrap_or(pod.created), span)),
    };
    if protected {
        let message = format!(
            "Failed to drain node, pod {} has the {} annotation",
            pod.id(),
            keys::DO_NOT_DISRUPT
        );
        cx.outbox
            .warning_event(node.clone(), "FailedDraining", message);
    }
    protected
}

/// `grace` is given if the pod was deleted rather than evicted.
fn record_removal(outbox: &mut Outbox, pod: &ObjectKey, grace: Option<SignedDuration>) {
    outbox.measure(PodsDrained.increment());
    match grace {
        Some(grace) => {
            let message = format!(
                "Deleted pod with {}s of grace, since its node is about to end",
                grace.as_secs()
            );
            outbox.event(pod.clone(), "Disrupted", message);
        }
        None => outbox.event(pod.clone(), "Evicted", "Evicted pod"),
    }
}
