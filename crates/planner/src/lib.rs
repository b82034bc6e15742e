//! Packing, consolidation and their explanations.
