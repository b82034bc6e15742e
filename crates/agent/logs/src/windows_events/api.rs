//! The calls to the Windows Event Log API.

#![expect(unsafe_code, reason = "the Event Log has only a C interface")]

use std::collections::HashMap;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::time::Duration;
use std::{io, ptr, thread};

use anyhow::Context;
use windows_sys::Win32::Foundation::{
    ERROR_INSUFFICIENT_BUFFER, ERROR_INVALID_OPERATION, ERROR_NO_MORE_ITEMS,
};
use windows_sys::Win32::System::EventLog::{
    EVT_HANDLE, EvtClose, EvtCreateBookmark, EvtFormatMessage, EvtFormatMessageEvent, EvtNext,
    EvtOpenPublisherMetadata, EvtQuery, EvtQueryChannelPath, EvtQueryForwardDirection, EvtRender,
    EvtRenderEventXml, EvtSubscribe, EvtSubscribeStartAfterBookmark,
    EvtSubscribeStartAtOldestRecord,
};
use windows_sys::Win32::System::Threading::{CreateEventW, WaitForSingleObject};

use super::xml::WindowsEvent;
use super::{Channel, RenderedEvent};

const NEXT_TIMEOUT_MILLIS: u32 = 5000;
const FIRST_BUFFER_UNITS: usize = 4096;

struct Handle(EVT_HANDLE);

impl Handle {
    fn new(raw: EVT_HANDLE) -> io::Result<Self> {
        if raw == 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self(raw))
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is closed only here.
        unsafe { EvtClose(self.0) };
    }
}

/// A pull subscription. Its fields are dropped in order, so the signal outlives the results.
struct Subscription {
    results: Handle,
    /// Windows sets this when events arrive, and a wait resets it.
    signal: OwnedHandle,
}

/// One channel of the Windows Event Log.
pub struct EventLog {
    channel: String,
    subscription: Option<Subscription>,
    /// Each provider's metadata, which is `None` if it has registered no messages.
    publishers: HashMap<String, Option<Handle>>,
}

impl EventLog {
    pub fn new(channel: &str) -> Self {
        Self {
            channel: channel.to_owned(),
            subscription: None,
            publishers: HashMap::new(),
        }
    }

    /// An event that cannot be rendered has no XML. The caller reports it as unreadable.
    fn rendered(&mut self, event: &Handle) -> RenderedEvent {
        let xml = render(event).unwrap_or_default();
        RenderedEvent {
            message: self.message(event, &xml).unwrap_or_default(),
            xml,
        }
    }

    fn bookmark(&self, record: u64) -> io::Result<Handle> {
        let channel = quick_xml::escape::escape(self.channel.as_str());
        let xml = wide(&format!(
            r#"<BookmarkList><Bookmark Channel="{channel}" RecordId="{record}" IsCurrent="true"/></BookmarkList>"#
        ));
        // SAFETY: `xml` ends in a NUL and outlives the call.
        Handle::new(unsafe { EvtCreateBookmark(xml.as_ptr()) })
    }

    fn message(&mut self, event: &Handle, xml: &str) -> Option<String> {
        let provider = WindowsEvent::parse(xml).ok()?.provider().to_owned();
        let publisher = self.publishers.entry(provider).or_insert_with_key(|name| {
            let name = wide(name);
            // SAFETY: `name` ends in a NUL and outlives the call.
            Handle::new(unsafe { EvtOpenPublisherMetadata(0, name.as_ptr(), ptr::null(), 0, 0) })
                .ok()
        });
        let publisher = publisher.as_ref()?.0;
        let format = |buffer: &mut [u16]| {
            let size = buffer.len() as u32;
            let out = buffer.as_mut_ptr();
            let mut needed = 0;
            // SAFETY: both handles are open, and `out` has room for `size` units.
            let done = unsafe {
                EvtFormatMessage(
                    publisher,
                    event.0,
                    0,
                    0,
                    ptr::null(),
                    EvtFormatMessageEvent,
                    size,
                    out,
                    &mut needed,
                )
            };
            (done != 0, needed as usize)
        };
        text_from(format).ok()
    }
}

impl Channel for EventLog {
    fn first_from(&mut self, record: u64) -> anyhow::Result<Option<RenderedEvent>> {
        let path = wide(&self.channel);
        let query = wide(&format!("*[System[EventRecordID>={record}]]"));
        // SAFETY: both strings end in a NUL and outlive the call.
        let raw = unsafe {
            EvtQuery(
                0,
                path.as_ptr(),
                query.as_ptr(),
                EvtQueryChannelPath | EvtQueryForwardDirection,
            )
        };
        let results = Handle::new(raw).context("EvtQuery")?;
        let event = next(&results).context("EvtNext")?;
        Ok(event.map(|event| self.rendered(&event)))
    }

    fn subscribe(&mut self, after: Option<u64>) -> anyhow::Result<()> {
        self.subscription = None;
        let bookmark = after.map(|record| self.bookmark(record));
        let bookmark = bookmark.transpose().context("EvtCreateBookmark")?;
        let (start, origin) = match &bookmark {
            Some(bookmark) => (bookmark.0, EvtSubscribeStartAfterBookmark),
            None => (0, EvtSubscribeStartAtOldestRecord),
        };
        let signal = new_signal().context("CreateEventW")?;
        let path = wide(&self.channel);
        // SAFETY: `path` ends in a NUL, and both handles are open. A null query selects all events.
        let raw = unsafe {
            EvtSubscribe(
                0,
                signal.as_raw_handle(),
                path.as_ptr(),
                ptr::null(),
                start,
                ptr::null(),
                None,
                origin,
            )
        };
        let results = Handle::new(raw).context("EvtSubscribe")?;
        self.subscription = Some(Subscription { results, signal });
        Ok(())
    }

    fn next_event(&mut self) -> anyhow::Result<Option<RenderedEvent>> {
        let subscription = self.subscription.take().context("no subscription")?;
        // A subscription that fails is not put back, so the wait before the next one is a sleep.
        let event = next(&subscription.results).context("EvtNext")?;
        self.subscription = Some(subscription);
        Ok(event.map(|event| self.rendered(&event)))
    }

    fn wait(&mut self, longest: Duration) {
        let Some(Subscription { signal, .. }) = &self.subscription else {
            return thread::sleep(longest);
        };
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(signal.as_raw_handle(), longest.as_millis() as u32) };
    }
}

/// Creates an event object that resets itself, and is set at first.
fn new_signal() -> io::Result<OwnedHandle> {
    // SAFETY: both pointers may be null.
    let raw = unsafe { CreateEventW(ptr::null(), 0, 1, ptr::null()) };
    if raw.is_null() {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the handle is open, and nothing else owns it.
    Ok(unsafe { OwnedHandle::from_raw_handle(raw) })
}

fn next(results: &Handle) -> io::Result<Option<Handle>> {
    let mut event = 0;
    let mut returned = 0;
    // SAFETY: the handle is open, and `event` has room for the one handle asked for.
    unsafe {
        EvtNext(
            results.0,
            1,
            &mut event,
            NEXT_TIMEOUT_MILLIS,
            0,
            &mut returned,
        )
    };
    // A subscription that is asked again before its signal calls that an invalid operation.
    let nothing_now = [ERROR_NO_MORE_ITEMS, ERROR_INVALID_OPERATION].map(|code| Some(code as i32));
    match Handle::new(event) {
        Err(error) if nothing_now.contains(&error.raw_os_error()) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn render(event: &Handle) -> io::Result<String> {
    text_from(|buffer| {
        let bytes = size_of_val(buffer) as u32;
        let out = buffer.as_mut_ptr().cast();
        let mut needed = 0;
        let mut properties = 0;
        // SAFETY: the handle is open, and `out` has room for `bytes` bytes.
        let done = unsafe {
            EvtRender(
                0,
                event.0,
                EvtRenderEventXml,
                bytes,
                out,
                &mut needed,
                &mut properties,
            )
        };
        (done != 0, (needed as usize).div_ceil(2))
    })
}

/// Calls `fill`, which says whether it succeeded and how many units it needs, with a buffer that is
/// large enough.
fn text_from(mut fill: impl FnMut(&mut [u16]) -> (bool, usize)) -> io::Result<String> {
    let mut buffer = vec![0; FIRST_BUFFER_UNITS];
    loop {
        let (done, needed) = fill(&mut buffer);
        if done {
            return Ok(String::from_utf16_lossy(
                buffer.split(|unit| *unit == 0).next().unwrap_or_default(),
            ));
        }
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(ERROR_INSUFFICIENT_BUFFER as i32) || needed <= buffer.len()
        {
            return Err(error);
        }
        buffer = vec![0; needed];
    }
}

fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
