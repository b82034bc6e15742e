//! Serves routes on a free loopback port, from a thread of its own.

use std::net::TcpListener;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use tokio::sync::oneshot;

/// An HTTP server on loopback, which stops when this is dropped.
pub struct Loopback {
    port: u16,
    _stop: oneshot::Sender<()>,
}

impl Loopback {
    pub fn serve(routes: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a loopback port is free");
        let port = listener
            .local_addr()
            .expect("a listener has an address")
            .port();
        listener
            .set_nonblocking(true)
            .expect("the listener can be polled");
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime.expect("the runtime starts").block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener)
                    .expect("the listener is taken over");
                tokio::spawn(
                    axum::serve(listener, routes.layer(DefaultBodyLimit::disable())).into_future(),
                );
                let _ = stopped.await;
            });
        });
        Self { port, _stop: stop }
    }

    /// Returns the server's URL, `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}
