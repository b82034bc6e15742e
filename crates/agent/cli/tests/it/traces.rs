//! Tests traces in the real program, between its listeners and the strict X-Ray and CloudWatch.

mod delivery;
mod limits;

mod parity;
mod sdks;
mod segments;
mod signals;

use std::net::{TcpStream, UdpSocket};
use std::process::Command;

use joiner_testbed::xray::XRay;
use joiner_testbed::{Process, eventually, free_port, http_get, otlp_samples, until};
use prost::Message;
use serde_json::{Value, json};

use crate::running::Site;

const PROTOBUF: (&str, &str) = ("content-type", "application/x-protobuf");
const JSON: (&str, &str) = ("content-type", "application/json");

#[derive(Clone, Copy)]
enum Port {
    SignalsGrpc,
    SignalsHttp,
    Grpc,
    Http,
    /// The port of the X-Ray daemon's UDP protocol, and of the sampling proxy.
    XRay,
    Health,
}

struct Agent {
    process: Process,
    site: Site,
    xray: XRay,
    ports: [u16; 6],
}

fn merge(base: &mut Value, more: &Value) {
    match more.as_object() {
        Some(object) => object
            .iter()
            .for_each(|(key, value)| merge(&mut base[key], value)),
        None => *base = more.clone(),
    }
}

impl Agent {
    fn start(config: &Value) -> Self {
        Self::start_with(config, |_| {})
    }

    /// Starts the agent with every listener on a free loopback port.
    fn start_with(config: &Value, adjust: impl FnOnce(&mut Command)) -> Self {
        let site = Site::new();
        let xray = XRay::start();
        let ports = [(); 6].map(|()| free_port());
        let at = |port: Port| format!("127.0.0.1:{}", ports[port as usize]);
        let signals =
            json!({"grpc_endpoint": at(Port::SignalsGrpc), "http_endpoint": at(Port::SignalsHttp)});
        let mut whole = json!({
            "traces": {
                "traces_collected": {
                    "application_signals": {},
                    "otlp": {"grpc_endpoint": at(Port::Grpc), "http_endpoint": at(Port::Http)},
                    "xray": {
                        "bind_address": at(Port::XRay),
                        "tcp_proxy": {"bind_address": at(Port::XRay)},
                    },
                },
            },
            "logs": {"force_flush_interval": 1, "metrics_collected": {"application_signals": {}}},
            "joiner": {"traces": {"application_signals": signals}},
        });
        merge(&mut whole, config);
        let mut command = site.command(&[
            "--zone",
            "us-east-1a",
            "--instance-id",
            "i-1",
            "--listen",
            &at(Port::Health),
        ]);
        command
            .arg("--config")
            .arg(site.node.config(&whole))
            .env("AWS_ENDPOINT_URL_XRAY", xray.endpoint());
        adjust(&mut command);
        let mut process = site.spawn(&mut command);
        until("the agent to listen", || {
            assert!(process.exit_status().is_none(), "{}", process.log());
            // The UDP socket is bound before the proxy's.
            ports
                .iter()
                .all(|port| TcpStream::connect(("127.0.0.1", *port)).is_ok())
        });
        assert!(
            !process.log().contains("not supported"),
            "{}",
            process.log()
        );
        Self {
            process,
            site,
            xray,
            ports,
        }
    }

    fn address(&self, port: Port) -> String {
        format!("127.0.0.1:{}", self.ports[port as usize])
    }

    fn post(
        &self,
        port: Port,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Vec<u8>>,
    ) -> (u16, String) {
        post(
            &format!("http://{}{path}", self.address(port)),
            headers,
            body.into(),
        )
    }

    fn send_spans(&self, port: Port, resource: &Value, spans: &[Value]) {
        let request = otlp_samples::spans(resource, spans).encode_to_vec();
        assert_eq!(
            self.post(port, "/v1/traces", &[PROTOBUF], request),
            (200, String::new())
        );
    }

    fn send_metrics(&self, resource: &Value, metrics: &[Value]) {
        let request = otlp_samples::metrics(resource, metrics).encode_to_vec();
        assert_eq!(
            self.post(Port::SignalsHttp, "/v1/metrics", &[PROTOBUF], request),
            (200, String::new())
        );
    }

    fn send_datagram(&self, datagram: impl AsRef<[u8]>) {
        UdpSocket::bind("127.0.0.1:0")
            .unwrap()
            .send_to(datagram.as_ref(), self.address(Port::XRay))
            .unwrap();
    }

    /// Waits for this many segments, and fails if there are more.
    fn segments(&self, count: usize) -> Vec<Value> {
        let segments = eventually("the segments", || {
            let service = self.xray.service();
            assert_eq!(service.violations, [""; 0]);
            (service.segments.len() >= count).then(|| service.segments.clone())
        });
        assert_eq!(segments.len(), count, "{segments:#?}");
        segments
    }

    /// Returns the value of one of the agent's own series.
    fn count(&self, series: &str) -> u64 {
        let (_, page) = http_get(self.ports[Port::Health as usize], "/metrics").unwrap();
        let value = page
            .lines()
            .find_map(|line| line.strip_prefix(&format!("joiner_agent_{series} ")));
        value.map_or(0, |value| value.parse().unwrap())
    }

    fn refused(&self, listener: &str, reason: &str) -> u64 {
        self.count(&format!(
            r#"packets_dropped_total{{listener="{listener}",reason="{reason}"}}"#
        ))
    }

    fn problems(&self) -> String {
        let (_, health) = http_get(self.ports[Port::Health as usize], "/readyz").unwrap();
        serde_json::from_str::<Value>(&health).unwrap()["problems"].to_string()
    }

    /// Stops the agent, which flushes everything.
    fn stop(&mut self) {
        assert!(self.process.terminate().success(), "{}", self.process.log());
    }
}

fn post(url: &str, headers: &[(&str, &str)], body: Vec<u8>) -> (u16, String) {
    static CLIENT: std::sync::LazyLock<reqwest::blocking::Client> =
        std::sync::LazyLock::new(|| {
            reqwest::blocking::Client::builder()
                .no_proxy()
                .timeout(None)
                .pool_max_idle_per_host(0)
                .build()
                .unwrap()
        });
    let request = headers
        .iter()
        .fold(CLIENT.post(url), |request, (name, value)| {
            request.header(*name, *value)
        });
    let answer = request.body(body).send().unwrap();
    (answer.status().as_u16(), answer.text().unwrap())
}
