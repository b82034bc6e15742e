//! What a new controller does about the disruptions of the one before it. A restart must neither
//! repeat them nor be needed to resume them.

use joiner_model::{ApiError, Effect, ObjectKey, Taint};

use super::*;

/// The budget is one node. The write that lifts the old taint fails for half a minute, so a
/// taint that was set on the empty node without waiting would be stored first.
#[test]
fn after_a_restart_no_new_taint_overtakes_the_lifting_of_an_old_one() {
    let mut sim = Sim::selling(&["c6a"], 1);
    sim.apply(
        pool("default")
            .budget(IntOrPercent::Count(1))
            .consolidate_after(secs(0)),
    );
    let nodes = add_nodes(&mut sim, "default", "c6a.large", 2);
    let (busy, empty) = nodes.split_at(1);
    place(&mut sim, deployment("web", 1).do_not_disrupt(), busy);
    sim.crash_for(mins(5));
    sim.edit_node(&busy[0], |node| {
        node.taints
            .push(Taint::new(keys::DISRUPTED_TAINT, Effect::NoSchedule))
    });

    let busy_key = ObjectKey::node(&busy[0]);
    let mut first_try = None;
    sim.intercept_api(move |now, call| match call {
        ApiCall::Patch { key, .. } if *key == busy_key => {
            let is_down = now.duration_since(*first_try.get_or_insert(now)) < secs(30);
            is_down.then(|| Err(ApiError::Failed("timeout".into())))
        }
        _ => None,
    });
    let most_tainted_at_once = roll(&mut sim, empty);
    assert_eq!(most_tainted_at_once, 1, "{}", sim.story());
    sim.settle();
    assert_eq!((sim.node_names().as_slice(), tainted(&sim)), (busy, 0));
}

/// Each swing of `batch` makes it pay to move `web`, until its moves have made that too dear.
#[test]
fn a_restart_does_not_forget_how_often_a_workload_was_moved() {
    const SWINGS: u32 = 12;
    let evictions = |restarts: bool| {
        let mut sim = Sim::selling(&["c6a"], 1);
        sim.apply(pool("default").types(&["c6a.large", "c6a.xlarge"]));
        sim.apply(deployment("web", 1).cpu("100m"));
        sim.apply(deployment("batch", 0).cpu("3").do_not_disrupt());
        sim.settle();
        for swing in 1..=SWINGS {
            sim.scale("batch", swing % 2);
            sim.run_for(mins(30));
            if restarts {
                sim.crash();
                sim.run_for(mins(1));
            }
        }
        assert_said(&sim, "Unconsolidatable", "their evictions call for");
        sim.log.evictions
    };
    let without_restarts = evictions(false);
    assert!(
        (2..u64::from(SWINGS) / 2).contains(&without_restarts),
        "{without_restarts}"
    );
    assert_eq!(evictions(true), without_restarts);
}

/// The pool is at its limit, and has more drifted nodes than one search tries.
#[test]
fn a_drift_that_a_limit_held_up_resumes_when_its_pods_find_room() {
    for position in [0, 10, 19] {
        let mut sim = Sim::selling(&["c6a"], 1);
        let limited = pool("default")
            .limit(keys::CPU, "40")
            .budget(IntOrPercent::Count(1));
        sim.apply(limited.clone());
        sim.apply(
            pool("spare")
                .taint("spare")
                .limit(keys::CPU, "2")
                .never_consolidate(),
        );
        let mut nodes = add_nodes(&mut sim, "default", "c6a.large", 20);
        let movable = [nodes.remove(position)];
        place(&mut sim, deployment("stuck", 19).cpu("1500m"), &nodes);
        place(
            &mut sim,
            deployment("free", 1).cpu("1500m").tolerate("spare"),
            &movable,
        );
        let spare = add_nodes(&mut sim, "spare", "c6a.large", 1);
        place(
            &mut sim,
            deployment("tenant", 1).cpu("1500m").tolerate("spare"),
            &spare,
        );
        sim.settle();
        sim.apply(limited.label("revision", "2"));
        sim.run_for(mins(30));
        assert_eq!(sim.log.evictions, 0);

        sim.scale("tenant", 0);
        sim.run_for(mins(30));
        assert!(!sim.node_names().contains(&movable[0]), "node {position}");
    }
}
