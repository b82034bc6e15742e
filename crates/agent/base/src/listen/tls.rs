//! Loads a listener's certificate and key.

use anyhow::Context;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::traces::Tls;

pub fn server_config(files: &Tls) -> anyhow::Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(&files.cert_file)
        .and_then(Iterator::collect)
        .with_context(|| {
            format!(
                "cannot read a certificate from {}",
                files.cert_file.display()
            )
        })?;
    // The cause is left out, because it could quote a line of the key.
    let key = PrivateKeyDer::from_pem_file(&files.key_file)
        .ok()
        .with_context(|| format!("cannot read a key from {}", files.key_file.display()))?;
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    Ok(ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?)
}
