//! The agent's parsers as libFuzzer targets; `fuzz/run` builds and drives this. A plain build
//! writes their samples, and repeats a finding:
//!
//!     cargo run -p joiner-fuzz -- repeat otlp-spans crash-1234

#![allow(
    unexpected_cfgs,
    reason = "fuzz/run sets `fuzzing`, to let libFuzzer supply `main`"
)]
#![cfg_attr(fuzzing, no_main)]

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Context;
use clap::Parser;
use joiner_fuzz::{ALL, Target};

#[derive(Parser)]
enum Command {
    /// Write each target's samples into a folder of its name.
    Seed { folder: PathBuf },
    /// Give a file to a target.
    Repeat { target: String, file: PathBuf },
}

fn find(name: &str) -> anyhow::Result<&'static Target> {
    ALL.iter()
        .find(|target| target.name == name)
        .with_context(|| format!("there is no target {name:?}"))
}

/// # Safety
/// `data` must point to `size` bytes, as libFuzzer's does.
#[expect(unsafe_code, reason = "libFuzzer calls it by name, with a pointer")]
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
pub unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> i32 {
    static CHOSEN: LazyLock<&Target> =
        LazyLock::new(|| find(&std::env::var("FUZZ_TARGET").unwrap()).unwrap());
    // A panic cannot leave a C function, so it aborts, and that is what libFuzzer reports.
    (CHOSEN.run)(unsafe { std::slice::from_raw_parts(data, size) });
    0
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Seed { folder } => {
            for target in ALL {
                let corpus = folder.join(target.name);
                std::fs::create_dir_all(&corpus)?;
                for (number, seed) in (target.seeds)().iter().enumerate() {
                    std::fs::write(corpus.join(format!("sample-{number}")), seed)?;
                }
            }
        }
        Command::Repeat { target, file } => {
            println!("yields: {}", (find(&target)?.run)(&std::fs::read(file)?))
        }
    }
    Ok(())
}
