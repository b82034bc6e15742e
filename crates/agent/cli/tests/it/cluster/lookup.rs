//! How a node's agent without cluster DNS finds the cluster agent. A real API server refuses
//! endpoints on the loopback, so this one is a stand-in.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};

use axum::routing::{get, post};
use axum::{Json, Router};
use joiner_agent_base::lookup::ClusterAgentClient;
use joiner_testbed::Loopback;
use serde_json::{Value, json};

fn replica(name: &'static str) -> (Loopback, u16) {
    let server = Loopback::serve(Router::new().route("/name", post(Json(name))));
    let url = reqwest::Url::parse(&server.endpoint()).unwrap();
    (server, url.port().unwrap())
}

#[test]
fn a_ready_endpoint_is_found_once_and_again_when_it_fails() {
    let (_first, first_port) = replica("first");
    let (_second, second_port) = replica("second");
    let port = Arc::new(AtomicU16::new(first_port));
    let lists = Arc::new(AtomicUsize::new(0));
    let list = |item: Value| Json(json!({"metadata": {}, "items": [item]}));
    let ports = json!([{"name": "status", "port": 2023}, {"name": "cluster", "port": 2021}]);
    let service = list(json!({"metadata": {"name": "agent"}, "spec": {"ports": ports}}));
    let (current, counted) = (port.clone(), lists.clone());
    let slices = move || async move {
        counted.fetch_add(1, Ordering::Relaxed);
        list(json!({
            "metadata": {"name": "agent-a"},
            "ports": [
                {"name": "status", "port": 1},
                {"name": "cluster", "port": current.load(Ordering::Relaxed)},
            ],
            "endpoints": [
                {"addresses": ["127.0.0.2"], "conditions": {"ready": false}},
                {"addresses": ["127.0.0.1"], "conditions": {"ready": true}},
            ],
        }))
    };
    let api = Loopback::serve(
        Router::new()
            .route("/api/v1/namespaces/watch/services", get(service))
            .route(
                "/apis/discovery.k8s.io/v1/namespaces/watch/endpointslices",
                get(slices),
            ),
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(async {
        let config = kube::Config::new(api.endpoint().parse().unwrap());
        let url = "http://agent.watch.svc:2021".parse().unwrap();
        let client = ClusterAgentClient::new(url, config.try_into().ok(), false).unwrap();
        let patience = std::time::Duration::from_secs(120);
        let ask = async |route| client.ask::<String>(route, &(), patience).await.ok();
        assert_eq!(ask("/name").await.unwrap(), "first");
        port.store(second_port, Ordering::Relaxed);
        assert_eq!(ask("/name").await.unwrap(), "first");
        assert_eq!(ask("/broken").await, None);
        assert_eq!(ask("/name").await.unwrap(), "second");
    });
    assert_eq!(lists.load(Ordering::Relaxed), 2);
}
