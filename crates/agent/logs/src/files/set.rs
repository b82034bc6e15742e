//! The generations of one log, followed through rotation and read as one stream of whole lines.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::Context;
use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::source::{Backlog, SourceContext};

use super::fingerprint::{FileCheckpoint, FileStat, ListedFile, OpenFile};
use super::generation::Generation;
use super::listing::{LogFiles, if_missing, rotations_of, unrotated};
use super::pool::{FilePool, GzipTurn};
use super::window::{Advance, ReadWindow, WindowPart};

/// New files are noticed when the live file changes. A periodic scan catches whatever that misses.
const RESCAN_FILE: Duration = Duration::from_secs(30);
const RESCAN_PATTERN: Duration = Duration::from_secs(2);
/// A log that only waits for its turn, and has stopped growing, is looked at this often.
const WAITING_POLL: Duration = Duration::from_secs(1);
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
    pool: FilePool,
    /// The oldest comes first, so their ids rise.
    generations: Vec<Generation>,
    next_id: u64,
    next_scan: Instant,
    /// The last scan changed nothing, so no rename slipped between its listing and its opening.
    settled: bool,
    last_listed: Option<Instant>,
    /// When the files were last looked at, unless a read has been acknowledged since.
    refreshed: Option<Instant>,
    /// The scan that begins the last flush has been made.
    closing: bool,
    gzip_turn: GzipTurn,
    /// The total length of the deleted files with unsent lines, as the checkpoint has it.
    saved_orphan_bytes: u64,
    /// A loss has been counted, and the checkpoint still has the file that was lost.
    unsaved_loss: bool,
}

impl FileSet {
    pub fn new(
        listing: LogFiles,
        charset: Charset,
        checkpoints: Vec<FileCheckpoint>,
        pool: FilePool,
        now: Instant,
    ) -> Self {
        let generations: Vec<_> = (0..)
            .zip(checkpoints)
            .map(|(id, checkpoint)| Generation::new(id, checkpoint, now))
            .collect();
        Self {
            listing,
            charset,
            pool,
            next_id: generations.len() as u64,
            generations,
            next_scan: now,
            settled: false,
            last_listed: None,
            refreshed: None,
            closing: false,
            gzip_turn: GzipTurn::default(),
            saved_orphan_bytes: 0,
            unsaved_loss: false,
        }
    }

    pub fn checkpoints(&self) -> Vec<&FileCheckpoint> {
        self.generations
            .iter()
            .filter(|generation| generation.is_known())
            .map(|generation| &generation.checkpoint)
            .collect()
    }

    /// Says whether the checkpoints should be stored although no offset has moved. A deleted file
    /// goes with the process, and the next one can count its lines as lost only if it knows of them.
    pub fn take_unsaved(&mut self) -> bool {
        let orphan_bytes = self
            .generations
            .iter()
            .filter(|generation| generation.listed.is_none() && generation.is_readable())
            .map(|generation| generation.checkpoint.size)
            .sum();
        let saved = std::mem::replace(&mut self.saved_orphan_bytes, orphan_bytes);
        std::mem::take(&mut self.unsaved_loss) || orphan_bytes != saved
    }

    /// Says whether reading must wait until another log has finished with a gzip reader.
    pub fn waits_for_gzip_reader(&mut self, now: Instant) -> bool {
        let unread_gzip =
            |generation: &Generation| generation.is_gzip() && generation.is_readable();
        if self.gzip_turn.has_stalled(now) || !self.generations.iter().any(unread_gzip) {
            self.gzip_turn = GzipTurn::Unwanted;
            self.generations
                .iter_mut()
                .for_each(Generation::drop_gzip_reader);
        }
        let needed = self.generations.iter().any(Generation::needs_gzip_reader);
        if needed {
            self.gzip_turn.request(&self.pool);
        } else if !self.gzip_turn.is_held() {
            self.gzip_turn = GzipTurn::Unwanted;
        }
        needed && !self.gzip_turn.is_held()
    }

    pub fn is_gone(&self) -> bool {
        self.settled && self.generations.is_empty()
    }

    pub fn backlog(&self) -> Backlog {
        let unread = || {
            self.generations
                .iter()
                .filter(|generation| generation.is_readable())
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
        let now = context.now;
        let starts_closing = context.closing && !std::mem::replace(&mut self.closing, true);
        let mut stale = !self.settled || now >= self.next_scan || starts_closing;
        if !stale
            && self.refreshed.is_some_and(|at| now - at < WAITING_POLL)
            && self.idle_time(now) >= WAITING_POLL
            && self.generations.iter().any(Generation::is_readable)
        {
            return;
        }
        self.refreshed = Some(now);
        let mut live = false;
        for generation in &mut self.generations {
            stale |= !follow(generation, now).unwrap_or(false);
            live |= generation.is_live();
        }
        if stale || !live && matches!(self.listing, LogFiles::File(_)) {
            self.scan_and_report(context);
        }
        self.close_finished(now);
    }

    fn scan_and_report(&mut self, context: &SourceContext) {
        let topic = self.listing.to_string();
        match self.scan(context) {
            Ok(()) => context.status.resolve_problem(&topic),
            Err(error) => context.status.report_problem(
                &topic,
                format_args!("cannot read {topic}; will try again: {error:#}"),
            ),
        }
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
        let listed_files = self.list().context("listing its folder")?;
        let before: Vec<_> = self
            .generations
            .iter_mut()
            .map(|generation| generation.listed.take())
            .collect();
        let places: HashMap<&Path, _> = (before.iter().enumerate())
            .filter_map(|(index, listed)| {
                Some((&*listed.as_ref()?.path, (index, listed.as_ref()?)))
            })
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
            match self.recognise(&listed, places.get(&*listed.path).copied(), now) {
                Ok(true) => {}
                Ok(false) => unknown_files.push(listed),
                Err(error) => note(&listed, error),
            }
        }
        // Only a live file that was already followed can be told from a copy of it.
        let followed: Vec<_> = self.generations.iter().map(Generation::is_live).collect();
        for listed in unknown_files {
            let original = unrotated(&listed.path)
                .filter(|_| listed.rotated)
                .and_then(|(live, _)| Some(places.get(&*live)?.0))
                .filter(|index| followed[*index]);
            self.adopt(&listed, original, now)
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

    fn list(&mut self) -> io::Result<Vec<ListedFile>> {
        let LogFiles::File(live) = &self.listing else {
            return self.listing.list();
        };
        let paths = if_missing(self.pool.folders.namesakes(live, self.last_listed));
        self.last_listed = Some(Instant::now());
        Ok(rotations_of(live, &paths?))
    }

    /// Says whether a listed file already belongs to a generation, and if so notes that. `previous`
    /// is the index of the generation that last had its name, and how it was listed then.
    fn recognise(
        &mut self,
        listed: &ListedFile,
        previous: Option<(usize, &ListedFile)>,
        now: Instant,
    ) -> io::Result<bool> {
        if let Some((index, was)) = previous
            && let closed = &mut self.generations[index]
            && closed.file.is_none()
        {
            if was == listed {
                closed.listed = Some(listed.clone());
                return Ok(true);
            }
            let file = OpenFile::at(listed)?;
            if closed.is_content_of(&file)? {
                closed.attach(listed.clone(), file, now)?;
                closed.hold_or_close(&self.pool);
                return Ok(true);
            }
        }
        let file = OpenFile::at(listed)?;
        let has_it_open = |index: &usize| {
            let own = self.generations[*index].file.as_ref();
            own.is_some_and(|own| own.handle == file.handle)
        };
        let likeliest = previous.map(|(index, _)| index).into_iter();
        let Some(index) = likeliest.chain(0..self.generations.len()).find(has_it_open) else {
            return Ok(false);
        };
        let generation = &mut self.generations[index];
        let intact = generation.refresh(now)?;
        if intact {
            generation.listed = Some(listed.clone());
        }
        Ok(intact)
    }

    /// Matches a file by its content to a generation that has lost its name, or else starts a new
    /// generation. `original` is the index of the generation that the file may be a copy of.
    fn adopt(
        &mut self,
        listed: &ListedFile,
        original: Option<usize>,
        now: Instant,
    ) -> io::Result<()> {
        let file = OpenFile::at(listed)?;
        let mut head = None;
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.listed.is_none() && generation.is_known())
        {
            let head = match &mut head {
                Some(head) => head,
                none => none.insert(file.head_from(0)?),
            };
            if generation.may_begin_with(head) && generation.is_content_of(&file)? {
                generation.attach(listed.clone(), file, now)?;
                generation.hold_or_close(&self.pool);
                return Ok(());
            }
        }
        // logrotate's `copytruncate` makes the copy first. The copy is ignored until the original
        // is truncated, and then takes its place.
        if let Some(index) = original
            && self.generations[index].is_being_copied_to(&file)?
        {
            return Ok(());
        }
        let mut generation = Generation::new(self.next_id, FileCheckpoint::default(), now);
        generation.attach(listed.clone(), file, now)?;
        generation.hold_or_close(&self.pool);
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
                self.unsaved_loss = true;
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
    /// that its last lines survive its deletion, unless it is idle and descriptors are scarce.
    fn close_finished(&mut self, now: Instant) {
        let keep_live =
            matches!(self.listing, LogFiles::File(_)) && !self.pool.descriptors_are_scarce();
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.unread() == 0)
        {
            let idle = now - generation.changed >= LINGER;
            let kept = keep_live && generation.is_live();
            if cfg!(windows) || generation.is_gzip() || idle && !kept {
                generation.close();
            }
        }
    }

    /// Reads up to `limit` bytes. With `may_cut`, a first line that is longer still is cut.
    pub fn window(
        &mut self,
        limit: usize,
        may_cut: bool,
        context: &SourceContext,
    ) -> io::Result<ReadWindow> {
        if let Some(window) = self.read_window(limit, may_cut, context)? {
            return Ok(window);
        }
        self.scan_and_report(context);
        self.read_window(limit, may_cut, context)?
            .ok_or_else(|| io::Error::other("its files are being rotated"))
    }

    /// Returns `None` if a closed file has moved since the last scan.
    fn read_window(
        &mut self,
        limit: usize,
        may_cut: bool,
        context: &SourceContext,
    ) -> io::Result<Option<ReadWindow>> {
        let mut window = ReadWindow::default();
        for generation in self
            .generations
            .iter_mut()
            .filter(|generation| generation.is_readable())
        {
            if !generation.reopen()? {
                return Ok(None);
            }
            let start = window.bytes.len();
            let keep_reader = start == 0 && self.gzip_turn.is_held();
            let ended =
                generation.read(limit.saturating_sub(start), &mut window.bytes, keep_reader);
            // This check comes after the read, so that a truncation during the read cannot pass off
            // new lines as old ones.
            let intact = generation.verify();
            generation.hold_or_close(&self.pool);
            let ended = ended?;
            if !intact? {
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
        Ok(Some(window))
    }

    pub fn advance(&mut self, advances: &[Advance]) {
        self.gzip_turn.note_progress();
        self.refreshed = None;
        for advance in advances {
            let found = (self.generations)
                .binary_search_by_key(&advance.generation, |generation| generation.id);
            if let Ok(index) = found {
                self.generations[index].advance(advance.bytes, advance.tail, advance.reached_end);
            }
        }
    }
}

/// Follows a generation's growth. Returns false if its name may no longer lead to it.
fn follow(generation: &mut Generation, now: Instant) -> io::Result<bool> {
    let Some(listed) = &generation.listed else {
        return generation.refresh(now).map(|_| false);
    };
    let finished = generation.file.is_none() && generation.unread() == 0;
    if listed.rotated && finished && now - generation.changed >= LINGER {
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
    if generation.file.is_none() {
        return Ok(false);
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

#[cfg(test)]
mod tests;
