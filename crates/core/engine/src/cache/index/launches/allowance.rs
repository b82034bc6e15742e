//! Bounds the launches of a workload as a whole, at three for each of its pods.
//!
//! A cohort counts a launch only once it is judged. Pods can be planned again before that, as when
//! a node falls silent while its taint is waited out. So launches on trial count here too.

use rustc_hash::FxHashMap;

use super::history::MAX_FUTILE_LAUNCHES;
use super::{WorkloadKey, has_served};
use crate::cache::{Index, StateNodeId};

/// What has been launched for one workload and has not helped it yet.
#[derive(Default)]
struct OnTrial {
    /// The launches were for this many pods.
    pods: usize,
    /// This many pods are still nominated to them.
    nominated: usize,
}

impl Index {
    /// Takes the number of pending pods of each workload. Returns for how many of them nodes may be
    /// launched, for the workloads where that is fewer.
    pub(super) fn launch_allowances(
        &self,
        pending: &FxHashMap<WorkloadKey, usize>,
    ) -> FxHashMap<WorkloadKey, usize> {
        let on_trial = self.launches_on_trial(pending);
        let allowance = |key: &WorkloadKey, replicas: usize| {
            // The launches for replicas that have been scaled away are not held against the rest.
            let futile: usize = (self.launches.history.of(*key).iter())
                .map(|cohort| replicas.min(cohort.count as usize) * cohort.launches.len())
                .sum();
            let open = on_trial.get(key).map_or(0, |it| it.pods);
            (MAX_FUTILE_LAUNCHES * replicas).saturating_sub(futile + open)
        };
        // Only a workload in trouble is worth a walk over all pods to count its replicas.
        let mut replicas: FxHashMap<_, usize> = pending
            .iter()
            .filter(|(key, count)| {
                let nominated = on_trial.get(key).map_or(0, |it| it.nominated);
                allowance(key, **count + nominated) < **count
            })
            .map(|(key, _)| (*key, 0))
            .collect();
        if !replicas.is_empty() {
            for pod in self.pods.all().filter(|pod| !pod.is_finished()) {
                if let Some(count) = replicas.get_mut(&self.workload_key(pod)) {
                    *count += 1;
                }
            }
        }
        // The pods of a CapacityBuffer are pending without being in the index.
        replicas
            .into_iter()
            .map(|(key, replicas)| (key, allowance(&key, replicas.max(pending[&key]))))
            .filter(|(key, allowed)| *allowed < pending[key])
            .collect()
    }

    fn launches_on_trial(
        &self,
        pending: &FxHashMap<WorkloadKey, usize>,
    ) -> FxHashMap<WorkloadKey, OnTrial> {
        let mut on_trial = FxHashMap::<_, OnTrial>::default();
        for claim in self.claims() {
            let cost_nothing = claim.deleted.is_some() && claim.status.provider_id.is_none();
            if cost_nothing || claim.status.last_pod_event.is_some() {
                continue;
            }
            let Some(mut trial) = self.trial_of(claim) else {
                continue;
            };
            trial.pods.retain(|key, _| pending.contains_key(key));
            if trial.pods.is_empty() || has_served(self, claim) {
                continue;
            }
            for (key, count) in trial.pods {
                on_trial.entry(key).or_default().pods += count as usize;
            }
            for pod in self.nominated_pods(&StateNodeId::Claim(claim.name.clone())) {
                if let Some(found) = on_trial.get_mut(&self.workload_key(pod)) {
                    found.nominated += 1;
                }
            }
        }
        on_trial
    }
}
