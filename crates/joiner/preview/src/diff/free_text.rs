//! Reduces text that users wrote freely, such as an argument, a script or a configuration file, to
//! its plainly harmless parts.

use std::sync::LazyLock;

use joiner_diagnose_logs::{
    MASK, is_harmless_value, is_nested_under, is_plain_name, sounds_secret,
};
use regex::{Captures, Regex};
use serde_json::Number;

/// The short flags that common clients take a password with.
const PASSWORD_FLAGS: [&str; 4] = ["-a", "-p", "-P", "-w"];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns of free text are valid")
}

/// Returns the text with [`MASK`] in place of all that is not plainly harmless. It keeps its number
/// of lines.
pub fn harmless_parts(text: &str) -> String {
    if !text.trim_end().contains('\n') {
        return single_value(text.trim_end()) + &text[text.trim_end().len()..];
    }
    let mut shown = String::with_capacity(text.len());
    // The last line that names a secret, and whether the line before goes on in this one.
    let mut opening = None;
    let mut is_continued = false;
    for line in text.split_inclusive('\n') {
        let content = line.trim();
        if content.is_empty() {
            shown += line;
            continue;
        }
        let is_hidden = is_continued || opening.is_some_and(|it| is_nested_under(it, line));
        let part = match is_hidden {
            true => MASK.to_owned(),
            false => line_of_file(content),
        };
        if !is_hidden {
            opening = sounds_secret(content).then_some(line);
        }
        is_continued = opening.is_some() && content.ends_with(['\\', '=', '[', '(']);
        shown += &line.replacen(content, &part, 1);
    }
    shown
}

/// Shows a value of one line. Unless it is flags or a URL, it is shown whole or not at all, since a
/// part of it could be a part of a password.
fn single_value(value: &str) -> String {
    let shown = words(value);
    let is_flags = value.starts_with('-') && shown.starts_with('-');
    if shown == value || is_flags || !value.contains(char::is_whitespace) {
        shown
    } else {
        MASK.to_owned()
    }
}

/// Shows a line of a script or of a configuration file, which may begin with a name.
fn line_of_file(line: &str) -> String {
    // Base64 may end in `=`, which is no assignment.
    static NAMED: LazyLock<Regex> = LazyLock::new(|| {
        regex(concat!(
            r#"^(?<head>(?:- |export |\$env:)?["']?(?<name>[0-9A-Za-z_./-]+)["']?"#,
            r"(?::(?: +|$)| += +|=))(?<value>[^=].*)?$",
        ))
    });
    let section = line.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    if section.is_some_and(|name| name.contains('.') && is_plain_name(name)) {
        return line.to_owned();
    }
    let Some(found) = NAMED.captures(line) else {
        return words(line);
    };
    let (head, name) = (&found["head"], &found["name"]);
    let value = found.name("value").map_or("", |it| it.as_str());
    if !is_plain_name(name) || value.is_empty() && head.ends_with('=') {
        MASK.to_owned()
    } else {
        format!("{head}{}", value_of(name, value, single_value))
    }
}

/// Shows a value that has a name.
fn value_of(name: &str, value: &str, show: fn(&str) -> String) -> String {
    if sounds_secret(name) && !["", "true", "false"].contains(&value) {
        MASK.to_owned()
    } else {
        show(value)
    }
}

/// Shows words up to the first that is not harmless. What follows that one may be its argument.
fn words(text: &str) -> String {
    let mut shown = String::new();
    let mut is_secret = false;
    for piece in text.split_inclusive(char::is_whitespace) {
        let own = piece.trim_end();
        let part = match is_secret && !own.is_empty() {
            true => MASK.to_owned(),
            false => word(own),
        };
        if part != own {
            return shown + &part;
        }
        is_secret |= takes_secret(own);
        shown += piece;
    }
    shown
}

/// Whether the argument after this one is a secret.
pub fn takes_secret(argument: &str) -> bool {
    PASSWORD_FLAGS.contains(&argument) || !argument.contains('=') && sounds_secret(argument)
}

/// Shows one word, which may be a flag with its value.
fn word(word: &str) -> String {
    static FLAG: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^(?:--|-D|-XX:[+-]?)(?<name>[0-9A-Za-z_.-]+)(?:=(?<value>.*))?$"));
    static SHORT_FLAG: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^-(?:[A-Za-z]|Xm[sx][0-9]{1,5}[kmgKMG])$"));
    if SHORT_FLAG.is_match(word) {
        return word.to_owned();
    }
    let Some(flag) = FLAG.captures(word).filter(|it| is_plain_name(&it["name"])) else {
        return atom(word);
    };
    match flag.name("value") {
        Some(value) => {
            word[..value.start()].to_owned() + &value_of(&flag["name"], value.as_str(), atom)
        }
        None if word.starts_with("-D") => MASK.to_owned(),
        None => word.to_owned(),
    }
}

/// Shows a value without spaces. Of a URL, the host is shown if it is a plain name.
fn atom(text: &str) -> String {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"^[a-z]{2,10}://(?<host>[a-z0-9.-]+)(?::[0-9]{1,5})?(?<path>/[^@]*)?$")
    });
    let bare = text
        .trim_start_matches("#!")
        .trim_end_matches([',', ';'])
        .trim_matches(['"', '\'']);
    let is_syntax = bare.len() <= 3 && bare.chars().all(|c| c.is_ascii_punctuation());
    if is_syntax || is_harmless_value(bare) {
        return text.to_owned();
    }
    let is_plain = |host: &str| is_plain_name(host) || is_harmless_value(host);
    let Some(url) = URL.captures(bare).filter(|url| is_plain(&url["host"])) else {
        return MASK.to_owned();
    };
    match url.name("path") {
        Some(path) if !is_harmless_value(path.as_str()) => {
            format!("{}/{MASK}", &bare[..path.start()])
        }
        _ => text.to_owned(),
    }
}

/// Whether a number has too few digits to be a key.
pub fn is_small(number: &Number) -> bool {
    is_harmless_value(&number.to_string())
}

/// Whether the text holds the manifest of a Secret.
pub fn quotes_secret_object(text: &str) -> bool {
    static KIND: LazyLock<Regex> =
        LazyLock::new(|| regex(r#"kind[\\"']*\s*:\s*[\\"']*Secret(?:[^A-Za-z]|$)"#));
    KIND.is_match(text) && (text.contains("data") || text.contains("Data"))
}

/// Masks what an error message quotes. Unless `all` is set, harmless values stay.
pub fn without_quotations(message: &str, all: bool) -> String {
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| regex(r#""(?:[^"\\]|\\.)*"|`[^`]*`|(?-u:\B)'[^']*'"#));
    let hide = |found: &Captures| {
        let (quote, text) = (&found[0][..1], &found[0][1..found[0].len() - 1]);
        match all || words(text) != text {
            true => format!("{quote}{MASK}{quote}"),
            false => found[0].to_owned(),
        }
    };
    QUOTED.replace_all(message, hide).into_owned()
}
