//! The patterns of secrets in a line of a log. `joiner diagnose` and both boot log shippers mask by
//! this one list.

/// The text that replaces a secret.
pub const MASK: &str = "***";

/// Three regular expressions that match one after the other, ignoring case. They use only what GNU
/// sed, .NET and Rust read alike. Every byte counts, since user data has little room.
#[derive(Debug, Clone, Copy)]
pub struct SecretPattern {
    pub before: &'static str,
    pub secret: &'static str,
    /// This is plain text.
    pub after: &'static str,
}

pub const SECRET_PATTERNS: [SecretPattern; 4] = [
    // A header, or a command that takes a password, hides the rest of its line.
    SecretPattern {
        before: concat!(
            r#"(authorization|cookie)\\?"?: ?| (-H|--header) ["'][^:]+:"#,
            r"|export '\w+=|SecureString |net user \S+ ",
        ),
        secret: ".+",
        after: "",
    },
    SecretPattern {
        before: concat!(
            // An assignment, a query parameter or a key of JSON. After a slash, it is a URL's path.
            r#"(^|[^/])(pass|pwd|secret|token|cred|signature|_auth|[a-z_-]key)\w*(\\?["'] ?:| ?=) ?"#,
            // A key of YAML. Go chains its errors with colons, as in "cannot verify token: denied".
            r"|(passw\w*|secret|apikey|[_-](key|token)|(^|  )token): +",
            // Any variable that a shell traces or exports, whatever its name.
            r"|(\+ |export |env:)\w+ ?= ?",
            r"| -[a-z-]*(pass|password|secret|token|key) |bearer ",
            r"| (-u|--user|--creds) [^ :]+:|(login|sshpass|mysql).* -p ?",
        ),
        // A quoted value may be cut short. A list or a map takes the rest of the line.
        secret: r#"\\?"+([^"\\]|\\.)*"?|('[^']*('|$)|\\')+|\[.*|\{.*|[^ "']\S*"#,
        after: "",
    },
    SecretPattern {
        before: "://",
        secret: "[^ /]+",
        after: "@",
    },
    // Tokens that their issuers mark, and the lines of a key in PEM.
    SecretPattern {
        before: r#"^|[ "'=]"#,
        secret: concat!(
            r"A[KS]IA\w{16}|(eyJ|gh[pous]_|glpat-|xox.-|k8s-aws-v1)[a-z0-9_.=-]{12,}",
            r"|[a-z0-9+][a-z0-9+/]{59,}=*$",
        ),
        after: "",
    },
];
