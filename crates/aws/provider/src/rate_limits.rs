//! Client-side rate limits, which keep each AWS action below the rate at which it would be
//! throttled.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use backon::ExponentialBuilder;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::lock;

/// Requests bunch up on their way, so a part of each bucket is left unused.
const BURST_SHARE: f64 = 0.8;
/// EC2 also limits the instances that are launched, however few calls ask for them. These are the
/// size of that bucket and its refill per second.
const INSTANCE_BUCKET: (f64, f64) = (1000.0, 2.0);

/// One token bucket for each AWS action.
pub(crate) struct RateLimits {
    factor: f64,
    /// The async mutex makes waiters take turns in the order that they came.
    by_action: Mutex<HashMap<&'static str, Arc<tokio::sync::Mutex<DefaultDirectRateLimiter>>>>,
    /// How much of the instance bucket was in use at a time. Unlike the others, this bucket takes
    /// back what a fleet did not launch.
    instances: Mutex<(f64, Instant)>,
}

impl RateLimits {
    pub fn new(factor: f64) -> Self {
        Self {
            factor,
            by_action: Mutex::default(),
            instances: Mutex::new((0.0, Instant::now())),
        }
    }

    pub async fn wait(&self, action: &'static str) {
        let new = || Arc::new(RateLimiter::direct(self.quota(action)).into());
        let limiter = Arc::clone(lock(&self.by_action).entry(action).or_insert_with(new));
        limiter.lock().await.until_ready().await;
    }

    /// Waits until EC2 would launch this many more instances.
    pub async fn wait_for_instances(&self, count: usize) {
        let (size, refill) = INSTANCE_BUCKET;
        let excess = self.use_instances(count as f64) - size * self.factor;
        if let Ok(wait) = Duration::try_from_secs_f64(excess / (refill * self.factor)) {
            tokio::time::sleep(wait).await;
        }
    }

    pub fn give_back_instances(&self, count: usize) {
        self.use_instances(-(count as f64));
    }

    fn use_instances(&self, count: f64) -> f64 {
        let (used, since) = &mut *lock(&self.instances);
        let elapsed = std::mem::replace(since, Instant::now()).elapsed();
        let refilled = elapsed.as_secs_f64() * INSTANCE_BUCKET.1 * self.factor;
        *used = ((*used - refilled).max(0.0) + count).max(0.0);
        *used
    }

    /// Allows four retries. The first comes once a slow bucket has refilled by one, and each later
    /// one waits twice as long.
    pub fn backoff(&self) -> ExponentialBuilder {
        let first = Duration::try_from_secs_f64(0.2 / self.factor).unwrap_or_default();
        ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_times(4)
            .with_jitter()
    }

    fn quota(&self, action: &str) -> Quota {
        let (size, refill) = bucket(action);
        let burst =
            NonZeroU32::new((size * self.factor * BURST_SHARE) as u32).unwrap_or(NonZeroU32::MIN);
        let period = Duration::try_from_secs_f64(1.0 / (refill * self.factor)).ok();
        period
            .and_then(Quota::with_period)
            .unwrap_or(Quota::per_second(burst))
            .allow_burst(burst)
    }
}

/// Returns an action's bucket size and refill per second, from "Request throttling for the Amazon
/// EC2 API" in the EC2 Developer Guide. Actions of other services are held to EC2's defaults.
fn bucket(action: &str) -> (f64, f64) {
    match action {
        "ec2:RunInstances" => (5.0, 2.0),
        "ec2:CreateTags" => (100.0, 10.0),
        "ec2:TerminateInstances" => (100.0, 5.0),
        "pricing:GetProducts" => (10.0, 5.0),
        _ if [":Describe", ":Get", ":List"]
            .iter()
            .any(|verb| action.contains(verb)) =>
        {
            (100.0, 20.0)
        }
        _ => (50.0, 5.0),
    }
}
