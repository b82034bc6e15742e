//! How both programs load the AWS SDK's configuration: as the SDK does, and with `AWS_CA_BUNDLE`,
//! which AWS's other SDKs and its CLI honour but the one for Rust does not.

use std::error::Error;
use std::path::{Path, PathBuf};

use aws_config::{BehaviorVersion, ConfigLoader};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Why the file that `AWS_CA_BUNDLE` names cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("AWS_CA_BUNDLE: {}: {reason}", path.display())]
pub struct CaBundleError {
    path: PathBuf,
    reason: String,
}

/// The certificate authorities that calls to AWS trust beside the system's.
pub struct CaBundle {
    pem: Vec<u8>,
    context: TlsContext,
}

impl CaBundle {
    /// Reads the file that `AWS_CA_BUNDLE` names, if it names one.
    pub fn from_env() -> Result<Option<Self>, CaBundleError> {
        let path = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty());
        let read = |path: PathBuf| {
            Self::read(&path).map_err(|error| CaBundleError {
                path,
                reason: error.to_string(),
            })
        };
        path.map(PathBuf::from).map(read).transpose()
    }

    fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let pem = std::fs::read(path)?;
        // The SDK's client panics at a certificate that it cannot use, so they are tried here.
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_slice_iter(&pem) {
            roots.add(certificate?)?;
        }
        if roots.is_empty() {
            return Err("it holds no certificate in PEM".into());
        }
        let store = TrustStore::default().with_pem_certificate(pem.clone());
        let context = TlsContext::builder().with_trust_store(store).build()?;
        Ok(Self { pem, context })
    }

    pub fn pem(&self) -> &[u8] {
        &self.pem
    }
}

/// Returns the SDK's default loader. Its clients, and its sources of credentials, also trust `bundle`.
pub fn loader(bundle: Option<&CaBundle>) -> ConfigLoader {
    let loader = aws_config::defaults(BehaviorVersion::latest());
    let Some(context) = bundle.map(|bundle| bundle.context.clone()) else {
        return loader;
    };
    // Only a connector takes a proxy, which a private authority usually comes with.
    loader.http_client(
        Builder::new().build_with_connector_fn(move |settings, components| {
            let mut connector = Connector::builder()
                .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
                .tls_context(context.clone())
                .proxy_config(ProxyConfig::from_env());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
            connector.build()
        }),
    )
}
