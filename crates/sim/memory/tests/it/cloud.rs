//! The simulated cloud behaves as EC2 does.

use joiner_model::cloud::{
    CloudCall, CloudReply, Instance, Launch, LaunchCandidate, LaunchOutcome,
};
use joiner_model::interruption::{Call, NoticeKind, Reply};
use joiner_model::{Offering, Timestamp, UnavailableOffering};
use joiner_scenarios::*;
use joiner_sim_memory::{BootStage, START, SimCloud};

fn cloud() -> SimCloud {
    SimCloud::new(catalog_of(&["c6a"]), 1)
}

fn at(seconds: i64) -> Timestamp {
    START.checked_add(secs(seconds)).unwrap()
}

fn launch(cloud: &mut SimCloud, token: &str, types: &[(&str, f64)]) -> LaunchOutcome {
    let candidate = |&(name, price): &(&str, f64)| LaunchCandidate {
        instance_type: name.into(),
        offerings: vec![Offering {
            zone: ZONES[0].into(),
            price,
            ..Offering::default()
        }],
        ..LaunchCandidate::default()
    };
    let launch = Launch {
        token: token.into(),
        candidates: types.iter().map(candidate).collect(),
        ..Launch::default()
    };
    match cloud.call(START, &CloudCall::Launch(launch.into())) {
        CloudReply::Launch { outcome, .. } => outcome,
        other => panic!("{other:?}"),
    }
}

fn launched(outcome: LaunchOutcome) -> Instance {
    let LaunchOutcome::Launched { mut instances, .. } = outcome else {
        panic!("{outcome:?}")
    };
    instances.remove(0)
}

const TWO: [(&str, f64); 2] = [("c6a.xlarge", 2.0), ("c6a.large", 1.0)];

#[test]
fn a_token_buys_one_machine_also_across_a_lost_reply_and_a_restart() {
    let mut first = cloud();
    first.faults.lost_replies = 1.0;
    assert!(matches!(
        launch(&mut first, "a", &TWO),
        LaunchOutcome::Unknown { .. }
    ));
    let mut second = cloud();
    second.restore(&first.save()).unwrap();
    let instance = launched(launch(&mut second, "a", &TWO));
    assert_eq!(
        (instance.instance_type.as_str(), second.running().count()),
        ("c6a.large", 1)
    );
    assert_eq!(
        launch(&mut second, "a", &TWO[..1]),
        LaunchOutcome::TokenMismatch
    );
    assert_ne!(launched(launch(&mut second, "b", &TWO)).id, instance.id);
    assert!(
        second
            .restore(r#"{"version": 2}"#)
            .unwrap_err()
            .to_string()
            .contains("version 2")
    );
}

#[test]
fn a_shortage_gives_the_next_type_or_nothing() {
    let mut cloud = cloud();
    cloud.shortages.push(UnavailableOffering {
        instance_type: Some("c6a.large".into()),
        ..UnavailableOffering::default()
    });
    assert_eq!(
        launched(launch(&mut cloud, "a", &TWO)).instance_type,
        "c6a.xlarge"
    );
    assert!(
        matches!(launch(&mut cloud, "b", &TWO[1..]), LaunchOutcome::NoCapacity { unavailable_offerings, .. } if unavailable_offerings.len() == 1)
    );
}

#[test]
fn a_new_instance_shows_late_and_is_paid_for_until_it_shuts_down() {
    let mut cloud = cloud();
    cloud.faults.visibility_delay = secs(10);
    let id = launched(launch(&mut cloud, "a", &TWO)).id;
    let terminate = CloudCall::Terminate { id: id.clone() };
    assert!(matches!(
        cloud.call(at(5), &terminate),
        CloudReply::Failed(_)
    ));
    cloud.advance(at(100));
    let node = cloud
        .machine(&id)
        .and_then(|machine| machine.node())
        .unwrap();
    assert_eq!(
        (node.allocatable.cpu, node.conditions.is_true("Ready")),
        (1930, true)
    );
    assert!(matches!(
        cloud.call(at(1800), &terminate),
        CloudReply::Terminating(_)
    ));
    assert_eq!(
        (
            cloud.machine(&id).unwrap().stage,
            cloud.total_cost(at(9000))
        ),
        (BootStage::Off, 0.5)
    );
}

#[test]
fn a_message_comes_again_until_it_is_deleted() {
    let mut cloud = cloud();
    cloud.announce(START, "i-1", NoticeKind::Rebalance);
    let receive = CloudCall::Interruption(Call::Receive { queue: "q".into() });
    cloud.call(START, &receive);
    assert!(!cloud.has_messages(at(19)));
    let CloudReply::Interruption(Reply::Messages(again)) = cloud.call(at(20), &receive) else {
        panic!("no messages")
    };
    let receipts = vec![again[0].receipt.clone()];
    cloud.call(
        at(20),
        &CloudCall::Interruption(Call::Delete {
            queue: "q".into(),
            receipts,
        }),
    );
    assert_eq!(cloud.queue_length(at(20)), 0);
}
