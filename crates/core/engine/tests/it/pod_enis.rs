//! What real nodes teach the cache about the pod ENIs of their instance type.

use std::sync::Arc;

use joiner_engine::Index;
use joiner_model::*;

const TYPE: &str = "m5.large";

fn labels() -> Labels {
    let pairs = [(keys::NODE_POOL, "pool"), (keys::INSTANCE_TYPE, TYPE)];
    pairs
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
}

fn template() -> NodeTemplate {
    NodeTemplate {
        node_class: "class".into(),
        ..NodeTemplate::default()
    }
}

fn node(name: &str, pod_enis: i64) -> Object {
    let resources = Resources::from_iter([(keys::CPU, 2000), (keys::POD_ENI, pod_enis)]);
    let mut node = Node {
        name: name.into(),
        labels: labels(),
        provider_id: Some(format!("aws:///a/i-{name}")),
        capacity: resources.clone(),
        allocatable: resources,
        ..Node::default()
    };
    node.conditions.set(Condition {
        kind: "Ready".into(),
        status: Some(true),
        reason: String::new(),
        message: String::new(),
        since: Timestamp::UNIX_EPOCH,
        observed_generation: 0,
    });
    Object::Node(node.into())
}

fn claim(pod_enis: i64, deleted: Option<Timestamp>) -> NodeClaim {
    let mut claim = NodeClaim {
        name: "claim".into(),
        labels: labels(),
        template: template(),
        requests: Resources::from_iter([(keys::POD_ENI, pod_enis)]),
        deleted,
        ..NodeClaim::default()
    };
    claim.status.provider_id = Some("aws:///a/i-first".into());
    claim
}

/// Returns how many pod ENIs the type is planned with after each of these objects.
fn planned_after<const N: usize>(objects: [Object; N]) -> [i64; N] {
    let mut catalog = joiner_catalog::built_in("us-east-1").unwrap();
    catalog.types.retain(|entry| entry.name == TYPE);
    let class = NodeClass {
        name: "class".into(),
        ..NodeClass::default()
    };
    let pool = NodePool {
        name: "pool".into(),
        template: template(),
        ..NodePool::default()
    };
    let parents = vec![
        Object::NodeClass(class.into()),
        Object::NodePool(pool.into()),
    ];
    let mut index = Index::of(Arc::new(catalog), Arc::default(), parents);
    objects.map(|object| {
        index.apply(object);
        let types = index.types_of_claim(&claim(0, None)).unwrap();
        types.list[0].allocatable.get(keys::POD_ENI)
    })
}

#[test]
fn a_count_that_comes_after_the_node_is_ready_is_learned() {
    assert_eq!(planned_after([node("first", 0), node("first", 6)]), [9, 6]);
}

#[test]
fn a_type_has_none_from_a_wait_in_vain_until_a_node_reports_some() {
    let deleted = Some(Timestamp::UNIX_EPOCH);
    let story = |requested| {
        planned_after([
            Object::NodeClaim(claim(requested, None).into()),
            node("first", 0),
            Object::NodeClaim(claim(requested, deleted).into()),
            node("second", 7),
        ])
    };
    assert_eq!(story(1), [9, 9, 0, 7]);
    assert_eq!(story(0), [9, 9, 9, 7]);
}
