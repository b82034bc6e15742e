//! The spool's files. Each batch is one gzip file, `NUMBER.gz`, with a line of JSON that has the
//! format's version, and then the request body.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::delivery::batch::{Batch, Destination, write_json};

const VERSION: u32 = 1;
/// A small file takes up a whole block of the disk. Counting that also bounds the number of files.
pub const BLOCK: u64 = 4096;
const MAX_BODY_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    destination: Arc<Destination>,
    events: usize,
    bytes: usize,
}

/// A file's number, and the space that it takes on disk.
#[derive(Clone, Copy)]
pub struct SpoolFile {
    pub number: u64,
    pub bytes: u64,
}

impl SpoolFile {
    pub fn new(number: u64, length: u64) -> Self {
        Self {
            number,
            bytes: length.max(1).next_multiple_of(BLOCK),
        }
    }
}

/// The folder that holds the files.
pub struct Folder(PathBuf);

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.0.display())
    }
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self, file: SpoolFile) -> PathBuf {
        self.0.join(format!("{:012}.gz", file.number))
    }

    /// Returns the files, oldest first.
    pub fn list(&self) -> Vec<SpoolFile> {
        let described = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let number = name.to_str()?.strip_suffix(".gz")?.parse().ok()?;
            Some(SpoolFile::new(number, entry.metadata().ok()?.len()))
        };
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.filter_map(described).collect();
        files.sort_unstable_by_key(|file| file.number);
        files
    }

    pub fn write(&self, file: SpoolFile, packed: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let draft = self.0.join("draft");
        let mut handle = File::create(&draft)?;
        handle.write_all(packed)?;
        handle.sync_data()?;
        fs::rename(draft, self.path(file))?;
        // The new name must reach the disk before the checkpoint that relies on it.
        if cfg!(unix) {
            File::open(&self.0)?.sync_all()
        } else {
            Ok(())
        }
    }

    /// Reads only as much of a file as it takes to learn where its batch goes.
    pub fn destination(&self, file: SpoolFile) -> Option<Arc<Destination>> {
        let (header, _) = open(File::open(self.path(file)).ok()?).ok()?;
        Some(header.destination)
    }

    /// Returns a file's bytes. One that is gone has none, and so counts as damaged.
    pub fn read(&self, file: SpoolFile) -> anyhow::Result<Vec<u8>> {
        let path = self.path(file);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            packed => packed.with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn remove(&self, file: SpoolFile) -> anyhow::Result<()> {
        let path = self.path(file);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("cannot delete {}", path.display())),
        }
    }
}

pub fn encode(batch: &Batch) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    write_json(
        &mut header,
        &Header {
            version: VERSION,
            destination: batch.destination.clone(),
            events: batch.events,
            bytes: batch.bytes,
        },
    );
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    [&header[..], b"\n", &batch.body[..]]
        .into_iter()
        .try_for_each(|part| encoder.write_all(part))?;
    encoder.finish()
}

/// Returns a file's header, and a reader of the body that follows it.
fn open<R: Read>(packed: R) -> anyhow::Result<(Header, impl Read)> {
    let mut reader = BufReader::new(GzDecoder::new(packed).take(MAX_BODY_BYTES));
    let mut line = String::new();
    reader.read_line(&mut line)?;
    let header: Header = serde_json::from_str(&line)?;
    ensure!(
        header.version == VERSION,
        "it is of format {}, from a later release",
        header.version
    );
    Ok((header, reader))
}

/// Reads a batch from the bytes of a spool file.
pub fn decode(packed: &[u8]) -> anyhow::Result<Batch> {
    let (header, mut reader) = open(packed)?;
    let mut body = Vec::new();
    reader.read_to_end(&mut body)?;
    body.shrink_to_fit();
    Ok(Batch {
        destination: header.destination,
        body: body.into(),
        events: header.events,
        bytes: header.bytes,
    })
}
