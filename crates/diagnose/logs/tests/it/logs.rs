//! Builds synthetic logs from `tests/data`.

use joiner_diagnose_logs::{Diagnosis, Evidence, Facts};

pub const FAMILIES: [&str; 7] = [
    "al2023",
    "al2",
    "bottlerocket",
    "kops",
    "windows2019",
    "windows2022",
    "controller",
];

const NOT_FOUND: &str = r#"kubelet| E kubelet.go:2448] "Error getting node" err="node \"ip-10-0-1-5.ec2.internal\" not found""#;
const NO_NETWORK: &str = r#"kubelet| E kubelet.go:2901] "Container runtime network not ready" networkReady="cni plugin not initialized""#;
const CHATTER: &str = "chronyd| Selected source 169.254.169.123";

#[derive(Clone)]
pub struct Entry {
    /// The seconds since 10:00 on 4 March 2026.
    pub second: u32,
    pub program: String,
    pub message: String,
}

impl Entry {
    pub fn clock(&self) -> String {
        format!(
            "{}:{:02}:{:02}",
            10 + self.second / 3600,
            self.second / 60 % 60,
            self.second % 60
        )
    }

    pub fn time(&self) -> jiff::Timestamp {
        format!("2026-03-04T{}Z", self.clock()).parse().unwrap()
    }
}

fn sections(text: &'static str) -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    text.split("\n=== ").skip(1).map(|section| {
        let mut lines = section.lines().filter(|line| !line.is_empty());
        (lines.next().unwrap(), lines.collect())
    })
}

fn expanded(name: &str) -> Vec<&'static str> {
    let (_, lines) = sections(include_str!("../data/boots.txt"))
        .find(|(own, _)| *own == name)
        .unwrap();
    lines
        .into_iter()
        .flat_map(|line| line.strip_prefix('+').map_or(vec![line], expanded))
        .collect()
}

/// Stamps lines of the form `PROGRAM| MESSAGE`, two seconds apart.
pub fn entries<'a>(start: u32, lines: impl IntoIterator<Item = &'a str>) -> Vec<Entry> {
    let entry = |(number, line): (u32, &str)| {
        let (program, message) = line.split_once("| ").unwrap();
        let mut entry = Entry {
            second: start + 2 * number,
            program: program.to_owned(),
            message: message.to_owned(),
        };
        if let Some((level @ ("I" | "W" | "E" | "F"), rest)) = message.split_once(' ') {
            entry.message = format!("{level}0304 {}.120455    2044 {rest}", entry.clock());
        }
        entry
    };
    (0..)
        .zip(lines.into_iter().filter(|line| !line.starts_with('@')))
        .map(entry)
        .collect()
}

pub fn healthy(family: &str) -> Vec<Entry> {
    entries(0, expanded(family))
}

/// Builds the boot `FAMILY@PLACE` as far as that place, and then repeats the fault among the errors
/// that any stuck node logs.
pub fn broken(boot: &str, fault: &[&str]) -> Vec<Entry> {
    let (family, place) = boot.split_at(boot.find('@').unwrap());
    let mut lines: Vec<&str> = expanded(family);
    lines.truncate(lines.iter().position(|line| *line == place).unwrap());
    let symptoms = match place {
        "@register" => &[NOT_FOUND, NO_NETWORK][..],
        "@network" | "@certificate" => &[NO_NETWORK],
        _ => &[],
    };
    for _ in 0..12 {
        lines.extend([CHATTER].iter().chain(fault).chain(symptoms));
    }
    entries(0, lines)
}

/// Returns each failure's expected causes, its name and its log.
pub fn faults() -> impl Iterator<Item = (&'static str, &'static str, Vec<Entry>)> {
    sections(include_str!("../data/faults.txt")).map(|(title, lines)| {
        let (causes, boot) = title.split_once(' ').unwrap();
        (causes, title, broken(boot, &lines))
    })
}

pub fn journal(entries: &[Entry]) -> String {
    entries
        .iter()
        .map(|it| {
            format!(
                "Mar 04 {} ip-10-0-1-5 {}[2044]: {}\n",
                it.clock(),
                it.program,
                it.message
            )
        })
        .collect()
}

pub fn evidence(entries: &[Entry]) -> Evidence {
    let mut evidence = Evidence::default();
    evidence.add_text("journal", &journal(entries));
    evidence
}

pub fn diagnose(entries: &[Entry]) -> Diagnosis {
    evidence(entries).diagnose(&Facts::default())
}

pub fn ids(diagnosis: &Diagnosis) -> String {
    diagnosis
        .causes
        .iter()
        .map(|cause| cause.id.as_str())
        .collect::<Vec<_>>()
        .join(",")
}
