//! Logs that live in files.
//!
//! `listing` names a log's files, `fingerprint` and `generation` know each by its content, and
//! `set` reads them as one stream. `line` parses each line and `framing` joins lines into records,
//! which `containers` and `plain` format. `pool` has the limits that all logs share.

pub mod containers;
mod fingerprint;
mod folders;
pub mod framing;
pub mod generation;
pub mod line;
pub mod listing;
pub mod plain;
pub mod pool;
mod set;
pub(crate) mod source;
mod split_characters;
mod stack_traces;
pub mod timestamps;
mod window;
