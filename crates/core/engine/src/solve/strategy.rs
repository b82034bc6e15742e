//! The choice of packing algorithm.

use joiner_model::{Plan, Snapshot};

/// How jobs plan. Any strategy but the default is a baseline to measure against.
#[derive(Debug, Clone, Copy)]
pub struct Strategy {
    pub pack: fn(&Snapshot) -> Plan,
    /// One consolidation may launch at most this many nodes.
    pub max_replacements: usize,
}

impl Default for Strategy {
    fn default() -> Self {
        Self {
            pack: joiner_planner::plan,
            max_replacements: usize::MAX,
        }
    }
}
