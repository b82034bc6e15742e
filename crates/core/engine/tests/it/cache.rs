//! The engine's memory of its own writes, with answers and watch events in the orders that a
//! simulation seldom hits.

use std::sync::Arc;

use joiner_engine::{Action, CallId, Config, Engine, Event, Index};
use joiner_model::*;

struct Shell {
    engine: Engine,
    now: Timestamp,
}

impl Shell {
    /// Returns the calls to the API server.
    fn step(&mut self, event: Event) -> Vec<(CallId, ApiCall)> {
        let calls =
            self.engine
                .step(self.now, event)
                .into_iter()
                .filter_map(|action| match action {
                    Action::Api { id, call, .. } => Some((id, call)),
                    _ => None,
                });
        calls.collect()
    }

    fn node(&self) -> Option<&Arc<Node>> {
        self.engine.index().node("n")
    }
}

fn new_node(version: u32) -> Node {
    Node {
        name: "n".into(),
        uid: "node".into(),
        resource_version: version.to_string(),
        provider_id: Some("aws:///a/i-1".into()),
        taints: vec![Taint::new(keys::UNREGISTERED_TAINT, Effect::NoExecute)],
        ..Node::default()
    }
}

fn applied(node: Node) -> Event {
    Event::Applied(Object::Node(node.into()))
}

/// An engine that has just asked to register a node.
fn registering() -> (Shell, CallId, Patch) {
    let status = ClaimStatus {
        provider_id: new_node(0).provider_id,
        ..ClaimStatus::default()
    };
    let claim = NodeClaim {
        name: "c".into(),
        uid: "claim".into(),
        finalizer: true,
        status,
        ..NodeClaim::default()
    };
    let mut shell = Shell {
        engine: Engine::new(Config::default()),
        now: Timestamp::UNIX_EPOCH,
    };
    shell.step(Event::Applied(Object::NodeClaim(claim.into())));
    assert_eq!(shell.step(Event::Start), []);
    match shell.step(applied(new_node(9))).as_slice() {
        [
            (
                id,
                ApiCall::Patch {
                    patch,
                    resource_version: Some(version),
                    ..
                },
            ),
        ] if version == "9" => (shell, *id, patch.clone()),
        calls => panic!("{calls:?}"),
    }
}

fn stored(patch: &Patch, version: u32) -> Object {
    let mut object = Object::Node(new_node(version).into());
    patch.apply(&mut object);
    object
}

#[test]
fn a_late_watch_event_does_not_undo_a_write() {
    let (mut shell, id, patch) = registering();
    shell.step(Event::Api(id, Ok(vec![stored(&patch, 100)])));
    assert_eq!(shell.step(applied(new_node(99))), []);
    assert!(shell.node().unwrap().taints.is_empty());
}

#[test]
fn a_conflict_is_retried_on_the_newer_node_and_keeps_its_taints() {
    let (mut shell, id, _) = registering();
    assert_eq!(shell.step(Event::Api(id, Err(ApiError::Conflict))), []);
    let mut node = new_node(10);
    let theirs = Taint::new("theirs", Effect::NoSchedule);
    node.taints.push(theirs.clone());
    match shell.step(applied(node)).as_slice() {
        [
            (
                _,
                ApiCall::Patch {
                    patch: Patch::Node(patch),
                    resource_version,
                    ..
                },
            ),
        ] => {
            assert_eq!(
                (patch.taints.clone(), resource_version.as_deref()),
                (Some(vec![theirs]), Some("10"))
            );
        }
        calls => panic!("{calls:?}"),
    }
}

#[test]
fn a_late_answer_does_not_bring_back_a_deleted_object() {
    let (mut shell, id, patch) = registering();
    shell.step(Event::Deleted(ObjectKey::node("n")));
    shell.step(Event::Api(id, Ok(vec![stored(&patch, 10)])));
    assert_eq!(shell.node(), None);
}

#[test]
fn an_object_found_gone_stays_gone_but_its_namesake_is_seen() {
    let (mut shell, id, _) = registering();
    shell.step(Event::Api(id, Err(ApiError::NotFound)));
    shell.step(applied(new_node(10)));
    assert_eq!(shell.node(), None);
    shell.step(applied(Node {
        uid: "another".into(),
        ..new_node(12)
    }));
    assert!(shell.node().is_some());
}

#[test]
fn a_write_that_is_always_refused_makes_no_busy_loop() {
    let (mut shell, mut id, _) = registering();
    for _ in 0..10 {
        let mut calls = shell.step(Event::Api(id, Err(ApiError::Invalid("no".into()))));
        while calls.is_empty() {
            shell.now = shell.engine.next_wake().unwrap();
            calls = shell.step(Event::Tick);
        }
        id = calls[0].0;
    }
    assert!(shell.now.as_second() >= 30, "{}", shell.now);
}

#[test]
fn a_new_list_drops_what_it_lacks_only_once_it_is_whole() {
    let (mut shell, ..) = registering();
    shell.step(Event::ListStarted(Kind::Node));
    shell.step(applied(Node {
        name: "other".into(),
        provider_id: None,
        ..new_node(20)
    }));
    assert_eq!(shell.engine.index().nodes().count(), 2);
    shell.step(Event::ListDone(Kind::Node));
    assert_eq!(
        shell
            .engine
            .index()
            .nodes()
            .map(|node| node.name.as_str())
            .collect::<Vec<_>>(),
        ["other"]
    );
    assert!(shell.engine.index().claim("c").is_some());
}

#[test]
fn a_snapshot_shares_the_state_nodes_that_have_not_changed() {
    let node = |name: &str| {
        Object::Node(
            Node {
                name: name.into(),
                ..Node::default()
            }
            .into(),
        )
    };
    let mut index = Index::of(Arc::default(), Arc::default(), [node("a"), node("b")]);
    let before = index.snapshot();
    index.apply(Object::Pod(
        Pod {
            name: "web".into(),
            node_name: Some("b".into()),
            ..Pod::default()
        }
        .into(),
    ));
    let after = index.snapshot();
    assert!(Arc::ptr_eq(&before.state_nodes[0], &after.state_nodes[0]));
    assert_eq!(
        (
            before.state_nodes[1].pods.len(),
            after.state_nodes[1].pods.len()
        ),
        (0, 1)
    );
}
