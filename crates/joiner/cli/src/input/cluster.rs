//! Lists objects from the cluster that kubectl would talk to.

use std::path::PathBuf;

use anyhow::{Context, Result};
use joiner_k8s_client::{Access, Client, Collection};
use joiner_k8s_manifests::Resource;
use joiner_model::Kind;
use serde_json::Value;

use crate::exit::ExternalFailure;
use crate::output;

/// The flags that choose a kubeconfig and its context.
#[derive(Debug, Clone, clap::Args)]
pub struct ClusterArgs {
    /// The kubeconfig file, in place of KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, in place of its current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl ClusterArgs {
    pub fn access(&self) -> Access {
        Access {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
        }
    }

    /// Calls `each` with every object that planning needs, and with the objects of the collections
    /// in `more`.
    pub fn for_each(&self, more: &[Collection], each: impl FnMut(Value)) -> Result<()> {
        self.list(true, more, each)
    }

    /// Calls `each` with the objects of these collections alone.
    pub fn for_each_of(&self, collections: &[Collection], each: impl FnMut(Value)) -> Result<()> {
        self.list(false, collections, each)
    }

    fn list(&self, plans: bool, more: &[Collection], mut each: impl FnMut(Value)) -> Result<()> {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async {
                let client = self
                    .access()
                    .connect()
                    .await
                    .context("without -f the cluster is read, but there is none")?;
                for resource in Resource::all().filter(|_| plans) {
                    list(&client, resource, &mut each).await?;
                }
                for collection in more {
                    match joiner_k8s_client::list(&client, collection, &mut each).await {
                        Err(error) if error.is_forbidden() => output::warn(error),
                        Err(error) if error.is_not_served() => {}
                        result => result.context(ExternalFailure::KUBERNETES)?,
                    }
                }
                Ok(())
            })
    }
}

async fn list(client: &Client, resource: &Resource, each: impl FnMut(Value)) -> Result<()> {
    let Resource {
        group,
        version,
        kind,
        plural,
        record,
        ..
    } = *resource;
    let mut collection = Collection::new(group, version, kind, plural);
    if record == Some(Kind::Settings) {
        collection = collection.named(joiner_model::CONFIG_MAP);
    }
    // Without these kinds a plan would be wrong, and not only less exact.
    let essential = matches!(
        record,
        Some(Kind::Pod | Kind::Node | Kind::NodePool | Kind::DaemonSet)
    );
    match joiner_k8s_client::list(client, &collection, each).await {
        Err(error) if error.is_not_served() && !group.is_empty() => Ok(()),
        Err(error) if error.is_forbidden() && !essential => {
            // The API server checks RBAC before it looks the kind up, so it also refuses a kind
            // that it does not serve. Few clusters have EKS Auto Mode's NodeClass, so a warning
            // would mislead.
            if kind != "NodeClass" {
                output::warn(format_args!(
                    "not allowed to list {plural}; going on as if there were none"
                ));
            }
            Ok(())
        }
        result => result
            .with_context(|| format!("cannot list {plural}"))
            .context(ExternalFailure::KUBERNETES),
    }
}
