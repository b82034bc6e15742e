//! Finds the cluster as kubectl does, and asks what RBAC allows there.

use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};

use crate::Error;

/// A connection that is silent for this long is dead, since the server ends a watch after five
/// minutes.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

/// The values of kubectl's flags `--kubeconfig` and `--context`.
#[derive(Debug, Clone, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

impl Access {
    /// Loads the file that the flag names, else `KUBECONFIG`, else `~/.kube/config`, else the pod's
    /// ServiceAccount.
    pub async fn config(&self) -> Result<Config, Error> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..Default::default()
        };
        let mut config = match &self.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(config_error)?;
                Config::from_custom_kubeconfig(file, &options)
                    .await
                    .map_err(config_error)?
            }
            // A context that was asked for must never give way to some other cluster.
            None if self.context.is_some() => Config::from_kubeconfig(&options)
                .await
                .map_err(config_error)?,
            None => Config::infer().await.map_err(config_error)?,
        };
        config.read_timeout = Some(READ_TIMEOUT);
        Ok(config)
    }

    /// Builds a client, which retries when the server is overloaded.
    pub async fn connect(&self) -> Result<Client, Error> {
        Client::try_from(self.config().await?).map_err(config_error)
    }
}

/// Keeps only an error's first line. The rest of a syntax error quotes the file, tokens and keys
/// included.
fn config_error(error: impl ToString) -> Error {
    Error::Config(
        error
            .to_string()
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned(),
    )
}

/// Asks whether RBAC allows this client the request, as `kubectl auth can-i` does.
pub async fn is_allowed(client: &Client, request: ResourceAttributes) -> Result<bool, Error> {
    let spec = SelfSubjectAccessReviewSpec {
        resource_attributes: Some(request),
        ..Default::default()
    };
    let review = SelfSubjectAccessReview {
        spec,
        ..Default::default()
    };
    let review =
        crate::in_time(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}
