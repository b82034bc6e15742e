//! Each route's checkpoint, through refusals, restarts and changes of the configuration.

use joiner_agent_base::delivery::collector::Failure;
use serde_json::{Value, json};

use super::{config, route};
use crate::node::Node;
use crate::rig::{Rig, events, limits};

/// Runs the agent with a route for each name, and returns `STREAM LOG` of what is accepted.
fn run(node: &Node, names: &[&str], refused: &str) -> Vec<String> {
    let routes: Vec<Value> = names.iter().map(|name| route(name, json!({}))).collect();
    let mut rig = Rig::configured(node, limits(), &config(&routes));
    let mut accepted = Vec::new();
    for _ in 0..30 {
        rig.tick();
        for delivery in std::mem::take(&mut rig.in_flight) {
            let events = events(&delivery);
            if events.iter().any(|(stream, _)| stream == refused) {
                rig.answer(delivery, Err(Failure::Refused));
                continue;
            }
            accepted.extend(
                events.iter().map(|(stream, message)| {
                    format!("{stream:.3} {}", crate::rig::log_of(message))
                }),
            );
            rig.answer(delivery, Ok(()));
        }
    }
    accepted.sort();
    accepted
}

#[test]
fn a_refused_route_holds_up_no_other_and_loses_nothing_in_a_restart() {
    let node = Node::new();
    let container = node.container("shop", "web");
    container.write("1");
    assert_eq!(run(&node, &["a", "b"], "b"), ["a 1"]);
    container.write("2");
    assert_eq!(run(&node, &["a", "b"], ""), ["a 2", "b 1", "b 2"]);
}

#[test]
fn a_change_of_routes_repeats_nothing() {
    let node = Node::new();
    let container = node.container("shop", "web");
    container.write("1");
    assert_eq!(run(&node, &[], ""), ["n-a 1"]);
    container.write("2");
    assert_eq!(run(&node, &["a"], ""), ["a 2"]);
    container.write("3");
    assert_eq!(run(&node, &["a", "b"], ""), ["a 3", "b 3"]);
    container.write("4");
    assert_eq!(run(&node, &["c"], ""), ["c 4"]);
    container.write("5");
    assert_eq!(run(&node, &[], ""), ["n-a 5"]);
}
