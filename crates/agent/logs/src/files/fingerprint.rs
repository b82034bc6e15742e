//! Recognises a log file by its content. It is then the same file after it is renamed, copied or
//! gzipped, and a reused name or inode is never taken for it.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;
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

    fn is_next_in(self, reader: impl Read) -> io::Result<bool> {
        Ok(self.len == 0 || Self::of(&read_up_to(reader, self.len.min(HEAD_BYTES))?) == self)
    }
}

/// What the checkpoint file stores for one generation of a log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileCheckpoint {
    /// The fingerprint of the file's first bytes.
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
    pub handle: Handle,
    pub gzip: bool,
}

impl OpenFile {
    pub fn at(listed: &ListedFile) -> io::Result<Self> {
        Ok(Self {
            handle: Handle::from_file(File::open(&listed.path)?)?,
            gzip: listed.is_gzip(),
        })
    }

    pub fn raw_from(&self, position: SeekFrom) -> io::Result<&File> {
        let mut file = self.handle.as_file();
        file.seek(position)?;
        Ok(file)
    }

    /// Returns a reader of the decompressed content from `offset` on.
    pub fn content_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        if !self.gzip {
            return Ok(Box::new(
                self.raw_from(SeekFrom::Start(offset))?.try_clone()?,
            ));
        }
        let packed = BufReader::new(self.raw_from(SeekFrom::Start(0))?.try_clone()?);
        let mut content = UntilDamage(Some(MultiGzDecoder::new(packed)));
        io::copy(&mut content.by_ref().take(offset), &mut io::sink())?;
        Ok(Box::new(content))
    }

    pub fn stat(&self) -> io::Result<FileStat> {
        Ok(FileStat::from(&self.handle.as_file().metadata()?))
    }

    /// Returns a gzip file's last eight bytes, with its content's checksum in the low half and its
    /// length in the high half.
    pub fn trailer(&self) -> u64 {
        let mut trailer = [0; 8];
        let read = self
            .raw_from(SeekFrom::End(-8))
            .and_then(|mut file| file.read_exact(&mut trailer));
        read.map_or(0, |()| u64::from_le_bytes(trailer))
    }

    pub fn matches_checkpoint(&self, checkpoint: &FileCheckpoint) -> io::Result<bool> {
        if self.gzip && checkpoint.finished_gzip == Some(self.trailer()) {
            return Ok(true);
        }
        Ok(checkpoint.head.is_next_in(self.content_from(0)?)?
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

pub fn read_up_to(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(limit as usize);
    reader.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
