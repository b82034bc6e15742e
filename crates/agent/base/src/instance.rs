//! Looks up what Kubernetes does not know of the node's EC2 instance: its account, image, host name
//! and Auto Scaling group.
//!
//! The instance metadata service has all but the group, which is a tag. A pod may be unable to reach
//! that service, so the account can also come from the agent's credentials.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context as _;
use aws_config::Region;
use aws_credential_types::provider::ProvideCredentials;
use backon::{ExponentialBuilder, Retryable};
use joiner_aws_config::CaBundle;
use serde::Deserialize;

use crate::aws;
use crate::host::Host;

const GROUP_TAG: &str = "aws:autoscaling:groupName";
const EC2: aws::Service = aws::Service {
    name: "ec2",
    target_prefix: "",
    endpoint_variable: "AWS_ENDPOINT_URL_EC2",
};
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
/// With growing pauses, this many attempts outlast EC2's throttling of a burst of new nodes.
const ATTEMPTS: usize = 12;
const METADATA_RETRIES: usize = 6;
const LONGEST_PAUSE: Duration = Duration::from_secs(180);

/// What has been found out so far. None of it changes while the instance runs.
#[derive(Debug, Default)]
pub struct InstanceDetails {
    pub account: OnceLock<String>,
    pub image: OnceLock<String>,
    /// The Node's label has this too.
    pub instance_type: OnceLock<String>,
    pub hostname: OnceLock<String>,
    pub auto_scaling_group: OnceLock<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdentityDocument {
    account_id: String,
    image_id: Option<String>,
    instance_id: Option<String>,
    instance_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DescribeTagsResponse {
    tag_set: TagSet,
}

#[derive(Deserialize)]
struct TagSet {
    #[serde(default)]
    item: Vec<Tag>,
}

#[derive(Deserialize)]
struct Tag {
    key: String,
    value: String,
}

/// Says whether `AWS_EC2_METADATA_DISABLED` forbids asking about the instance.
fn is_disabled() -> bool {
    std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Reads a path under `/latest/` of the instance metadata service, unless that is disabled.
pub async fn metadata(path: &str) -> Option<String> {
    if is_disabled() {
        return None;
    }
    let client = aws_config::imds::Client::builder().max_attempts(1).build();
    let answer = client.get(format!("/latest/{path}")).await;
    answer.ok().map(String::from)
}

fn keep(place: &OnceLock<String>, value: Option<String>) {
    if let Some(value) = value.filter(|value| !value.is_empty()) {
        let _ = place.set(value);
    }
}

/// Fills in the host's [`InstanceDetails`]. A dry run calls no API, and EC2 is asked only about an
/// instance that `may_have_group`.
pub async fn look_up(host: Host, dry_run: bool, may_have_group: bool) {
    let details = &host.instance.details;
    let document = read_metadata(details).await;
    if dry_run {
        return;
    }
    if document.is_none() && !is_disabled() {
        let needs_id = may_have_group && host.instance.id.is_none();
        tokio::spawn(ask_again(host.clone(), needs_id));
    }
    if details.account.get().is_none() {
        keep(&details.account, account_of_credentials(&host.region).await);
    }
    if may_have_group {
        let stated = document.and_then(|document| document.instance_id);
        find_group(&host, host.instance.id.clone().or(stated)).await;
    }
}

/// Keeps what the instance metadata service knows. Returns `None` if it does not answer.
async fn read_metadata(details: &InstanceDetails) -> Option<IdentityDocument> {
    let text = metadata("dynamic/instance-identity/document").await?;
    let found: IdentityDocument = serde_json::from_str(&text).ok()?;
    keep(&details.account, Some(found.account_id.clone()));
    keep(&details.image, found.image_id.clone());
    keep(&details.instance_type, found.instance_type.clone());
    keep(&details.hostname, metadata("meta-data/hostname").await);
    let tag = metadata(&format!("meta-data/tags/instance/{GROUP_TAG}")).await;
    keep(&details.auto_scaling_group, tag);
    Some(found)
}

/// The metadata service throttles, and a node that starts is slow. One failed call must not leave
/// metrics without their dimensions for as long as the agent runs.
async fn ask_again(host: Host, needs_id: bool) {
    let read = || async { read_metadata(&host.instance.details).await.ok_or(()) };
    let pauses = ExponentialBuilder::new().with_max_times(METADATA_RETRIES);
    if let Ok(document) = read.retry(pauses).await
        && needs_id
    {
        find_group(&host, document.instance_id).await;
    }
}

async fn find_group(host: &Host, id: Option<String>) {
    let group = &host.instance.details.auto_scaling_group;
    if let Some(id) = id.filter(|_| group.get().is_none() && !is_disabled()) {
        match auto_scaling_group(&host.region, &id).await {
            Ok(found) => keep(group, found),
            Err(error) => tracing::warn!(
                "records lack the Auto Scaling group, because ec2:DescribeTags failed: {error:#}"
            ),
        }
    }
}

/// Returns the account that IRSA, Pod Identity, a profile or `AWS_ACCOUNT_ID` names.
async fn account_of_credentials(region: &str) -> Option<String> {
    let sdk = joiner_aws_config::loader(CaBundle::from_env().ok()?.as_ref())
        .region(Region::new(region.to_owned()))
        .load()
        .await;
    let provider = sdk.credentials_provider()?;
    let credentials = provider.provide_credentials().await.ok()?;
    Some(credentials.account_id()?.as_str().to_owned())
}

async fn auto_scaling_group(region: &str, instance: &str) -> anyhow::Result<Option<String>> {
    let client = aws::Client::new(EC2, region, &aws::ClientOptions::default()).await?;
    let form = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([
            ("Action", "DescribeTags"),
            ("Version", "2016-11-15"),
            ("Filter.1.Name", "resource-id"),
            ("Filter.1.Value.1", instance),
            ("Filter.2.Name", "key"),
            ("Filter.2.Value.1", GROUP_TAG),
        ])
        .finish();
    let call = || async {
        let response = client.post("", &[FORM], form.clone().into()).await?;
        response.into_result()
    };
    let pauses = ExponentialBuilder::new()
        .with_jitter()
        .with_max_delay(LONGEST_PAUSE)
        .with_max_times(ATTEMPTS);
    let body = call.retry(pauses).when(|error| !error.is_denied()).await?;
    let answer: DescribeTagsResponse =
        quick_xml::de::from_reader(&*body).context("the answer has no tags")?;
    let mut tags = answer.tag_set.item.into_iter();
    Ok(tags.find(|tag| tag.key == GROUP_TAG).map(|tag| tag.value))
}
