//! A CloudWatch Logs over TLS that only counts. The strict stand-in parses every event, which takes
//! longer than the agent takes to send it.

use std::collections::HashSet;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode};
use axum_server::tls_rustls::RustlsConfig;
use memchr::memmem;
use tokio::runtime::Runtime;

/// What the sink has received, and whether it is failing.
#[derive(Default)]
pub struct Tally {
    pub events: usize,
    pub outage: bool,
    streams: HashSet<Vec<u8>>,
}

/// A running sink. It stops when it is dropped.
pub struct Sink {
    pub endpoint: String,
    /// The server's certificate in PEM, for `AWS_CA_BUNDLE`.
    pub certificate: String,
    tally: Arc<Mutex<Tally>>,
    _runtime: Runtime,
}

impl Sink {
    pub fn start() -> anyhow::Result<Self> {
        let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let (certificate, key) = (certified.cert.pem(), certified.signing_key.serialize_pem());
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let endpoint = format!("https://{}", listener.local_addr()?);
        let tally = Arc::<Mutex<Tally>>::default();
        let routes = Router::new()
            .fallback(answer)
            .layer(DefaultBodyLimit::disable())
            .with_state(tally.clone());
        let runtime = Runtime::new()?;
        let server = runtime.block_on(async {
            let tls = RustlsConfig::from_pem(certificate.clone().into(), key.into()).await?;
            axum_server::from_tcp_rustls(listener, tls)
        })?;
        runtime.spawn(server.serve(routes.into_make_service()));
        Ok(Self {
            endpoint,
            certificate,
            tally,
            _runtime: runtime,
        })
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("no call has panicked")
    }
}

async fn answer(
    State(tally): State<Arc<Mutex<Tally>>>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, &'static str) {
    let target = headers
        .get("x-amz-target")
        .and_then(|target| target.to_str().ok()?.strip_prefix("Logs_20140328."));
    let stream = stream_name(&body).unwrap_or_default();
    let mut tally = tally.lock().expect("no call has panicked");
    match target {
        _ if tally.outage => {
            let error = r#"{"__type":"ServiceUnavailableException"}"#;
            return (StatusCode::SERVICE_UNAVAILABLE, error);
        }
        Some("CreateLogStream") => _ = tally.streams.insert(stream.to_vec()),
        Some("PutLogEvents") if !tally.streams.contains(stream) => {
            let error = r#"{"__type":"ResourceNotFoundException","message":"The specified log stream does not exist."}"#;
            return (StatusCode::BAD_REQUEST, error);
        }
        // Inside a message, these quotes would be escaped.
        Some("PutLogEvents") => {
            tally.events += memmem::find_iter(&body, br#""timestamp":"#).count();
        }
        _ => {}
    }
    (StatusCode::OK, "{}")
}

fn stream_name(body: &[u8]) -> Option<&[u8]> {
    const KEY: &[u8] = br#""logStreamName":""#;
    let rest = &body[memmem::find(body, KEY)? + KEY.len()..];
    Some(&rest[..memchr::memchr(b'"', rest)?])
}
