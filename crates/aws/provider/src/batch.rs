//! Joins concurrent requests about single instances into one EC2 call, to stay within the request
//! rates.

use std::collections::{BTreeSet, HashMap};

use joiner_model::cloud::{CloudError, ErrorKind};
use tokio::sync::{mpsc, oneshot};

use crate::error::Result;

/// EC2 takes at most this many filter values in a call.
const MAX_KEYS: usize = 190;

/// The results of one batched call, by key.
pub(crate) type BatchResults<V> = HashMap<String, V>;

/// A handle to a task that makes one call for many keys.
pub(crate) struct CallBatcher<V>(
    mpsc::UnboundedSender<(String, oneshot::Sender<Result<Option<V>>>)>,
);

impl<V: Clone + Send + 'static> CallBatcher<V> {
    /// Starts the task. One `call` runs at a time, and the next one takes all the keys that came
    /// meanwhile.
    pub fn spawn<F>(call: impl Fn(Vec<String>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<BatchResults<V>>> + Send,
    {
        let (sender, mut receiver) = mpsc::unbounded_channel::<(String, oneshot::Sender<_>)>();
        tokio::spawn(async move {
            while let Some(first) = receiver.recv().await {
                let rest = std::iter::from_fn(|| receiver.try_recv().ok());
                let waiting: Vec<_> = std::iter::once(first).chain(rest).take(MAX_KEYS).collect();
                let keys: BTreeSet<_> = waiting.iter().map(|(key, _)| key.clone()).collect();
                let answers = call(keys.into_iter().collect()).await;
                for (key, reply) in waiting {
                    let _ = reply.send(
                        answers
                            .as_ref()
                            .map(|all| all.get(&key).cloned())
                            .map_err(Clone::clone),
                    );
                }
            }
        });
        Self(sender)
    }

    /// Waits for the result for `key`, which is `None` if the response did not mention it.
    pub async fn ask(&self, key: &str) -> Result<Option<V>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send((key.to_owned(), reply));
        answer.await.unwrap_or_else(|_| {
            Err(CloudError::new(
                ErrorKind::Unavailable,
                "Stopped",
                "shutting down",
            ))
        })
    }
}
