//! Turns files and archives into log lines. A format is recognized by its first bytes, and logs are
//! streamed, never held whole.

mod event_log;
mod json;
pub(crate) mod text;

use std::cell::Cell;
use std::io::{self, Cursor, Read, Seek};

use flate2::read::MultiGzDecoder;

use crate::evidence::SourceScan;
use crate::signatures::TABLE;
use crate::{Evidence, FACTS_FILE, Facts};

/// One archive may unpack to at most this many bytes.
const MAX_UNPACKED: u64 = 4 << 30;
const MAX_FILES: u64 = 20_000;
/// Archives may nest this deep. A rotated log, inside the log collector's archive, zipped for an
/// issue tracker, is four deep.
const MAX_LAYERS: usize = 5;
/// A zip is read from its end, so one that arrives as a stream is held in memory, up to this size.
const MAX_HELD: u64 = 64 << 20;

/// A file, or a file in an archive, could not be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {name}: {problem}")]
pub struct ReadError {
    name: String,
    problem: io::Error,
}

impl ReadError {
    /// Whether the file is intact, but of a format that is not supported.
    pub fn is_other_format(&self) -> bool {
        self.problem.kind() == io::ErrorKind::Unsupported
    }
}

enum FileFormat {
    Gzip,
    Tar,
    Zip,
    EventLog,
    Text,
    /// An unsupported format, with advice for the user.
    Other(&'static str),
}

impl FileFormat {
    fn of(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            _ if head.starts_with(b"ElfFile\0") => Self::EventLog,
            _ if head.get(257..262) == Some(b"ustar") => Self::Tar,
            _ if head.starts_with(b"LPKSHHRH") => Self::Other(
                "it is a binary journal; export it with `journalctl --file FILE -o json`",
            ),
            [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [0xfd, b'7', b'z', ..]
            | [b'7', b'z', 0xbc, ..]
            | [b'B', b'Z', b'h', _, b'1', ..] => {
                Self::Other("only gzip, tar and zip are unpacked; unpack it first")
            }
            [0x89, b'P', b'N', b'G', ..]
            | [0xff, 0xd8, 0xff, ..]
            | [0x7f, b'E', b'L', b'F', ..]
            | [b'%', b'P', b'D', b'F', ..] => {
                Self::Other("it is a picture, a document or a program, and no log")
            }
            _ => Self::Text,
        }
    }
}

/// Whether a file in a folder or an archive says nothing about a join, judged by its path in there.
pub fn is_skipped(path: &str) -> bool {
    TABLE.skips(path)
}

impl Evidence {
    /// Reads a log in any known format, or an archive of logs. What was read before an error is
    /// kept.
    pub fn read(&mut self, name: &str, mut reader: impl Read) -> Result<(), ReadError> {
        Unpacker::run(self, name, |unpacker| unpacker.any(name, &mut reader, 0))
    }

    /// Works like [`read`](Self::read), and also takes a zip of any size.
    pub fn read_seekable(
        &mut self,
        name: &str,
        mut file: impl Read + Seek,
    ) -> Result<(), ReadError> {
        Unpacker::run(self, name, |unpacker| {
            let (head, ended) = head(&mut file);
            ended?;
            match FileFormat::of(&head) {
                FileFormat::Zip if file.rewind().is_ok() => unpacker.zip(name, file, 0),
                _ => unpacker.any(name, &mut Cursor::new(head).chain(file), 0),
            }
        })
    }
}

/// Walks through nested archives, within the limits on size, depth and number of files.
struct Unpacker<'a> {
    evidence: &'a mut Evidence,
    unpacked: &'a Cell<u64>,
    files: u64,
    /// The first file in an archive that could not be read. The others are read all the same.
    failed: Option<ReadError>,
}

impl Unpacker<'_> {
    fn run(
        evidence: &mut Evidence,
        name: &str,
        work: impl FnOnce(&mut Unpacker) -> io::Result<()>,
    ) -> Result<(), ReadError> {
        let mut unpacker = Unpacker {
            evidence,
            unpacked: &Cell::new(0),
            files: 0,
            failed: None,
        };
        work(&mut unpacker).map_err(|problem| ReadError {
            name: name.to_owned(),
            problem,
        })?;
        unpacker.failed.map_or(Ok(()), Err)
    }

    fn any(&mut self, name: &str, reader: &mut dyn Read, layers: usize) -> io::Result<()> {
        if layers > MAX_LAYERS {
            return Err(io::Error::other(format!(
                "archives are nested more than {MAX_LAYERS} deep"
            )));
        }
        let (head, ended) = head(reader);
        let read = self.known(
            FileFormat::of(&head),
            name,
            &mut Cursor::new(head).chain(reader),
            layers,
        );
        ended.and(read)
    }

    fn known(
        &mut self,
        format: FileFormat,
        name: &str,
        reader: &mut dyn Read,
        layers: usize,
    ) -> io::Result<()> {
        match format {
            FileFormat::Gzip => self.any(
                name,
                &mut CountingReader(MultiGzDecoder::new(reader), self.unpacked),
                layers + 1,
            ),
            FileFormat::Tar => self.tar(name, reader, layers),
            FileFormat::Zip => self.zip(name, Cursor::new(held(reader)?), layers),
            FileFormat::EventLog => {
                event_log::read(&mut SourceScan::new(self.evidence, name), reader)
            }
            FileFormat::Text if name.rsplit(['/', '\\']).next() == Some(FACTS_FILE) => {
                self.evidence
                    .facts
                    .merge(&serde_json::from_slice::<Facts>(&held(reader)?)?);
                Ok(())
            }
            FileFormat::Text => {
                let mut builder = encoding_rs_io::DecodeReaderBytesBuilder::new();
                let mut decoded = builder.utf8_passthru(true).strip_bom(true).build(reader);
                text::read(&mut SourceScan::new(self.evidence, name), &mut decoded)
            }
            FileFormat::Other(advice) => Err(io::Error::new(io::ErrorKind::Unsupported, advice)),
        }
    }

    fn tar(&mut self, name: &str, reader: &mut dyn Read, layers: usize) -> io::Result<()> {
        for entry in tar::Archive::new(reader).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() {
                let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                self.member(name, &path, &mut entry, layers)?;
            }
        }
        Ok(())
    }

    fn zip(&mut self, name: &str, file: impl Read + Seek, layers: usize) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(file)?;
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            if entry.is_file() {
                let path = entry.name()?.replace('\\', "/");
                self.member(
                    name,
                    &path,
                    &mut CountingReader(entry, self.unpacked),
                    layers,
                )?;
            }
        }
        Ok(())
    }

    fn member(
        &mut self,
        archive: &str,
        path: &str,
        reader: &mut dyn Read,
        layers: usize,
    ) -> io::Result<()> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                format!("it holds more than {MAX_FILES} files"),
            ));
        }
        if is_skipped(path) {
            return Ok(());
        }
        let name = format!("{archive}/{}", path.trim_start_matches("./"));
        match self.any(&name, reader, layers + 1) {
            Err(problem) if problem.kind() == io::ErrorKind::QuotaExceeded => return Err(problem),
            Err(problem) if problem.kind() != io::ErrorKind::Unsupported => {
                self.failed.get_or_insert(ReadError { name, problem });
            }
            _ => {}
        }
        Ok(())
    }
}

/// Returns the first bytes that can be read, and the error that ended the read, if any.
fn head(reader: &mut dyn Read) -> (Vec<u8>, io::Result<()>) {
    let mut head = Vec::new();
    let ended = reader.take(512).read_to_end(&mut head);
    (head, ended.map(drop))
}

/// Reads a whole stream into memory, up to [`MAX_HELD`].
fn held(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_HELD + 1).read_to_end(&mut bytes)? as u64 > MAX_HELD {
        return Err(io::Error::other(format!(
            "it is over {} MiB; give it as a file of its own",
            MAX_HELD >> 20
        )));
    }
    Ok(bytes)
}

/// A reader that adds the bytes it reads to a shared total, and fails past [`MAX_UNPACKED`].
struct CountingReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for CountingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.set(self.1.get() + read as u64);
        if self.1.get() > MAX_UNPACKED {
            let message = format!("it unpacks to more than {} GiB", MAX_UNPACKED >> 30);
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
        }
        Ok(read)
    }
}
