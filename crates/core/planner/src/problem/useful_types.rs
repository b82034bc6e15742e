//! Tells the instance types that are too small for every pending pod.
//!
//! They are in no mask, because the heuristics weigh a pod by its choice of offers. So a plan is the
//! same whether or not the problem lists them.

use joiner_model::{Effect, InstanceType, PodSpec, PoolSupply, Resources, Snapshot, Taint, keys};

/// Up to this many pending pods, most of a plan's work is listing the offers, so it pays to leave
/// some out.
const FEW_PODS: usize = 256;

/// The least that the pods request of each pool's nodes.
pub struct UsefulTypes {
    /// This is indexed by pool, and is `None` for one whose taints no pod tolerates.
    least: Vec<Option<Resources>>,
}

impl UsefulTypes {
    /// Returns `None` when there are too many pods for this to save much, or when a type without
    /// pods could still add a domain to a topology rule.
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        let specs = || snapshot.pending.iter().map(|pod| &*pod.spec);
        if snapshot.pending.len() > FEW_PODS
            || specs()
                .flat_map(PodSpec::topology_keys)
                .any(|key| key != keys::HOSTNAME)
        {
            return None;
        }
        let repels = |spec: &PodSpec, taint: &Taint| {
            taint.effect != Effect::PreferNoSchedule && !spec.tolerates(taint)
        };
        let least_request = |supply: &PoolSupply| {
            let taints = &supply.pool.template.taints;
            specs()
                .filter(|spec| !taints.iter().any(|taint| repels(spec, taint)))
                .map(|spec| spec.requests.clone())
                .reduce(|least, other| {
                    least
                        .iter()
                        .map(|(name, amount)| (name, amount.min(other.get(name))))
                        .collect::<Resources>()
                })
        };
        Some(Self {
            least: snapshot.pools.iter().map(least_request).collect(),
        })
    }

    /// Returns whether a type of the pool at this index might hold a pod.
    pub fn includes(&self, pool: usize, instance_type: &InstanceType) -> bool {
        (self.least[pool].as_ref()).is_some_and(|least| least.fits_in(&instance_type.allocatable))
    }
}

/// What a problem does with the types that are too small.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SmallTypes {
    /// They are listed, so that they can explain an unschedulable pod.
    Listed,
    LeftOut,
}
