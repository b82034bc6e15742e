//! Receiving from the queue, and deleting what has been dealt with.

use std::collections::BTreeMap;

use joiner_model::cloud::CloudError;
use joiner_model::interruption::{BATCH, Call, Message, Reply};
use joiner_model::{SignedDuration, Timestamp};

use super::call;
use crate::context::Context;
use crate::interface::MetricValue;
use crate::time::{backoff, seconds};

/// While messages flow, this many receives are under way. One is enough when the queue is quiet.
const MOST_RECEIVES: usize = 8;
/// By then the queue has delivered the message again, under another receipt.
const RECEIPT_LIFE: SignedDuration = seconds(60);
/// A failure or two is no outage.
const OUTAGE_FAILURES: u32 = 3;

/// Stands for one delivery of a message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

struct Delivery {
    receipt: String,
    unsettled: usize,
    expires: Timestamp,
}

#[derive(Default)]
pub(super) struct Inbox {
    receiving: usize,
    /// How many receives to start beyond the one that is always under way.
    extra: usize,
    failures: u32,
    last_error: Option<CloudError>,
    retry_at: Option<Timestamp>,
    last_ticket: Ticket,
    open: BTreeMap<Ticket, Delivery>,
    settled: Vec<String>,
}

impl Inbox {
    pub fn reconcile(&mut self, cx: &mut Context) {
        self.retry_at.take_if(|at| *at <= cx.now);
        if self.settled.is_empty() && (self.retry_at.is_some() || self.receiving > 0 && self.extra == 0) {
            return;
        }
        let Some(queue) = cx.cache.settings().interruption.queue.clone() else { return };
        for receipts in std::mem::take(&mut self.settled).chunks(BATCH) {
            call(cx, Call::Delete { queue: queue.clone(), receipts: receipts.to_vec() });
        }
        let wanted = (self.receiving + std::mem::take(&mut self.extra)).clamp(1, MOST_RECEIVES);
        while self.retry_at.is_none() && self.receiving < wanted {
            self.receiving += 1;
            call(cx, Call::Receive { queue: queue.clone() });
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.retry_at
    }

    /// Why the queue cannot be read, if it cannot.
    pub fn trouble(&self) -> Option<&CloudError> {
        self.last_error.as_ref().filter(|_| self.failures >= OUTAGE_FAILURES)
    }

    pub fn on_receive(&mut self, cx: &Context, reply: Result<Reply, CloudError>) -> Vec<Message> {
        self.receiving = self.receiving.saturating_sub(1);
        let Ok(Reply::Messages(messages)) = reply else {
            self.failures = self.failures.saturating_add(1);
            self.last_error = reply.err();
            self.retry_at = Some(cx.after(backoff(self.failures)));
            return Vec::new();
        };
        self.failures = 0;
        self.retry_at = None;
        if !messages.is_empty() {
            self.extra = 2;
        }
        messages
    }

    /// The message is deleted once [`Self::settle`] has been called for each of its notices.
    pub fn open(&mut self, cx: &Context, receipt: String, notices: usize) -> Ticket {
        self.last_ticket.0 += 1;
        if notices == 0 {
            self.settled.push(receipt);
        } else {
            self.open
                .insert(self.last_ticket, Delivery { receipt, unsettled: notices, expires: cx.after(RECEIPT_LIFE) });
        }
        self.last_ticket
    }

    pub fn settle(&mut self, ticket: Ticket) {
        let Some(delivery) = self.open.get_mut(&ticket) else { return };
        delivery.unsettled -= 1;
        if delivery.unsettled == 0 {
            self.settled.extend(self.open.remove(&ticket).map(|delivery| delivery.receipt));
        }
    }

    pub fn is_open(&self, ticket: Ticket) -> bool {
        self.open.contains_key(&ticket)
    }

    /// Forgets old deliveries, and returns whether there were any.
    pub fn expire(&mut self, now: Timestamp) -> bool {
        let before = self.open.len();
        while let Some(oldest) = self.open.first_entry().filter(|oldest| oldest.get().expires <= now) {
            oldest.remove();
        }
        self.open.len() < before
    }
}

pub(super) fn count_deleted(cx: &mut Context, reply: &Result<Reply, CloudError>) {
    if let Ok(Reply::Deleted(count)) = reply {
        cx.outbox.measure("karpenter_interruption_deleted_messages_total", &[], MetricValue::Count(*count as u64));
    }
}
