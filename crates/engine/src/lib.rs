//! The index and the node life cycle, as a pure step.
