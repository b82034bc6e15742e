//! Lines read back from moto, which also checks the signatures with botocore.

use joiner_testbed::{HeavyTestPermit, Moto, aws_variables};
use serde_json::{Value, json};

use crate::node::Node;

fn post(url: &str, service: &str, headers: &[(&str, &str)], body: String) -> String {
    // moto finds the service in the scope.
    let scope = format!(
        "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/{service}/aws4_request, \
         SignedHeaders=host, Signature=0"
    );
    let request = reqwest::blocking::Client::builder()
        .no_proxy()
        .timeout(None)
        .build()
        .unwrap()
        .post(url);
    let request = headers.iter().fold(
        request.header("authorization", scope),
        |request, (name, value)| request.header(*name, *value),
    );
    request
        .body(body)
        .send()
        .unwrap()
        .error_for_status()
        .unwrap()
        .text()
        .unwrap()
}

/// Makes a user who may write logs, and returns its key's id and secret.
fn create_user(endpoint: &str) -> [String; 2] {
    let form = [("content-type", "application/x-www-form-urlencoded")];
    let iam = |query: &str| {
        post(
            endpoint,
            "iam",
            &form,
            format!("Version=2010-05-08&UserName=agent&Action={query}"),
        )
    };
    let actions = [
        "logs:PutLogEvents",
        "logs:CreateLogStream",
        "logs:CreateLogGroup",
        "logs:PutRetentionPolicy",
    ];
    let policy = json!({
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": actions, "Resource": "*"}],
    });
    iam("CreateUser");
    iam(&format!(
        "PutUserPolicy&PolicyName=logs&PolicyDocument={policy}"
    ));
    let key = iam("CreateAccessKey");
    ["<AccessKeyId>", "<SecretAccessKey>"].map(|tag| {
        key.split(tag)
            .nth(1)
            .unwrap()
            .split('<')
            .next()
            .unwrap()
            .to_owned()
    })
}

#[test]
fn lines_are_read_back_from_moto() {
    let _permit = HeavyTestPermit::take();
    let moto = Moto::start();
    let node = Node::new();
    let endpoint = moto.endpoint();
    let mut container = node.container("shop", "web");
    let lines = ["gzipped", "rotated \"é\"\t\\", r#"{"live":true}"#];
    for line in lines {
        container.rotate();
        container.write(line);
    }
    let [id, secret] = create_user(&endpoint);
    let unchecked_calls = |count: &str| {
        post(
            &format!("{endpoint}/moto-api/reset-auth"),
            "iam",
            &[],
            count.to_owned(),
        )
    };
    unchecked_calls("0");
    let mut command = node.run();
    command
        .envs(aws_variables(&endpoint))
        .env("AWS_ACCESS_KEY_ID", id)
        .env("AWS_SECRET_ACCESS_KEY", secret);
    let mut agent = joiner_testbed::Process::spawn(
        command.args(["--once", "--retention-days", "7"]),
        &node.path("agent.log"),
    );
    let exit = joiner_testbed::eventually("the agent to finish", || {
        assert!(!agent.log().contains("denied"), "{}", agent.log());
        agent.exit_status()
    });
    assert!(exit.success());
    unchecked_calls("inf");

    let logs = |action: &str, request: Value| -> Value {
        let headers = [
            ("x-amz-target", &*format!("Logs_20140328.{action}")),
            ("content-type", "application/x-amz-json-1.1"),
        ];
        serde_json::from_str(&post(&endpoint, "logs", &headers, request.to_string())).unwrap()
    };
    let stream = "n-application.var.log.containers.web_shop_app-c0ffee.log";
    let stored = logs(
        "GetLogEvents",
        json!({"logGroupName": "/aws/containerinsights/c/application", "logStreamName": stream}),
    );
    let stored = stored["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| crate::rig::log_of(event["message"].as_str().unwrap()));
    assert_eq!(stored.collect::<Vec<_>>(), lines);
    assert_eq!(
        logs("DescribeLogGroups", json!({}))["logGroups"][0]["retentionInDays"],
        7
    );
}
