//! Groups items into the few dozen rows of the relaxation.
//!
//! Where many pods fit a node only their proportions matter, so such items are grouped by direction and treated
//! as a fluid. Where few fit, whole pods matter, and items are kept apart as far as the number of rows allows.

use std::hash::{Hash, Hasher};

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHasher};

use super::batch::{Batch, Item};
use crate::amounts::{CPU, MEMORY, PODS};
use crate::intern::Interner;

const MOST_ROWS: usize = 80;
const FLUID_ROWS: usize = 24;
const CAPPED_ROWS: usize = 16;
/// Pods that different profiles take never share a row, so each such set needs its own directions.
const FLUID_ROWS_FOR_EACH_REACH: usize = 8;
/// Pods of which this many fit a node are a fluid.
const FLUID_FIT: u32 = 24;
/// Larger ones count as a fluid too where such pods, worth this share of all, can fill the gaps between them.
const PLENTY_OF_FLUID: f64 = 0.2;
const FLUID_FIT_AMONG_PLENTY: u32 = 8;
/// Buckets for each doubling of a request, from exact down to one for all.
const RESOLUTIONS: [f64; 9] = [1e6, 16.0, 8.0, 4.0, 2.0, 1.0, 0.5, 0.2, 0.0];

#[derive(Debug, Clone, Default)]
pub struct Row {
    /// Of the average pod.
    pub size: Vec<f64>,
    pub bulk: f64,
    pub solo: f64,
    pub demand: f64,
    /// How many one node may take, where caps may force more nodes than size does.
    pub per_node: Option<f64>,
    pub whole: bool,
    pub bits: u64,
    pub items: Vec<usize>,
}

/// What decides an item's row at any resolution.
struct Traits {
    item: usize,
    reach: usize,
    nodes_needed: Option<u32>,
    /// No item needs more nodes, so this one sets how many there must be.
    needs_most: bool,
    whole: bool,
}

/// `stock` counts the pods left of each item.
pub fn rows(batch: &Batch, stock: &[(usize, u32)]) -> Vec<Row> {
    let traits = traits(batch, stock);
    let (whole, fluid): (Vec<_>, Vec<_>) = traits.iter().partition(|traits| traits.whole);
    let reaches = traits.iter().map(|traits| traits.reach + 1).max().unwrap_or(0);
    let most_fluid = (reaches * FLUID_ROWS_FOR_EACH_REACH).clamp(FLUID_ROWS, MOST_ROWS * 3 / 4);
    let (capped, fluid): (Vec<&Traits>, Vec<_>) = fluid.into_iter().partition(|traits| traits.nodes_needed.is_some());
    let mut groups = group(batch, &fluid, &RESOLUTIONS[4..], most_fluid);
    groups.extend(group(batch, &capped, &RESOLUTIONS[4..], CAPPED_ROWS));
    groups.extend(group(batch, &whole, &RESOLUTIONS, MOST_ROWS.saturating_sub(groups.len())));
    let left: FxHashMap<_, _> = stock.iter().copied().collect();
    groups.into_iter().map(|members| row(batch, &members, &left)).collect()
}

fn traits(batch: &Batch, stock: &[(usize, u32)]) -> Vec<Traits> {
    let mut capped: FxHashMap<usize, u32> = FxHashMap::default();
    let mut pods = 0;
    let mut value = 0.0;
    let mut fluid_value = 0.0;
    let mut dearest_node = 0.0f64;
    for &(item, count) in stock {
        let Item { order, bulk, fit, .. } = &batch.items[item];
        order.footprint.own_cap().iter().for_each(|cap| *capped.entry(cap.group).or_default() += count);
        pods += count;
        value += bulk * f64::from(count);
        fluid_value += if *fit >= FLUID_FIT { bulk * f64::from(count) } else { 0.0 };
        dearest_node = dearest_node.max(bulk * f64::from(*fit));
    }
    let fluid_fit = if fluid_value > PLENTY_OF_FLUID * value { FLUID_FIT_AMONG_PLENTY } else { FLUID_FIT };
    // Masks that the same profiles take are one to the relaxation: mostly they are the zones of one pool.
    let mut reaches = Interner::default();
    let mut reach_of = [None; 64];
    let describe = |&(index, _): &(usize, u32)| {
        let item = &batch.items[index];
        let takers = || batch.profiles.iter().positions(|profile| profile.takes & item.bit != 0).collect_vec();
        let nodes_needed = item.order.footprint.own_cap().map(|cap| capped[&cap.group].div_ceil(cap.most.max(1)));
        Traits {
            item: index,
            reach: *reach_of[item.bit.trailing_zeros() as usize].get_or_insert_with(|| reaches.intern(takers())),
            nodes_needed: nodes_needed.filter(|nodes| *nodes > 1 && f64::from(*nodes) * dearest_node > 0.7 * value),
            needs_most: false,
            whole: item.fit < fluid_fit && pods > 3 * item.fit,
        }
    };
    let mut traits = stock.iter().map(describe).collect_vec();
    let most = traits.iter().filter_map(|traits| traits.nodes_needed).max();
    traits.iter_mut().for_each(|traits| traits.needs_most = traits.nodes_needed == most);
    traits
}

/// At the finest resolution that gives at most `most` groups, or else the coarsest.
fn group<'t>(batch: &Batch, items: &[&'t Traits], resolutions: &[f64], most: usize) -> Vec<Vec<&'t Traits>> {
    let mut groups: Vec<Vec<_>> = Vec::new();
    for &resolution in resolutions {
        groups.clear();
        let mut keys = Interner::default();
        for traits in items {
            let number = keys.intern(key(batch.items[traits.item].order.request, traits, resolution));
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

fn key(request: &[i64], traits: &Traits, resolution: f64) -> (usize, u64) {
    let bucket = |ratio: f64, resolution: f64| {
        (ratio > 0.0 && resolution > 0.0).then(|| (ratio.log2() * resolution).round() as i64)
    };
    let unit = if traits.whole {
        1
    } else {
        [request[CPU], request[MEMORY], 1].into_iter().find(|amount| *amount > 0).unwrap_or(1)
    };
    let mut hasher = FxHasher::default();
    for (at, amount) in request.iter().enumerate() {
        // Pod slots seldom run out, so a fluid's grain needs few buckets.
        let resolution = if at == PODS && !traits.whole { resolution / 8.0 } else { resolution };
        bucket(*amount as f64 / unit as f64, resolution).hash(&mut hasher);
    }
    traits.nodes_needed.map(|nodes| bucket(f64::from(nodes), (resolution * 2.0).clamp(1.5, 8.0))).hash(&mut hasher);
    traits.needs_most.hash(&mut hasher);
    (traits.reach, hasher.finish())
}

fn row(batch: &Batch, members: &[&Traits], left: &FxHashMap<usize, u32>) -> Row {
    let mut row = Row { size: vec![0.0; batch.dimensions], ..Row::default() };
    for traits in members {
        let item = &batch.items[traits.item];
        let count = f64::from(left[&traits.item]);
        row.size.iter_mut().zip(item.order.request).for_each(|(size, amount)| *size += *amount as f64 * count);
        row.bulk += item.bulk * count;
        row.solo += item.solo * count;
        row.demand += count;
        row.per_node = traits.nodes_needed.map(|nodes| row.per_node.unwrap_or(0.0) + count / f64::from(nodes));
        row.whole = traits.whole;
        row.bits |= item.bit;
        row.items.push(traits.item);
    }
    row.size.iter_mut().chain([&mut row.bulk, &mut row.solo]).for_each(|total| *total /= row.demand);
    row
}
