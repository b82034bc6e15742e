//! Keeps certificates in their Secrets, in the webhook configurations and in the TLS server.
//!
//! Every replica does this, without the Lease: the Secret's resource version decides between two
//! that write at once.

mod rotation;

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_k8s_client::json::items;
use joiner_k8s_client::{Client, Collection, LogOnChange, in_time};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PostParams};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::rotation::CertificateSpec;
use self::rotation::{AUTHORITIES, CURRENT, Files};
use crate::reflector::Reflector;
use crate::{WebhookState, calls};

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const CONFIGURATIONS: [(&str, &str); 2] = [
    (
        "MutatingWebhookConfiguration",
        "mutatingwebhookconfigurations",
    ),
    (
        "ValidatingWebhookConfiguration",
        "validatingwebhookconfigurations",
    ),
];

/// Where the webhook's serving certificate comes from.
pub enum Certificates {
    /// The folder holds `tls.crt` and `tls.key`. Something else renews them and makes the API
    /// server trust them.
    Folder(PathBuf),
    /// The webhook issues its own certificate. `configuration` is the name of both webhook
    /// configurations.
    Issued {
        secret: IssuedSecret,
        configuration: String,
    },
}

/// A Secret in which the webhook keeps certificates that it issues.
pub struct IssuedSecret {
    pub namespace: String,
    pub name: String,
    pub spec: CertificateSpec,
}

/// The certificate that the TLS server presents to new connections.
#[derive(Debug, Default)]
pub struct ServingCertificate(RwLock<Option<Arc<CertifiedKey>>>);

impl ServingCertificate {
    pub fn get(&self) -> Option<Arc<CertifiedKey>> {
        self.0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.get()
    }
}

fn serve(shared: &WebhookState, certificate: &str, key: &str) -> anyhow::Result<()> {
    let key = rotation::signing_key(certificate, key).map_err(|error| anyhow!(error))?;
    if shared
        .served
        .get()
        .is_none_or(|served| served.cert != key.cert)
    {
        let ends = rotation::expiry_of(certificate).unwrap_or_default();
        tracing::info!(
            ends = Timestamp::from_second(ends).unwrap_or_default().to_string(),
            "serving a new certificate"
        );
        shared.metrics.certificate_ends("webhook", ends);
        *shared
            .served
            .0
            .write()
            .unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(key));
    }
    Ok(())
}

pub(crate) fn serve_from(shared: &WebhookState, folder: &Path) -> anyhow::Result<()> {
    let read = |name| {
        std::fs::read_to_string(folder.join(name)).with_context(|| format!("cannot read {name}"))
    };
    let outcome =
        read(CURRENT[0]).and_then(|certificate| serve(shared, &certificate, &read(CURRENT[1])?));
    outcome.with_context(|| format!("no usable certificate in {}", folder.display()))
}

/// Logs a failure when it first occurs, and not at each repeat.
#[derive(Default)]
struct RetryLog(LogOnChange<String>);

impl RetryLog {
    /// Logs the outcome of an attempt, and returns how long to pause before the next.
    fn note(&mut self, outcome: anyhow::Result<()>, usual: Duration) -> Duration {
        let Err(error) = outcome else {
            self.0.clear();
            return usual;
        };
        let message = format!("{error:#}");
        if self.0.allows(&message) {
            tracing::warn!("{message}");
        }
        usual.min(RETRY)
    }
}

impl Certificates {
    pub(crate) async fn keep(&self, client: &Client, shared: &WebhookState) {
        let mut attempts = RetryLog::default();
        let (secret, name) = match self {
            Self::Issued {
                secret,
                configuration,
            } => (secret, configuration),
            Self::Folder(folder) => loop {
                sleep(attempts.note(serve_from(shared, folder), RETRY)).await;
            },
        };
        let [mut mutating, mut validating] = CONFIGURATIONS.map(|(kind, plural)| {
            let collection =
                Collection::new("admissionregistration.k8s.io", "v1", kind, plural).named(name);
            (
                Reflector::watch(client, kind, collection.clone(), |object| object),
                collection,
            )
        });
        // The pod is ready once it has a certificate, and by then the API server should trust it.
        // So the configurations are listed first.
        let listed = async {
            tokio::join!(
                mutating.0.wait_until(|_| true),
                validating.0.wait_until(|_| true)
            )
        };
        let _ = timeout(LIST_TIMEOUT, listed).await;
        loop {
            let attempt = async {
                let files = secret.renew(client).await?;
                let trust = |configurations| trust(client, configurations, &files[AUTHORITIES]);
                let (first, second) = tokio::join!(trust(&mutating), trust(&validating));
                serve(shared, &files[CURRENT[0]], &files[CURRENT[1]])
                    .and(first)
                    .and(second)
            };
            let pause = attempts.note(attempt.await, secret.pause());
            tokio::select! {
                () = sleep(pause) => {}
                () = mutating.0.changed() => {}
                () = validating.0.changed() => {}
            }
        }
    }
}

/// Sets the `caBundle` of every webhook in a configuration.
async fn trust(
    client: &Client,
    (store, collection): &(Reflector<Value>, Collection),
    bundle: &str,
) -> anyhow::Result<()> {
    let bundle = BASE64_STANDARD.encode(bundle);
    for ((_, name), configuration) in store.get().unwrap_or_default().iter() {
        let behind = items(&configuration["webhooks"])
            .filter(|hook| hook["clientConfig"]["caBundle"] != bundle);
        let hooks: Vec<_> = behind
            .map(|hook| json!({"name": hook["name"], "clientConfig": {"caBundle": bundle}}))
            .collect();
        if !hooks.is_empty() {
            let patch = json!({"webhooks": hooks});
            let outcome = calls::patch(client, collection, name, &Patch::Strategic(&patch)).await;
            outcome.with_context(|| format!("cannot set the caBundle of {name}"))?;
        }
    }
    Ok(())
}

impl IssuedSecret {
    fn pause(&self) -> Duration {
        LONGEST_PAUSE.min(self.spec.lifetime / 30)
    }

    async fn renew(&self, client: &Client) -> anyhow::Result<Files> {
        let api = Api::<Secret>::namespaced(client.clone(), &self.namespace);
        let params = PostParams::default();
        let context = || {
            format!(
                "cannot keep certificates in the Secret {}/{}",
                self.namespace, self.name
            )
        };
        loop {
            let found = in_time(api.get_opt(&self.name))
                .await
                .with_context(context)?;
            let metadata = ObjectMeta {
                name: Some(self.name.clone()),
                ..ObjectMeta::default()
            };
            let exists = found.is_some();
            let mut secret = found.unwrap_or(Secret {
                metadata,
                ..Secret::default()
            });
            let data = secret.data.take().into_iter().flatten();
            let stored = data
                .map(|(name, bytes)| (name, String::from_utf8_lossy(&bytes.0).into_owned()))
                .collect();
            let files = self
                .spec
                .renewed(&stored, Timestamp::now().as_second())
                .with_context(context)?;
            if files == stored {
                return Ok(files);
            }
            secret.data = Some(
                files
                    .clone()
                    .into_iter()
                    .map(|(name, text)| (name, ByteString(text.into())))
                    .collect(),
            );
            let written = match exists {
                true => in_time(api.replace(&self.name, &params, &secret)).await,
                false => in_time(api.create(&params, &secret)).await,
            };
            if !written
                .as_ref()
                .is_err_and(|error| error.code() == Some(409))
            {
                return written.map(|_| files).with_context(context);
            }
        }
    }

    /// Keeps the exporters' Secret renewed, and publishes its certificate. An exporter reads that
    /// only at its start, so it must be restarted when it changes.
    pub(crate) async fn keep_for_exporters(
        &self,
        client: &Client,
        shared: &WebhookState,
        in_use: &watch::Sender<String>,
    ) {
        let mut attempts = RetryLog::default();
        loop {
            let outcome = self.renew(client).await.map(|files| {
                let certificate = &files[CURRENT[0]];
                shared.metrics.certificate_ends(
                    "exporters",
                    rotation::expiry_of(certificate).unwrap_or_default(),
                );
                in_use.send_if_modified(|known| {
                    std::mem::replace(known, certificate.clone()) != *certificate
                });
            });
            sleep(attempts.note(outcome, self.pause())).await;
        }
    }
}
