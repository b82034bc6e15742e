//! Decides what a Secret of certificates must hold as time passes.
//!
//! Each certificate has a certificate authority (CA) of its own, whose key is thrown away once it
//! has signed. Halfway through a certificate's life its successor is issued and trusted, and a
//! while later the successor is served. A CA is trusted until it expires. So a client or replica
//! that lags by a sixth of the lifetime still works.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate};

/// Clocks differ, so a certificate starts this many seconds before it is made.
const BACKDATED: i64 = 300;
const MAX_AUTHORITIES: usize = 8;
const PEM_END: &str = "-----END CERTIFICATE-----\n";
pub const AUTHORITIES: &str = "ca.crt";
pub const CURRENT: [&str; 2] = ["tls.crt", "tls.key"];
const NEXT: [&str; 2] = ["next.crt", "next.key"];

/// The data of a Secret, by file name.
pub type Files = BTreeMap<String, String>;

/// The names and the lifetime that a certificate is to have.
pub struct CertificateSpec {
    /// The subject alternative names, which may be DNS names or IP addresses.
    pub names: Vec<String>,
    pub lifetime: Duration,
}

struct Leaf {
    files: [String; 2],
    issued: i64,
    ends: i64,
}

/// Parses a certificate and its key, and fails unless they belong together.
pub fn signing_key(certificate: &str, key: &str) -> Result<CertifiedKey, String> {
    let chain = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect::<Result<_, _>>();
    let chain = chain.map_err(|_| "the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "the key is not PEM")?;
    CertifiedKey::from_der(chain, key, &rustls::crypto::aws_lc_rs::default_provider())
        .map_err(|error| error.to_string())
}

fn inspect<T>(pem: &str, read: impl FnOnce(&X509Certificate) -> T) -> Option<T> {
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
    X509Certificate::from_der(&der)
        .ok()
        .map(|(_, certificate)| read(&certificate))
}

/// Returns when a certificate expires, in seconds since 1970.
pub fn expiry_of(pem: &str) -> Option<i64> {
    inspect(pem, |certificate| {
        certificate.validity().not_after.timestamp()
    })
}

fn covers(certificate: &X509Certificate, name: &str) -> bool {
    let names = certificate.subject_alternative_name().ok().flatten();
    names
        .iter()
        .flat_map(|names| &names.value.general_names)
        .any(|own| match (own, name.parse()) {
            (GeneralName::IPAddress(bytes), Ok(IpAddr::V4(ip))) => **bytes == ip.octets(),
            (GeneralName::IPAddress(bytes), Ok(IpAddr::V6(ip))) => **bytes == ip.octets(),
            (GeneralName::DNSName(own), _) => *own == name,
            _ => false,
        })
}

impl CertificateSpec {
    /// Asks for a certificate with every DNS name of these Services.
    pub fn for_services(namespace: &str, services: &[&str], lifetime: Duration) -> Self {
        let endings = [
            String::new(),
            format!(".{namespace}"),
            format!(".{namespace}.svc"),
            format!(".{namespace}.svc.cluster.local"),
        ];
        let names = services.iter().flat_map(|service| {
            endings
                .iter()
                .map(move |ending| format!("{service}{ending}"))
        });
        Self {
            names: names.collect(),
            lifetime,
        }
    }

    /// Returns what `stored` should be at `now`. A certificate that is missing, damaged or for
    /// other names is issued anew.
    pub fn renewed(&self, stored: &Files, now: i64) -> Result<Files, rcgen::Error> {
        let trusted = stored
            .get(AUTHORITIES)
            .into_iter()
            .flat_map(|bundle| bundle.split_inclusive(PEM_END));
        let mut trusted: Vec<_> = trusted
            .filter(|pem| expiry_of(pem).is_some_and(|end| end > now))
            .map(String::from)
            .collect();
        let [current, next] = [CURRENT, NEXT].map(|keys| self.usable(stored, keys, &trusted, now));
        let lifetime = self.lifetime.as_secs() as i64;
        let (current, next) = match (current, next) {
            (Some(current), Some(next))
                if now < next.issued + (lifetime / 6).min((current.ends - next.issued) / 2) =>
            {
                (current.files, Some(next.files))
            }
            (_, Some(next)) => (next.files, None),
            (Some(current), None)
                if now < current.issued + lifetime.min(current.ends - current.issued) / 2 =>
            {
                (current.files, None)
            }
            (Some(current), None) => (current.files, Some(self.issue(&mut trusted, now)?)),
            (None, None) => (self.issue(&mut trusted, now)?, None),
        };
        let bundle = trusted[trusted.len().saturating_sub(MAX_AUTHORITIES)..].concat();
        let pairs = CURRENT
            .into_iter()
            .zip(current)
            .chain(NEXT.into_iter().zip(next.into_iter().flatten()));
        let all = pairs.chain([(AUTHORITIES, bundle), ("version", "1".into())]);
        Ok(all.map(|(name, text)| (name.to_owned(), text)).collect())
    }

    fn usable(
        &self,
        stored: &Files,
        [certificate, key]: [&str; 2],
        trusted: &[String],
        now: i64,
    ) -> Option<Leaf> {
        let (pem, key) = stored.get(certificate).zip(stored.get(key))?;
        signing_key(pem, key).ok()?;
        inspect(pem, |own| {
            let starts = own.validity().not_before.timestamp();
            let ends = own.validity().not_after.timestamp();
            let is_issuer = |pem: &String| {
                inspect(pem, |issuer| issuer.subject() == own.issuer()) == Some(true)
            };
            let fits =
                (starts..ends).contains(&now) && self.names.iter().all(|name| covers(own, name));
            let leaf = Leaf {
                files: [pem.clone(), key.clone()],
                issued: starts + BACKDATED,
                ends,
            };
            (fits && trusted.iter().any(is_issuer)).then_some(leaf)
        })?
    }

    fn issue(&self, trusted: &mut Vec<String>, now: i64) -> Result<[String; 2], rcgen::Error> {
        let time = |seconds: i64| {
            date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds.max(0).unsigned_abs())
        };
        let mut authority = CertificateParams::default();
        let mut own = CertificateParams::new(self.names.clone())?;
        for params in [&mut authority, &mut own] {
            params.not_before = time(now - BACKDATED);
            params.not_after = time(now) + self.lifetime;
        }
        authority.distinguished_name.push(
            DnType::CommonName,
            format!("Joiner authority {:016x}", fastrand::u64(..)),
        );
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        own.distinguished_name.push(DnType::CommonName, "Joiner");
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        own.use_authority_key_identifier_extension = true;
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        trusted.push(authority.pem());
        Ok([own.signed_by(&key, &authority)?.pem(), key.serialize_pem()])
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    const START: i64 = 1_700_000_000;
    const DAY: i64 = 86_400;

    fn spec(names: &[&str]) -> CertificateSpec {
        CertificateSpec {
            names: names.iter().map(ToString::to_string).collect(),
            lifetime: Duration::from_secs(90 * DAY as u64),
        }
    }

    fn trusts(client: &Files, server: &Files, name: &'static str, now: i64) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(client[AUTHORITIES].as_bytes()).flatten(),
        );
        let verifier = WebPkiServerVerifier::builder_with_provider(
            Arc::new(roots),
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .build()
        .unwrap();
        let served = signing_key(&server["tls.crt"], &server["tls.key"]).unwrap();
        let time = UnixTime::since_unix_epoch(Duration::from_secs(now as u64));
        verifier
            .verify_server_cert(&served.cert[0], &[], &name.try_into().unwrap(), &[], time)
            .is_ok()
    }

    #[test]
    fn through_a_year_a_client_or_a_server_may_lag_by_two_weeks() {
        let spec = spec(&["webhook.joiner.svc", "::1"]);
        let mut days = vec![spec.renewed(&Files::new(), START).unwrap()];
        for day in 1..365 {
            let now = START + day as i64 * DAY;
            let today = spec.renewed(&days[day - 1], now).unwrap();
            let earlier = &days[day.saturating_sub(14)];
            assert!(
                trusts(earlier, &today, "::1", now)
                    && trusts(&today, earlier, "webhook.joiner.svc", now),
                "day {day}"
            );
            assert_eq!(spec.renewed(&today, now).unwrap(), today);
            days.push(today);
        }
        let changes = (1..365).filter(|day| days[*day]["tls.crt"] != days[day - 1]["tls.crt"]);
        assert_eq!(
            changes.collect::<Vec<_>>(),
            [60, 105, 150, 195, 240, 285, 330]
        );
    }

    #[test]
    fn whatever_is_spoilt_expired_or_for_other_names_is_replaced_at_once() {
        let [good, other] =
            ["a", "b"].map(|name| spec(&[name]).renewed(&Files::new(), START).unwrap());
        let with = |key: &str, text: &str| {
            good.clone()
                .into_iter()
                .chain([(key.into(), text.into())])
                .collect()
        };
        for (stored, now) in [
            (with("tls.crt", "nonsense"), START),
            (with("tls.key", &other["tls.key"]), START),
            (with(AUTHORITIES, &other[AUTHORITIES]), START),
            (other.clone(), START),
            (good.clone(), START + 1000 * DAY),
            (good.clone(), START - DAY),
        ] {
            let renewed = spec(&["a"]).renewed(&stored, now).unwrap();
            assert!(trusts(&renewed, &renewed, "a", now));
        }
    }
}
