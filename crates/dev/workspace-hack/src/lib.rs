//! Every crate depends on this empty one, so that `cargo test -p CRATE` reuses the dependencies
//! that `cargo test --workspace` built. Its manifest is all that matters; see `docs/building.md`.
