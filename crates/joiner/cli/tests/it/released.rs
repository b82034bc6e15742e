//! What the first release stored still has its effect, and what it offered is still there.
//! `fixtures/README.md` describes the files that these tests read.

#[cfg(feature = "aws")]
mod aws;
mod controller;
mod files;
mod interface;
mod restore;
mod webhook;

use joiner_testbed::released::{Interface, fixture, read_fixture};
use serde_json::Value;

use crate::support::{Ran, joiner, run};

/// Runs `joiner ARGS` in the folder of the fixtures. The arguments are split at spaces.
fn run_on_fixtures(args: &str) -> Ran {
    run(
        joiner(&Vec::from_iter(args.split(' '))).current_dir(fixture("")),
        "",
    )
}

/// Fails unless `printed` has every key of the release's `output/NAME.json`, with the same type.
#[track_caller]
fn assert_has_released_keys(name: &str, printed: &Value) {
    let released = serde_json::from_str(&read_fixture(&format!("output/{name}.json"))).unwrap();
    Interface::of_json(name, printed).assert_includes(&Interface::of_json(name, &released));
}
