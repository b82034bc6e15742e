//! Tests the Windows program's metrics and listeners. `.ci/checks/windows` runs them under Wine.

#[expect(dead_code, reason = "most of it describes Linux")]
#[path = "metrics/machine.rs"]
mod machine;

use std::fs::{self, File};
use std::future::ready;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use serde_json::json;
use tokio::runtime::Runtime;

use crate::node::Node;

/// Starts a kubelet whose every summary is one step later than the last, and returns its URL.
fn serve_kubelet(runtime: &Runtime) -> String {
    let steps = Arc::new(AtomicU64::new(1));
    let summary = move || {
        ready(machine::summary(machine::UID, steps.fetch_add(1, Ordering::Relaxed)).to_string())
    };
    let pods = json!({"items": [machine::web(0)]}).to_string();
    let routes = Router::new()
        .route("/pods", get(pods))
        .route("/stats/summary", get(summary));
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, routes).into_future());
    url
}

#[test]
fn container_insights_statsd_and_segments_come_through() {
    let node = Node::new();
    let runtime = Runtime::new().unwrap();
    let sockets = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let [statsd, xray] = sockets
        .each_ref()
        .map(|socket| socket.local_addr().unwrap());
    let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
    drop(sockets);
    let config = json!({
        "logs": {
            "force_flush_interval": 0,
            "metrics_collected": {"kubernetes": {"metrics_collection_interval": 1}},
        },
        "metrics": {
            "metrics_collected": {
                "statsd": {"service_address": statsd, "metrics_aggregation_interval": 1},
            },
        },
        "traces": {
            "traces_collected": {
                "xray": {"bind_address": xray, "tcp_proxy": {"bind_address": "127.0.0.1:0"}},
            },
        },
    });
    let mut command = node.run();
    let output = File::create(node.path("output")).unwrap();
    command.args([
        "--only=metrics,traces",
        "--dry-run",
        "--kubelet-url",
        &serve_kubelet(&runtime),
        "--config",
    ]);
    command
        .arg(node.config(&config))
        .stdout(output.try_clone().unwrap())
        .stderr(output);
    let mut agent = command.spawn().unwrap();

    let segment = json!({
        "name": "checkout",
        "id": "0123456789abcdef",
        "trace_id": "1-1-1",
        "start_time": 1,
        "end_time": 2,
    });
    let segment = format!("{}\n{segment}", json!({"format": "json", "version": 1}));
    let wanted = [
        r#""OperatingSystem":"windows""#,
        r#""pod_cpu_usage_total":400,"#,
        r#""orders":7"#,
        "checkout",
    ];
    let printed = || {
        fs::read_to_string(node.path("output"))
            .unwrap()
            .replace('\\', "")
    };
    let arrived = (0..1200).any(|_| {
        // Windows fails a send when an earlier datagram found the port closed, so the result is
        // ignored.
        let _ = sender.send_to(b"orders:7|g", statsd);
        let _ = sender.send_to(segment.as_bytes(), xray);
        std::thread::sleep(Duration::from_millis(100));
        wanted.iter().all(|part| printed().contains(part))
    });
    agent.kill().unwrap();
    agent.wait().unwrap();
    assert!(arrived, "{}", printed());
}
