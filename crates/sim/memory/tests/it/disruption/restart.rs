//! What a new controller does about a disruption that the one before it left half done.

use joiner_model::{ApiError, Effect, ObjectKey, Taint};

use super::*;

/// The budget is one node. The write that lifts the old taint fails once, so a taint that was set
/// on the empty node without waiting would be stored first.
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
    let mut failure = Some(Err(ApiError::Failed("timeout".into())));
    sim.intercept_api(move |_, call| match call {
        ApiCall::Patch { key, .. } if *key == busy_key => failure.take(),
        _ => None,
    });
    let most_tainted_at_once = roll(&mut sim, empty);
    assert_eq!(most_tainted_at_once, 1, "{}", sim.story());
    sim.settle();
    assert_eq!((sim.node_names().as_slice(), tainted(&sim)), (busy, 0));
}
