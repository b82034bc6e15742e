//! What the program needs for a call to pass: current keys, and the right time.

use std::fs;

use joiner_testbed::{free_port, until};

use super::has_metric;
use crate::running::Site;

#[test]
fn a_rotated_credentials_file_is_read_again() {
    let site = Site::new();
    let file = site.node.path("credentials");
    let write_key = |key: &str| {
        let profile = format!("[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n");
        fs::write(&file, profile).unwrap();
    };
    write_key("OLD");
    let container = site.node.container("shop", "web");
    container.write("with the old key");
    let _agent = site.spawn(
        site.command(&[])
            .env_remove("AWS_ACCESS_KEY_ID")
            .env_remove("AWS_SECRET_ACCESS_KEY")
            .env("AWS_SHARED_CREDENTIALS_FILE", &file),
    );
    site.wait_for("with the old key");
    write_key("NEW");
    site.cloudwatch.service().revoked_key = Some("OLD");
    container.write("with the new key");
    site.wait_for("with the new key");
}

#[test]
fn a_clock_that_is_hours_off_loses_no_line() {
    for (hours, warning) in [(-3, "ahead of AWS's"), (20 * 24, "behind AWS's")] {
        let site = Site::new();
        site.cloudwatch.service().clock_ahead_seconds = hours * 3600;
        site.node.container("shop", "web").write("on time");
        assert!(site.once(&[]).contains(warning));
        assert_eq!(site.logs(), ["on time"]);
    }
}

#[test]
fn a_rejected_entity_is_counted_and_its_events_are_not_sent_again() {
    let site = Site::new();
    let port = free_port();
    site.cloudwatch.service().entity_error = Some("InvalidKeyAttributes");
    site.node.container("shop", "web").write("stored");
    let mut agent = site.start(&["--listen", &format!("127.0.0.1:{port}")]);
    until("the count", || {
        has_metric(port, "logs_rejected_entities_total 1\n")
    });
    assert!(agent.terminate().success());
    assert!(
        agent
            .log()
            .contains("without their entity: InvalidKeyAttributes")
    );
    assert_eq!(site.logs(), ["stored"]);
}
