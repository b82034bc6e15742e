//! The calls to the Windows Event Log API.

#![expect(unsafe_code, reason = "the Event Log has only a C interface")]

use std::collections::HashMap;
use std::{io, ptr};

use anyhow::Context;
use windows_sys::Win32::Foundation::{ERROR_INSUFFICIENT_BUFFER, ERROR_NO_MORE_ITEMS};
use windows_sys::Win32::System::EventLog::{
    EVT_HANDLE, EvtClose, EvtFormatMessage, EvtFormatMessageEvent, EvtNext,
    EvtOpenPublisherMetadata, EvtQuery, EvtQueryChannelPath, EvtQueryForwardDirection, EvtRender,
    EvtRenderEventXml,
};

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

/// One channel of the Windows Event Log.
pub struct EventLog {
    channel: String,
    /// Each provider's metadata, which is `None` if it has registered no messages.
    publishers: HashMap<String, Option<Handle>>,
}

impl EventLog {
    pub fn new(channel: &str) -> Self {
        Self {
            channel: channel.to_owned(),
            publishers: HashMap::new(),
        }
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
    fn read(&mut self, first: u64, limit: usize) -> anyhow::Result<Vec<RenderedEvent>> {
        let path = wide(&self.channel);
        let query = wide(&format!("*[System[EventRecordID>={first}]]"));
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
        let mut events = Vec::new();
        while events.len() < limit
            && let Some(event) = next(&results).context("EvtNext")?
        {
            // An event that cannot be rendered is reported as unreadable by the caller, and does
            // not stop the rest.
            let xml = render(&event).unwrap_or_default();
            events.push(RenderedEvent {
                message: self.message(&event, &xml).unwrap_or_default(),
                xml,
            });
        }
        Ok(events)
    }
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
    match Handle::new(event) {
        Err(error) if error.raw_os_error() == Some(ERROR_NO_MORE_ITEMS as i32) => Ok(None),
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
