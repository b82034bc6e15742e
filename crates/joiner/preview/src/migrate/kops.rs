//! The Karpenter that kOps deploys as an addon. It has no Helm release for Joiner's chart to take
//! over, so the chart is installed beside it and the addon is given a placeholder image.

use joiner_k8s_manifests::karpenter::is_placeholder;
use serde_json::Value;

use super::Severity::{Blocker, Note};
use super::{Installation, MigrationFinding};

const ID: &str = "kops-addon";
/// kOps gives Karpenter its role through these. Joiner has a role of its own.
pub(super) const ROLE_VARIABLES: [&str; 2] = ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"];

pub(super) fn manages(object: &Value) -> bool {
    object["metadata"]["labels"]["app.kubernetes.io/managed-by"] == "kops"
}

pub(super) fn finding(karpenter: &Installation) -> Option<MigrationFinding> {
    if !karpenter.managed_by_kops {
        return None;
    }
    if is_placeholder(&karpenter.container) {
        let message = "kOps runs Joiner's placeholder in Karpenter's place";
        return Some(MigrationFinding::new(Note, ID, message));
    }
    let message = "kOps runs this Karpenter, not Helm, and `kops update cluster` would bring it \
                   back if it were replaced or scaled down";
    let steps = [
        "leave the addon on: it keeps the pools and classes up to date",
        "once nothing else blocks, install Joiner's chart beside it, as docs/migrate.md says under \
         \"On kOps\"",
        "set spec.karpenter.image to REGISTRY/joiner:TAG-placeholder, and run `kops update cluster \
         --yes`",
    ];
    let finding = MigrationFinding::new(Blocker, ID, message);
    Some(steps.into_iter().fold(finding, MigrationFinding::with_step))
}
