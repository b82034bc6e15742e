//! Posts interruption notifications to a webhook, such as Slack's.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use joiner_model::cloud::{CloudError, ErrorKind};
use joiner_model::interruption::Notification;
use reqwest::{StatusCode, Url};

const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);

/// The notification webhook. Its URL is often a secret, so it is never shown.
pub struct NotificationWebhook {
    client: reqwest::Client,
    url: Url,
}

impl NotificationWebhook {
    pub fn new(url: &str) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| error.to_string())?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("expected an http or https URL".into());
        }
        let client = reqwest::Client::builder()
            .timeout(ATTEMPT_LIMIT)
            .build()
            .map_err(|error| error.to_string())?;
        Ok(Self { client, url })
    }

    pub(crate) async fn post(&self, notification: &Notification) -> Result<(), CloudError> {
        let attempt = async || {
            self.client
                .post(self.url.clone())
                .json(notification)
                .send()
                .await?
                .error_for_status()
        };
        let may_pass = |error: &reqwest::Error| {
            error.status().is_none_or(|status| {
                status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
            })
        };
        let posted = attempt
            .retry(ExponentialBuilder::default())
            .when(may_pass)
            .await;
        posted.map(drop).map_err(|error| {
            CloudError::new(
                ErrorKind::Unavailable,
                "Webhook",
                error.without_url().to_string(),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::routing::post;
    use axum::{Json, Router};
    use serde_json::Value;

    use super::*;

    #[tokio::test]
    async fn retries_a_busy_server_and_keeps_the_url_to_itself() {
        let bodies = Arc::new(Mutex::new(Vec::new()));
        let received = bodies.clone();
        let busy_at_first = move |Json(body): Json<Value>| {
            let mut bodies = received.lock().unwrap();
            bodies.push(body["text"].clone());
            std::future::ready(if bodies.len() == 1 {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                StatusCode::OK
            })
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(
            axum::serve(listener, Router::new().route("/hook", post(busy_at_first))).into_future(),
        );
        let notification = Notification {
            text: "node \"a\" drains".into(),
            ..Default::default()
        };

        NotificationWebhook::new(&format!("http://{address}/hook"))
            .unwrap()
            .post(&notification)
            .await
            .unwrap();
        assert_eq!(*bodies.lock().unwrap(), ["node \"a\" drains"; 2]);

        let error = NotificationWebhook::new(&format!("http://{address}/s3cret"))
            .unwrap()
            .post(&notification)
            .await
            .unwrap_err();
        assert!(
            error.message.contains("404") && !error.message.contains("s3cret"),
            "{error}"
        );
    }
}
