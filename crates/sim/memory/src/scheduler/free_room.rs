//! Tells at once that no node which a pod tolerates has the CPU and memory for it. That is why nearly
//! all attempts fail while a cluster grows.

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

    /// Returns false if no node can take such a pod without preemption.
    pub fn may_hold(&self, spec: &PodSpec) -> bool {
        spec.requests.pods == 0
            || self.0.iter().any(|(taints, rooms)| {
                taints.iter().all(|taint| spec.tolerates(taint)) && any_holds(rooms, &spec.requests)
            })
    }
}

fn any_holds(rooms: &BTreeSet<Room>, requests: &Resources) -> bool {
    let mut cpu = requests.cpu;
    // Among the nodes with the same free CPU, one step finds any with enough memory.
    while let Some((free_cpu, free_memory, _)) =
        rooms.range((cpu, requests.memory, String::new())..).next()
    {
        if *free_memory >= requests.memory {
            return true;
        }
        cpu = *free_cpu;
    }
    false
}
