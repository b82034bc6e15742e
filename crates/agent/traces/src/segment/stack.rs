//! Parses the stack traces that each language prints.

/// One exception of a stack trace.
#[derive(Debug, Default, PartialEq)]
pub struct Exception<'a> {
    pub kind: &'a str,
    pub message: &'a str,
    /// The frames, with the innermost first.
    pub frames: Vec<Frame<'a>>,
}

/// One call in a stack trace. Its line is 0 if the trace gives none.
#[derive(Debug, PartialEq)]
pub struct Frame<'a> {
    pub label: &'a str,
    pub path: &'a str,
    pub line: u32,
}

const MAX_CAUSES: usize = 32;
const PYTHON_LINKS: [&str; 2] = [
    "\nDuring handling of the above exception, another exception occurred:",
    "\nThe above exception was the direct cause of the following exception:",
];

/// Returns the exception that was thrown, followed by each of its causes. `language` is the
/// resource's `telemetry.sdk.language`.
pub fn parse<'a>(language: &str, trace: &'a str) -> Vec<Exception<'a>> {
    let single = |frames| {
        vec![Exception {
            frames,
            ..Exception::default()
        }]
    };
    match language {
        "java" | "php" => trace
            .split("\nCaused by: ")
            .take(MAX_CAUSES)
            .map(java)
            .collect(),
        "python" => {
            let sections = trace
                .rsplit(PYTHON_LINKS[0])
                .flat_map(|part| part.rsplit(PYTHON_LINKS[1]));
            sections.take(MAX_CAUSES).map(python).collect()
        }
        "nodejs" | "javascript" | "webjs" => {
            single(trace.lines().filter_map(javascript_frame).collect())
        }
        "dotnet" => single(trace.lines().filter_map(dotnet_frame).collect()),
        "go" => single(go_frames(trace)),
        _ => single(Vec::new()),
    }
}

fn exception<'a>(heading: &'a str, frames: Vec<Frame<'a>>) -> Exception<'a> {
    let (kind, message) = heading.split_once(':').unwrap_or((heading, ""));
    Exception {
        kind: kind.trim(),
        message: message.trim(),
        frames,
    }
}

/// Builds a frame from a `place` of the form `path` or `path:line`.
fn frame<'a>(label: &'a str, place: &'a str) -> Frame<'a> {
    let numbered = place
        .rsplit_once(':')
        .and_then(|(path, line)| Some((path, line.parse().ok()?)));
    let (path, line) = numbered.unwrap_or((place, 0));
    Frame { label, path, line }
}

/// Parses frames like `\tat java.base/java.lang.Thread.run(Thread.java:833)`. The frames of
/// suppressed exceptions start with two tabs, and are skipped.
fn java(section: &str) -> Exception<'_> {
    let frames = section.lines().filter_map(|line| {
        let (label, place) = line
            .strip_prefix("\tat ")?
            .strip_suffix(')')?
            .split_once('(')?;
        Some(frame(
            label
                .split_once('/')
                .map_or(label, |(_, label)| label.trim_start_matches('/')),
            place,
        ))
    });
    exception(
        section.split("\n\t").next().unwrap_or_default(),
        frames.collect(),
    )
}

/// Parses frames like `  File "/app/main.py", line 7, in handle`. The exception's type and message
/// come after them.
fn python(section: &str) -> Exception<'_> {
    let frames = section.lines().rev().filter_map(|line| {
        let (path, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, label) = rest.split_once(", in ").unwrap_or((rest, ""));
        Some(Frame {
            label,
            path,
            line: line.parse().unwrap_or(0),
        })
    });
    let mut heading = section
        .rfind("\n  File \"")
        .map_or(section, |last| &section[last + 1..]);
    while heading.starts_with("  ") {
        heading = heading.split_once('\n').map_or("", |(_, rest)| rest);
    }
    exception(heading, frames.collect())
}

/// Parses `    at handle (/app/main.js:7:11)` or `    at /app/main.js:7:11`.
fn javascript_frame(line: &str) -> Option<Frame<'_>> {
    let call = line.strip_prefix("    at ")?;
    let (label, place) = call
        .strip_suffix(')')
        .and_then(|call| call.split_once(" ("))
        .unwrap_or(("", call));
    let with_column = frame(label, place);
    Some(
        Some(frame(label, with_column.path))
            .filter(|frame| frame.line > 0)
            .unwrap_or(with_column),
    )
}

/// Parses `   at Shop.Cart.Add(Item item) in /src/Cart.cs:line 7`.
fn dotnet_frame(line: &str) -> Option<Frame<'_>> {
    let call = line.trim().strip_prefix("at ")?;
    let (label, place) = call
        .split_once(") in ")
        .map_or((call, ""), |(start, place)| (&call[..=start.len()], place));
    let (path, line) = place.rsplit_once(":line ").unwrap_or((place, ""));
    if !label.contains('(') {
        return None;
    }
    Some(Frame {
        label,
        path,
        line: line.parse().unwrap_or(0),
    })
}

/// Parses pairs of lines like `main.handle(0x1)` and `\t/app/main.go:7 +0x1d`.
fn go_frames(trace: &str) -> Vec<Frame<'_>> {
    let frames = trace
        .lines()
        .zip(trace.lines().skip(1))
        .filter_map(|(label, place)| {
            let place = place.strip_prefix('\t')?;
            Some(frame(
                label,
                place.rsplit_once(" +0x").map_or(place, |(place, _)| place),
            ))
        });
    frames.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(language: &str, trace: &str) -> Vec<String> {
        let show = |Exception {
                        kind,
                        message,
                        frames,
                    }| {
            let frames: Vec<_> = frames
                .iter()
                .map(|at| format!("{}@{}:{}", at.label, at.path, at.line))
                .collect();
            format!("{kind}|{message}|{}", frames.join(" "))
        };
        parse(language, trace).into_iter().map(show).collect()
    }

    #[test]
    fn java_causes_follow_in_order_without_the_suppressed() {
        let trace = "a.Failed: no\r\n\tat a.Cart.add(Cart.java:12)\r\n\tat \
                     java.base/a.B.run(Native Method)\r\n\tSuppressed: a.Other\r\n\t\tat \
                     a.C.close(C.java:1)\r\nCaused by: java.io.IOException: two\nlines: \
                     here\r\n\tat app//a.Db.get(Db.java:3)\r\n\t... 2 more\r\n";
        let expected = [
            "a.Failed|no|a.Cart.add@Cart.java:12 a.B.run@Native Method:0",
            "java.io.IOException|two\nlines: here|a.Db.get@Db.java:3",
        ];
        assert_eq!(shown("java", trace), expected);
    }

    #[test]
    fn python_is_read_from_the_end() {
        let trace = "Traceback (most recent call last):\n  File \"/a,b.py\", line 2, in get\n    \
                     d[1]\n    ~^^^\nKeyError: 1\n\nThe above exception was the direct cause of \
                     the following exception:\n\nTraceback (most recent call last):\n  File \
                     \"/m.py\", line 9, in <module>\n  File \"/m.py\", line 4, in f\nValueError\n";
        assert_eq!(
            shown("python", trace),
            [
                "ValueError||f@/m.py:4 <module>@/m.py:9",
                "KeyError|1|get@/a,b.py:2"
            ]
        );
    }

    #[test]
    fn javascript_dotnet_and_go_frames() {
        let node =
            "Error: no\n    at add (node:internal/a:7:11)\n    at C:\\m.js:3:1\n    at f (native)";
        assert_eq!(
            shown("nodejs", node),
            ["||add@node:internal/a:7 @C:\\m.js:3 f@native:0"]
        );
        let dotnet = "System.Exception: at fault\n   at A.B(Int32 x) in C:\\a in b\\B.cs:line \
                      7\r\n   at A.C()\n";
        assert_eq!(
            shown("dotnet", dotnet),
            ["||A.B(Int32 x)@C:\\a in b\\B.cs:7 A.C()@:0"]
        );
        let go = "goroutine 1 [running]:\nmain.f(0x1)\n\t/app/m.go:7 \
                  +0x1d\nmain.main()\n\t/app/m.go:2\n";
        assert_eq!(
            shown("go", go),
            ["||main.f(0x1)@/app/m.go:7 main.main()@/app/m.go:2"]
        );
    }
}
