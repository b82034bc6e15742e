//! Tests of bookmarks and records, on a channel held in memory.

use std::ops::RangeInclusive;

use joiner_agent_base::status::{AgentStatus, DropReason};

use super::*;

impl Channel for Vec<(u64, RenderedEvent)> {
    fn read(&mut self, first: u64, limit: usize) -> anyhow::Result<Vec<RenderedEvent>> {
        Ok(self
            .iter()
            .filter(|(record, _)| *record >= first)
            .map(|(_, event)| event.clone())
            .take(limit)
            .collect())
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

/// Starts from `bookmark` as after a restart, and returns the messages and the new bookmark.
fn ship(
    channel: Vec<(u64, RenderedEvent)>,
    format: EventFormat,
    bookmark: &mut Value,
    status: &AgentStatus,
) -> Vec<String> {
    let destination = Destination::new("g", "s");
    let input = ChannelInput {
        channel: "EKS".into(),
        destination,
        levels: vec![],
        ids: vec![],
        format,
        rules: LogRules::default(),
    };
    let suffix = Escaped::members(&json!({"az": "a"}));
    let mut source = ChannelSource::new(
        channel,
        input,
        suffix,
        serde_json::from_value(bookmark.clone()).unwrap(),
    );
    let context = SourceContext {
        now: Instant::now(),
        closing: false,
        status,
    };
    let mut messages = Vec::new();
    let mut more = true;
    while more {
        let mut batcher = Batcher::new(0);
        more = source.read(&mut batcher, &context).unwrap();
        messages.extend(
            batcher
                .finish()
                .iter()
                .flat_map(|batch| batch.decode().unwrap())
                .map(|event| event.message),
        );
        *bookmark = source.commit().unwrap_or(bookmark.take());
    }
    messages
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
