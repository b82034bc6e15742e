//! A node's container logs, written and rotated as by the runtime and the kubelet.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

/// The kubelet keeps this many files of a container, the live one included.
const KEPT_FILES: usize = 5;

/// The log files of a number of containers, which are known by their numbers.
pub struct LogTree {
    root: TempDir,
    /// Each container's live file, and how often it has been rotated.
    logs: Vec<(PathBuf, usize)>,
    pub written: usize,
}

impl LogTree {
    pub fn new(containers: usize) -> anyhow::Result<Self> {
        let root = TempDir::new()?;
        let mut logs = Vec::new();
        let links = root.path().join("var/log/containers");
        fs::create_dir_all(&links)?;
        for number in 0..containers {
            let folder = root
                .path()
                .join(format!("var/log/pods/shop_web-{number}_{number:036}/app"));
            fs::create_dir_all(&folder)?;
            let log = folder.join("0.log");
            File::create(&log)?;
            let link = links.join(format!("web-{number}_shop_app-{number:064}.log"));
            std::os::unix::fs::symlink(&log, link)?;
            logs.push((log, 0));
        }
        Ok(Self {
            root,
            logs,
            written: 0,
        })
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn write(&mut self, container: usize, count: usize) -> anyhow::Result<()> {
        let mut file = File::options().append(true).open(&self.logs[container].0)?;
        file.write_all(lines(self.written, count).as_bytes())?;
        self.written += count;
        Ok(())
    }

    /// Gives every container a rotated and gzipped file.
    pub fn write_gzipped(&mut self, count: usize) -> anyhow::Result<()> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(lines(0, count).as_bytes())?;
        let packed = encoder.finish()?;
        for (log, _) in &self.logs {
            fs::write(rotated(log, 0).with_added_extension("gz"), &packed)?;
            self.written += count;
        }
        Ok(())
    }

    /// Renames the live file, starts a new one, and deletes the oldest.
    pub fn rotate(&mut self, container: usize) -> anyhow::Result<()> {
        let (log, rotations) = &mut self.logs[container];
        *rotations += 1;
        fs::rename(&log, rotated(log, *rotations))?;
        File::create(&log)?;
        if *rotations >= KEPT_FILES {
            fs::remove_file(rotated(log, *rotations + 1 - KEPT_FILES))?;
        }
        Ok(())
    }
}

fn rotated(log: &Path, rotation: usize) -> PathBuf {
    log.with_added_extension(format!("20260101-{rotation:06}"))
}

/// Half of the lines are JSON. They are about 200 bytes long.
fn lines(first: usize, count: usize) -> String {
    let words = "the basket was priced, reserved and handed to the warehouse without any need to \
                 ask the customer again";
    let time = format!("{:.9}", jiff::Timestamp::now());
    let line = |order: usize| {
        if order.is_multiple_of(2) {
            format!(
                r#"{time} stdout F {{"level":"info","order":{order},"msg":"{words}","path":"/v2/checkout","ms":41}}"#
            )
        } else {
            format!(
                r#"{time} stdout F INFO [pool-3] order {order}: {words} "POST /v2/checkout HTTP/1.1" 201"#
            )
        }
    };
    (first..first + count)
        .map(|order| line(order) + "\n")
        .collect()
}
