//! The network between the controllers and AWS, which can be cut.

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;

/// A TCP proxy on loopback.
pub struct AwsProxy {
    pub endpoint: String,
    cut: watch::Sender<bool>,
}

impl AwsProxy {
    /// Starts a proxy for `target`, which is an `http://` endpoint on loopback.
    pub fn to(target: &str, runtime: &Runtime) -> Self {
        let listener = runtime
            .block_on(TcpListener::bind("127.0.0.1:0"))
            .expect("a free port");
        let endpoint = format!("http://{}", listener.local_addr().expect("an address"));
        let target = target.trim_start_matches("http://").to_owned();
        let (cut, state) = watch::channel(false);
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, target.clone(), state.clone()));
            }
        });
        Self { endpoint, cut }
    }

    /// Cuts or restores the link. While it is cut every connection is dropped, even halfway through
    /// a request.
    pub fn set_cut(&self, cut: bool) {
        self.cut.send_replace(cut);
    }
}

async fn carry(mut client: TcpStream, target: String, mut cut: watch::Receiver<bool>) {
    let relay = async {
        tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
    };
    tokio::select! { biased; _ = cut.wait_for(|cut| *cut) => {}, _ = relay => {} }
}
