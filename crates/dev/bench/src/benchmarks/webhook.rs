//! Measures admission as the API server sees it: from sending a review over TLS to having read the
//! answer.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_k8s_client::Access;
use joiner_testbed::{ControlPlane, free_port, http_get, until};
use joiner_webhook::{CertificateSpec, Certificates, InjectionSettings, IssuedSecret, Webhook};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

const SERVICES: usize = 500;

/// The arguments of `joiner-bench webhook`.
#[derive(clap::Args)]
pub struct WebhookLatency {
    /// The number of requests for each kind of pod
    #[arg(long, default_value_t = 5000)]
    requests: u32,
    /// The rate of the requests
    #[arg(long, default_value_t = 500)]
    per_second: u32,
}

/// Builds the AdmissionReview of a pod with two containers of 30 variables each.
fn review(labels: Value, annotations: Value, sources: Value) -> String {
    let env: Value = (0..30)
        .map(|at| json!({"name": format!("SETTING_{at}"), "value": "a value of the usual length"}))
        .collect();
    let amounts = json!({"cpu": "250m", "memory": "512Mi"});
    let container = |name| {
        json!({
            "name": name,
            "image": "web:1",
            "env": env,
            "envFrom": sources,
            "resources": {"requests": amounts},
        })
    };
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "name": "web",
        "uid": "1",
        "controller": true,
    });
    let pod = json!({
        "metadata": {
            "name": "web-0",
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner],
        },
        "spec": {"containers": [container("app"), container("proxy")]},
    });
    json!({"request": {"uid": "1", "operation": "CREATE", "namespace": "default", "object": pod}})
        .to_string()
}

/// Runs the webhook on a thread, with a certificate that it issues itself, and returns its port
/// once it is ready.
fn start_webhook(plane: &ControlPlane, settings: InjectionSettings) -> anyhow::Result<u16> {
    let runtime = Runtime::new()?;
    let access = Access {
        kubeconfig: Some(plane.kubeconfig()),
        context: None,
    };
    let listen = |port| runtime.block_on(TcpListener::bind(("127.0.0.1", port)));
    let port = free_port();
    let probe_port = free_port();
    let spec = CertificateSpec {
        names: vec!["127.0.0.1".into()],
        lifetime: Duration::from_hours(1),
    };
    let secret = IssuedSecret {
        namespace: "default".into(),
        name: "cert".into(),
        spec,
    };
    let webhook = Webhook {
        client: runtime.block_on(access.connect())?,
        settings,
        certificates: Certificates::Issued {
            secret,
            configuration: "joiner".into(),
        },
        exporter_secret: None,
        images: None,
        election: None,
        admission: listen(port)?,
        probes: listen(probe_port)?,
        metrics: listen(0)?,
    };
    std::thread::spawn(move || runtime.block_on(webhook.run(CancellationToken::new())));
    until("the webhook", || {
        matches!(http_get(probe_port, "/readyz"), Some((200, _)))
    });
    Ok(port)
}

impl WebhookLatency {
    pub fn run(&self) -> anyhow::Result<()> {
        let plane = ControlPlane::start_api_server();
        plane.install_crds(
            &json!({"apiVersion": "v1", "kind": "List", "items": joiner_webhook::crds()})
                .to_string(),
        );
        let service = |at| {
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("s{at}")},
            "spec": {"clusterIP": "None", "selector": {"app": format!("app-{at}")}}})
        };
        plane.apply(
            &(0..SERVICES)
                .map(|at| service(at).to_string())
                .collect::<String>(),
        );
        plane.kubectl(&[
            "create",
            "configmap",
            "settings",
            "--from-literal=LEVEL=info",
        ]);
        let settings = InjectionSettings {
            selection: r#"{"monitorAllServices": true}"#
                .parse()
                .map_err(anyhow::Error::msg)?,
            ..InjectionSettings::default()
        };
        let port = start_webhook(&plane, settings)?;
        let bundle = BASE64_STANDARD.decode(plane.kubectl(&[
            "get",
            "secret",
            "cert",
            r"--output=jsonpath={.data.ca\.crt}",
        ]))?;
        let client = reqwest::blocking::Client::builder().no_proxy();
        let client = client
            .tls_certs_only(reqwest::Certificate::from_pem_bundle(&bundle)?)
            .build()?;

        let java = || json!({"instrumentation.opentelemetry.io/inject-java": "true"});
        for (name, is_patched, body) in [
            ("Left alone", false, review(json!({}), json!({}), json!([]))),
            ("Java", true, review(json!({}), java(), json!([]))),
            (
                "Java, with a ConfigMap",
                true,
                review(
                    json!({}),
                    java(),
                    json!([{"configMapRef": {"name": "settings"}}]),
                ),
            ),
            (
                "Four languages, behind a Service",
                true,
                review(json!({"app": "app-7"}), json!({}), json!([])),
            ),
        ] {
            let mut times = Vec::new();
            let started = Instant::now();
            for at in 0..self.requests.max(1) {
                std::thread::sleep(
                    (Duration::from_secs(1) * at / self.per_second.max(1))
                        .saturating_sub(started.elapsed()),
                );
                let request = client
                    .post(format!("https://127.0.0.1:{port}/mutate-v1-pod"))
                    .body(body.clone());
                let sent = Instant::now();
                let answer = request.send()?.error_for_status()?.text()?;
                times.push(sent.elapsed());
                anyhow::ensure!(
                    answer.contains("JSONPatch") == is_patched,
                    "{name}: {answer}"
                );
            }
            times.sort();
            let [median, slow, slowest] =
                [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
            println!(
                "{name}: median {median:.2?}, 99th percentile {slow:.2?}, slowest {slowest:.2?}"
            );
        }
        Ok(())
    }
}
