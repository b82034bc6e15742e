//! Which cause a diagnosis names. Every log here is synthetic.

use joiner_diagnose_logs::{Confidence, Evidence, Facts, JoinOutcome, Milestone, Stage, causes};

use crate::logs::{FAMILIES, broken, diagnose, entries, evidence, faults, healthy, ids};

const UNAUTHORIZED: &str = r#"kubelet| E kubelet_node_status.go:96] "Unable to register node with API server" err="Unauthorized""#;
const TIMEOUT: &str = r#"kubelet| W reflector.go:561] failed to list *v1.Node: Get "https://a.eks.amazonaws.com/api/v1/nodes": dial tcp 10.0.3.7:443: i/o timeout"#;
const NO_ADDRESS: &str =
    "kubelet| E kuberuntime_sandbox.go:72] add cmd: failed to assign an IP address to container";

fn facts(confirmed: &[&str], ruled_out: &[&str]) -> Facts {
    let mut facts = Facts::default();
    confirmed
        .iter()
        .for_each(|id| facts.confirm(id, format!("the check for {id} failed")));
    ruled_out.iter().for_each(|id| facts.rule_out(id));
    facts
}

#[test]
fn each_fault_is_named_with_its_lines() {
    let mut wrong = Vec::new();
    for (expected, title, log) in faults() {
        let found = diagnose(&log);
        if ids(&found) != expected || found.causes[0].evidence.is_empty() {
            wrong.push(format!(
                "{title}: {} {:?}",
                ids(&found),
                found.causes.first().map(|it| &it.evidence)
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_cause_has_a_fault() {
    let covered: Vec<_> = faults()
        .flat_map(|(expected, ..)| expected.split(','))
        .collect();
    assert_eq!(causes().len(), 53);
    assert!(
        causes()
            .iter()
            .all(|cause| covered.contains(&cause.id.as_str()))
    );
}

#[test]
fn a_healthy_boot_has_no_cause() {
    for family in FAMILIES {
        let found = diagnose(&healthy(family));
        assert_eq!(
            (found.outcome, &found.causes),
            (JoinOutcome::Joined, &vec![]),
            "{family}"
        );
        assert_eq!(
            found.timeline.last().unwrap().milestone,
            Milestone::Ready,
            "{family}"
        );
    }
}

#[test]
fn the_flags_that_a_kubelet_lists_are_no_failure() {
    for flag in [
        r#"--authorization-webhook-cache-unauthorized-ttl="30s""#,
        r#"--node-labels="team=unauthorized""#,
    ] {
        let line = format!("kubelet| I flags.go:64] FLAG: {flag}");
        assert_eq!(diagnose(&entries(0, [&*line])).causes, [], "{flag}");
    }
}

#[test]
fn no_single_log_of_a_healthy_boot_has_a_cause() {
    for family in FAMILIES {
        let boot = healthy(family);
        for program in boot
            .iter()
            .map(|entry| &entry.program)
            .collect::<std::collections::BTreeSet<_>>()
        {
            let own: Vec<_> = boot
                .iter()
                .filter(|entry| entry.program == *program)
                .cloned()
                .collect();
            assert_eq!(diagnose(&own).causes, [], "{program} of {family}");
        }
    }
}

#[test]
fn a_boot_in_progress_is_never_hopeless() {
    for family in FAMILIES {
        let boot = healthy(family);
        assert!(
            (0..boot.len()).all(|end| !diagnose(&boot[..end]).is_certainly_fatal()),
            "{family}"
        );
    }
}

#[test]
fn an_error_of_the_users_own_script_is_not_taken_for_the_launchs_or_the_kubelets() {
    for line in [
        "cloud-init| An error occurred (UnauthorizedOperation) when calling the CreateTags \
         operation: You are not authorized to perform this operation.",
        r#"cloud-init| Get "https://vault.example.com/v1/keys": x509: certificate signed by unknown authority"#,
        "cloud-init| https://example.com/releases/tool.tgz: Unauthorized, please log in",
    ] {
        let found = ids(&diagnose(&broken("al2023@script", &[line])));
        assert!(["", "unknown"].contains(&found.as_str()), "{found}: {line}");
    }
}

#[test]
fn an_error_that_the_node_got_past_is_no_cause() {
    for fault in [UNAUTHORIZED, TIMEOUT] {
        let mut log = broken("al2023@register", &[fault]);
        log.extend(healthy("kubelet").into_iter().map(|mut entry| {
            entry.second += 300;
            entry.message = entry.message.replace(" 10:00:", " 10:05:");
            entry
        }));
        assert_eq!(diagnose(&log).outcome, JoinOutcome::Joined, "{fault}");
    }
}

#[test]
fn a_joined_node_fails_only_by_an_error_that_lasts() {
    let after = |lines: &[&str], quiet_until: u32| {
        let log = [
            healthy("al2023"),
            entries(600, lines.to_vec()),
            entries(quiet_until, ["systemd| Started timer."]),
        ];
        ids(&diagnose(&log.concat()))
    };
    assert_eq!(after(&[TIMEOUT], 610), "");
    assert_eq!(after(&[TIMEOUT; 9], 3000), "");
    assert_eq!(after(&[TIMEOUT; 9], 620), "K5");
    assert_eq!(after(&[NO_ADDRESS; 9], 3000), "");
    assert_eq!(after(&[NO_ADDRESS; 9], 620), "R7");
}

#[test]
fn the_stage_that_still_fails_is_reported() {
    let then = |first, second| {
        ids(&diagnose(
            &[broken("al2@register", &[first]), entries(900, [second; 5])].concat(),
        ))
    };
    assert_eq!(then(TIMEOUT, UNAUTHORIZED), "A1,A2,A3,A4,A5");
    assert_eq!(then(UNAUTHORIZED, TIMEOUT), "K5");
    assert_eq!(then(UNAUTHORIZED, NO_ADDRESS), "A1,A2,A3,A4,A5");
}

#[test]
fn configuration_settles_between_the_causes_of_one_signature() {
    let seen = evidence(&broken("windows2022@register", &[UNAUTHORIZED]));
    assert!(!seen.diagnose(&Facts::default()).is_certainly_fatal());
    for id in ["A1", "A2", "A3", "A4", "A5"] {
        let found = seen.diagnose(&facts(&[id], &[]));
        assert_eq!(
            (ids(&found).as_str(), found.is_certainly_fatal()),
            (id, true)
        );
        assert!(found.causes[0].evidence[0].contains("Unauthorized"));
        assert_eq!(found.causes[0].locations.last().unwrap(), "configuration");
    }
    assert_eq!(ids(&seen.diagnose(&facts(&[], &["A1", "A2"]))), "A3,A4,A5");
    let last = seen.diagnose(&facts(&[], &["A1", "A2", "A3", "A4"]));
    assert_eq!(
        (ids(&last).as_str(), last.causes[0].confidence),
        ("A5", Confidence::Likely)
    );
    assert_eq!(
        ids(&seen.diagnose(&facts(&[], &["A1", "A2", "A3", "A4", "A5"]))),
        "unknown"
    );
    // The API server answered, so a blocked path is not the cause. Neither is a fault that comes
    // after registration.
    assert_eq!(ids(&seen.diagnose(&facts(&["A1", "K5", "R2"], &[]))), "A1");
}

#[test]
fn a_log_outweighs_a_check_that_passed() {
    let found = evidence(&broken("al2@register", &[TIMEOUT])).diagnose(&facts(&[], &["K5"]));
    assert_eq!(
        (ids(&found).as_str(), found.causes[0].confidence),
        ("K5", Confidence::Likely)
    );
}

#[test]
fn a_late_node_without_errors_is_judged_by_how_far_it_came() {
    let late = |facts: Facts, milestone| {
        let mut evidence = Evidence::default();
        evidence.reached(milestone, None);
        let found = evidence.diagnose(&Facts {
            overdue: true,
            ..facts
        });
        (ids(&found), found.stage, found.is_certainly_fatal())
    };
    let windows = Facts {
        windows: Some(true),
        ..Facts::default()
    };
    assert_eq!(
        late(Facts::default(), Milestone::Launched),
        ("unknown".into(), Some(Stage::Boot), false)
    );
    assert_eq!(
        late(facts(&["A1"], &[]), Milestone::Launched),
        ("A1".into(), Some(Stage::Identity), false)
    );
    assert_eq!(
        late(facts(&["A1"], &[]), Milestone::Registered),
        ("unknown".into(), Some(Stage::Readiness), false)
    );
    assert_eq!(late(windows.clone(), Milestone::Booted).0, "W5,W3");
    assert_eq!(late(windows.clone(), Milestone::UserData).0, "W5");
    assert_eq!(late(windows, Milestone::Ready).0, "");
    let hung = evidence(&broken("al2023@script", &[]));
    assert_eq!(ids(&hung.diagnose(&Facts::default())), "");
    assert_eq!(
        ids(&hung.diagnose(&Facts {
            overdue: true,
            ..Facts::default()
        })),
        "B5"
    );
}

#[test]
fn a_windows_boot_of_over_a_quarter_of_an_hour_is_too_slow() {
    let boot = |seconds| {
        let end = entries(seconds, ["EC2Launch| Userdata execution begins"]);
        ids(&diagnose(
            &[
                entries(0, ["EC2Launch| Windows sysprep configuration complete."]),
                end,
            ]
            .concat(),
        ))
    };
    assert_eq!((boot(240).as_str(), boot(1100).as_str()), ("", "W5"));
}

#[test]
fn the_manual_lists_every_cause() {
    let page = include_str!("../../../../../docs/diagnose.md");
    for cause in causes() {
        let row = format!(
            "| {} | {} | {} |",
            cause.id,
            cause.stage.as_str(),
            cause.title
        );
        assert!(page.contains(&row), "{row}");
    }
}
