//! Finds the few nodes that a pod tolerates and that have the CPU and memory for it. While a cluster
//! grows, there are mostly none.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Effect, PodSpec, Resources, Taint};

use crate::cluster::NodeInfo;

/// The free CPU, the free memory and the name of a node.
type Room = (i64, i64, String);

/// The nodes that have a free pod slot, by the taints that keep pods off them.
#[derive(Default)]
pub struct FreeRoom(BTreeMap<Vec<Taint>, BTreeSet<Room>>);

fn entry(info: &NodeInfo) -> Option<(Vec<Taint>, Room)> {
    let (node, used) = (&info.node, &info.requested);
    let free = |all: i64, used: i64| all.saturating_sub(used).max(0);
    (used.pods < node.allocatable.pods).then(|| {
        let mut taints = node.taints.clone();
        taints.retain(|taint| taint.effect != Effect::PreferNoSchedule);
        let cpu = free(node.allocatable.cpu, used.cpu);
        let memory = free(node.allocatable.memory, used.memory);
        (taints, (cpu, memory, node.name.clone()))
    })
}

impl FreeRoom {
    /// Applies an edit to a node, and keeps its entry up to date.
    pub fn edit(&mut self, info: &mut NodeInfo, edit: impl FnOnce(&mut NodeInfo)) {
        self.remove(info);
        edit(info);
        if let Some((taints, room)) = entry(info) {
            self.0.entry(taints).or_default().insert(room);
        }
    }

    pub fn remove(&mut self, info: &NodeInfo) {
        if let Some((taints, room)) = entry(info)
            && let Some(rooms) = self.0.get_mut(&taints)
            && rooms.remove(&room)
            && rooms.is_empty()
        {
            self.0.remove(&taints);
        }
    }

    /// Returns the names of the nodes that may have room for such a pod, if they are fewer than
    /// `most`.
    pub fn fewer_than(&self, most: usize, spec: &PodSpec) -> Option<Vec<&str>> {
        let tolerated =
            (self.0.iter()).filter(|(taints, _)| taints.iter().all(|taint| spec.tolerates(taint)));
        let mut names = Vec::new();
        for (_, rooms) in tolerated {
            names.extend(holding(rooms, &spec.requests).take(most - names.len()));
        }
        (names.len() < most && spec.requests.pods > 0).then_some(names)
    }
}

fn holding<'r>(rooms: &'r BTreeSet<Room>, requests: &Resources) -> impl Iterator<Item = &'r str> {
    let memory = requests.memory;
    let from = move |cpu: i64| rooms.range((cpu, memory, String::new())..);
    let mut rest = from(requests.cpu);
    std::iter::from_fn(move || {
        loop {
            let (free_cpu, free_memory, name) = rest.next()?;
            if *free_memory >= memory {
                return Some(name.as_str());
            }
            // This skips all nodes with the same free CPU and too little memory.
            rest = from(*free_cpu);
        }
    })
}
