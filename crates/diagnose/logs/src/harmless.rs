//! Tells what is plainly no secret. A list of suspicious names cannot be complete, so where users
//! write freely, only a value of one of these few forms may be shown.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

static WORDS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    include_str!("../data/harmless-words.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect()
});

/// Matches a word in lower case, as names of hosts, images and files have them.
const WORD: &str = "(?:[a-z]{1,20}[0-9]?|k8s|[0-9]{1,2})";
const VERSION: &str =
    r"v?[0-9]{1,4}(?:\.[0-9]{1,4}){1,3}(?:-(?:alpha|beta|rc|eksbuild)\.?[0-9]{1,2})?";
const REGION: &str = "[a-z]{2}(?:-gov)?-(?:central|(?:north|south)?(?:east|west)?)-[0-9]";

static FORMS: LazyLock<Regex> = LazyLock::new(|| {
    let words = format!("{WORD}(?:[._-]{WORD})*");
    let amount = r"[0-9]{1,5}(?:\.[0-9]{1,3})?(?:%|[numµ]?s|[mhdkg]|[KMGT]i?B?)?";
    let forms = [
        // A number of up to five digits, a quantity, a duration or a rate.
        format!("-?{amount}(?:/{amount})?|(?:[0-9]{{1,3}}[hms]){{2,3}}"),
        // A version, or an address with its port or prefix length.
        format!(
            "{VERSION}(?:[:/][0-9]{{1,5}})?|:[0-9]{{1,5}}|v[0-9](?:(?:alpha|beta)[0-9])?|v20[0-9]{{6}}"
        ),
        format!("{REGION}[a-f]?"),
        r"[a-z]{1,3}[0-9][a-z-]{0,7}\.(?:nano|micro|small|medium|large|[0-9]{0,2}xlarge|metal)"
            .to_owned(),
        "(?:ami|i|sg|subnet|vpc|vol|snap|fs|eni|lt|cr)-[0-9a-f]{8}(?:[0-9a-f]{9})?".to_owned(),
        "arn:aws[a-z-]*:iam::[0-9]{12}:role/[0-9A-Za-z_./-]+".to_owned(),
        // A file in one of the system's folders.
        format!("/(?:bin|dev|etc|mnt|opt|proc|run|sbin|sys|tmp|usr|var)(?:/{words})*/?"),
        // A Service of the cluster, or an image with its registry and version.
        format!(r"{words}\.svc(?:\.cluster\.local)?(?::[0-9]{{1,5}})?"),
        format!(r"{words}\.(?:io|com|aws|dev)(?:/{words})+:(?:{VERSION}|v?[0-9]{{1,3}}|latest)"),
        // A reference to a variable. `$Name` alone could be a password.
        r"\$\([A-Z][A-Z_]*\)|\$\{[A-Z][A-Z_]*\}".to_owned(),
    ];
    Regex::new(&format!("^(?:{})$", forms.join("|"))).expect("the harmless forms are valid")
});

/// Whether a value is plainly no secret: a common word, a small amount, a version, an address, the
/// id of an AWS resource, a system path, or a list of those.
pub fn is_harmless_value(value: &str) -> bool {
    let is_word = |word: &str| word.is_empty() || WORDS.contains(&*word.to_ascii_lowercase());
    let is_probe = |path: &str| {
        let is_version = |step: &str| matches!(step.as_bytes(), [b'v', b'0'..=b'9']);
        path.starts_with('/')
            && path
                .split('/')
                .all(|step| is_word(step) || is_version(step))
    };
    value
        .split(',')
        .all(|part| is_word(part) || is_probe(part) || FORMS.is_match(part))
}

/// Whether a key, a flag or a variable's name is made of words, unlike a generated token.
pub fn is_plain_name(name: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| {
        let camel = "[A-Z]?[a-z]{2,20}(?:[A-Z]{1,5}[a-z]{2,20})*(?:[A-Z]{2,5}s?)?";
        let word = format!("(?:(?:{camel}|[a-z]|[A-Z]{{1,15}})[0-9]{{0,2}}|(?i:k8s|log4j|x509))");
        Regex::new(&format!("^[._]?{word}(?:[._/-]{word})*$")).expect("the form of names is valid")
    });
    name.len() <= 80 && NAME.is_match(name)
}

/// Whether a name so much as hints at a secret. Even a short number or a common word is hidden
/// under such a name, since it may be a PIN or a poor password.
pub fn sounds_secret(name: &str) -> bool {
    static HINT: LazyLock<Regex> = LazyLock::new(|| {
        let anywhere =
            "(?i:pass|pwd|secret|token|cred|cookie|licen[cs]e|authoriz|signature|apikey)";
        let short = "key|auth|pin|pw|code|salt|seed|otp|pat|psk|dsn";
        let own_word = format!("(?i:(?:^|[^a-z])(?:{short})s?(?:$|[^a-z]))");
        let in_camel_case = format!("[a-z](?:Key|Auth|Pin|Code|Salt|Seed)|^(?:{short})[A-Z]");
        Regex::new(&format!("{anywhere}|{own_word}|{in_camel_case}")).expect("the hints are valid")
    });
    HINT.is_match(name) || crate::is_secret_name(name)
}
