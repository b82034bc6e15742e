//! Writes the records of failed joins, and the counts of all joins, to their ConfigMap in batches.
//! Only the leader writes there.

use std::collections::BTreeMap;

use joiner_model::join::{Inquiry, RECORDS, Texts};
use joiner_model::{ApiError, LabelChanges, SignedDuration, Timestamp};

use super::JoinFailureReconciler;
use super::record::{
    JoinFailureRecord, JoinTally, LaunchShape, MAX_RECORDS, RECORD_PREFIX, TALLY_KEY,
};
use crate::context::Context;
use crate::time::{backoff, seconds};

/// The count of successful joins may wait this long to be written.
const COUNT_DELAY: SignedDuration = seconds(60);
const BETWEEN_WRITES: SignedDuration = seconds(2);
const AFTER_REFUSAL: SignedDuration = seconds(10 * 60);

/// The ConfigMap as last read, and what has yet to be written to it.
#[derive(Debug, Default)]
pub(super) struct JoinFailureStore {
    /// The ConfigMap's data, once it has been read.
    stored: Option<Texts>,
    /// The records that are not in a batch yet, by their key in the ConfigMap.
    records: BTreeMap<String, JoinFailureRecord>,
    counts: JoinTally,
    /// The write that is under way. It is repeated unchanged until it succeeds, so that nothing is
    /// counted twice.
    batch: Option<LabelChanges>,
    in_flight: bool,
    due: Option<Timestamp>,
    not_before: Timestamp,
    failures: u32,
    /// Whether the API server has refused the ConfigMap outright, so that no record is waited for.
    refused: bool,
}

impl JoinFailureStore {
    pub fn joined(&mut self, cx: &Context, shape: LaunchShape) {
        self.counts.count(cx.now, shape, None);
        self.due.get_or_insert(cx.after(COUNT_DELAY));
    }

    pub fn failed(&mut self, cx: &Context, record: JoinFailureRecord) {
        self.due = Some(cx.now);
        self.records.insert(record.key(), record);
        let ages = self
            .records
            .iter()
            .map(|(key, record)| (key.clone(), record.cause.clone(), record.time));
        for key in surplus(ages.collect()) {
            if let Some(dropped) = self.records.remove(&key) {
                self.counts
                    .count(dropped.time, dropped.shape, Some(dropped.cause));
            }
        }
    }

    /// Whether this record is yet to be stored, and can be.
    pub fn awaits(&self, record: &JoinFailureRecord) -> bool {
        let key = record.key();
        !self.refused
            && (self.records.contains_key(&key)
                || self.batch.iter().any(|batch| batch.contains_key(&key)))
    }

    pub fn next_wake(&self) -> Option<Timestamp> {
        if self.in_flight {
            None
        } else {
            self.due.map(|due| due.max(self.not_before))
        }
    }

    pub fn flush(&mut self, cx: &mut Context) {
        if self.next_wake().is_some_and(|wake| wake <= cx.now) {
            if self.batch.is_none() {
                self.batch = self.take_batch(cx.now);
            }
            self.in_flight = true;
            cx.inquire(
                Inquiry::Records(self.batch.clone().unwrap_or_default()),
                JoinFailureReconciler::on_records_stored,
            );
        }
    }

    fn take_batch(&mut self, now: Timestamp) -> Option<LabelChanges> {
        let stored = self.stored.as_ref()?;
        let old = stored
            .iter()
            .filter(|(key, _)| key.starts_with(RECORD_PREFIX));
        let mut all: BTreeMap<_, _> = old
            .map(|(key, text)| (key.clone(), JoinFailureRecord::decode(text)))
            .collect();
        let mut tally = JoinTally::read(now, stored);
        let mut batch = LabelChanges::new();
        std::mem::take(&mut self.counts)
            .0
            .into_iter()
            .for_each(|(group, count)| tally.add(group, count));
        for (key, record) in std::mem::take(&mut self.records) {
            // An earlier controller may have stored and counted this record already.
            if !matches!(all.get(&key), Some(Some(known)) if known.uid == record.uid) {
                tally.count(
                    record.time,
                    record.shape.clone(),
                    Some(record.cause.clone()),
                );
                batch.insert(key.clone(), Some(record.encode()));
                all.insert(key, Some(record));
            }
        }
        let age = |(key, record): (String, Option<JoinFailureRecord>)| {
            let JoinFailureRecord { cause, time, .. } = record.unwrap_or_default();
            (key, cause, time)
        };
        batch.extend(
            surplus(all.into_iter().map(age).collect())
                .into_iter()
                .map(|key| (key, None)),
        );
        batch.insert(TALLY_KEY.to_owned(), Some(tally.encode()));
        self.due = None;
        Some(batch)
    }

    pub fn on_answer(&mut self, cx: &mut Context, answer: Result<Texts, ApiError>) {
        self.in_flight = false;
        match answer {
            Ok(data) => {
                if self.batch.take().is_some() {
                    self.not_before = cx.after(BETWEEN_WRITES);
                    if self.records.is_empty() && self.counts.0.is_empty() {
                        self.due = None;
                    }
                }
                self.stored = Some(data);
                self.failures = 0;
                self.refused = false;
            }
            Err(error @ (ApiError::Forbidden(_) | ApiError::Invalid(_) | ApiError::NotFound)) => {
                if !self.refused {
                    cx.outbox.warn(format!(
                        "failed joins are not recorded in the ConfigMap {RECORDS}: {error}"
                    ));
                }
                *self = Self {
                    refused: true,
                    not_before: cx.after(AFTER_REFUSAL),
                    ..Self::default()
                };
            }
            Err(error) => {
                cx.outbox
                    .warn(format!("cannot write the ConfigMap {RECORDS}: {error}"));
                self.failures = self.failures.saturating_add(1);
                self.due = Some(cx.now);
                self.not_before = cx.after(backoff(self.failures));
            }
        }
    }
}

/// Takes each record's key, cause and time, and returns the keys to drop. They are the oldest of
/// whichever cause has most, so that a flood of one cause does not push out the only record of
/// another.
fn surplus(mut records: Vec<(String, String, Timestamp)>) -> Vec<String> {
    records.sort_by_key(|(.., time)| std::cmp::Reverse(*time));
    let mut newer = BTreeMap::<String, usize>::new();
    let rank = |(key, cause, _)| {
        (
            *newer
                .entry(cause)
                .and_modify(|count| *count += 1)
                .or_default(),
            key,
        )
    };
    let mut ranked: Vec<(usize, String)> = records.into_iter().map(rank).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked
        .into_iter()
        .skip(MAX_RECORDS)
        .map(|(_, key)| key)
        .collect()
}
