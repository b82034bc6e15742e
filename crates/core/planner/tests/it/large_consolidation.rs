//! Consolidation in clusters that are large enough for sets of nodes to be screened.

use std::sync::Arc;

use joiner_model::*;
use joiner_planner::consolidate::*;

use crate::support::*;

/// Returns a cluster whose nodes are each filled by one pod, and of the cheapest type for it.
fn full_cluster(nodes: usize) -> Snapshot {
    let supply = pool(
        "main",
        [one_of(keys::INSTANCE_TYPE, &["c6a.large", "c6a.xlarge"])],
    );
    let empty = snapshot([supply], [replicas(nodes, app("web", 3000, 512))]);
    carried_out(&empty, &full_plan(&empty), NodePhase::Ready)
}

/// Runs passes until one finds a removal or all sets are tried. Returns their number and the last.
fn search(cluster: &Snapshot) -> (usize, SearchResult) {
    let penalties = ChurnPenalties::default();
    let names = Vec::from_iter(cluster.state_nodes.iter().map(|node| node.name.clone()));
    let budgets = RemovalBudgets::from([("main".to_owned(), 1)]);
    let mut cache = SearchCache::default();
    for passes in 1.. {
        let simulator = RemovalSimulator::new(cluster, RemovalOptions::default(), &penalties);
        let result = consolidate(&simulator, &names, &budgets, &mut cache);
        if result.found.is_some() || !result.unfinished {
            return (passes, result);
        }
    }
    unreachable!()
}

#[test]
fn a_larger_cluster_takes_no_more_passes() {
    let [(small, _), (large, last)] = [300, 1200].map(|nodes| search(&full_cluster(nodes)));
    assert!(large <= small + 1, "{small} and {large}");
    assert!(last.found.is_none());
    assert!((last.refused.values()).all(|reason| matches!(reason, KeepReason::NoSaving)));
}

#[test]
fn the_screen_lets_through_what_pays() {
    // The first size fits the room on every other node, and the second fits a cheaper type.
    for (millicores, bought) in [(500, &[][..]), (1500, &["c6a.large"])] {
        let mut cluster = full_cluster(300);
        let node = Arc::make_mut(&mut cluster.state_nodes[123]);
        node.pods = replicas(1, app("small", millicores, 512));
        let name = node.name.clone();
        let found = search(&cluster).1.found.unwrap();
        assert_eq!(
            (found.removed, &types(&found.plan)[..]),
            (vec![name], bought)
        );
    }
}
