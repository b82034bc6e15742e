//! Finds the cheapest nodes for a handful of pods, by dynamic programming over their subsets.

use super::batch::PackingBatch;
use super::fill::{ItemCounts, PackedBin};
use crate::limits::RemainingLimits;

/// Returns how many distinct subsets the pods have.
pub fn subsets(unpacked: &ItemCounts) -> usize {
    unpacked.iter().fold(1, |subsets: usize, (_, count)| {
        subsets.saturating_mul(*count as usize + 1)
    })
}

/// Returns the optimal packing. It is `None` if the pods have more than `most` subsets, each of
/// which costs a look at every bin type, or if the limits do not allow the optimum.
pub fn solve(
    batch: &PackingBatch,
    unpacked: &ItemCounts,
    remaining_limits: &RemainingLimits,
    most: usize,
) -> Option<Vec<PackedBin>> {
    let count = subsets(unpacked);
    if count > most {
        return None;
    }
    let encoding = SubsetEncoding::new(unpacked);
    // These are the nodes that no split of their pods beats, each with its subset.
    let mut worthwhile: Vec<(usize, PackedBin)> = Vec::new();
    // Some node must hold a subset's first item, so only the parts that begin with that item are
    // tried.
    let mut parts: Vec<Vec<SingleNodeSubset>> = vec![Vec::new(); unpacked.len()];
    let mut best: Vec<(f64, usize)> = vec![(0.0, 0); count];
    // No bin type before this one holds the subset, and therefore none holds a superset either.
    let mut first_bin_type = vec![0; count];
    let mut contents = ItemCounts::new();
    let mut load = batch.load(&[]);
    for subset in 1..count {
        let (word, first) = encoding.decode(subset, &mut contents);
        let splits = parts[first]
            .iter()
            .filter(|part| encoding.is_within(part.word, word));
        let splits = splits.map(|part| (part.cost + best[subset - part.subset].0, part.node));
        best[subset] = splits.fold((f64::INFINITY, 0), |least, split| {
            if split.0 < least.0 { split } else { least }
        });

        load.set(batch.requests(&contents));
        let from = first_bin_type[subset - encoding.digits[first].place_value];
        first_bin_type[subset] = batch.first_holding(from, &contents, &load, best[subset].0);
        let found = batch.cheapest_from(
            first_bin_type[subset],
            &contents,
            &load,
            remaining_limits,
            best[subset].0,
        );
        if let Some((bin_type, cost)) = found
            && batch.may_share(&contents)
        {
            best[subset] = (cost, worthwhile.len());
            parts[first].push(SingleNodeSubset {
                subset,
                word,
                cost,
                node: worthwhile.len(),
            });
            worthwhile.push((
                subset,
                PackedBin {
                    bin_type,
                    contents: contents.clone(),
                    cost,
                },
            ));
        }
    }

    let mut nodes = Vec::new();
    let mut left = count - 1;
    let mut remaining_limits = remaining_limits.clone();
    while left > 0 {
        if !best[left].0.is_finite() {
            return None;
        }
        let (part, node) = &worthwhile[best[left].1];
        if !remaining_limits.exchange(&Vec::new(), &batch.bin_types[node.bin_type].limit_usage) {
            return None;
        }
        nodes.push(node.clone());
        left -= part;
    }
    Some(nodes)
}

/// A subset that is best packed onto a single node.
#[derive(Clone)]
struct SingleNodeSubset {
    subset: usize,
    word: u64,
    cost: f64,
    node: usize,
}

/// Encodes a subset as a mixed-radix number with one digit for each item, so that removing a part
/// is a subtraction.
///
/// A subset's *word* has the same digits in bit fields, each under a guard bit, so that one
/// subtraction compares them all.
struct SubsetEncoding {
    digits: Vec<Digit>,
    guards: u64,
}

struct Digit {
    item: usize,
    base: u32,
    place_value: usize,
    shift: u32,
}

impl SubsetEncoding {
    fn new(unpacked: &ItemCounts) -> Self {
        let mut encoding = Self {
            digits: Vec::new(),
            guards: 0,
        };
        let mut place_value = 1;
        let mut shift = 0;
        for &(item, count) in unpacked {
            encoding.digits.push(Digit {
                item,
                base: count + 1,
                place_value,
                shift,
            });
            place_value *= count as usize + 1;
            shift += count.ilog2() + 2;
            encoding.guards |= 1 << (shift - 1);
        }
        encoding
    }

    /// Writes a subset's pods to `contents`. Returns its word and the position of its first item.
    fn decode(&self, subset: usize, contents: &mut ItemCounts) -> (u64, usize) {
        let mut word = 0;
        let mut rest = subset as u32;
        let mut first = None;
        contents.clear();
        for (position, digit) in self.digits.iter().enumerate() {
            let count = rest % digit.base;
            rest /= digit.base;
            if count > 0 {
                word |= u64::from(count) << digit.shift;
                contents.push((digit.item, count));
                first.get_or_insert(position);
            }
        }
        (word, first.unwrap_or(0))
    }

    /// Returns whether the subset with the word `part` is contained in that with the word `all`.
    fn is_within(&self, part: u64, all: u64) -> bool {
        ((all | self.guards) - part) & self.guards == self.guards
    }
}
