//! The records that every decision is made from.
