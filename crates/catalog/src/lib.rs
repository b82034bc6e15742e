//! Instance types, prices and allocatable.
