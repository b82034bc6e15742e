//! Logs that live in files.
//!
//! `listing` names a log's files, `segment` knows each by its content and `set` reads them as one stream. `framing`
//! joins its lines into records, which `containers` and `plain` lay out.

pub mod containers;
pub mod framing;
pub mod line;
pub mod listing;
pub mod plain;
pub mod segment;
mod set;
mod source;
mod stack_traces;
pub mod timestamps;
