//! Reads a CSV table of pods, each with the times at which it is created and deleted.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use csv::{ReaderBuilder, StringRecord, Trim};
use joiner_model::{Object, PodSpec, SignedDuration, keys, quantity};

use super::{MAX_DURATION, ScriptError, at, parse_duration, plain_pod, read_text, workload};
use crate::Sim;

/// A column's own name, then its name and its unit in Alibaba's cluster traces.
type Names = (&'static str, &'static str, &'static str);
const CPU: Names = ("cpu", "cpu_milli", "m");
const MEMORY: Names = ("memory", "memory_mib", "Mi");
const GPUS: Names = ("gpus", "num_gpu", "");
const START: Names = ("start", "creation_time", "");
const END: Names = ("end", "deletion_time", "");

#[derive(Debug, Clone, PartialEq)]
struct Arrival {
    name: String,
    spec: Arc<PodSpec>,
    start: SignedDuration,
    end: Option<SignedDuration>,
}

/// The pods of a table, ready to be played in a simulation.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Arrivals(Vec<Arrival>);

struct Column {
    index: usize,
    name: &'static str,
    unit: &'static str,
}

impl Column {
    fn find(header: &StringRecord, (own, other, unit): Names) -> Result<Option<Self>, String> {
        let mut found = header.iter().enumerate().filter_map(|(index, title)| {
            let (name, unit) = [(own, ""), (other, unit)]
                .into_iter()
                .find(|(name, _)| title.eq_ignore_ascii_case(name))?;
            Some(Self { index, name, unit })
        });
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => Err(format!(
                "the header has both `{}` and `{}`",
                first.name, second.name
            )),
            (first, _) => Ok(first),
        }
    }

    fn require(header: &StringRecord, names: Names) -> Result<Self, String> {
        Self::find(header, names)?.ok_or_else(|| {
            format!(
                "no column is named `{}` or `{}`; the first row must name the columns",
                names.0, names.1
            )
        })
    }

    fn text<'a>(&self, row: &'a StringRecord) -> Option<&'a str> {
        row.get(self.index).filter(|text| !text.is_empty())
    }

    /// Puts the column's name before a problem.
    fn in_column(&self, problem: impl std::fmt::Display) -> String {
        format!("{}: {problem}", self.name)
    }

    fn amount(&self, row: &StringRecord, resource: &str) -> Result<Option<i64>, String> {
        let parse = |text: &str| quantity::parse(resource, &format!("{text}{}", self.unit));
        let problem = |text| {
            self.in_column(format_args!(
                "{text:?} is not an amount; write digits, with a point for decimals"
            ))
        };
        self.text(row)
            .map(|text| parse(text).map_err(|_| problem(text)))
            .transpose()
    }

    /// Reads a number of seconds, or a duration with its units.
    fn time(&self, row: &StringRecord) -> Result<Option<SignedDuration>, String> {
        let parse = |text: &str| match text.parse::<f64>() {
            Ok(seconds) if (0.0..=MAX_DURATION.as_secs_f64()).contains(&seconds) => {
                Ok(SignedDuration::from_millis((seconds * 1000.0) as i64))
            }
            Ok(_) => Err(format!(
                "{text} is not between 0 and ten years; times are seconds from the start"
            )),
            Err(_) => parse_duration(text)
                .map_err(|problem| format!("{problem}, nor a number of seconds")),
        };
        self.text(row)
            .map(|text| parse(text).map_err(|problem| self.in_column(problem)))
            .transpose()
    }
}

struct Table {
    name: Option<Column>,
    cpu: Column,
    memory: Column,
    gpus: Option<Column>,
    start: Column,
    end: Column,
    width: usize,
    specs: BTreeMap<[i64; 3], Arc<PodSpec>>,
}

impl Table {
    fn new(header: &StringRecord) -> Result<Self, String> {
        Ok(Self {
            name: Column::find(header, ("name", "name", ""))?,
            cpu: Column::require(header, CPU)?,
            memory: Column::require(header, MEMORY)?,
            gpus: Column::find(header, GPUS)?,
            start: Column::require(header, START)?,
            end: Column::require(header, END)?,
            width: header.len(),
            specs: BTreeMap::new(),
        })
    }

    fn arrival(&mut self, row: &StringRecord, number: usize) -> Result<Arrival, String> {
        if row.iter().skip(self.width).any(|cell| !cell.is_empty()) {
            return Err(format!(
                "it has {} cells, and the header has {}",
                row.len(),
                self.width
            ));
        }
        let needed = |column: &Column, resource| {
            column
                .amount(row, resource)?
                .ok_or_else(|| column.in_column("it is empty"))
        };
        let gpus = self
            .gpus
            .as_ref()
            .map(|column| column.amount(row, keys::NVIDIA_GPU))
            .transpose()?
            .flatten();
        let shape @ [cpu, memory, gpus] = [
            needed(&self.cpu, keys::CPU)?,
            needed(&self.memory, keys::MEMORY)?,
            gpus.unwrap_or(0),
        ];
        let start = self
            .start
            .time(row)?
            .ok_or_else(|| self.start.in_column("it is empty"))?;
        let end = self.end.time(row)?;
        if end.is_some_and(|end| end < start) {
            return Err(self
                .end
                .in_column(format_args!("it is before {}", self.start.name)));
        }
        // The row's number makes the name unique, since names may repeat in a trace.
        let name = format!(
            "{}-{number}",
            self.name
                .as_ref()
                .and_then(|column| column.text(row))
                .unwrap_or("pod")
        );
        let spec = self
            .specs
            .entry(shape)
            .or_insert_with(|| plain_pod(cpu, memory, gpus).into())
            .clone();
        Ok(Arrival {
            name,
            spec,
            start,
            end,
        })
    }
}

impl Arrivals {
    pub fn read(file: impl Read) -> Result<Self, ScriptError> {
        let text = read_text(file)?;
        // No column's name has a semicolon or a tab in it, so the header shows the delimiter.
        let header = text
            .lines()
            .find(|line| !line.starts_with('#') && line.contains(char::is_alphabetic));
        let delimiter = b",;\t"
            .iter()
            .find(|it| header.is_some_and(|line| line.as_bytes().contains(it)));
        let mut reader = ReaderBuilder::new();
        reader.delimiter(delimiter.copied().unwrap_or(b','));
        reader
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .comment(Some(b'#'));
        let mut table = None;
        let mut arrivals = Vec::new();
        for row in reader.from_reader(text.as_bytes()).records() {
            let row = row.map_err(|error| ScriptError::Whole(error.to_string()))?;
            let on_line = |message| at(line_of(&text, &row), message);
            match &mut table {
                _ if row.iter().all(str::is_empty) => {}
                None => table = Some(Table::new(&row).map_err(on_line)?),
                Some(table) => {
                    arrivals.push(table.arrival(&row, arrivals.len() + 1).map_err(on_line)?)
                }
            }
        }
        table
            .map(|_| Self(arrivals))
            .ok_or_else(|| ScriptError::Whole("it is empty".into()))
    }

    /// Leaves out the beginning of the trace. Pods that exist at the new start are created at once.
    pub fn skip(mut self, length: SignedDuration) -> Self {
        let shift = |time: SignedDuration| time.saturating_sub(length).max(SignedDuration::ZERO);
        for pod in &mut self.0 {
            pod.start = shift(pod.start);
            pod.end = pod.end.map(shift);
        }
        self
    }

    /// Returns the time at which the last pod is created or deleted.
    pub fn length(&self) -> SignedDuration {
        self.0
            .iter()
            .map(|pod| pod.end.unwrap_or(pod.start))
            .max()
            .unwrap_or_default()
    }

    /// Puts the pods on the simulator's clock. Each gets a ReplicaSet of its own, so it comes back
    /// if it is evicted before its end.
    pub fn schedule(self, sim: &mut Sim) {
        for Arrival {
            name,
            spec,
            start,
            end,
        } in self.0.into_iter().filter(|pod| pod.end != Some(pod.start))
        {
            let set = Object::Workload(workload("ReplicaSet", name, 1, spec).into());
            let key = set.key();
            sim.after(start, move |sim| sim.apply(set));
            if let Some(end) = end {
                sim.after(end, move |sim| sim.delete(&key));
            }
        }
    }
}

/// Finds a row's line. The CSV reader's own position is where it began to look for the row, which
/// is before any blank lines and comments.
fn line_of(text: &str, row: &StringRecord) -> u64 {
    let (line, byte) = row.position().map_or((1, 0), |position| {
        (position.line(), position.byte() as usize)
    });
    let passed = text
        .get(byte..)
        .unwrap_or_default()
        .lines()
        .take_while(|it| it.is_empty() || it.starts_with('#'));
    line + passed.count() as u64
}
