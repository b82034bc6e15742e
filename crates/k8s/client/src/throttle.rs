//! Limits the rate of calls to the API server, and lets urgent calls go first.

use std::num::NonZeroU32;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

/// The most calls that may be in flight, since each takes a connection of its own.
const IN_FLIGHT: usize = 32;

/// A client-side rate limiter with two priorities.
pub struct Throttle {
    rate: DefaultDirectRateLimiter,
    in_flight: Semaphore,
    /// Both locks are fair. Ordinary calls queue at `outer` first, so an urgent call has at most
    /// one of them before it at `inner`.
    outer: Mutex<()>,
    inner: Mutex<()>,
}

impl Throttle {
    pub fn new(per_second: NonZeroU32, burst: NonZeroU32) -> Self {
        Self {
            rate: RateLimiter::direct(Quota::per_second(per_second).allow_burst(burst)),
            in_flight: Semaphore::new(IN_FLIGHT),
            outer: Mutex::new(()),
            inner: Mutex::new(()),
        }
    }

    /// Waits for a call's turn. The caller keeps the permit until the call is answered.
    pub async fn admit(&self, urgent: bool) -> SemaphorePermit<'_> {
        let _outer = if urgent {
            None
        } else {
            Some(self.outer.lock().await)
        };
        let _inner = self.inner.lock().await;
        let permit = self
            .in_flight
            .acquire()
            .await
            .expect("the semaphore is never closed");
        self.rate.until_ready().await;
        permit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn urgent_calls_pass_those_that_wait() {
        let throttle = Throttle::new(1_000.try_into().unwrap(), 1_000.try_into().unwrap());
        let busy = throttle
            .in_flight
            .acquire_many(IN_FLIGHT as u32)
            .await
            .unwrap();
        let order = std::sync::Mutex::new(Vec::new());
        let call = async |name: char| {
            let _permit = throttle.admit(name.is_uppercase()).await;
            order.lock().unwrap().push(name);
        };
        let calls = futures::future::join_all("abcXY".chars().map(&call));
        futures::join!(calls, async { drop(busy) });
        assert_eq!(String::from_iter(order.into_inner().unwrap()), "aXYbc");
    }
}
