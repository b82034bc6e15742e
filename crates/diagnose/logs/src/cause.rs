//! The known causes of a failed join, loaded from `data/causes.yaml`.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::Stage;

/// One known reason for a node not to join, with its fix. Its id, such as `A1`, is public.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    pub id: String,
    pub stage: Stage,
    pub title: String,
    pub fix: String,
    /// An instance with this fault will not join, however long one waits.
    #[serde(default)]
    pub fatal: bool,
}

/// Returns every known cause.
pub fn causes() -> &'static [Cause] {
    static CAUSES: LazyLock<Vec<Cause>> = LazyLock::new(|| {
        serde_saphyr::from_str(include_str!("../data/causes.yaml"))
            .expect("data/causes.yaml is valid")
    });
    &CAUSES
}

/// Looks a cause up by its id.
pub fn cause(id: &str) -> Option<&'static Cause> {
    causes().iter().find(|cause| cause.id == id)
}
