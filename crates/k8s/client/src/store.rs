//! Keeps the objects of one watch, and drops those that a relist shows to be gone.
//!
//! A watch that falls behind lists everything again, and is never told what was deleted in between.
//! So each entry carries the number of the list that it was last seen in. When a list ends, entries
//! with an older number are gone. A relist thus needs no second copy of the objects, and readers
//! see the old ones until it ends.

use std::collections::BTreeMap;
use std::ops::Bound;

use joiner_apimachinery::json::{self, NamespacedName};
use serde_json::Value;

use crate::Change;

/// The records of one kind of object, in the order of their keys. It does the job of client-go's
/// `cache.Store`.
#[derive(Debug, Clone)]
pub struct Store<T, K = NamespacedName> {
    /// Each record has the number of the list that it was last seen in or after.
    entries: BTreeMap<K, (u32, T)>,
    list_number: u32,
    is_listing: bool,
    has_synced: bool,
}

impl<T, K> Default for Store<T, K> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            list_number: 0,
            is_listing: false,
            has_synced: false,
        }
    }
}

impl<T, K: Ord> FromIterator<(K, T)> for Store<T, K> {
    /// Builds a store from one complete list.
    fn from_iter<I: IntoIterator<Item = (K, T)>>(records: I) -> Self {
        let entries = records
            .into_iter()
            .map(|(key, record)| (key, (0, record)))
            .collect();
        Self {
            entries,
            has_synced: true,
            ..Self::default()
        }
    }
}

impl<T, K: Ord> Store<T, K> {
    pub fn get(&self, key: &K) -> Option<&T> {
        self.entries.get(key).map(|(_, record)| record)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&K, &T)> + Clone {
        self.entries.iter().map(|(key, (_, record))| (key, record))
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        self.entries.values().map(|(_, record)| record)
    }

    /// Iterates from a key on, so that a reader can release a lock and go on where it stopped.
    pub fn iter_from<'a>(
        &'a self,
        start: Bound<&K>,
    ) -> impl Iterator<Item = (&'a K, &'a T)> + use<'a, T, K> {
        self.entries
            .range::<K, _>((start, Bound::Unbounded))
            .map(|(key, (_, record))| (key, record))
    }

    /// Says whether a list has ever been completed.
    pub fn has_synced(&self) -> bool {
        self.has_synced
    }

    /// Says whether a list has started and not ended, so that some records may be of objects that
    /// are gone.
    pub fn is_listing(&self) -> bool {
        self.is_listing
    }

    /// Stores a record, and returns the one that it replaces.
    pub fn insert(&mut self, key: K, record: T) -> Option<T> {
        self.entries
            .insert(key, (self.list_number, record))
            .map(|(_, old)| old)
    }

    /// Counts a record as seen in the current list, and lends it to be updated in place.
    pub fn refresh(&mut self, key: &K) -> Option<&mut T> {
        let (seen_in, record) = self.entries.get_mut(key)?;
        *seen_in = self.list_number;
        Some(record)
    }

    pub fn remove(&mut self, key: &K) -> Option<T> {
        self.entries.remove(key).map(|(_, record)| record)
    }

    /// Handles [`Change::ListStarted`].
    pub fn start_list(&mut self) {
        self.list_number = self.list_number.wrapping_add(1);
        self.is_listing = true;
    }

    /// Handles [`Change::ListDone`]: removes and returns the records that the list did not have.
    pub fn finish_list(&mut self) -> Vec<(K, T)> {
        self.is_listing = false;
        self.has_synced = true;
        let gone = self
            .entries
            .extract_if(.., |_, (seen_in, _)| *seen_in != self.list_number);
        gone.map(|(key, (_, record))| (key, record)).collect()
    }
}

impl<T> Store<T> {
    /// Follows one change of a watch, and returns the records of the objects that it shows to be
    /// gone. `reduce` makes the record of an object.
    pub fn apply(
        &mut self,
        change: Change,
        reduce: impl FnOnce(Value) -> T,
    ) -> Vec<(NamespacedName, T)> {
        match change {
            Change::ListStarted => self.start_list(),
            Change::ListDone => return self.finish_list(),
            Change::Applied(object) => {
                self.insert(json::namespaced_name(&object), reduce(object));
            }
            Change::Deleted(object) => {
                let key = json::namespaced_name(&object);
                return Vec::from_iter(self.remove(&key).map(|record| (key, record)));
            }
            Change::Failed(_) => {}
        }
        Vec::new()
    }

    /// Iterates over the names and records of one namespace.
    pub fn in_namespace<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a T)> {
        self.iter_from(Bound::Included(&(namespace.to_owned(), String::new())))
            .take_while(move |((own, _), _)| own == namespace)
            .map(|((_, name), record)| (name.as_str(), record))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(namespace: &str, name: &str) -> Value {
        json!({"metadata": {"namespace": namespace, "name": name}})
    }

    /// Returns the names of the objects that are gone.
    fn follow(store: &mut Store<()>, changes: impl IntoIterator<Item = Change>) -> Vec<String> {
        changes
            .into_iter()
            .flat_map(|change| store.apply(change, drop))
            .map(|((_, name), ())| name)
            .collect()
    }

    #[test]
    fn a_relist_removes_what_it_lacks_only_when_it_ends() {
        let applied = |name| Change::Applied(object("", name));
        let mut store = Store::default();
        follow(
            &mut store,
            [Change::ListStarted, applied("a"), applied("b")],
        );
        assert!(store.is_listing() && !store.has_synced());
        follow(&mut store, [Change::ListDone, applied("c"), applied("d")]);
        assert_eq!(
            follow(&mut store, [Change::Deleted(object("", "d"))]),
            ["d"]
        );

        // A list that fails starts over, and what only the failed list had does not count.
        follow(
            &mut store,
            [
                Change::ListStarted,
                applied("a"),
                Change::ListStarted,
                applied("b"),
            ],
        );
        assert!(store.len() == 3 && store.has_synced());
        assert_eq!(follow(&mut store, [Change::ListDone]), ["a", "c"]);
        assert!(store.len() == 1 && !store.is_listing());
    }

    #[test]
    fn a_namespace_has_only_its_own_objects() {
        let mut store = Store::default();
        let objects = [("a", "1"), ("b", "2"), ("b", "3"), ("bb", "4")];
        follow(
            &mut store,
            objects.map(|(namespace, name)| Change::Applied(object(namespace, name))),
        );
        assert_eq!(
            Vec::from_iter(store.in_namespace("b").map(|(name, ())| name)),
            ["2", "3"]
        );
    }
}
