//! Rules about who may share a node: host ports, and spread and anti-affinity on the hostname.
//!
//! All three come down to a cap on how many members of a group one node holds.

use rustc_hash::FxHashMap;

/// Binds the node from the moment that its owner is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cap {
    pub group: usize,
    pub most: u32,
    /// The owner is a member of the group.
    pub counts_owner: bool,
    pub required: bool,
}

/// What one pod means to the others on its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Footprint {
    pub member_of: Vec<usize>,
    pub caps: Vec<Cap>,
    /// It disregards the caps that others merely prefer.
    pub insists: bool,
    /// It has, or may be the target of, affinity on the hostname, so it stays where it was put.
    pub anchored: bool,
}

impl Footprint {
    pub fn is_empty(&self) -> bool {
        self.member_of.is_empty() && self.caps.is_empty()
    }

    /// The tightest cap that its own replicas put on each other.
    pub fn own_cap(&self) -> Option<Cap> {
        self.caps.iter().filter(|cap| cap.counts_owner).min_by_key(|cap| cap.most).copied()
    }
}

#[derive(Debug, Clone, Copy)]
struct Count {
    members: u32,
    required_cap: u32,
    any_cap: u32,
}

impl Default for Count {
    fn default() -> Self {
        Self { members: 0, required_cap: u32::MAX, any_cap: u32::MAX }
    }
}

/// The groups on one node.
#[derive(Debug, Clone, Default)]
pub struct Tally(FxHashMap<usize, Count>);

impl Tally {
    pub fn members(&self, group: usize) -> u32 {
        self.0.get(&group).map_or(0, |count| count.members)
    }

    /// How many more such pods the node may take.
    pub fn allows(&self, footprint: &Footprint) -> u32 {
        let under_others = footprint.member_of.iter().filter_map(|group| self.0.get(group)).map(|count| {
            if footprint.insists { count.required_cap } else { count.any_cap }.saturating_sub(count.members)
        });
        let under_own = footprint.caps.iter().map(|cap| match cap.most.checked_sub(self.members(cap.group)) {
            None => 0,
            Some(left) if cap.counts_owner => left,
            Some(_) => u32::MAX,
        });
        under_others.chain(under_own).min().unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, footprint: &Footprint, pods: u32) {
        for group in &footprint.member_of {
            self.0.entry(*group).or_default().members += pods;
        }
        for cap in &footprint.caps {
            let count = self.0.entry(cap.group).or_default();
            count.any_cap = count.any_cap.min(cap.most);
            if cap.required {
                count.required_cap = count.required_cap.min(cap.most);
            }
        }
    }

    /// Adds all of the pods, if the node may take them all.
    pub fn try_add(&mut self, footprint: &Footprint, pods: u32) -> bool {
        let allowed = self.allows(footprint) >= pods;
        if allowed {
            self.add(footprint, pods);
        }
        allowed
    }
}
