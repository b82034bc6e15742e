//! What the first release stored still has its effect, and what it offered is still there.
//! `fixtures/README.md` describes the files that these tests read.

mod interface;
mod state;
