//! `joiner diagnose`: says why a node did not join the cluster. With `-f` it reads log files.
//! Without, the `live` module asks the cluster and AWS.

mod live;
mod render;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use joiner_diagnose_logs::{Evidence, Facts, JoinOutcome, is_skipped};
use walkdir::WalkDir;

use crate::exit::ExitStatus;
use crate::output::{self, OutputArgs};

const EXAMPLES: &str = "Examples:
  joiner diagnose                          # recent failures, beside the joins that worked
  joiner diagnose default-x7k2p            # a NodeClaim or an instance
  joiner diagnose -f eks_i-0abc.tar.gz     # what AWS's log collector saved
  journalctl -u kubelet | joiner diagnose -f -";

/// The arguments of `joiner diagnose`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A NodeClaim's name or an instance id
    #[arg(value_name = "NODECLAIM|INSTANCE", conflicts_with = "files")]
    name: Option<String>,
    /// One node's log, an archive or folder of its logs, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Also save the evidence as an archive, which -f reads
    #[arg(
        long,
        value_name = "FILE.tar.gz",
        requires = "name",
        conflicts_with = "files"
    )]
    bundle: Option<PathBuf>,
    /// With -f: the node is known not to have joined, so logs without an error are a finding too
    #[arg(long, requires = "files")]
    overdue: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    live: live::Args,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    if args.files.is_empty() {
        return live::run(&args);
    }
    let (evidence, status) = read(&args.files)?;
    let diagnosis = evidence.diagnose(&Facts {
        overdue: args.overdue,
        ..Facts::default()
    });
    args.output.print(&diagnosis, || render::text(&diagnosis))?;
    Ok(status.max(if diagnosis.outcome == JoinOutcome::Failed {
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    }))
}

/// Reads the logs at `paths`. A file that cannot be read is reported, and does not stop the others.
fn read(paths: &[PathBuf]) -> Result<(Evidence, ExitStatus)> {
    let mut evidence = Evidence::default();
    let mut status = ExitStatus::Success;
    let mut report = |result: Result<()>| {
        if let Err(error) = result {
            output::error(format_args!("{error:#}"));
            status = ExitStatus::BadInput;
        }
    };
    for path in paths {
        if path == Path::new("-") {
            report(
                evidence
                    .read("<stdin>", io::stdin().lock())
                    .map_err(Into::into),
            );
        } else if path.is_dir() {
            WalkDir::new(path)
                .sort_by_file_name()
                .into_iter()
                .for_each(|it| report(read_found(&mut evidence, path, it)));
        } else {
            report(read_file(&mut evidence, path));
        }
    }
    if evidence.is_empty() {
        bail!("the input holds no line of a log");
    }
    Ok((evidence, status))
}

fn read_file(evidence: &mut Evidence, path: &Path) -> Result<()> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(evidence.read_seekable(&path.display().to_string(), file)?)
}

/// Reads a file that was found in a folder. A folder may hold anything, so a file that is not a log
/// is skipped with a note.
fn read_found(
    evidence: &mut Evidence,
    folder: &Path,
    found: Result<walkdir::DirEntry, walkdir::Error>,
) -> Result<()> {
    let path = found?.into_path();
    if !path.is_file() || is_skipped(&path.strip_prefix(folder)?.to_string_lossy()) {
        return Ok(());
    }
    read_file(evidence, &path).or_else(|error| {
        match error.downcast_ref::<joiner_diagnose_logs::ReadError>() {
            Some(other) if other.is_other_format() => {
                output::note(other);
                Ok(())
            }
            _ => Err(error),
        }
    })
}
