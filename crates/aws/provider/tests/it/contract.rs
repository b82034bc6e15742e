//! What the engine may expect of a cloud. Each test runs against the simulated cloud, and against
//! the provider with the real SDK, so that simulations meet the outcomes that AWS gives.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_model::cloud::request::{self, Request};
use joiner_model::cloud::{
    CLAIM_TAG, CloudCall, CloudError, CloudReply, ErrorKind, Instance, Launch, LaunchOutcome,
};
use joiner_model::{CapacityReservation, CapacityType, NodeClass, UnavailableOffering};
use joiner_scenarios::{ZONES, catalog_of, hours};
use joiner_sim_memory::{CloudFaults, START, SimCloud};
use joiner_testbed::aws::{Fault, Reply, TYPES};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::support::*;

const FIRST: &str = "c5.large";
const SECOND: &str = "m5.large";
/// The reservation `cr-1` has this many free slots of [`SECOND`] in the first zone.
const SLOTS: u32 = 2;

/// What is wrong with a cloud until further notice.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    None,
    LostReplies,
    ThrottledCalls,
    ThrottledFleets,
    NoCapacityFor(&'static str),
    NoCapacityIn(&'static str),
    Refuses(&'static str),
    NewInstancesDoNotShow,
}

/// A cloud that can be put in trouble.
trait Cloud {
    fn call(&mut self, call: CloudCall) -> CloudReply;
    fn suffer(&mut self, trouble: Trouble);
    /// Counts the instances that were ever launched, whatever the replies said.
    fn bought(&self) -> usize;
}

impl Cloud for SimCloud {
    fn call(&mut self, call: CloudCall) -> CloudReply {
        SimCloud::call(self, START, &call)
    }

    fn suffer(&mut self, trouble: Trouble) {
        self.faults = CloudFaults::default();
        self.shortages.clear();
        self.refused_types.clear();
        let mut shortage = UnavailableOffering::default();
        match trouble {
            Trouble::None => {}
            Trouble::LostReplies => self.faults.lost_replies = 1.0,
            Trouble::ThrottledCalls => self.faults.errors = 1.0,
            Trouble::ThrottledFleets => self.faults.throttled_fleets = 1.0,
            Trouble::NoCapacityFor(name) => shortage.instance_type = Some(name.into()),
            Trouble::NoCapacityIn(zone) => shortage.zone = Some(zone.into()),
            Trouble::Refuses(name) => self.refused_types = [name.into()].into(),
            Trouble::NewInstancesDoNotShow => self.faults.visibility_delay = hours(1),
        }
        if shortage != UnavailableOffering::default() {
            self.shortages.push(shortage);
        }
    }

    fn bought(&self) -> usize {
        self.machines().count()
    }
}

/// The provider in front of the strict stand-in.
struct Provider {
    account: Account,
    runtime: Runtime,
}

impl Cloud for Provider {
    fn call(&mut self, call: CloudCall) -> CloudReply {
        self.runtime.block_on(self.account.aws.call(call))
    }

    fn suffer(&mut self, trouble: Trouble) {
        let strict = &self.account.strict;
        strict.stop_intercepting();
        strict.intercept(move |request| match trouble {
            _ if request.action != "ec2:CreateFleet" => None,
            Trouble::LostReplies => Some(Fault::LoseAnswer),
            Trouble::ThrottledCalls => Some(Fault::Answer(Reply::throttled(request))),
            _ => None,
        });
        let throttle = ("RequestLimitExceeded", "Request limit exceeded.");
        strict.set_fleet_error((trouble == Trouble::ThrottledFleets).then_some(throttle));
        strict.set_shortage(move |name, zone, _| match trouble {
            Trouble::NoCapacityFor(short) if short == name => Some("InsufficientInstanceCapacity"),
            Trouble::NoCapacityIn(short) if short == zone => Some("InsufficientInstanceCapacity"),
            _ => None,
        });
        let mut allowed = TYPES.map(|(name, ..)| name).to_vec();
        allowed.retain(|name| trouble != Trouble::Refuses(name));
        strict.allow_only_types(&allowed);
        let is_late = trouble == Trouble::NewInstancesDoNotShow;
        strict.set_lag(Duration::from_hours(is_late.into()));
    }

    fn bought(&self) -> usize {
        self.account.strict.instances().len()
    }
}

/// A cloud with a resolved class.
struct Subject {
    cloud: Box<dyn Cloud>,
    class: NodeClass,
}

impl Subject {
    fn simulated() -> Self {
        let mut cloud = SimCloud::new(catalog_of(&["c5", "m5"]), 1);
        let reservation = CapacityReservation {
            id: "cr-1".into(),
            instance_type: SECOND.into(),
            availability_zone: ZONE_A.into(),
            ..CapacityReservation::default()
        };
        cloud.add_reservation(reservation, SLOTS);
        Self::of(Box::new(cloud))
    }

    fn aws() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let account = runtime.block_on(async { Account::new() });
        account.reserve("cr-1", SLOTS, json!({}));
        Self::of(Box::new(Provider { account, runtime }))
    }

    fn of(cloud: Box<dyn Cloud>) -> Self {
        let class = class(json!({"capacityReservationSelectorTerms": [{"id": "cr-1"}]}));
        let mut subject = Self { cloud, class };
        let resolve = request::resolve_class(Arc::new(subject.class.clone()), Vec::new());
        let resolved = subject.ask(resolve).unwrap();
        assert_eq!(
            (resolved.problems.len(), resolved.free_slots["cr-1"]),
            (0, SLOTS)
        );
        subject.class.status = resolved.status;
        subject
    }

    fn ask<T>(&mut self, request: Request<T>) -> Result<T, CloudError> {
        request.reader.read(self.cloud.call(request.call))
    }

    /// Returns an on-demand launch in every zone, whose token is also its first claim's name.
    fn fleet(&self, token: &str, types: &[&str], count: usize) -> Launch {
        shared(
            launch_of(&self.class, token, types, CapacityType::OnDemand),
            count,
        )
    }

    fn launch(&mut self, launch: &Launch) -> LaunchOutcome {
        self.ask(request::launch(Arc::new(launch.clone())))
            .unwrap()
            .outcome
    }

    #[track_caller]
    fn launched(&mut self, launch: &Launch) -> (Vec<Instance>, Vec<UnavailableOffering>) {
        match self.launch(launch) {
            LaunchOutcome::Launched {
                instances,
                unavailable_offerings,
            } => (instances, unavailable_offerings),
            other => panic!("{other:?}"),
        }
    }

    /// Returns the offerings of a launch that must spend its token on nothing.
    #[track_caller]
    fn unavailable(&mut self, launch: &Launch) -> Vec<UnavailableOffering> {
        match self.launch(launch) {
            LaunchOutcome::NoCapacity {
                unavailable_offerings,
                token_spent: true,
                ..
            } => unavailable_offerings,
            other => panic!("{other:?}"),
        }
    }

    /// Returns whether a launch that must be throttled has spent its token.
    #[track_caller]
    fn throttled(&mut self, launch: &Launch) -> bool {
        match self.launch(launch) {
            LaunchOutcome::Refused { error, token_spent } if error.kind == ErrorKind::Throttled => {
                token_spent
            }
            other => panic!("{other:?}"),
        }
    }
}

fn ids(instances: &[Instance]) -> BTreeSet<String> {
    instances.iter().map(|one| one.id.clone()).collect()
}

fn on_demand(name: &str, zone: &str) -> UnavailableOffering {
    UnavailableOffering {
        instance_type: Some(name.into()),
        zone: Some(zone.into()),
        capacity_type: Some(CapacityType::OnDemand),
        ..UnavailableOffering::default()
    }
}

/// Makes two tests of each function, one for each cloud.
macro_rules! contract {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn simulated() {
                super::$name(super::Subject::simulated());
            }

            #[test]
            fn aws() {
                super::$name(super::Subject::aws());
            }
        }
    )+};
}

contract!(
    a_token_launches_one_fleet_though_its_reply_is_lost,
    instances_are_found_by_their_claim_or_their_shared_token,
    a_fleet_falls_back_to_other_types_and_zones,
    a_fleet_may_launch_fewer_than_it_was_asked_for,
    a_throttled_call_keeps_its_token_and_a_throttled_fleet_spends_it,
    a_refused_type_is_unavailable_for_its_class_in_every_zone,
    a_new_instance_may_be_unknown_to_other_calls,
    a_terminated_instance_is_still_found_with_its_tags,
);

fn a_token_launches_one_fleet_though_its_reply_is_lost(mut it: Subject) {
    for (token, count, bought) in [("single", 1, 1), ("shared", 4, 5)] {
        let mut launch = it.fleet(token, &[FIRST, SECOND], count);
        it.cloud.suffer(Trouble::LostReplies);
        let LaunchOutcome::Unknown { sent, .. } = it.launch(&launch) else {
            panic!("the reply was lost")
        };
        it.cloud.suffer(Trouble::None);
        let (after_a_crash, _) = it.launched(&launch);
        launch.sent_before = sent;
        assert_eq!(ids(&it.launched(&launch).0), ids(&after_a_crash));
        for changed in [
            it.fleet(token, &[SECOND], count),
            it.fleet(token, &[FIRST, SECOND], 9),
        ] {
            assert_eq!(it.launch(&changed), LaunchOutcome::TokenMismatch);
        }
        assert_eq!((after_a_crash.len(), it.cloud.bought()), (count, bought));
    }
}

fn instances_are_found_by_their_claim_or_their_shared_token(mut it: Subject) {
    let (single, _) = it.launched(&it.fleet("a", &[FIRST], 1));
    let (shared, _) = it.launched(&it.fleet("b", &[FIRST], 3));
    let mut found = |request: Request<Vec<Instance>>| ids(&it.ask(request).unwrap());
    assert_eq!(found(request::find_instance("a".into())), ids(&single));
    assert_eq!(found(request::find_fleet("b".into())), ids(&shared));
    assert!(found(request::find_instance("b".into())).is_empty());
    assert!(found(request::find_fleet("a".into())).is_empty());
    assert_eq!(found(request::list_instances()).len(), 4);
}

fn a_fleet_falls_back_to_other_types_and_zones(mut it: Subject) {
    it.cloud.suffer(Trouble::NoCapacityFor(FIRST));
    let everywhere = ZONES.map(|zone| on_demand(FIRST, zone));
    let (instances, passed) = it.launched(&it.fleet("a", &[FIRST, SECOND], 2));
    assert_eq!(
        Vec::from_iter(instances.iter().map(|one| &one.instance_type)),
        [SECOND; 2]
    );
    assert_eq!(passed, everywhere);
    assert_eq!(it.unavailable(&it.fleet("b", &[FIRST], 2)), everywhere);

    it.cloud.suffer(Trouble::NoCapacityIn(ZONE_A));
    let (instances, passed) = it.launched(&it.fleet("c", &[FIRST], 2));
    assert_eq!(
        Vec::from_iter(instances.iter().map(|one| &one.zone)),
        [ZONES[1]; 2]
    );
    assert_eq!(passed, [on_demand(FIRST, ZONE_A)]);
}

fn a_fleet_may_launch_fewer_than_it_was_asked_for(mut it: Subject) {
    let launch = shared(
        launch_of(&it.class, "a", &[SECOND], CapacityType::Reserved),
        5,
    );
    let (instances, passed) = it.launched(&launch);
    let full = UnavailableOffering {
        reservation_id: Some("cr-1".into()),
        ..UnavailableOffering::default()
    };
    assert_eq!((instances.len(), passed), (SLOTS as usize, vec![full]));
    assert_eq!(ids(&it.launched(&launch).0), ids(&instances));
}

fn a_throttled_call_keeps_its_token_and_a_throttled_fleet_spends_it(mut it: Subject) {
    let [kept, spent] = ["kept", "spent"].map(|token| it.fleet(token, &[FIRST, SECOND], 2));
    it.cloud.suffer(Trouble::ThrottledCalls);
    assert!(!it.throttled(&kept));
    it.cloud.suffer(Trouble::ThrottledFleets);
    assert!(it.throttled(&spent));
    it.cloud.suffer(Trouble::None);
    assert!(it.throttled(&spent));
    assert_eq!((it.launched(&kept).0.len(), it.cloud.bought()), (2, 2));
}

fn a_refused_type_is_unavailable_for_its_class_in_every_zone(mut it: Subject) {
    it.cloud.suffer(Trouble::Refuses(FIRST));
    let refused = [UnavailableOffering {
        capacity_type: Some(CapacityType::OnDemand),
        ..UnavailableOffering::unusable_type("default", FIRST)
    }];
    let (instances, passed) = it.launched(&it.fleet("a", &[FIRST, SECOND], 1));
    assert_eq!(
        (&*instances[0].instance_type, &passed[..]),
        (SECOND, &refused[..])
    );
    assert_eq!(it.unavailable(&it.fleet("b", &[FIRST], 1)), refused);
}

fn a_new_instance_may_be_unknown_to_other_calls(mut it: Subject) {
    it.cloud.suffer(Trouble::NewInstancesDoNotShow);
    let id = it.launched(&it.fleet("a", &[FIRST], 1)).0.remove(0).id;
    assert_eq!(it.ask(request::find_instance("a".into())), Ok(Vec::new()));
    assert_eq!(it.ask(request::describe_instance(id.clone())), Ok(None));
    let error = it.ask(request::terminate_instance(id)).unwrap_err();
    assert_eq!(error.kind, ErrorKind::NotFound);
}

/// The slots of a shared fleet would shift if a lookup left it out.
fn a_terminated_instance_is_still_found_with_its_tags(mut it: Subject) {
    let (instances, _) = it.launched(&it.fleet("a", &[FIRST], 2));
    let id = &instances[0].id;
    let tags = [(CLAIM_TAG.to_owned(), "owner".to_owned())].into();
    it.ask(request::tag_instance(id.clone(), tags)).unwrap();
    assert!(
        it.ask(request::terminate_instance(id.clone()))
            .unwrap()
            .is_ending()
    );
    let found = it.ask(request::find_fleet("a".into())).unwrap();
    assert_eq!(ids(&found), ids(&instances));
    let ended = found.iter().find(|one| one.state.is_ending()).unwrap();
    assert_eq!((&ended.id, ended.claim()), (id, Some("owner")));
}
