//! Enforces the rules about which pods may share a node: host ports, and spread and anti-affinity
//! on the hostname.
//!
//! All three come down to a cap on how many members of a topology group one node holds. Pods that
//! need different values of a folded open label are kept apart here too.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::problem::NeededValues;

/// A limit on the members of a group, which holds on a node from the moment that the pod that owns
/// it is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HostnameCap {
    pub group: usize,
    /// The members of this group do not count. Only an anti-affinity has one.
    pub exempt: Option<usize>,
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
    /// Each of its groups on which some cap has an exempt group, with those that the pod is in.
    pub exemptions: Vec<(usize, Vec<usize>)>,
    /// The values that a new node must have for folded open labels.
    pub open_labels: Vec<NeededValues>,
    /// The pod disregards the caps that other pods only prefer.
    pub last_resort: bool,
    /// The pod has pod affinity on the hostname, or may be what satisfies another's, so it moves
    /// only with its bundle.
    pub pinned: bool,
}

impl HostnameRules {
    /// Returns the rules of one pod that stands for several. Each group counts it once. There are
    /// none if an anti-affinity could exempt only some of the pods.
    pub fn union<'r>(each: impl Iterator<Item = &'r Self> + Clone) -> Option<Self> {
        let exemptions = each
            .clone()
            .map(|rules| &rules.exemptions)
            .all_equal_value()
            .ok()?;
        let open_labels = each.clone().flat_map(|rules| &rules.open_labels);
        let member_of = each.clone().flat_map(|rules| &rules.member_of);
        let member_of = member_of.copied().sorted_unstable().dedup().collect_vec();
        let caps = each.clone().flat_map(|rules| &rules.caps);
        let caps = caps.map(|cap| HostnameCap {
            counts_owner: cap.counts_owner
                || (cap.exempt.is_none() && member_of.contains(&cap.group)),
            ..*cap
        });
        Some(Self {
            exemptions: exemptions.clone(),
            open_labels: open_labels.copied().unique().collect(),
            caps: caps.unique().collect(),
            member_of,
            last_resort: each.clone().all(|rules| rules.last_resort),
            pinned: true,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.member_of.is_empty() && self.caps.is_empty() && self.open_labels.is_empty()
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

/// A count of the anti-affinities, on one node or in one domain, that have an exempt group.
#[derive(Debug, Clone, Copy, Default)]
pub struct Exclusions {
    required: u32,
    all: u32,
}

impl Exclusions {
    pub fn add(&mut self, required: bool) {
        self.required += u32::from(required);
        self.all += 1;
    }

    /// Returns whether one of these keeps a pod out, given the counts of those that exempt it.
    pub fn outnumber(self, exempting: impl Iterator<Item = Self>, last_resort: bool) -> bool {
        let heeded = |count: Self| {
            if last_resort {
                count.required
            } else {
                count.all
            }
        };
        heeded(self) > 0 && heeded(self) > exempting.map(heeded).sum()
    }
}

#[derive(Debug, Clone, Copy)]
struct GroupCount {
    members: u32,
    /// A cap with an exempt group counts here, in both of its groups, and not in the two caps.
    exclusions: Exclusions,
    required_cap: u32,
    any_cap: u32,
}

impl Default for GroupCount {
    fn default() -> Self {
        Self {
            members: 0,
            exclusions: Exclusions::default(),
            required_cap: u32::MAX,
            any_cap: u32::MAX,
        }
    }
}

/// The members and the caps of each topology group on one node.
#[derive(Debug, Clone, Default)]
pub struct HostnameCounts {
    groups: FxHashMap<usize, GroupCount>,
    /// What its pods need of the folded open labels.
    open_labels: Vec<NeededValues>,
    /// The node has its labels already, and the pods' masks have judged them.
    is_labelled: bool,
}

impl HostnameCounts {
    pub fn of_existing_node() -> Self {
        Self {
            is_labelled: true,
            ..Self::default()
        }
    }

    pub fn members(&self, group: usize) -> u32 {
        self.groups.get(&group).map_or(0, |count| count.members)
    }

    pub fn open_labels(&self) -> &[NeededValues] {
        &self.open_labels
    }

    /// Returns whether a pod on the node keeps such a pod off, whatever the counts.
    fn excludes(&self, hostname_rules: &HostnameRules) -> bool {
        let exclusions = |group: &usize| self.groups.get(group).map(|count| count.exclusions);
        let is_avoided = |(wide, exempting): &(usize, Vec<usize>)| {
            exclusions(wide).is_some_and(|all| {
                let exempting = exempting.iter().filter_map(exclusions);
                all.outnumber(exempting, hostname_rules.last_resort)
            })
        };
        let is_taken = |own: &NeededValues| {
            let mut needed = self.open_labels.iter();
            needed.any(|other| other.label == own.label && other != own)
        };
        hostname_rules.exemptions.iter().any(is_avoided)
            || hostname_rules.open_labels.iter().any(is_taken)
    }

    /// Returns how many more such pods the node may take.
    pub fn allows(&self, hostname_rules: &HostnameRules) -> u32 {
        if self.excludes(hostname_rules) {
            return 0;
        }
        let under_others = hostname_rules
            .member_of
            .iter()
            .filter_map(|group| self.groups.get(group))
            .map(|count| {
                if hostname_rules.last_resort {
                    count.required_cap
                } else {
                    count.any_cap
                }
                .saturating_sub(count.members)
            });
        let under_own = hostname_rules.caps.iter().map(|cap| {
            let exempt = cap.exempt.map_or(0, |exempt| self.members(exempt));
            let members = self.members(cap.group).saturating_sub(exempt);
            match cap.most.checked_sub(members) {
                None => 0,
                Some(left) if cap.counts_owner => left,
                Some(_) => u32::MAX,
            }
        });
        under_others.chain(under_own).min().unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, hostname_rules: &HostnameRules, pods: u32) {
        for group in &hostname_rules.member_of {
            self.groups.entry(*group).or_default().members += pods;
        }
        for needed in &hostname_rules.open_labels {
            if !self.is_labelled && !self.open_labels.contains(needed) {
                self.open_labels.push(*needed);
            }
        }
        for cap in &hostname_rules.caps {
            if let Some(exempt) = cap.exempt {
                for group in [cap.group, exempt] {
                    let count = self.groups.entry(group).or_default();
                    count.exclusions.add(cap.required);
                }
                continue;
            }
            let count = self.groups.entry(cap.group).or_default();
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
