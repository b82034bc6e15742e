//! Masks passwords, tokens and keys in text that is shown or stored.

use std::borrow::Cow;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use joiner_model::secrets::{MASK, SECRET_PATTERNS};
use regex::{Captures, Regex};

use crate::is_harmless_value;

/// Matches the end of the name of a variable, flag or key whose value is a secret.
const NAME: &str = "(?:pass(?:word|wd|phrase)?|pwd|secret|token|credentials?|signature|[_.-]auth|[_-]pat|\
    (?:api|access|secret|private|license|licence|account|auth|client|encryption|signing|shared|app|master)[_.-]?key|\
    _key|key[_-]data|activation[_-]?code|connection[_-]?string|[_-]dsn|webhook[_-]?url)(?:[_-]?(?:b64|base64|value))?";

/// Matches an environment variable with a secret word anywhere in its name, such as
/// `SECRET_KEY_BASE`. Names that end in one of [`HARMLESS_ENDS`] are exempt.
const VARIABLE: &str = "[A-Z0-9_]*(?:PASSWORD|PASSWD|SECRET|TOKEN|API_?KEY|PRIVATE_KEY)[A-Z0-9_]*";
const HARMLESS_ENDS: [&str; 9] = [
    "_FILE", "_PATH", "_DIR", "_NAME", "_ARN", "_URL", "_TTL", "_SECONDS", "_ENABLED",
];

/// Matches a value. It is either quoted, perhaps with escaped quotes or cut short, or it runs up to
/// the next space.
const VALUE: &str =
    r#"(?:\\+"[^"\n]*"?|""[^"\s,][^"\n]*"*|"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|[^\s"']+)"#;

/// The patterns of secrets: those that the boot log shippers have too, and then those for which
/// user data has no room. In each, the capture group `secret` is what is masked.
static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let shared = SECRET_PATTERNS.map(|it| {
        let line = format!(
            "(?imR)(?<shared>{})(?<secret>{}){}",
            it.before, it.secret, it.after
        );
        line.replace("[^", r"[^\r\n")
    });
    let own = [
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?<secret>.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\z)".to_owned(),
        r"(?is)<(?:\w*password|\w*secret|\w*token)>(?<secret>[^<]+)</".to_owned(),
        r"(?i)\b(?:bearer|authorization\W{1,6}(?:basic|token))\s+(?<secret>[\w.~+/=-]{8,})".to_owned(),
        r"://[^\s/:@]*:(?<secret>[^\s/]+)@".to_owned(),
        r"\b\w+:(?<secret>\S+)@(?:tcp|unix)\(".to_owned(),
        r"(?i)\b(?:jdbc:oracle:\w+:|sqlplus )\w+/(?<secret>\S+)@".to_owned(),
        format!(r#"(?i){NAME}s?\\*["']*[ \t]*[=:][ \t]*(?<secret>\[[^\n]*\]|\{{[^\n]*\}})"#),
        r"(?i)(?:\b(?:requirepass|masterauth|identified by)|\bredis-cli\b[^\n]*? -a)[ \t]+(?<secret>\S+)".to_owned(),
        format!(r"(?im){NAME}:[ \t]*[|>][+-]?(?<secret>(?:\r?\n[ \t]+[^\s:]+[ \t]*\r?$)+)"),
        format!(r#"(?i)(?<prose>[a-z][ /])?[\w.-]*?(?<name>{NAME})\\*["']*[ \t]*(?<link>=|:)[ \t]*(?<secret>{VALUE})"#),
        format!(r#"(?i)(?:^|\s)--?[\w-]*{NAME}[ \t]+(?<secret>[^\s"'(-]\S*|"[^"\n]*"?|'[^'\n]*'?)"#),
        format!(r#"(?i)(?:configure set \S*{NAME}|SetEnvironmentVariable\(\s*["']\w*{NAME}["'],)\s*(?<secret>{VALUE})"#),
        format!(r"(?i)ConvertTo-SecureString(?:\s+-\w+)*\s+(?<secret>{VALUE})"),
        format!(r"(?i)(?:\bnet user \S+|\b(?:login|sshpass)\b[^\n]*? -p)[ \t]+(?<secret>{VALUE})"),
        r#"\bcurl\b[^\n]*? (?:-u|--user)[ =]["']?[^\s:]+:(?<secret>[^\s"']+)"#.to_owned(),
        format!(r#"\b(?<variable>{VARIABLE})\\*["']*[ \t]*[=:][ \t]*(?<secret>{VALUE})"#),
        r"--(?:creds|user)(?:[ =]|#040)[^\s:]+:(?<secret>\S+)".to_owned(),
        format!(r"(?i)\becho\s+(?<secret>{VALUE})\s*\|[^\n]*(?:passwd|password-stdin)"),
        r"\b(?<secret>(?:AKIA|ASIA)[A-Z0-9]{16}|k8s-aws-v1\.[\w=-]+|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|xox[a-z]-[\w-]{10,}|(?:IQoJb3|FwoGZX)[\w+/=]{40,})"
            .to_owned(),
        r"(?i)hooks\.slack\.com/services/(?<secret>\S+)".to_owned(),
    ];
    shared
        .iter()
        .chain(&own)
        .map(|pattern| Regex::new(&ascii(pattern)).expect("the patterns of secrets are valid"))
        .collect()
});

static ENCODED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("[0-9A-Za-z+/]{16,}={0,2}").expect("the pattern of base64 is valid")
});

/// Makes `\w` and `\b` match only ASCII. Their Unicode forms would make the patterns many times
/// larger and slower, and the names of secrets are ASCII.
fn ascii(pattern: &str) -> String {
    pattern
        .replace(r"\w", "[0-9A-Za-z_]")
        .replace(r"\b", r"(?-u:\b)")
}

/// Replaces passwords, tokens and keys in a line or a whole script by [`MASK`].
pub fn mask(text: &str) -> Cow<'_, str> {
    let mut text = hide_blocks(text);
    for pattern in PATTERNS.iter() {
        if let Cow::Owned(masked) = pattern.replace_all(&text, hide) {
            text = Cow::Owned(masked);
        }
    }
    match ENCODED.replace_all(&text, hide_encoded) {
        Cow::Owned(masked) if masked != text => Cow::Owned(masked),
        _ => text,
    }
}

/// Masks the lines of a list, a map or a text that is nested under the name of a secret.
fn hide_blocks(text: &str) -> Cow<'_, str> {
    static OPENING: LazyLock<Regex> = LazyLock::new(|| {
        let key = format!(r#"[ \t]*(?:- )?["']?[\w.-]*{NAME}s?["']?"#);
        let pattern = format!(r"(?imR)^{key}[ \t]*[:=][ \t]*(?:[|>][+-]?|[\[{{(])?[ \t]*$");
        Regex::new(&ascii(&pattern)).expect("the pattern of blocks is valid")
    });
    if !OPENING.is_match(text) {
        return Cow::Borrowed(text);
    }
    let mut masked = String::with_capacity(text.len());
    let mut opening = None;
    for line in text.split_inclusive('\n') {
        let content = line.trim();
        if content.is_empty() {
            masked += line;
        } else if opening.is_some_and(|opening| is_nested_under(opening, line)) {
            masked += &line.replacen(content, MASK, 1);
        } else {
            opening = OPENING.is_match(line).then_some(line);
            masked += line;
        }
    }
    Cow::Owned(masked)
}

/// Whether `line` is part of the block that the line `opening` begins. YAML lets a list's items
/// stand as far left as its key.
pub fn is_nested_under(opening: &str, line: &str) -> bool {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let is_item = |line: &str| line.trim_start().starts_with("- ");
    indent(line) > indent(opening)
        || indent(line) == indent(opening) && is_item(line) && !is_item(opening)
}

/// Masks a whole run of base64 if it decodes to text with a secret, or is no text and looks random.
/// Scripts are often encoded so, as in Bottlerocket's settings.
fn hide_encoded(found: &Captures) -> String {
    let decoded = BASE64_STANDARD
        .decode(&found[0])
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    if decoded.map_or_else(
        || looks_random(found[0].as_bytes()),
        |text| mask(&text) != text,
    ) {
        MASK.to_owned()
    } else {
        found[0].to_owned()
    }
}

/// Whether text mixes both cases and digits as a generated key does, and no name, path or
/// hexadecimal id.
fn looks_random(text: &[u8]) -> bool {
    let count = |is_of_class: fn(&u8) -> bool| text.iter().filter(|it| is_of_class(it)).count();
    let starts_word = |pair: &&[u8]| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    count(u8::is_ascii_digit) > 0
        && count(u8::is_ascii_lowercase).min(count(u8::is_ascii_uppercase)) >= text.len() / 5
        && text.windows(2).filter(starts_word).count() * 4 >= text.len()
}

/// Whether a variable or key of this name holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    static WHOLE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!("(?i:{NAME})$|^{VARIABLE}$")).expect("the pattern of names is valid")
    });
    WHOLE.is_match(name) && !is_harmless(name)
}

fn is_harmless(variable: &str) -> bool {
    !variable.ends_with("WEBHOOK_URL") && HARMLESS_ENDS.iter().any(|end| variable.ends_with(end))
}

fn hide(found: &Captures) -> String {
    let whole = found.get_match();
    let is_harmless = found
        .name("variable")
        .is_some_and(|name| is_harmless(name.as_str()));
    // The shared patterns are wide. What they let pass still meets the patterns that know names.
    let is_harmless = is_harmless
        || found.name("shared").is_some()
            && is_harmless_value(found["secret"].trim_matches(['"', '\'']));
    match found.name("secret") {
        Some(secret) if !is_harmless && !is_sentence(found, secret.as_str()) => {
            let text = whole.as_str();
            format!(
                "{}{MASK}{}",
                &text[..secret.start() - whole.start()],
                &text[secret.end() - whole.start()..]
            )
        }
        _ => whole.as_str().to_owned(),
    }
}

/// Whether a match is only part of a sentence. Go chains its errors with colons, as in "failed to
/// verify token: received status 403", where "received" is no secret.
fn is_sentence(found: &Captures, value: &str) -> bool {
    let part = |name| found.name(name).map_or("", |part| part.as_str());
    let is_word = value.len() < 24
        && value
            .trim_end_matches([':', ','])
            .chars()
            .all(|c| c.is_ascii_alphabetic());
    !part("prose").is_empty()
        && part("link") == ":"
        && ["token", "Token", "credentials"].contains(&part("name"))
        && is_word
}
