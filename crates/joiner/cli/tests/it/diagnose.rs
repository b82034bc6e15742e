//! `joiner diagnose -f`. Causes and formats are tested in `joiner-diagnose-logs`; the logs here are
//! synthetic.

use crate::support::{Ran, joiner, run};

const REFUSED: &str = r#"2026-03-04T10:00:00+0000 host kernel: Linux version 6.1.150
2026-03-04T10:00:20+0000 host kubelet[9]: I0304 10:00:20.1 9 server.go:1274] "Started kubelet"
2026-03-04T10:00:21+0000 host kubelet[9]: E0304 10:00:21.1 9 status.go:96] "Unable to register node" err="Unauthorized" token=hunter2
"#;

fn diagnose(args: &[&str], stdin: &str) -> Ran {
    run(&mut joiner(&[&["diagnose"], args].concat()), stdin)
}

#[test]
fn a_failed_join_is_a_finding_with_its_candidates_lines_and_fixes() {
    let ran = diagnose(&["-f", "-", "-o", "json"], REFUSED);
    let first = &ran.json()["causes"][0];
    assert_eq!(
        (ran.code, &first["id"], &first["stage"]),
        (1, &"A1".into(), &"identity".into())
    );
    assert!(
        first["evidence"][0]
            .as_str()
            .unwrap()
            .ends_with(r#"err="Unauthorized" token=***"#)
    );
    assert!(first["fix"].as_str().unwrap().contains("access entry"));

    let text = diagnose(&["-f", "-"], REFUSED).stdout;
    for part in [
        "stopped at the identity stage",
        "running    2026-03-04T10:00:20Z   +20s",
        "A5 (possible)",
        "<stdin>:3: ",
    ] {
        assert_eq!(text.matches(part).count(), 1, "{part} in {text}");
    }
}

#[test]
fn a_log_without_a_failure_is_no_finding_unless_the_node_is_overdue() {
    let booted = REFUSED.lines().next().unwrap();
    let ran = diagnose(&["-f", "-", "-o", "json"], booted);
    assert_eq!(
        (ran.code, &ran.json()["outcome"], &ran.json()["causes"]),
        (0, &"undecided".into(), &serde_json::json!([]))
    );
    let late = diagnose(&["-f", "-", "-o", "json", "--overdue"], booted);
    assert_eq!(
        (late.code, &late.json()["causes"][0]["id"]),
        (1, &"unknown".into())
    );
}

#[test]
fn a_folder_is_read_whole_and_a_bad_file_stops_no_other() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kubelet.log"), REFUSED).unwrap();
    std::fs::write(folder.path().join("screen.png"), b"\x89PNG").unwrap();
    let path = folder.path().to_str().unwrap();
    let ran = diagnose(&["-f", path], "");
    assert!(
        ran.code == 1 && ran.stderr.starts_with("note: ") && ran.stdout.contains("kubelet.log:3"),
        "{ran:#?}"
    );

    let ran = diagnose(&["-f", "missing.log", "-f", path], "");
    assert!(
        ran.code == 2
            && ran.stderr.contains("cannot read missing.log")
            && ran.stdout.contains("A1"),
        "{ran:#?}"
    );
    let ran = diagnose(&["-f", "-"], "\n");
    assert!(
        ran.code == 2 && ran.stderr.contains("no line of a log"),
        "{ran:#?}"
    );
}
