//! Gives small numbers to values that repeat.

use std::hash::Hash;
use std::ops::Index;

use rustc_hash::FxHashMap;

/// Numbers distinct values from 0 in the order in which they are first seen, so the numbers do not
/// depend on hashing.
pub struct Numbering<T> {
    values: Vec<T>,
    numbers: FxHashMap<T, usize>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            numbers: FxHashMap::default(),
        }
    }
}

impl<T: Hash + Eq + Clone> Numbering<T> {
    pub fn intern(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }

    pub fn find(&self, value: &T) -> Option<usize> {
        self.numbers.get(value).copied()
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }
}

impl<T> Index<usize> for Numbering<T> {
    type Output = T;

    fn index(&self, number: usize) -> &T {
        &self.values[number]
    }
}
