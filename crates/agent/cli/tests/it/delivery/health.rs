//! The health port, which is open on the host.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use joiner_testbed::{eventually, free_port, http_get, until};

use crate::running::Site;

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let mut answer = Vec::new();
    let outcome = stream.read_to_end(&mut answer);
    !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn unfinished_requests_are_capped_and_keep_no_probe_out() {
    let site = Site::new();
    let port = free_port();
    let _agent = site.start(&["--listen", &format!("127.0.0.1:{port}")]);
    let probe = || eventually("an answer", || http_get(port, "/healthz")).0;
    probe();
    let begin = |header_bytes| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let header = "x".repeat(header_bytes);
        // The agent may close the connection before all of it is written.
        let _ = stream.write_all(format!("GET /healthz HTTP/1.1\r\nx: {header}").as_bytes());
        stream
    };
    let large = begin(100_000);
    until("a large header to be refused", || is_closed(&large));
    let mut open = Vec::new();
    for _ in 0..14 {
        open.extend((0..50).map(|_| begin(8000)));
        assert_eq!(probe(), 200);
        open.retain(|stream| !is_closed(stream));
    }
    until("all but 64 to be closed", || {
        open.retain(|stream| !is_closed(stream));
        open.len() <= 64
    });
}
