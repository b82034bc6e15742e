//! Places the pods once more, in another way, when followers were left without a node.
//!
//! The first try honours preferences and deals followers out evenly. Either can strand a follower
//! that could run: a leader's preferred zone may be closed to it, or no leader may have room left
//! for a large one.

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::PlacementResult;
use super::priority::shortfall;

/// What a second try does differently. The default stands for the first.
#[derive(Clone, Default)]
pub struct SecondTry {
    /// These replica groups had stranded followers, and now go before the others.
    pub stranded: FixedBitSet,
    /// These replica groups are tied to them by affinity on the hostname. They give up their
    /// preferences, and fill one bundle before the next.
    pub involved: FixedBitSet,
}

/// Has `place` make the first try and, if that may help, the second. Returns the better one.
pub fn best_of<'p, 'a>(
    place: impl Fn(&SecondTry) -> PlacementResult<'p, 'a>,
) -> PlacementResult<'p, 'a> {
    let first = place(&SecondTry::default());
    match SecondTry::after(&first).map(|second| place(&second)) {
        Some(second) if shortfall(&second) < shortfall(&first) => second,
        _ => first,
    }
}

impl SecondTry {
    fn after(first: &PlacementResult) -> Option<Self> {
        let problem = first.draft.problem;
        let bundles = &first.draft.bundles;
        let unplaced = (first.unplaced.iter()).map(|(class, _)| &problem.classes[*class]);
        // Nothing can be done differently for a follower unless some of its leaders were placed.
        let stranded: FixedBitSet = unplaced
            .filter(|class| {
                let mut rules = class.hostname_affinity.iter();
                rules.any(|(rule, _)| !bundles.leading(rule.group).is_empty())
            })
            .map(|class| class.replica_group)
            .collect();
        (!stranded.is_clear()).then(|| Self {
            involved: FixedBitSet::from_iter(bundles.relatives(
                problem,
                &stranded.ones().collect_vec(),
                usize::MAX,
            )),
            stranded,
        })
    }
}
