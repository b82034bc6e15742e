//! The same log gives the same answer, however it was saved.

use std::io::{Cursor, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use joiner_diagnose_logs::{Evidence, Facts, Milestone};
use serde_json::json;

use crate::event_log::event_log;
use crate::logs::{Entry, FAMILIES, faults, healthy, ids, journal};

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn tar_gz(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, path, *bytes).unwrap();
    }
    gzip(&builder.into_inner().unwrap())
}

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, bytes) in files {
        writer
            .start_file(*path, zip::write::SimpleFileOptions::default())
            .unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn journal_json(log: &[Entry]) -> String {
    let entry = |(number, entry): (usize, &Entry)| {
        let coloured = format!("\x1b[31m{}\x1b[0m", entry.message);
        let message = if number % 3 == 0 {
            json!(coloured.as_bytes())
        } else {
            json!(entry.message)
        };
        let time = entry.time().as_microsecond().to_string();
        json!({
            "__REALTIME_TIMESTAMP": time,
            "SYSLOG_IDENTIFIER": entry.program,
            "MESSAGE": message,
        })
        .to_string()
            + "\n"
    };
    log.iter().enumerate().map(entry).collect()
}

/// Writes the log as `Get-EventLog | Export-Csv` does, which lists the newest event first.
fn csv(log: &[Entry]) -> String {
    let row = |it: &Entry| {
        format!(
            "\"0\",\"{}\",\"{}\",\"3/4/2026 {} AM\"\n",
            it.message.replace('"', "\"\""),
            it.program,
            it.clock()
        )
    };
    let rows: String = log.iter().rev().map(row).collect();
    format!(
        "#TYPE System.Diagnostics.EventLogEntry\n\"EventID\",\"Message\",\"Source\",\"\
         TimeGenerated\"\n{rows}"
    )
}

fn wrapped(message: &str, indent: usize) -> String {
    let mut lines = vec![String::new()];
    for word in message.split_inclusive(' ') {
        if lines.last().unwrap().len() + word.len() > 70 {
            lines.push(String::new());
        }
        lines.last_mut().unwrap().push_str(word);
    }
    lines.retain(|line| !line.is_empty());
    lines.join(&format!("\n{}", " ".repeat(indent)))
}

fn format_list(log: &[Entry]) -> String {
    let block = |it: &Entry| {
        format!(
            "\nTimeCreated  : 3/4/2026 {} AM\nProviderName : {}\nMessage      : {}\n",
            it.clock(),
            it.program,
            wrapped(&it.message, 15)
        )
    };
    log.iter().rev().map(block).collect()
}

fn format_table(log: &[Entry]) -> String {
    let row = |it: &Entry| {
        format!(
            "3/4/2026 {} AM    0 Information  {}\n",
            it.clock(),
            wrapped(&it.message, 40)
        )
    };
    log.iter().rev().map(row).collect()
}

fn linux_forms(log: &[Entry]) -> Vec<(&'static str, Vec<u8>)> {
    let text = journal(log);
    let console = text
        .replace("FAILED", "\x1b[0;1;31mFAILED\x1b[0m")
        .replace('\n', "\r\r\n\0");
    let output = |text: &str| {
        serde_json::to_vec_pretty(&json!({"InstanceId": "i-0a1b", "Output": text})).unwrap()
    };
    let others = b"E0304 10:00:00.1 1 reflector.go:1] failed to list *v1.Service: Unauthorized";
    vec![
        ("journal JSON", journal_json(log).into()),
        ("get-console-output", output(&console)),
        (
            "console in base64",
            output(&BASE64_STANDARD.encode(&console)),
        ),
        (
            "compact JSON",
            json!({"StandardOutputContent": text}).to_string().into(),
        ),
        ("console", console.into()),
        ("copied from a page", text.replace(' ', "\u{a0}").into()),
        (
            "collector",
            tar_gz(&[
                ("./var_log/coredns-1.log", others),
                ("./var_log/messages.gz", &gzip(text.as_bytes())),
            ]),
        ),
    ]
}

fn windows_forms(log: &[Entry]) -> Vec<(&'static str, Vec<u8>)> {
    let objects: Vec<_> = log
        .iter()
        .rev()
        .map(|it| {
            json!({
                "Message": it.message,
                "TimeCreated": format!("/Date({})/", it.time().as_millisecond()),
            })
        })
        .collect();
    let escaped = serde_json::to_string_pretty(&objects)
        .unwrap()
        .replace('<', "\\u003c")
        .replace('>', "\\u003e");
    vec![
        ("Out-File", utf16(&journal(log))),
        ("UTF-16 without a mark", utf16(&journal(log))[2..].to_vec()),
        ("Export-Csv", csv(log).into()),
        ("Format-List", utf16(&format_list(log))),
        ("Format-Table", utf16(&format_table(log))),
        ("ConvertTo-Json", utf16(&escaped)),
        ("evtx", event_log(log)),
        (
            "collector",
            zip(&[
                ("system\\events\\EKS.evtx", &event_log(log)),
                ("system\\shot.png", b"\x89PNG"),
            ]),
        ),
    ]
}

fn read(bytes: &[u8]) -> (Evidence, String) {
    let mut evidence = Evidence::default();
    let error = evidence
        .read("in", bytes)
        .err()
        .map(|error| error.to_string());
    (evidence, error.unwrap_or_default())
}

fn answer(bytes: &[u8]) -> String {
    let (evidence, error) = read(bytes);
    ids(&evidence.diagnose(&Facts::default())) + &error
}

#[test]
fn every_log_gives_its_answer_in_every_format() {
    let mut wrong = Vec::new();
    for (expected, title, log) in
        faults().chain(FAMILIES.map(|family| ("", family, healthy(family))))
    {
        let forms = if title.contains("windows") {
            windows_forms(&log)
        } else {
            linux_forms(&log)
        };
        let answers = forms
            .into_iter()
            .map(|(form, bytes)| (form, answer(&bytes)));
        wrong.extend(
            answers
                .filter(|(_, found)| found != expected)
                .map(|(form, found)| format!("{title} as {form}: {found}")),
        );
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_timeline_has_the_times_that_a_log_gives() {
    let log = healthy("al2023");
    let registered = log
        .iter()
        .find(|entry| entry.message.contains("Successfully registered"))
        .unwrap()
        .time();
    for bytes in [journal_json(&log).into(), event_log(&log), csv(&log).into()] {
        let timeline = read(&bytes).0.diagnose(&Facts::default()).timeline;
        assert_eq!(
            timeline
                .iter()
                .find(|step| step.milestone == Milestone::Registered)
                .unwrap()
                .time,
            Some(registered)
        );
    }
}

#[test]
fn an_archive_brings_its_facts_and_names_its_files() {
    let mut facts = Facts::default();
    facts.confirm("A3", "the entry is older than the role");
    facts.reached.insert(Milestone::Launched, None);
    let saved = serde_json::to_vec(&facts).unwrap();
    assert!(saved.starts_with(br#"{"apiVersion":"joiner.sh/v1""#));
    let bundle = tar_gz(&[
        ("facts.json", &saved),
        ("kubelet.log", b"\nfailed to list *v1.Node: Unauthorized"),
    ]);
    let found = read(&bundle).0.diagnose(&Facts::default());
    assert_eq!((ids(&found).as_str(), found.timeline.len()), ("A3", 1));
    assert_eq!(
        found.causes[0].locations,
        ["in/kubelet.log:2", "configuration"]
    );
    assert_eq!(
        answer(&zip(&[(
            "Temp/err.tmp",
            &utf16("Access to the path is denied.")
        )])),
        "W2"
    );
    assert_eq!(answer(&zip(&[("Temp/err.tmp", &utf16("\n"))])), "");
}

#[test]
fn bad_input_is_named_and_what_came_before_it_counts() {
    let log = gzip(b"failed to parse kubelet flag: unknown flag: --x\n");
    assert!(answer(&log[..log.len() - 4]).starts_with("K2cannot read in: "));
    assert_eq!(
        answer(&zip(&[("a.evtx", b"ElfFile\0"), ("b.gz", &log)])),
        "K2cannot read in/a.evtx: the event log ends within its header"
    );
    assert!(answer(b"LPKSHHRH\0\0").contains("journalctl --file"));
    assert!(answer(&(0..9).fold(log, |inner, _| gzip(&inner))).contains("nested more than 5 deep"));
}

#[test]
fn a_long_line_is_shown_around_its_signature() {
    let line = format!(
        "kubelet: {} running with swap on {}",
        "é ".repeat(9000),
        "y ".repeat(9000)
    );
    let found = read(line.as_bytes()).0.diagnose(&Facts::default());
    let shown = &found.causes[0].evidence[0];
    assert!(
        shown.contains("running with swap on") && shown.chars().count() <= 600,
        "{shown}"
    );
}

#[test]
fn damaged_files_cause_no_panic() {
    let mut random = fastrand::Rng::with_seed(8);
    let log = healthy("windows2022");
    for (_, sound) in linux_forms(&log).into_iter().chain(windows_forms(&log)) {
        for _ in 0..10 {
            let mut bytes = sound[..random.usize(1..=sound.len().min(30_000))].to_vec();
            for _ in 0..20 {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            let found = read(&bytes).0.diagnose(&Facts::default());
            assert!(
                found
                    .causes
                    .iter()
                    .all(|cause| cause.evidence.len() == cause.locations.len())
            );
        }
    }
}
