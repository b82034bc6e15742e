//! Plays random scenarios. `seeds FIRST END` plays a range of seeds and reports those that fail,
//! and `seeds SEED` prints everything that happens in one.

use std::process::ExitCode;

use joiner_scenarios::random;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let passed = match numbers.as_deref() {
        Ok([seed]) => print_run(*seed),
        Ok([first, end]) => sweep(*first..*end),
        _ => {
            eprintln!("usage: seeds FIRST END, or seeds SEED");
            return ExitCode::from(2);
        }
    };
    ExitCode::from(u8::from(!passed))
}

fn print_run(seed: u64) -> bool {
    let (sim, result) = random::check(seed);
    println!(
        "{}\n{:?}\n{}\n{result:?}",
        sim.story(),
        sim.config.settings,
        sim.describe()
    );
    result.is_ok()
}

fn sweep(seeds: std::ops::Range<u64>) -> bool {
    let mut played = 0;
    let mut failed = 0;
    let mut launches = 0;
    let mut evictions = 0;
    let mut crashes = 0;
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| random::check(seed));
        if let Ok((sim, _)) = &outcome {
            launches += sim.cloud.launches();
            evictions += sim.log.evictions;
            crashes += sim.log.crashes;
        }
        if let Err(problem) = outcome.map_or(Err("it panics".into()), |(_, result)| result) {
            println!("seed {seed}: {problem}");
            failed += 1;
        }
        played += 1;
    }
    println!(
        "{failed} of {played} seeds failed; {launches} launches, {evictions} evictions, {crashes} \
         crashes"
    );
    failed == 0
}
