//! What explain works out.
