//! Masks passwords, tokens and keys in text that is shown or stored.

use std::borrow::Cow;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex::{Captures, Regex};

/// The text that replaces a secret.
pub const MASK: &str = "***";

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

/// The patterns of secrets. In each, the capture group `secret` is what is masked.
static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    [
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?<secret>.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\z)".to_owned(),
        r"(?is)<(?:\w*password|\w*secret|\w*token)>(?<secret>[^<]+)</".to_owned(),
        r"(?i)\b(?:bearer|authorization\W{1,6}(?:basic|token))\s+(?<secret>[\w.~+/=-]{8,})".to_owned(),
        r"://[^\s/:@]*:(?<secret>[^\s/]+)@".to_owned(),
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
    ]
    .iter()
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
    let mut text = Cow::Borrowed(text);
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

/// Masks a whole run of base64 if it decodes to text with a secret. Scripts are often encoded so,
/// as in Bottlerocket's settings.
fn hide_encoded(found: &Captures) -> String {
    let decoded = BASE64_STANDARD
        .decode(&found[0])
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    if decoded.is_some_and(|text| mask(&text) != text) {
        MASK.to_owned()
    } else {
        found[0].to_owned()
    }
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
