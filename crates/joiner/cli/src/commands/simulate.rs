//! `joiner simulate`: loads the input into the in-memory simulator, and runs the engine on a
//! virtual clock.

mod result;

use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use joiner_engine::Strategy;
use joiner_model::{Object, Settings, SignedDuration, Timestamp};
use joiner_sim_memory::script::{Arrivals, ScriptError, Timeline, parse_duration};
use joiner_sim_memory::{START, Sim, dumped_at};

use crate::exit::ExitStatus;
use crate::input::{Input, InputArgs};
use crate::output::{self, OutputArgs, ReportArgs};
use crate::units;
use result::SimulationResult;

const A_DAY: SignedDuration = SignedDuration::from_hours(24);
/// A simulation holds at most twice as many objects as Kubernetes supports pods.
const MAX_OBJECTS: usize = 2 * joiner_sim_memory::script::MAX_PODS as usize;
/// A simulation must start before the year 3000.
const LAST_START: Timestamp = Timestamp::constant(32_503_680_000, 0);
/// How often a line of progress is printed when stderr is not a terminal.
const PROGRESS_LINES_EVERY: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "Examples:
  joiner simulate --for 2h    # what would become of the current cluster's nodes?
  joiner simulate -f examples --timeline examples/timeline.yaml --report day.html
  joiner simulate -f pools.yaml --arrivals jobs.csv --seed 7 -o json";

/// The arguments of `joiner simulate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How long to simulate, such as 90m or 7d [default: 24h, or until the last row of --arrivals]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    length: Option<SignedDuration>,
    /// Events to play: scaling, rollouts, jobs, spot interruptions, shortages and boot failures
    #[arg(long, value_name = "FILE.yaml")]
    timeline: Option<PathBuf>,
    /// Pods to replay, with the columns cpu, memory, start and end, and optionally name and gpus
    #[arg(long, value_name = "FILE.csv")]
    arrivals: Option<PathBuf>,
    /// Begin this far into --arrivals
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "arrivals")]
    skip: Option<SignedDuration>,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where the clock starts, for budgets with schedules [default: the time of a dump, else
    /// 2026-01-05T00:00:00Z]
    #[arg(long, value_name = "TIME")]
    start: Option<Timestamp>,
    /// Leave the controller without an interruption queue, so that spot nodes go without warning
    #[arg(long)]
    no_interruption_queue: bool,
    /// For comparison: pack pods first-fit, and replace nodes by at most one
    #[arg(long)]
    baseline: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let timeline = args
        .timeline
        .as_deref()
        .map(|path| read(path, Timeline::read))
        .transpose()?;
    let arrivals = args
        .arrivals
        .as_deref()
        .map(|path| read(path, Arrivals::read))
        .transpose()?;
    let arrivals = arrivals.map(|arrivals| arrivals.skip(args.skip.unwrap_or_default()));
    let length = args
        .length
        .or(arrivals
            .as_ref()
            .map(Arrivals::length)
            .filter(|it| it.is_positive()))
        .unwrap_or(A_DAY);
    args.report.check()?;
    let mut input = args.input.load()?;
    let mut sim = set_up(&args, &mut input)?;
    if let Some((timeline, path)) = timeline.zip(args.timeline.as_ref()) {
        timeline
            .schedule(&mut sim)
            .with_context(|| path.display().to_string())?;
    }
    arrivals.unwrap_or_default().schedule(&mut sim);
    let initial_hourly_cost = sim.hourly_cost();
    play(&mut sim, length)?;

    let result = SimulationResult::new(&sim, &input, args.seed, initial_hourly_cost);
    for violation in &result.violations {
        output::error(format_args!(
            "{violation}; this is a bug in Joiner, not in the input"
        ));
    }
    if result.rejected_plans > 0 {
        output::error(format_args!(
            "{} failed verification; this is a bug in Joiner, not in the input",
            units::count_with_noun(result.rejected_plans, "plan")
        ));
    }
    args.output.print(&result, || result.text())?;
    args.report.write(|| result.report(&sim))?;
    Ok(input.status.max(if result.has_findings() {
        ExitStatus::Findings
    } else {
        ExitStatus::Success
    }))
}

fn read<T>(path: &Path, parse: fn(File) -> Result<T, ScriptError>) -> Result<T> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(file).with_context(|| path.display().to_string())
}

fn set_up(args: &Args, input: &mut Input) -> Result<Sim> {
    let start = args
        .start
        .or_else(|| dumped_at(&input.objects))
        .unwrap_or(START);
    ensure!(
        (Timestamp::UNIX_EPOCH..LAST_START).contains(&start),
        "the start, {start}, is not between 1970 and 3000"
    );
    ensure!(
        input.objects.len() <= MAX_OBJECTS,
        "the input is beyond the limit of {MAX_OBJECTS} objects in a simulation"
    );
    let mut sim = Sim::at(start, input.catalog.clone().into(), args.seed);
    let mut settings = Settings {
        dry_run: false,
        ..input.settings.clone()
    };
    settings.interruption.queue = if args.no_interruption_queue {
        None
    } else {
        Some("simulated".into())
    };
    sim.config.settings = settings.into();
    sim.cloud.settings = sim.config.settings.clone();
    sim.log.brief = true;
    if args.baseline {
        sim.run_jobs_with(|job| {
            job.run_with(Strategy {
                pack: joiner_planner::plan_pod_by_pod,
                max_replacements: 1,
            })
        });
    }
    // The ConfigMap is part of the settings already.
    input
        .objects
        .retain(|object| !matches!(object, Object::Settings(_)));
    sim.load(std::mem::take(&mut input.objects));
    Ok(sim)
}

fn play(sim: &mut Sim, length: SignedDuration) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
    let bar = ProgressBar::new(length.as_secs().unsigned_abs()).with_style(style);
    let every = if bar.is_hidden() {
        PROGRESS_LINES_EVERY
    } else {
        Duration::from_millis(200)
    };
    let mut shown = Instant::now();
    let overgrown = sim.run_until(length, |sim| {
        if shown.elapsed() >= every {
            shown = Instant::now();
            show_progress(&bar, sim, length);
        }
        sim.cluster().object_count() > MAX_OBJECTS
    });
    bar.finish_and_clear();
    let elapsed = units::duration(sim.elapsed().as_secs_f64());
    ensure!(
        !overgrown,
        "after {elapsed}, the cluster has grown beyond the limit of {MAX_OBJECTS} objects in a \
         simulation"
    );
    Ok(())
}

fn show_progress(bar: &ProgressBar, sim: &Sim, length: SignedDuration) {
    let [done, whole] = [sim.elapsed(), length].map(|time| units::duration(time.as_secs_f64()));
    let nodes = units::count_with_noun(sim.cloud.running().count(), "node");
    let message = format!(
        "{done} of {whole}, {nodes}, {} an hour",
        units::price(sim.hourly_cost())
    );
    if std::io::stderr().is_terminal() {
        bar.set_position(sim.elapsed().as_secs().unsigned_abs());
        bar.set_message(message);
    } else {
        output::print_labeled("progress", message);
    }
}
