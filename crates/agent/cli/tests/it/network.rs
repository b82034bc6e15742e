//! The agent on an IPv6 node, and behind a private certificate authority.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::HeaderMap;
use axum_server::tls_rustls::RustlsConfig;
use joiner_testbed::{eventually, free_port, until};

use crate::running::Site;

/// The flags are the chart's, which are the same for both families.
#[test]
fn the_kubelet_is_reached_and_probes_are_answered_in_the_nodes_family() {
    for host_ip in ["::1", "127.0.0.1"] {
        let site = Site::new();
        let kubelet = TcpListener::bind((host_ip, 0)).unwrap();
        kubelet.set_nonblocking(true).unwrap();
        let url = format!(
            "http://[{host_ip}]:{}",
            kubelet.local_addr().unwrap().port()
        );
        let port = free_port();
        let flags = [
            "--kubelet-url",
            &url,
            "--listen",
            &format!("0.0.0.0:{port}"),
        ];
        site.node.container("default", "web").write("hello");
        let _agent = site.spawn(site.command(&flags).env("HOST_IP", host_ip));

        let (call, _) = eventually("a call to the kubelet", || kubelet.accept().ok());
        let line = BufReader::new(call).lines().next().unwrap().unwrap();
        assert_eq!(line, "GET /pods HTTP/1.1");
        until("the probes' port", || {
            TcpStream::connect((host_ip, port)).is_ok()
        });
        assert_eq!(TcpStream::connect(("::1", port)).is_ok(), host_ip == "::1");
    }
}

const ASSUMED: &str = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult>\
    <Credentials><AccessKeyId>ASSUMED</AccessKeyId><SecretAccessKey>s</SecretAccessKey>\
    <SessionToken>t</SessionToken><Expiration>2200-01-01T00:00:00Z</Expiration></Credentials>\
    </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";

#[test]
fn aws_ca_bundle_is_trusted_for_credentials_and_for_logs() {
    let site = Site::new();
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (certified.cert.pem(), certified.signing_key.serialize_pem());
    let (bundle, token) = (site.node.path("ca.pem"), site.node.path("token"));
    fs::write(&bundle, &certificate).unwrap();
    fs::write(&token, "token").unwrap();

    let signatures = Arc::new(Mutex::new(String::new()));
    let seen = signatures.clone();
    let aws = Router::new().fallback(async move |headers: HeaderMap| {
        let Some(signature) = headers.get("authorization") else {
            return ASSUMED;
        };
        seen.lock().unwrap().push_str(signature.to_str().unwrap());
        "{}"
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(async move {
        let tls = RustlsConfig::from_pem(certificate.into(), key.into()).await?;
        axum_server::from_tcp_rustls(listener, tls)?
            .serve(aws.into_make_service())
            .await
    });

    site.node.container("default", "web").write("hello");
    let start = |bundle| {
        let mut command = site.command(&[]);
        command
            .env_remove("AWS_ACCESS_KEY_ID")
            .env_remove("AWS_SECRET_ACCESS_KEY")
            .env("AWS_ENDPOINT_URL", &endpoint)
            .env("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/agent")
            .env("AWS_WEB_IDENTITY_TOKEN_FILE", &token)
            .env("AWS_CA_BUNDLE", bundle);
        site.spawn(&mut command)
    };
    let mut refused = start(&token);
    assert!(!eventually("the agent to exit", || refused.exit_status()).success());
    assert!(
        refused.log().contains("token: it holds no certificate"),
        "{}",
        refused.log()
    );

    let _agent = start(&bundle);
    until("a call with the role's keys", || {
        signatures.lock().unwrap().contains("Credential=ASSUMED/")
    });
}
