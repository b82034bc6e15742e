//! One generation of a log: the content of one file between two rotations, and how far it has been
//! shipped.

use std::io::{self, Read, SeekFrom};
use std::sync::Arc;
use std::time::Instant;

use super::fingerprint::{
    FileCheckpoint, Fingerprint, HEAD_BYTES, ListedFile, OpenFile, read_up_to,
};
use super::pool::FilePool;

/// This many gzip readers are kept between turns. Any others start again from the top of their
/// file.
const KEPT_GZIP_READERS: usize = 8;

struct GzipReader {
    content: Box<dyn Read + Send>,
    /// These bytes have been decompressed but not yet acknowledged.
    ahead: Vec<u8>,
    _permit: FilePool,
}

/// One generation of a log. It stays the same when its file is renamed, copied or gzipped.
pub struct Generation {
    pub id: u64,
    pub checkpoint: FileCheckpoint,
    /// This is `None` once no name in the folder leads to the generation.
    pub listed: Option<ListedFile>,
    pub file: Option<OpenFile>,
    pub changed: Instant,
    gzip_reader: Option<GzipReader>,
}

impl Generation {
    pub fn new(id: u64, checkpoint: FileCheckpoint, now: Instant) -> Self {
        Self {
            id,
            checkpoint,
            listed: None,
            file: None,
            changed: now,
            gzip_reader: None,
        }
    }

    pub fn unread(&self) -> u64 {
        self.checkpoint.size.saturating_sub(self.checkpoint.offset)
    }

    pub fn is_gzip(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.gzip)
    }

    /// Says whether the generation has a fingerprint. An empty file has no content to be recognised
    /// by.
    pub fn is_known(&self) -> bool {
        self.checkpoint.head.len > 0
    }

    pub fn is_content_of(&self, file: &OpenFile) -> io::Result<bool> {
        // A deleted file that is still held must not be given up for a copy that lacks its last
        // lines.
        let shorter = self.file.is_some() && !file.gzip && file.stat()?.len < self.checkpoint.size;
        Ok(self.is_known() && !shorter && file.matches_checkpoint(&self.checkpoint)?)
    }

    pub fn is_being_copied_to(&self, copy: &OpenFile) -> io::Result<bool> {
        self.file
            .as_ref()
            .map_or(Ok(false), |original| copy.copies(original))
    }

    pub fn attach(&mut self, listed: ListedFile, file: OpenFile, now: Instant) -> io::Result<()> {
        let age = listed
            .stat
            .modified
            .and_then(|modified| modified.elapsed().ok())
            .unwrap_or_default();
        if file.gzip && self.checkpoint.finished_gzip != Some(file.trailer()) {
            // The trailer's length wraps at 4 GiB, so only reading shows the end.
            self.checkpoint.size =
                (file.trailer() >> 32).max(self.checkpoint.offset.saturating_add(1));
        }
        self.listed = Some(listed);
        self.file = Some(file);
        self.gzip_reader = None;
        self.measure(now)?;
        self.changed = now.checked_sub(age).unwrap_or(now);
        Ok(())
    }

    /// If the open file was truncated or rewritten, closes it and returns false.
    pub fn verify(&mut self) -> io::Result<bool> {
        let intact = self
            .file
            .as_ref()
            .filter(|file| !file.gzip)
            .map_or(Ok(true), |file| file.matches_checkpoint(&self.checkpoint))?;
        if !intact {
            self.file = None;
            self.listed = None;
        }
        Ok(intact)
    }

    /// Verifies the open file, and notes its current length.
    pub fn refresh(&mut self, now: Instant) -> io::Result<bool> {
        let intact = self.verify()?;
        // A gzip file does not grow, and its reader shares the file's position.
        if !self.is_gzip() {
            self.measure(now)?;
        }
        Ok(intact)
    }

    fn measure(&mut self, now: Instant) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        if self.checkpoint.head.len < HEAD_BYTES {
            let head = Fingerprint::of(&read_up_to(file.content_from(0)?, HEAD_BYTES)?);
            if head.len > self.checkpoint.head.len {
                self.checkpoint.head = head;
            }
        }
        let len = file.stat()?.len;
        if !file.gzip && len != self.checkpoint.size {
            self.checkpoint.size = len;
            self.changed = now;
        }
        Ok(())
    }

    /// Appends up to `limit` bytes from the acknowledged offset on. Returns whether that reached
    /// the end.
    pub fn read(&mut self, limit: usize, out: &mut Vec<u8>, permit: &FilePool) -> io::Result<bool> {
        let Some(file) = &self.file else {
            return Ok(true);
        };
        if !file.gzip {
            let wanted = self.unread().min(limit as u64);
            out.reserve(wanted as usize + 1);
            file.raw_from(SeekFrom::Start(self.checkpoint.offset))?
                .take(wanted)
                .read_to_end(out)?;
            return Ok(wanted == self.unread());
        }
        let mut gzip_reader = match self.gzip_reader.take() {
            Some(gzip_reader) => gzip_reader,
            None => GzipReader {
                content: file.content_from(self.checkpoint.offset)?,
                ahead: Vec::new(),
                _permit: permit.clone(),
            },
        };
        let missing = limit.saturating_sub(gzip_reader.ahead.len());
        gzip_reader.ahead.reserve_exact(missing);
        gzip_reader
            .content
            .by_ref()
            .take(missing as u64)
            .read_to_end(&mut gzip_reader.ahead)?;
        let got = gzip_reader.ahead.len().min(limit);
        out.extend_from_slice(&gzip_reader.ahead[..got]);
        if Arc::strong_count(&permit.0) <= KEPT_GZIP_READERS + 1 {
            self.gzip_reader = Some(gzip_reader);
        }
        Ok(got < limit)
    }

    pub fn advance(&mut self, bytes: usize, tail: Fingerprint, reached_end: bool) {
        if bytes > 0 {
            self.checkpoint.offset += bytes as u64;
            self.checkpoint.tail = tail;
        }
        match &mut self.gzip_reader {
            Some(gzip_reader) if !reached_end && bytes <= gzip_reader.ahead.len() => {
                gzip_reader.ahead = gzip_reader.ahead.split_off(bytes);
            }
            _ => self.gzip_reader = None,
        }
        if let Some(file) = self.file.as_ref().filter(|file| file.gzip) {
            if reached_end {
                self.checkpoint.size = self.checkpoint.offset;
                self.checkpoint.finished_gzip = Some(file.trailer());
            } else {
                self.checkpoint.size = self.checkpoint.size.max(self.checkpoint.offset + 1);
            }
        }
    }

    pub fn drop_gzip_reader(&mut self) {
        self.gzip_reader = None;
    }
}
