//! Plays a few of the random scenarios. The example `seeds` of `joiner-scenarios` plays any range
//! of them.

use joiner_scenarios::random;

#[test]
fn random_clusters_stay_safe_and_settle() {
    for seed in 0..25 {
        let (sim, verdict) = random::check(seed);
        assert_eq!(verdict, Ok(()), "seed {seed}: {}", sim.describe());
    }
}

#[test]
fn the_same_seed_gives_the_same_run() {
    assert_eq!(random::check(7).0.story(), random::check(7).0.story());
}
