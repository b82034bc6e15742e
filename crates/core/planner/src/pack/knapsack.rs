//! The most valuable mix for one node, where some articles come only in whole numbers.

use itertools::Itertools;

use super::simplex::{Article, dot, fractional_knapsack};

const SEARCH_STEPS: u32 = 300;
/// Sizes are rounded quotients, so an exact fit may miss by this.
pub const HAIR: f64 = 1e-9;

/// No mix is worth more than this, whatever `worth` says of the dimensions.
pub fn ceiling(articles: &[Article], room: &[f64], worth: &[f64]) -> f64 {
    dot(worth, room) + articles.iter().map(|article| premium(article, worth) * article.most).sum::<f64>()
}

fn premium(article: &Article, worth: &[f64]) -> f64 {
    (article.value - dot(worth, article.size)).max(0.0)
}

fn value(articles: &[Article], amounts: &[f64]) -> f64 {
    articles.iter().zip(amounts).map(|(article, amount)| article.value * amount).sum()
}

/// Makes a fractional solution whole where it has to be. Only mixes worth more than `to_beat` are looked for.
pub fn make_whole(
    articles: &[Article],
    whole: &[bool],
    room: &[f64],
    relaxed: (Vec<f64>, &[f64]),
    to_beat: f64,
) -> Vec<f64> {
    let (amounts, worth) = relaxed;
    if amounts.iter().zip(whole).all(|(amount, whole)| !whole || amount.fract() == 0.0) {
        return amounts;
    }
    let rounded = amounts.iter().zip(whole).map(|(amount, whole)| if *whole { (amount + HAIR).floor() } else { 0.0 });
    let rounded = with_fluids(articles, whole, room, rounded.collect());
    let density = |at: &usize| articles[*at].value / dot(worth, articles[*at].size).max(f64::MIN_POSITIVE);
    let order = (0..articles.len()).filter(|at| whole[*at]).sorted_by(|a, b| density(b).total_cmp(&density(a)));
    let mut search = Search::new(articles, order.collect(), worth, room, to_beat.max(value(articles, &rounded)));
    search.visit(0, 0.0);
    search.best.map_or(rounded, |amounts| with_fluids(articles, whole, room, amounts))
}

/// Fills what the whole articles leave with the others.
fn with_fluids(articles: &[Article], whole: &[bool], room: &[f64], mut amounts: Vec<f64>) -> Vec<f64> {
    if whole.iter().all(|whole| *whole) {
        return amounts;
    }
    let used =
        |at: usize| articles.iter().zip(&amounts).map(|(article, amount)| article.size[at] * amount).sum::<f64>();
    let left = room.iter().enumerate().map(|(at, room)| (room - used(at)).max(0.0)).collect_vec();
    let fluids = articles
        .iter()
        .zip(whole)
        .map(|(article, whole)| Article { most: if *whole { 0.0 } else { article.most }, ..*article });
    let (poured, _) = fractional_knapsack(&fluids.collect_vec(), &left);
    amounts.iter_mut().zip(poured).for_each(|(amount, poured)| *amount += poured);
    amounts
}

/// Depth first, densest article first, cut off by the fractional solution's prices.
struct Search<'s> {
    articles: &'s [Article<'s>],
    order: Vec<usize>,
    worth: &'s [f64],
    /// By depth: what the articles from there on can earn beyond the worth of their room.
    premiums: Vec<f64>,
    room: Vec<f64>,
    amounts: Vec<f64>,
    best: Option<Vec<f64>>,
    best_value: f64,
    steps: u32,
}

impl<'s> Search<'s> {
    fn new(articles: &'s [Article<'s>], order: Vec<usize>, worth: &'s [f64], room: &[f64], best_value: f64) -> Self {
        let mut premiums = vec![0.0; order.len() + 1];
        for (depth, at) in order.iter().enumerate().rev() {
            premiums[depth] = premiums[depth + 1] + premium(&articles[*at], worth) * articles[*at].most;
        }
        let amounts = vec![0.0; articles.len()];
        Self { articles, order, worth, premiums, room: room.to_vec(), amounts, best: None, best_value, steps: 0 }
    }

    fn visit(&mut self, from: usize, value: f64) {
        if value > self.best_value * (1.0 + 1e-6) {
            self.best = Some(self.amounts.clone());
            self.best_value = value;
        }
        let room_worth = dot(self.worth, &self.room);
        for depth in from..self.order.len() {
            if self.steps >= SEARCH_STEPS || value + room_worth + self.premiums[depth] <= self.best_value {
                return;
            }
            let at = self.order[depth];
            let article = self.articles[self.order[depth]];
            if article.size.iter().zip(&self.room).any(|(size, room)| *size > room + HAIR) {
                continue;
            }
            let each = article.size.iter().zip(&self.room).filter(|(size, _)| **size > 0.0);
            let most = each.map(|(size, room)| (room + HAIR) / size).fold(article.most, f64::min) as u32;
            let gain = article.value - dot(self.worth, article.size);
            for count in (1..=most).rev().map(f64::from) {
                if self.steps < SEARCH_STEPS
                    && value + room_worth + gain * count + self.premiums[depth + 1] > self.best_value
                {
                    self.steps += 1;
                    self.set(at, count);
                    self.visit(depth + 1, value + article.value * count);
                    self.set(at, 0.0);
                }
            }
        }
    }

    fn set(&mut self, at: usize, count: f64) {
        let added = count - std::mem::replace(&mut self.amounts[at], count);
        self.room.iter_mut().zip(self.articles[at].size).for_each(|(room, size)| *room -= size * added);
    }
}
