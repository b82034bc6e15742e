//! Finds what could replace or lose nodes at the switch from Karpenter, such as drift or a second
//! controller.

use joiner_diagnose_preflight::{
    AccountFacts, BOTTLEROCKET_SETTINGS_CHECK, ClassFacts, UnknownFact, check_class,
};
use joiner_engine::disruption::disruption_statuses;
use joiner_engine::{Index, preflight_subject};
use joiner_model::{ConditionType, ImageFamily, Timestamp};
use serde_json::Value;

use super::Severity::{Blocker, Note, Warning};
use super::release::{is_joiners, joiner_workloads};
use super::{Installation, MigrationFinding, list_first_few, name, of_kind, release, text};

pub(super) fn findings(
    karpenter: Option<&Installation>,
    others: &[Installation],
    objects: &[Value],
    index: &Index,
    now: Timestamp,
) -> Vec<MigrationFinding> {
    let mut findings = drift(index, now);
    let mut add = |severity, id, names: Vec<String>, message: &str, step: &str| {
        if !names.is_empty() {
            findings.push(
                MigrationFinding::new(
                    severity,
                    id,
                    format!("{message}: {}", list_first_few(&names)),
                )
                .with_step(step),
            );
        }
    };
    let full_name = |it: &Installation| format!("{}/{}", it.namespace, it.deployment);
    add(
        Blocker,
        "second-karpenter",
        others
            .iter()
            .filter(|other| !other.is_stopped())
            .map(full_name)
            .collect(),
        "another Karpenter runs, and Joiner will wait for as long as it does",
        "remove it",
    );
    add(
        Blocker,
        "no-lease",
        karpenter
            .iter()
            .filter(|it| it.lease.is_none())
            .map(|it| full_name(it))
            .collect(),
        "without leader election, Karpenter would act beside Joiner on the way back",
        "remove DISABLE_LEADER_ELECTION",
    );
    let launching = index
        .claims()
        .filter(|claim| claim.status.provider_id.is_none() && claim.deleted.is_none());
    add(
        Warning,
        "launching",
        launching.map(|claim| claim.name.clone()).collect(),
        "NodeClaims have no instance yet, and might be launched twice",
        "switch when there are none",
    );
    // A Windows alias cannot be pinned.
    let floats = |class: &&Value| {
        let alias = text(&class["spec"]["amiSelectorTerms"][0]["alias"]);
        alias.ends_with("@latest") && !alias.starts_with("windows")
    };
    add(
        Warning,
        "floating-image",
        of_kind(objects, "EC2NodeClass")
            .filter(floats)
            .map(|class| name(class).to_owned())
            .collect(),
        "Joiner looks up @latest afresh, so a new image would drift every node of these classes",
        "pin the alias to the version in status.amis",
    );
    let own = karpenter.and_then(|karpenter| karpenter.release.as_deref());
    // Helm must never forget the release that runs Joiner. One that has only the CRDs is no hazard
    // either, since the chart marks them to be kept.
    let joiners: Vec<_> = joiner_workloads(objects).filter_map(release).collect();
    let mut owners: Vec<_> = of_kind(objects, "CustomResourceDefinition")
        .filter(|crd| !is_joiners(crd))
        .filter_map(release)
        .filter(|it| Some(*it) != own && !joiners.contains(it))
        .collect();
    owners.sort_unstable();
    owners.dedup();
    add(
        Warning,
        "crd-release",
        owners.into_iter().map(str::to_owned).collect(),
        "deleting the CRDs would delete every node, and they belong to the release",
        "never uninstall it; after the switch, make Helm forget it as docs/migrate.md says",
    );
    findings.extend(bottlerocket_settings(index, now));
    findings
}

/// Reports drifted NodeClaims. Drift that only Joiner sees blocks the switch, because the switch
/// itself would then replace nodes.
fn drift(index: &Index, now: Timestamp) -> Vec<MigrationFinding> {
    let mut pending = Vec::new();
    let mut fresh = Vec::new();
    let mut why = None;
    for status in disruption_statuses(index, now) {
        let Some(drift) = status.drift else { continue };
        if status
            .claim
            .status
            .conditions
            .is_true(ConditionType::Drifted)
        {
            pending.push(status.claim.name.clone());
        } else {
            why.get_or_insert_with(|| format!("for {}, {}", status.claim.name, drift.message));
            fresh.push(status.claim.name.clone());
        }
    }
    let mut findings = Vec::new();
    if let Some(why) = why {
        let message = format!(
            "Joiner would replace {}, which Karpenter has not marked as drifted; {why}",
            list_first_few(&fresh)
        );
        findings.push(
            MigrationFinding::new(Blocker, "new-drift", message).with_step(
                "wait five minutes for Karpenter to agree, or change the pool or class to fit them",
            ),
        );
    }
    if !pending.is_empty() {
        let message = format!(
            "these have drifted, and Joiner will go on replacing them: {}",
            list_first_few(&pending)
        );
        findings.push(MigrationFinding::new(Note, "pending-drift", message));
    }
    findings
}

/// Reports invalid Bottlerocket settings. Karpenter drops the keys that it does not know, but
/// Joiner passes them on.
fn bottlerocket_settings(index: &Index, now: Timestamp) -> Vec<MigrationFinding> {
    let mut findings = Vec::new();
    for class in index
        .classes()
        .filter(|class| class.family() == ImageFamily::Bottlerocket)
    {
        let subject = preflight_subject(index, class).as_ref().clone();
        let account = AccountFacts::unknown(&UnknownFact::new(""));
        let facts = ClassFacts {
            subject,
            now,
            cluster_settings: Default::default(),
            cluster: Default::default(),
            account,
        };
        for result in check_class(&facts)
            .into_iter()
            .filter(|result| result.check == BOTTLEROCKET_SETTINGS_CHECK)
        {
            let message = format!(
                "EC2NodeClass {}: {}; Karpenter may drop it, but Joiner passes it on",
                class.name, result.message
            );
            findings.extend(result.fix.map(|fix| {
                MigrationFinding::new(Warning, "bottlerocket-setting", message).with_step(fix)
            }));
        }
    }
    findings
}
