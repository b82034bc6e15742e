//! Lets the replicas of a workload share one spec and one owner.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

const FIRST_SWEEP: usize = 1024;

/// A set of shared values, which forgets those that nobody else holds.
#[derive(Debug, Default)]
pub struct Interner<T> {
    known: HashSet<Arc<T>>,
    in_use_at_last_sweep: usize,
}

impl<T: Eq + Hash> Interner<T> {
    pub fn share(&mut self, value: T) -> Arc<T> {
        if let Some(shared) = self.known.get(&value) {
            return Arc::clone(shared);
        }
        // Sweeping at each doubling keeps memory within twice what is in use, at a constant cost
        // for each value.
        if self.known.len() >= FIRST_SWEEP.max(2 * self.in_use_at_last_sweep) {
            self.known.retain(|shared| Arc::strong_count(shared) > 1);
            self.in_use_at_last_sweep = self.known.len();
        }
        let shared = Arc::new(value);
        self.known.insert(Arc::clone(&shared));
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forgets_only_what_nobody_holds() {
        let mut interner = Interner::default();
        let held = interner.share(0);
        for number in 1..100_000 {
            interner.share(number);
        }
        assert!(interner.known.len() <= FIRST_SWEEP);
        assert!(Arc::ptr_eq(&held, &interner.share(0)));
    }
}
