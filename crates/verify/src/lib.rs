//! Whether a plan is legal.
