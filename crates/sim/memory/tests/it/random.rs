//! A quick share of the random scenarios. The example `seeds` plays any range of them.

use joiner_scenarios::random;

#[test]
fn random_clusters_stay_safe_and_settle() {
    for seed in 0..25 {
        let (sim, verdict) = random::check(seed);
        assert_eq!(verdict, Ok(()), "seed {seed}: {}", sim.describe());
    }
}

#[test]
fn a_move_that_is_not_worth_its_steps_is_not_searched_for_again_and_again() {
    assert_eq!(random::check(266).1, Ok(()));
}

#[test]
fn without_binding_no_move_in_steps_counts_on_several_new_nodes() {
    assert_eq!(random::check(1768).1, Ok(()));
}

#[test]
fn after_a_restart_no_new_taint_overtakes_the_lifting_of_an_old_one() {
    assert_eq!(random::check(5907).1, Ok(()));
}

#[test]
fn a_pod_on_a_draining_node_keeps_its_zone_while_its_company_waits() {
    assert_eq!(random::check(8858).1, Ok(()));
}

#[test]
fn a_grace_period_runs_from_when_the_deletion_is_stored() {
    assert_eq!(random::check(5358).1, Ok(()));
}

#[test]
fn the_same_seed_gives_the_same_run() {
    assert_eq!(random::check(7).0.story(), random::check(7).0.story());
}
