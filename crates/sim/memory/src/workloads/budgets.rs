//! PodDisruptionBudgets: their status, and how the Eviction API enforces them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{
    ApiError, IntOrPercent, Kind, Object, ObjectKey, Phase, Pod, PodDisruptionBudget,
};

use super::{ApiWrite, WorkloadControllers};
use crate::cluster::{SimCluster, WatchEvent, as_pod};

/// A PodDisruptionBudget with the pods that it selects.
struct PdbState {
    budget: Arc<PodDisruptionBudget>,
    pods: BTreeMap<String, Arc<Pod>>,
}

/// A stand-in for Kubernetes' disruption controller.
#[derive(Default)]
pub struct PdbController {
    all: BTreeMap<ObjectKey, PdbState>,
    /// The budgets whose status may be out of date.
    dirty: BTreeSet<ObjectKey>,
    /// The budgets that each pod is in. Only a new pod or new labels take a look at all budgets.
    covering: BTreeMap<ObjectKey, Vec<ObjectKey>>,
}

fn covers(budget: &PodDisruptionBudget, pod: &Pod) -> bool {
    budget.namespace == pod.namespace && budget.selector.matches(&pod.spec.labels)
}

impl PdbController {
    pub fn observe(&mut self, cluster: &SimCluster, change: &WatchEvent) {
        match (&change.new, change.key.kind) {
            (Some(Object::PodDisruptionBudget(budget)), _) => {
                let known = self
                    .all
                    .remove(&change.key)
                    .filter(|old| old.budget.selector == budget.selector);
                let selected = || {
                    let pods = cluster.pods().filter(|pod| covers(budget, pod));
                    let listed = pods.map(|pod| {
                        let covering = self.covering.entry(ObjectKey::pod(pod)).or_default();
                        covering.push(change.key.clone());
                        (pod.name.clone(), pod.clone())
                    });
                    listed.collect()
                };
                let pods = known.map_or_else(selected, |old| old.pods);
                let budget = budget.clone();
                self.all
                    .insert(change.key.clone(), PdbState { budget, pods });
                self.dirty.insert(change.key.clone());
            }
            (None, Kind::PodDisruptionBudget) => {
                self.all.remove(&change.key);
            }
            (_, Kind::Pod) => self.observe_pod(change),
            _ => {}
        }
    }

    fn observe_pod(&mut self, change: &WatchEvent) {
        let [old, new] = [&change.old, &change.new].map(|object| object.as_ref().and_then(as_pod));
        let mut keys = self.covering.remove(&change.key).unwrap_or_default();
        if let Some(pod) = new
            && old.is_none_or(|old| old.spec.labels != pod.spec.labels)
        {
            let namespace = &change.key.namespace;
            let first = ObjectKey::new(Kind::PodDisruptionBudget, namespace, "");
            let budgets =
                (self.all.range(first..)).take_while(|(key, _)| key.namespace == *namespace);
            let covering = budgets.filter(|(_, covered)| covers(&covered.budget, pod));
            keys.extend(covering.map(|(key, _)| key.clone()));
        }
        keys.sort_unstable();
        keys.dedup();
        keys.retain(|key| {
            let Some(covered) = self.all.get_mut(key) else {
                return false;
            };
            self.dirty.insert(key.clone());
            covered.pods.remove(&change.key.name);
            let pod = new.filter(|pod| covers(&covered.budget, pod));
            (covered.pods).extend(pod.map(|pod| (pod.name.clone(), pod.clone())));
            pod.is_some()
        });
        if !keys.is_empty() {
            self.covering.insert(change.key.clone(), keys);
        }
    }

    pub fn reconcile(&mut self, workloads: &WorkloadControllers) -> Vec<ApiWrite> {
        let status = |key: ObjectKey| {
            let covered = self.all.get(&key)?;
            let disruptions_allowed = covered.slack(workloads).max(0) as u32;
            let budget = PodDisruptionBudget {
                disruptions_allowed,
                ..(*covered.budget).clone()
            };
            Some(ApiWrite::Put(Object::PodDisruptionBudget(budget.into())))
        };
        std::mem::take(&mut self.dirty)
            .into_iter()
            .filter_map(status)
            .collect()
    }

    /// Answers as the Eviction API would, without evicting the pod.
    pub fn check_eviction(
        &self,
        workloads: &WorkloadControllers,
        pod: &Pod,
    ) -> Result<(), ApiError> {
        if pod.phase != Phase::Running || pod.deleted.is_some() {
            return Ok(());
        }
        let mut covering = self
            .all
            .values()
            .filter(|covered| covers(&covered.budget, pod));
        let Some(covered) = covering.next() else {
            return Ok(());
        };
        if covering.next().is_some() {
            let message =
                "This pod has more than one PodDisruptionBudget, which eviction does not support.";
            return Err(ApiError::Failed(message.into()));
        }
        if covered.slack(workloads) >= i64::from(pod.ready)
            || (!pod.ready && covered.budget.always_allow_unhealthy)
        {
            return Ok(());
        }
        Err(ApiError::TooManyRequests(
            "Cannot evict pod as it would violate the pod's disruption budget.".into(),
        ))
    }
}

impl PdbState {
    /// Returns the number of healthy pods, less the number that the budget requires. It can be
    /// negative.
    fn slack(&self, workloads: &WorkloadControllers) -> i64 {
        let healthy = self
            .pods
            .values()
            .filter(|pod| pod.ready && pod.deleted.is_none())
            .count() as i64;
        let expected = || {
            let owners: BTreeSet<_> = self
                .pods
                .values()
                .filter_map(|pod| workloads.key_of(pod))
                .collect();
            owners
                .iter()
                .filter_map(|key| workloads.sets.get(key))
                .fold(0, |sum: u32, set| sum.saturating_add(set.replicas))
        };
        let needed = match (self.budget.max_unavailable, self.budget.min_available) {
            (None, Some(IntOrPercent::Count(count))) => count,
            (None, Some(share)) => share.of(expected()),
            (Some(unavailable), _) if expected() > 0 => {
                expected().saturating_sub(unavailable.of(expected()))
            }
            // With no pod expected, Kubernetes allows no disruption.
            _ => return 0,
        };
        healthy - i64::from(needed)
    }
}
