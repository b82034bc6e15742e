//! The credentials that calls are signed with, and their renewal.
//!
//! The SDK reads its files once and keeps what it found. So each renewal loads the SDK's
//! configuration anew, and a rotated file takes effect.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use joiner_aws_config::CaBundle;

use super::{CALL_TIMEOUT, load_sdk};
use crate::sync::lock;

const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
/// Keys from a file have no expiry, but the file may be replaced.
const RENEW_STATIC_KEYS: Duration = Duration::from_secs(30);
const RENEW_RETRY: Duration = Duration::from_secs(20);
/// However many calls AWS refuses for their keys, those are fetched at most once in this time.
const RENEW_DOUBTED: Duration = Duration::from_secs(2);

/// Keeps credentials, and renews them in the background while they are still good.
pub struct CredentialCache {
    bundle: Option<CaBundle>,
    region: String,
    role_arn: Option<String>,
    cached: Mutex<Option<Cached>>,
    /// Whoever renews holds this.
    renewal: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
struct Cached {
    credentials: Credentials,
    fetched: Instant,
    renew_after: Duration,
}

impl CredentialCache {
    pub fn new(bundle: Option<CaBundle>, region: &str, role_arn: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            bundle,
            region: region.to_owned(),
            role_arn,
            cached: Mutex::default(),
            renewal: Arc::default(),
        })
    }

    /// Returns credentials that have not expired at `now`, which is by AWS's clock. It waits only
    /// if there are none.
    pub async fn get(self: &Arc<Self>, now: SystemTime) -> anyhow::Result<Credentials> {
        if let Some(cached) = self.unexpired(now) {
            if cached.fetched.elapsed() >= cached.renew_after
                && let Ok(renewal) = self.renewal.clone().try_lock_owned()
            {
                let cache = self.clone();
                tokio::spawn(async move {
                    if let Err(error) = cache.renew(now).await {
                        tracing::debug!("cannot renew the credentials yet: {error:#}");
                    }
                    drop(renewal);
                });
            }
            return Ok(cached.credentials);
        }
        let _renewal = self.renewal.lock().await;
        match self.unexpired(now) {
            Some(cached) => Ok(cached.credentials),
            None => self.renew(now).await,
        }
    }

    /// Notes that AWS has refused the credentials, so that they are renewed soon.
    pub fn doubt(&self) {
        if let Some(cached) = lock(&self.cached).as_mut() {
            cached.renew_after = RENEW_DOUBTED;
        }
    }

    fn unexpired(&self, now: SystemTime) -> Option<Cached> {
        let cached = lock(&self.cached).clone();
        // Credentials that have only just come are used whatever their expiry says, because a wrong
        // clock is corrected only by an answer to a call.
        cached.filter(|it| {
            it.credentials.expiry().is_none_or(|expiry| now < expiry)
                || it.fetched.elapsed() < RENEW_DOUBTED
        })
    }

    async fn renew(&self, now: SystemTime) -> anyhow::Result<Credentials> {
        let fetching = tokio::time::timeout(CALL_TIMEOUT, Box::pin(self.fetch()));
        let outcome = fetching.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let mut cached = lock(&self.cached);
        match (&outcome, cached.as_mut()) {
            (Ok(credentials), _) => {
                let renew_after = credentials.expiry().map_or(RENEW_STATIC_KEYS, |expiry| {
                    let left = expiry.duration_since(now).unwrap_or_default();
                    left.saturating_sub(RENEW_BEFORE_EXPIRY).max(RENEW_RETRY)
                });
                *cached = Some(Cached {
                    credentials: credentials.clone(),
                    fetched: Instant::now(),
                    renew_after,
                });
            }
            (Err(_), Some(old)) => old.renew_after = old.fetched.elapsed() + RENEW_RETRY,
            (Err(_), None) => {}
        }
        outcome
    }

    async fn fetch(&self) -> anyhow::Result<Credentials> {
        let sdk = load_sdk(self.bundle.as_ref(), &self.region).await;
        let provider = match &self.role_arn {
            Some(role) => SharedCredentialsProvider::new(
                AssumeRoleProvider::builder(role)
                    .session_name("joiner-agent")
                    .configure(&sdk)
                    .build()
                    .await,
            ),
            None => sdk
                .credentials_provider()
                .context("the AWS SDK has no source of credentials")?,
        };
        Ok(provider.provide_credentials().await?)
    }
}
