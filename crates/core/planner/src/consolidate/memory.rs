//! What earlier passes have tried in vain.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use joiner_model::{Host, HostState, Resources, Snapshot};
use rustc_hash::FxHasher;

use super::shortlist::Shortlist;

/// With more hosts than this gaining room, every set is worth another try.
const MAX_GROWN: usize = 64;

/// Start afresh when pools, prices or DaemonSets change. Changes of hosts and their pods are noticed here.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    hosts: BTreeMap<String, Seen>,
    /// Each sorted by name.
    failed: BTreeSet<Vec<String>>,
    /// Where in its list of sets an unfinished pass stopped.
    pub(super) resume: usize,
    pub(super) shortlist: Shortlist,
}

#[derive(Debug, Clone)]
struct Seen {
    pods: u64,
    free: Resources,
}

impl Seen {
    fn of(host: &Host) -> Self {
        let mut hasher = FxHasher::default();
        let mut free = if host.state == HostState::Ready { host.allocatable.clone() } else { Resources::default() };
        for pod in &host.pods {
            free -= &pod.spec.requests;
            (&pod.name, &pod.spec.requests, pod.is_movable()).hash(&mut hasher);
        }
        Self { pods: hasher.finish(), free }
    }
}

impl Memory {
    /// Has every set tried again.
    pub fn forget_failures(&mut self) {
        self.failed.clear();
    }

    /// Forgets the sets that may fare better now: a host's pods have changed, or one of them fits new room.
    pub(super) fn refresh(&mut self, snapshot: &Snapshot) {
        let now: BTreeMap<_, _> = snapshot.hosts.iter().map(|host| (host.name.clone(), Seen::of(host))).collect();
        let has_grown = |(name, seen): &(&String, &Seen)| {
            seen.free.pods > 0 && self.hosts.get(*name).is_none_or(|before| !seen.free.fits_in(&before.free))
        };
        let grown: Vec<_> = now.iter().filter(has_grown).collect();
        let is_unstirred = |host: &&std::sync::Arc<Host>| {
            let fits_new_room = |requests: &Resources| {
                grown.iter().any(|(name, seen)| **name != host.name && requests.fits_in(&seen.free))
            };
            self.hosts.get(&host.name).is_some_and(|before| before.pods == now[&host.name].pods)
                && !host.pods.iter().any(|pod| pod.is_movable() && fits_new_room(&pod.spec.requests))
        };
        let hosts = snapshot.hosts.iter().filter(|_| grown.len() <= MAX_GROWN);
        let unstirred: BTreeSet<_> = hosts.filter(is_unstirred).map(|host| &host.name).collect();
        self.failed.retain(|set| set.iter().all(|name| unstirred.contains(name)));
        self.hosts = now;
        self.shortlist.refresh(snapshot);
    }

    pub(super) fn has_failed(&self, set: &[&Host]) -> bool {
        self.failed.contains(&sorted(set.iter().map(|host| host.name.clone()).collect()))
    }

    /// Keeps later passes from proposing these hosts together, until something changes for them.
    pub fn note_failure(&mut self, hosts: Vec<String>) {
        self.failed.insert(sorted(hosts));
    }
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}
