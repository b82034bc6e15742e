//! Tests of log diagnosis, on synthetic logs.

mod causes;
mod event_log;
mod formats;
mod logs;
mod mask;
