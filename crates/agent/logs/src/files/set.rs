//! The generations of one log, followed through rotation and read as one stream of whole lines.

use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::Context;
use joiner_agent_base::config::charset::Charset;
use joiner_agent_base::delivery::source::{Backlog, SourceContext};

use super::listing::{Listing, if_missing};
use super::segment::{Digest, InflaterPermit, Mark, Opened, Place, Segment, Stamp};

/// New names are noticed when the live file changes; this catches whatever that misses.
const RESCAN_FILE: Duration = Duration::from_secs(30);
const RESCAN_PATTERN: Duration = Duration::from_secs(2);
/// A writer goes on with a renamed or deleted file until it is told to reopen.
const LINGER: Duration = Duration::from_secs(15);
/// After this long the end of a file that is no longer live counts as the end of a line.
const ROTATED_PATIENCE: Duration = Duration::from_secs(2);
const CLOSING_PATIENCE: Duration = Duration::from_secs(1);
/// How long the rest of a line is waited for.
pub const LINE_PATIENCE: Duration = Duration::from_secs(15);
/// The kubelet keeps five files by default.
const FILES_AT_RISK: usize = 4;

pub struct FileSet {
    listing: Listing,
    charset: Charset,
    /// Oldest first.
    segments: Vec<Segment>,
    next_id: u64,
    next_scan: Instant,
    /// The last scan changed nothing, so no rename slipped between its listing and its opening.
    settled: bool,
}

/// Unacknowledged lines, from as many generations as fit.
#[derive(Default)]
pub struct Window {
    pub bytes: Vec<u8>,
    /// The limit was reached before the end of the log.
    pub more: bool,
    /// It is a single line that was cut at the limit.
    pub cut: bool,
    parts: Vec<Part>,
}

/// A segment and an offset in it.
pub type Origin = Option<(u64, u64)>;

struct Part {
    segment: u64,
    offset: u64,
    start: usize,
    len: usize,
    reaches_end: bool,
}

/// How far one segment moves once a parcel is acknowledged.
pub struct Advance {
    segment: u64,
    pub bytes: usize,
    tail: Digest,
    reached_end: bool,
}

impl Advance {
    pub fn moves(&self) -> bool {
        self.bytes > 0 || self.reached_end
    }
}

impl Window {
    /// Where the byte at `index` came from, if it was read.
    pub fn origin(&self, index: usize) -> Origin {
        let part = self.parts.iter().find(|part| (part.start..part.start + part.len).contains(&index))?;
        Some((part.segment, part.offset + (index - part.start) as u64))
    }

    pub fn advances(&self, consumed: usize) -> Vec<Advance> {
        let advance = |part: &Part| {
            let bytes = consumed.saturating_sub(part.start).min(part.len);
            let tail = Digest::of_tail(&self.bytes[part.start..part.start + bytes]);
            Advance { segment: part.segment, bytes, tail, reached_end: part.reaches_end && bytes == part.len }
        };
        self.parts.iter().map(advance).collect()
    }
}

impl FileSet {
    pub fn new(listing: Listing, charset: Charset, marks: Vec<Mark>, now: Instant) -> Self {
        let segments: Vec<_> = (0..).zip(marks).map(|(id, mark)| Segment::new(id, mark, now)).collect();
        Self { listing, charset, next_id: segments.len() as u64, segments, next_scan: now, settled: false }
    }

    pub fn marks(&self) -> Vec<&Mark> {
        self.segments.iter().filter(|segment| segment.is_known()).map(|segment| &segment.mark).collect()
    }

    pub fn is_gone(&self) -> bool {
        self.settled && self.segments.is_empty()
    }

    pub fn backlog(&self) -> Backlog {
        let unread = || self.segments.iter().filter(|segment| segment.file.is_some() && segment.unread() > 0);
        let orphaned_bytes = unread().filter(|segment| segment.place.is_none()).map(Segment::unread).sum();
        let at_risk = orphaned_bytes > 0 || unread().count() >= FILES_AT_RISK;
        Backlog { bytes: unread().map(Segment::unread).sum(), orphaned_bytes, at_risk, ..Default::default() }
    }

    /// How long nothing has been written.
    pub fn quiet(&self, now: Instant) -> Duration {
        self.segments.iter().map(|segment| now - segment.changed).min().unwrap_or_default()
    }

    /// Notices growth, rotation, truncation and deletion. While nothing changes it costs one `stat`.
    pub fn refresh(&mut self, context: &SourceContext) {
        let mut stale = !self.settled || context.now >= self.next_scan || context.closing;
        let mut live = false;
        for segment in &mut self.segments {
            stale |= !follow(segment, context.now).unwrap_or(false);
            live |= segment.place.as_ref().is_some_and(|place| !place.rotated);
        }
        if stale || !live && matches!(self.listing, Listing::File(_)) {
            let topic = self.listing.to_string();
            match self.scan(context) {
                Ok(()) => context.status.resolve_problem(&topic),
                Err(error) => context
                    .status
                    .report_problem(&topic, format_args!("cannot read {topic}; will try again: {error:#}")),
            }
        }
        self.close_finished(context.now);
    }

    /// One file that cannot be opened does not hold back the others.
    fn scan(&mut self, context: &SourceContext) -> anyhow::Result<()> {
        let now = context.now;
        self.settled = false;
        self.next_scan = now + if matches!(self.listing, Listing::File(_)) { RESCAN_FILE } else { RESCAN_PATTERN };
        let places = self.listing.list().context("listing its folder")?;
        let before: Vec<_> = self.segments.iter_mut().map(|segment| segment.place.take()).collect();
        let mut strangers = Vec::new();
        let mut failure = Ok(());
        let mut raced = false;
        let mut note = |place: &Place, error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => raced = true,
            _ => failure = Err(anyhow::Error::from(error).context(place.path.display().to_string())),
        };
        for place in places {
            match self.recognise(&place, &before, now) {
                Ok(stranger) => strangers.extend(stranger.map(|file| (place, file))),
                Err(error) => note(&place, error),
            }
        }
        let followed: Vec<_> = self.segments.iter().filter(|segment| segment.place.is_some()).map(|s| s.id).collect();
        for (place, file) in strangers {
            self.adopt(&place, file, &followed, now).unwrap_or_else(|error| note(&place, error));
        }
        let path = |place: &Option<Place>| place.as_ref().map(|place| place.path.clone());
        let unchanged = self.segments.iter().map(|segment| path(&segment.place)).eq(before.iter().map(path));
        self.settled = unchanged && !raced && failure.is_ok();
        if self.settled {
            self.retire(context);
        }
        failure
    }

    /// Gives `place` back to the segment that it already belongs to, or else returns its file.
    fn recognise(&mut self, place: &Place, before: &[Option<Place>], now: Instant) -> io::Result<Option<Opened>> {
        let mut known = self.segments.iter_mut().zip(before);
        if let Some((closed, _)) = known.find(|(segment, was)| segment.file.is_none() && was.as_ref() == Some(place)) {
            closed.place = Some(place.clone());
            return Ok(None);
        }
        let file = Opened::at(place)?;
        let same = |segment: &&mut Segment| segment.file.as_ref().is_some_and(|own| own.handle == file.handle);
        if let Some(segment) = self.segments.iter_mut().find(same)
            && segment.refresh(now)?
        {
            segment.place = Some(place.clone());
            return Ok(None);
        }
        Ok(Some(file))
    }

    /// Matches a file by content to a segment that has lost its name, or starts a new segment.
    fn adopt(&mut self, place: &Place, file: Opened, followed: &[u64], now: Instant) -> io::Result<()> {
        for segment in self.segments.iter_mut().filter(|segment| segment.place.is_none()) {
            if segment.is_content_of(&file)? {
                return segment.attach(place.clone(), file, now);
            }
        }
        // logrotate's `copytruncate` makes the copy first. It takes over when the original is truncated.
        let live =
            |segment: &&Segment| followed.contains(&segment.id) && segment.place.as_ref().is_some_and(|p| !p.rotated);
        for original in self.segments.iter().filter(live) {
            if place.rotated && original.is_being_copied_to(&file)? {
                return Ok(());
            }
        }
        let mut segment = Segment::new(self.next_id, Mark::default(), now);
        segment.attach(place.clone(), file, now)?;
        self.next_id += 1;
        self.segments.push(segment);
        Ok(())
    }

    fn retire(&mut self, context: &SourceContext) {
        self.segments.retain(|segment| {
            // On Windows an open file would keep the kubelet from removing its folder.
            let lingers = cfg!(unix) && context.now - segment.changed < LINGER;
            let needed = segment.place.is_some() || segment.file.is_some() && (segment.unread() > 0 || lingers);
            if !needed && segment.unread() > 0 {
                context.status.lost_bytes.inc_by(segment.unread());
                let bytes = segment.unread();
                let log = &self.listing;
                tracing::error!(
                    "dropped up to {bytes} bytes of {log}: they were truncated or deleted before being sent"
                );
            }
            needed
        });
    }

    /// Live files stay open on Linux, so that their last lines survive their deletion.
    fn close_finished(&mut self, now: Instant) {
        let single = matches!(self.listing, Listing::File(_));
        for segment in self.segments.iter_mut().filter(|segment| segment.unread() == 0) {
            let live = single && segment.place.as_ref().is_some_and(|place| !place.rotated);
            if cfg!(windows) || segment.is_gzip() || !live && now - segment.changed >= LINGER {
                segment.file = None;
            }
        }
    }

    /// Reads up to `limit` bytes. With `may_cut`, a first line that is longer still is cut.
    pub fn window(
        &mut self,
        limit: usize,
        may_cut: bool,
        permit: &InflaterPermit,
        context: &SourceContext,
    ) -> io::Result<Window> {
        let mut window = Window::default();
        for segment in self.segments.iter_mut().filter(|segment| segment.file.is_some() && segment.unread() > 0) {
            let start = window.bytes.len();
            let ended = segment.read(limit.saturating_sub(start), &mut window.bytes, permit)?;
            // Checked after the read, so that a truncation during it cannot pass off new lines as old ones.
            if !segment.verify()? {
                window.bytes.truncate(start);
                self.settled = false;
                continue;
            }
            let read = &window.bytes[start..];
            let whole = self.charset.newlines(read).next_back().map_or(0, |at| at + self.charset.newline().len());
            window.cut = may_cut && !ended && start == 0 && whole == 0;
            let len = if ended && is_complete(segment, context) {
                read.len()
            } else if window.cut {
                self.charset.last_boundary(read)
            } else {
                whole
            };
            // A plain file may grow, and be gzipped, before this read is acknowledged.
            let reaches_end = segment.is_gzip() && ended && len == read.len();
            window.parts.push(Part { segment: segment.id, offset: segment.mark.offset, start, len, reaches_end });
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
            if let Some(segment) = self.segments.iter_mut().find(|segment| segment.id == advance.segment) {
                segment.advance(advance.bytes, advance.tail, advance.reached_end);
            }
        }
    }

    pub fn forget_inflaters(&mut self) {
        self.segments.iter_mut().for_each(Segment::forget_inflater);
    }
}

/// Follows a segment's growth. Returns false if its name may no longer lead to it.
fn follow(segment: &mut Segment, now: Instant) -> io::Result<bool> {
    let Some(place) = &segment.place else { return segment.refresh(now).map(|_| false) };
    if place.rotated && segment.file.is_none() && now - segment.changed >= LINGER {
        return Ok(true);
    }
    let Some(metadata) = if_missing(fs::metadata(&place.path).map(Some))? else {
        return segment.refresh(now).map(|_| false);
    };
    // Windows may go on listing a deleted file while it is open here. Only opening it again shows that it has gone.
    if Stamp::from(&metadata) == place.stamp && (cfg!(unix) || segment.file.is_none()) {
        return Ok(true);
    }
    let place = Place { stamp: Stamp::from(&metadata), ..place.clone() };
    let named = Opened::at(&place)?;
    let same = segment.refresh(now)? && segment.file.as_ref().is_some_and(|own| own.handle == named.handle);
    if same {
        segment.place = Some(place);
    }
    Ok(same)
}

/// Whether nothing more will be added to the segment's last line.
fn is_complete(segment: &Segment, context: &SourceContext) -> bool {
    let patience = match &segment.place {
        _ if segment.is_gzip() => Duration::ZERO,
        None if context.closing => Duration::ZERO,
        _ if context.closing => CLOSING_PATIENCE,
        Some(place) if !place.rotated => LINE_PATIENCE,
        _ => ROTATED_PATIENCE,
    };
    context.now - segment.changed >= patience
}
