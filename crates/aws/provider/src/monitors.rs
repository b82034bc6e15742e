//! Lists a region's CloudWatch alarms and metric filters, for `joiner migrate check`.
//!
//! The calls go through the agent's JSON client. The SDK's crate for CloudWatch would add megabytes
//! and a CBOR codec for one call.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use joiner_agent_base::aws::{Client, ClientOptions, Service};
use joiner_model::cloud::{CloudError, ErrorKind};
use serde_json::{Value, json};

use crate::error::{Result, from_code, invalid, is_transient};
use crate::session::during;

/// One paged call of a JSON API.
struct Listing {
    service: Service,
    content_type: &'static str,
    /// The call's name in IAM.
    action: &'static str,
    /// The keys of the list in a response, and of the next page's token.
    keys: (&'static str, &'static str),
    request: Value,
}

/// Returns the metric alarms, as `DescribeAlarms` gives them.
pub async fn alarms(region: &str) -> Result<Vec<Value>> {
    let listing = Listing {
        service: Service {
            name: "monitoring",
            target_prefix: "GraniteServiceVersion20100801",
            endpoint_variable: "AWS_ENDPOINT_URL_CLOUDWATCH",
        },
        content_type: "application/x-amz-json-1.0",
        action: "cloudwatch:DescribeAlarms",
        keys: ("MetricAlarms", "NextToken"),
        request: json!({"MaxRecords": 100}),
    };
    list(listing, region).await
}

/// Returns the metric filters of all log groups, as `DescribeMetricFilters` gives them.
pub async fn metric_filters(region: &str) -> Result<Vec<Value>> {
    let listing = Listing {
        service: Service {
            name: "logs",
            target_prefix: "Logs_20140328",
            endpoint_variable: "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS",
        },
        content_type: "application/x-amz-json-1.1",
        action: "logs:DescribeMetricFilters",
        keys: ("metricFilters", "nextToken"),
        request: json!({}),
    };
    list(listing, region).await
}

async fn list(listing: Listing, region: &str) -> Result<Vec<Value>> {
    let Listing {
        service,
        content_type,
        action,
        keys: (list_key, token_key),
        mut request,
    } = listing;
    let operation = action.rsplit(':').next().unwrap_or(action);
    let target = format!("{}.{operation}", service.target_prefix);
    let headers = [("content-type", content_type), ("x-amz-target", &target)];
    let client = Client::new(service, region, &ClientOptions::default())
        .await
        .map_err(|error| invalid("NoClient", format!("{error:#}")))?;
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_times(5)
        .with_jitter();
    let mut all = Vec::new();
    loop {
        let attempt = || call(&client, &headers, request.to_string());
        let page = attempt.retry(backoff).when(is_transient).await;
        let page = page.map_err(|error| during(action, error))?;
        all.extend(page[list_key].as_array().into_iter().flatten().cloned());
        match page[token_key].as_str() {
            None | Some("") => return Ok(all),
            Some(token) if request[token_key] == token => {
                return Err(during(action, invalid("EndlessList", "a page repeats")));
            }
            Some(token) => request[token_key] = token.into(),
        }
    }
}

async fn call(client: &Client, headers: &[(&str, &str)], body: String) -> Result<Value> {
    let response = client.post("", headers, body.into()).await;
    let response = response
        .map_err(|error| CloudError::new(ErrorKind::Unavailable, "NoAnswer", error.to_string()))?;
    match response.error {
        Some(error) => Err(from_code(
            &error.code,
            &error.message,
            response.status.as_u16(),
        )),
        None => serde_json::from_slice(&response.body)
            .map_err(|error| invalid("BadResponse", error.to_string())),
    }
}
