//! The boot shipper: a few lines that write a script to disk and leave it running in the background.

use joiner_model::SignedDuration;
use joiner_model::join::log_group;

use crate::Error;

const MARK: &str = "# Joiner's boot logs, v1";
/// What CloudWatch Logs allows of a name, less the rest of the group's.
const LONGEST_NAME: usize = 480;

pub struct BootLogs {
    /// It holds nothing that a shell or JSON would need quoted.
    group: String,
    seconds: i64,
}

impl BootLogs {
    pub fn new(cluster: &str, limit: SignedDuration) -> Result<Self, Error> {
        let is_plain = cluster.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !(1..=LONGEST_NAME).contains(&cluster.len()) {
            return Err(Error::NoLogGroup(cluster.to_owned()));
        }
        Ok(Self { group: log_group(cluster), seconds: limit.as_secs().clamp(0, i32::MAX.into()) })
    }

    /// A script that ends at once and never fails. It starts one shipper for each boot.
    pub fn for_linux(&self) -> String {
        let (Self { group, seconds }, script) = (self, compact(include_str!("boot_logs/linux.sh")));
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

    /// One PowerShell statement that never throws. WMI starts the shipper, since a launch agent may wait for every
    /// process that descends from the user data.
    pub fn for_windows(&self) -> String {
        let (Self { group, seconds }, script) = (self, compact(include_str!("boot_logs/windows.ps1")));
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

/// Whether this user data starts the shipper. [`crate::render`] leaves it out where there is no room for it.
pub fn has_boot_logs(user_data: &str) -> bool {
    user_data.contains(MARK)
}

fn compact(script: &str) -> String {
    let lines = script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| [line, "\n"]).collect()
}
