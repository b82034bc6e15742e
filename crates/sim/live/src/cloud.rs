//! Runs the simulated cloud on the real clock, and keeps it in a file so that its instances outlive
//! the controller.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use joiner_k8s_client::Client;
use joiner_model::Timestamp;
use joiner_model::cloud::{CloudCall, CloudError, CloudReply, ErrorKind, LaunchOutcome};
use joiner_model::interruption::Call;
use joiner_sim_memory::SimCloud;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::kubelets::Kubelets;

const TICK: Duration = Duration::from_millis(100);
const LONG_POLL: Duration = Duration::from_secs(20);

/// A cloud provider for the real controller that launches simulated instances.
pub struct SimulatedCloud {
    cloud: SharedCloud,
    file: PathBuf,
    /// Without a client, this cloud only reads the machines that another process runs.
    client: Option<Client>,
    running: OnceCell<AbortOnDropHandle<()>>,
    /// When the last save began.
    saved: tokio::sync::Mutex<Instant>,
}

#[derive(Clone)]
struct SharedCloud(Arc<Mutex<SimCloud>>);

impl SharedCloud {
    fn lock(&self) -> MutexGuard<'_, SimCloud> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SimulatedCloud {
    /// Opens the cloud that `file` holds. Its machines join the cluster of `client`, but not before
    /// the first call, which only a leader makes. Without a client it changes neither the file nor
    /// any cluster.
    pub fn open(cloud: SimCloud, file: PathBuf, client: Option<Client>) -> io::Result<Self> {
        let cloud = SharedCloud(Arc::new(Mutex::new(cloud)));
        let opened = Self {
            cloud,
            file,
            client,
            running: OnceCell::new(),
            saved: Instant::now().into(),
        };
        opened.load()?;
        Ok(opened)
    }

    fn load(&self) -> io::Result<()> {
        match std::fs::read_to_string(&self.file) {
            Ok(saved) => self.cloud.lock().restore(&saved).map_err(io::Error::other),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn call(&self, call: CloudCall) -> CloudReply {
        self.answer(&call).await.unwrap_or_else(|error| {
            let error = CloudError::new(
                ErrorKind::Unavailable,
                "StateFile",
                format!("{}: {error}", self.file.display()),
            );
            match call {
                CloudCall::Launch(_) => CloudReply::Launch {
                    outcome: LaunchOutcome::Unknown { error, sent: None },
                    waited: Default::default(),
                },
                _ => CloudReply::Failed(error),
            }
        })
    }

    async fn answer(&self, call: &CloudCall) -> io::Result<CloudReply> {
        let Some(client) = &self.client else {
            self.load()?;
            return Ok(self.cloud.lock().call(Timestamp::now(), call));
        };
        // An earlier leader may have launched machines since this process started.
        let start = async || {
            self.load().map(|()| {
                AbortOnDropHandle::new(tokio::spawn(run(self.cloud.clone(), client.clone())))
            })
        };
        self.running.get_or_try_init(start).await?;
        if let CloudCall::Interruption(Call::Receive { .. }) = call {
            let end = Instant::now() + LONG_POLL;
            while Instant::now() < end && !self.cloud.lock().has_messages(Timestamp::now()) {
                sleep(TICK).await;
            }
        }
        let reply = self.cloud.lock().call(Timestamp::now(), call);
        if !matches!(reply, CloudReply::Instances(_) | CloudReply::Catalog(_)) {
            self.save().await?;
        }
        Ok(reply)
    }

    /// Writes the file. Calls that wait here together share one write.
    async fn save(&self) -> io::Result<()> {
        let changed = Instant::now();
        let mut saved = self.saved.lock().await;
        if *saved <= changed {
            let began = Instant::now();
            let cloud = self.cloud.clone();
            let file = self.file.clone();
            tokio::task::spawn_blocking(move || write_atomically(&file, &{ cloud.lock().save() }))
                .await??;
            *saved = began;
        }
        Ok(())
    }
}

fn write_atomically(file: &Path, text: &str) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(Path::new(".")))?;
    draft.write_all(text.as_bytes())?;
    draft.persist(file)?;
    Ok(())
}

/// Advances the cloud's clock, and tells each kubelet what becomes of its machine.
async fn run(cloud: SharedCloud, client: Client) {
    let kubelets = Kubelets::start(client);
    loop {
        {
            let mut cloud = cloud.lock();
            for id in cloud.advance(Timestamp::now()) {
                cloud
                    .machine(&id)
                    .into_iter()
                    .for_each(|machine| kubelets.update(machine.clone()));
            }
        }
        sleep(TICK).await;
    }
}
