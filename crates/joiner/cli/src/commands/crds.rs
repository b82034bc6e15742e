//! `joiner crds`: prints the CustomResourceDefinitions.

use anyhow::Result;
use serde_json::{Value, json};

use crate::exit::ExitStatus;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  joiner crds | kubectl apply --server-side -f -
  joiner crds --only nodes | kubectl apply --server-side --force-conflicts -f -")]
/// The arguments of `joiner crds`.
pub struct Args {
    /// Print one group of them
    #[arg(long, value_name = "GROUP")]
    only: Option<CrdGroup>,
    /// How to print them
    #[arg(short, long, value_enum, default_value_t = CrdFormat::Yaml)]
    output: CrdFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CrdGroup {
    /// Karpenter's kinds
    Nodes,
    /// The CloudWatch operator's kinds
    Observability,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CrdFormat {
    Yaml,
    Json,
}

pub fn run(args: Args) -> Result<ExitStatus> {
    let mut crds = match args.only {
        Some(CrdGroup::Nodes) => joiner_k8s_manifests::crds(),
        Some(CrdGroup::Observability) => joiner_webhook::crds(),
        None => [joiner_k8s_manifests::crds(), joiner_webhook::crds()].concat(),
    };
    crds.iter_mut().for_each(protect_from_deletion);
    output::print(&match args.output {
        CrdFormat::Yaml => serde_saphyr::to_string_multiple(&crds)?,
        CrdFormat::Json => serde_json::to_string_pretty(
            &json!({"apiVersion": "v1", "kind": "List", "items": crds}),
        )?,
    })?;
    Ok(ExitStatus::Success)
}

/// Tells Helm, Argo CD and Flux never to delete the CRD. Deleting a CRD deletes its objects, and
/// deleting the NodeClaims terminates every node.
fn protect_from_deletion(crd: &mut Value) {
    let annotations = &mut crd["metadata"]["annotations"];
    annotations["helm.sh/resource-policy"] = json!("keep");
    annotations["argocd.argoproj.io/sync-options"] = json!("Delete=false,Prune=false");
    annotations["kustomize.toolkit.fluxcd.io/prune"] = json!("disabled");
}
