//! Calls that go straight to moto, with which a test plays AWS itself or another user of the
//! account.

use serde_json::Value;

use super::{Params, StrictAws};
use crate::http::send;

impl StrictAws {
    /// Calls a `service` that speaks JSON: `sqs`, `events`, `kms`, `logs` or `monitoring`.
    pub fn ask_json(&self, service: &str, action: &str, body: &Value) -> Value {
        let (prefix, version) = match service {
            "sqs" => ("AmazonSQS", "1.0"),
            "kms" => ("TrentService", "1.1"),
            "logs" => ("Logs_20140328", "1.1"),
            "monitoring" => ("GraniteServiceVersion20100801", "1.0"),
            _ => ("AWSEvents", "1.1"),
        };
        // moto checks no signature, but tells the service from its scope.
        let scope = format!(
            "AWS4-HMAC-SHA256 Credential=test/20250101/us-east-1/{service}/aws4_request, \
             Signature=0"
        );
        let endpoint = self.moto().endpoint();
        let (status, text) = send(|client| {
            (client.post(endpoint).header("authorization", scope))
                .header("x-amz-target", format!("{prefix}.{action}"))
                .header("content-type", format!("application/x-amz-json-{version}"))
                .body(body.to_string())
        })
        .expect("moto answers");
        assert_eq!(status, 200, "{action}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    pub fn ask_iam(&self, action: &str, params: &[(&str, &str)]) -> Value {
        let answer =
            self.state
                .lock()
                .ec2
                .query_moto(("iam", "2010-05-08"), action, &Params::of(params));
        answer.expect(action).expect("started with moto")
    }
}
