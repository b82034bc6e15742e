//! Every AWS call that Joiner makes.
//!
//! [`Aws`] answers the engine's [`CloudCall`]s. It decides nothing that outlasts a call: what it remembers saves
//! requests, and may be lost at any time.

mod batch;
mod catalog;
mod class;
mod cluster;
mod error;
mod evidence;
pub mod infra;
mod instances;
mod launch;
mod limits;
mod memo;
mod preflight;
mod queue;
mod session;
mod settings;
mod tags;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use joiner_model::Catalog;
use joiner_model::cloud::{CloudCall, CloudReply};
use sha2::{Digest, Sha256};

use crate::cluster::EksCluster;
use crate::error::Result;
use crate::instances::Instances;
use crate::launch::Launches;
use crate::memo::Memo;
pub use crate::preflight::Asker;
pub use crate::session::Session;
pub use crate::settings::AwsSettings;

pub struct Aws {
    session: Arc<Session>,
    settings: AwsSettings,
    instances: Instances,
    launches: Launches,
    queue: queue::Queue,
    catalog: Mutex<Arc<Catalog>>,
    kubernetes_version: Mutex<Option<String>>,
    eks_cluster: Memo<EksCluster>,
    last_eks_cluster: Mutex<Option<EksCluster>>,
    windows_range: Memo<Option<String>>,
    alias_parameters: Memo<String>,
    placement_groups: Memo<String>,
    profiles: Memo<String>,
    validations: Memo<()>,
    checks: Memo<Vec<joiner_model::preflight::CheckResult>>,
    cluster_reader: Option<preflight::ClusterReader>,
}

impl Aws {
    /// Takes the region and credentials from the SDK's chain.
    pub async fn connect(settings: AwsSettings) -> Result<Self> {
        Ok(Self::new(Session::connect(None, settings.rate_factor).await?, settings))
    }

    /// Needs a Tokio runtime.
    pub fn new(session: Session, settings: AwsSettings) -> Self {
        let session = Arc::new(session);
        Self {
            instances: Instances::new(&session, &settings.cluster_name),
            launches: Launches::default(),
            queue: queue::Queue::new(&session, &settings),
            catalog: Mutex::new(Arc::new(session.built_in_catalog())),
            kubernetes_version: Mutex::new(settings.kubernetes_version.clone()),
            eks_cluster: Memo::new(Duration::from_mins(5)),
            last_eks_cluster: Mutex::default(),
            windows_range: Memo::new(Duration::from_mins(1)),
            alias_parameters: Memo::new(Duration::from_hours(24)),
            placement_groups: Memo::new(Duration::from_mins(1)),
            profiles: Memo::new(Duration::from_mins(15)),
            validations: Memo::new(Duration::from_mins(30)),
            checks: Memo::new(Duration::from_secs(20)),
            cluster_reader: None,
            session,
            settings,
        }
    }

    /// The last one loaded, or the region's built-in one.
    pub fn catalog(&self) -> Arc<Catalog> {
        lock(&self.catalog).clone()
    }

    /// Aliases follow the control plane through an upgrade.
    pub fn set_kubernetes_version(&self, version: String) {
        *lock(&self.kubernetes_version) = Some(version);
    }

    /// Any number may run at once. The future is boxed so that callers need not compile the SDK's again.
    pub fn call(&self, call: CloudCall) -> BoxFuture<'_, CloudReply> {
        async move { self.answer(call).await.unwrap_or_else(CloudReply::Failed) }.boxed()
    }

    async fn answer(&self, call: CloudCall) -> Result<CloudReply> {
        let done = |()| CloudReply::Done;
        match call {
            CloudCall::LoadCatalog => self.load_catalog().boxed().await.map(CloudReply::Catalog),
            CloudCall::ResolveClass(class) => Ok(CloudReply::Class(Box::new(self.resolve_class(&class).boxed().await))),
            CloudCall::ReleaseClass(class) => self.release_class(&class).boxed().await.map(done),
            CloudCall::Preflight(subject) => Ok(CloudReply::Preflight(self.preflight(&subject).await)),
            CloudCall::Launch(launch) => Ok(self.launch(&launch).boxed().await),
            CloudCall::FindInstance { claim } => self.instances.find(&claim).await.map(CloudReply::Instances),
            CloudCall::DescribeInstance { id } => self.instances.describe(&id).await.map(CloudReply::Instances),
            CloudCall::ListInstances => self.instances.list().boxed().await.map(CloudReply::Instances),
            CloudCall::TagInstance { id, tags } => self.instances.tag(&id, &tags).await.map(done),
            CloudCall::Terminate { id } => self.instances.terminate(&id).await.map(CloudReply::Terminating),
            CloudCall::SweepTemplates => self.sweep_templates().boxed().await.map(done),
            CloudCall::SweepProfiles { keep } => self.sweep_profiles(&keep).boxed().await.map(done),
            CloudCall::Gather { id, remote } => {
                Ok(CloudReply::Gathered(Box::new(self.gather(&id, remote).boxed().await)))
            }
            CloudCall::Interruption(call) => self.queue.call(call).boxed().await.map(CloudReply::Interruption),
        }
    }

    async fn load_catalog(&self) -> Result<Arc<Catalog>> {
        let catalog = Arc::new(self.session.catalog(&self.catalog(), self.settings.isolated_vpc).await?);
        for caveat in &catalog.caveats {
            self.session.warn_once(&format!("caveat {}", caveat.kind()), &caveat.to_string());
        }
        *lock(&self.catalog) = Arc::clone(&catalog);
        Ok(catalog)
    }
}

/// Everything under these locks is a cache that stays usable after a panic elsewhere.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timestamp(time: aws_smithy_types::DateTime) -> Option<Timestamp> {
    Timestamp::from_second(time.secs()).ok()
}

/// A number to name a resource by.
fn digest(text: &str) -> u64 {
    Sha256::digest(text).iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
}
