//! Credentials, clients, and the one way in which requests are sent: rate-limited, retried and
//! paged.

use std::error::Error;
use std::sync::Mutex;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use backon::Retryable;
use futures::FutureExt;
use joiner_apimachinery::LogOnce;
use joiner_aws_config::CaBundle;
use joiner_model::cloud::CloudError;

use crate::error::{Result, failed, invalid, is_transient};
use crate::lock;
use crate::rate_limits::RateLimits;

/// This must be longer than a long poll of SQS.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);

/// The credentials, region and clients for one account.
///
/// These clients do not retry by themselves, since the SDK's retries would bypass the rate limits.
pub struct Session {
    /// The configuration for other services' clients. It has the SDK's own retries.
    pub(crate) config: SdkConfig,
    pub(crate) region: String,
    pub(crate) ec2: aws_sdk_ec2::Client,
    pub(crate) iam: aws_sdk_iam::Client,
    pub(crate) ssm: aws_sdk_ssm::Client,
    pub(crate) eks: aws_sdk_eks::Client,
    pub(crate) limits: RateLimits,
    reported: Mutex<LogOnce<String>>,
}

impl Session {
    /// Follows the SDK's chain for credentials, and for the region unless one is given.
    pub async fn connect(region: Option<&str>, rate_factor: f64) -> Result<Self> {
        let timeouts = TimeoutConfig::builder()
            .operation_attempt_timeout(ATTEMPT_TIMEOUT)
            .build();
        let bundle =
            CaBundle::from_env().map_err(|error| invalid("BadCaBundle", error.to_string()))?;
        let mut loader = joiner_aws_config::loader(bundle.as_ref()).timeout_config(timeouts);
        if let Some(region) = region {
            loader = loader.region(Region::new(region.to_owned()));
        }
        Self::new(loader.load().await, rate_factor)
    }

    pub fn new(config: SdkConfig, rate_factor: f64) -> Result<Self> {
        let region = config
            .region()
            .ok_or_else(|| invalid("NoRegion", "no AWS region is set; set AWS_REGION"))?;
        let single = without_retries(&config);
        Ok(Self {
            region: region.to_string(),
            ec2: aws_sdk_ec2::Client::new(&single),
            iam: aws_sdk_iam::Client::new(&single),
            ssm: aws_sdk_ssm::Client::new(&single),
            eks: aws_sdk_eks::Client::new(&single),
            limits: RateLimits::new(rate_factor),
            reported: Mutex::default(),
            config,
        })
    }

    pub fn region(&self) -> &str {
        &self.region
    }

    /// Sends a request that is safe to repeat. `action` is its name in IAM, such as
    /// `ec2:CreateTags`.
    pub(crate) async fn send<O, E, F>(
        &self,
        action: &'static str,
        request: impl Fn() -> F + Send + Sync,
    ) -> Result<O>
    where
        F: Future<Output = Result<O, SdkError<E, HttpResponse>>> + Send,
        E: ProvideErrorMetadata + Error + 'static,
    {
        let attempt = || {
            async {
                self.limits.wait(action).await;
                request().await.map_err(failed)
            }
            .boxed()
        };
        attempt
            .retry(self.limits.backoff())
            .when(is_transient)
            .await
            .map_err(|error| during(action, error))
    }

    /// Returns every item of a list, or an error if any page fails. `split` returns a page's items
    /// and the next page's token.
    pub(crate) async fn list<T, O, E, F>(
        &self,
        action: &'static str,
        request: impl Fn(Option<String>) -> F + Send + Sync,
        split: impl Fn(O) -> (Option<Vec<T>>, Option<String>),
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<O, SdkError<E, HttpResponse>>> + Send,
        E: ProvideErrorMetadata + Error + 'static,
    {
        let mut all = Vec::new();
        let mut token = None;
        loop {
            let (items, next) = split(self.send(action, || request(token.clone())).await?);
            all.extend(items.unwrap_or_default());
            match next.filter(|next| !next.is_empty()) {
                None => return Ok(all),
                next if next == token => {
                    return Err(during(action, invalid("EndlessList", "a page repeats")));
                }
                next => token = next,
            }
        }
    }

    /// Logs a warning the first time that `topic` comes up.
    pub(crate) fn warn_once(&self, topic: &str, message: &str) {
        if lock(&self.reported).allows(topic) {
            tracing::warn!("{message}");
        }
    }
}

pub(crate) fn without_retries(config: &SdkConfig) -> SdkConfig {
    config
        .to_builder()
        .retry_config(RetryConfig::disabled())
        .build()
}

/// Records which IAM action failed, and names it in the message.
pub(crate) fn during(action: &'static str, error: CloudError) -> CloudError {
    CloudError {
        action: Some(action),
        ..concerning(action, error)
    }
}

/// Names the subject of an error in its message.
pub(crate) fn concerning(subject: &str, error: CloudError) -> CloudError {
    CloudError {
        message: format!("{} ({subject})", error.message),
        ..error
    }
}
