//! Tests of bookmarks and records, on a channel held in memory.

use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Instant;

use joiner_agent_base::status::{AgentStatus, DropReason};
use joiner_agent_base::sync::lock;

use super::*;

const PAUSE: Duration = Duration::from_millis(5);

/// A channel that a test may change while it is followed.
#[derive(Clone, Default)]
struct FakeChannel(Arc<Mutex<FakeState>>);

#[derive(Default)]
struct FakeState {
    events: Vec<(u64, RenderedEvent)>,
    next_record: u64,
    subscriptions: usize,
    queries: usize,
    /// The next call for an event fails.
    stale: bool,
}

impl FakeState {
    fn first_from(&self, first: u64) -> Option<(u64, RenderedEvent)> {
        let found = self.events.iter().find(|(record, _)| *record >= first);
        found.cloned()
    }
}

impl Channel for FakeChannel {
    fn first_from(&mut self, record: u64) -> anyhow::Result<Option<RenderedEvent>> {
        let mut state = lock(&self.0);
        state.queries += 1;
        Ok(state.first_from(record).map(|(_, event)| event))
    }

    fn subscribe(&mut self, after: Option<u64>) -> anyhow::Result<()> {
        let mut state = lock(&self.0);
        state.subscriptions += 1;
        state.next_record = after.map_or(0, |record| record + 1);
        Ok(())
    }

    fn next_event(&mut self) -> anyhow::Result<Option<RenderedEvent>> {
        let mut state = lock(&self.0);
        anyhow::ensure!(!std::mem::take(&mut state.stale), "stale");
        Ok(state.first_from(state.next_record).map(|(record, event)| {
            state.next_record = record + 1;
            event
        }))
    }

    fn wait(&mut self, _: Duration) {
        sleep(PAUSE);
    }
}

fn events(records: RangeInclusive<u64>, day: u8) -> Vec<(u64, RenderedEvent)> {
    let xml = |record| {
        format!(
            "<Event xmlns='http://schemas.microsoft.com/win/2004/08/events/event'><System><Provider Name='kubelet'/>\
             <EventID Qualifiers='16384'>7</EventID><Version>0</Version><Level>3</Level><Task>1</Task>\
             <Keywords>0x80000000000000</Keywords><TimeCreated SystemTime='2026-03-{day:02}T10:00:00.1234567Z'/>\
             <EventRecordID>{record}</EventRecordID><Correlation/><Channel>EKS</Channel><Computer>EC2AMAZ-1</Computer>\
             <Security UserID='S-1-5-18'/></System><EventData><Data>pod &lt;{record}&gt; \u{1b}failed</Data>\
             <Binary>0AFF</Binary></EventData></Event>"
        )
    };
    records
        .map(|record| {
            (
                record,
                RenderedEvent {
                    xml: xml(record),
                    message: String::new(),
                },
            )
        })
        .collect()
}

fn follow(channel: &FakeChannel, format: EventFormat, bookmark: &Value) -> ChannelSource {
    let input = ChannelInput {
        channel: "EKS".into(),
        destination: Destination::new("g", "s"),
        levels: vec![],
        ids: vec![],
        format,
        rules: LogRules::default(),
    };
    let suffix = Escaped::members(&json!({"az": "a"}));
    let bookmark = serde_json::from_value(bookmark.clone()).unwrap();
    ChannelSource::new(channel.clone(), input, suffix, bookmark)
}

fn context(status: &AgentStatus) -> SourceContext<'_> {
    SourceContext {
        now: Instant::now(),
        closing: false,
        status,
    }
}

/// Returns the messages until the source has no backlog and `at_least` have come.
fn drain(
    source: &mut ChannelSource,
    at_least: usize,
    bookmark: &mut Value,
    status: &AgentStatus,
) -> Vec<String> {
    let started = Instant::now();
    let mut messages = Vec::new();
    loop {
        let backlog = source.poll(&context(status)).unwrap();
        if backlog.bytes == 0 && messages.len() >= at_least {
            return messages;
        }
        if backlog.bytes == 0 || backlog.blocked {
            assert!(started.elapsed().as_secs() < 300, "{messages:?}");
            sleep(PAUSE);
            continue;
        }
        let mut batcher = Batcher::new(0);
        source.read(&mut batcher, &context(status)).unwrap();
        for batch in batcher.finish() {
            let events = batch.decode().unwrap();
            messages.extend(events.into_iter().map(|event| event.message));
        }
        *bookmark = source.commit().unwrap_or(bookmark.take());
    }
}

/// Starts from `bookmark` as after a restart, and returns the messages and the new bookmark.
fn ship(
    events: Vec<(u64, RenderedEvent)>,
    format: EventFormat,
    bookmark: &mut Value,
    status: &AgentStatus,
) -> Vec<String> {
    let channel = FakeChannel::default();
    lock(&channel.0).events = events;
    drain(&mut follow(&channel, format, bookmark), 0, bookmark, status)
}

#[test]
fn one_subscription_serves_until_it_fails_and_the_next_goes_on_from_there() {
    let channel = FakeChannel::default();
    let (mut bookmark, status) = (Value::Null, AgentStatus::default());
    let mut source = follow(&channel, EventFormat::Text, &bookmark);
    let mut add = |records: RangeInclusive<u64>, stale| {
        let count = records.clone().count();
        let mut state = lock(&channel.0);
        state.events.extend(events(records, 1));
        state.stale = stale;
        drop(state);
        let arrived = drain(&mut source, count, &mut bookmark, &status).len();
        let state = lock(&channel.0);
        (arrived, state.subscriptions, state.queries)
    };
    assert_eq!(add(1..=3, false), (3, 1, 0));
    assert_eq!(add(4..=5, false), (2, 1, 0));
    assert_eq!(add(6..=9, true), (4, 2, 1));
    assert_eq!(bookmark["record"], 9);
    assert!(status.problems().is_empty());
}

#[test]
fn an_event_log_that_hangs_holds_up_no_poll() {
    let channel = FakeChannel::default();
    let _hanging = lock(&channel.0);
    let mut source = follow(&channel, EventFormat::Text, &Value::Null);
    let status = AgentStatus::default();
    assert!(source.poll(&context(&status)).unwrap().blocked);
}

#[test]
fn an_event_gets_the_keys_that_fluent_bit_gives_it() {
    let message = |format| {
        ship(
            events(5..=5, 1),
            format,
            &mut Value::Null,
            &AgentStatus::default(),
        )
        .remove(0)
    };
    let wanted = json!({
        "RecordNumber": 5,
        "TimeGenerated": "2026-03-01 10:00:00 +0000",
        "TimeWritten": "2026-03-01 10:00:00 +0000",
        "EventID": 7,
        "Qualifiers": 16384,
        "EventType": "Warning",
        "EventCategory": 1,
        "Channel": "EKS",
        "SourceName": "kubelet",
        "ComputerName": "EC2AMAZ-1",
        "Data": "0aff",
        "Sid": "S-1-5-18",
        "Message": "pod <5> \u{1b}failed",
        "StringInserts": ["pod <5> \u{1b}failed"],
        "az": "a",
    });
    assert_eq!(
        serde_json::from_str::<Value>(&message(EventFormat::Json)).unwrap(),
        wanted
    );
    assert_eq!(
        message(EventFormat::Text),
        "[EKS] [WARNING] [7] [kubelet] [EC2AMAZ-1] [pod <5> \u{1b}failed]"
    );
    assert!(
        message(EventFormat::Xml)
            .ends_with("<Message>pod &lt;5&gt; \u{1b}failed</Message></RenderingInfo></Event>")
    );
}

#[test]
fn a_damaged_event_is_counted_and_stops_nothing() {
    let mut channel = events(1..=3, 1);
    let status = AgentStatus::default();
    channel[1].1.xml.truncate(100);
    assert_eq!(
        ship(channel, EventFormat::Json, &mut Value::Null, &status).len(),
        2
    );
    assert_eq!(status.dropped_events(DropReason::Unreadable), 1);
    assert_eq!(status.dropped_events(DropReason::Overwritten), 0);
}

#[test]
fn the_bookmark_survives_restarts_wrapping_and_clearing() {
    let mut bookmark = Value::Null;
    let status = AgentStatus::default();
    let mut count = |channel| ship(channel, EventFormat::Json, &mut bookmark, &status).len();
    assert_eq!(count(events(1..=600, 1)), 600);
    assert_eq!(count(events(1..=600, 1)), 0);
    assert_eq!(count(events(590..=603, 1)), 3);
    assert_eq!(count(events(614..=620, 1)), 7);
    assert_eq!(status.dropped_events(DropReason::Overwritten), 10);
    assert_eq!(
        count(events(1..=2, 2)),
        2,
        "cleared, and shorter than before"
    );
    assert_eq!(
        count(events(1..=5, 3)),
        5,
        "cleared, and longer than before"
    );
}
