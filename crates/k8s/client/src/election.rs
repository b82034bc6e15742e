//! Leader election on a Lease, by client-go's rules, so that a Go program such as Karpenter can take part.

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

/// Others take over once they have seen no renewal for this long.
const LEASE_SECONDS: i32 = 15;
/// A leader gives up this long after its last renewal was sent, which is well before that.
const TERM: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Election {
    pub client: Client,
    pub namespace: String,
    pub name: String,
    /// No two processes may share it.
    pub identity: String,
}

/// What was last seen of another's Lease, and when. Clocks differ, so the times in the Lease are not trusted.
type Sighting = Option<(LeaseSpec, Instant)>;

impl Election {
    /// Waits until this process leads.
    pub async fn win(self) -> Leadership {
        let mut seen = None;
        let mut errors = LogOnChange::default();
        loop {
            let sent = Instant::now();
            match timeout(ATTEMPT_LIMIT, self.try_to_hold(&mut seen)).await {
                Ok(Ok(true)) => {
                    let (extend, until) = watch::channel(sent + TERM);
                    let renewal = AbortOnDropHandle::new(tokio::spawn(self.clone().renew(extend)));
                    return Leadership { term: Term { until }, renewal, election: self };
                }
                Ok(Err(error)) if errors.allows(&error) => {
                    tracing::warn!(lease = self.name, %error, "cannot take the Lease");
                }
                _ => {}
            }
            sleep(RETRY).await;
        }
    }

    /// Ends when the Lease is lost.
    async fn renew(self, extend: watch::Sender<Instant>) {
        loop {
            sleep(RETRY).await;
            let sent = Instant::now();
            let until = *extend.borrow();
            if sent >= until {
                return;
            }
            match timeout_at(until.min(sent + ATTEMPT_LIMIT), self.rewrite_own(|spec| self.claim(spec))).await {
                Ok(Ok(true)) if Instant::now() < until => extend.send_modify(|until| *until = sent + TERM),
                Ok(Ok(_)) => return,
                Ok(Err(error)) => tracing::warn!(lease = self.name, %error, "cannot renew the Lease"),
                Err(_) => tracing::warn!(lease = self.name, "no answer to the renewal of the Lease"),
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
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(LEASE_SECONDS);
    }

    async fn try_to_hold(&self, seen: &mut Sighting) -> Result<bool, Error> {
        let api = self.api();
        let params = PostParams::default();
        let found = api.get_opt(&self.name).await?;
        let exists = found.is_some();
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
        let mut lease = found.unwrap_or(Lease { metadata, ..Default::default() });
        let spec = lease.spec.get_or_insert_default();
        if exists && seen.as_ref().is_none_or(|(earlier, _)| earlier != spec) {
            *seen = Some((spec.clone(), Instant::now()));
        }
        // The holder of a Lease that was deleted does not know that yet, so its time must run out all the same.
        if seen.as_ref().is_some_and(|(spec, since)| !self.holds(spec) && is_running(spec, *since)) {
            return Ok(false);
        }
        self.claim(spec);
        let written =
            if exists { api.replace(&self.name, &params, &lease).await } else { api.create(&params, &lease).await };
        match written.map_err(Error::from) {
            Err(error) if error.code() == Some(409) => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Changes the Lease if it is still ours, and says whether it was.
    async fn rewrite_own(&self, change: impl FnOnce(&mut LeaseSpec)) -> Result<bool, Error> {
        let Some(mut lease) = self.api().get_opt(&self.name).await? else { return Ok(false) };
        let Some(spec) = lease.spec.as_mut().filter(|spec| self.holds(spec)) else { return Ok(false) };
        change(spec);
        self.api().replace(&self.name, &PostParams::default(), &lease).await?;
        Ok(true)
    }
}

fn is_running(spec: &LeaseSpec, since: Instant) -> bool {
    let seconds = spec.lease_duration_seconds.unwrap_or(LEASE_SECONDS).max(0).unsigned_abs();
    spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
        && since.elapsed() < Duration::from_secs(seconds.into())
}

/// The Lease is renewed for as long as this lives. Once lost, it is lost for good.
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

    /// Lets the next leader start at once. Stop all work first.
    pub async fn release(self) {
        self.renewal.abort();
        let _ = self.renewal.await;
        let vacate = |spec: &mut LeaseSpec| {
            spec.holder_identity = Some(String::new());
            spec.lease_duration_seconds = Some(1);
        };
        if !matches!(timeout(ATTEMPT_LIMIT, self.election.rewrite_own(vacate)).await, Ok(Ok(_))) {
            tracing::warn!(lease = self.election.name, "cannot release the Lease, which will run out by itself");
        }
    }
}

/// Tells whether a [`Leadership`] still holds.
#[derive(Debug, Clone)]
pub struct Term {
    until: watch::Receiver<Instant>,
}

impl Term {
    /// It goes by the clock, so it is right even in a process that was frozen and has only just woken.
    pub fn is_held(&self) -> bool {
        self.until.has_changed().is_ok() && Instant::now() < *self.until.borrow()
    }

    /// Runs `work` only while the term lasts. After that it stands still wherever it was waiting, be that for a rate
    /// limit or for a retry, so nothing is sent late.
    pub async fn fence<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|cx| if self.is_held() { work.as_mut().poll(cx) } else { Poll::Pending }).await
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
        let (term, (open, gate)) = (Term { until }, tokio::sync::oneshot::channel());
        assert_eq!(term.fence(async { 1 }).now_or_never(), Some(1));
        let mut waiting = Box::pin(term.fence(gate));
        assert!((&mut waiting).now_or_never().is_none());
        extend.send_replace(Instant::now());
        open.send(()).unwrap();
        assert!(waiting.now_or_never().is_none());
    }
}
