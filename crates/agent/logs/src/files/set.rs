//! The generations of one log, followed through rotation and read as one stream of whole lines.

use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::Context;
use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::source::{Backlog, SourceContext};

use super::fingerprint::{FileCheckpoint, FileStat, ListedFile, OpenFile};
use super::generation::Generation;
use super::listing::{LogFiles, if_missing};
use super::pool::FilePool;
use super::window::{Advance, ReadWindow, WindowPart};

/// New files are noticed when the live file changes. A periodic scan catches whatever that misses.
const RESCAN_FILE: Duration = Duration::from_secs(30);
const RESCAN_PATTERN: Duration = Duration::from_secs(2);
/// A renamed or deleted file is kept open this long, because its writer goes on with it until told
/// to reopen.
const LINGER: Duration = Duration::from_secs(15);
/// After this long the end of a file that is no longer live counts as the end of a line.
const ROTATED_LINE_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSING_LINE_TIMEOUT: Duration = Duration::from_secs(1);
/// The rest of an unfinished line in a live file is waited for this long.
pub const LINE_TIMEOUT: Duration = Duration::from_secs(15);
/// The kubelet keeps five files by default, so with this many unread the oldest will soon be
/// deleted.
const FILES_AT_RISK: usize = 4;

/// All generations of one log.
pub struct FileSet {
    listing: LogFiles,
    charset: Charset,
    /// The oldest comes first.
    generations: Vec<Generation>,
    next_id: u64,
    next_scan: Instant,
    /// The last scan changed nothing, so no rename slipped between its listing and its opening.
    settled: bool,
}

impl FileSet {
    pub fn new(
        listing: LogFiles,
        charset: Charset,
        checkpoints: Vec<FileCheckpoint>,
        now: Instant,
    ) -> Self {
        let generations: Vec<_> = (0..)
            .zip(checkpoints)
            .map(|(id, checkpoint)| Generation::new(id, checkpoint, now))
            .collect();
        Self {
            listing,
            charset,
            next_id: generations.len() as u64,
            generations,
            next_scan: now,
            settled: false,
        }
    }

    pub fn checkpoints(&self) -> Vec<&FileCheckpoint> {
        self.generations
            .iter()
            .filter(|generation| generation.is_known())
            .map(|generation| &generation.checkpoint)
            .collect()
    }

    pub fn is_gone(&self) -> bool {
        self.settled && self.generations.is_empty()
    }

    pub fn backlog(&self) -> Backlog {
        let unread = || {
            self.generations
                .iter()
                .filter(|generation| generation.file.is_some() && generation.unread() > 0)
        };
        let orphaned_bytes = unread()
            .filter(|generation| generation.listed.is_none())
            .map(Generation::unread)
            .sum();
        let at_risk = orphaned_bytes > 0 || unread().count() >= FILES_AT_RISK;
        Backlog {
            bytes: unread().map(Generation::unread).sum(),
            orphaned_bytes,
            at_risk,
            ..Default::default()
        }
    }

    /// Returns for how long nothing has been written.
    pub fn idle_time(&self, now: Instant) -> Duration {
        self.generations
            .iter()
            .map(|generation| now - generation.changed)
            .min()
            .unwrap_or_default()
    }

    /// Notices growth, rotation, truncation and deletion. While nothing changes it costs one
    /// `stat`.
    pub fn refresh(&mut self, context: &SourceContext) {
        let mut stale = !self.settled || context.now >= self.next_scan || context.closing;
        let mut live = false;
        for generation in &mut self.generations {
            stale |= !follow(generation, context.now).unwrap_or(false);
            live |= generation
                .listed
                .as_ref()
                .is_some_and(|listed| !listed.rotated);
        }
        if stale || !live && matches!(self.listing, LogFiles::File(_)) {
            let topic = self.listing.to_string();
            match self.scan(context) {
                Ok(()) => context.status.resolve_problem(&topic),
                Err(error) => context.status.report_problem(
                    &topic,
                    format_args!("cannot read {topic}; will try again: {error:#}"),
                ),
            }
        }
        self.close_finished(context.now);
    }

    /// Lists the log's files and matches each to a generation. A file that cannot be opened does
    /// not hold back the others.
    fn scan(&mut self, context: &SourceContext) -> anyhow::Result<()> {
        let now = context.now;
        self.settled = false;
        self.next_scan = now
            + if matches!(self.listing, LogFiles::File(_)) {
                RESCAN_FILE
            } else {
                RESCAN_PATTERN
            };
        let listed_files = self.listing.list().context("listing its folder")?;
        let before: Vec<_> = self
            .generations
            .iter_mut()
            .map(|generation| generation.listed.take())
            .collect();
        let mut unknown_files = Vec::new();
        let mut failure = Ok(());
        let mut raced = false;
        let mut note = |listed: &ListedFile, error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => raced = true,
            _ => {
                failure = Err(anyhow::Error::from(error).context(listed.path.display().to_string()))
            }
        };
        for listed in listed_files {
            match self.recognise(&listed, &before, now) {
                Ok(unknown) => unknown_files.extend(unknown.map(|file| (listed, file))),
                Err(error) => note(&listed, error),
            }
        }
        let followed: Vec<_> = self
            .generations
            .iter()
            .filter(|generation| generation.listed.is_some())
            .map(|s| s.id)
            .collect();
        for (listed, file) in unknown_files {
            self.adopt(&listed, file, &followed, now)
                .unwrap_or_else(|error| note(&listed, error));
        }
        let path = |listed: &Option<ListedFile>| listed.as_ref().map(|listed| listed.path.clone());
        let unchanged = self
            .generations
            .iter()
            .map(|generation| path(&generation.listed))
            .eq(before.iter().map(path));
        self.settled = unchanged && !raced && failure.is_ok();
        if self.settled {
            self.remove_gone(context);
        }
        failure
    }

    /// If a listed file already belongs to a generation, notes that. Otherwise returns the file,
    /// opened.
    fn recognise(
        &mut self,
        listed: &ListedFile,
        before: &[Option<ListedFile>],
        now: Instant,
    ) -> io::Result<Option<OpenFile>> {
        let mut known = self.generations.iter_mut().zip(before);
        if let Some((closed, _)) = known
            .find(|(generation, was)| generation.file.is_none() && was.as_ref() == Some(listed))
        {
            closed.listed = Some(listed.clone());
            return Ok(None);
        }
        let file = OpenFile::at(listed)?;
        let same = |generation: &&mut Generation| {
            generation
                .file
                .as_ref()
                .is_some_and(|own| own.handle == file.handle)
        };
        if let Some(generation) = self.generations.iter_mut().find(same)
            && generation.refresh(now)?
        {
            generation.listed = Some(listed.clone());
            return Ok(None);
        }
        Ok(Some(file))
    }

    /// Matches a file by its content to a generation that has lost its name, or else starts a new
    /// generation.
    fn adopt(
        &mut self,
        listed: &ListedFile,
        file: OpenFile,
        followed: &[u64],
        now: Instant,
    ) -> io::Result<()> {
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.listed.is_none())
        {
            if generation.is_content_of(&file)? {
                return generation.attach(listed.clone(), file, now);
            }
        }
        // logrotate's `copytruncate` makes the copy first. The copy is ignored until the original
        // is truncated, and then takes its place.
        let live = |generation: &&Generation| {
            followed.contains(&generation.id)
                && generation.listed.as_ref().is_some_and(|p| !p.rotated)
        };
        for original in self.generations.iter().filter(live) {
            if listed.rotated && original.is_being_copied_to(&file)? {
                return Ok(());
            }
        }
        let mut generation = Generation::new(self.next_id, FileCheckpoint::default(), now);
        generation.attach(listed.clone(), file, now)?;
        self.next_id += 1;
        self.generations.push(generation);
        Ok(())
    }

    /// Forgets the generations that can no longer be read, and counts their unsent bytes as lost.
    fn remove_gone(&mut self, context: &SourceContext) {
        self.generations.retain(|generation| {
            // On Windows an open file would keep the kubelet from removing its folder.
            let lingers = cfg!(unix) && context.now - generation.changed < LINGER;
            let needed = generation.listed.is_some()
                || generation.file.is_some() && (generation.unread() > 0 || lingers);
            if !needed && generation.unread() > 0 {
                context.status.lost_bytes.inc_by(generation.unread());
                let bytes = generation.unread();
                let log = &self.listing;
                tracing::error!(
                    "dropped up to {bytes} bytes of {log}: they were truncated or deleted before \
                     being sent"
                );
            }
            needed
        });
    }

    /// Closes the files that have been shipped to their end. On Linux a live file stays open, so
    /// that its last lines survive its deletion.
    fn close_finished(&mut self, now: Instant) {
        let single = matches!(self.listing, LogFiles::File(_));
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.unread() == 0)
        {
            let live = single
                && generation
                    .listed
                    .as_ref()
                    .is_some_and(|listed| !listed.rotated);
            if cfg!(windows) || generation.is_gzip() || !live && now - generation.changed >= LINGER
            {
                generation.file = None;
            }
        }
    }

    /// Reads up to `limit` bytes. With `may_cut`, a first line that is longer still is cut.
    pub fn window(
        &mut self,
        limit: usize,
        may_cut: bool,
        permit: &FilePool,
        context: &SourceContext,
    ) -> io::Result<ReadWindow> {
        let mut window = ReadWindow::default();
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.file.is_some() && generation.unread() > 0)
        {
            let start = window.bytes.len();
            let ended = generation.read(limit.saturating_sub(start), &mut window.bytes, permit)?;
            // This check comes after the read, so that a truncation during the read cannot pass off
            // new lines as old ones.
            if !generation.verify()? {
                window.bytes.truncate(start);
                self.settled = false;
                continue;
            }
            let read = &window.bytes[start..];
            let whole = self
                .charset
                .newlines(read)
                .next_back()
                .map_or(0, |at| at + self.charset.newline().len());
            window.cut = may_cut && !ended && start == 0 && whole == 0;
            let len = if ended && is_complete(generation, context) {
                read.len()
            } else if window.cut {
                self.charset.last_boundary(read)
            } else {
                whole
            };
            // A plain file may grow, and be gzipped, before this read is acknowledged.
            let reaches_end = generation.is_gzip() && ended && len == read.len();
            window.parts.push(WindowPart {
                generation: generation.id,
                offset: generation.checkpoint.offset,
                start,
                len,
                reaches_end,
            });
            window.bytes.truncate(start + len);
            if len > whole {
                self.charset.end_line(&mut window.bytes);
            }
            if !ended {
                window.more = true;
                break;
            }
        }
        Ok(window)
    }

    pub fn advance(&mut self, advances: &[Advance]) {
        for advance in advances {
            if let Some(generation) = self
                .generations
                .iter_mut()
                .find(|generation| generation.id == advance.generation)
            {
                generation.advance(advance.bytes, advance.tail, advance.reached_end);
            }
        }
    }

    pub fn drop_gzip_readers(&mut self) {
        self.generations
            .iter_mut()
            .for_each(Generation::drop_gzip_reader);
    }
}

/// Follows a generation's growth. Returns false if its name may no longer lead to it.
fn follow(generation: &mut Generation, now: Instant) -> io::Result<bool> {
    let Some(listed) = &generation.listed else {
        return generation.refresh(now).map(|_| false);
    };
    if listed.rotated && generation.file.is_none() && now - generation.changed >= LINGER {
        return Ok(true);
    }
    let Some(metadata) = if_missing(fs::metadata(&listed.path).map(Some))? else {
        return generation.refresh(now).map(|_| false);
    };
    // Windows may go on listing a deleted file while it is open here. Only opening it again shows
    // that it has gone.
    if FileStat::from(&metadata) == listed.stat && (cfg!(unix) || generation.file.is_none()) {
        return Ok(true);
    }
    let listed = ListedFile {
        stat: FileStat::from(&metadata),
        ..listed.clone()
    };
    let named = OpenFile::at(&listed)?;
    let same = generation.refresh(now)?
        && generation
            .file
            .as_ref()
            .is_some_and(|own| own.handle == named.handle);
    if same {
        generation.listed = Some(listed);
    }
    Ok(same)
}

/// Says whether nothing more will be added to the generation's last line.
fn is_complete(generation: &Generation, context: &SourceContext) -> bool {
    let timeout = match &generation.listed {
        _ if generation.is_gzip() => Duration::ZERO,
        None if context.closing => Duration::ZERO,
        _ if context.closing => CLOSING_LINE_TIMEOUT,
        Some(listed) if !listed.rotated => LINE_TIMEOUT,
        _ => ROTATED_LINE_TIMEOUT,
    };
    context.now - generation.changed >= timeout
}
