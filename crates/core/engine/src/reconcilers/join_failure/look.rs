//! Gathering evidence: from the cloud, from the API, and from the checks of the node class.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::cloud::{CloudCall, CloudReply, instance_id};
use joiner_model::join::{Inquiry, Texts};
use joiner_model::{NodeClaim, ObjectKey, SignedDuration, Timestamp};

use super::Dossier;
use crate::cache::preflight_subject;
use crate::context::Context;
use crate::interface::CallId;
use crate::join_timeout::Wait;
use crate::time::seconds;

/// After this long, a verdict makes do with what has come.
const PATIENCE: SignedDuration = seconds(45);
/// Evidence is gathered for this many machines at once, and for twice as many where it is the last chance.
const AT_ONCE: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Looks {
    by_claim: BTreeMap<String, Look>,
    /// Claims that wait for their turn, each with whether it will have another chance.
    waiting: BTreeSet<(bool, String)>,
}

#[derive(Debug)]
struct Look {
    until: Timestamp,
    dossier: Dossier,
    /// The calls that are not answered yet.
    instance: Option<String>,
    inquiry: Option<CallId>,
    class: Option<String>,
}

impl Looks {
    pub fn is_under_way(&self, claim: &str) -> bool {
        self.by_claim.contains_key(claim)
    }

    /// Starts a look, or gives what it has found. The claim is among the changes whenever there is more to do.
    pub fn poll(&mut self, cx: &mut Context, claim: &NodeClaim, is_last: bool) -> Option<Dossier> {
        let Some(id) = claim.status.provider_id.as_deref().and_then(instance_id) else {
            return Some(Dossier::default());
        };
        let Some(look) = self.by_claim.get(&claim.name) else {
            self.start(cx, claim, id, is_last);
            return None;
        };
        let is_whole = look.instance.is_none() && look.inquiry.is_none() && look.class.is_none();
        if is_whole || cx.timers.is_due(&ObjectKey::claim(&claim.name), look.until) {
            self.end(cx, &claim.name)
        } else {
            None
        }
    }

    fn start(&mut self, cx: &mut Context, claim: &NodeClaim, id: &str, is_last: bool) {
        if self.by_claim.len() >= AT_ONCE << usize::from(is_last) {
            self.waiting.insert((!is_last, claim.name.clone()));
            return;
        }
        let node = cx.cache.node_of(claim).map(|node| node.name.clone());
        let inquiry =
            Some(cx.outbox.inquire(Inquiry::Evidence { claim: claim.name.clone(), instance_id: id.to_owned(), node }));
        // No command is run on a machine that has only been deleted young.
        let remote = Wait::of(&cx.cache, claim).late() <= cx.now;
        cx.outbox.call_cloud(CloudCall::Gather { id: id.to_owned(), remote });
        let class = cx.cache.class(&claim.template.node_class).cloned().map(|class| {
            cx.outbox.call_cloud(CloudCall::Preflight(preflight_subject(&cx.cache, &class)));
            class.name.clone()
        });
        let until = cx.after(PATIENCE);
        cx.timers.requeue_at(ObjectKey::claim(&claim.name), until);
        let look = Look { until, dossier: Dossier::default(), instance: Some(id.to_owned()), inquiry, class };
        self.by_claim.insert(claim.name.clone(), look);
    }

    /// Gives what has come so far, and lets the next claims have their turn.
    pub fn end(&mut self, cx: &mut Context, claim: &str) -> Option<Dossier> {
        if !self.waiting.is_empty() {
            [false, true].into_iter().for_each(|later| _ = self.waiting.remove(&(later, claim.to_owned())));
        }
        let look = self.by_claim.remove(claim)?;
        let next = std::iter::from_fn(|| self.waiting.pop_first()).take(2 * AT_ONCE);
        next.for_each(|(_, name)| cx.cache.requeue(&ObjectKey::claim(&name)));
        Some(look.dossier)
    }

    pub fn on_cloud(&mut self, cx: &mut Context, call: CloudCall, reply: CloudReply) {
        match call {
            CloudCall::Preflight(subject) => {
                let results = if let CloudReply::Preflight(results) = reply { results } else { Vec::new() };
                for look in self.by_claim.values_mut() {
                    if look.class.take_if(|name| *name == subject.class.name).is_some() {
                        joiner_diagnose_logs::preflight::settle(&results, &mut look.dossier.facts);
                    }
                }
            }
            CloudCall::Gather { id, .. } => {
                let mut looks = self.by_claim.values_mut();
                let Some(look) = looks.find(|look| look.instance.as_ref() == Some(&id)) else { return };
                look.instance = None;
                match reply {
                    CloudReply::Gathered(gathered) => look.dossier.add_cloud(*gathered),
                    CloudReply::Failed(error) => drop(look.dossier.gaps.insert("ec2".to_owned(), error.to_string())),
                    _ => {}
                }
            }
            _ => {}
        }
        self.wake(cx);
    }

    pub fn on_inquiry(&mut self, cx: &mut Context, id: CallId, texts: Texts) {
        if let Some(look) = self.by_claim.values_mut().find(|look| look.inquiry == Some(id)) {
            look.inquiry = None;
            look.dossier.texts.extend(texts);
            self.wake(cx);
        }
    }

    fn wake(&self, cx: &mut Context) {
        self.by_claim.keys().for_each(|name| cx.cache.requeue(&ObjectKey::claim(name)));
    }
}
