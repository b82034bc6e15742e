//! Keeps one copy of each value that many objects have in common.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

/// A string that is shared with every record that has the same one.
pub type InternedStr = Arc<str>;

/// A set of shared values, which hands out the copy that it already has.
pub struct Interner<T: ?Sized>(HashSet<Arc<T>>);

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: ?Sized + Hash + Eq> Interner<T> {
    pub fn get(&mut self, value: impl std::borrow::Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        self.0.get(value.borrow()).cloned().unwrap_or_else(|| {
            let interned = value.into();
            self.0.insert(interned.clone());
            interned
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
