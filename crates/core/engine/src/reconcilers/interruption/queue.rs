//! Receives messages from the SQS interruption queue, and deletes each once all its notices are
//! handled.

use std::collections::BTreeMap;

use joiner_model::cloud::{CloudError, request};
use joiner_model::interruption::{BATCH, Message};
use joiner_model::metrics::{Counter, InterruptionDeletedMessages};
use joiner_model::{SignedDuration, Timestamp};

use super::Interruptions;
use super::calls::{Purpose, call};
use crate::context::Context;
use crate::time::{backoff, seconds};

/// While messages flow, this many receives are under way. One is enough when the queue is quiet.
const MAX_RECEIVES: usize = 8;
/// After this long the queue has delivered the message again, under another receipt.
const RECEIPT_LIFETIME: SignedDuration = seconds(60);
/// This many failures in a row count as an outage.
const OUTAGE_FAILURES: u32 = 3;

/// Identifies one delivery of a message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DeliveryId(u64);

/// A received message that still has notices to handle.
struct Delivery {
    receipt: String,
    unhandled_notices: usize,
    expires: Timestamp,
}

/// The receives that are under way, and the messages that have not been deleted yet.
#[derive(Default)]
pub(super) struct QueueReader {
    receiving: usize,
    /// How many receives to start beyond the one that is always under way.
    extra: usize,
    failures: u32,
    last_error: Option<CloudError>,
    retry_at: Option<Timestamp>,
    last_id: DeliveryId,
    open: BTreeMap<DeliveryId, Delivery>,
    /// The receipts of the messages that are to be deleted.
    to_delete: Vec<String>,
}

impl QueueReader {
    pub fn reconcile(&mut self, cx: &mut Context) {
        self.retry_at.take_if(|at| *at <= cx.now);
        if self.to_delete.is_empty()
            && (self.retry_at.is_some() || self.receiving > 0 && self.extra == 0)
        {
            return;
        }
        let Some(queue) = cx.cache.settings().interruption.queue.clone() else {
            return;
        };
        for receipts in std::mem::take(&mut self.to_delete).chunks(BATCH) {
            let request = request::delete_messages(queue.clone(), receipts.to_vec());
            call(cx, Purpose::DeleteMessages, request, |_, cx, reply| {
                if let Ok(count) = reply {
                    cx.outbox
                        .measure(InterruptionDeletedMessages.increment_by(count as u64));
                }
            });
        }
        let wanted = (self.receiving + std::mem::take(&mut self.extra)).clamp(1, MAX_RECEIVES);
        while self.retry_at.is_none() && self.receiving < wanted {
            self.receiving += 1;
            call(
                cx,
                Purpose::ReceiveMessages,
                request::receive_messages(queue.clone()),
                Interruptions::on_messages,
            );
        }
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        self.retry_at
    }

    /// Returns why the queue cannot be read, if there is an outage.
    pub fn outage(&self) -> Option<&CloudError> {
        if self.failures >= OUTAGE_FAILURES {
            self.last_error.as_ref()
        } else {
            None
        }
    }

    pub fn on_receive(
        &mut self,
        cx: &Context,
        reply: Result<Vec<Message>, CloudError>,
    ) -> Vec<Message> {
        self.receiving = self.receiving.saturating_sub(1);
        let messages = match reply {
            Ok(messages) => messages,
            Err(error) => {
                self.failures = self.failures.saturating_add(1);
                self.last_error = Some(error);
                self.retry_at = Some(cx.after(backoff(self.failures)));
                return Vec::new();
            }
        };
        self.failures = 0;
        self.retry_at = None;
        if !messages.is_empty() {
            self.extra = 2;
        }
        messages
    }

    /// Tracks a delivery. The message is deleted once [`Self::acknowledge`] has been called for
    /// each of its notices.
    pub fn track(&mut self, cx: &Context, receipt: String, notices: usize) -> DeliveryId {
        self.last_id.0 += 1;
        if notices == 0 {
            self.to_delete.push(receipt);
        } else {
            self.open.insert(
                self.last_id,
                Delivery {
                    receipt,
                    unhandled_notices: notices,
                    expires: cx.after(RECEIPT_LIFETIME),
                },
            );
        }
        self.last_id
    }

    pub fn acknowledge(&mut self, delivery_id: DeliveryId) {
        let Some(delivery) = self.open.get_mut(&delivery_id) else {
            return;
        };
        delivery.unhandled_notices -= 1;
        if delivery.unhandled_notices == 0 {
            self.to_delete.extend(
                self.open
                    .remove(&delivery_id)
                    .map(|delivery| delivery.receipt),
            );
        }
    }

    pub fn is_open(&self, delivery_id: DeliveryId) -> bool {
        self.open.contains_key(&delivery_id)
    }

    /// Forgets old deliveries, and returns whether there were any.
    pub fn expire(&mut self, now: Timestamp) -> bool {
        let before = self.open.len();
        while let Some(oldest) = self
            .open
            .first_entry()
            .filter(|oldest| oldest.get().expires <= now)
        {
            oldest.remove();
        }
        self.open.len() < before
    }
}
