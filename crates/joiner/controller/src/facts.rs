//! Looks up what the controller must know about the cluster before it starts.

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_k8s_client::{Client, Error, in_time};
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::{Namespace, Service};
use kube::{Api, Config};

/// Whether RBAC lets this client bind pods.
pub async fn may_bind(client: &Client) -> Result<bool, Error> {
    let verb = Some("create".into());
    let resource = Some("pods".into());
    let subresource = Some("binding".into());
    joiner_k8s_client::is_allowed(
        client,
        ResourceAttributes {
            verb,
            resource,
            subresource,
            ..Default::default()
        },
    )
    .await
}

/// Returns the control plane's version, such as `1.34`.
pub async fn kubernetes_version(client: &Client) -> Result<String, Error> {
    let version = in_time(client.apiserver_version()).await?;
    // EKS calls its minor version `34+`.
    Ok(format!(
        "{}.{}",
        version.major,
        version.minor.trim_end_matches('+')
    ))
}

/// Returns the address of the `kube-dns` Service, if there is one.
pub async fn dns_address(client: &Client) -> Result<Option<String>, Error> {
    let service =
        in_time(Api::<Service>::namespaced(client.clone(), "kube-system").get_opt("kube-dns"))
            .await?;
    Ok(service
        .and_then(|service| service.spec?.cluster_ip)
        .filter(|address| address != "None"))
}

/// Returns the uid of `kube-system`, which no other cluster shares.
pub async fn cluster_uid(client: &Client) -> Result<String, Error> {
    let namespace = in_time(Api::<Namespace>::all(client.clone()).get("kube-system")).await?;
    Ok(namespace.metadata.uid.unwrap_or_default())
}

/// Returns the certificate authorities that this client trusts, as base64 of their PEM.
pub fn ca_bundle(config: &Config) -> Option<String> {
    let pem = |der: &Vec<u8>| {
        let lines: Vec<String> = der
            .chunks(48)
            .map(|chunk| BASE64_STANDARD.encode(chunk))
            .collect();
        format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            lines.join("\n")
        )
    };
    Some(
        BASE64_STANDARD.encode(
            config
                .root_cert
                .as_ref()?
                .iter()
                .map(pem)
                .collect::<String>(),
        ),
    )
}

/// Returns the digest by which drift tells one CA bundle from another, if the bundle is base64.
pub fn ca_digest(bundle: &str) -> Option<String> {
    let unbroken: String = bundle.split_whitespace().collect();
    let pem = BASE64_STANDARD.decode(unbroken).ok()?;
    Some(joiner_engine::ca_digest(&String::from_utf8_lossy(&pem)))
}
