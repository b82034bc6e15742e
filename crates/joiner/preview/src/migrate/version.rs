//! Checks that Karpenter's version, and the objects that it has stored, use the v1 API that Joiner
//! serves.

use std::sync::LazyLock;

use joiner_engine::Index;
use serde_json::Value;

use super::Severity::{Blocker, Note, Warning};
use super::{Installation, MigrationFinding, items, kind, list_first_few, name, of_kind, text};

/// The id of the findings that ask for an upgrade of Karpenter first.
pub(super) const TOO_OLD: &str = "upgrade-first";
const OLDEST: (u64, u64) = (1, 1);
const NEWEST: (u64, u64) = (1, 14);

pub(super) static CRDS: LazyLock<Vec<Value>> = LazyLock::new(joiner_k8s_manifests::crds);

/// Returns Joiner's CRD of the same name, or JSON null.
pub(super) fn ours_like(crd: &Value) -> &'static Value {
    CRDS.iter()
        .find(|ours| name(ours) == name(crd))
        .unwrap_or(&Value::Null)
}

pub(super) fn findings(
    karpenter: Option<&Installation>,
    objects: &[Value],
    index: &Index,
) -> Vec<MigrationFinding> {
    let old_objects = old_objects(objects);
    let is_in_use = karpenter.is_some()
        || index
            .claims()
            .any(|claim| joiner_engine::disruption::is_adopted(claim));
    let mut findings = Vec::from_iter(match karpenter {
        Some(karpenter) => of_controller(karpenter),
        None if runs_joiner(objects) => Some(MigrationFinding::new(
            Note,
            "karpenter-not-found",
            "Joiner's controller runs here, and no Karpenter does",
        )),
        None if is_in_use => Some(
            MigrationFinding::new(
                Warning,
                "karpenter-not-found",
                "Karpenter has launched nodes here, but its Deployment was not found",
            )
            .with_step(
                "unless Joiner runs already, add the Deployment to the input: its version and \
                 settings are not known",
            ),
        ),
        None => Some(MigrationFinding::new(
            Note,
            "karpenter-not-found",
            "no Deployment of Karpenter was found",
        )),
    });
    findings.extend(old_objects);
    let crds: Vec<_> = of_kind(objects, "CustomResourceDefinition").collect();
    findings.extend(crds.iter().filter_map(|crd| of_crd(crd)));
    if is_in_use
        && !crds
            .iter()
            .any(|crd| crd["status"]["storedVersions"].is_array())
    {
        let finding = MigrationFinding::new(
            Warning,
            "stored-versions",
            "the CRDs' status was not read, so older versions may still be stored",
        );
        findings.push(finding.with_step(
            "add `kubectl get crds -o yaml` to the input, or allow listing \
             customresourcedefinitions",
        ));
    }
    findings
}

fn runs_joiner(objects: &[Value]) -> bool {
    super::release::joiner_workloads(objects)
        .any(|it| super::container::pod_spec(it)["containers"][0]["args"][0] == "controller")
}

fn of_controller(karpenter: &Installation) -> Option<MigrationFinding> {
    let Some((series, version)) = karpenter.series().zip(karpenter.version.as_ref()) else {
        let finding = MigrationFinding::new(
            Blocker,
            "karpenter-version",
            "neither its image's tag nor a label tells Karpenter's version",
        );
        return Some(finding.with_step(
            "label its Deployment app.kubernetes.io/version=X.Y.Z; Joiner needs 1.1 or later",
        ));
    };
    if series > NEWEST {
        let message = format!(
            "Karpenter {version} is newer than 1.{}, whose behaviour Joiner follows",
            NEWEST.1
        );
        return Some(
            MigrationFinding::new(Warning, "karpenter-version", message)
                .with_step("compare its release notes with docs/compatibility.md"),
        );
    }
    let message = format!("Karpenter is {version}, and Joiner takes over from 1.1 or later");
    if series >= OLDEST {
        return None;
    }
    Some(MigrationFinding {
        steps: upgrade_steps(series),
        ..MigrationFinding::new(Blocker, TOO_OLD, message)
    })
}

fn upgrade_steps(from: (u64, u64)) -> Vec<String> {
    let steps = [
        (
            (0, 33),
            "upgrade to 0.32, and turn each Provisioner and AWSNodeTemplate into a NodePool and an EC2NodeClass: \
            https://karpenter.sh/v1.0/upgrading/v1beta1-migration/",
        ),
        (
            (1, 0),
            "upgrade to the latest patch of a release from 0.33 to 0.37, then to the latest 1.0, with its conversion \
            webhooks on and its new IAM policy: https://karpenter.sh/v1.0/upgrading/v1-migration/",
        ),
        (
            OLDEST,
            "on 1.0, apply every manifest as v1, move kubelet settings from NodePools to EC2NodeClasses, and remove the \
            annotation compatibility.karpenter.sh/v1beta1-kubelet-conversion",
        ),
        (
            OLDEST,
            "wait until status.storedVersions of each of its CRDs is [\"v1\"]",
        ),
        (
            OLDEST,
            "upgrade the CRDs and Karpenter to 1.1 or later, and run this check again",
        ),
    ];
    steps
        .into_iter()
        .filter(|(below, _)| from < *below)
        .map(|(_, step)| step.to_owned())
        .collect()
}

fn old_objects(objects: &[Value]) -> Option<MigrationFinding> {
    let group_version = |object: &Value| {
        text(&object["apiVersion"])
            .split_once('/')
            .map(|(_, it)| it.to_owned())
    };
    let is_old = |object: &&Value| match kind(object) {
        "Provisioner" | "AWSNodeTemplate" | "Machine" => true,
        "NodePool" | "NodeClaim" | "EC2NodeClass" => {
            group_version(object).is_some_and(|version| version != "v1")
        }
        _ => false,
    };
    let old: Vec<_> = objects.iter().filter(is_old).collect();
    if old.is_empty() {
        return None;
    }
    let from = if old
        .iter()
        .all(|object| text(&object["apiVersion"]).ends_with("beta1"))
    {
        (0, 33)
    } else {
        (0, 0)
    };
    let names: Vec<_> = old
        .iter()
        .map(|object| format!("{} {}", kind(object), name(object)))
        .collect();
    let finding = MigrationFinding::new(
        Blocker,
        TOO_OLD,
        format!("these are of an API before v1: {}", list_first_few(&names)),
    );
    Some(MigrationFinding {
        steps: upgrade_steps(from),
        ..finding
    })
}

/// Reports a CRD that Joiner's cannot replace. The API server refuses a CRD that lacks a version
/// which is still stored.
fn of_crd(crd: &Value) -> Option<MigrationFinding> {
    let plural = name(crd);
    let served = text(&ours_like(crd)["spec"]["versions"][0]["name"]);
    let stored: Vec<_> = items(&crd["status"]["storedVersions"])
        .map(text)
        .filter(|it| *it != served)
        .collect();
    if !stored.is_empty() {
        let patch = format!(r#"'{{"status":{{"storedVersions":["{served}"]}}}}'"#);
        return Some(
            MigrationFinding::new(
                Blocker,
                TOO_OLD,
                format!("{plural} may still be stored as {}", stored.join(" and ")),
            )
            .with_step(format!(
                "upgrade Karpenter and its CRDs until {served} is the storage version"
            ))
            .with_step(format!(
                "write each object again: kubectl get {plural} -A -o json | kubectl replace -f -"
            ))
            .with_step(format!(
                "only then: kubectl patch crd {plural} --subresource=status --type=merge -p \
                 {patch}"
            )),
        );
    }
    if crd["spec"]["conversion"]["strategy"] != "Webhook" {
        return None;
    }
    let message = format!("the CRD {plural} calls a conversion webhook, which goes with Karpenter");
    Some(
        MigrationFinding::new(Blocker, TOO_OLD, message)
            .with_step("apply the CRDs of Karpenter 1.1 or later"),
    )
}
