//! Finds the programs that tests need, and installs them on first use.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Returns the root of the repository.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("the crate lies in a group of crates/")
}

/// Returns where programs are installed: `$JOINER_TESTBED`, or `.testbed` in the checkout.
pub fn folder() -> PathBuf {
    let chosen = std::env::var_os("JOINER_TESTBED").filter(|path| !path.is_empty());
    let folder = chosen.map_or_else(|| checkout().join(".testbed"), PathBuf::from);
    std::fs::create_dir_all(&folder)
        .unwrap_or_else(|error| panic!("cannot create {}: {error}", folder.display()));
    folder
}

/// Returns the `bin` folder of a tool that `scripts/testbed.py` knows, after installing it if need
/// be.
pub fn tool(name: &str) -> PathBuf {
    let mut install = Command::new("python3");
    install
        .arg(checkout().join("scripts/testbed.py"))
        .arg(name)
        .stdin(Stdio::null())
        .stderr(Stdio::inherit());
    let output = install.output().expect("the test bed needs python3");
    assert!(
        output.status.success(),
        "scripts/testbed.py could not install {name}"
    );
    PathBuf::from(String::from_utf8_lossy(&output.stdout).trim())
}
