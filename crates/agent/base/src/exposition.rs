//! A streaming parser of Prometheus' text format. An API server's page is tens of megabytes, so it
//! is never held whole.

use std::borrow::Cow;

const MAX_LINE_BYTES: usize = 64 << 10;
const SUFFIXES: [&str; 5] = ["_bucket", "_sum", "_count", "_total", "_created"];

/// The type that a `# TYPE` line gives a family of metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MetricType {
    Counter,
    Gauge,
    Histogram,
    Summary,
    #[default]
    Untyped,
}

/// One line of a page: a series and its value.
#[derive(Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// The name in the `# TYPE` line: `name` without `_bucket`, `_sum` or `_count`.
    pub family: &'a str,
    pub kind: MetricType,
    pub labels: Vec<(&'a str, Cow<'a, str>)>,
    pub value: f64,
}

impl Sample<'_> {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels
            .iter()
            .find(|(own, _)| *own == key)
            .map(|(_, value)| value.as_ref())
    }
}

/// Turns the chunks of one page into samples.
#[derive(Default)]
pub struct Parser {
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    overlong: bool,
    family: String,
    kind: MetricType,
    wanted: Option<fn(&str) -> bool>,
    /// The number of lines that were skipped because they are malformed or over 64 KiB.
    pub bad_lines: u64,
}

impl Parser {
    /// Skips the samples whose name is not `wanted`, without reading their labels.
    pub fn only(wanted: fn(&str) -> bool) -> Self {
        Self {
            wanted: Some(wanted),
            ..Self::default()
        }
    }

    /// Parses the next chunk of a page. A chunk may end anywhere, even within a line.
    pub fn feed(&mut self, mut chunk: &[u8], visit: &mut impl FnMut(Sample)) {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            if self.partial.is_empty() && !self.overlong && end <= MAX_LINE_BYTES {
                self.line(&chunk[..end], visit);
            } else {
                self.keep(&chunk[..end]);
                self.finish(visit);
            }
            chunk = &chunk[end + 1..];
        }
        self.keep(chunk);
    }

    /// Parses the last line, if it has no line break.
    pub fn finish(&mut self, visit: &mut impl FnMut(Sample)) {
        let line = std::mem::take(&mut self.partial);
        if std::mem::take(&mut self.overlong) {
            self.bad_lines += 1;
        } else {
            self.line(&line, visit);
        }
    }

    fn keep(&mut self, piece: &[u8]) {
        self.overlong |= self.partial.len() + piece.len() > MAX_LINE_BYTES;
        if !self.overlong {
            self.partial.extend_from_slice(piece);
        }
    }

    fn line(&mut self, line: &[u8], visit: &mut impl FnMut(Sample)) {
        let line = line.trim_ascii();
        if line.is_empty() || line.starts_with(b"#") {
            return self.comment(str::from_utf8(line).unwrap_or_default());
        }
        if str::from_utf8(line)
            .ok()
            .and_then(|line| self.sample(line, visit))
            .is_none()
        {
            self.bad_lines += 1;
        }
    }

    fn comment(&mut self, line: &str) {
        let mut words = line.split_ascii_whitespace().skip(1);
        if let (Some("TYPE"), Some(family), Some(kind)) = (words.next(), words.next(), words.next())
        {
            family.clone_into(&mut self.family);
            self.kind = match kind {
                "counter" => MetricType::Counter,
                "gauge" => MetricType::Gauge,
                "histogram" => MetricType::Histogram,
                "summary" => MetricType::Summary,
                _ => MetricType::Untyped,
            };
        }
    }

    fn sample(&self, line: &str, visit: &mut impl FnMut(Sample)) -> Option<()> {
        let (name, rest) = identifier(line)?;
        if self.wanted.is_some_and(|wanted| !wanted(name)) {
            return Some(());
        }
        let (labels, rest) = match rest.trim_ascii_start().strip_prefix('{') {
            Some(rest) => labels(rest)?,
            None => (Vec::new(), rest.strip_prefix([' ', '\t'])?),
        };
        let value = rest.split_ascii_whitespace().next()?.parse().ok()?;
        let belongs = |suffix: &str| {
            suffix.is_empty() || self.kind != MetricType::Gauge && SUFFIXES.contains(&suffix)
        };
        let typed = !self.family.is_empty() && name.strip_prefix(&self.family).is_some_and(belongs);
        let family = if typed { self.family.as_str() } else { name };
        let kind = if typed {
            self.kind
        } else {
            MetricType::Untyped
        };
        visit(Sample {
            name,
            family,
            kind,
            labels,
            value,
        });
        Some(())
    }
}

fn identifier(text: &str) -> Option<(&str, &str)> {
    let end = text
        .bytes()
        .position(|byte| !(byte.is_ascii_alphanumeric() || byte == b'_' || byte == b':'));
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    name.starts_with(|first: char| !first.is_ascii_digit())
        .then_some((name, rest))
}

type Labels<'a> = Vec<(&'a str, Cow<'a, str>)>;

/// Reads from after the opening brace to after the closing one.
fn labels(mut text: &str) -> Option<(Labels<'_>, &str)> {
    let mut labels = Vec::new();
    loop {
        text = text.trim_ascii_start();
        if let Some(rest) = text.strip_prefix('}') {
            return Some((labels, rest));
        }
        let (key, rest) = identifier(text)?;
        let (value, rest) = quoted(
            rest.trim_ascii_start()
                .strip_prefix('=')?
                .trim_ascii_start()
                .strip_prefix('"')?,
        )?;
        labels.push((key, value));
        let rest = rest.trim_ascii_start();
        text = rest
            .strip_prefix(',')
            .or(rest.starts_with('}').then_some(rest))?;
    }
}

/// Reads from after the opening quote to after the closing one.
fn quoted(text: &str) -> Option<(Cow<'_, str>, &str)> {
    let special = memchr::memchr2(b'"', b'\\', text.as_bytes())?;
    if let Some(rest) = text[special..].strip_prefix('"') {
        return Some((Cow::Borrowed(&text[..special]), rest));
    }
    let mut value = String::new();
    let mut letters = text.chars();
    loop {
        match letters.next()? {
            '"' => return Some((Cow::Owned(value), letters.as_str())),
            '\\' => match letters.next()? {
                'n' => value.push('\n'),
                letter @ ('\\' | '"') => value.push(letter),
                letter => value.extend(['\\', letter]),
            },
            letter => value.push(letter),
        }
    }
}

/// Requests a page, and fails on an error status. Errors leave out the URL, whose query may hold a
/// secret.
pub async fn open_page(request: reqwest::RequestBuilder) -> anyhow::Result<reqwest::Response> {
    let answer = request
        .header("accept", "text/plain;version=0.0.4,*/*;q=0.1")
        .send()
        .await;
    let answer = answer.map_err(reqwest::Error::without_url)?;
    anyhow::ensure!(
        answer.status().is_success(),
        "it answers {}",
        answer.status()
    );
    Ok(answer)
}

/// Streams a page through `parser`. It fails on an error status, and once the page is over
/// `max_bytes`.
pub async fn read_page(
    request: reqwest::RequestBuilder,
    parser: &mut Parser,
    max_bytes: u64,
    mut visit: impl FnMut(Sample),
) -> anyhow::Result<()> {
    let mut answer = open_page(request).await?;
    let mut bytes = 0;
    while let Some(chunk) = answer.chunk().await.map_err(|error| error.without_url())? {
        bytes += chunk.len() as u64;
        anyhow::ensure!(
            bytes <= max_bytes,
            "the page is over the limit of {} MiB",
            max_bytes >> 20
        );
        parser.feed(&chunk, &mut visit);
    }
    parser.finish(&mut visit);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_reads_the_same_wherever_it_is_cut_and_bad_lines_are_counted() {
        let long = format!("long{{a=\"{}\"}} 1\n", "x".repeat(70_000));
        let page = format!(
            "# HELP t x\n# TYPE t histogram\nt_bucket{{le=\"+Inf\",}} 3 1700000000\r\nt_sum \
             1.5e3\n{long}tx {{ a = \"é\\\"\\n}}\" }} -Inf\n1a 2\nb{{a=\"x}} 1\nb{{a=\"x\" \
             c=\"y\"}} 1\nc\n# TYPE g gauge\ng 7"
        );
        for size in [1, 7, 4096, page.len()] {
            let mut parser = Parser::default();
            let mut seen = Vec::new();
            let mut visit = |Sample {
                                 name,
                                 family,
                                 kind,
                                 labels,
                                 value,
                             }: Sample| {
                seen.push(format!("{name} {family} {kind:?} {labels:?} {value}"));
            };
            page.as_bytes()
                .chunks(size)
                .for_each(|chunk| parser.feed(chunk, &mut visit));
            parser.finish(&mut visit);
            let expected = [
                r#"t_bucket t Histogram [("le", "+Inf")] 3"#,
                "t_sum t Histogram [] 1500",
                r#"tx tx Untyped [("a", "é\"\n}")] -inf"#,
                "g g Gauge [] 7",
            ];
            assert_eq!(
                (seen, parser.bad_lines),
                (expected.map(String::from).to_vec(), 5)
            );
        }
    }
}
