//! Prints results as a table, JSON or YAML. Results go to stdout, and everything else goes to
//! stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::report::HtmlReport;

/// The `apiVersion` of every JSON and YAML document that a command prints about its own work.
pub const API_VERSION: &str = "joiner.sh/v1";

/// The values of `--output`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

/// The `--output` flag.
#[derive(Debug, clap::Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Table)]
    pub format: Format,
}

/// The `--report` flag, which asks for an HTML page.
#[derive(Debug, clap::Args)]
pub struct ReportArgs {
    /// Also write the result as one self-contained HTML page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl ReportArgs {
    /// Fails if the page's folder does not exist. Commands call this first, so that no long run is
    /// wasted.
    pub fn check(&self) -> Result<()> {
        let folder = self
            .report
            .as_deref()
            .and_then(Path::parent)
            .filter(|it| *it != Path::new("") && !it.is_dir());
        if let Some(folder) = folder {
            bail!("--report: there is no folder {}", folder.display());
        }
        Ok(())
    }

    pub fn write(&self, report: impl FnOnce() -> HtmlReport) -> Result<()> {
        let Some(path) = &self.report else {
            return Ok(());
        };
        std::fs::write(path, report().html())
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Versioned<'a, T> {
    api_version: &'static str,
    #[serde(flatten)]
    data: &'a T,
}

impl OutputArgs {
    /// Prints `data` as JSON or YAML, with an `apiVersion` on top. For the table format it prints
    /// the text that `as_text` returns.
    pub fn print<T: Serialize>(&self, data: &T, as_text: impl FnOnce() -> String) -> Result<()> {
        let document = Versioned {
            api_version: API_VERSION,
            data,
        };
        print(&match self.format {
            Format::Table => printable(&as_text()),
            Format::Json => serde_json::to_string_pretty(&document)?,
            Format::Yaml => serde_saphyr::to_string(&document)?,
        })
    }
}

/// Prints `text` with one newline at its end. It is not an error if the reader closes the pipe
/// early, as `head` does.
pub fn print(text: &str) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match writeln!(out, "{}", text.trim_end_matches('\n')).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Formats aligned columns without borders, as kubectl does. No newline follows the last row.
pub fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = impl AsRef<str>>>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.to_vec());
    for row in rows {
        table.add_row(row.into_iter().map(|cell| one_line(cell.as_ref())));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

pub fn note(message: impl Display) {
    print_labeled("note", message);
}

pub fn warn(message: impl Display) {
    print_labeled("warning", message);
}

pub fn error(message: impl Display) {
    print_labeled("error", message);
}

/// Prints `label: message` to stderr, on one line.
pub fn print_labeled(label: &str, message: impl Display) {
    print_labeled_lines(label, &one_line(&message.to_string()));
}

/// Prints a label and a text of several lines to stderr.
pub fn print_labeled_lines(label: &str, text: &str) {
    // There is nowhere left to report a closed stderr.
    let _ = writeln!(io::stderr(), "{label}: {}", printable(text));
}

/// Joins lines, so that a name within one cannot begin another.
pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let escaped = lines.into_iter().map(|line| one_line(line.as_ref()));
    escaped.collect::<Vec<_>>().join("\n")
}

/// Escapes the characters that would end a line, steer the terminal or reverse the text. Names come
/// from users' files, and must not forge a row or a message.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// Escapes each line of a text.
fn printable(text: &str) -> String {
    lines(text.split('\n'))
}
