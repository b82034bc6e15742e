//! CloudWatch's embedded metric format (EMF): log events from which CloudWatch extracts metrics.

pub mod custom;
mod query;
mod record;
mod sink;

pub use self::query::MetricQuery;
pub use self::record::{EmfFormat, EmfRecord, MetricValue, NAMESPACE_KEYS, is_name};
pub use self::sink::{MetricSink, MetricSinks};
