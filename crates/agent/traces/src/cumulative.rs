//! Turns cumulative values into deltas, because CloudWatch sums the values that it gets.

use std::hash::{BuildHasher, Hash};
use std::num::NonZeroUsize;
use std::sync::Mutex;

use joiner_agent_base::emf::MetricValue;
use joiner_agent_base::sync::lock;
use lru::LruCache;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

/// Of a histogram with more buckets than this, only the count and the sum are remembered.
const MAX_BUCKETS: usize = 32;

/// The last value of each cumulative series, for a bounded number of series.
pub struct CumulativeTotals(Mutex<LruCache<u64, Total>>);

/// A counter has only a `count`.
struct Total {
    count: f64,
    sum: f64,
    buckets: Option<Box<[(f64, f64)]>>,
}

impl Total {
    fn of(value: &MetricValue) -> Self {
        let (count, sum, buckets) = match value {
            MetricValue::Number(count) => (*count, 0.0, None),
            MetricValue::Statistics { count, sum, .. } => (*count, *sum, None),
            MetricValue::Distribution { buckets, sum, .. } => (
                buckets.iter().map(|(_, count)| count).sum(),
                *sum,
                (buckets.len() <= MAX_BUCKETS).then(|| buckets[..].into()),
            ),
        };
        Self {
            count,
            sum,
            buckets,
        }
    }
}

impl CumulativeTotals {
    pub fn new(series: NonZeroUsize) -> Self {
        Self(Mutex::new(LruCache::sparse(series)))
    }

    /// Returns what a series has gained. Its first value gives nothing, and so does a histogram
    /// without new samples. One that has fallen was reset, and counts whole.
    pub fn delta(&self, series: impl Hash, value: MetricValue) -> Option<MetricValue> {
        let total = Total::of(&value);
        let (count, sum) = (total.count, total.sum);
        let last = lock(&self.0).put(Xxh3DefaultBuilder.hash_one(series), total)?;
        if count < last.count {
            return Some(value);
        }
        let (count, sum) = (count - last.count, sum - last.sum);
        let buckets = match value {
            MetricValue::Number(_) => return Some(MetricValue::Number(count)),
            _ if count == 0.0 => return None,
            MetricValue::Statistics { .. } => None,
            MetricValue::Distribution { buckets, .. } => {
                last.buckets.and_then(|earlier| gained(buckets, &earlier))
            }
        };
        // The recorded extremes are those since the start, and say nothing about this interval.
        let mean = sum / count;
        Some(match buckets {
            Some(buckets) => MetricValue::Distribution {
                min: buckets.first()?.0.min(mean),
                max: buckets.last()?.0.max(mean),
                buckets,
                sum,
            },
            None => MetricValue::Statistics {
                count,
                sum,
                min: mean,
                max: mean,
            },
        })
    }
}

/// Subtracts the earlier buckets. Returns `None` if the histogram's bounds have changed since.
fn gained(mut buckets: Vec<(f64, f64)>, earlier: &[(f64, f64)]) -> Option<Vec<(f64, f64)>> {
    for (value, before) in earlier {
        let same = |(own, count): &&mut (f64, f64)| own == value && count >= before;
        buckets.iter_mut().find(same)?.1 -= before;
    }
    buckets.retain(|(_, count)| *count > 0.0);
    Some(buckets)
}
