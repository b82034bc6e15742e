//! What all logs on disk share.

use std::sync::Arc;

/// Each gzip reader that is kept holds a clone of this, so the number of clones counts them.
#[derive(Clone, Default)]
pub struct FilePool(pub(super) Arc<()>);
