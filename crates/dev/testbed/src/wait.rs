//! Waits for a state to be reached, and limits how many heavy tests run at once.

use std::fs::File;
use std::time::{Duration, Instant};

/// How long a test waits. It is long enough for a machine that is many times oversubscribed, and
/// only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(250);
const SLOTS: usize = 2;

/// Polls until `probe` gives a value. Panics after [`PATIENCE`].
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    eventually_within(PATIENCE, what, probe)
}

#[track_caller]
pub fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut probe: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        std::thread::sleep(POLL);
    }
}

/// Polls until `holds`. Panics after [`PATIENCE`].
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// Polls as [`eventually`] does, for tests on an async runtime.
pub async fn eventually_async<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// The right to run a heavy test. Two exist across all threads and processes, as locks on files.
pub struct HeavyTestPermit {
    _lock: File,
}

impl HeavyTestPermit {
    /// Waits until one is free. A test takes at most one, and a [`crate::ControlPlane`] takes its
    /// own.
    pub fn take() -> Self {
        let folder = crate::folder();
        eventually_within(Duration::MAX, "a permit", || {
            (0..SLOTS).find_map(|slot| {
                let lock = File::create(folder.join(format!("turn-{slot}.lock")))
                    .expect("the lock file opens");
                lock.try_lock().is_ok().then_some(Self { _lock: lock })
            })
        })
    }
}
