//! What all logs on disk share, so that no number of them exhausts the process: descriptors, gzip
//! readers and the listings of large folders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

use super::folders::FolderCache;

/// Half of the process's descriptors, but at most this many, are left for connections, the journal
/// and the state folder.
const RESERVED_DESCRIPTORS: u64 = 4096;
/// This many logs may keep a gzip reader between their reads. Each takes up to 400 KiB.
const GZIP_READERS: usize = 8;
/// A log that gets no further for this long gives up its gzip reader, so that one whose group is
/// refused holds up no other.
const GZIP_STALL: Duration = Duration::from_secs(5);

/// The limits that all logs on disk share. Clones count against the same limits.
#[derive(Clone)]
pub struct FilePool {
    descriptors: Arc<Semaphore>,
    scarce_below: usize,
    gzip_readers: Arc<Semaphore>,
    pub(super) folders: Arc<FolderCache>,
}

impl Default for FilePool {
    /// Returns a pool that fits the process's limit on open files.
    fn default() -> Self {
        let limit = descriptor_limit();
        let for_logs = limit - RESERVED_DESCRIPTORS.min(limit / 2);
        Self::with_descriptors(usize::try_from(for_logs).unwrap_or(usize::MAX))
    }
}

impl FilePool {
    /// Returns a pool that keeps at most `count` files open between reads.
    pub fn with_descriptors(count: usize) -> Self {
        Self {
            descriptors: Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS))),
            scarce_below: count.div_ceil(8),
            gzip_readers: Arc::new(Semaphore::new(GZIP_READERS)),
            folders: Arc::default(),
        }
    }

    /// Returns the right to keep one file open, if any is left.
    pub(super) fn descriptor(&self) -> Option<OwnedSemaphorePermit> {
        self.descriptors.clone().try_acquire_owned().ok()
    }

    /// Says whether idle files should be closed to make room for busy ones.
    pub(super) fn descriptors_are_scarce(&self) -> bool {
        self.descriptors.available_permits() < self.scarce_below
    }
}

#[cfg(unix)]
fn descriptor_limit() -> u64 {
    use nix::sys::resource::{Resource, getrlimit};
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}

/// Windows allows a process this many handles.
#[cfg(windows)]
fn descriptor_limit() -> u64 {
    1 << 24
}

/// One log's place in the queue for a gzip reader. A gzip file can be read only from its top, so
/// without a reader that is kept, its cost would grow with the square of its length.
#[derive(Default)]
pub(super) enum GzipTurn {
    #[default]
    Unwanted,
    Waiting(BoxFuture<'static, Result<OwnedSemaphorePermit, AcquireError>>),
    Held {
        _permit: OwnedSemaphorePermit,
        /// When the log last got further, or `None` if that was since the last poll.
        progressed: Option<Instant>,
    },
}

impl GzipTurn {
    /// Joins the queue, or sees whether the turn has come. Turns are given in the order of asking.
    pub fn request(&mut self, pool: &FilePool) {
        if matches!(self, Self::Unwanted) {
            *self = Self::Waiting(pool.gzip_readers.clone().acquire_owned().boxed());
        }
        if let Self::Waiting(permit) = self
            && let Some(permit) = permit.now_or_never()
        {
            *self = Self::Held {
                _permit: permit.expect("the semaphore is never closed"),
                progressed: None,
            };
        }
    }

    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held { .. })
    }

    pub fn note_progress(&mut self) {
        if let Self::Held { progressed, .. } = self {
            *progressed = None;
        }
    }

    pub fn has_stalled(&mut self, now: Instant) -> bool {
        match self {
            Self::Held { progressed, .. } => now - *progressed.get_or_insert(now) > GZIP_STALL,
            _ => false,
        }
    }
}
