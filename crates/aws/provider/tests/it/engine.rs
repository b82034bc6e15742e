//! Runs the engine on a simulated cluster and clock, with launches that go through the real SDK.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use joiner_model::cloud::{
    CLAIM_TAG, CloudCall, CloudError, CloudReply, ErrorKind, LaunchOutcome, TOKEN_TAG, instance_id,
};
use joiner_model::{Object, SignedDuration, Timestamp};
use joiner_scenarios::*;
use joiner_testbed::aws::{Fault, Request, StrictAws, tags_of};
use serde_json::json;

use crate::support::{REGION, class, connect, settings};

/// EC2 does not list a new instance for this long, on the simulated clock.
const LAG: SignedDuration = SignedDuration::from_secs(20);

/// A simulated cluster whose cloud is the provider.
pub struct World {
    pub sim: Sim,
    pub strict: Rc<StrictAws>,
    /// This is set when the controller dies, so that the provider loses its caches too.
    restart: Rc<Cell<bool>>,
}

impl World {
    /// With `jitter`, each call sees candidates in another order, as if their prices had changed.
    pub fn new(seed: u64, jitter: bool) -> Self {
        Self::at_rate(seed, jitter, 1000.0)
    }

    fn at_rate(seed: u64, jitter: bool, rate_factor: f64) -> Self {
        let strict = Rc::new(StrictAws::alone(REGION));
        let restart = Rc::new(Cell::new(false));
        let settings = joiner_aws_provider::AwsSettings {
            rate_factor,
            ..settings()
        };
        strict.set_rate_factor(settings.rate_factor);
        let mut sim = Sim::at(Timestamp::now(), catalog_of(&["c5", "m5", "r5"]), seed);
        // The engine tags instances with this name, and the provider lists only those that have its own.
        sim.config.cluster_name.clone_from(&settings.cluster_name);
        sim.apply(Object::from(ClassBuilder(class(json!({})))));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let server = strict.clone();
        let restarted = restart.clone();
        let mut aws = None;
        let mut born = BTreeMap::new();
        let mut turn = 0;
        sim.intercept_cloud(move |now, call| {
            let _inside = runtime.enter();
            aws.take_if(|_| restarted.take());
            let aws = aws.get_or_insert_with(|| connect(&server, REGION, settings.clone()));
            let mut call = call.clone();
            match &mut call {
                CloudCall::Interruption(_) => return None,
                CloudCall::Terminate { id }
                    if born.get(id).is_some_and(|born| now < *born + LAG) =>
                {
                    return Some(CloudReply::Failed(CloudError::new(
                        ErrorKind::NotFound,
                        "NotFound",
                        "",
                    )));
                }
                CloudCall::Launch(launch) if jitter => {
                    turn += 1;
                    let candidates = &mut std::sync::Arc::make_mut(launch).candidates;
                    let first = turn % candidates.len();
                    candidates.rotate_left(first);
                }
                _ => {}
            }
            let mut reply = runtime.block_on(aws.call(call));
            server.edit("DescribeInstances", |all| {
                born.extend(
                    all[born.len()..]
                        .iter()
                        .map(|new| (new["instanceId"].as_str().unwrap().to_owned(), now)),
                );
            });
            on_simulated_clock(&mut reply, now, &born);
            Some(reply)
        });
        Self {
            sim,
            strict,
            restart,
        }
    }
}

/// Returns the fleets that were asked for, without the dry runs.
pub fn fleets(strict: &StrictAws) -> Vec<Request> {
    let mut fleets = strict.requests_for("ec2:CreateFleet");
    fleets.retain(|request| !request.is_dry_run());
    fleets
}

fn on_simulated_clock(reply: &mut CloudReply, now: Timestamp, born: &BTreeMap<String, Timestamp>) {
    match reply {
        CloudReply::Launch {
            outcome: LaunchOutcome::Launched { instances, .. },
            ..
        } => instances
            .iter_mut()
            .for_each(|instance| instance.launched = born[&instance.id]),
        CloudReply::Instances(instances) => {
            instances
                .iter_mut()
                .for_each(|instance| instance.launched = born[&instance.id]);
            instances.retain(|instance| instance.launched + LAG <= now);
        }
        _ => {}
    }
}

/// `JOINER_TEST_NODES=1000` is the full size.
#[test]
fn launches_with_faults_and_crashes_create_one_instance_each() {
    const WAVE: usize = 25;
    let nodes = std::env::var("JOINER_TEST_NODES")
        .map_or(150, |count| count.parse::<usize>().unwrap())
        / WAVE
        * WAVE;
    let World {
        mut sim,
        strict,
        restart,
    } = World::new(1, true);
    strict.inject_faults(0.2, 1);
    // The provider's own retries hide most faults, so some launches lose more answers than it
    // retries.
    let mut tries = BTreeMap::<_, u32>::new();
    strict.intercept(move |request| {
        let token = request.params.get("ClientToken");
        let tries = tries
            .entry(token.to_owned())
            .and_modify(|tries| *tries += 1)
            .or_insert(1);
        (token.starts_with(['0', '1', '2', '3', '4']) && *tries <= 8).then_some(Fault::LoseAnswer)
    });
    sim.delays.jitter = 20.0;
    sim.delays.restart = secs(1);
    sim.apply(
        pool("default")
            .types(&["c5.large", "m5.large", "r5.large"])
            .spot()
            .never_consolidate(),
    );
    sim.apply(deployment("web", 0).cpu("1500m"));
    let launched = || strict.edit("DescribeInstances", |all| all.len());
    for wanted in (WAVE..=nodes).step_by(WAVE) {
        // A few pods come first, so that each wave has both single and shared fleets.
        let few = wanted - WAVE + 3;
        sim.scale("web", few as u32);
        sim.expect(hours(1), |sim| sim.cluster().claims().count() >= few);
        sim.scale("web", wanted as u32);
        let midway = wanted - sim.rng.usize(..WAVE);
        sim.expect(hours(1), |_| launched() >= midway);
        sim.crash();
        restart.set(true);
        strict.set_price_factor(1.0 + sim.rng.f64());
    }
    sim.expect(hours(1), Sim::all_running);
    sim.run_for(mins(5));

    let instances = strict.instances();
    let mismatches = strict
        .requests()
        .iter()
        .filter(|request| request.error.as_deref() == Some("IdempotentParameterMismatch"))
        .count();
    println!(
        "{} crashes, {mismatches} mismatches, {} instances, {:#?}",
        sim.log.crashes,
        instances.len(),
        strict.counts()
    );
    assert!(
        mismatches > 0 && sim.log.violations.is_empty(),
        "{}",
        sim.describe()
    );
    let ended = instances
        .iter()
        .find(|one| one["instanceState"]["name"] != "running");
    assert!(
        ended.is_none(),
        "{ended:?} was bought in vain:\n{}",
        sim.story()
    );
    let bought_for: BTreeSet<_> = instances
        .iter()
        .map(|instance| tags_of(instance)[CLAIM_TAG].clone())
        .collect();
    assert_eq!(bought_for.len(), instances.len(), "a claim bought twice");
    let is_shared = |instance: &&serde_json::Value| tags_of(instance).contains_key(TOKEN_TAG);
    assert!((nodes / 2..nodes).contains(&instances.iter().filter(is_shared).count()));
    let running = instances
        .iter()
        .filter(|instance| instance["instanceState"]["name"] == "running");
    let running: BTreeSet<_> = running
        .map(|instance| instance["instanceId"].as_str())
        .collect();
    let claimed: BTreeSet<_> = sim
        .cluster()
        .claims()
        .map(|claim| instance_id(claim.status.provider_id.as_deref()?))
        .collect();
    assert_eq!((running.len(), &running), (nodes, &claimed));
}

/// The provider's calls take real time here, one after another, and the simulated cluster takes none.
#[test]
fn a_thousand_nodes_launch_within_the_request_rates() {
    let World {
        mut sim, strict, ..
    } = World::at_rate(1, false, 1.0);
    sim.apply(pool("default").types(&["c5.large", "m5.large", "r5.large"]));
    for (name, memory) in [
        ("small", "2Gi"),
        ("medium", "5Gi"),
        ("large", "11Gi"),
        ("tiny", "1Gi"),
    ] {
        sim.apply(
            deployment(name, 250)
                .cpu("1500m")
                .memory(memory)
                .spread(keys::ZONE),
        );
    }
    sim.expect(mins(1), |sim| sim.cluster().claims().next().is_some());
    let started = std::time::Instant::now();
    sim.expect(mins(1), |sim| sim.cloud.launches() == 1000);
    println!("{:.1?} for {:#?}", started.elapsed(), strict.counts());
    // The provider sends 40 fleets at once, and five in each second after that.
    assert!(fleets(&strict).len() <= 40, "{:?}", strict.counts());
    assert_eq!((strict.instances().len(), strict.over_rate()), (1000, 0));
}

#[test]
fn with_no_capacity_for_the_first_choice_the_same_fleet_launches_another_type() {
    let World {
        mut sim, strict, ..
    } = World::new(1, false);
    strict
        .set_shortage(|name, _, _| (name == "c5.large").then_some("InsufficientInstanceCapacity"));
    sim.apply(
        pool("default")
            .types(&["c5.large", "m5.large"])
            .require(keys::ZONE, &[ZONES[0]]),
    );
    sim.apply(deployment("web", 1).cpu("1"));
    sim.expect(mins(5), Sim::all_running);
    assert_eq!(fleets(&strict).len(), 1);
    let first = "LaunchTemplateConfigs.1.Overrides.1.InstanceType";
    assert_eq!(fleets(&strict)[0].params.get(first), "c5.large");
    assert_eq!(strict.instances()[0]["instanceType"], "m5.large");
}
