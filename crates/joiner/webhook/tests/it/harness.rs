//! Runs the webhook in this process, with a real control plane that calls it.

use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use joiner_k8s_client::{Access, Election};
use joiner_testbed::{ControlPlane, free_port, http_get, until};
use joiner_webhook::{
    CertificateSpec, Certificates, Images, InjectionSettings, IssuedSecret, Webhook,
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub const GROUP: &str = "cloudwatch.aws.amazon.com";
pub const AGENTS: &str = "amazon-cloudwatch";

pub struct Replica {
    pub metrics_port: u16,
    stop: CancellationToken,
    thread: JoinHandle<()>,
}

pub fn issued(lifetime: Duration) -> Certificates {
    let spec = CertificateSpec {
        names: vec!["127.0.0.1".into()],
        lifetime,
    };
    let secret = IssuedSecret {
        namespace: "default".into(),
        name: "cert".into(),
        spec,
    };
    Certificates::Issued {
        secret,
        configuration: "joiner".into(),
    }
}

impl Replica {
    pub fn start(
        kubeconfig: &Path,
        port: u16,
        certificates: Certificates,
        settings: InjectionSettings,
    ) -> Self {
        let access = Access {
            kubeconfig: Some(kubeconfig.into()),
            context: None,
        };
        let stop = CancellationToken::new();
        let probe_port = free_port();
        let metrics_port = free_port();
        let stopped = stop.clone();
        let run = async move {
            let client = access.connect().await.unwrap();
            let listen = async |port| TcpListener::bind(("127.0.0.1", port)).await.unwrap();
            let spec = CertificateSpec::for_services(
                AGENTS,
                &["dcgm-exporter-service"],
                Duration::from_hours(24),
            );
            let namespace = "default".into();
            let name = "joiner-webhook".into();
            let identity = port.to_string();
            let webhook = Webhook {
                election: Some(Election {
                    client: client.clone(),
                    namespace,
                    name,
                    identity,
                }),
                exporter_secret: Some(IssuedSecret {
                    namespace: AGENTS.into(),
                    name: "exporters".into(),
                    spec,
                }),
                images: Some(Images::default()),
                admission: listen(port).await,
                probes: listen(probe_port).await,
                metrics: listen(metrics_port).await,
                client,
                settings,
                certificates,
            };
            webhook.run(stopped).await.unwrap();
        };
        let thread = std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(run));
        until("the webhook", || {
            thread.is_finished() || matches!(http_get(probe_port, "/readyz"), Some((200, _)))
        });
        assert!(!thread.is_finished());
        Self {
            metrics_port,
            stop,
            thread,
        }
    }

    pub fn stop(self) {
        self.stop.cancel();
        self.thread.join().unwrap();
    }
}

pub fn resource(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": format!("{GROUP}/v1alpha1"),
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

pub fn add_namespace(plane: &ControlPlane, name: &str, mut metadata: Value) {
    metadata["name"] = name.into();
    let account = json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "default", "namespace": name},
    });
    plane.apply(&format!(
        "{}\n{account}",
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    ));
}

/// Installs the CRDs and the webhook configurations. Returns the kubeconfig of an account with the
/// documented rights.
pub fn install(plane: &ControlPlane, port: u16) -> std::path::PathBuf {
    plane.install_crds(
        &json!({"apiVersion": "v1", "kind": "List", "items": joiner_webhook::crds()}).to_string(),
    );
    add_namespace(plane, AGENTS, json!({}));
    configure(plane, port);
    let rule = |group: &str, resources: &str, verbs: &str| {
        let words = |text: &str| text.split(' ').collect::<Value>();
        json!({"apiGroups": [group], "resources": words(resources), "verbs": words(verbs)})
    };
    let mut configurations = rule(
        "admissionregistration.k8s.io",
        "mutatingwebhookconfigurations validatingwebhookconfigurations",
        "list watch patch",
    );
    configurations["resourceNames"] = json!(["joiner"]);
    let rules = json!([
        configurations,
        rule("", "namespaces", "list watch"),
        rule("", "events", "create"),
        rule("", "secrets", "get create update"),
        rule(
            "",
            "configmaps services serviceaccounts",
            "get list watch create patch delete"
        ),
        rule(
            "apps",
            "daemonsets deployments statefulsets",
            "list watch create patch delete"
        ),
        rule("coordination.k8s.io", "leases", "get create update"),
        rule(
            GROUP,
            "instrumentations amazoncloudwatchagents dcgmexporters neuronmonitors",
            "list watch"
        ),
        rule(
            GROUP,
            "amazoncloudwatchagents/status dcgmexporters/status neuronmonitors/status",
            "patch"
        ),
    ]);
    plane.account("webhook", rules)
}

/// Makes both configurations anew, without a `caBundle`.
pub fn configure(plane: &ControlPlane, port: u16) {
    let hook = |path: String, group: &str, resource: &str| {
        let rule = json!({
            "apiGroups": [group],
            "apiVersions": ["*"],
            "resources": [format!("{resource}s")],
            "operations": ["CREATE", "UPDATE"],
        });
        json!({
            "name": format!("{resource}.joiner.sh"),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
            "rules": [rule],
            "clientConfig": {"url": format!("https://127.0.0.1:{port}{path}")},
        })
    };
    for (verb, kind) in [
        ("mutate", "MutatingWebhookConfiguration"),
        ("validate", "ValidatingWebhookConfiguration"),
    ] {
        let own = |resource| {
            hook(
                format!("/{verb}-cloudwatch-aws-amazon-com-v1alpha1-{resource}"),
                GROUP,
                resource,
            )
        };
        let mut hooks = vec![own("instrumentation"), own("amazoncloudwatchagent")];
        hooks.extend((verb == "mutate").then(|| hook("/mutate-v1-pod".into(), "", "pod")));
        plane.kubectl(&["delete", kind, "joiner", "--ignore-not-found"]);
        let metadata = json!({"name": "joiner"});
        plane.apply(
            &json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": kind,
                "metadata": metadata,
                "webhooks": hooks,
            })
            .to_string(),
        );
    }
}

/// Creates an object. Returns it as stored, or the refusal, along with the warnings.
pub fn create(
    plane: &ControlPlane,
    object: &Value,
    flags: &[&str],
) -> (Result<Value, String>, String) {
    let output = plane.try_kubectl(
        &[&["create", "--output=json", "-f", "-"], flags].concat(),
        &object.to_string(),
    );
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    (
        serde_json::from_slice(&output.stdout).map_err(|_| said.clone()),
        said,
    )
}

/// Waits until the API server has taken up the configurations.
pub fn await_calls(plane: &ControlPlane) {
    let probe = resource("Instrumentation", "default", "probe", json!({}));
    until("calls to the webhook", || {
        create(plane, &probe, &["--dry-run=server"])
            .0
            .is_ok_and(|stored| stored["spec"]["java"].is_object())
    });
}
