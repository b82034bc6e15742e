//! Required topology spread.
//!
//! A domain's new pods can be bound in some order if its count, without the new pods that do not carry the
//! constraint, ends within the skew of the emptiest domain.

use joiner_model::{Snapshot, Spread, keys};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{fault, grouped};
use crate::census::{Census, Seat, Standing};
use crate::domains::{Eligibility, Prospects};
use crate::{Fault, Rule};

#[derive(Default, Clone, Copy)]
struct Tally {
    all: u32,
    /// Those that are there before the last pod with the constraint is bound, and that pod.
    unavoidable: u32,
}

pub(super) fn check<'a>(snapshot: &'a Snapshot, census: &Census<'a>, faults: &mut Vec<Fault>) {
    let carried = census.cohorts.iter().enumerate().filter(|(_, cohort)| cohort.has_new).flat_map(|(id, cohort)| {
        let required = cohort.spec.spread.iter().filter(|spread| spread.required);
        required.map(move |spread| ((cohort.namespace, spread, Eligibility::new(cohort.spec, spread)), id))
    });
    let mut prospects = None;
    let mut known_domains: FxHashMap<_, FxHashSet<&str>> = FxHashMap::default();
    for ((home, spread, eligibility), owners) in grouped(carried) {
        let key = spread.topology_key.as_str();
        let tallies = tally(census, home, spread, &eligibility, &owners);
        // An empty node can always be added, so no hostname holds fewer than none.
        let mut floor = 0;
        if key != keys::HOSTNAME {
            let domains = known_domains.entry((key, eligibility.clone())).or_insert_with(|| {
                let mut domains = prospects.get_or_insert_with(|| Prospects::new(snapshot)).domains(key, &eligibility);
                let eligible = census.places.iter().filter(|place| eligibility.admits(**place));
                domains.extend(eligible.filter_map(|place| place.domain(key)));
                domains
            });
            if domains.len() >= spread.min_domains as usize && domains.len() == tallies.len() {
                floor = tallies.values().map(|tally| tally.all).min().unwrap_or(0);
            }
        }
        let mut reported = FxHashSet::default();
        for seat in census.seats(&owners).filter(|seat| seat.standing == Standing::New) {
            let Some((domain, tally)) = census.domain(seat, key).and_then(|domain| tallies.get_key_value(domain))
            else {
                continue;
            };
            let skew = tally.unavoidable.saturating_sub(floor);
            if skew > spread.max_skew && reported.insert(domain) {
                faults.push(fault(census, seat, Rule::Spread { key: key.to_owned(), skew, allowed: spread.max_skew }));
            }
        }
    }
}

/// The matching pods in each domain that has any. `owners` is sorted.
fn tally<'a>(
    census: &Census<'a>,
    home: &str,
    spread: &Spread,
    eligibility: &Eligibility,
    owners: &[usize],
) -> FxHashMap<&'a str, Tally> {
    let mut tallies: FxHashMap<_, Tally> = FxHashMap::default();
    let counts = |seat: &&Seat| seat.standing != Standing::Uncounted && eligibility.admits(census.places[seat.place]);
    for id in census.select(home, &spread.selector) {
        let carries = owners.binary_search(&id).is_ok();
        for seat in census.cohorts[id].seats.iter().filter(counts) {
            let Some(domain) = census.domain(seat, &spread.topology_key) else { continue };
            let tally = tallies.entry(domain).or_default();
            tally.all += seat.count;
            tally.unavoidable += if carries || seat.standing == Standing::Settled { seat.count } else { 0 };
        }
    }
    tallies
}
