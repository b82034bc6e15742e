//! Required pod affinity: there must be an order of binding in which each pod finds its company.

use joiner_model::AffinityTerm;
use rustc_hash::FxHashSet;

use super::{fault, grouped};
use crate::census::{Census, Seat, Standing};
use crate::{Fault, Rule};

/// A cohort and a place.
type Spot = (usize, usize);

/// The new pods that carry one list of terms.
struct Gathering<'c, 'a> {
    home: &'a str,
    terms: &'a [AffinityTerm],
    /// As in kube-scheduler, a pod is company only if it matches all the terms.
    company: Vec<usize>,
    waiting: Vec<(usize, &'c Seat<'a>)>,
}

pub(super) fn check(census: &Census, faults: &mut Vec<Fault>) {
    let carriers =
        census.cohorts.iter().enumerate().filter(|(_, cohort)| cohort.has_new && !cohort.spec.affinity.is_empty());
    let rules = grouped(carriers.map(|(id, cohort)| ((cohort.namespace, &cohort.spec.affinity[..]), id)));
    let mut gatherings: Vec<_> =
        rules.into_iter().map(|((home, terms), owners)| Gathering::new(census, home, terms, &owners)).collect();
    let mut bound = FxHashSet::default();
    let mut seeded = FxHashSet::default();
    loop {
        let before = bound.len();
        gatherings.retain_mut(|gathering| !gathering.bind(census, &mut bound));
        if bound.len() == before {
            bound.extend(gatherings.iter_mut().filter_map(|gathering| gathering.seed(census, &mut seeded)));
        }
        if bound.len() == before {
            break;
        }
    }
    for Gathering { terms, waiting, .. } in gatherings {
        let keys = terms.iter().map(|term| term.topology_key.as_str()).collect::<Vec<_>>().join(" and ");
        faults.extend(waiting.iter().map(|(_, seat)| fault(census, seat, Rule::Affinity(keys.clone()))));
    }
}

impl<'c, 'a> Gathering<'c, 'a> {
    fn new(census: &'c Census<'a>, home: &'a str, terms: &'a [AffinityTerm], owners: &[usize]) -> Self {
        let waiting = seats(census, owners).filter(|(_, seat)| seat.standing == Standing::New).collect();
        Self { home, terms, company: census.select_by_terms(home, terms), waiting }
    }

    /// Binds the pods whose company is there. Returns whether none is left.
    fn bind(&mut self, census: &Census, bound: &mut FxHashSet<Spot>) -> bool {
        let is_there = |(id, seat): &(usize, &Seat)| {
            seat.standing != Standing::New
                || census.cohorts[*id].spec.affinity.is_empty()
                || bound.contains(&(*id, seat.place))
        };
        let keys = || self.terms.iter().map(|term| term.topology_key.as_str());
        let present = seats(census, &self.company).filter(is_there);
        let occupied: FxHashSet<_> = present
            .flat_map(|(_, seat)| keys().filter_map(move |key| Some((key, census.domain(seat, key)?))))
            .collect();
        self.waiting.retain(|(id, seat)| {
            let welcome =
                keys().all(|key| census.domain(seat, key).is_some_and(|domain| occupied.contains(&(key, domain))));
            bound.extend(welcome.then_some((*id, seat.place)));
            !welcome
        });
        self.waiting.is_empty()
    }

    /// Lets a pod that matches its own terms go first, if no other pod that matches them could have come before it.
    fn seed(&mut self, census: &Census, seeded: &mut FxHashSet<usize>) -> Option<Spot> {
        let in_a_domain = |seat| self.terms.iter().any(|term| census.domain(seat, &term.topology_key).is_some());
        let earlier = |(id, seat): (usize, &'_ Seat)| seeded.contains(&id) || seat.standing != Standing::New;
        if seats(census, &self.company).any(|(id, seat)| earlier((id, seat)) && in_a_domain(seat)) {
            return None;
        }
        let matches_itself =
            |(id, _): &(usize, &Seat)| census.all_select(self.home, self.terms, self.home, census.cohorts[*id].spec);
        let (id, seat) = self.waiting.remove(self.waiting.iter().position(matches_itself)?);
        seeded.insert(id);
        Some((id, seat.place))
    }
}

fn seats<'c, 'a>(census: &'c Census<'a>, cohorts: &[usize]) -> impl Iterator<Item = (usize, &'c Seat<'a>)> {
    cohorts.iter().flat_map(|&id| census.cohorts[id].seats.iter().map(move |seat| (id, seat)))
}
