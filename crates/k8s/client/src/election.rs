//! Leader election on a Lease, by client-go's rules, so that a Go program such as Karpenter can
//! take part.

use std::task::Poll;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, LogOnChange};

/// The Lease's duration. Other candidates take over once they have seen no renewal for this long.
const LEASE_SECONDS: i32 = 15;
/// A leader gives up this long after it sent its last successful renewal, well before others can
/// take over. client-go calls it the renew deadline.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);

/// One candidate in the leader election on one Lease.
#[derive(Clone)]
pub struct Election {
    pub client: Client,
    pub namespace: String,
    pub name: String,
    /// The candidate's name in the Lease. No two processes may share it.
    pub identity: String,
}

/// The Lease's spec as last seen, and when it was first seen so. Clocks differ, so the times in the
/// Lease are not trusted.
type ObservedLease = Option<(LeaseSpec, Instant)>;

impl Election {
    /// Waits until this process leads.
    pub async fn win(self) -> Leadership {
        let mut seen = None;
        let mut errors = LogOnChange::default();
        loop {
            let sent = Instant::now();
            match timeout(ATTEMPT_TIMEOUT, self.try_acquire(&mut seen)).await {
                Ok(Ok(true)) => {
                    let (extend, until) = watch::channel(sent + RENEW_DEADLINE);
                    let renewal = AbortOnDropHandle::new(tokio::spawn(self.clone().renew(extend)));
                    return Leadership {
                        term: Term { until },
                        renewal,
                        election: self,
                    };
                }
                Ok(Err(error)) if errors.allows(&error) => {
                    tracing::warn!(lease = self.name, %error, "cannot take the Lease");
                }
                _ => {}
            }
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Renews the Lease, and returns when it is lost.
    async fn renew(self, extend: watch::Sender<Instant>) {
        loop {
            sleep(RETRY_PERIOD).await;
            let sent = Instant::now();
            let until = *extend.borrow();
            if sent >= until {
                return;
            }
            match timeout_at(
                until.min(sent + ATTEMPT_TIMEOUT),
                self.update_if_held(|spec| self.claim(spec)),
            )
            .await
            {
                Ok(Ok(true)) if Instant::now() < until => {
                    extend.send_modify(|until| *until = sent + RENEW_DEADLINE)
                }
                Ok(Ok(_)) => return,
                Ok(Err(error)) => {
                    tracing::warn!(lease = self.name, %error, "cannot renew the Lease")
                }
                Err(_) => {
                    tracing::warn!(lease = self.name, "no answer to the renewal of the Lease")
                }
            }
        }
    }

    fn api(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn holds(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.identity)
    }

    fn claim(&self, spec: &mut LeaseSpec) {
        let now = MicroTime(Timestamp::now());
        if !self.holds(spec) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(
                spec.lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            );
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(LEASE_SECONDS);
    }

    async fn try_acquire(&self, seen: &mut ObservedLease) -> Result<bool, Error> {
        let api = self.api();
        let params = PostParams::default();
        let found = api.get_opt(&self.name).await?;
        let exists = found.is_some();
        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            ..Default::default()
        };
        let mut lease = found.unwrap_or(Lease {
            metadata,
            ..Default::default()
        });
        let spec = lease.spec.get_or_insert_default();
        if exists && seen.as_ref().is_none_or(|(earlier, _)| earlier != spec) {
            *seen = Some((spec.clone(), Instant::now()));
        }
        // The holder of a Lease that was deleted does not know that yet, so its time must run out
        // all the same.
        if seen
            .as_ref()
            .is_some_and(|(spec, since)| !self.holds(spec) && is_unexpired(spec, *since))
        {
            return Ok(false);
        }
        self.claim(spec);
        let written = if exists {
            api.replace(&self.name, &params, &lease).await
        } else {
            api.create(&params, &lease).await
        };
        match written.map_err(Error::from) {
            Err(error) if error.code() == Some(409) => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Changes the Lease if it is still ours, and says whether it was.
    async fn update_if_held(&self, change: impl FnOnce(&mut LeaseSpec)) -> Result<bool, Error> {
        let Some(mut lease) = self.api().get_opt(&self.name).await? else {
            return Ok(false);
        };
        let Some(spec) = lease.spec.as_mut().filter(|spec| self.holds(spec)) else {
            return Ok(false);
        };
        change(spec);
        self.api()
            .replace(&self.name, &PostParams::default(), &lease)
            .await?;
        Ok(true)
    }
}

fn is_unexpired(spec: &LeaseSpec, since: Instant) -> bool {
    let seconds = spec
        .lease_duration_seconds
        .unwrap_or(LEASE_SECONDS)
        .max(0)
        .unsigned_abs();
    spec.holder_identity
        .as_ref()
        .is_some_and(|holder| !holder.is_empty())
        && since.elapsed() < Duration::from_secs(seconds.into())
}

/// The proof that this process leads. The Lease is renewed until this is dropped, and once lost it
/// is not won back.
pub struct Leadership {
    term: Term,
    renewal: AbortOnDropHandle<()>,
    election: Election,
}

impl Leadership {
    pub fn term(&self) -> Term {
        self.term.clone()
    }

    pub fn is_held(&self) -> bool {
        self.term.is_held()
    }

    pub async fn lost(&self) {
        self.term.lost().await;
    }

    /// Gives up the Lease, so that the next leader can start at once. The caller must stop all work
    /// first.
    pub async fn release(self) {
        self.renewal.abort();
        let _ = self.renewal.await;
        let vacate = |spec: &mut LeaseSpec| {
            spec.holder_identity = Some(String::new());
            spec.lease_duration_seconds = Some(1);
        };
        if !matches!(
            timeout(ATTEMPT_TIMEOUT, self.election.update_if_held(vacate)).await,
            Ok(Ok(_))
        ) {
            tracing::warn!(
                lease = self.election.name,
                "cannot release the Lease, which will run out by itself"
            );
        }
    }
}

/// A cloneable handle that tells whether a [`Leadership`] still holds.
#[derive(Debug, Clone)]
pub struct Term {
    until: watch::Receiver<Instant>,
}

impl Term {
    /// Compares the clock with the renew deadline, so the answer is right even in a process that
    /// was frozen and has just woken.
    pub fn is_held(&self) -> bool {
        self.until.has_changed().is_ok() && Instant::now() < *self.until.borrow()
    }

    /// Polls `work` only while this process leads. After that the work stays wherever it was
    /// waiting, such as at a rate limit or a retry, so a former leader sends nothing late.
    pub async fn fence<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|cx| {
            if self.is_held() {
                work.as_mut().poll(cx)
            } else {
                Poll::Pending
            }
        })
        .await
    }

    pub async fn lost(&self) {
        let mut until = self.until.clone();
        while self.is_held() {
            let end = *until.borrow_and_update();
            let _ = timeout_at(end, until.changed()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_that_waited_past_the_term_never_goes_on() {
        let (extend, until) = watch::channel(Instant::now() + Duration::from_secs(3600));
        let term = Term { until };
        let (open, gate) = tokio::sync::oneshot::channel();
        assert_eq!(term.fence(async { 1 }).now_or_never(), Some(1));
        let mut waiting = Box::pin(term.fence(gate));
        assert!((&mut waiting).now_or_never().is_none());
        extend.send_replace(Instant::now());
        open.send(()).unwrap();
        assert!(waiting.now_or_never().is_none());
    }
}
