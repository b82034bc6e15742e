//! CloudWatch's embedded metric format: log events from which CloudWatch extracts metrics.

mod filter;
mod record;
mod sink;

pub use self::filter::Filter;
pub(crate) use self::record::NAMESPACE_KEYS;
pub use self::record::{Format, Reading, Record, is_name};
pub use self::sink::{Outbox, Sink};
