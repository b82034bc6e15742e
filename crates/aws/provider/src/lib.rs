//! The AWS cloud provider: every AWS call that `joiner` makes.
//!
//! [`Aws`] answers the engine's [`CloudCall`]s. It decides nothing that outlasts a call: what it
//! remembers only saves requests, and may be lost at any time.

mod batch;
mod catalog;
mod class;
mod cluster;
mod error;
mod evidence;
pub mod infra;
mod instances;
mod launch;
pub mod monitors;
mod preflight;
mod queue;
mod rate_limits;
mod session;
mod settings;
mod tags;
mod ttl_cache;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use joiner_model::Catalog;
use joiner_model::cloud::request::Request;
use joiner_model::cloud::{CloudCall, CloudReply};
use sha2::{Digest, Sha256};

use crate::cluster::ClusterDescription;
use crate::error::Result;
use crate::instances::Instances;
use crate::launch::Launches;
pub use crate::preflight::Requester;
pub use crate::session::Session;
pub use crate::settings::AwsSettings;
use crate::ttl_cache::TtlCache;

/// The cloud provider for one cluster, with its clients and caches.
pub struct Aws {
    session: Arc<Session>,
    settings: AwsSettings,
    instances: Instances,
    launches: Launches,
    queue: queue::InterruptionClients,
    catalog: Mutex<Arc<Catalog>>,
    kubernetes_version: Mutex<Option<String>>,
    eks_cluster: TtlCache<ClusterDescription>,
    last_eks_cluster: Mutex<Option<ClusterDescription>>,
    windows_range: TtlCache<Option<String>>,
    alias_parameters: TtlCache<String>,
    placement_groups: TtlCache<class::PlacementGroup>,
    profiles: TtlCache<String>,
    validations: TtlCache<()>,
    checks: TtlCache<Vec<joiner_model::preflight::CheckResult>>,
    cluster_reader: Option<preflight::ClusterFactsReader>,
}

impl Aws {
    /// Takes the region and credentials from the SDK's chain.
    pub async fn connect(settings: AwsSettings) -> Result<Self> {
        Ok(Self::new(
            Session::connect(None, settings.rate_factor).await?,
            settings,
        ))
    }

    /// Builds the provider. It spawns tasks, so it needs a Tokio runtime.
    pub fn new(session: Session, settings: AwsSettings) -> Self {
        let session = Arc::new(session);
        Self {
            instances: Instances::new(&session, &settings.cluster_name),
            launches: Launches::default(),
            queue: queue::InterruptionClients::new(&session, &settings),
            catalog: Mutex::new(Arc::new(session.built_in_catalog())),
            kubernetes_version: Mutex::new(settings.kubernetes_version.clone()),
            eks_cluster: TtlCache::new(Duration::from_mins(5)),
            last_eks_cluster: Mutex::default(),
            windows_range: TtlCache::new(Duration::from_mins(1)),
            alias_parameters: TtlCache::new(Duration::from_hours(24)),
            placement_groups: TtlCache::new(Duration::from_mins(1)),
            profiles: TtlCache::new(Duration::from_mins(15)),
            validations: TtlCache::new(Duration::from_mins(30)),
            checks: TtlCache::new(Duration::from_secs(20)),
            cluster_reader: None,
            session,
            settings,
        }
    }

    /// Returns the last catalogue that was loaded, or else the region's built-in one.
    pub fn catalog(&self) -> Arc<Catalog> {
        lock(&self.catalog).clone()
    }

    /// Updates the version for which AMI aliases are resolved, so that they follow the control
    /// plane through an upgrade.
    pub fn set_kubernetes_version(&self, version: String) {
        *lock(&self.kubernetes_version) = Some(version);
    }

    /// Answers a call. Any number may run at once. The future is boxed so that callers need not
    /// compile the SDK's futures again.
    pub fn call(&self, call: CloudCall) -> BoxFuture<'_, CloudReply> {
        async move { self.answer(call).await.unwrap_or_else(CloudReply::Failed) }.boxed()
    }

    /// Makes a call and returns its reply as the call's own type.
    pub async fn request<T>(&self, request: Request<T>) -> Result<T> {
        request.reader.read(self.call(request.call).await)
    }

    async fn answer(&self, call: CloudCall) -> Result<CloudReply> {
        let done = |()| CloudReply::Done;
        match call {
            CloudCall::LoadCatalog => self.load_catalog().boxed().await.map(CloudReply::Catalog),
            CloudCall::ResolveClass(class, pools) => Ok(CloudReply::Class(Box::new(
                self.resolve_class(&class, &pools).boxed().await,
            ))),
            CloudCall::ReleaseClass(class) => self.release_class(&class).boxed().await.map(done),
            CloudCall::Preflight(subject) => {
                Ok(CloudReply::Preflight(self.preflight(&subject).await))
            }
            CloudCall::Launch(launch) => Ok(self.launch(&launch).boxed().await),
            CloudCall::FindInstance { claim } => {
                self.instances.find(&claim).await.map(CloudReply::Instances)
            }
            CloudCall::FindFleet { token } => self
                .instances
                .find_fleet(&token)
                .await
                .map(CloudReply::Instances),
            CloudCall::DescribeInstance { id } => self
                .instances
                .describe(&id)
                .await
                .map(CloudReply::Instances),
            CloudCall::ListInstances => self
                .instances
                .list()
                .boxed()
                .await
                .map(CloudReply::Instances),
            CloudCall::TagInstance { id, tags } => self.instances.tag(&id, &tags).await.map(done),
            CloudCall::Terminate { id } => self
                .instances
                .terminate(&id)
                .await
                .map(CloudReply::Terminating),
            CloudCall::DeleteUnusedTemplates => {
                self.delete_unused_templates().boxed().await.map(done)
            }
            CloudCall::DeleteUnusedProfiles { keep } => {
                self.delete_unused_profiles(&keep).boxed().await.map(done)
            }
            CloudCall::Gather { id, remote } => Ok(CloudReply::CloudEvidence(Box::new(
                self.gather(&id, remote).boxed().await,
            ))),
            CloudCall::Interruption(call) => self
                .queue
                .call(call)
                .boxed()
                .await
                .map(CloudReply::Interruption),
        }
    }

    async fn load_catalog(&self) -> Result<Arc<Catalog>> {
        let catalog = Arc::new(
            self.session
                .catalog(&self.catalog(), self.settings.isolated_vpc)
                .await?,
        );
        for caveat in &catalog.caveats {
            self.session
                .warn_once(&format!("caveat {}", caveat.kind()), &caveat.to_string());
        }
        *lock(&self.catalog) = Arc::clone(&catalog);
        Ok(catalog)
    }
}

/// Locks a mutex even if it is poisoned. Each one guards a cache that stays usable after a panic
/// elsewhere.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timestamp(time: aws_smithy_types::DateTime) -> Option<Timestamp> {
    Timestamp::from_second(time.secs()).ok()
}

/// Hashes text to a number that a resource can be named after.
fn digest(text: &str) -> u64 {
    Sha256::digest(text)
        .iter()
        .take(8)
        .fold(0, |number, byte| number << 8 | u64::from(*byte))
}
