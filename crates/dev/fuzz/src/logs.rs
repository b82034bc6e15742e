//! Fuzz targets for the parsers of logs and of the agent's stored state.

use std::io::Write;

use jiff::tz::TimeZone;
use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::batcher::Batcher;
use joiner_agent_base::delivery::escaped::Escaped;
use joiner_agent_base::delivery::{checkpoints, spool};
use joiner_agent_logs::files::framing::{Flush, Framer, Multiline};
use joiner_agent_logs::files::line::{Line, TimeParser};
use joiner_agent_logs::files::listing::unrotated;
use joiner_agent_logs::files::timestamps::TimestampFormat;
use joiner_agent_logs::record::{ContainerRecord, RecordWriter};
use joiner_agent_logs::rules::LogRules;
use joiner_agent_logs::windows_events::xml;
use serde::de::IgnoredAny;

use super::{Target, texts};

const NOW: i64 = 1_800_000_000_000;

pub const LINES: Target = Target {
    name: "log-lines",
    seeds: || {
        let cri = |lines: &[&str]| {
            lines
                .iter()
                .map(|it| format!("2027-01-15T08:00:00.123456789Z {it}\n"))
                .collect::<String>()
        };
        texts(&[
            &cri(&[
                "stdout P {\"a\":",
                "stderr F java.io.IOException: no",
                "stderr F \tat a.B(B.java:1)",
                "stdout F 1}",
            ]),
            &cri(&[
                "stderr F Traceback (most recent call last):",
                "stderr F   File \"a\", line 1",
                "stderr F KeyError",
            ]),
            &cri(&[
                "stderr F panic: no",
                "stderr F ",
                "stderr F goroutine 1 [running]:",
                "stderr F main.f()",
            ]),
            "{\"log\":\"caf\\u00e9\\r\\n\",\"stream\":\"stdout\",\"time\":\"2027-01-15T09:00:\
             00+01:00\"}\nplain\r\n",
        ])
    },
    run: |window| {
        let mut writer = RecordWriter::new(Destination::new("g", "s"), Escaped::new("}"), true);
        let mut batcher = Batcher::new(NOW);
        let mut time_parser = TimeParser::default();
        let emit = |line: &Line| {
            let millis = line.millis.unwrap_or(NOW);
            let log = &line.lossy_text();
            writer.write(
                &mut batcher,
                ContainerRecord {
                    millis,
                    time: &line.time,
                    stream: line.stream,
                    partial: line.partial,
                    log,
                },
            );
            true
        };
        let parse = |bytes| Line::container(bytes, &mut time_parser);
        let consumed =
            Framer::new(&Multiline::StackTraces, emit).run(window, parse, Flush::All, Flush::All);
        assert_eq!(
            consumed,
            window
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |last| last + 1)
        );
        for event in batcher
            .finish()
            .iter()
            .flat_map(|batch| batch.decode().unwrap())
        {
            serde_json::from_str::<IgnoredAny>(&event.message).unwrap();
        }
        consumed > 0
    },
};

/// The input is a format on its first line, and then the text to search.
pub const TIMESTAMPS: Target = Target {
    name: "log-timestamps",
    seeds: || {
        texts(&[
            "%Y-%m-%dT%H:%M:%S.%f%z\n2027-01-15T08:00:00.25+0100 a",
            "%a %b %-d %I:%M:%S %p %y\nFri Feb 29 12:00:60 AM 28",
        ])
    },
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let (format, line) = text.split_once('\n').unwrap_or_default();
        TimestampFormat::new(format, TimeZone::UTC)
            .map(|format| format.find(line, NOW))
            .is_ok()
    },
};

pub const WINDOWS_EVENTS: Target = Target {
    name: "windows-events",
    seeds: || {
        texts(&["<Event><System><Provider Name='kubelet'/><EventID \
                 Qualifiers='16384'>7</EventID><Level>3</Level><Task>1</\
                 Task><Keywords>0x8020000000000000</Keywords><TimeCreated \
                 SystemTime='2027-01-15T08:00:00.1234567Z'/><EventRecordID>9</\
                 EventRecordID><Channel>EKS</Channel><Computer>a</Computer><Security \
                 UserID='S-1-5-18'/></System><EventData><Data>&lt;b&gt;</Data><Binary>0AFF</\
                 Binary></EventData></Event>"])
    },
    run: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        xml::with_message(&text, &text);
        xml::WindowsEvent::parse(&text)
            .map(|event| {
                (
                    event.bookmark(),
                    event.fields(&LogRules::default()),
                    event.text(&text),
                )
            })
            .is_ok()
    },
};

/// The input is a spool file before its compression, a line of the checkpoints, or the name of a
/// rotated file.
pub const STATE: Target = Target {
    name: "log-state",
    seeds: || {
        let entry = r#"["container/a.log",{"files":[]}]"#;
        let header = r#"{"version":1,"destination":{"logGroupName":"g","logStreamName":"s"},"events":1,"bytes":27}"#;
        let checkpoint = format!(
            "{:016x} {entry}",
            xxhash_rust::xxh3::xxh3_64(entry.as_bytes())
        );
        texts(&[
            &format!("{header}\n{{}}"),
            &checkpoint,
            "0.log.20270115-080000.gz",
            "app.log.3",
        ])
    },
    run: |bytes| {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        packed.write_all(bytes).unwrap();
        let text = String::from_utf8_lossy(bytes);
        let is_spool = spool::decode(&packed.finish().unwrap()).is_ok();
        is_spool
            | checkpoints::parse_line(&text).is_some()
            | unrotated(std::path::Path::new(&*text)).is_some()
    },
};
