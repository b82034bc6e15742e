//! Tests how the pods of a node that is leaving count.

use super::*;

/// Puts `count` pods on a leaving node in zone `b`, and returns them.
fn leaving(case: &mut Case, spec: &Arc<PodSpec>, count: usize) -> Vec<Arc<Pod>> {
    let node = case.state_node("old", "b", &vec![spec; count]);
    node.state = NodePhase::Leaving;
    node.pods.clone()
}

fn move_to(case: &mut Case, zone: &str, pods: Vec<Arc<Pod>>) {
    case.snapshot.pending.extend(pods.clone());
    case.buy(zone, &[]).pods = pods;
}

#[test]
fn a_pod_counts_on_its_leaving_node_until_it_has_somewhere_to_go() {
    let db = spec("db", |spec| spec.anti_affinity.push(term("db", keys::ZONE)));
    let beside = |edit: fn(&mut Case, Vec<Arc<Pod>>)| {
        broken(|case| {
            let pods = leaving(case, &db, 1);
            edit(case, pods);
            case.buy("b", &[&db]);
        })
    };
    assert_eq!(beside(|_, _| {}), "AntiAffinity");
    let unplaced = beside(|case, pods| {
        case.snapshot.pending.extend(pods.clone());
        let reason = String::new();
        case.plan.unplaced.push(Unplaced { pods, reason });
    });
    assert_eq!(unplaced, "AntiAffinity");
    assert_eq!(beside(|case, pods| move_to(case, "a", pods)), "");
    let nominated = beside(|case, pods| case.state_node("new", "a", &[]).pods = pods);
    assert_eq!(nominated, "");
}

#[test]
fn an_affinity_group_moves_within_its_domain_unless_it_is_one_pod() {
    let pair = spec("pair", |spec| spec.affinity.push(term("pair", keys::ZONE)));
    for (count, zone, expected) in [(2, "b", ""), (2, "a", "Affinity"), (1, "a", "")] {
        let faults = broken(|case| {
            let pods = leaving(case, &pair, count);
            move_to(case, zone, pods);
        });
        assert_eq!(faults, expected, "{count} to {zone}");
    }
}
