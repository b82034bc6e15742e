//! Links release builds for Linux with GNU ld. Rust's default, LLD, keeps the exception tables of
//! the functions that it drops, and those of the AWS SDK take 9 MiB.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is = |name, value| var(name).as_deref() == Ok(value);
    if is("PROFILE", "release") && is("CARGO_CFG_TARGET_OS", "linux") {
        println!("cargo::rustc-link-arg-bins=-fuse-ld=bfd");
    }
}
