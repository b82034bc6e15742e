//! The knapsack of the pricing problem: the most valuable pattern for one node, where some items
//! come only in whole numbers.

use itertools::Itertools;

use super::simplex::{KnapsackItem, dot, fractional_knapsack};

const SEARCH_STEPS: u32 = 300;
/// Sizes are rounded quotients, so an exact fit may miss by this much.
pub const EPSILON: f64 = 1e-9;

/// Returns an upper bound on the value of any pattern. It is valid for any resource prices that are
/// not negative.
pub fn ceiling(items: &[KnapsackItem], room: &[f64], resource_prices: &[f64]) -> f64 {
    dot(resource_prices, room)
        + items
            .iter()
            .map(|item| premium(item, resource_prices) * item.most)
            .sum::<f64>()
}

fn premium(item: &KnapsackItem, resource_prices: &[f64]) -> f64 {
    (item.value - dot(resource_prices, item.size)).max(0.0)
}

fn value(items: &[KnapsackItem], amounts: &[f64]) -> f64 {
    items
        .iter()
        .zip(amounts)
        .map(|(item, amount)| item.value * amount)
        .sum()
}

/// Turns a fractional solution into one that is integral where `whole` says so. The search looks
/// only for patterns worth more than `to_beat`.
pub fn make_whole(
    items: &[KnapsackItem],
    whole: &[bool],
    room: &[f64],
    relaxed: (Vec<f64>, &[f64]),
    to_beat: f64,
) -> Vec<f64> {
    let (amounts, resource_prices) = relaxed;
    if amounts
        .iter()
        .zip(whole)
        .all(|(amount, whole)| !whole || amount.fract() == 0.0)
    {
        return amounts;
    }
    let rounded = amounts.iter().zip(whole).map(|(amount, whole)| {
        if *whole {
            (amount + EPSILON).floor()
        } else {
            0.0
        }
    });
    let rounded = with_fractional(items, whole, room, rounded.collect());
    let density = |at: &usize| {
        items[*at].value / dot(resource_prices, items[*at].size).max(f64::MIN_POSITIVE)
    };
    let order = (0..items.len())
        .filter(|at| whole[*at])
        .sorted_by(|a, b| density(b).total_cmp(&density(a)));
    let mut search = BranchAndBound::new(
        items,
        order.collect(),
        resource_prices,
        room,
        to_beat.max(value(items, &rounded)),
    );
    search.visit(0, 0.0);
    search.best.map_or(rounded, |amounts| {
        with_fractional(items, whole, room, amounts)
    })
}

/// Fills the room that the whole items leave with the fractional ones.
fn with_fractional(
    items: &[KnapsackItem],
    whole: &[bool],
    room: &[f64],
    mut amounts: Vec<f64>,
) -> Vec<f64> {
    if whole.iter().all(|whole| *whole) {
        return amounts;
    }
    let used = |at: usize| {
        items
            .iter()
            .zip(&amounts)
            .map(|(item, amount)| item.size[at] * amount)
            .sum::<f64>()
    };
    let left = room
        .iter()
        .enumerate()
        .map(|(at, room)| (room - used(at)).max(0.0))
        .collect_vec();
    let fractional_items = items.iter().zip(whole).map(|(item, whole)| KnapsackItem {
        most: if *whole { 0.0 } else { item.most },
        ..*item
    });
    let (added, _) = fractional_knapsack(&fractional_items.collect_vec(), &left);
    amounts
        .iter_mut()
        .zip(added)
        .for_each(|(amount, added)| *amount += added);
    amounts
}

/// A depth-first branch and bound that takes the densest item first, and prunes by the resource
/// prices of the fractional solution.
struct BranchAndBound<'s> {
    items: &'s [KnapsackItem<'s>],
    order: Vec<usize>,
    resource_prices: &'s [f64],
    /// For each depth, what the items from there on can earn beyond the value of their room.
    premiums: Vec<f64>,
    room: Vec<f64>,
    amounts: Vec<f64>,
    best: Option<Vec<f64>>,
    best_value: f64,
    steps: u32,
}

impl<'s> BranchAndBound<'s> {
    fn new(
        items: &'s [KnapsackItem<'s>],
        order: Vec<usize>,
        resource_prices: &'s [f64],
        room: &[f64],
        best_value: f64,
    ) -> Self {
        let mut premiums = vec![0.0; order.len() + 1];
        for (depth, at) in order.iter().enumerate().rev() {
            premiums[depth] =
                premiums[depth + 1] + premium(&items[*at], resource_prices) * items[*at].most;
        }
        let amounts = vec![0.0; items.len()];
        Self {
            items,
            order,
            resource_prices,
            premiums,
            room: room.to_vec(),
            amounts,
            best: None,
            best_value,
            steps: 0,
        }
    }

    fn visit(&mut self, from: usize, value: f64) {
        if value > self.best_value * (1.0 + 1e-6) {
            self.best = Some(self.amounts.clone());
            self.best_value = value;
        }
        let room_value = dot(self.resource_prices, &self.room);
        for depth in from..self.order.len() {
            if self.steps >= SEARCH_STEPS
                || value + room_value + self.premiums[depth] <= self.best_value
            {
                return;
            }
            let at = self.order[depth];
            let item = self.items[at];
            if item
                .size
                .iter()
                .zip(&self.room)
                .any(|(size, room)| *size > room + EPSILON)
            {
                continue;
            }
            let each = item
                .size
                .iter()
                .zip(&self.room)
                .filter(|(size, _)| **size > 0.0);
            let most = each
                .map(|(size, room)| (room + EPSILON) / size)
                .fold(item.most, f64::min) as u32;
            let gain = item.value - dot(self.resource_prices, item.size);
            for count in (1..=most).rev().map(f64::from) {
                if self.steps < SEARCH_STEPS
                    && value + room_value + gain * count + self.premiums[depth + 1]
                        > self.best_value
                {
                    self.steps += 1;
                    self.set(at, count);
                    self.visit(depth + 1, value + item.value * count);
                    self.set(at, 0.0);
                }
            }
        }
    }

    fn set(&mut self, at: usize, count: f64) {
        let added = count - std::mem::replace(&mut self.amounts[at], count);
        self.room
            .iter_mut()
            .zip(self.items[at].size)
            .for_each(|(room, size)| *room -= size * added);
    }
}
