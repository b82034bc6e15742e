//! Blocking HTTP requests that also work inside an async test.

use std::sync::OnceLock;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder};

/// Returns the status and body of the answer, or `None` if there was none.
pub(crate) fn send(
    request: impl FnOnce(&Client) -> RequestBuilder + Send,
) -> Option<(u16, String)> {
    static CLIENT: OnceLock<Client> = OnceLock::new();
    let exchange = || {
        // Every server is on loopback, with a certificate that it has just made up.
        let client = CLIENT.get_or_init(|| {
            let builder = Client::builder()
                .no_proxy()
                .tls_danger_accept_invalid_certs(true);
            builder
                .timeout(Duration::from_secs(120))
                .build()
                .expect("the HTTP client builds")
        });
        let response = request(client).send().ok()?;
        Some((response.status().as_u16(), response.text().ok()?))
    };
    // The blocking client refuses to run on a thread of an async runtime.
    std::thread::scope(|scope| scope.spawn(exchange).join()).expect("the request does not panic")
}

/// Returns the status and body of a GET to a port on loopback, or `None` if nothing answers.
pub fn http_get(port: u16, path: &str) -> Option<(u16, String)> {
    send(|client| client.get(format!("http://127.0.0.1:{port}{path}")))
}
