//! One generation of a log: the content of one file between two rotations, and how far it has been
//! shipped.

use std::io::{self, Read};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::fingerprint::{
    FileCheckpoint, Fingerprint, HEAD_BYTES, ListedFile, OpenFile, append_up_to,
};
use super::listing::if_missing;
use super::pool::FilePool;

/// Up to this offset, a gzip file is cheap to decompress again from its top.
const CHEAP_GZIP_OFFSET: u64 = 512 << 10;

struct GzipReader {
    content: Box<dyn Read + Send>,
    /// These bytes have been decompressed but not yet acknowledged.
    ahead: Vec<u8>,
}

/// One generation of a log. It stays the same when its file is renamed, copied or gzipped.
pub struct Generation {
    pub id: u64,
    pub checkpoint: FileCheckpoint,
    /// This is `None` once no name in the folder leads to the generation.
    pub listed: Option<ListedFile>,
    /// A listed file may be closed, and is then opened again for each read.
    pub file: Option<OpenFile>,
    pub changed: Instant,
    /// The right to keep `file` open between reads.
    descriptor: Option<OwnedSemaphorePermit>,
    /// This is set if the file is gzipped.
    gzip_trailer: Option<u64>,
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
            descriptor: None,
            gzip_trailer: None,
            gzip_reader: None,
        }
    }

    pub fn unread(&self) -> u64 {
        self.checkpoint.size.saturating_sub(self.checkpoint.offset)
    }

    pub fn is_gzip(&self) -> bool {
        self.gzip_trailer.is_some()
    }

    /// Says whether there are unread bytes, and a file to read them from.
    pub fn is_readable(&self) -> bool {
        self.unread() > 0 && (self.file.is_some() || self.listed.is_some())
    }

    pub fn is_live(&self) -> bool {
        self.listed.as_ref().is_some_and(|listed| !listed.rotated)
    }

    pub fn needs_gzip_reader(&self) -> bool {
        self.is_gzip() && self.is_readable() && self.checkpoint.offset > CHEAP_GZIP_OFFSET
    }

    /// Says whether the generation has a fingerprint. An empty file has no content to be recognised
    /// by.
    pub fn is_known(&self) -> bool {
        self.checkpoint.head.len > 0
    }

    /// Says, without reading, whether a file that begins with `head` may hold this generation.
    pub fn may_begin_with(&self, head: &[u8]) -> bool {
        self.checkpoint.hole > 0 || self.checkpoint.head.begins(head)
    }

    pub fn is_content_of(&self, file: &OpenFile) -> io::Result<bool> {
        // A deleted file that is still held must not be given up for a copy that lacks its last
        // lines.
        let shorter = self.file.is_some() && !file.gzip && file.stat()?.len < self.checkpoint.size;
        Ok(self.is_known() && !shorter && file.matches_checkpoint(&self.checkpoint)?)
    }

    pub fn is_being_copied_to(&self, copy: &OpenFile) -> io::Result<bool> {
        match (&self.file, &self.listed) {
            (Some(original), _) => copy.copies(original),
            (None, Some(listed)) => copy.copies(&OpenFile::at(listed)?),
            (None, None) => Ok(false),
        }
    }

    pub fn attach(&mut self, listed: ListedFile, file: OpenFile, now: Instant) -> io::Result<()> {
        let age = listed
            .stat
            .modified
            .and_then(|modified| modified.elapsed().ok())
            .unwrap_or_default();
        self.gzip_trailer = file.gzip.then(|| file.trailer());
        self.listed = Some(listed);
        self.file = Some(file);
        self.gzip_reader = None;
        self.measure(now)?;
        if let Some(trailer) = self.gzip_trailer
            && self.checkpoint.finished_gzip != Some(trailer)
        {
            // The trailer's length wraps at 4 GiB, so only reading shows the end.
            self.checkpoint.size = (trailer >> 32).max(self.checkpoint.offset.saturating_add(1));
        }
        self.changed = now.checked_sub(age).unwrap_or(now);
        Ok(())
    }

    /// Opens the file again if it was closed. Returns false if its name no longer leads to it.
    pub fn reopen(&mut self) -> io::Result<bool> {
        if self.file.is_none()
            && let Some(listed) = &self.listed
            && let Some(file) = if_missing(OpenFile::at(listed).map(Some))?
            && (file.stat()? == listed.stat || self.is_content_of(&file)?)
        {
            self.file = Some(file);
        }
        Ok(self.file.is_some())
    }

    /// Keeps the file open if the pool has a descriptor for it, and otherwise closes it.
    pub fn hold_or_close(&mut self, pool: &FilePool) {
        if self.file.is_some() && self.descriptor.is_none() {
            self.descriptor = pool.descriptor();
        }
        if self.file.is_none() || self.descriptor.is_none() {
            self.close();
        }
    }

    pub fn close(&mut self) {
        self.file = None;
        self.descriptor = None;
    }

    /// If the open file was truncated or rewritten, closes it and returns false.
    pub fn verify(&mut self) -> io::Result<bool> {
        let intact = self
            .file
            .as_ref()
            .filter(|file| !file.gzip)
            .map_or(Ok(true), |file| file.matches_checkpoint(&self.checkpoint))?;
        if !intact {
            self.close();
            self.listed = None;
        }
        Ok(intact)
    }

    /// Verifies the open file, and notes its current length.
    pub fn refresh(&mut self, now: Instant) -> io::Result<bool> {
        let intact = self.verify()?;
        // A gzip file does not grow.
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
            let known = self.checkpoint.head.len > 0;
            let mut head = file.head_from(if known { self.checkpoint.hole } else { 0 })?;
            if !known {
                let mut hole = 0;
                if head.starts_with(&[0]) {
                    hole = file.hole()?;
                    head = file.head_from(hole)?;
                }
                self.checkpoint.hole = hole;
                self.checkpoint.offset = hole;
            }
            let head = Fingerprint::of(&head);
            if head.len > self.checkpoint.head.len {
                self.checkpoint.head = head;
            }
        }
        let len = file.stat()?.len;
        // What was written since the head was read is left for the next look, so that nothing is
        // read from a generation without a fingerprint.
        let len = if self.is_known() {
            len
        } else {
            len.min(self.checkpoint.offset)
        };
        if !file.gzip && len != self.checkpoint.size {
            self.checkpoint.size = len;
            self.changed = now;
        }
        Ok(())
    }

    /// Appends up to `limit` bytes from the acknowledged offset on. Returns whether that reached
    /// the end.
    pub fn read(
        &mut self,
        limit: usize,
        out: &mut Vec<u8>,
        keep_gzip_reader: bool,
    ) -> io::Result<bool> {
        let Some(file) = &self.file else {
            return Ok(true);
        };
        if !file.gzip {
            let wanted = self.unread().min(limit as u64);
            out.reserve(wanted as usize + 1);
            append_up_to(
                file.content_from(self.checkpoint.offset)?,
                wanted as usize,
                out,
            )?;
            return Ok(wanted == self.unread());
        }
        let mut gzip_reader = match self.gzip_reader.take() {
            Some(gzip_reader) => gzip_reader,
            None => GzipReader {
                content: file.content_from(self.checkpoint.offset)?,
                ahead: Vec::new(),
            },
        };
        let missing = limit.saturating_sub(gzip_reader.ahead.len());
        gzip_reader.ahead.reserve_exact(missing);
        append_up_to(&mut gzip_reader.content, missing, &mut gzip_reader.ahead)?;
        let got = gzip_reader.ahead.len().min(limit);
        out.extend_from_slice(&gzip_reader.ahead[..got]);
        self.gzip_reader = keep_gzip_reader.then_some(gzip_reader);
        Ok(got < limit)
    }

    pub fn advance(&mut self, bytes: usize, tail: Fingerprint, reached_end: bool) {
        if bytes > 0 {
            self.checkpoint.offset += bytes as u64;
            self.checkpoint.tail = tail;
        }
        match &mut self.gzip_reader {
            Some(gzip_reader) if !reached_end && bytes <= gzip_reader.ahead.len() => {
                gzip_reader.ahead.drain(..bytes);
            }
            _ => self.gzip_reader = None,
        }
        if self.is_gzip() {
            if reached_end {
                self.checkpoint.size = self.checkpoint.offset;
                self.checkpoint.finished_gzip = self.gzip_trailer;
            } else {
                self.checkpoint.size = self.checkpoint.size.max(self.checkpoint.offset + 1);
            }
        }
    }

    pub fn drop_gzip_reader(&mut self) {
        self.gzip_reader = None;
    }
}
