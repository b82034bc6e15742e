//! The account and Auto Scaling group of the node's instance, from stand-ins for the instance
//! metadata service and for EC2.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use joiner_testbed::{Loopback, eventually, free_port};
use serde_json::json;

use crate::running::Site;

const TAGS: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<DescribeTagsResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/"><requestId>1</requestId>
<tagSet><item><resourceId>i-7</resourceId><resourceType>instance</resourceType>
<key>aws:autoscaling:groupName</key><value>eks-a&amp;b</value></item></tagSet>
</DescribeTagsResponse>"#;

#[test]
fn the_group_and_image_become_dimensions_although_both_services_throttle_at_first() {
    let forms = Arc::new(Mutex::new(Vec::new()));
    let seen = forms.clone();
    let describe = move |form: String| async move {
        let mut forms = seen.lock().unwrap();
        forms.push(form);
        (forms.len() > 1)
            .then_some(TAGS)
            .ok_or(StatusCode::SERVICE_UNAVAILABLE)
    };
    let token = ([("x-aws-ec2-metadata-token-ttl-seconds", "21600")], "token");
    let document = json!({"accountId": "111122223333", "imageId": "ami-7", "instanceId": "i-7"});
    let asked = Arc::new(AtomicBool::new(false));
    let identity = move || async move {
        (asked.swap(true, Ordering::Relaxed))
            .then(|| document.to_string())
            .ok_or(StatusCode::TOO_MANY_REQUESTS)
    };
    let routes = Router::new()
        .route("/", post(describe))
        .route("/latest/api/token", put(token))
        .route("/latest/dynamic/instance-identity/document", get(identity));
    let server = Loopback::serve(routes);
    let site = Site::new();
    let port = free_port();
    let statsd = json!({"service_address": format!(":{port}"), "metrics_aggregation_interval": 1});
    let config = site.node.config(&json!({
        "logs": {"force_flush_interval": 0},
        "metrics": {
            "append_dimensions": {
                "ImageId": "${aws:ImageId}",
                "AutoScalingGroupName": "${aws:AutoScalingGroupName}",
            },
            "metrics_collected": {"statsd": statsd},
        },
    }));
    let mut command = site.command(&["--only", "metrics", "--bind", "127.0.0.1", "--config"]);
    command
        .arg(config)
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.endpoint())
        .env("AWS_EC2_METADATA_DISABLED", "false")
        .env("AWS_ENDPOINT_URL_EC2", server.endpoint());
    let _agent = site.spawn(&mut command);
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let dimensions = eventually("a metric with the group", || {
        socket.send_to(b"a:1|c", ("127.0.0.1", port)).unwrap();
        let last = site.cloudwatch.service().metrics().last().cloned()?;
        Some(last.dimensions).filter(|all| all.contains_key("AutoScalingGroupName"))
    });
    assert_eq!(
        json!(dimensions),
        json!({"AutoScalingGroupName": "eks-a&b", "ImageId": "ami-7", "metric_type": "counter"})
    );
    assert!(forms.lock().unwrap()[1].contains("Filter.1.Name=resource-id&Filter.1.Value.1=i-7&"));
}
