//! The order in which capacity is bought: capacity reservations, then commitments, then the pools
//! by descending weight.
//!
//! Each stage runs the packer on the pods that are still waiting, with only that stage's offers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::bundle_packing::WaitingBundles;
use super::commitments::CommitmentBalances;
use super::draft::{Bin, DraftPlan};
use super::min_values::InstanceTypeOptions;
use super::subproblems;
use crate::limits::{LimitUsage, RemainingLimits};
use crate::pack::{self, OfferSet, PackResult, PodGroup, PricedOffer};
use crate::problem::Offer;

/// Limits count in whole numbers, so a commitment's dollars are scaled by this.
const MICROS: f64 = 1e6;

/// Buys new nodes for the waiting pods and bundles.
pub fn buy(draft: &mut DraftPlan, bundles: &mut WaitingBundles) {
    let problem = draft.problem;
    let offers = &problem.targets.offers;
    let mut by_weight: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, supply) in problem.snapshot.pools.iter().enumerate() {
        let weight = Reverse(supply.pool.weight);
        by_weight.entry(weight).or_default().push(index);
    }
    let mut buyer = Buyer {
        draft,
        bundles,
        topped_up: 0,
    };
    for pools in by_weight.values() {
        buyer.stage(pools, &|offer| offer.is_reserved(), None);
    }
    let has_spot = offers
        .iter()
        .any(|offer| offer.is_useful && offer.is_spot());
    let mut balances = CommitmentBalances::new(problem.snapshot);
    let pay = |balances: &mut CommitmentBalances, node: &Bin| {
        let offer = &offers[node.target];
        balances.pay(&offer.instance_type.name, offer.offering);
    };
    // Pods of a higher priority may have used commitments already.
    for node in buyer.draft.nodes.iter().filter(|node| node.prepaid) {
        pay(&mut balances, node);
    }
    for (index, pools) in (0..balances.0.len()).cartesian_product(by_weight.values()) {
        let balance = &balances.0[index];
        let before = buyer.draft.nodes.len();
        // Without spot offers, a Savings Plan for any family pays for whatever is bought, so it
        // needs no stage of its own.
        if balance.left > 0.0 && (has_spot || !balance.covers_any_type()) {
            let usage =
                |offer: &Offer| (balance.usage(offer.offering.price) * MICROS).round() as i64;
            let commitment = CommitmentLimit {
                left: (balance.left * MICROS).round() as i64,
                usage: &usage,
            };
            buyer.stage(pools, &|offer| balance.covers(offer), Some(commitment));
        }
        for node in &mut buyer.draft.nodes[before..] {
            node.prepaid = true;
            pay(&mut balances, node);
        }
    }
    for pools in by_weight.values() {
        buyer.stage(pools, &|offer| !offer.is_reserved(), None);
    }
}

/// What is left of a commitment, which acts as one more limit for the length of a stage.
#[derive(Clone, Copy)]
struct CommitmentLimit<'u> {
    left: i64,
    usage: &'u dyn Fn(&Offer) -> i64,
}

/// Runs the stages on one draft.
struct Buyer<'d, 'p, 'a> {
    draft: &'d mut DraftPlan<'p, 'a>,
    bundles: &'d mut WaitingBundles,
    /// The new nodes before this position have no room for any waiting pod.
    topped_up: usize,
}

impl Buyer<'_, '_, '_> {
    /// Puts waiting pods on the nodes bought so far, and returns the shapes that still wait, alone
    /// or in bundles.
    fn top_up(&mut self) -> Vec<usize> {
        let waiting = self.draft.waiting.iter();
        let mut shapes = waiting.positions(|waiting| *waiting > 0).collect_vec();
        self.draft.top_up(&shapes, self.topped_up);
        self.topped_up = self.draft.nodes.len();
        shapes.retain(|shape| self.draft.waiting[*shape] > 0);
        shapes.extend(self.bundles.shapes_left().unique());
        shapes
    }

    /// Packs the waiting pods onto the offers of these pools that `includes` accepts.
    fn stage(
        &mut self,
        pools: &[usize],
        includes: &dyn Fn(&Offer) -> bool,
        mut commitment: Option<CommitmentLimit>,
    ) {
        let problem = self.draft.problem;
        let offers_of = |pool: &usize| {
            let own = problem.targets.offers_of_pool[*pool].iter().copied();
            own.filter(move |offer| {
                let offer = &problem.targets.offers[*offer];
                offer.is_useful && includes(offer)
            })
        };
        let pools = pools.iter().copied();
        let pools = pools
            .filter(|pool| offers_of(pool).next().is_some())
            .collect_vec();
        if pools.is_empty() {
            return;
        }
        let shapes = self.top_up();
        for pools in subproblems::pool_sets(self.draft, &pools, &shapes) {
            let mut shapes = self.top_up();
            shapes.retain(|shape| {
                let feasible = problem.pools_of(self.draft.shapes[*shape].mask);
                pools.iter().any(|pool| feasible.contains(*pool))
            });
            if shapes.is_empty() {
                continue;
            }
            let offers = pools.iter().flat_map(offers_of).sorted().collect_vec();
            let offers = priced_offers(self.draft, &offers);
            let (tenants, others) = subproblems::tenants(self.draft, &shapes);
            for shapes in &tenants {
                let none = &mut WaitingBundles::default();
                pack_shapes(self.draft, shapes, none, &offers, &mut commitment);
            }
            self.top_up();
            pack_shapes(self.draft, &others, self.bundles, &offers, &mut commitment);
        }
    }
}

/// Runs the packer on the waiting pods of these shapes and on the bundles, and adds its nodes to the draft.
fn pack_shapes<'p>(
    draft: &mut DraftPlan<'p, '_>,
    shapes: &[usize],
    bundles: &mut WaitingBundles,
    priced_offers: &[PricedOffer<'p>],
    commitment: &mut Option<CommitmentLimit>,
) {
    let problem = draft.problem;
    let pod_group = |shape: usize| {
        let found = draft.shapes[shape];
        let count = draft.waiting[shape];
        PodGroup {
            shape,
            request: draft.request(shape),
            mask: found.mask,
            hostname_rules: &problem.hostname_rules[found.hostname_rules],
            count,
        }
    };
    let mut pod_groups = shapes
        .iter()
        .copied()
        .map(pod_group)
        .chain(bundles.pod_groups())
        .filter(|pod_group| pod_group.count > 0)
        .collect_vec();
    let mut remaining_limits = draft.remaining_limits.clone();
    subproblems::trim_to_limits(problem, &mut pod_groups, priced_offers, &remaining_limits);
    let extra = commitment.map(|commitment| {
        (
            remaining_limits.add_limit(commitment.left),
            commitment.usage,
        )
    });
    let masks = bundles.masks(problem);
    let limit_usage = |offer: usize, load: &_, mask: usize| -> Option<LimitUsage> {
        let mut limit_usage =
            InstanceTypeOptions::meeting_min_values(problem, offer, load, &masks[mask])
                .ok()?
                .limit_usage;
        limit_usage
            .extend(extra.map(|(limit, usage)| (limit, usage(&problem.targets.offers[offer]))));
        Some(limit_usage)
    };
    let supply = |offers| OfferSet {
        offers,
        masks: &masks,
        limit_usage: &limit_usage,
    };
    let mut packing = pack::pack(
        &pod_groups,
        &supply(priced_offers),
        remaining_limits.clone(),
    );
    // When a limit leaves pods over, a second packing tries to fit more of them under it. A
    // commitment that is used up needs no such try, because later stages take the rest.
    if packing.ran_out && commitment.is_none() {
        let priced_by_limits = priced_by_limits(draft, priced_offers, &remaining_limits);
        packing = better(
            packing,
            pack::pack(&pod_groups, &supply(&priced_by_limits), remaining_limits),
            draft,
        );
    }
    for node in packing.nodes {
        let contents = bundles.unbundle(&node.contents);
        let load = draft.load(&contents);
        let allowed = draft.common_targets(&contents);
        // Pods that each leave enough types for `minValues` may not do so together. They stay
        // waiting, and first fit takes them.
        let options = InstanceTypeOptions::meeting_min_values(problem, node.offer, &load, &allowed);
        if let Some(options) = options
            .ok()
            .filter(|options| draft.remaining_limits.affords(&options.limit_usage))
        {
            draft.remaining_limits.spend(&options.limit_usage);
            if let Some(commitment) = commitment {
                commitment.left -= (commitment.usage)(&problem.targets.offers[node.offer]);
            }
            let mut bin = draft.node(options, contents);
            bundles.place(&node.contents, &mut bin, &mut draft.waiting);
            draft.nodes.push(bin);
        }
    }
}

fn priced_offers<'p>(draft: &DraftPlan<'p, '_>, offers: &[usize]) -> Vec<PricedOffer<'p>> {
    let problem = draft.problem;
    let priced = |&index: &usize| {
        let found = &problem.targets.offers[index];
        PricedOffer {
            index,
            pool: found.pool_index,
            reserved: found.is_reserved(),
            space: problem.node_shapes.space(index),
            cost: found.cost,
            burst: found
                .instance_type
                .burst
                .map(|burst| (burst, problem.node_shapes.overhead(index).cpu)),
        }
    };
    offers.iter().map(priced).collect()
}

/// Returns the same offers, priced mostly by how much of a limit they use up.
fn priced_by_limits<'p>(
    draft: &DraftPlan,
    priced_offers: &[PricedOffer<'p>],
    remaining_limits: &RemainingLimits,
) -> Vec<PricedOffer<'p>> {
    let problem = draft.problem;
    let highest_cost = priced_offers
        .iter()
        .map(|offer| offer.cost)
        .fold(0.0, f64::max);
    let shares = priced_offers.iter().map(|offer| {
        remaining_limits.share(
            &problem
                .limits
                .limit_usage(&problem.targets.offers, &[offer.index]),
        )
    });
    let shares = shares.collect_vec();
    let largest = shares
        .iter()
        .copied()
        .filter(|share| *share <= 1.0)
        .fold(f64::MIN_POSITIVE, f64::max);
    let reprice = |(offer, share): (&PricedOffer<'p>, f64)| PricedOffer {
        cost: offer.cost + 20.0 * highest_cost * (share / largest).min(2.0),
        ..*offer
    };
    priced_offers.iter().zip(shares).map(reprice).collect()
}

/// Returns the packing that holds more pods or, with equally many, the cheaper one.
fn better(first: PackResult, second: PackResult, draft: &DraftPlan) -> PackResult {
    let pods = |packing: &PackResult| {
        packing
            .nodes
            .iter()
            .flat_map(|node| &node.contents)
            .map(|(_, count)| count)
            .sum::<u32>()
    };
    let cost = |packing: &PackResult| {
        packing
            .nodes
            .iter()
            .map(|node| draft.problem.targets.offers[node.offer].cost)
            .sum::<f64>()
    };
    if (pods(&second), -cost(&second)) > (pods(&first), -cost(&first)) {
        second
    } else {
        first
    }
}
