//! The known causes, from `data/causes.yaml`.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::Stage;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    pub id: String,
    pub stage: Stage,
    pub title: String,
    pub fix: String,
    /// A machine that has it will not join, however long one waits.
    #[serde(default)]
    pub fatal: bool,
}

pub fn causes() -> &'static [Cause] {
    static CAUSES: LazyLock<Vec<Cause>> = LazyLock::new(|| {
        serde_saphyr::from_str(include_str!("../data/causes.yaml")).expect("data/causes.yaml is valid")
    });
    &CAUSES
}

pub fn cause(id: &str) -> Option<&'static Cause> {
    causes().iter().find(|cause| cause.id == id)
}
