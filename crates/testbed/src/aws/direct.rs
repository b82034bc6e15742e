//! Calls straight to moto, with which a test plays AWS itself or another user of the account.

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::Moto;

impl Moto {
    /// A call to SQS or EventBridge, whose `service` is `sqs` or `events`.
    pub fn ask_json(&self, service: &str, action: &str, body: &Value) -> Value {
        let (prefix, version) = if service == "sqs" { ("AmazonSQS", "1.0") } else { ("AWSEvents", "1.1") };
        let request = (self.request(service).header("x-amz-target", format!("{prefix}.{action}")))
            .header("content-type", format!("application/x-amz-json-{version}"));
        serde_json::from_str(&answer(request.body(body.to_string()))).unwrap_or_default()
    }

    /// Returns the XML of the answer.
    pub fn ask_iam(&self, action: &str, params: &[(&str, &str)]) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([("Action", action), ("Version", "2010-05-08")]).extend_pairs(params);
        answer(self.request("iam").header("content-type", "application/x-www-form-urlencoded").body(form.finish()))
    }

    /// moto checks no signature, but tells the service from its scope.
    fn request(&self, service: &str) -> RequestBuilder {
        let scope = format!("test/20260101/us-east-1/{service}/aws4_request");
        let client = Client::builder().no_proxy().timeout(None).build().expect("a client");
        let signature = format!("AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0");
        client.post(self.endpoint()).header("authorization", signature)
    }
}

fn answer(request: RequestBuilder) -> String {
    let response = request.send().expect("moto answers");
    let (status, text) = (response.status(), response.text().expect("a body"));
    assert!(status.is_success(), "{status}: {text}");
    text
}
