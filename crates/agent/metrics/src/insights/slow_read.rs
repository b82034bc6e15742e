//! Reads from a server that may be slow, without making a report late.

use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout_at};

/// A read that is repeated for each report. One that takes too long goes on in the background, and
/// its answer serves the next report.
pub struct SlowRead<T>(Option<JoinHandle<T>>);

impl<T> Default for SlowRead<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: 'static> SlowRead<T> {
    /// Starts `read`, unless the last one is still running. Returns the newest answer that has come
    /// since the last call, waiting until `deadline` if there is one.
    pub async fn next(
        &mut self,
        read: impl Future<Output = T> + 'static,
        deadline: Option<Instant>,
    ) -> Option<T> {
        let mut answer = None;
        if let Some(finished) = self.0.take_if(|running| running.is_finished()) {
            answer = finished.await.ok();
        }
        let running = self.0.get_or_insert_with(|| spawn_local(read));
        let outcome = match deadline {
            Some(deadline) => timeout_at(deadline, running).await,
            None => Ok(running.await),
        };
        if let Ok(fresh) = outcome {
            self.0 = None;
            answer = fresh.ok().or(answer);
        }
        answer
    }
}

/// Returns until when a report waits for servers. With `--once` there is no later report, so it
/// waits for as long as they take.
pub fn deadline(interval: Duration, once: bool) -> Option<Instant> {
    const PATIENCE: Duration = Duration::from_secs(2);
    (!once).then(|| Instant::now() + PATIENCE.min(interval / 2))
}
