//! CloudWatch's embedded metric format (EMF): log events from which CloudWatch extracts metrics.

mod record;
mod sink;

pub use self::record::{EmfFormat, EmfRecord, MetricValue, NAMESPACE_KEYS, is_name};
pub use self::sink::{MetricSink, MetricSinks};
