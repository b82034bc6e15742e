//! Recognises a log file by its content. It is then the same file after it is renamed, copied or
//! gzipped, and a reused name or inode is never taken for it.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use flate2::bufread::MultiGzDecoder;
use same_file::Handle;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub const HEAD_BYTES: u64 = 1024;
const TAIL_BYTES: usize = 256;

/// The length and hash of a short stretch of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub len: u64,
    hash: u64,
}

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            len: bytes.len() as u64,
            hash: xxh3_64(bytes),
        }
    }

    pub fn of_tail(bytes: &[u8]) -> Self {
        Self::of(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..])
    }

    pub fn begins(self, bytes: &[u8]) -> bool {
        bytes
            .get(..self.len as usize)
            .is_some_and(|start| Self::of(start) == self)
    }

    fn is_next_in(self, reader: impl Read) -> io::Result<bool> {
        Ok(self.len == 0 || Self::of(&read_up_to(reader, self.len.min(HEAD_BYTES))?) == self)
    }
}

/// What the checkpoint file stores for one generation of a log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileCheckpoint {
    /// The length of the NULs before the content. A writer without `O_APPEND` leaves such a hole
    /// when its file is truncated.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub hole: u64,
    /// The fingerprint of the first bytes after the hole.
    pub head: Fingerprint,
    /// The fingerprint of the bytes just before `offset`. It tells apart generations that begin
    /// with the same banner.
    pub tail: Fingerprint,
    /// Everything before this offset has been acknowledged.
    pub offset: u64,
    /// The file's length when it was last seen.
    pub size: u64,
    /// The trailer of a gzip file that has been read to its end. With it, the file is recognised
    /// without being decompressed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_gzip: Option<u64>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// A file's length and modification time, which show cheaply whether it has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FileStat {
    pub len: u64,
    pub modified: Option<SystemTime>,
}

impl From<&Metadata> for FileStat {
    fn from(metadata: &Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }
}

/// A file as the listing of its folder shows it.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedFile {
    pub path: PathBuf,
    pub stat: FileStat,
    pub rotated: bool,
}

impl ListedFile {
    pub fn is_gzip(&self) -> bool {
        self.path
            .extension()
            .is_some_and(|extension| extension == "gz")
    }
}

/// An open log file. On Windows the standard library lets others write, rename and delete it
/// meanwhile.
pub struct OpenFile {
    pub handle: Arc<Handle>,
    pub gzip: bool,
}

impl OpenFile {
    pub fn at(listed: &ListedFile) -> io::Result<Self> {
        Ok(Self {
            handle: Arc::new(Handle::from_file(File::open(&listed.path)?)?),
            gzip: listed.is_gzip(),
        })
    }

    fn raw_from(&self, offset: u64) -> ReaderAt {
        ReaderAt {
            handle: self.handle.clone(),
            offset,
        }
    }

    /// Returns a reader of the decompressed content from `offset` on.
    pub fn content_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        if !self.gzip {
            return Ok(Box::new(self.raw_from(offset)));
        }
        let packed = BufReader::new(self.raw_from(0));
        let mut content = UntilDamage(Some(MultiGzDecoder::new(packed)));
        io::copy(&mut content.by_ref().take(offset), &mut io::sink())?;
        Ok(Box::new(content))
    }

    pub fn head_from(&self, offset: u64) -> io::Result<Vec<u8>> {
        read_up_to(self.content_from(offset)?, HEAD_BYTES)
    }

    /// Returns the length of the NULs with which the content begins. If anything follows them, the
    /// length is even, since a character of UTF-16 may begin with a NUL.
    pub fn hole(&self) -> io::Result<u64> {
        let mut hole = self.unallocated_bytes();
        let mut content = BufReader::new(self.content_from(hole)?);
        loop {
            let bytes = content.fill_buf()?;
            if let Some(nuls) = bytes.iter().position(|byte| *byte != 0) {
                return Ok((hole + nuls as u64) & !1);
            }
            let nuls = bytes.len();
            if nuls == 0 {
                return Ok(hole);
            }
            hole += nuls as u64;
            content.consume(nuls);
        }
    }

    /// Returns how much of the file's start takes no space on disk. A hole grows with each
    /// truncation, so reading through it could take minutes.
    fn unallocated_bytes(&self) -> u64 {
        #[cfg(target_os = "linux")]
        if !self.gzip {
            use nix::unistd::{Whence, lseek};
            return lseek(self.handle.as_file(), 0, Whence::SeekData)
                .map_or(0, |offset| offset as u64);
        }
        0
    }

    pub fn stat(&self) -> io::Result<FileStat> {
        Ok(FileStat::from(&self.handle.as_file().metadata()?))
    }

    /// Returns a gzip file's last eight bytes, with its content's checksum in the low half and its
    /// length in the high half.
    pub fn trailer(&self) -> u64 {
        let mut trailer = [0; 8];
        let read = self.stat().and_then(|stat| {
            self.raw_from(stat.len.saturating_sub(8))
                .read_exact(&mut trailer)
        });
        read.map_or(0, |()| u64::from_le_bytes(trailer))
    }

    pub fn matches_checkpoint(&self, checkpoint: &FileCheckpoint) -> io::Result<bool> {
        if self.gzip && checkpoint.finished_gzip == Some(self.trailer()) {
            return Ok(true);
        }
        Ok(checkpoint
            .head
            .is_next_in(self.content_from(checkpoint.hole)?)?
            && checkpoint.tail.is_next_in(
                self.content_from(checkpoint.offset.saturating_sub(checkpoint.tail.len))?,
            )?)
    }

    /// Says whether this file is, so far, a copy of `original`.
    pub fn copies(&self, original: &Self) -> io::Result<bool> {
        if self.gzip || original.gzip {
            return Ok(false);
        }
        let len = self.stat()?.len;
        for offset in [0, len.saturating_sub(HEAD_BYTES)] {
            let sample = Fingerprint::of(&read_up_to(
                self.content_from(offset)?,
                HEAD_BYTES.min(len),
            )?);
            if !sample.is_next_in(original.content_from(offset)?)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Reads a file from a position of its own, so that readers of one file need no descriptor each.
struct ReaderAt {
    handle: Arc<Handle>,
    offset: u64,
}

impl Read for ReaderAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let file = self.handle.as_file();
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::read_at(file, buffer, self.offset)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_read(file, buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// Ends a damaged gzip file at the damage, so that what precedes it is still shipped.
struct UntilDamage<R>(Option<R>);

impl<R: Read> Read for UntilDamage<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.as_mut().map_or(Ok(0), |reader| reader.read(buffer)) {
            Err(error) if error.raw_os_error().is_none() => {
                tracing::warn!(
                    "a gzipped log is damaged; what follows the damage is lost: {error}"
                );
                self.0 = None;
                Ok(0)
            }
            outcome => outcome,
        }
    }
}

fn read_up_to(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    append_up_to(reader, limit as usize, &mut bytes)?;
    Ok(bytes)
}

/// Appends `limit` bytes, or all that are left. Unlike `read_to_end`, it asks for them all at once.
pub fn append_up_to(mut reader: impl Read, limit: usize, out: &mut Vec<u8>) -> io::Result<()> {
    let mut filled = out.len();
    out.resize(filled + limit, 0);
    let mut outcome = Ok(());
    while filled < out.len() && outcome.is_ok() {
        match reader.read(&mut out[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => outcome = Err(error),
        }
    }
    out.truncate(filled);
    outcome
}
