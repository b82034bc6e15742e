//! Room that a plan has promised on a machine.
//!
//! A seat belongs to a class of pods, not to one pod. When its pod is deleted the seat falls vacant, and the next
//! pod of that class takes it, so a plan outlives the pods that it was made for. A pod on a node that is leaving
//! stands in for its successor. A seat is used up when its pod is bound, wherever that is.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use joiner_model::{NodeClaim, Pod, PodSpec, Timestamp, keys};
use rustc_hash::{FxHashMap, FxHasher};

use super::{Index, PodId, StateNodeId};
use crate::names::{FORMAT, PLANNED_PODS, is_buffer_pod};

/// Pods of one class can take each other's place in any plan.
///
/// Another release may number the classes differently. It then finds no pod for a stored seat, and plans afresh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PodClass(u64);

impl PodClass {
    pub fn of(pod: &Pod) -> Self {
        let mut hasher = FxHasher::default();
        (&pod.namespace, &pod.volume_claims).hash(&mut hasher);
        // The API server copies these from the node when it binds a pod.
        let from_node = [keys::ZONE, keys::REGION];
        if from_node.iter().any(|key| pod.spec.labels.contains_key(*key)) {
            let mut spec = PodSpec::clone(&pod.spec);
            spec.labels.retain(|key, _| !from_node.contains(&key.as_str()));
            spec.hash(&mut hasher);
        } else {
            pod.spec.hash(&mut hasher);
        }
        Self(hasher.finish())
    }

    /// The value of [`PLANNED_PODS`] for these pods.
    pub fn encode<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> String {
        let mut counts = BTreeMap::<Self, u32>::new();
        pods.into_iter()
            .filter(|pod| !is_buffer_pod(pod))
            .for_each(|pod| *counts.entry(Self::of(pod)).or_default() += 1);
        counts.iter().fold(FORMAT.to_owned(), |text, (class, count)| format!("{text} {:x}={count}", class.0))
    }

    fn decode(text: &str) -> Option<BTreeMap<Self, u32>> {
        let mut words = text.split(' ');
        words.next().filter(|version| *version == FORMAT)?;
        let entry = |word: &str| {
            let (class, count) = word.split_once('=')?;
            Some((Self(u64::from_str_radix(class, 16).ok()?), count.parse().ok()?))
        };
        words.map(entry).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Seats {
    rows: BTreeMap<StateNodeId, Row>,
    taken: FxHashMap<PodId, Seat>,
    vacancies: FxHashMap<PodClass, BTreeSet<StateNodeId>>,
    stand_ins: BTreeSet<(PodClass, PodId)>,
}

#[derive(Debug, Default)]
struct Row {
    occupants: BTreeSet<PodId>,
    vacant: BTreeMap<PodClass, u32>,
    /// On a machine that kube-scheduler can use: when the promise lapses.
    until: Option<Timestamp>,
}

#[derive(Debug)]
struct Seat {
    machine: StateNodeId,
    class: PodClass,
    stand_in: bool,
}

impl Seats {
    pub fn holds(&self, id: &str) -> bool {
        self.taken.contains_key(id)
    }

    fn sit(&mut self, id: &PodId, seat: Seat) {
        self.rows.entry(seat.machine.clone()).or_default().occupants.insert(id.clone());
        if seat.stand_in {
            self.stand_ins.insert((seat.class, id.clone()));
        }
        self.taken.insert(id.clone(), seat);
    }

    fn leave(&mut self, id: &PodId) -> Option<Seat> {
        let seat = self.taken.remove(id)?;
        self.stand_ins.remove(&(seat.class, id.clone()));
        self.rows.get_mut(&seat.machine)?.occupants.remove(id);
        Some(seat)
    }

    fn change_vacant(&mut self, machine: &StateNodeId, class: PodClass, change: impl FnOnce(u32) -> u32) {
        let vacant = &mut self.rows.entry(machine.clone()).or_default().vacant;
        let machines = self.vacancies.entry(class).or_default();
        match change(vacant.remove(&class).unwrap_or(0)) {
            0 => drop(machines.remove(machine)),
            count => {
                vacant.insert(class, count);
                machines.insert(machine.clone());
            }
        }
        if machines.is_empty() {
            self.vacancies.remove(&class);
        }
    }

    fn drop_vacant(&mut self, machine: &StateNodeId) {
        let classes: Vec<_> = self.rows.get(machine).into_iter().flat_map(|row| row.vacant.keys().copied()).collect();
        classes.into_iter().for_each(|class| self.change_vacant(machine, class, |_| 0));
    }

    fn tidy(&mut self, machine: &StateNodeId) {
        if self.rows.get(machine).is_some_and(|row| row.occupants.is_empty() && row.vacant.is_empty()) {
            self.rows.remove(machine);
        }
    }
}

impl Index {
    /// Whether room on it is promised to pods. Such a machine is not empty, whatever runs on it.
    pub fn is_nominated(&self, machine: &StateNodeId) -> bool {
        self.seats.rows.contains_key(machine)
    }

    pub fn nominated_pods(&self, machine: &StateNodeId) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.seats.rows.get(machine).into_iter().flat_map(|row| &row.occupants).filter_map(|id| self.pods.get(id))
    }

    /// The machine that a pod is waiting for.
    pub fn nominated_node(&self, pod: &Pod) -> Option<&StateNodeId> {
        self.seats.taken.get(pod.id().as_str()).map(|seat| &seat.machine)
    }

    pub(crate) fn held_machines(&self) -> impl Iterator<Item = &StateNodeId> {
        self.seats.rows.keys()
    }

    pub(crate) fn vacant_seats(&self, machine: &StateNodeId) -> u32 {
        self.seats.rows.get(machine).map_or(0, |row| row.vacant.values().fold(0, |sum, n| sum.saturating_add(*n)))
    }

    pub(crate) fn hold_end(&mut self, machine: &StateNodeId) -> Option<&mut Option<Timestamp>> {
        self.seats.rows.get_mut(machine).map(|row| &mut row.until)
    }

    /// Seats pods as a plan says. That plan took the machine's vacant seats for free room, so they go.
    pub(crate) fn nominate(&mut self, machine: &StateNodeId, pods: &[Arc<Pod>]) {
        if pods.iter().all(|pod| is_buffer_pod(pod)) {
            return;
        }
        self.seats.drop_vacant(machine);
        for planned in pods.iter().filter(|pod| !is_buffer_pod(pod)) {
            let id = PodId::from(planned.id());
            self.give_up_seat(&id);
            match self.pods.get(&id).filter(|pod| self.needs_room(pod)) {
                Some(pod) => self.seat(&id, &pod.clone(), machine.clone()),
                None => self.seats.change_vacant(machine, PodClass::of(planned), |count| count + 1),
            }
        }
        if let Some(until) = self.hold_end(machine) {
            *until = None;
        }
        self.seats_changed(machine);
    }

    /// Brings back the seats that are stored on a claim, less those of the pods that have arrived.
    pub(crate) fn restore_seats(&mut self, claim: &NodeClaim) {
        let machine = StateNodeId::Claim(claim.name.clone());
        let Some(mut counts) = claim.annotations.get(PLANNED_PODS).and_then(|text| PodClass::decode(text)) else {
            return;
        };
        if claim.deleted.is_some() || self.is_nominated(&machine) {
            return;
        }
        for pod in self.node_of(claim).into_iter().flat_map(|node| self.pods_on(&node.name)) {
            if let Some(count) = counts.get_mut(&PodClass::of(pod)).filter(|_| pod.is_movable()) {
                *count = count.saturating_sub(1);
            }
        }
        counts.into_iter().for_each(|(class, count)| self.seats.change_vacant(&machine, class, |_| count));
        self.seats_changed(&machine);
    }

    pub(crate) fn fill_vacancies(&mut self) {
        if !self.seats.vacancies.is_empty() {
            let mut waiting: Vec<_> = self.waiting.clone().into_iter().collect();
            waiting.sort_by_key(|(_, pod)| pod.node_name.is_some());
            waiting.iter().for_each(|(id, pod)| self.find_seat(id, pod));
        }
    }

    pub(crate) fn release_seats(&mut self, machine: &StateNodeId) {
        self.release_seats_where(machine, |_| true);
    }

    /// Drops a machine's vacant seats, and those of the pods that are picked.
    pub(crate) fn release_seats_where(&mut self, machine: &StateNodeId, pick: impl Fn(&Pod) -> bool) {
        if self.is_nominated(machine) {
            self.seats.drop_vacant(machine);
            let picked: Vec<_> = self.nominated_pods(machine).filter(|pod| pick(pod)).map(|pod| pod.id()).collect();
            for id in picked.into_iter().map(PodId::from) {
                self.seats.leave(&id);
                self.update_waiting(&id);
            }
            self.seats_changed(machine);
        }
    }

    pub(super) fn find_seat(&mut self, id: &PodId, pod: &Pod) {
        if self.seats.holds(id) || (self.seats.vacancies.is_empty() && self.seats.stand_ins.is_empty()) {
            return;
        }
        let class = PodClass::of(pod);
        // kube-scheduler has looked at every open node before it calls a pod unschedulable.
        let usable = |machine: &StateNodeId| pod.node_name.is_some() || !pod.unschedulable || !self.is_open(machine);
        if let Some(machine) = self.seats.vacancies.get(&class).into_iter().flatten().find(|m| usable(m)).cloned() {
            self.seats.change_vacant(&machine, class, |count| count - 1);
            return self.seat(id, pod, machine);
        }
        // A successor that is started before its predecessor is evicted takes over that one's seat.
        let stand_ins = self.seats.stand_ins.range((class, PodId::default())..).take_while(|(of, _)| *of == class);
        let predecessor = stand_ins.map(|(_, other)| other).find(|other| {
            pod.node_name.is_none() && !self.wants_plan(&self.pods[*other]) && usable(&self.seats.taken[*other].machine)
        });
        if let Some(seat) = predecessor.cloned().and_then(|other| self.seats.leave(&other)) {
            self.seat(id, pod, seat.machine);
        }
    }

    /// Ends a pod's seat if the pod has no more use for it.
    pub(super) fn review_seat(&mut self, id: &PodId, pod: &Pod, just_refused: bool) {
        let Some(seat) = self.seats.taken.get(id) else { return };
        let still_needed = self.needs_room(pod) && seat.stand_in == pod.node_name.is_some();
        if still_needed && !(just_refused && self.is_open(&seat.machine)) {
            self.machine_changed(&seat.machine.clone());
        } else if pod.is_movable() {
            self.give_up_seat(id);
        } else {
            self.vacate_seat(id);
        }
    }

    pub(super) fn vacate_seat(&mut self, id: &PodId) {
        if let Some(seat) = self.seats.leave(id) {
            self.seats.change_vacant(&seat.machine, seat.class, |count| count.saturating_add(1));
            self.seats_changed(&seat.machine);
        }
    }

    fn give_up_seat(&mut self, id: &PodId) {
        if let Some(seat) = self.seats.leave(id) {
            self.seats_changed(&seat.machine);
        }
    }

    fn seat(&mut self, id: &PodId, pod: &Pod, machine: StateNodeId) {
        self.machine_changed(&machine);
        self.seats.sit(id, Seat { machine, class: PodClass::of(pod), stand_in: pod.node_name.is_some() });
        self.waiting.remove(id);
    }

    fn seats_changed(&mut self, machine: &StateNodeId) {
        self.seats.tidy(machine);
        self.machine_changed(machine);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_seats_of_another_format_are_passed_over() {
        assert_eq!(PodClass::decode("v1 1f=2 a=1"), Some([(PodClass(31), 2), (PodClass(10), 1)].into()));
        for text in ["", "v2 1f=2", "v1 1f", "v1 1f=-1", "v1 web=2"] {
            assert_eq!(PodClass::decode(text), None, "{text}");
        }
    }
}
