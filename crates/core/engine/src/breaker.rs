//! A circuit breaker that stops terminations while the view of the cluster or of EC2 is suspect.
//!
//! Garbage collection acts on what is missing, and a wrong view also looks like that: another
//! account's credentials, an etcd restored from a backup, or a second cluster of the same name.
//! Real nodes are lost a few at a time, so the breaker opens when many seem lost at once. It closes
//! by itself once the views agree.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::metrics::{BreakerOpen, Gauge};
use joiner_model::{ConditionType, Kind, ObjectKey, SignedDuration, Timestamp};

use crate::cache::Index;
use crate::interface::Metric;
use crate::outbox::Outbox;
use crate::time::{later, seconds};
use crate::timers::Timers;

/// Without these kinds, the engine cannot tell a node from garbage, nor an empty node from a full
/// one.
const ESSENTIAL_KINDS: [Kind; 6] = [
    Kind::Pod,
    Kind::Node,
    Kind::NodeClaim,
    Kind::NodePool,
    Kind::NodeClass,
    Kind::PodDisruptionBudget,
];
/// A watch sends nothing when it resumes, but it fails again within this time if it has not
/// resumed.
const WATCH_RETRY: SignedDuration = seconds(70);
/// A count of the NodeClaims that lack a Node is reused for this long.
const RECOUNT_INTERVAL: SignedDuration = seconds(30);

/// The kind of object that seems to have gone missing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Missing {
    Instances,
    Claims,
    Nodes,
}

impl Missing {
    const ALL: [Self; 3] = [Self::Instances, Self::Claims, Self::Nodes];

    fn metric_label(self) -> &'static str {
        match self {
            Self::Instances => "missing_instances",
            Self::Claims => "missing_nodeclaims",
            Self::Nodes => "missing_nodes",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Instances => {
                "NodeClaims have no instance in EC2; check the account, the region and the \
                 cluster's name"
            }
            Self::Claims => {
                "instances have no NodeClaim; check whether another cluster has this one's name"
            }
            Self::Nodes => "registered NodeClaims have no Node",
        }
    }
}

/// Tracks the health of the watches, and the losses that are too large to believe.
#[derive(Debug, Default)]
pub(crate) struct Breaker {
    now: Timestamp,
    /// Each watch that has failed is trusted again at the time given here.
    failed_watches: BTreeMap<Kind, Timestamp>,
    relisting: BTreeSet<Kind>,
    open_for: BTreeSet<Missing>,
    next_node_count: Timestamp,
}

impl Breaker {
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// Returns whether the cache may lag far behind the cluster.
    pub fn cache_is_stale(&self) -> bool {
        !self.failed_watches.is_empty() || !self.relisting.is_empty()
    }

    /// Returns whether a node may have pods that the cache does not show.
    pub fn pods_are_stale(&self) -> bool {
        self.failed_watches.contains_key(&Kind::Pod) || self.relisting.contains(&Kind::Pod)
    }

    pub fn is_open(&self) -> bool {
        !self.open_for.is_empty() || self.cache_is_stale()
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.failed_watches.values().min().copied()
    }

    pub fn gauges(&self) -> impl Iterator<Item = Metric> {
        let causes =
            Missing::ALL.map(|missing| (missing.metric_label(), self.open_for.contains(&missing)));
        (causes
            .into_iter()
            .chain([("stale_watch", self.cache_is_stale())]))
        .map(|(cause, open)| BreakerOpen { cause }.set_flag(open))
    }

    pub fn on_watch_failed(&mut self, kind: Kind) {
        if ESSENTIAL_KINDS.contains(&kind) {
            self.failed_watches
                .insert(kind, later(self.now, WATCH_RETRY));
        }
    }

    pub fn on_list_started(&mut self, kind: Kind) {
        if ESSENTIAL_KINDS.contains(&kind) {
            self.relisting.insert(kind);
        }
    }

    pub fn on_list_done(&mut self, kind: Kind) {
        self.relisting.remove(&kind);
        self.failed_watches.remove(&kind);
    }

    /// Trusts a watch that has delivered an event. Returns whether it had failed.
    pub fn trust_watch(&mut self, kind: Kind) -> bool {
        self.failed_watches.remove(&kind).is_some()
    }

    /// Trusts the watches that have not failed again for [`WATCH_RETRY`]. Returns whether there
    /// were any.
    pub fn trust_quiet_watches(&mut self) -> bool {
        let before = self.failed_watches.len();
        self.failed_watches.retain(|_, until| *until > self.now);
        self.failed_watches.len() < before
    }

    /// Returns whether garbage collection may act on `count` of `total` objects having lost their
    /// counterpart. If the loss is too large to believe, the breaker opens and warns.
    pub fn allows_collection(
        &mut self,
        index: &Index,
        outbox: &mut Outbox,
        missing: Missing,
        count: usize,
        total: usize,
    ) -> bool {
        let settings = index.settings();
        if count <= settings.breaker_nodes as usize
            || count as f64 <= settings.breaker_share * total as f64
        {
            self.open_for.remove(&missing);
            return !self.cache_is_stale();
        }
        self.open_for.insert(missing);
        let message = format!(
            "the breaker is open and none of them is removed, as {count} of {total} {}. If that \
             is true, set breaker-share to 100% in the {} ConfigMap",
            missing.description(),
            joiner_model::CONFIG_MAP
        );
        for pool in index.keys(Kind::NodePool) {
            outbox.warning_event(pool, "BreakerOpen", &message);
        }
        outbox.warn(message);
        false
    }

    /// Opens or closes the breaker according to how many registered NodeClaims have no Node.
    pub fn count_missing_nodes(&mut self, index: &Index, outbox: &mut Outbox) {
        let mut total = 0;
        let mut missing = 0;
        for claim in index.claims() {
            if claim.status.conditions.is_true(ConditionType::Registered) && claim.deleted.is_none()
            {
                total += 1;
                missing += usize::from(index.node_of(claim).is_none());
            }
        }
        self.allows_collection(index, outbox, Missing::Nodes, missing, total);
        self.next_node_count = later(self.now, RECOUNT_INTERVAL);
    }

    /// Returns whether a NodeClaim may be deleted because its Node is missing. If not, the
    /// NodeClaim is requeued.
    pub fn allows_deleting_nodeless(
        &mut self,
        index: &Index,
        outbox: &mut Outbox,
        timers: &mut Timers,
        claim: &ObjectKey,
    ) -> bool {
        if self.next_node_count <= self.now {
            self.count_missing_nodes(index, outbox);
        }
        if self.open_for.contains(&Missing::Nodes) || self.cache_is_stale() {
            timers.requeue_at(claim.clone(), later(self.now, RECOUNT_INTERVAL));
            return false;
        }
        true
    }
}
