//! One copy of each value that many objects have in common.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

pub type Name = Arc<str>;

pub struct Interner<T: ?Sized>(HashSet<Arc<T>>);

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: ?Sized + Hash + Eq> Interner<T> {
    pub fn get(&mut self, value: impl std::borrow::Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        self.0.get(value.borrow()).cloned().unwrap_or_else(|| {
            let shared = value.into();
            self.0.insert(shared.clone());
            shared
        })
    }

    /// Forgets the values that nothing else holds.
    pub fn sweep(&mut self) {
        self.0.retain(|value| Arc::strong_count(value) > 1);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
