//! Translates Go's regular expressions, which the CloudWatch agent and Prometheus take. Go lets
//! more characters go unescaped than the `regex` crate does.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// This matches an escape, a class, a count of repeats, or a brace that is none of these.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]|\{[0-9]+(?:,[0-9]*)?\}|\{")
        .expect("it is valid")
});
/// Within a class, this matches a named class, a dash after a class such as `\w`, an escape, or a
/// character that would nest or combine classes.
static MEMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[:\^?[a-z]+:\]|\\[dDsSwW]-|\\.|[\[&~]").expect("it is valid"));

/// Returns the expression that means the same to the `regex` crate.
pub fn translate(pattern: &str) -> Cow<'_, str> {
    TOKEN.replace_all(pattern, |token: &Captures| {
        match token[0].strip_prefix('[') {
            Some(class) => format!("[{}", MEMBER.replace_all(class, respell)),
            None => respell(token),
        }
    })
}

fn respell(token: &Captures) -> String {
    match &token[0] {
        literal @ ("{" | "[" | "&" | "~") => format!(r"\{literal}"),
        escaped @ (r"\<" | r"\>") => escaped[1..].to_owned(),
        class @ (r"\d-" | r"\D-" | r"\s-" | r"\S-" | r"\w-" | r"\W-") => class.replace('-', r"\-"),
        same => same.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_what_they_do_in_go() {
        for (pattern, text, wanted) in [
            (r#"^{"a":{}}"#, r#"{"a":{}} "#, r#"{"a":{}}"#),
            (r"\d{2}-\d{1,}x{,2}\{", "123-45x{,2}{", "23-45x{,2}{"),
            (r"\p{Greek}\x{41}[{]", "αA{", "αA{"),
            (r"[\w-.]+[\d-]", " a-b.c- ", "a-b.c-"),
            (r"[^[]+[][]+", "[ab][c", "ab]["),
            (r"[[:alpha:]&&]+[a-c\]]", "1x&&]", "x&&]"),
            (r"\<\d\>\\<", r"1 <2>\<", r"<2>\<"),
        ] {
            let found = Regex::new(&translate(pattern)).unwrap().find(text);
            assert_eq!(found.map(|found| found.as_str()), Some(wanted), "{pattern}");
        }
    }
}
