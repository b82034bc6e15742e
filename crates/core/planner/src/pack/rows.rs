//! Aggregates the items into the few dozen rows of the linear program.
//!
//! Where many pods fit a node, only the proportions of their requests matter. Such items are
//! grouped by those proportions into *fractional* rows. Where few fit, each pod matters, and items
//! are kept in *whole* rows of their own as far as the number of rows allows.

use std::hash::{Hash, Hasher};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHasher};

use super::batch::{Item, PackingBatch};
use crate::intern::Numbering;
use crate::resources::{CPU, MEMORY, PODS};

const MOST_ROWS: usize = 80;
const FRACTIONAL_ROWS: usize = 24;
const CAPPED_ROWS: usize = 16;
/// Pods that different profiles take never share a row, so each set of profiles needs fractional
/// rows of its own.
const FRACTIONAL_ROWS_FOR_EACH_PROFILE_SET: usize = 8;
/// An item is fractional if this many of its pods fit a node.
const FRACTIONAL_FIT: u32 = 24;
/// If fractional items make up this share of the cost, they can fill the gaps between larger pods,
/// and the lower threshold below applies.
const PLENTY_OF_FRACTIONAL: f64 = 0.2;
const FRACTIONAL_FIT_AMONG_PLENTY: u32 = 8;
/// The number of buckets for each doubling of a request, from exact down to one bucket for all.
const RESOLUTIONS: [f64; 9] = [1e6, 16.0, 8.0, 4.0, 2.0, 1.0, 0.5, 0.2, 0.0];

/// One constraint of the linear program: similar items whose pods must all be covered.
#[derive(Debug, Clone, Default)]
pub struct DemandRow {
    /// The request of the average pod.
    pub size: Vec<f64>,
    pub cost_share: f64,
    pub solo_cost: f64,
    /// The number of pods.
    pub demand: f64,
    /// How many of the pods one node may take. It is set where hostname caps may force more nodes
    /// than size does.
    pub per_node: Option<f64>,
    /// A pattern must hold a whole number of these pods.
    pub whole: bool,
    /// The bits of the items' masks.
    pub bits: u64,
    pub items: Vec<usize>,
}

/// What decides an item's row at any resolution.
struct RowTraits {
    item: usize,
    /// The index of the set of profiles that take the item.
    profile_set: usize,
    /// The number of nodes that the item's hostname cap forces, if that is large enough to matter.
    nodes_needed: Option<u32>,
    /// No item needs more nodes, so this one sets how many there must be.
    needs_most: bool,
    whole: bool,
}

/// Groups the items that still have pods in `unpacked` into rows.
pub fn rows(batch: &PackingBatch, unpacked: &[(usize, u32)]) -> Vec<DemandRow> {
    let traits = traits(batch, unpacked);
    let (whole, fractional): (Vec<_>, Vec<_>) = traits.iter().partition(|traits| traits.whole);
    let profile_sets = traits
        .iter()
        .map(|traits| traits.profile_set + 1)
        .max()
        .unwrap_or(0);
    let most_fractional = (profile_sets * FRACTIONAL_ROWS_FOR_EACH_PROFILE_SET)
        .clamp(FRACTIONAL_ROWS, MOST_ROWS * 3 / 4);
    let (capped, fractional): (Vec<&RowTraits>, Vec<_>) = fractional
        .into_iter()
        .partition(|traits| traits.nodes_needed.is_some());
    let mut groups = group(batch, &fractional, &RESOLUTIONS[4..], most_fractional);
    groups.extend(group(batch, &capped, &RESOLUTIONS[4..], CAPPED_ROWS));
    groups.extend(group(
        batch,
        &whole,
        &RESOLUTIONS,
        MOST_ROWS.saturating_sub(groups.len()),
    ));
    let left: FxHashMap<_, _> = unpacked.iter().copied().collect();
    groups
        .into_iter()
        .map(|members| row(batch, &members, &left))
        .collect()
}

fn traits(batch: &PackingBatch, unpacked: &[(usize, u32)]) -> Vec<RowTraits> {
    let mut capped: FxHashMap<usize, u32> = FxHashMap::default();
    let mut pods = 0;
    let mut value = 0.0;
    let mut fractional_value = 0.0;
    let mut highest_node_cost = 0.0f64;
    for &(item, count) in unpacked {
        let Item {
            pod_group,
            cost_share,
            copies_per_node,
            ..
        } = &batch.items[item];
        pod_group
            .hostname_rules
            .own_cap()
            .iter()
            .for_each(|cap| *capped.entry(cap.group).or_default() += count);
        pods += count;
        value += cost_share * f64::from(count);
        fractional_value += if *copies_per_node >= FRACTIONAL_FIT {
            cost_share * f64::from(count)
        } else {
            0.0
        };
        highest_node_cost = highest_node_cost.max(cost_share * f64::from(*copies_per_node));
    }
    let fractional_fit = if fractional_value > PLENTY_OF_FRACTIONAL * value {
        FRACTIONAL_FIT_AMONG_PLENTY
    } else {
        FRACTIONAL_FIT
    };
    // The linear program does not tell apart masks that the same profiles take. Mostly they are the
    // zones of one pool.
    let mut profile_sets = Numbering::default();
    let mut profile_set_of = [None; 64];
    let describe = |&(index, _): &(usize, u32)| {
        let item = &batch.items[index];
        let takers = || {
            batch
                .profiles
                .iter()
                .positions(|profile| profile.feasible_masks & item.bit != 0)
                .collect_vec()
        };
        let nodes_needed = item
            .pod_group
            .hostname_rules
            .own_cap()
            .map(|cap| capped[&cap.group].div_ceil(cap.most.max(1)));
        RowTraits {
            item: index,
            profile_set: *profile_set_of[item.bit.trailing_zeros() as usize]
                .get_or_insert_with(|| profile_sets.intern(takers())),
            nodes_needed: nodes_needed
                .filter(|nodes| *nodes > 1 && f64::from(*nodes) * highest_node_cost > 0.7 * value),
            needs_most: false,
            whole: item.copies_per_node < fractional_fit && pods > 3 * item.copies_per_node,
        }
    };
    let mut traits = unpacked.iter().map(describe).collect_vec();
    let most = traits.iter().filter_map(|traits| traits.nodes_needed).max();
    traits
        .iter_mut()
        .for_each(|traits| traits.needs_most = traits.nodes_needed == most);
    traits
}

/// Groups items at the finest resolution that gives at most `most` groups, or else at the coarsest.
fn group<'t>(
    batch: &PackingBatch,
    items: &[&'t RowTraits],
    resolutions: &[f64],
    most: usize,
) -> Vec<Vec<&'t RowTraits>> {
    let mut groups: Vec<Vec<_>> = Vec::new();
    for &resolution in resolutions {
        groups.clear();
        let mut keys = Numbering::default();
        for traits in items {
            let number = keys.intern(key(
                batch.items[traits.item].pod_group.request,
                traits,
                resolution,
            ));
            groups.resize_with(keys.values().len(), Vec::new);
            groups[number].push(*traits);
            if groups.len() > most && resolution > 0.0 {
                break;
            }
        }
        if groups.len() <= most {
            break;
        }
    }
    groups
}

fn key(request: &[i64], traits: &RowTraits, resolution: f64) -> (usize, u64) {
    let bucket = |ratio: f64, resolution: f64| {
        (ratio > 0.0 && resolution > 0.0).then(|| (ratio.log2() * resolution).round() as i64)
    };
    let unit = if traits.whole {
        1
    } else {
        [request[CPU], request[MEMORY], 1]
            .into_iter()
            .find(|amount| *amount > 0)
            .unwrap_or(1)
    };
    let mut hasher = FxHasher::default();
    for (at, amount) in request.iter().enumerate() {
        // Pod slots seldom run out, so the absolute size of a fractional item needs few buckets.
        let resolution = if at == PODS && !traits.whole {
            resolution / 8.0
        } else {
            resolution
        };
        bucket(*amount as f64 / unit as f64, resolution).hash(&mut hasher);
    }
    traits
        .nodes_needed
        .map(|nodes| bucket(f64::from(nodes), (resolution * 2.0).clamp(1.5, 8.0)))
        .hash(&mut hasher);
    traits.needs_most.hash(&mut hasher);
    (traits.profile_set, hasher.finish())
}

fn row(batch: &PackingBatch, members: &[&RowTraits], left: &FxHashMap<usize, u32>) -> DemandRow {
    let mut row = DemandRow {
        size: vec![0.0; batch.dimensions],
        ..DemandRow::default()
    };
    for traits in members {
        let item = &batch.items[traits.item];
        let count = f64::from(left[&traits.item]);
        row.size
            .iter_mut()
            .zip(item.pod_group.request)
            .for_each(|(size, amount)| *size += *amount as f64 * count);
        row.cost_share += item.cost_share * count;
        row.solo_cost += item.solo_cost * count;
        row.demand += count;
        row.per_node = traits
            .nodes_needed
            .map(|nodes| row.per_node.unwrap_or(0.0) + count / f64::from(nodes));
        row.whole = traits.whole;
        row.bits |= item.bit;
        row.items.push(traits.item);
    }
    row.size
        .iter_mut()
        .chain([&mut row.cost_share, &mut row.solo_cost])
        .for_each(|total| *total /= row.demand);
    row
}
