//! The disk spool, which saves batches from files that the kubelet is deleting while CloudWatch
//! cannot be reached.
//!
//! Each batch is one gzip file, `NUMBER.gz`, with a line of JSON that has the format's version, and
//! then the request body. A file is synced before its source's checkpoint moves, and deleted once
//! CloudWatch has acknowledged it.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::batch::{Batch, Destination, write_json};
use super::batcher::Batcher;
use super::source::{Backlog, Source, SourceContext};
use crate::status::AgentStatus;
use crate::sync::lock;

const VERSION: u32 = 1;
/// A small file takes up a whole block of the disk. Counting that also bounds the number of files.
const BLOCK: u64 = 4096;
const MAX_BODY_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    destination: Arc<Destination>,
    events: usize,
    bytes: usize,
}

/// A bounded queue of batches on disk. It is itself a source, so the collector sends its batches
/// like any others.
#[derive(Clone)]
pub struct Spool {
    folder: PathBuf,
    limit: u64,
    queue: Arc<Mutex<Queue>>,
    status: Arc<AgentStatus>,
}

#[derive(Default)]
struct Queue {
    /// The number and the size of each file, oldest first.
    files: VecDeque<(u64, u64)>,
    bytes: u64,
    next: u64,
}

impl Spool {
    pub fn open(state: &Path, limit: u64, status: Arc<AgentStatus>) -> Self {
        let folder = state.join("spool");
        let described = |entry: fs::DirEntry| {
            let number: u64 = entry
                .file_name()
                .to_str()?
                .strip_suffix(".gz")?
                .parse()
                .ok()?;
            Some((number, entry.metadata().ok()?.len().next_multiple_of(BLOCK)))
        };
        let mut files: Vec<_> = fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(described)
            .collect();
        files.sort_unstable();
        let bytes = files.iter().map(|(_, size)| size).sum();
        let next = files.last().map_or(0, |(number, _)| number.wrapping_add(1));
        Self {
            folder,
            limit,
            queue: Arc::new(Mutex::new(Queue {
                files: files.into(),
                bytes,
                next,
            })),
            status,
        }
    }

    pub fn store(&self, batch: &Batch) -> anyhow::Result<()> {
        let mut queue = lock(&self.queue);
        let Batch {
            destination,
            body,
            events,
            bytes,
        } = batch;
        let mut header = Vec::new();
        write_json(
            &mut header,
            &Header {
                version: VERSION,
                destination: destination.clone(),
                events: *events,
                bytes: *bytes,
            },
        );
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        [&header[..], b"\n", &body[..]]
            .into_iter()
            .try_for_each(|part| encoder.write_all(part))?;
        let packed = encoder.finish()?;
        let number = queue.next;
        let size = (packed.len() as u64).next_multiple_of(BLOCK);
        let folder = self.folder.display();
        ensure!(
            queue.bytes + size <= self.limit,
            "the spool {folder} has reached its limit of {} MiB",
            self.limit >> 20
        );
        self.write(number, &packed)
            .with_context(|| format!("cannot write to the spool {folder}"))?;
        queue.files.push_back((number, size));
        queue.bytes += size;
        queue.next = number.wrapping_add(1);
        self.status.spool_bytes.set(queue.bytes as i64);
        Ok(())
    }

    fn write(&self, number: u64, packed: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let draft = self.folder.join("draft");
        let mut file = File::create(&draft)?;
        file.write_all(packed)?;
        file.sync_data()?;
        fs::rename(draft, self.path(number))?;
        // The new name must reach the disk before the checkpoint that relies on it.
        if cfg!(unix) {
            File::open(&self.folder)?.sync_all()
        } else {
            Ok(())
        }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:012}.gz"))
    }
}

/// Reads a batch from the bytes of a spool file.
pub fn decode(packed: &[u8]) -> anyhow::Result<Batch> {
    let mut reader = BufReader::new(GzDecoder::new(packed).take(MAX_BODY_BYTES));
    let mut line = String::new();
    let mut body = Vec::new();
    reader.read_line(&mut line)?;
    let Header {
        version,
        destination,
        events,
        bytes,
    } = serde_json::from_str(&line)?;
    ensure!(
        version == VERSION,
        "it is of format {version}, from a later release"
    );
    reader.read_to_end(&mut body)?;
    Ok(Batch {
        destination,
        body: body.into(),
        events,
        bytes,
    })
}

impl Source for Spool {
    fn poll(&mut self, _: &SourceContext) -> anyhow::Result<Backlog> {
        let bytes = lock(&self.queue).bytes;
        self.status.spool_bytes.set(bytes as i64);
        Ok(Backlog::of(bytes))
    }

    fn read(&mut self, batcher: &mut Batcher, _: &SourceContext) -> anyhow::Result<bool> {
        let queue = lock(&self.queue);
        let Some(&(number, size)) = queue.files.front() else {
            return Ok(false);
        };
        let path = self.path(number);
        let packed = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            packed => packed.with_context(|| format!("cannot read {}", path.display()))?,
        };
        match decode(&packed) {
            Ok(batch) => batcher.push_batch(batch),
            Err(error) => {
                self.status.lost_bytes.inc_by(size);
                tracing::error!(
                    "dropped the unreadable spool file {}: {error:#}",
                    path.display()
                );
            }
        }
        Ok(queue.files.len() > 1)
    }

    fn commit(&mut self) -> Option<Value> {
        let mut queue = lock(&self.queue);
        let (number, size) = queue.files.pop_front()?;
        queue.bytes -= size;
        if let Err(error) = fs::remove_file(self.path(number)) {
            self.status.report_problem(
                "spool",
                format_args!("cannot delete {}: {error}", self.path(number).display()),
            );
        }
        None
    }

    /// Moves the oldest batch to the back, so that a batch for a denied group does not block those
    /// for other groups.
    fn rewind(&mut self) {
        let files = &mut lock(&self.queue).files;
        files.rotate_left(files.len().min(1));
    }
}
