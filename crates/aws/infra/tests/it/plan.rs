//! Which changes are planned for an account that differs from the description.

use joiner_aws_infra::{
    DesiredState, ExistingResource, InfraPart, InfraPlan, InfraResource, Options, PodCredentials,
    ResourceAction,
};
use serde_json::json;

use crate::{demo, described};

fn applied(desired: &DesiredState) -> Vec<ExistingResource> {
    desired
        .resources
        .iter()
        .map(|resource| ExistingResource::new(resource.clone(), desired.location.tags()))
        .collect()
}

fn actions(plan: &InfraPlan) -> Vec<(ResourceAction, &str)> {
    plan.changes
        .iter()
        .map(|change| (change.action, change.kind))
        .collect()
}

#[test]
fn the_way_aws_rewrites_a_policy_is_no_difference() {
    let mut found = applied(&demo());
    let InfraResource::Queue(queue) = &mut found[0].resource else {
        panic!("the queue comes first")
    };
    let statements = queue.policy["Statement"].as_array_mut().unwrap();
    statements[0]["Action"] = json!("sqs:SendMessage");
    statements[0]["Condition"]["ArnEquals"]["aws:SourceArn"]
        .as_array_mut()
        .unwrap()
        .reverse();
    statements[1]["Condition"]["Bool"]["aws:SecureTransport"] = json!(false);
    statements.reverse();
    assert_eq!(InfraPlan::to_apply(&demo(), &found), InfraPlan::default());
}

#[test]
fn drift_is_shown_field_by_field() {
    let mut found = applied(&demo());
    for found in &mut found {
        match &mut found.resource {
            InfraResource::Queue(queue) => {
                queue.retention_seconds = 60;
                queue.policy["Statement"][1]["Effect"] = json!("Allow");
            }
            InfraResource::Rule(rule) if rule.name.ends_with("spot") => rule.targets.clear(),
            InfraResource::Role(role) if role.name.ends_with("controller") => {
                role.managed_policies
                    .insert("arn:aws:iam::aws:policy/AdministratorAccess".into());
            }
            _ => {}
        }
    }
    insta::assert_snapshot!(InfraPlan::to_apply(&demo(), &found));
}

#[test]
fn what_is_tied_to_a_lost_role_is_replaced() {
    let mut found = applied(&demo());
    found.retain(|found| {
        !(found.resource.kind() == "role" && found.resource.name().ends_with("linux-node"))
    });
    assert_eq!(
        actions(&InfraPlan::to_apply(&demo(), &found)),
        [
            (ResourceAction::Create, "role"),
            (ResourceAction::Replace, "access-entry")
        ]
    );
}

#[test]
fn what_the_options_no_longer_ask_for_is_deleted() {
    let irsa = Options {
        identity: PodCredentials::Irsa("https://example.com".into()),
        ..Options::default()
    };
    let plan = InfraPlan::to_apply(&described("demo", "us-east-1", irsa), &applied(&demo()));
    assert_eq!(
        actions(&plan),
        [
            (ResourceAction::Delete, "pod-identity"),
            (ResourceAction::Update, "role")
        ]
    );
}

#[test]
fn another_owners_resource_is_never_changed() {
    let demo = demo();
    let mut found = applied(&demo);
    found[0]
        .tags
        .insert("joiner.sh/managed-by".into(), "terraform".into());
    let same = InfraPlan::to_apply(&demo, &found);
    assert_eq!((same.changes.len(), same.notes.len()), (0, 1));

    let destroy = InfraPlan::to_destroy(
        &demo.location,
        &demo.location.scope(&demo.options),
        &found,
        false,
    );
    assert!(
        destroy
            .changes
            .iter()
            .all(|change| !["queue", "service-linked-role"].contains(&change.kind))
    );
    assert_eq!(destroy.changes.len(), found.len() - 2);

    let InfraResource::Queue(queue) = &mut found[0].resource else {
        panic!("the queue comes first")
    };
    queue.encrypted = false;
    assert_eq!(InfraPlan::to_apply(&demo, &found).blocked().count(), 1);
}

#[test]
fn a_role_in_an_instance_profile_goes_only_by_force() {
    let demo = demo();
    let mut found = applied(&demo);
    found
        .iter_mut()
        .find(|found| found.resource.name().ends_with("linux-node"))
        .unwrap()
        .profiles
        .push("p".into());
    let blocked = |force| {
        InfraPlan::to_destroy(
            &demo.location,
            &demo.location.scope(&demo.options),
            &found,
            force,
        )
        .blocked()
        .count()
    };
    assert_eq!((blocked(false), blocked(true)), (1, 0));
}

#[test]
fn an_association_of_a_part_that_was_not_chosen_stays() {
    let nodes = described(
        "demo",
        "us-east-1",
        Options {
            parts: [InfraPart::NodeRoles].into(),
            ..Options::default()
        },
    );
    let mut found = applied(&nodes);
    found.extend(
        applied(&demo())
            .into_iter()
            .filter(|found| found.resource.kind() == "pod-identity"),
    );
    assert_eq!(InfraPlan::to_apply(&nodes, &found), InfraPlan::default());
}

#[test]
fn a_new_tag_replaces_nothing_and_no_tag_or_boundary_is_ever_removed() {
    let options = Options {
        tags: [("team".to_owned(), "infra".to_owned())].into(),
        permissions_boundary: Some("arn:aws:iam::012345678901:policy/boundary".into()),
        ..Options::default()
    };
    let governed = described("demo", "us-east-1", options);
    let plan = InfraPlan::to_apply(&governed, &applied(&demo()));
    assert_eq!(plan.changes.len(), governed.resources.len() - 1);
    for change in &plan.changes {
        let fields = Vec::from_iter(change.differences.iter().map(|it| it.field.as_str()));
        let expected = &["permissionsBoundary", "tags.team"][usize::from(change.kind != "role")..];
        assert_eq!(
            (change.action, fields.as_slice()),
            (ResourceAction::Update, expected)
        );
    }

    let mut found = applied(&governed);
    for found in &mut found {
        found.tags.extend(governed.options.tags.clone());
    }
    assert_eq!(InfraPlan::to_apply(&governed, &found).changes, []);
    assert_eq!(InfraPlan::to_apply(&demo(), &found).changes, []);
}
