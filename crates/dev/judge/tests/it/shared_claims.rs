//! Pods that share a claim whose volume has yet to be made.

use joiner_judge::case::{Amounts, Claim, NAMESPACES, Node, Pod, StorageClass, Template};
use joiner_judge::{Case, Scheduler, Step, Trial};
use joiner_model::keys;

/// Returns a trial in which pods with one claim are bound to a node until it is full.
fn filling_a_node(name: String) -> Trial {
    let pod = |number| Pod {
        name: format!("{name}-{number}"),
        claims: vec![name.clone()],
        template: Template {
            namespace: NAMESPACES[0].to_owned(),
            requests: Amounts([500, 0, 0, 1]),
            ..Template::default()
        },
        ..Pod::default()
    };
    let pods: Vec<_> = (0..5).map(pod).collect();
    let step = |pod: &Pod| Step {
        pod: pod.clone(),
        node: Some(name.clone()),
    };
    Trial {
        steps: pods.iter().map(step).collect(),
        without: None,
        case: Case {
            nodes: vec![Node {
                name: name.clone(),
                cpus: 2,
                allocatable: Amounts([2000, 0, 0, 20]),
                ebs_limit: 1,
                ..Node::default()
            }],
            claims: vec![Claim {
                name: name.clone(),
                namespace: NAMESPACES[0].to_owned(),
                access_mode: "ReadWriteOnce".to_owned(),
                gibibytes: 5,
                class: name.clone(),
                ..Claim::default()
            }],
            classes: vec![StorageClass {
                name: name.clone(),
                provisioner: keys::EBS_DRIVER.to_owned(),
                ..StorageClass::default()
            }],
            pods,
            name,
            ..Case::default()
        },
    }
}

#[test]
fn the_scheduler_forgets_no_pod_that_shares_a_claim() {
    let names = (0..20).map(|number| format!("shared{number}"));
    let trials: Vec<_> = names.map(filling_a_node).collect();
    for answers in Scheduler::start().hear(&Vec::from_iter(&trials)) {
        let feasible: Vec<_> = answers.iter().map(|nodes| nodes.len()).collect();
        assert_eq!(feasible, [1, 1, 1, 1, 0]);
    }
}
