//! Tenancy, architectures, fractional GPUs and pod ENIs.

use std::collections::BTreeSet;

use joiner_catalog::{InstanceTypeInputs, architecture_note, built_in, instance_types};
use joiner_model::*;
use serde_json::{Value, json};

fn class(image_terms: Value) -> NodeClass {
    let spec = json!({"amiFamily": "Custom", "amiSelectorTerms": image_terms});
    NodeClass {
        name: "own".into(),
        spec: serde_json::from_value(spec).unwrap(),
        ..NodeClass::default()
    }
}

fn types(class: &NodeClass, dedicated: bool) -> Vec<InstanceType> {
    let settings = Settings::default();
    let inputs = InstanceTypeInputs {
        dedicated,
        ..InstanceTypeInputs::new(&settings)
    };
    instance_types(&built_in("us-east-1").unwrap(), class, &inputs)
}

fn named<'a>(types: &'a [InstanceType], name: &str) -> Option<&'a InstanceType> {
    types.iter().find(|found| found.name == name)
}

#[test]
fn dedicated_types_say_so_and_are_burstable_only_as_t3_on_demand() {
    let dedicated = types(&NodeClass::default(), true);
    assert!(
        dedicated
            .iter()
            .all(|it| it.labels[keys::TENANCY] == "dedicated")
    );
    let has_spot = |name| {
        let mut offerings = named(&dedicated, name)?.offerings.iter();
        Some(offerings.any(|offering| offering.capacity_type == CapacityType::Spot))
    };
    assert_eq!(
        ["m5.large", "t3.large", "t3a.large", "t4g.large", "t2.large"].map(has_spot),
        [Some(true), Some(false), None, None, None]
    );
}

#[test]
fn a_fraction_of_a_gpu_gets_the_image_with_drivers() {
    let image = |id: &str, operator| Image {
        id: id.into(),
        requirements: vec![Requirement::new(
            "karpenter.k8s.aws/instance-gpu-count",
            operator,
            [""; 0],
        )],
        ..Image::default()
    };
    let mut class = NodeClass::default();
    class.status.amis = vec![
        image("plain", Operator::DoesNotExist),
        image("nvidia", Operator::Exists),
    ];
    let types = types(&class, false);
    let image_of = |name| {
        let labels = &named(&types, name).unwrap().labels;
        class.status.image_for(labels).unwrap().id.as_str()
    };
    assert_eq!(
        ["g6f.large", "gr6f.4xlarge", "g6.xlarge", "m5.large"].map(image_of),
        ["nvidia", "nvidia", "nvidia", "plain"]
    );
}

#[test]
fn pod_enis_are_the_published_ones() {
    let types = types(&NodeClass::default(), false);
    let count = |name| named(&types, name).unwrap().allocatable.get(keys::POD_ENI);
    assert_eq!(
        [
            "g5.xlarge",
            "i4i.large",
            "g6f.large",
            "m5.large",
            "m4.large"
        ]
        .map(count),
        [4, 0, 10, 9, 0]
    );
}

#[test]
fn a_class_without_a_status_has_the_architectures_that_its_selector_names() {
    let pool = NodePool::default();
    let both = ["amd64", "arm64"];
    for (terms, architectures, is_noted) in [
        (
            json!([{"ssmParameter": "/images/noble/amd64/id"}]),
            &both[..1],
            false,
        ),
        (
            json!([{"name": "base-X86_64-*"}, {"tags": {"arch": "amd64"}}]),
            &both[..1],
            false,
        ),
        (json!([{"name": "base-aarch64-*"}]), &both[1..], false),
        (
            json!([{"name": "base-amd64"}, {"name": "base-arm64"}]),
            &both,
            false,
        ),
        (
            json!([{"name": "base-amd64"}, {"id": "ami-0123"}]),
            &both,
            true,
        ),
        (json!([{"name": "amd64-and-arm64-*"}]), &both, true),
        (json!([{"alias": "al2023@latest"}]), &both, false),
    ] {
        let class = class(terms.clone());
        let types = types(&class, false);
        let found: BTreeSet<_> = types
            .iter()
            .map(|it| it.labels[keys::ARCH].as_str())
            .collect();
        assert_eq!(Vec::from_iter(found), architectures, "{terms}");
        assert_eq!(
            architecture_note(&pool, &class).is_some(),
            is_noted,
            "{terms}"
        );
    }
}

#[test]
fn the_status_or_the_pool_settles_the_architecture() {
    let mut pool = NodePool::default();
    pool.template.requirements = vec![Requirement::equals(keys::ARCH, "amd64")];
    assert_eq!(
        architecture_note(&pool, &class(json!([{"id": "ami-0123"}]))),
        None
    );

    let mut misnamed = class(json!([{"name": "built-on-amd64"}]));
    misnamed.status.amis = vec![Image {
        requirements: vec![Requirement::equals(keys::ARCH, "arm64")],
        ..Image::default()
    }];
    assert!(named(&types(&misnamed, false), "m6g.large").is_some());
}
