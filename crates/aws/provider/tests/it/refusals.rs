//! What the engine does when EC2 throttles a fleet or refuses an instance type, through the real SDK.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::cloud::{ErrorKind, LaunchOutcome};
use joiner_model::{CapacityType, ConditionType, NodePool, Object};
use joiner_scenarios::*;
use joiner_testbed::aws::StrictAws;
use serde_json::{Value, json};

use crate::engine::{World, fleets};
use crate::support::*;

const THREE: [&str; 3] = ["c5.large", "m5.large", "r5.large"];

/// Returns every instance type that a fleet has named.
fn asked_types(strict: &StrictAws) -> BTreeSet<String> {
    let all = fleets(strict).into_iter().flat_map(|fleet| fleet.params.0);
    all.filter(|(key, _)| key.ends_with(".InstanceType"))
        .map(|(_, name)| name)
        .collect()
}

fn edit_type(strict: &StrictAws, name: &str, change: impl FnOnce(&mut Value)) {
    strict.edit("DescribeInstanceTypes", |all| {
        change(
            all.iter_mut()
                .find(|one| one["instanceType"] == name)
                .unwrap(),
        )
    });
}

fn keep_out_of_clusters(strict: &StrictAws, name: &str) {
    edit_type(strict, name, |described| {
        described["placementGroupInfo"]["supportedStrategies"] = json!(["partition", "spread"]);
    });
}

fn use_class(sim: &mut Sim, changes: Value) {
    sim.apply(Object::from(ClassBuilder(class(changes))));
}

fn use_cluster_group(sim: &mut Sim, strict: &StrictAws) {
    let group = json!({"groupId": "pg-01", "state": "available", "strategy": "cluster"});
    strict.edit("DescribePlacementGroups", |all| all.push(group));
    use_class(sim, json!({"placementGroupSelector": {"id": "pg-01"}}));
}

#[test]
fn a_throttle_inside_a_response_is_waited_out_with_the_same_claim() {
    let World {
        mut sim, strict, ..
    } = World::new(1, false);
    strict.set_fleet_error(Some(("RequestLimitExceeded", "Request limit exceeded.")));
    sim.apply(pool("default").types(&THREE).spot());
    sim.apply(deployment("web", 1).cpu("1"));
    sim.run_for(mins(1));
    assert!(
        (4..=7).contains(&fleets(&strict).len()),
        "{}",
        sim.describe()
    );
    assert!(
        sim.engine()
            .unwrap()
            .index()
            .unavailable_offerings()
            .is_empty()
    );
    strict.set_fleet_error(None);
    sim.expect(mins(2), Sim::all_running);
    assert_eq!(sim.log.counters["karpenter_nodeclaims_created_total"], 1);
}

#[tokio::test]
async fn fillers_count_as_shortages_only_if_they_stand_alone() {
    let account = Account::new();
    let class = account.ready(class(json!({}))).await;
    let filler = "Failed to fulfill capacity. Please review errors in the response.";
    let profile = "Value (node) for parameter iamInstanceProfile.name is invalid.";
    let role = "not authorized to perform: iam:PassRole on resource: arn:aws:iam::1:role/node";
    for (code, message, marked) in [
        ("Unsupported", "Not in this zone.", Ok(1)),
        (
            "InvalidFleetConfiguration",
            "The instance type is not in that Availability Zone.",
            Ok(1),
        ),
        ("UnfulfillableCapacity", filler, Ok(9)),
        ("InternalError", "Try again.", Err(ErrorKind::Unavailable)),
        ("InvalidParameterValue", profile, Err(ErrorKind::Invalid)),
        ("UnauthorizedOperation", role, Err(ErrorKind::Denied)),
    ] {
        account.strict.set_fleet_error(Some((code, message)));
        let launch = launch_of(&class, code, &THREE, CapacityType::Spot);
        let found = match account.launch(&launch).await {
            LaunchOutcome::NoCapacity {
                unavailable_offerings,
                ..
            } => {
                assert!(unavailable_offerings.iter().all(|one| one.zone.is_some()));
                Ok(unavailable_offerings.len())
            }
            LaunchOutcome::Refused {
                error,
                token_spent: true,
            } => Err(error.kind),
            other => panic!("{other:?}"),
        };
        assert_eq!(found, marked, "{code}");
    }
}

#[test]
fn a_type_that_the_placement_group_or_connection_tracking_rules_out_is_never_asked_for() {
    for is_grouped in [true, false] {
        let World {
            mut sim, strict, ..
        } = World::new(1, false);
        if is_grouped {
            keep_out_of_clusters(&strict, "c5.large");
            use_cluster_group(&mut sim, &strict);
        } else {
            edit_type(&strict, "c5.large", |described| {
                described["hypervisor"] = "xen".into()
            });
            use_class(&mut sim, json!({"connectionTracking": {"udpTimeout": 30}}));
        }
        sim.apply(pool("default").types(&THREE[..2]));
        sim.apply(deployment("web", 1).cpu("1"));
        sim.expect(mins(2), Sim::all_running);
        assert_eq!(asked_types(&strict), ["m5.large".to_owned()].into());
    }
}

#[test]
fn a_type_that_is_refused_unforeseen_is_asked_for_once() {
    let World {
        mut sim, strict, ..
    } = World::new(1, false);
    use_cluster_group(&mut sim, &strict);
    sim.apply(pool("default").types(&THREE[..2]).never_consolidate());
    sim.run_for(mins(1));
    // The catalogue that was loaded does not know of this.
    keep_out_of_clusters(&strict, "c5.large");
    sim.apply(deployment("web", 1).cpu("1500m"));
    sim.expect(secs(90), Sim::all_running);
    sim.run_for(mins(10));
    sim.scale("web", 3);
    sim.expect(secs(90), |sim| sim.cloud.launches() == 3);
    let mut asking = fleets(&strict);
    asking.retain(|fleet| fleet.params.0.values().any(|value| value == "c5.large"));
    assert_eq!(asking.len(), 1);
    assert!(
        sim.log.recorded("InstanceTypeUnusable")[0]
            .message
            .contains("c5.large")
    );
}

#[test]
fn under_a_policy_that_allows_one_type_the_class_is_ready_and_launches_it() {
    for listed in [&THREE[2..], &THREE[..]] {
        let World {
            mut sim, strict, ..
        } = World::new(1, false);
        strict.allow_only_types(&["r5.large"]);
        sim.apply(pool("default").types(listed));
        sim.apply(deployment("web", 8).cpu("1500m"));
        sim.expect(mins(2), Sim::all_running);
        assert!(sim.log.decided("backed_off").is_empty());
        assert_eq!(strict.instances().len(), 8);
    }
}

#[tokio::test]
async fn a_class_whose_pools_allow_only_denied_types_is_not_valid() {
    let account = Account::new();
    account.strict.allow_only_types(&["m5.large", "m6g.large"]);
    let validation = async |types: &[&str]| {
        let pools: Vec<Arc<NodePool>> = vec![Arc::new(pool("default").types(types).0)];
        let mut resolved = account.resolve_for(&class(json!({})), pools).await;
        let problem = resolved
            .problems
            .remove(&ConditionType::ValidationSucceeded);
        problem.map(|problem| problem.reason)
    };
    let denied = validation(&["c5.large", "r5.large"]).await;
    assert_eq!(denied.as_deref(), Some("RunInstancesAuthCheckFailed"));
    assert_eq!(validation(&["c5.large", "m6g.large"]).await, None);
    let last = account
        .strict
        .requests_for("ec2:RunInstances")
        .pop()
        .unwrap()
        .params;
    let template = &account.strict.templates()[last.get("LaunchTemplate.LaunchTemplateName")];
    assert_eq!(
        (
            last.get("InstanceType"),
            template.get("LaunchTemplateData.ImageId")
        ),
        ("m6g.large", "ami-0a12023a")
    );
}

#[test]
fn a_capacity_block_of_a_type_without_a_price_is_used_and_nothing_else_of_that_type() {
    const UNPRICED: &str = "p5e.48xlarge";
    let World {
        mut sim, strict, ..
    } = World::new(1, false);
    strict.edit("DescribeInstanceTypes", |all| {
        let mut described = all[0].clone();
        described["instanceType"] = UNPRICED.into();
        all.push(described);
    });
    let offering = json!({"instanceType": UNPRICED, "location": ZONE_A});
    strict.edit("DescribeInstanceTypeOfferings", |all| all.push(offering));
    let block = json!({
        "capacityReservationId": "cr-1",
        "instanceType": UNPRICED,
        "availabilityZone": ZONE_A,
        "state": "active",
        "ownerId": "123456789012",
        "instanceMatchCriteria": "targeted",
        "reservationType": "capacity-block",
        "availableInstanceCount": 1,
    });
    strict.edit("DescribeCapacityReservations", |all| all.push(block));
    use_class(
        &mut sim,
        json!({"capacityReservationSelectorTerms": [{"id": "cr-1"}]}),
    );
    sim.apply(
        pool("default")
            .types(&[UNPRICED])
            .capacity_types(&CapacityType::ALL),
    );
    sim.apply(deployment("train", 2).cpu("1500m"));
    sim.run_for(mins(3));
    let [fleet] = &fleets(&strict)[..] else {
        panic!("{}", sim.describe())
    };
    let market = fleet
        .params
        .get("TargetCapacitySpecification.DefaultTargetCapacityType");
    assert_eq!((market, sim.waiting_pods().len()), ("capacity-block", 1));
}
