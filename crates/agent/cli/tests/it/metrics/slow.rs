//! Tests that a slow kubelet delays nothing that cgroups tell.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::routing::get;
use joiner_testbed::{Loopback, until};
use serde_json::json;
use tokio::sync::Semaphore;

use super::Agent;
use super::machine::{self, System, UID};
use crate::running::Site;

#[test]
fn reports_go_out_while_the_summary_hangs_and_gain_its_file_systems_when_it_comes() {
    let site = Site::new();
    machine::write_node(site.node.root(), 1);
    machine::write_web(site.node.root(), System::CgroupV2, UID, 1);
    let answers = Arc::new(Semaphore::new(0));
    let calls = Arc::new(AtomicUsize::new(0));
    let (allowed, called) = (answers.clone(), calls.clone());
    let summary = async move || {
        called.fetch_add(1, Relaxed);
        allowed.acquire().await.unwrap().forget();
        machine::summary(UID, 1).to_string()
    };
    let kubelet = Router::new()
        .route(
            "/pods",
            get(json!({"items": [machine::web(1)]}).to_string()),
        )
        .route("/stats/summary", get(summary));
    let kubelet = Loopback::serve(kubelet);
    let insights = json!({"enhanced_container_insights": true, "metrics_collection_interval": 1});
    let config = json!({"logs": {"metrics_collected": {"kubernetes": insights}}});
    let agent = Agent::start(&site, &config, &["--kubelet-url", &kubelet.endpoint()]);
    let count = |kind: &str| {
        let records = site.records();
        records.iter().filter(|it| it["Type"] == kind).count()
    };
    until("three reports", || count("Pod") >= 3);
    // Had each report waited for a call of its own to time out, the kubelet would have had more.
    assert!(
        calls.load(Relaxed) < count("Pod"),
        "{}",
        agent.process.log()
    );
    assert_eq!(count("ContainerFS"), 0);
    // One answer could go to a call that the agent has just given up.
    answers.add_permits(1000);
    until("the file systems", || count("ContainerFS") > 0);
}
