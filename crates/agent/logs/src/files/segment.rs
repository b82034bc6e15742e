//! One generation of a log file. It is known by its content, so it stays the same when it is renamed, copied or
//! gzipped, and a reused name or inode is never taken for it.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use flate2::bufread::MultiGzDecoder;
use same_file::Handle;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const HEAD_BYTES: u64 = 1024;
const TAIL_BYTES: usize = 256;
/// How many gzip readers may be kept between turns. Any others start again from the top of their file.
const KEPT_INFLATERS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    len: u64,
    hash: u64,
}

impl Digest {
    fn of(bytes: &[u8]) -> Self {
        Self { len: bytes.len() as u64, hash: xxh3_64(bytes) }
    }

    pub fn of_tail(bytes: &[u8]) -> Self {
        Self::of(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..])
    }

    fn is_next_in(self, reader: impl Read) -> io::Result<bool> {
        Ok(self.len == 0 || Self::of(&read_up_to(reader, self.len.min(HEAD_BYTES))?) == self)
    }
}

/// What is stored of a segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    head: Digest,
    /// Of the bytes just before `offset`: generations that begin with the same banner differ here.
    tail: Digest,
    /// Everything before it has been acknowledged.
    pub offset: u64,
    /// The length when last seen.
    size: u64,
    /// The trailer of a gzip file that has been read to its end, which saves inflating it to know it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    finished_gzip: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    pub len: u64,
    pub modified: Option<SystemTime>,
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self { len: metadata.len(), modified: metadata.modified().ok() }
    }
}

/// A file as a folder shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub rotated: bool,
}

impl Place {
    pub fn is_gzip(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == "gz")
    }
}

/// An open file. On Windows the standard library shares it for writing, renaming and deleting.
pub struct Opened {
    pub handle: Handle,
    gzip: bool,
}

impl Opened {
    pub fn at(place: &Place) -> io::Result<Self> {
        Ok(Self { handle: Handle::from_file(File::open(&place.path)?)?, gzip: place.is_gzip() })
    }

    fn raw_from(&self, position: SeekFrom) -> io::Result<&File> {
        let mut file = self.handle.as_file();
        file.seek(position)?;
        Ok(file)
    }

    /// The content from `offset` on.
    fn content_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        if !self.gzip {
            return Ok(Box::new(self.raw_from(SeekFrom::Start(offset))?.try_clone()?));
        }
        let packed = BufReader::new(self.raw_from(SeekFrom::Start(0))?.try_clone()?);
        let mut content = UntilDamage(Some(MultiGzDecoder::new(packed)));
        io::copy(&mut content.by_ref().take(offset), &mut io::sink())?;
        Ok(Box::new(content))
    }

    fn stamp(&self) -> io::Result<Stamp> {
        Ok(Stamp::from(&self.handle.as_file().metadata()?))
    }

    /// A gzip file's last eight bytes: the checksum of its content, and above that its length.
    fn trailer(&self) -> u64 {
        let mut trailer = [0; 8];
        let read = self.raw_from(SeekFrom::End(-8)).and_then(|mut file| file.read_exact(&mut trailer));
        read.map_or(0, |()| u64::from_le_bytes(trailer))
    }

    fn holds(&self, mark: &Mark) -> io::Result<bool> {
        if self.gzip && mark.finished_gzip == Some(self.trailer()) {
            return Ok(true);
        }
        Ok(mark.head.is_next_in(self.content_from(0)?)?
            && mark.tail.is_next_in(self.content_from(mark.offset.saturating_sub(mark.tail.len))?)?)
    }

    /// Whether this file is, so far, a copy of `original`.
    fn copies(&self, original: &Self) -> io::Result<bool> {
        if self.gzip || original.gzip {
            return Ok(false);
        }
        let len = self.stamp()?.len;
        for offset in [0, len.saturating_sub(HEAD_BYTES)] {
            let sample = Digest::of(&read_up_to(self.content_from(offset)?, HEAD_BYTES.min(len))?);
            if !sample.is_next_in(original.content_from(offset)?)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Ends a damaged gzip file at the damage, so that what precedes it is still shipped.
struct UntilDamage<R>(Option<R>);

impl<R: Read> Read for UntilDamage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.as_mut().map_or(Ok(0), |reader| reader.read(buffer)) {
            Err(error) if error.raw_os_error().is_none() => {
                tracing::warn!("a gzipped log is damaged; what follows the damage is lost: {error}");
                self.0 = None;
                Ok(0)
            }
            outcome => outcome,
        }
    }
}

fn read_up_to(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit as usize);
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Counts the gzip readers that are kept, by its clones.
#[derive(Clone, Default)]
pub struct InflaterPermit(Arc<()>);

struct Inflater {
    content: Box<dyn Read + Send>,
    /// Inflated but not yet acknowledged.
    ahead: Vec<u8>,
    _permit: InflaterPermit,
}

pub struct Segment {
    pub id: u64,
    pub mark: Mark,
    /// `None` once no name in the folder leads to it.
    pub place: Option<Place>,
    pub file: Option<Opened>,
    pub changed: Instant,
    inflater: Option<Inflater>,
}

impl Segment {
    pub fn new(id: u64, mark: Mark, now: Instant) -> Self {
        Self { id, mark, place: None, file: None, changed: now, inflater: None }
    }

    pub fn unread(&self) -> u64 {
        self.mark.size.saturating_sub(self.mark.offset)
    }

    pub fn is_gzip(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.gzip)
    }

    /// An empty file has no content to be known by.
    pub fn is_known(&self) -> bool {
        self.mark.head.len > 0
    }

    pub fn is_content_of(&self, file: &Opened) -> io::Result<bool> {
        // A deleted file that is still held must not be given up for a copy that lacks its last lines.
        let shorter = self.file.is_some() && !file.gzip && file.stamp()?.len < self.mark.size;
        Ok(self.is_known() && !shorter && file.holds(&self.mark)?)
    }

    pub fn is_being_copied_to(&self, copy: &Opened) -> io::Result<bool> {
        self.file.as_ref().map_or(Ok(false), |original| copy.copies(original))
    }

    pub fn attach(&mut self, place: Place, file: Opened, now: Instant) -> io::Result<()> {
        let age = place.stamp.modified.and_then(|modified| modified.elapsed().ok()).unwrap_or_default();
        if file.gzip && self.mark.finished_gzip != Some(file.trailer()) {
            // The trailer's length wraps at 4 GiB, so only reading shows the end.
            self.mark.size = (file.trailer() >> 32).max(self.mark.offset.saturating_add(1));
        }
        self.place = Some(place);
        self.file = Some(file);
        self.inflater = None;
        self.measure(now)?;
        self.changed = now.checked_sub(age).unwrap_or(now);
        Ok(())
    }

    /// If the open file was truncated or rewritten, lets go of it and returns false.
    pub fn verify(&mut self) -> io::Result<bool> {
        let intact = self.file.as_ref().filter(|file| !file.gzip).map_or(Ok(true), |file| file.holds(&self.mark))?;
        if !intact {
            self.file = None;
            self.place = None;
        }
        Ok(intact)
    }

    /// Verifies the open file and catches up with its length.
    pub fn refresh(&mut self, now: Instant) -> io::Result<bool> {
        let intact = self.verify()?;
        // A gzip file does not grow, and its reader shares the file's position.
        if !self.is_gzip() {
            self.measure(now)?;
        }
        Ok(intact)
    }

    fn measure(&mut self, now: Instant) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        if self.mark.head.len < HEAD_BYTES {
            let head = Digest::of(&read_up_to(file.content_from(0)?, HEAD_BYTES)?);
            if head.len > self.mark.head.len {
                self.mark.head = head;
            }
        }
        let len = file.stamp()?.len;
        if !file.gzip && len != self.mark.size {
            self.mark.size = len;
            self.changed = now;
        }
        Ok(())
    }

    /// Appends up to `limit` bytes from the acknowledged offset on. Returns whether that reached the end.
    pub fn read(&mut self, limit: usize, out: &mut Vec<u8>, permit: &InflaterPermit) -> io::Result<bool> {
        let Some(file) = &self.file else { return Ok(true) };
        if !file.gzip {
            let wanted = self.unread().min(limit as u64);
            out.reserve(wanted as usize + 1);
            file.raw_from(SeekFrom::Start(self.mark.offset))?.take(wanted).read_to_end(out)?;
            return Ok(wanted == self.unread());
        }
        let mut inflater = match self.inflater.take() {
            Some(inflater) => inflater,
            None => {
                Inflater { content: file.content_from(self.mark.offset)?, ahead: Vec::new(), _permit: permit.clone() }
            }
        };
        let missing = limit.saturating_sub(inflater.ahead.len());
        inflater.ahead.reserve_exact(missing);
        inflater.content.by_ref().take(missing as u64).read_to_end(&mut inflater.ahead)?;
        let got = inflater.ahead.len().min(limit);
        out.extend_from_slice(&inflater.ahead[..got]);
        if Arc::strong_count(&permit.0) <= KEPT_INFLATERS + 1 {
            self.inflater = Some(inflater);
        }
        Ok(got < limit)
    }

    pub fn advance(&mut self, bytes: usize, tail: Digest, reached_end: bool) {
        if bytes > 0 {
            self.mark.offset += bytes as u64;
            self.mark.tail = tail;
        }
        match &mut self.inflater {
            Some(inflater) if !reached_end && bytes <= inflater.ahead.len() => {
                inflater.ahead = inflater.ahead.split_off(bytes);
            }
            _ => self.inflater = None,
        }
        if let Some(file) = self.file.as_ref().filter(|file| file.gzip) {
            if reached_end {
                self.mark.size = self.mark.offset;
                self.mark.finished_gzip = Some(file.trailer());
            } else {
                self.mark.size = self.mark.size.max(self.mark.offset + 1);
            }
        }
    }

    pub fn forget_inflater(&mut self) {
        self.inflater = None;
    }
}
