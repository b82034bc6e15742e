//! Values that are checked as they are read, so that an error has its line and key.

use std::str::FromStr;

use globset::{Glob, GlobSet, GlobSetBuilder};
use regex::Regex;
use serde::Deserialize;

/// This is the CloudWatch agent's limit for a path. Some limit is needed, because nested braces are
/// parsed by recursion.
const MAX_GLOB_BYTES: usize = 4096;
/// The longest name that a log group may have.
pub const MAX_GROUP_CHARS: usize = 512;
const RETENTION_DAYS: [u32; 22] = [
    1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922,
    3288, 3653,
];

/// A log group's retention in days. `None`, which is written -1, leaves the retention as it is.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct Retention(pub Option<u32>);

impl TryFrom<i64> for Retention {
    type Error = String;

    fn try_from(days: i64) -> Result<Self, String> {
        let known = RETENTION_DAYS
            .into_iter()
            .find(|known| i64::from(*known) == days);
        if known.is_none() && days != -1 {
            let allowed = RETENTION_DAYS.map(|days| days.to_string()).join(", ");
            return Err(format!(
                "CloudWatch has no retention of {days} days; use one of [{allowed}]"
            ));
        }
        Ok(Self(known))
    }
}

impl FromStr for Retention {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<i64>()
            .map_err(|_| "expected a number of days".to_owned())?
            .try_into()
    }
}

/// The storage class of a log group.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct GroupClass {
    infrequent: bool,
}

impl GroupClass {
    pub fn name(self) -> &'static str {
        if self.infrequent {
            "INFREQUENT_ACCESS"
        } else {
            "STANDARD"
        }
    }
}

impl FromStr for GroupClass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let classes = [Self { infrequent: false }, Self { infrequent: true }];
        let found = classes
            .into_iter()
            .find(|class| class.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            format!("{text:?} is not a log class; use STANDARD or INFREQUENT_ACCESS")
        })
    }
}

impl TryFrom<String> for GroupClass {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The time zone of a log's timestamps, if they state none.
#[derive(Clone, Copy, Deserialize)]
pub enum Timezone {
    #[serde(alias = "LOCAL")]
    Local,
    #[serde(rename = "UTC")]
    Utc,
}

/// A regular expression in Go's syntax.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct ConfigRegex(pub Regex);

impl TryFrom<String> for ConfigRegex {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&super::go_regex::translate(&text)).map(Self)
    }
}

/// Says whether CloudWatch allows a character in the name of a log group.
pub fn is_group_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-._/#".contains(letter)
}

pub fn check_glob_length(glob: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        glob.len() <= MAX_GLOB_BYTES,
        "it is over the limit of {MAX_GLOB_BYTES} bytes"
    );
    Ok(())
}

/// A list of names, which may have wildcards such as `*` in them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Names(pub GlobSet);

impl TryFrom<Vec<String>> for Names {
    type Error = anyhow::Error;

    fn try_from(names: Vec<String>) -> anyhow::Result<Self> {
        let mut set = GlobSetBuilder::new();
        for name in names {
            check_glob_length(&name)?;
            set.add(Glob::new(&name)?);
        }
        Ok(Self(set.build()?))
    }
}
