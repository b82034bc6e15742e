//! Signed calls to an AWS JSON API. Bodies are passed as bytes, so that a batch is encoded once and
//! never copied.

mod clock;
mod credentials;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use aws_config::{Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use bytes::Bytes;
use joiner_aws_config::CaBundle;
use serde::Deserialize;

use self::clock::Clock;
use self::credentials::CredentialCache;

pub const USER_AGENT: &str = concat!("joiner-agent/", env!("CARGO_PKG_VERSION"));
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// An AWS service, by the names that a request to it needs.
pub struct Service {
    /// The name in host names, signatures and IAM actions.
    pub name: &'static str,
    /// The start of the `X-Amz-Target` header.
    pub target_prefix: &'static str,
    /// The environment variable that overrides this service's endpoint.
    pub endpoint_variable: &'static str,
}

/// The configuration's overrides of the endpoint and of the IAM role.
#[derive(Clone, Debug, Default)]
pub struct ClientOptions {
    pub endpoint: Option<String>,
    pub role_arn: Option<String>,
}

/// An error from AWS, or from before the call reached it. `code` is AWS's name for it, without
/// `Exception`.
#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[error("{code}: {message}")]
#[serde(default)]
pub struct Error {
    #[serde(rename = "__type")]
    pub code: String,
    #[serde(alias = "Message")]
    pub message: String,
}

impl Error {
    fn local(code: &str, cause: impl Into<anyhow::Error>) -> Self {
        Self {
            code: code.to_owned(),
            message: format!("{:#}", cause.into()),
        }
    }

    fn from_response(status: http::StatusCode, named: Option<&str>, body: &[u8]) -> Self {
        let error: Self = serde_json::from_slice(body).unwrap_or_default();
        // A REST API names the error in a header: `ThrottledException:http://...`.
        let code = named
            .and_then(|named| named.split(':').next())
            .unwrap_or(&error.code);
        let code = code
            .rsplit('#')
            .next()
            .unwrap_or_default()
            .trim_end_matches("Exception");
        // The code becomes a metric label, and a proxy may answer anything.
        let plausible =
            !code.is_empty() && code.chars().all(|letter| letter.is_ascii_alphanumeric());
        let code = if plausible {
            code.to_owned()
        } else {
            format!("Http{}", status.as_u16())
        };
        // A signature mismatch goes on to quote the request, session token included.
        Self {
            code,
            message: error.message.lines().next().unwrap_or_default().to_owned(),
        }
    }

    fn is_about_credentials(&self) -> bool {
        matches!(
            self.code.as_str(),
            "ExpiredToken" | "UnrecognizedClient" | "InvalidClientTokenId" | "InvalidSignature"
        )
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.code.as_str(), "AccessDenied" | "Http403")
    }
}

/// What AWS answered, whether or not the call succeeded.
pub struct Response {
    pub status: http::StatusCode,
    pub body: Bytes,
    /// This is set unless the status is a success.
    pub error: Option<Error>,
}

impl Response {
    pub fn into_result(self) -> Result<Bytes, Error> {
        self.error.map_or(Ok(self.body), Err)
    }
}

/// Signs and sends the calls to one service, and caches the credentials for them.
pub struct Client {
    service: Service,
    http: reqwest::Client,
    endpoint: reqwest::Url,
    region: String,
    credentials: Arc<CredentialCache>,
    clock: Clock,
}

impl Client {
    pub async fn new(
        service: Service,
        region: &str,
        access: &ClientOptions,
    ) -> anyhow::Result<Self> {
        let bundle = CaBundle::from_env()?;
        let sdk = load_sdk(bundle.as_ref(), region).await;
        let endpoint = (access.endpoint.clone())
            .or_else(|| {
                std::env::var(service.endpoint_variable)
                    .ok()
                    .filter(|url| !url.is_empty())
            })
            .or_else(|| {
                sdk.endpoint_url()
                    .filter(|url| !url.is_empty())
                    .map(str::to_owned)
            })
            .unwrap_or_else(|| regional_host(service.name, region, &sdk));
        let authorities = bundle
            .as_ref()
            .map(|bundle| reqwest::Certificate::from_pem_bundle(bundle.pem()));
        let http = reqwest::Client::builder()
            .tls_certs_merge(authorities.transpose()?.unwrap_or_default())
            .user_agent(USER_AGENT)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(CALL_TIMEOUT)
            .build()?;
        let endpoint = endpoint_url(&endpoint)?;
        Ok(Self {
            service,
            http,
            endpoint,
            region: region.to_owned(),
            credentials: CredentialCache::new(bundle, region, access.role_arn.clone()),
            clock: Clock::default(),
        })
    }

    /// Returns how far AWS's clock was ahead of the node's at its last answer.
    pub fn clock_skew_seconds(&self) -> i64 {
        self.clock.skew_seconds()
    }

    /// Calls an action of a JSON 1.1 API.
    pub async fn call(
        &self,
        action: &str,
        more: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Bytes, Error> {
        let target = format!("{}.{action}", self.service.target_prefix);
        let headers = [
            ("content-type", "application/x-amz-json-1.1"),
            ("x-amz-target", target.as_str()),
        ];
        let headers: Vec<_> = headers.into_iter().chain(more.iter().copied()).collect();
        self.post("", &headers, body).await?.into_result()
    }

    /// Calls a path of a REST API, such as `TraceSegments`.
    pub async fn rest(&self, path: &str, body: Bytes) -> Result<Bytes, Error> {
        self.post(path, &[("content-type", "application/json")], body)
            .await?
            .into_result()
    }

    /// Signs and sends a request. It is an error only if there is no answer.
    pub async fn post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Result<Response, Error> {
        let credentials = self.credentials.get(self.clock.now()).await;
        let credentials = credentials.map_err(|cause| Error::local("Credentials", cause))?;
        let sent = jiff::Timestamp::now();
        let request = self
            .signed(path, headers, body, credentials)
            .map_err(|cause| Error::local("Signing", cause))?;
        let response = self
            .http
            .execute(request)
            .await
            .map_err(|cause| Error::local("Network", cause))?;
        let status = response.status();
        if let Some(date) = response.headers().get(http::header::DATE) {
            self.clock
                .observe(date.as_bytes(), sent, jiff::Timestamp::now());
        }
        let error_type = response.headers().get("x-amzn-errortype").cloned();
        let body = response
            .bytes()
            .await
            .map_err(|cause| Error::local("Network", cause))?;
        let named = error_type.as_ref().and_then(|value| value.to_str().ok());
        let error = if status.is_success() {
            None
        } else {
            Some(Error::from_response(status, named, &body))
        };
        if error.as_ref().is_some_and(Error::is_about_credentials) {
            self.credentials.doubt();
        }
        Ok(Response {
            status,
            body,
            error,
        })
    }

    fn signed(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: Bytes,
        credentials: Credentials,
    ) -> anyhow::Result<reqwest::Request> {
        let identity = credentials.into();
        let parameters = v4::SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(self.service.name)
            .time(self.clock.now())
            .settings(SigningSettings::default())
            .build()?;
        let url = &match path.trim_start_matches('/') {
            "" => self.endpoint.to_string(),
            path => format!("{}/{path}", self.endpoint.as_str().trim_end_matches('/')),
        };
        let signable = SignableRequest::new(
            "POST",
            url,
            headers.iter().copied(),
            SignableBody::Bytes(&body),
        )?;
        let (signature, _) = sign(signable, &parameters.into())?.into_parts();
        let request = headers
            .iter()
            .fold(http::Request::post(url), |request, (name, value)| {
                request.header(*name, *value)
            });
        let mut request = request.body(body)?;
        signature.apply_to_request_http1x(&mut request);
        Ok(request.try_into()?)
    }
}

async fn load_sdk(bundle: Option<&CaBundle>, region: &str) -> SdkConfig {
    let loader = joiner_aws_config::loader(bundle);
    loader.region(Region::new(region.to_owned())).load().await
}

/// Parses an endpoint. A bare host name means HTTPS, as it does for the CloudWatch agent.
pub fn endpoint_url(text: &str) -> anyhow::Result<reqwest::Url> {
    let url = if text.contains("://") {
        text.to_owned()
    } else {
        format!("https://{text}")
    };
    let url = reqwest::Url::parse(&url)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    url.with_context(|| format!("{text:?} is not an HTTP endpoint"))
}

fn regional_host(service: &str, region: &str, sdk: &SdkConfig) -> String {
    const PARTITIONS: [(&str, &str, &str); 6] = [
        ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
        ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
        ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
        ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
        ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
        ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ];
    let partition = PARTITIONS
        .into_iter()
        .find(|(prefix, ..)| region.starts_with(prefix));
    let (_, plain, dual) = partition.unwrap_or(("", "amazonaws.com", "api.aws"));
    let dual_stack = sdk.use_dual_stack() == Some(true);
    // In GovCloud, the ordinary endpoints of CloudWatch Logs are its FIPS ones. Those of X-Ray are
    // not.
    let is_fips_anyway = service == "logs" && region.starts_with("us-gov-") && !dual_stack;
    let fips = sdk.use_fips() == Some(true) && !is_fips_anyway;
    format!(
        "{service}{}.{region}.{}",
        if fips { "-fips" } else { "" },
        if dual_stack { dual } else { plain }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_follow_the_partition_and_the_sdk_switches() {
        let host = |region, fips, dual| {
            regional_host(
                "logs",
                region,
                &SdkConfig::builder()
                    .use_fips(fips)
                    .use_dual_stack(dual)
                    .build(),
            )
        };
        assert_eq!(
            host("eu-west-1", false, false),
            "logs.eu-west-1.amazonaws.com"
        );
        assert_eq!(
            host("cn-north-1", false, false),
            "logs.cn-north-1.amazonaws.com.cn"
        );
        assert_eq!(host("us-east-1", true, true), "logs-fips.us-east-1.api.aws");
        assert_eq!(
            host("us-gov-west-1", true, false),
            "logs.us-gov-west-1.amazonaws.com"
        );
        let fips = SdkConfig::builder().use_fips(true).build();
        assert_eq!(
            regional_host("xray", "us-gov-east-1", &fips),
            "xray-fips.us-gov-east-1.amazonaws.com"
        );
    }

    #[test]
    fn errors_keep_no_quoted_request_and_no_odd_code() {
        let body =
            br#"{"__type":"com.amazon#InvalidSignatureException","message":"No match.\nx-amz-security-token:s"}"#;
        assert_eq!(
            Error::from_response(http::StatusCode::BAD_REQUEST, None, body).to_string(),
            "InvalidSignature: No match."
        );
        assert_eq!(
            Error::from_response(http::StatusCode::BAD_GATEWAY, None, b"<html>").code,
            "Http502"
        );
    }
}
