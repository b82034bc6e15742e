//! User data for each image family.
