//! The objects of one kind, in order, so that a reader can let go of the lock and go on where it was.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::interner::Name;

/// How many rows are read under one hold of the lock.
const PAGE: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Empty for a kind that has none.
    pub namespace: Name,
    pub name: Name,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

pub struct Table<T> {
    /// Each with the number of the listing that it was last seen in or after.
    rows: BTreeMap<Key, (u32, Box<T>)>,
    listing: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), listing: 0 }
    }
}

impl<T> Table<T> {
    pub fn get(&self, key: &Key) -> Option<&T> {
        self.rows.get(key).map(|(_, row)| &**row)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Key, &T)> {
        self.rows.iter().map(|(key, (_, row))| (key, &**row))
    }

    pub fn from(&self, start: Bound<&Key>) -> impl Iterator<Item = (&Key, &T)> + use<'_, T> {
        self.rows.range::<Key, _>((start, Bound::Unbounded)).map(|(key, (_, row))| (key, &**row))
    }

    /// Visits the next rows after `cursor` and moves it on. It is `None` before the first page and after the last.
    pub fn page(&self, cursor: &mut Option<Key>, mut visit: impl FnMut(&Key, &T)) {
        let rows = self.from(cursor.as_ref().map_or(Bound::Unbounded, Bound::Excluded));
        *cursor = rows.inspect(|(key, row)| visit(key, row)).nth(PAGE - 1).map(|(key, _)| key.clone());
    }

    pub fn insert(&mut self, key: Key, row: T) {
        self.rows.insert(key, (self.listing, Box::new(row)));
    }

    /// Counts the row as listed.
    pub fn renew(&mut self, key: &Key) -> Option<&mut T> {
        let (listing, row) = self.rows.get_mut(key)?;
        *listing = self.listing;
        Some(row)
    }

    pub fn remove(&mut self, key: &Key) -> Option<T> {
        self.rows.remove(key).map(|(_, row)| *row)
    }

    pub fn start_listing(&mut self) {
        self.listing = self.listing.wrapping_add(1);
    }

    /// The rows that the listing has not named.
    pub fn unlisted(&self) -> Vec<Key> {
        self.rows.iter().filter(|(_, (listing, _))| *listing != self.listing).map(|(key, _)| key.clone()).collect()
    }
}
