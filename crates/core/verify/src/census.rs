//! Which pods are where, indexed so that a selector visits little more than the pods it matches.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_model::{AffinityTerm, DaemonSet, Labels, Operator, Pod, PodSpec, Selector, keys};
use rustc_hash::FxHashMap;

use crate::place::Place;

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Settled,
    /// Terminating, or a DaemonSet's pod to come: there for affinity, but not for spread.
    Uncounted,
    /// Put there by the plan.
    New,
}

impl Standing {
    pub fn of_resident(pod: &Pod) -> Self {
        if pod.deleted.is_some() { Self::Uncounted } else { Self::Settled }
    }
}

/// Pods of one cohort in one place.
pub(crate) struct Seat<'a> {
    pub place: usize,
    pub standing: Standing,
    pub count: u32,
    /// The first of them. A DaemonSet's pod to come has no record.
    pub pod: Option<&'a Pod>,
}

/// Pods that share a namespace and a spec.
pub(crate) struct Cohort<'a> {
    pub namespace: &'a str,
    pub spec: &'a PodSpec,
    pub seats: Vec<Seat<'a>>,
    pub has_new: bool,
}

#[derive(Default)]
struct Namespace<'a> {
    cohorts: Vec<usize>,
    by_label: FxHashMap<(&'a str, &'a str), Vec<usize>>,
}

pub(crate) struct Census<'a> {
    pub places: Vec<Place<'a>>,
    pub cohorts: Vec<Cohort<'a>>,
    /// The cohorts with required anti-affinity.
    pub repelling: Vec<usize>,
    by_spec: FxHashMap<(&'a str, *const PodSpec), usize>,
    namespaces: FxHashMap<&'a str, Namespace<'a>>,
    namespace_labels: &'a BTreeMap<String, Labels>,
}

impl<'a> Census<'a> {
    pub fn new(namespace_labels: &'a BTreeMap<String, Labels>) -> Self {
        Self {
            places: Vec::new(),
            cohorts: Vec::new(),
            repelling: Vec::new(),
            by_spec: FxHashMap::default(),
            namespaces: FxHashMap::default(),
            namespace_labels,
        }
    }

    pub fn add_place(&mut self, place: Place<'a>) -> usize {
        self.places.push(place);
        self.places.len() - 1
    }

    pub fn add_pod(&mut self, place: usize, pod: &'a Pod, standing: Standing) {
        self.seat(&pod.namespace, &pod.spec, Seat { place, standing, count: 1, pod: Some(pod) });
    }

    pub fn add_daemon(&mut self, place: usize, daemon: &'a DaemonSet) {
        self.seat(&daemon.namespace, &daemon.spec, Seat { place, standing: Standing::Uncounted, count: 1, pod: None });
    }

    fn seat(&mut self, namespace: &'a str, spec: &'a Arc<PodSpec>, seat: Seat<'a>) {
        let unused = self.cohorts.len();
        let id = *self.by_spec.entry((namespace, Arc::as_ptr(spec))).or_insert(unused);
        if id == unused {
            self.cohorts.push(Cohort { namespace, spec, seats: Vec::new(), has_new: false });
            self.repelling.extend((!spec.anti_affinity.is_empty()).then_some(id));
            let index = self.namespaces.entry(namespace).or_default();
            index.cohorts.push(id);
            spec.labels.iter().for_each(|(key, value)| index.by_label.entry((key, value)).or_default().push(id));
        }
        let cohort = &mut self.cohorts[id];
        cohort.has_new |= seat.standing == Standing::New;
        match cohort.seats.last_mut() {
            Some(last) if last.place == seat.place && last.standing == seat.standing => last.count += 1,
            _ => cohort.seats.push(seat),
        }
    }

    /// A DaemonSet's pod to come matters only to its own node, where it is the first to arrive.
    pub fn domain(&self, seat: &Seat, key: &str) -> Option<&'a str> {
        self.places[seat.place].domain(key).filter(|_| seat.pod.is_some() || key == keys::HOSTNAME)
    }

    pub fn seats<'s>(&'s self, cohorts: &'s [usize]) -> impl Iterator<Item = &'s Seat<'a>> {
        cohorts.iter().flat_map(|id| &self.cohorts[*id].seats)
    }

    /// The cohorts of a namespace that a selector matches.
    pub fn select(&self, namespace: &str, selector: &Selector) -> Vec<usize> {
        let Some(index) = self.namespaces.get(namespace) else { return Vec::new() };
        let listed = selector.0.iter().filter(|requirement| requirement.operator == Operator::In).map(|requirement| {
            let lists =
                requirement.values.iter().filter_map(|value| index.by_label.get(&(&*requirement.key, &**value)));
            lists.collect::<Vec<_>>()
        });
        let narrowest = listed.min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>());
        let candidates = narrowest.unwrap_or_else(|| vec![&index.cohorts]).into_iter().flatten().copied();
        let mut matching: Vec<_> = candidates.filter(|id| selector.matches(&self.cohorts[*id].spec.labels)).collect();
        matching.sort_unstable();
        matching.dedup();
        matching
    }

    /// The cohorts that match every one of the terms of a pod in `home`.
    pub fn select_by_terms(&self, home: &str, terms: &[AffinityTerm]) -> Vec<usize> {
        let Some((first, rest)) = terms.split_first() else { return Vec::new() };
        let mut matching = if first.namespaces.is_empty() && first.namespace_selector.is_none() {
            self.select(home, &first.selector)
        } else {
            let reached = self.namespaces.keys().filter(|namespace| self.reaches(home, first, namespace));
            reached.flat_map(|namespace| self.select(namespace, &first.selector)).collect()
        };
        matching.retain(|id| self.all_select(home, rest, self.cohorts[*id].namespace, self.cohorts[*id].spec));
        matching
    }

    /// Whether all these terms of a pod in `home` match a pod in `namespace`.
    pub fn all_select(&self, home: &str, terms: &[AffinityTerm], namespace: &str, spec: &PodSpec) -> bool {
        terms.iter().all(|term| self.reaches(home, term, namespace) && term.selector.matches(&spec.labels))
    }

    fn reaches(&self, home: &str, term: &AffinityTerm, namespace: &str) -> bool {
        let label = |key: &str| match key {
            NAMESPACE_NAME => Some(namespace),
            _ => self.namespace_labels.get(namespace)?.get(key).map(String::as_str),
        };
        let selected = match &term.namespace_selector {
            Some(selector) => selector.0.iter().all(|requirement| requirement.accepts(label(&requirement.key))),
            None => term.namespaces.is_empty() && namespace == home,
        };
        selected || term.namespaces.iter().any(|listed| listed == namespace)
    }
}
