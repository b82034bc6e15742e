//! Runs `joiner` on each shape of input at two sizes, and compares the CPU time and memory.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use joiner_testbed::objects::list_of;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::shapes::Shape;

/// Ten times the input may take twelve times the time and memory.
const TOLERATED: f64 = 1.2;
const POLL: Duration = Duration::from_millis(2);

/// The arguments of `joiner-bench growth shapes`.
#[derive(clap::Args)]
pub struct Ratios {
    /// The shapes to measure [default: all]
    shapes: Vec<Shape>,
    /// The number of workloads in the smaller input
    #[arg(long, default_value_t = 200)]
    workloads: usize,
    /// How many times as large the larger input is
    #[arg(long, default_value_t = 10)]
    factor: usize,
    /// The run with the least CPU time counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

/// What one run of `joiner` used.
struct Measurement {
    cpu_seconds: f64,
    peak_mib: f64,
}

impl Ratios {
    pub fn run(&self, joiner: &Path) -> Result<()> {
        let shapes = if self.shapes.is_empty() {
            Shape::value_variants()
        } else {
            &self.shapes
        };
        println!("| Shape | CPU, s | Times | Peak MiB | Times |\n|---|--:|--:|--:|--:|");
        let mut missed = Vec::new();
        for &shape in shapes {
            let small = self.least(joiner, shape, self.workloads)?;
            let large = self.least(joiner, shape, self.workloads * self.factor)?;
            let time = large.cpu_seconds / small.cpu_seconds;
            let memory = large.peak_mib / small.peak_mib;
            println!(
                "| {shape:?} | {:.2} to {:.2} | {time:.1} | {:.0} to {:.0} | {memory:.1} |",
                small.cpu_seconds, large.cpu_seconds, small.peak_mib, large.peak_mib
            );
            if time.max(memory) > TOLERATED * self.factor as f64 {
                missed.push(shape);
            }
        }
        ensure!(
            missed.is_empty(),
            "these grow faster than their input: {missed:?}"
        );
        Ok(())
    }

    fn least(&self, joiner: &Path, shape: Shape, workloads: usize) -> Result<Measurement> {
        let folder = tempfile::tempdir()?;
        let input = folder.path().join("input.json");
        fs::write(&input, list_of(shape.objects(workloads)))?;
        let mut command = Command::new(joiner);
        command.args(shape.arguments()).arg("-f").arg(input);
        let errors = folder.path().join("stderr");
        let mut least = measure(&mut command, &errors)?;
        for _ in 1..self.runs {
            let next = measure(&mut command, &errors)?;
            if next.cpu_seconds < least.cpu_seconds {
                least = next;
            }
        }
        Ok(least)
    }
}

fn measure(command: &mut Command, errors: &Path) -> Result<Measurement> {
    let before = cpu_seconds_of_children()?;
    let mut child = command
        .stdout(Stdio::null())
        .stderr(File::create(errors)?)
        .spawn()?;
    let mut peak_mib = 0.0;
    // `getrusage` reports one peak for all children together, so this one's is read while it runs.
    let status = loop {
        peak_mib = peak_mib_of(child.id()).unwrap_or(peak_mib);
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(POLL),
        }
    };
    // Status 1 stands for findings, such as the pods that a limit leaves out.
    let errors = fs::read_to_string(errors)?;
    ensure!(
        matches!(status.code(), Some(0 | 1)) && !errors.contains("verification"),
        "{command:?} failed:\n{errors}"
    );
    Ok(Measurement {
        cpu_seconds: cpu_seconds_of_children()? - before,
        peak_mib,
    })
}

fn cpu_seconds_of_children() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

/// Returns `None` once the process has ended.
fn peak_mib_of(process: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
