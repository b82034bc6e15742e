//! Enforces the rules about which pods may share a node: host ports, and spread and anti-affinity
//! on the hostname.
//!
//! All three come down to a cap on how many members of a topology group one node holds.

use rustc_hash::FxHashMap;

/// A limit on the members of a group, which holds on a node from the moment that the pod that owns
/// it is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostnameCap {
    pub group: usize,
    pub most: u32,
    /// The pod that owns the cap is itself a member of the group.
    pub counts_owner: bool,
    pub required: bool,
}

/// How one pod restricts, and is restricted by, the other pods on its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct HostnameRules {
    /// The topology groups on the hostname that count the pod.
    pub member_of: Vec<usize>,
    pub caps: Vec<HostnameCap>,
    /// The pod disregards the caps that other pods only prefer.
    pub last_resort: bool,
    /// The pod has pod affinity on the hostname, or may be what satisfies another's, so it must
    /// stay on the node that it was put on.
    pub pinned: bool,
}

impl HostnameRules {
    pub fn is_empty(&self) -> bool {
        self.member_of.is_empty() && self.caps.is_empty()
    }

    /// Returns the tightest cap that the pod's own replicas put on each other.
    pub fn own_cap(&self) -> Option<HostnameCap> {
        self.caps
            .iter()
            .filter(|cap| cap.counts_owner)
            .min_by_key(|cap| cap.most)
            .copied()
    }
}

#[derive(Debug, Clone, Copy)]
struct GroupCount {
    members: u32,
    required_cap: u32,
    any_cap: u32,
}

impl Default for GroupCount {
    fn default() -> Self {
        Self {
            members: 0,
            required_cap: u32::MAX,
            any_cap: u32::MAX,
        }
    }
}

/// The members and the caps of each topology group on one node.
#[derive(Debug, Clone, Default)]
pub struct HostnameCounts(FxHashMap<usize, GroupCount>);

impl HostnameCounts {
    pub fn members(&self, group: usize) -> u32 {
        self.0.get(&group).map_or(0, |count| count.members)
    }

    /// Returns how many more such pods the node may take.
    pub fn allows(&self, hostname_rules: &HostnameRules) -> u32 {
        let under_others = hostname_rules
            .member_of
            .iter()
            .filter_map(|group| self.0.get(group))
            .map(|count| {
                if hostname_rules.last_resort {
                    count.required_cap
                } else {
                    count.any_cap
                }
                .saturating_sub(count.members)
            });
        let under_own = hostname_rules.caps.iter().map(|cap| {
            match cap.most.checked_sub(self.members(cap.group)) {
                None => 0,
                Some(left) if cap.counts_owner => left,
                Some(_) => u32::MAX,
            }
        });
        under_others.chain(under_own).min().unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, hostname_rules: &HostnameRules, pods: u32) {
        for group in &hostname_rules.member_of {
            self.0.entry(*group).or_default().members += pods;
        }
        for cap in &hostname_rules.caps {
            let count = self.0.entry(cap.group).or_default();
            count.any_cap = count.any_cap.min(cap.most);
            if cap.required {
                count.required_cap = count.required_cap.min(cap.most);
            }
        }
    }

    /// Adds the pods if the node may take all of them, and returns whether it did.
    pub fn try_add(&mut self, hostname_rules: &HostnameRules, pods: u32) -> bool {
        let allowed = self.allows(hostname_rules) >= pods;
        if allowed {
            self.add(hostname_rules, pods);
        }
        allowed
    }
}
