//! Each test starts from a healthy, synthetic account, breaks one thing, and expects that one
//! finding and no other.

mod access;
mod healthy;
mod launch;
mod network;
mod user_data;

use joiner_diagnose_logs::Facts;
use joiner_diagnose_logs::preflight::apply_check_results;
use joiner_diagnose_preflight::{
    AccountFacts, ClassFacts, ClusterFacts, UnknownFact, check_class, check_names,
};
use joiner_model::preflight::{CheckResult, CheckStatus};

use self::healthy::*;

/// Returns every result that is not a pass, as `check Status CAUSE`.
fn findings(facts: &ClassFacts) -> Vec<String> {
    let show = |result: CheckResult| match result.status {
        CheckStatus::NotChecked => format!("{} NotChecked", result.check),
        status => {
            assert!(result.fix.is_some_and(|fix| !fix.is_empty()) && !result.message.is_empty());
            assert!(
                result
                    .causes
                    .iter()
                    .all(|id| joiner_diagnose_logs::cause(id).is_some())
            );
            format!("{} {status:?} {}", result.check, result.causes.concat())
                .trim_end()
                .to_owned()
        }
    };
    check_class(facts)
        .into_iter()
        .filter(|result| result.status != CheckStatus::Passed)
        .map(show)
        .collect()
}

#[track_caller]
fn expect(mut facts: ClassFacts, change: impl FnOnce(&mut ClassFacts), wanted: &[&str]) {
    change(&mut facts);
    let shown: Vec<_> = check_class(&facts)
        .into_iter()
        .filter(|it| it.status != CheckStatus::Passed)
        .collect();
    assert_eq!(findings(&facts), wanted, "{shown:#?}");
}

fn result(facts: &ClassFacts, check: &str) -> CheckResult {
    check_class(facts)
        .into_iter()
        .find(|result| result.check == check)
        .unwrap()
}

#[test]
fn a_healthy_class_of_each_family_passes_every_check() {
    for facts in [al2023(), al2(), bottlerocket(), windows()] {
        assert!(check_class(&facts).len() >= 25);
        expect(facts, |_| {}, &[]);
    }
}

#[test]
fn what_was_denied_is_not_checked_and_names_the_permission() {
    type Deny = fn(&mut AccountFacts, UnknownFact);
    let reads: [(Deny, &[&str]); 16] = [
        (|it, gap| it.images = Err(gap), &["image", "volume-size"]),
        (
            |it, gap| it.identity = Err(gap),
            &[
                "instance-profile",
                "node-access",
                "image-pull",
                "cni",
                "node-logs",
            ],
        ),
        (
            |it, gap| role(it).policies = Err(gap),
            &["image-pull", "cni", "node-logs"],
        ),
        (|it, gap| it.access_entry = Err(gap), &["node-access"]),
        (|it, gap| it.cni_has_pod_identity = Err(gap), &["cni"]),
        (|it, gap| it.has_spot_role = Err(gap), &["spot-role"]),
        (|it, gap| it.keys = Err(gap), &["ebs-key"]),
        (|it, gap| it.dry_runs = Err(gap), &["dry-runs"]),
        (
            |it, gap| it.network.route_tables = Err(gap),
            &["ec2-path", "ecr-path"],
        ),
        (
            |it, gap| it.network.nat_gateways = Err(gap),
            &["ec2-path", "ecr-path"],
        ),
        (
            |it, gap| it.network.endpoints = Err(gap),
            &["ec2-path", "ecr-path"],
        ),
        (
            |it, gap| it.network.acls = Err(gap),
            &["ec2-path", "api-path", "ecr-path", "kubelet-port"],
        ),
        (
            |it, gap| it.network.other_groups = Err(gap),
            &["api-path", "kubelet-port"],
        ),
        (|it, gap| it.network.dhcp = Err(gap), &["vpc-dns"]),
        (
            |it, gap| it.network.dns_attributes_off = Err(gap),
            &["vpc-dns"],
        ),
        (
            |it, gap| it.eks = Err(gap),
            &[
                "cluster-name",
                "cluster-endpoint",
                "cluster-ca",
                "service-range",
                "api-path",
                "node-access",
                "kubelet-port",
            ],
        ),
    ];
    for (deny, checks) in reads {
        let mut facts = al2023();
        deny(&mut facts.account, UnknownFact::denied("some:Read"));
        assert_eq!(
            findings(&facts),
            checks
                .iter()
                .map(|check| format!("{check} NotChecked"))
                .collect::<Vec<_>>()
        );
        assert!(
            checks
                .iter()
                .all(|check| result(&facts, check).permission.as_deref() == Some("some:Read"))
        );
    }
}

#[test]
fn files_alone_pass_only_what_files_can_show() {
    let passed = |facts: ClassFacts| {
        let results = check_class(&offline(facts, &[]));
        assert!(
            results.iter().all(|result| result.fix.is_none()),
            "{results:#?}"
        );
        results
            .into_iter()
            .filter(|it| it.status == CheckStatus::Passed)
            .map(|it| it.check)
            .collect::<Vec<_>>()
    };
    let kubelet = ["kubelet-labels", "kubelet-flags", "kubelet-reservations"];
    assert_eq!(
        passed(al2023()),
        [&["instance-metadata", "user-data"], &kubelet[..]].concat()
    );
    assert_eq!(
        passed(windows()),
        [
            &["instance-metadata", "user-data"],
            &kubelet[..],
            &["boot-logs"]
        ]
        .concat()
    );
}

fn offline(facts: ClassFacts, objects: &[serde_json::Value]) -> ClassFacts {
    let account = AccountFacts::unknown(&UnknownFact::new("AWS was not asked"));
    ClassFacts {
        account,
        cluster: ClusterFacts::from_files(objects),
        cluster_settings: Default::default(),
        ..facts
    }
}

#[test]
fn a_diagnosis_learns_only_what_is_sure() {
    let mut facts = al2023();
    let mut known = Facts::default();
    facts.account.access_entry = Ok(None);
    facts.account.network.route_tables = Err(UnknownFact::denied("ec2:DescribeRouteTables"));
    apply_check_results(&check_class(&facts), &mut known);
    assert_eq!(Vec::from_iter(known.confirmed.keys()), ["A1"]);
    // R1 has two checks, and only one was made. No check can rule out A5.
    assert_eq!(
        ["A4", "K7", "B4", "R1", "A5"].map(|id| known.ruled_out.contains(id)),
        [true, true, false, false, false]
    );
}

#[test]
fn every_check_is_documented() {
    let page = include_str!("../../../../../docs/doctor.md");
    assert_eq!(
        check_names().find(|name| !page.contains(&format!("| `{name}` |"))),
        None
    );
}
