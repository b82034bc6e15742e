//! The records of one kind in the order of their keys, so that a reader can release the lock and go
//! on where it was.

use std::ops::Bound;

use joiner_k8s_client::Store;

use crate::interner::InternedStr;

/// A reader visits this many records each time that it holds the lock.
const PAGE: usize = 200;

/// The records of one kind. They are boxed, because the nodes of a B-tree are often half empty.
pub type RecordStore<T> = Store<Box<T>, ObjectKey>;

/// An object's namespace and name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectKey {
    /// This is empty for a cluster-scoped kind.
    pub namespace: InternedStr,
    pub name: InternedStr,
}

impl ObjectKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }
}

/// Visits the next records after `cursor` and moves it on. It is `None` before the first page and
/// after the last.
pub fn visit_page<T>(
    table: &RecordStore<T>,
    cursor: &mut Option<ObjectKey>,
    mut visit: impl FnMut(&ObjectKey, &T),
) {
    let records = table.iter_from(cursor.as_ref().map_or(Bound::Unbounded, Bound::Excluded));
    *cursor = records
        .inspect(|(key, record)| visit(key, record))
        .nth(PAGE - 1)
        .map(|(key, _)| key.clone());
}
