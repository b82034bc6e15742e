//! The boot log shipper: a few lines of user data that write a script to disk and leave it running
//! in the background. The script sends the node's boot logs to CloudWatch Logs.

use joiner_model::SignedDuration;
use joiner_model::join::log_group;
use joiner_model::secrets::{MASK, SECRET_PATTERNS, SecretPattern};

use crate::Error;

const MARK: &str = "# Joiner's boot logs, v1";
/// Stands in both scripts where the code that masks secrets goes.
const MASKING: &str = "'SECRET_PATTERNS'";
/// The longest cluster name that fits a log group's name together with its fixed parts.
const LONGEST_NAME: usize = 480;

/// Renders the shipper for one cluster.
pub struct BootLogs {
    /// The log group. It holds no character that a shell or JSON would need quoted.
    group: String,
    seconds: i64,
}

impl BootLogs {
    pub fn new(cluster: &str, limit: SignedDuration) -> Result<Self, Error> {
        let is_plain = cluster
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=LONGEST_NAME).contains(&cluster.len()) {
            return Err(Error::NoLogGroup(cluster.to_owned()));
        }
        Ok(Self {
            group: log_group(cluster),
            seconds: limit.as_secs().clamp(0, i32::MAX.into()),
        })
    }

    /// Returns a script that ends at once and never fails. It starts one shipper for each boot.
    pub fn for_linux(&self) -> String {
        let Self { group, seconds } = self;
        let script = compact(include_str!("boot_logs/linux.sh")).replace(MASKING, &sed_masking());
        format!(
            r#"#!/bin/bash
{MARK}
(
folder=${{JOINER_ROOT-}}/run/joiner-boot-logs
mkdir -m 700 "$folder" || exit
cat > "$folder/ship" << 'JOINER'
{script}JOINER
setsid nice bash "$folder/ship" {group} {seconds} &
) < /dev/null > /dev/null 2>&1 || true
"#
        )
    }

    /// Returns one PowerShell statement that never throws. WMI starts the shipper, because a launch
    /// agent may wait for every process that descends from the user data.
    pub fn for_windows(&self) -> String {
        let Self { group, seconds } = self;
        let script =
            compact(include_str!("boot_logs/windows.ps1")).replace(MASKING, &powershell_masking());
        format!(
            r#"try {{ & {{
{MARK}
$ErrorActionPreference = 'Stop'
$file = (New-Item "$env:SystemRoot\Temp\joiner-boot-logs.ps1" -Force -Value @'
{script}'@).FullName
$null = Invoke-CimMethod -ClassName Win32_Process -MethodName Create -OperationTimeoutSec 5 -Arguments @{{CommandLine = "powershell -NoProfile -NonInteractive -ExecutionPolicy Bypass -File `"$file`" {group} {seconds}"}}
}} }} catch {{}}
"#
        )
    }
}

/// Returns whether this user data starts the shipper. [`crate::render`] leaves it out if there is
/// no room for it.
pub fn has_boot_logs(user_data: &str) -> bool {
    user_data.contains(MARK)
}

/// Returns a quoted script for `sed -E` that masks secrets.
fn sed_masking() -> String {
    let commands = SECRET_PATTERNS
        .map(|pattern| format!(r"s%{}%\1{MASK}{}%Ig", expression(&pattern), pattern.after));
    format!("'{}'", commands.join(";").replace('\'', r"'\''"))
}

/// Returns the operands of a chain of `-replace` that masks secrets.
fn powershell_masking() -> String {
    let operands = SECRET_PATTERNS.map(|pattern| {
        let quoted = expression(&pattern).replace('\'', "''");
        format!("'{quoted}','$1{MASK}{}'", pattern.after)
    });
    operands.join(" -replace ")
}

/// Returns a regular expression whose first group is the text before the secret.
fn expression(pattern: &SecretPattern) -> String {
    format!("({})({}){}", pattern.before, pattern.secret, pattern.after)
}

/// Removes comment lines and indentation, which would use up the room in the user data.
fn compact(script: &str) -> String {
    let lines = script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| [line, "\n"]).collect()
}
