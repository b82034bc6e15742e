//! The disk spool, which saves batches that can neither be sent nor wait in their source.
//!
//! Each stream has a queue of its own, which the collector sends like any other source. So a stream
//! that fails holds up no other. Each group has a share of the space, so that none takes it all.
//!
//! A batch's file is synced before its source's checkpoint moves, and deleted once CloudWatch has
//! acknowledged it.

mod files;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::Value;

pub use self::files::decode;
use self::files::{BLOCK, Folder, SpoolFile, encode};
use super::batch::{Batch, Destination, Stream};
use super::batcher::Batcher;
use super::retry::Retry;
use super::source::{Backlog, Source, SourceContext};
use crate::status::AgentStatus;
use crate::sync::lock;

const TOPIC: &str = "spooling";
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A group may hold this many times the space that is still free. A lone group thus gets nearly all
/// of the spool in an outage, and still leaves some for the next.
const SHARE: u64 = 16;
/// A refusal may last for ever, so a refused group gets half of the spool at the most.
const REFUSED_SHARE: u64 = 1;
/// Each queue takes memory. Beyond this many, the further streams of a group share one.
const STREAM_QUEUES: usize = 4096;
/// A file must be opened to learn its stream, and an earlier run may have left very many.
const RESUMED_IN_A_STEP: usize = 256;

/// Batches on disk, within a limit of space.
pub(super) struct Spool {
    shared: Arc<Shared>,
    limit: u64,
    /// The files of an earlier run that are not in a queue yet, oldest first.
    unresumed: VecDeque<SpoolFile>,
    next_number: u64,
    /// The pause after a batch was not taken, by its group and whether its stream is refused.
    retries: HashMap<(String, bool), Retry>,
}

/// What the spool shares with the sources that read its queues.
struct Shared {
    folder: Folder,
    index: Mutex<Index>,
    status: Arc<AgentStatus>,
}

#[derive(Default)]
struct Index {
    /// The queues that have files, by the keys of their sources.
    queues: HashMap<Arc<str>, Queue>,
    bytes_by_group: HashMap<String, u64>,
    bytes: u64,
}

#[derive(Default)]
struct Queue {
    group: String,
    files: VecDeque<SpoolFile>,
    bytes: u64,
}

impl Index {
    /// Adds a file to its stream's queue, and returns that queue's key.
    fn enqueue(&mut self, destination: &Destination, file: SpoolFile) -> Arc<str> {
        let group = &destination.log_group_name;
        let mut key: Arc<str> = format!("the spool of {destination}").into();
        if self.queues.len() >= STREAM_QUEUES && !self.queues.contains_key(&key) {
            key = format!("the spool of {group}").into();
        }
        let queue = self.queues.entry(key.clone()).or_default();
        queue.group.clone_from(group);
        queue.files.push_back(file);
        queue.bytes += file.bytes;
        *self.bytes_by_group.entry(group.clone()).or_default() += file.bytes;
        key
    }

    fn dequeue(&mut self, key: &str) -> Option<SpoolFile> {
        let queue = self.queues.get_mut(key)?;
        let file = queue.files.pop_front()?;
        queue.bytes -= file.bytes;
        self.bytes -= file.bytes;
        let of_group = self.bytes_by_group.get_mut(&queue.group)?;
        *of_group -= file.bytes;
        if *of_group == 0 {
            self.bytes_by_group.remove(&queue.group);
        }
        if queue.files.is_empty() {
            self.queues.remove(key);
        }
        Some(file)
    }
}

impl Spool {
    pub fn open(state: &Path, limit: u64, status: Arc<AgentStatus>) -> Self {
        let folder = Folder::new(state.join("spool"));
        let files = folder.list();
        let bytes = files.iter().map(|file| file.bytes).sum();
        status.spool_bytes.set(bytes as i64);
        let index = Mutex::new(Index {
            bytes,
            ..Index::default()
        });
        Self {
            shared: Arc::new(Shared {
                folder,
                index,
                status,
            }),
            limit,
            next_number: files.last().map_or(0, |file| file.number.wrapping_add(1)),
            unresumed: files.into(),
            retries: HashMap::new(),
        }
    }

    /// Says whether every file of an earlier run is in a queue.
    pub fn is_resumed(&self) -> bool {
        self.unresumed.is_empty()
    }

    /// Queues some more files of an earlier run, and returns the keys of their queues.
    pub fn resume_some(&mut self) -> BTreeSet<Arc<str>> {
        let count = self.unresumed.len().min(RESUMED_IN_A_STEP);
        let enqueue = |file: SpoolFile| {
            // The files that cannot be read share a queue, whose source finds out why.
            let destination = self.shared.folder.destination(file).unwrap_or_default();
            lock(&self.shared.index).enqueue(&destination, file)
        };
        self.unresumed.drain(..count).map(enqueue).collect()
    }

    /// Returns the source that reads the queue with this key.
    pub fn queue(&self, key: Arc<str>) -> QueueSource {
        QueueSource {
            shared: self.shared.clone(),
            key,
            taken: 0,
            unreadable: Vec::new(),
        }
    }

    /// Says whether a batch like this stream's was just turned away.
    pub fn is_paused(&self, stream: &Stream, is_refused: bool, now: Instant) -> bool {
        let retry = self.retries.get(&(stream.group().to_owned(), is_refused));
        retry.is_some_and(|retry| !retry.allows(now))
    }

    /// Stores a batch, and returns the key of its queue. If it cannot, it reports why.
    pub fn store(&mut self, batch: &Batch, is_refused: bool, now: Instant) -> Option<Arc<str>> {
        if self.is_paused(&Stream::of(&batch.destination), is_refused, now) {
            return None;
        }
        let kind = (batch.destination.log_group_name.clone(), is_refused);
        match self.write(batch, if is_refused { REFUSED_SHARE } else { SHARE }) {
            Ok(key) => {
                if self.retries.remove(&kind).is_some() && self.retries.is_empty() {
                    self.shared.status.resolve_problem(TOPIC);
                }
                Some(key)
            }
            Err(error) => {
                self.shared.status.report_problem(
                    TOPIC,
                    format_args!("{error:#}; deleted files are held open instead"),
                );
                self.retries
                    .entry(kind)
                    .or_default()
                    .fail(now, LONGEST_PAUSE);
                None
            }
        }
    }

    /// Closes the spool's problem, because nothing waits for room in it any more.
    pub fn forget_failures(&mut self) {
        if !std::mem::take(&mut self.retries).is_empty() {
            self.shared.status.resolve_problem(TOPIC);
        }
    }

    fn write(&mut self, batch: &Batch, share: u64) -> anyhow::Result<Arc<str>> {
        let Shared {
            folder,
            index,
            status,
        } = &*self.shared;
        let mut index = lock(index);
        let group = &batch.destination.log_group_name;
        let check_room = |bytes: u64| {
            let mib = self.limit >> 20;
            let free = self.limit.checked_sub(index.bytes + bytes);
            let free = free.with_context(|| {
                format!("the spool {folder} has reached its limit of {mib} MiB")
            })?;
            ensure!(
                index.bytes_by_group.get(group).copied().unwrap_or(0) <= free.saturating_mul(share),
                "the spool {folder} has given {group} its share of its limit of {mib} MiB"
            );
            Ok(())
        };
        // Compressing is costly, so the smallest size is tried first.
        check_room(BLOCK)?;
        let packed = encode(batch)?;
        let file = SpoolFile::new(self.next_number, packed.len() as u64);
        check_room(file.bytes)?;
        folder
            .write(file, &packed)
            .with_context(|| format!("cannot write to the spool {folder}"))?;
        self.next_number = file.number.wrapping_add(1);
        index.bytes += file.bytes;
        status.spool_bytes.set(index.bytes as i64);
        Ok(index.enqueue(&batch.destination, file))
    }
}

/// One of the spool's queues, as a source. It ends when the queue is empty.
pub(super) struct QueueSource {
    shared: Arc<Shared>,
    key: Arc<str>,
    /// The number of files that the last read took.
    taken: usize,
    /// Those of them that are damaged. They are counted on commit, since a read may be repeated.
    unreadable: Vec<(SpoolFile, anyhow::Error)>,
}

impl Source for QueueSource {
    fn poll(&mut self, _: &SourceContext) -> anyhow::Result<Backlog> {
        let index = lock(&self.shared.index);
        let bytes = index.queues.get(&self.key).map(|queue| queue.bytes);
        Ok(Backlog {
            ended: bytes.is_none(),
            ..Backlog::of(bytes.unwrap_or(0))
        })
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        self.taken = 0;
        self.unreadable.clear();
        let index = lock(&self.shared.index);
        let Some(queue) = index.queues.get(&self.key) else {
            return Ok(false);
        };
        for &file in &queue.files {
            match decode(&self.shared.folder.read(file)?) {
                Ok(batch) => batcher.push_batch(batch),
                Err(error) => self.unreadable.push((file, error)),
            }
            self.taken += 1;
            // One more large batch would double the memory of the read.
            if batcher.is_full() || batcher.free_bytes() < batcher.bytes() {
                break;
            }
        }
        Ok(self.taken < queue.files.len())
    }

    fn commit(&mut self) -> Option<Value> {
        let Shared {
            folder,
            index,
            status,
        } = &*self.shared;
        for (file, error) in self.unreadable.drain(..) {
            status.lost_bytes.inc_by(file.bytes);
            let path = folder.path(file);
            tracing::error!(
                "dropped the unreadable spool file {}: {error:#}",
                path.display()
            );
        }
        let mut index = lock(index);
        for _ in 0..std::mem::take(&mut self.taken) {
            match folder.remove(index.dequeue(&self.key)?) {
                Ok(()) => status.resolve_problem("spool"),
                Err(error) => status.report_problem("spool", format_args!("{error:#}")),
            }
        }
        status.spool_bytes.set(index.bytes as i64);
        None
    }
}
