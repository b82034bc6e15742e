//! Tests of logs that must share descriptors and gzip readers.

use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use joiner_agent_base::status::AgentStatus;

use super::*;

/// One log, the clock by which it is read, and what has been read of it.
struct Reader {
    set: FileSet,
    now: Instant,
    status: AgentStatus,
    read: Vec<u8>,
}

impl Reader {
    fn new(live: &Path, pool: &FilePool) -> Self {
        let now = Instant::now();
        let listing = LogFiles::File(live.to_owned());
        Self {
            set: FileSet::new(listing, Charset::default(), Vec::new(), pool.clone(), now),
            now,
            status: AgentStatus::default(),
            read: Vec::new(),
        }
    }

    /// Returns whether the log may be read.
    fn poll(&mut self) -> bool {
        self.now += Duration::from_millis(250);
        self.set.refresh(&SourceContext {
            now: self.now,
            closing: false,
            status: &self.status,
        });
        !self.set.waits_for_gzip_reader(self.now)
    }

    fn read(&mut self, limit: usize) {
        let context = SourceContext {
            now: self.now,
            closing: false,
            status: &self.status,
        };
        let window = self.set.window(limit, false, &context).unwrap();
        self.set.advance(&window.advances(window.bytes.len()));
        self.read.extend(window.bytes);
    }

    fn is_behind(&self) -> bool {
        self.set.backlog().bytes > 0
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn append(path: &Path, bytes: &[u8]) {
    let file = fs::File::options().create(true).append(true).open(path);
    file.unwrap().write_all(bytes).unwrap();
}

#[test]
fn a_log_with_no_descriptor_to_keep_is_read_once_and_in_order_through_rotation() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let live = folder.path().join("0.log");
        let mut reader = Reader::new(&live, &FilePool::with_descriptors(0));
        let mut written = Vec::new();
        let mut plain: Vec<PathBuf> = Vec::new();
        for step in 0..150 {
            let rotated = live.with_added_extension(format!("20260101-{step:06}"));
            match random.u8(..10) {
                0 if live.exists() => fs::rename(&live, plain.push_mut(rotated)).unwrap(),
                1 if !plain.is_empty() => {
                    let oldest = plain.remove(0);
                    let packed = gzip(&fs::read(&oldest).unwrap());
                    fs::write(oldest.with_added_extension("gz"), packed).unwrap();
                    fs::remove_file(oldest).unwrap();
                }
                2..4 => _ = reader.poll(),
                4..6 => reader.read(300),
                _ => {
                    let line = format!("{step} {}\n", "x".repeat(random.usize(..200)));
                    append(&live, line.as_bytes());
                    written.extend(line.bytes());
                }
            }
            assert!(reader.set.generations.iter().all(|it| it.file.is_none()));
        }
        for _ in 0..200 {
            reader.poll();
            reader.read(300);
        }
        assert_eq!(
            String::from_utf8(reader.read),
            String::from_utf8(written),
            "seed {seed}"
        );
        assert_eq!(reader.status.lost_bytes.get(), 0, "seed {seed}");
    }
}

#[cfg(unix)]
#[test]
fn an_idle_log_gives_its_descriptor_to_a_busy_one() {
    let folder = tempfile::tempdir().unwrap();
    let pool = FilePool::with_descriptors(1);
    let paths = ["idle.log", "busy.log"].map(|name| folder.path().join(name));
    paths.iter().for_each(|path| append(path, b"first\n"));
    let [mut idle, mut busy] = paths.each_ref().map(|path| Reader::new(path, &pool));
    for _ in 0..100 {
        for reader in [&mut idle, &mut busy] {
            reader.poll();
            reader.read(100);
        }
        append(&paths[1], b"more\n");
    }
    fs::remove_file(&paths[1]).unwrap();
    busy.poll();
    busy.read(100);
    assert_eq!(busy.read, [b"first\n", &*b"more\n".repeat(100)].concat());
}

/// Returns twelve logs, each with this content in a gzipped file, of which 600 KiB have been read.
fn gzipped_logs(folder: &Path, content: &[u8]) -> Vec<Reader> {
    let pool = FilePool::default();
    let packed = gzip(content);
    let start = |number| {
        let live = folder.join(format!("{number}.log"));
        fs::write(live.with_added_extension("1.gz"), &packed).unwrap();
        let mut reader = Reader::new(&live, &pool);
        assert!(reader.poll());
        reader.read(600 << 10);
        reader
    };
    (0..12).map(start).collect()
}

fn long_lines() -> Vec<u8> {
    let line = |number| format!("{number} {}\n", "x".repeat(2000)).into_bytes();
    (0..500).flat_map(line).collect()
}

#[test]
fn a_gzipped_backlog_is_not_read_again_from_its_top_however_many_there_are() {
    let folder = tempfile::tempdir().unwrap();
    let content = long_lines();
    let mut readers = gzipped_logs(folder.path(), &content);
    let mut waited = false;
    while readers.iter().any(Reader::is_behind) {
        for (number, reader) in readers.iter_mut().enumerate() {
            if !reader.poll() {
                waited = true;
                continue;
            }
            reader.read(100 << 10);
            // Whoever starts again from the top now finds no gzip file.
            let path = folder.path().join(format!("{number}.log.1.gz"));
            let mut file = fs::File::options().write(true).open(path).unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            if reader.is_behind() {
                file.write_all(b"spoilt").unwrap();
                file.set_modified(modified).unwrap();
            }
        }
    }
    assert!(waited && readers.iter().all(|reader| reader.read == content));
}

#[test]
fn a_log_that_gets_no_further_passes_its_gzip_reader_on() {
    let folder = tempfile::tempdir().unwrap();
    let mut readers = gzipped_logs(folder.path(), &long_lines());
    let mut last_may_read = || readers.iter_mut().fold(false, |_, reader| reader.poll());
    assert!(!last_may_read());
    assert!((0..30).any(|_| last_may_read()));
}
