//! Which text is masked as a secret, and which is left as it is.

use joiner_diagnose_logs::{Evidence, Facts, is_secret_name, mask};

#[test]
fn secrets_go() {
    for line in [
        "+ export AWS_SECRET_ACCESS_KEY=hunter2/abc+def",
        "DB_PASSWORD='my hunter2 phrase' ./run",
        r#"{"apiKey": "hunter2", "region": "x"}"#,
        r#"err="bad config {\"sessionToken\":\"a hunter2\"}""#,
        r#""0","set password=""a hunter2"" now","kubelet""#,
        "SECRET_KEY_BASE=hunter2",
        "  token: hunter2",
        "the password: hunter2",
        "password: |\n  hunter2\n  hunter2\nnext: 1",
        "[settings.kubernetes]\nbootstrap-token = \"hunter2\"",
        "kubeadm join --token hunter2 --v 2",
        "$env:NPM_TOKEN = \"hunter2\"",
        "Join-Domain -Password 'hunter2'",
        "ConvertTo-SecureString -String \"hunter2\" -AsPlainText -Force",
        "[Environment]::SetEnvironmentVariable(\"API_KEY\", \"hunter2\", 'Machine')",
        "net user admin hunter2 /add",
        "docker login -u me -p hunter2 registry.example",
        "sudo[4097]: COMMAND=/bin/crictl#040pull#040--creds#040AWS:hunter2",
        "echo 'root:hunter2' | chpasswd",
        "curl -s -u me:hunter2 https://example.com",
        "curl -H 'Authorization: Bearer hunter2hunter2'",
        "HTTPS_PROXY=http://me:hunter2@proxy.example:3128",
        "https://sts.amazonaws.com/?X-Amz-Signature=hunter2&a=b",
        "aws configure set aws_secret_access_key hunter2",
        "<Password>\nhunter2\n</Password>",
        "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----",
        "+ DOOR=hunter2",
        "+ export 'DOOR=a hunter2'",
        "$env:DOOR = 'a hunter2'",
        "curl -H 'X-Door: hunter2' https://example.com",
        "git clone https://hunter2@git.example/shop.git",
        "Server=db;Uid=app;Pwd=hunter2;",
        "app:hunter2@tcp(db:3306)/shop",
        "jdbc:oracle:thin:app/hunter2@db:1521/shop",
        "mysql -u app -phunter2 shop",
        "requirepass hunter2",
        "password: [first, hunter2]",
        r#"{"credentials": {"user": "app", "door": "hunter2"}}"#,
        "credentials:\n  user: app\n  door: hunter2\nnext: 1",
        "passwords:\r\n- first\r\n- hunter2\r\n",
        "enrolled with x7Kp2Qm9hunter2Zt4Rw8Lb3",
        "got k8s-aws-v1.hunter2",
        "got eyJhbGciOiJSUzI1.hunter2hunter2.c2ln",
    ] {
        let masked = mask(line);
        assert!(
            !masked.contains("hunter2") && masked.contains("***"),
            "{masked}"
        );
    }
}

#[test]
fn base64_goes_if_it_holds_a_secret() {
    assert_eq!(
        mask("user-data = \"ZXhwb3J0IFRPS0VOPWh1bnRlcjIK\""),
        "user-data = \"***\""
    );
    assert_eq!(mask("ZWNobyBoZWxsbyB3b3JsZAo="), "ZWNobyBoZWxsbyB3b3JsZAo=");
}

#[test]
fn what_explains_a_failure_stays() {
    for line in [
        "failed to verify token: received status code 403 from STS",
        "Post \"https://a.example:443/api/v1/nodes\": getting credentials: exec: executable aws \
         failed",
        "AWS_WEB_IDENTITY_TOKEN_FILE=/var/run/token",
        "pull access denied: no basic auth credentials",
        "--image-credential-provider-config=/etc/eks/config.json --node-labels=team=a",
        "Client.InvalidKMSKey.InvalidState: 'a/b' is not a valid tag key.",
        "Put \"http://169.254.169.254/latest/api/token\": dial tcp 169.254.169.254:80: connectex",
        "api error InvalidClientTokenId: The security token included in the request is invalid",
        "+ MAX_PODS=58",
        "pulling registry.example/pause@sha256:0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d",
        "https://oidc.eks.us-east-1.amazonaws.com/id/0A1B2C3D4E5F60718293A4B5C6D7E8F9",
        "AuthFailure.ServiceLinkedRoleCreationNotPermitted: Ec2InstanceNotFound",
        "api error ExpiredToken: The security token has expired",
    ] {
        assert_eq!(mask(line), line);
    }
}

#[test]
fn names_of_secrets_are_told_from_others() {
    assert!(
        [
            "DB_PASSWORD",
            "apiKey",
            "GITHUB_TOKEN",
            "client-secret",
            "SENTRY_DSN",
            "PASSWORD_PROD"
        ]
        .into_iter()
        .all(is_secret_name)
    );
    assert!(
        ![
            "LOG_LEVEL",
            "topologyKey",
            "secretName",
            "TOKEN_PATH",
            "httpTokens"
        ]
        .into_iter()
        .any(is_secret_name)
    );
}

#[test]
fn a_diagnosis_holds_no_secret() {
    let mut evidence = Evidence::default();
    let mut facts = Facts::default();
    evidence.add_text(
        "log",
        "Started kubelet with TOKEN=hunter2\nfailed to parse kubelet flag: --password=hunter2",
    );
    facts.confirm("K2", "the user data has --password=hunter2");
    let shown = serde_json::to_string(&evidence.diagnose(&facts)).unwrap();
    assert!(
        !shown.contains("hunter2") && shown.matches("***").count() == 3,
        "{shown}"
    );
}
