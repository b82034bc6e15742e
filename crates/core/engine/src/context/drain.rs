//! Getting the pods off a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{
    ApiCall, ApiError, ApiResult, DoNotDisrupt, Effect, Kind, ObjectKey, Pod, SignedDuration, Taint, Timestamp, keys,
};

use super::{Caller, Context, NodeEdit, Priority};
use crate::index::{Changes, is_ready};
use crate::time::{backoff, later, seconds};

/// How long evictions wait for the plan that replaces the node: a pod that is gone cannot be planned for.
const PLAN_WAIT: SignedDuration = seconds(2);
/// A pod that is still there this long after its grace period has lost its kubelet.
const STUCK_AFTER: SignedDuration = seconds(60);
/// How long the agent gets to send the last logs of the pods that left before it.
const AGENT_WAIT: SignedDuration = seconds(30);
const AGENT_LABEL: (&str, &str) = ("app.kubernetes.io/name", "joiner-agent");

#[derive(Debug, Default)]
pub(super) struct Drain {
    started: Timestamp,
    attempts: BTreeMap<(ObjectKey, String), Attempt>,
    /// The agents that were told to stop, and until when they are waited for. Their successors are left alone.
    agents: Option<(Vec<Arc<Pod>>, Timestamp)>,
}

#[derive(Debug, Default)]
struct Attempt {
    under_way: bool,
    failures: u32,
    retry_at: Timestamp,
    /// The last call was a deletion, not an eviction.
    forced: bool,
    done: bool,
}

pub(crate) fn disrupted_taint() -> Taint {
    Taint::new(keys::DISRUPTED_TAINT, Effect::NoSchedule)
}

/// Whether a drain removes this pod and waits for it. One that tolerates the taint would only come back.
pub(crate) fn is_drainable(pod: &Pod, now: Timestamp) -> bool {
    !pod.is_static()
        && !pod.spec.tolerates(&disrupted_taint())
        && pod.deleted.is_none_or(|end| now < later(end, STUCK_AFTER))
}

fn is_agent(pod: &Pod) -> bool {
    pod.spec.labels.get(AGENT_LABEL.0).is_some_and(|name| name == AGENT_LABEL.1)
}

/// Ordinary pods leave first, since they may need the others until their end.
fn wave(pod: &Pod) -> (bool, bool) {
    (pod.spec.critical, pod.is_daemon())
}

impl Context {
    /// Takes the next step in draining a node, and returns whether it is done. Call it whenever the node is among
    /// the changes. It taints the node, and counts its pods as in need of room.
    pub fn drain(&mut self, node: &str, deadline: Option<Timestamp>) -> bool {
        let key = ObjectKey::node(node);
        if self.index.node(node).is_none() {
            return true;
        }
        self.fence(node, if deadline.is_some() { Priority::Urgent } else { Priority::Normal });
        if self.dry_run {
            return false;
        }
        self.index.set_vacating(node, true);
        let first = !self.drains.contains_key(node);
        let mut drain = self.drains.remove(node).unwrap_or(Drain { started: self.now, ..Drain::default() });
        let planning = (first || self.replacing) && !self.is_due(&key, later(drain.started, PLAN_WAIT));
        if first {
            self.index.touch(&key);
        }
        let done = !planning
            && self.is_stored(&key)
            && self.remove_pods(&mut drain, &key, deadline)
            && (!self.breaker.may_miss_pods() || deadline.is_some_and(|deadline| self.is_due(&key, deadline)))
            && self.stop_agents(&mut drain, &key, deadline);
        self.drains.insert(node.to_owned(), drain);
        done
    }

    pub fn is_draining(&self, node: &str) -> bool {
        self.drains.contains_key(node)
    }

    /// Calls off a drain, and takes off the taint and label that it set.
    pub fn stop_drain(&mut self, node: &str) {
        self.drains.remove(node);
        self.index.set_vacating(node, false);
        self.edit_node(node, NodeEdit::unfence(), Priority::Normal);
    }

    /// Lets every drain look again, as when the plan that they waited for is in.
    pub fn resume_drains(&mut self) {
        self.drains.keys().for_each(|node| self.index.touch(&ObjectKey::node(node)));
    }

    /// Evictions that a budget refused go again as soon as it has room.
    pub fn heed_budgets(&mut self, changes: &Changes) {
        if !changes.others.iter().any(|key| key.kind == Kind::PodDisruptionBudget) {
            return;
        }
        for (node, drain) in &mut self.drains {
            for ((key, _), attempt) in drain.attempts.iter_mut().filter(|(_, attempt)| attempt.retry_at > self.now) {
                let changed = |name: &str| {
                    changes.others.contains(&ObjectKey::new(Kind::PodDisruptionBudget, &key.namespace, name))
                };
                let freed =
                    |pod: &Arc<Pod>| self.index.budgets_of(pod).any(|b| b.disruptions_allowed > 0 && changed(&b.name));
                if self.index.pod(&key.namespace, &key.name).is_some_and(freed) {
                    attempt.retry_at = self.now;
                    self.index.touch(&ObjectKey::node(node));
                }
            }
        }
    }

    fn remove_pods(&mut self, drain: &mut Drain, node: &ObjectKey, deadline: Option<Timestamp>) -> bool {
        let now = self.now;
        let remains = |pod: &&Arc<Pod>| !pod.is_finished() && is_drainable(pod, now) && !is_agent(pod);
        let pods: Vec<_> = self.index.pods_on(&node.name).filter(remains).cloned().collect();
        let current_wave = pods.iter().map(|pod| wave(pod)).min();
        for pod in &pods {
            if let Some(end) = pod.deleted {
                self.revisit(node.clone(), later(end, STUCK_AFTER));
            }
            let forced_by =
                deadline.filter(|deadline| self.is_due(node, later(*deadline, -pod.spec.termination_grace)));
            match forced_by {
                Some(deadline) if pod.deleted.is_none_or(|end| end > deadline) => {
                    self.remove_pod(drain, node, pod, Some(deadline));
                }
                None if pod.deleted.is_none() && Some(wave(pod)) == current_wave && !self.is_protected(node, pod) => {
                    self.remove_pod(drain, node, pod, None);
                }
                _ => {}
            }
        }
        let overdue = deadline.is_some_and(|deadline| self.is_due(node, deadline));
        pods.iter().all(|pod| overdue && pod.deleted.is_some())
    }

    fn is_protected(&mut self, node: &ObjectKey, pod: &Pod) -> bool {
        let protected = match pod.spec.do_not_disrupt {
            DoNotDisrupt::None => false,
            DoNotDisrupt::Always => true,
            DoNotDisrupt::For(span) => !self.is_due(node, later(pod.started.unwrap_or(pod.created), span)),
        };
        if protected {
            let message = format!("Failed to drain node, pod {} has the {} annotation", pod.id(), keys::DO_NOT_DISRUPT);
            self.warning_event(node.clone(), "FailedDraining", message);
        }
        protected
    }

    /// Evicts a pod, or deletes it so that it is gone by `end`.
    fn remove_pod(&mut self, drain: &mut Drain, node: &ObjectKey, pod: &Pod, end: Option<Timestamp>) {
        let key = ObjectKey::pod(pod);
        let uid = pod.uid.clone();
        let attempt = drain.attempts.entry((key.clone(), uid.clone())).or_default();
        let escalates = end.is_some() && !attempt.forced;
        if attempt.under_way || (!escalates && (attempt.done || !self.is_due(node, attempt.retry_at))) {
            return;
        }
        attempt.under_way = true;
        attempt.forced = end.is_some();
        attempt.done = false;
        let call = match end {
            // With no grace at all the pod would vanish while it still runs, and a StatefulSet would start its twin.
            Some(end) => {
                ApiCall::Delete { key, uid, grace: Some(seconds(end.duration_since(self.now).as_secs().max(1))) }
            }
            None => ApiCall::Evict { pod: key, uid },
        };
        self.api(Caller::Drain, call, Priority::Normal);
    }

    fn stop_agents(&mut self, drain: &mut Drain, node: &ObjectKey, deadline: Option<Timestamp>) -> bool {
        let (agents, until) = drain.agents.get_or_insert_with(|| {
            let agents = self.index.pods_on(&node.name).filter(|pod| is_agent(pod) && !pod.is_finished());
            (agents.cloned().collect(), self.after(AGENT_WAIT))
        });
        let until = deadline.map_or(*until, |deadline| deadline.min(*until));
        let running = |agent: &&Arc<Pod>| {
            self.index.pod(&agent.namespace, &agent.name).is_some_and(|pod| pod.uid == agent.uid && !pod.is_finished())
        };
        let agents: Vec<_> = agents.iter().filter(running).cloned().collect();
        agents.iter().for_each(|agent| self.remove_pod(drain, node, agent, Some(until)));
        agents.is_empty() || !self.index.node(&node.name).is_some_and(|node| is_ready(node)) || self.is_due(node, until)
    }

    pub fn on_drain_result(&mut self, call: ApiCall, result: ApiResult) {
        let (key, uid, grace) = match call {
            ApiCall::Evict { pod, uid } => (pod, uid, None),
            ApiCall::Delete { key, uid, grace } => (key, uid, grace),
            _ => return,
        };
        let Some(pod) = self.index.pod(&key.namespace, &key.name).filter(|pod| pod.uid == uid).cloned() else {
            return self.count_removal(&key, grace, result.is_ok());
        };
        let node = ObjectKey::node(pod.node_name.as_deref().unwrap_or_default());
        let done = matches!(result, Ok(_) | Err(ApiError::NotFound));
        let attempt = self.drains.get_mut(&node.name).and_then(|drain| drain.attempts.get_mut(&(key.clone(), uid)));
        if let Some(attempt) = attempt {
            attempt.under_way = false;
            attempt.done = done;
            attempt.failures += u32::from(!done);
            attempt.retry_at = later(self.now, backoff(attempt.failures));
        }
        self.index.touch(&node);
        self.count_removal(&key, grace, result.is_ok());
        match result {
            Err(error) if !done => {
                let message = format!("Failed to drain node, cannot evict pod {}: {error}", pod.id());
                self.warning_event(node, "FailedDraining", message);
            }
            _ => self.assume_deleted(&key, self.after(grace.unwrap_or(pod.spec.termination_grace))),
        }
    }

    fn count_removal(&mut self, pod: &ObjectKey, grace: Option<SignedDuration>, succeeded: bool) {
        if !succeeded {
            return;
        }
        self.count("karpenter_pods_drained_total", &[]);
        match grace {
            Some(grace) => {
                let message = format!("Deleted pod with {}s of grace, since its node is about to end", grace.as_secs());
                self.event(pod.clone(), "Disrupted", message);
            }
            None => self.event(pod.clone(), "Evicted", "Evicted pod"),
        }
    }
}
