//! Taking over the logs from another shipper, as docs/migrate.md has it. That shipper is only a
//! record of what it sent.

use std::collections::BTreeSet;
use std::net::{TcpListener, UdpSocket};

use joiner_testbed::until;
use serde_json::json;

use crate::node::Container;
use crate::running::Site;

const LINES_A_FILE: usize = 100;

/// Writes numbered lines, and rotates as the kubelet does.
fn write_files(container: &mut Container, written: &mut usize, files: usize) {
    for _ in 0..files {
        container.rotate();
        (*written..*written + LINES_A_FILE).for_each(|number| container.write(&number.to_string()));
        *written += LINES_A_FILE;
    }
}

/// Every line reaches CloudWatch, and the agent sends none twice. Gives how many both shippers
/// sent.
fn repeats(site: &Site, sent_by_old: usize, written: usize) -> usize {
    site.wait_for(&format!("\"log\":\"{}\"", written - 1));
    let new = || {
        site.logs()
            .iter()
            .map(|line| line.parse().unwrap())
            .collect::<Vec<usize>>()
    };
    until("no gap", || {
        (0..sent_by_old).chain(new()).collect::<BTreeSet<_>>().len() == written
    });
    let new = new();
    assert_eq!(new.len(), BTreeSet::from_iter(&new).len());
    new.iter().filter(|number| **number < sent_by_old).count()
}

#[test]
fn the_agent_starts_beside_the_old_stack_and_repeats_only_what_is_on_disk() {
    let site = Site::new();
    let mut written = 0;
    let mut container = site.node.container("shop", "web");
    write_files(&mut container, &mut written, 8);
    let on_disk = site.node.dry_run(&json!({})).len();
    assert_eq!(
        on_disk,
        5 * LINES_A_FILE,
        "a dry run tells how much will repeat"
    );

    // The old stack still has the ports of the signals that are not switched yet.
    let xray = UdpSocket::bind("127.0.0.1:0").unwrap();
    let otlp = TcpListener::bind("127.0.0.1:0").unwrap();
    let [xray_address, otlp_address] =
        [xray.local_addr(), otlp.local_addr()].map(|it| it.unwrap().to_string());
    let receivers =
        json!({"xray": {"bind_address": xray_address}, "otlp": {"grpc_endpoint": otlp_address}});
    let config = site
        .node
        .config(&json!({"traces": {"traces_collected": receivers}}));
    let mut agent = site.start(&["--only=logs", "--config", config.to_str().unwrap()]);
    until("the backlog", || site.logs().len() == on_disk);

    write_files(&mut container, &mut written, 1);
    let sent_by_old = written;
    write_files(&mut container, &mut written, 2);
    assert_eq!(repeats(&site, sent_by_old, written), on_disk + LINES_A_FILE);
    assert!(
        agent.exit_status().is_none() && !agent.log().contains("in use"),
        "{}",
        agent.log()
    );
}

#[test]
fn on_a_full_node_it_starts_after_the_old_shipper_has_gone() {
    let site = Site::new();
    let mut written = 0;
    let mut container = site.node.container("shop", "web");
    write_files(&mut container, &mut written, 8);
    let sent_by_old = written;
    write_files(&mut container, &mut written, 4);
    let _agent = site.start(&["--only=logs"]);
    assert_eq!(repeats(&site, sent_by_old, written), LINES_A_FILE);
}
