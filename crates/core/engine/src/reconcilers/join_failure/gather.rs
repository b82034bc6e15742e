//! Gathers evidence about a late NodeClaim from the cloud, from the API server, and from its
//! EC2NodeClass's preflight checks.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::{CloudError, instance_id, request};
use joiner_model::join::{CloudEvidence, Inquiry, Texts};
use joiner_model::preflight::CheckResult;
use joiner_model::{NodeClaim, ObjectKey, SignedDuration, Timestamp};

use super::{JoinEvidence, JoinFailureReconciler};
use crate::cache::preflight_subject;
use crate::context::Context;
use crate::join_timeout::JoinTimeout;
use crate::time::seconds;

/// After this long, a diagnosis makes do with the evidence that has arrived.
const GATHER_TIMEOUT: SignedDuration = seconds(45);
/// Evidence is gathered for this many NodeClaims at once, or for twice as many if it is their last
/// chance.
const MAX_CONCURRENT: usize = 8;

/// The attempts to gather evidence that are under way, and the NodeClaims that wait for one.
#[derive(Debug, Default)]
pub(super) struct EvidenceGatherer {
    by_claim: BTreeMap<String, Attempt>,
    /// The NodeClaims that wait for their turn, each with whether it will have another chance.
    /// Those that will not sort first.
    waiting: BTreeSet<(bool, String)>,
    /// Attempts are numbered, so that a late reply is not taken for that of a later attempt.
    last_id: u64,
}

/// One attempt to gather the evidence about one NodeClaim.
#[derive(Debug)]
struct Attempt {
    until: Timestamp,
    evidence: JoinEvidence,
    /// This and the next two fields are set while their call is not answered.
    instance: Option<String>,
    inquiry: Option<u64>,
    class: Option<String>,
}

impl EvidenceGatherer {
    pub fn is_under_way(&self, claim: &str) -> bool {
        self.by_claim.contains_key(claim)
    }

    /// Starts an attempt, or returns its evidence once it is over. The NodeClaim is requeued
    /// whenever there is more to do.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        claim: &NodeClaim,
        is_last: bool,
    ) -> Option<JoinEvidence> {
        let Some(id) = claim.status.provider_id.as_deref().and_then(instance_id) else {
            return Some(JoinEvidence::default());
        };
        let Some(attempt) = self.by_claim.get(&claim.name) else {
            self.start(cx, claim, id, is_last);
            return None;
        };
        let is_whole =
            attempt.instance.is_none() && attempt.inquiry.is_none() && attempt.class.is_none();
        if is_whole
            || cx
                .timers
                .is_due(&ObjectKey::claim(&claim.name), attempt.until)
        {
            self.end(cx, &claim.name)
        } else {
            None
        }
    }

    fn start(&mut self, cx: &mut Context, claim: &NodeClaim, id: &str, is_last: bool) {
        let limit = if is_last {
            2 * MAX_CONCURRENT
        } else {
            MAX_CONCURRENT
        };
        if self.by_claim.len() >= limit {
            self.waiting.insert((!is_last, claim.name.clone()));
            return;
        }
        self.last_id += 1;
        let attempt_id = self.last_id;
        let node = cx.cache.node_of(claim).map(|node| node.name.clone());
        let inquiry = Inquiry::Evidence {
            claim: claim.name.clone(),
            instance_id: id.to_owned(),
            node,
        };
        cx.inquire(
            inquiry,
            move |this: &mut JoinFailureReconciler, cx, reply| {
                this.gatherer
                    .on_cluster_evidence(cx, attempt_id, reply.unwrap_or_default());
            },
        );
        // No command is run on an instance whose NodeClaim was deleted before it was late.
        let remote = JoinTimeout::of(&cx.cache, claim).late() <= cx.now;
        let instance = id.to_owned();
        cx.call_cloud(
            request::gather_evidence(id.to_owned(), remote),
            move |this: &mut JoinFailureReconciler, cx, reply| {
                this.gatherer.on_cloud_evidence(cx, &instance, reply);
            },
        );
        let class = cx.cache.class(&claim.template.node_class).cloned();
        if let Some(class) = class.clone() {
            let request = request::preflight(preflight_subject(&cx.cache, &class));
            cx.call_cloud(
                request,
                move |this: &mut JoinFailureReconciler, cx, reply| {
                    this.gatherer
                        .on_preflight(cx, &class.name, &reply.unwrap_or_default());
                },
            );
        }
        let until = cx.after(GATHER_TIMEOUT);
        cx.timers.requeue_at(ObjectKey::claim(&claim.name), until);
        let attempt = Attempt {
            until,
            evidence: JoinEvidence::default(),
            instance: Some(id.to_owned()),
            inquiry: Some(attempt_id),
            class: class.map(|class| class.name.clone()),
        };
        self.by_claim.insert(claim.name.clone(), attempt);
    }

    /// Ends an attempt and returns what has arrived so far. The next NodeClaims get their turn.
    pub fn end(&mut self, cx: &mut Context, claim: &str) -> Option<JoinEvidence> {
        if !self.waiting.is_empty() {
            for has_another_chance in [false, true] {
                self.waiting.remove(&(has_another_chance, claim.to_owned()));
            }
        }
        let attempt = self.by_claim.remove(claim)?;
        let next = std::iter::from_fn(|| self.waiting.pop_first()).take(2 * MAX_CONCURRENT);
        next.for_each(|(_, name)| cx.cache.requeue(&ObjectKey::claim(&name)));
        Some(attempt.evidence)
    }

    /// Applies an EC2NodeClass's preflight results to every attempt that waits for them.
    fn on_preflight(&mut self, cx: &mut Context, class: &str, results: &[CheckResult]) {
        for attempt in self.by_claim.values_mut() {
            if attempt.class.take_if(|awaited| awaited == class).is_some() {
                joiner_diagnose_logs::preflight::apply_check_results(
                    results,
                    &mut attempt.evidence.facts,
                );
            }
        }
        self.wake(cx);
    }

    fn on_cloud_evidence(
        &mut self,
        cx: &mut Context,
        instance: &str,
        reply: Result<CloudEvidence, CloudError>,
    ) {
        let Some(attempt) = self
            .by_claim
            .values_mut()
            .find(|attempt| attempt.instance.as_deref() == Some(instance))
        else {
            return;
        };
        attempt.instance = None;
        match reply {
            Ok(gathered) => attempt.evidence.add_cloud(gathered),
            Err(error) => {
                attempt
                    .evidence
                    .gaps
                    .insert("ec2".to_owned(), error.to_string());
            }
        }
        self.wake(cx);
    }

    fn on_cluster_evidence(&mut self, cx: &mut Context, id: u64, texts: Texts) {
        if let Some(attempt) = self
            .by_claim
            .values_mut()
            .find(|attempt| attempt.inquiry == Some(id))
        {
            attempt.inquiry = None;
            attempt.evidence.texts.extend(texts);
            self.wake(cx);
        }
    }

    fn wake(&self, cx: &mut Context) {
        self.by_claim
            .keys()
            .for_each(|name| cx.cache.requeue(&ObjectKey::claim(name)));
    }
}
