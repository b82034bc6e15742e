//! Stops termination while the view of the cluster or of EC2 is suspect.
//!
//! Garbage collection acts on what is missing, which is also how a wrong view looks: another account's credentials,
//! an etcd from a backup, a second cluster of the same name. Machines are lost a few at a time, so many at once are
//! not believed. The breaker closes by itself once the views agree.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Kind, ObjectKey, SignedDuration, Timestamp};

use crate::Metric;
use crate::context::Context;
use crate::names::REGISTERED;
use crate::time::seconds;

/// Without these, a node cannot be told from garbage, nor an empty one from a full one.
const VITAL: [Kind; 6] =
    [Kind::Pod, Kind::Node, Kind::NodeClaim, Kind::NodePool, Kind::NodeClass, Kind::PodDisruptionBudget];
/// A watch says nothing when it resumes, but fails again within this time if it has not.
const WATCH_RETRY: SignedDuration = seconds(70);
const RECOUNT: SignedDuration = seconds(30);

/// What machines seem to have lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Missing {
    Instances,
    Claims,
    Nodes,
}

impl Missing {
    const ALL: [Self; 3] = [Self::Instances, Self::Claims, Self::Nodes];

    fn cause(self) -> &'static str {
        match self {
            Self::Instances => "missing_instances",
            Self::Claims => "missing_nodeclaims",
            Self::Nodes => "missing_nodes",
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Instances => {
                "NodeClaims have no instance in EC2; check the account, the region and the cluster's name"
            }
            Self::Claims => "instances have no NodeClaim; check whether another cluster has this one's name",
            Self::Nodes => "registered NodeClaims have no Node",
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// Watches that have failed, and when they are trusted again.
    failed: BTreeMap<Kind, Timestamp>,
    listing: BTreeSet<Kind>,
    open: BTreeSet<Missing>,
    next_node_count: Timestamp,
}

impl Breaker {
    /// Whether the index may lag far behind the cluster.
    pub fn is_blind(&self) -> bool {
        !self.failed.is_empty() || !self.listing.is_empty()
    }

    pub fn is_open(&self) -> bool {
        !self.open.is_empty() || self.is_blind()
    }

    pub fn may_miss_pods(&self) -> bool {
        self.failed.contains_key(&Kind::Pod) || self.listing.contains(&Kind::Pod)
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.failed.values().min().copied()
    }

    pub fn gauges(&self) -> impl Iterator<Item = Metric> {
        let causes = Missing::ALL.map(|missing| (missing.cause(), self.open.contains(&missing)));
        (causes.into_iter().chain([("stale_watch", self.is_blind())]))
            .map(|(cause, open)| Metric::gauge("joiner_breaker_open", &[("cause", cause)], u8::from(open).into()))
    }
}

impl Context {
    pub fn watch_failed(&mut self, kind: Kind) {
        if VITAL.contains(&kind) {
            self.breaker.failed.insert(kind, self.after(WATCH_RETRY));
        }
    }

    pub(crate) fn watch_lists(&mut self, kind: Kind) {
        self.breaker.listing.extend(VITAL.contains(&kind).then_some(kind));
    }

    pub(crate) fn watch_listed(&mut self, kind: Kind) {
        self.breaker.listing.remove(&kind);
        self.breaker.failed.remove(&kind);
        self.resume();
    }

    pub(crate) fn watch_works(&mut self, kind: Kind) {
        if self.breaker.failed.remove(&kind).is_some() {
            self.resume();
        }
    }

    /// Has drains and steps of disruption look again, which may have waited for a watch.
    fn resume(&mut self) {
        self.resume_drains();
        self.index.keys(Kind::NodePool).iter().for_each(|pool| self.index.touch(pool));
    }

    pub(crate) fn trust_quiet_watches(&mut self) {
        while let Some((kind, _)) = self.breaker.failed.iter().find(|(_, until)| **until <= self.now) {
            self.watch_works(*kind);
        }
    }

    /// Whether it can be believed that `count` of `total` machines have lost that.
    pub(crate) fn believes(&mut self, missing: Missing, count: usize, total: usize) -> bool {
        let settings = self.index.settings();
        let credible =
            count <= settings.breaker_nodes as usize || count as f64 <= settings.breaker_share * total as f64;
        if credible {
            self.breaker.open.remove(&missing);
        } else {
            self.breaker.open.insert(missing);
            let message = format!(
                "the breaker is open and none of them is removed, as {count} of {total} {}. If that is true, set \
                 breaker-share to 100% in the {} ConfigMap",
                missing.words(),
                joiner_model::CONFIG_MAP
            );
            for pool in self.index.keys(Kind::NodePool) {
                self.warning_event(pool, "BreakerOpen", &message);
            }
            self.warn(message);
        }
        credible && !self.breaker.is_blind()
    }

    pub(crate) fn count_missing_nodes(&mut self) {
        let registered = self.index.claims().filter(|claim| claim.status.conditions.is_true(REGISTERED));
        let (total, missing) = registered
            .filter(|claim| claim.deleted.is_none())
            .fold((0, 0), |(total, lost), claim| (total + 1, lost + usize::from(self.index.node_of(claim).is_none())));
        self.believes(Missing::Nodes, missing, total);
        self.breaker.next_node_count = self.after(RECOUNT);
    }

    /// Whether a claim may go because its Node is missing. If not, it is looked at again.
    pub(crate) fn believes_node_is_gone(&mut self, claim: &ObjectKey) -> bool {
        if self.breaker.next_node_count <= self.now {
            self.count_missing_nodes();
        }
        let held = self.breaker.open.contains(&Missing::Nodes) || self.breaker.is_blind();
        if held {
            self.revisit(claim.clone(), self.after(RECOUNT));
        }
        !held
    }
}
