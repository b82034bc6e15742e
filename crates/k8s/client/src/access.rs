//! Finding the cluster and asking what is allowed there.

use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};

use crate::Error;

/// A little over the five minutes after which the server ends a watch.
const SILENCE_LIMIT: Duration = Duration::from_secs(310);

/// kubectl's two flags.
#[derive(Debug, Clone, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

impl Access {
    /// From the file named, else `KUBECONFIG`, else `~/.kube/config`, else the pod's ServiceAccount.
    pub async fn config(&self) -> Result<Config, Error> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let mut config = match &self.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(unusable)?;
                Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
            }
            // A context that was asked for must never give way to some other cluster.
            None if self.context.is_some() => Config::from_kubeconfig(&options).await.map_err(unusable)?,
            None => Config::infer().await.map_err(unusable)?,
        };
        config.read_timeout = Some(SILENCE_LIMIT);
        Ok(config)
    }

    /// A client that retries when the server is overloaded.
    pub async fn connect(&self) -> Result<Client, Error> {
        Client::try_from(self.config().await?).map_err(unusable)
    }
}

/// After its first line, a syntax error quotes the file, tokens and keys included.
fn unusable(error: impl ToString) -> Error {
    Error::Config(error.to_string().lines().next().unwrap_or_default().to_owned())
}

/// Whether RBAC lets this client do that.
pub async fn is_allowed(client: &Client, request: ResourceAttributes) -> Result<bool, Error> {
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(request), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let review = crate::in_time(Api::all(client.clone()).create(&PostParams::default(), &review)).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}
