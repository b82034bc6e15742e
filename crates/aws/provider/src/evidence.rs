//! Gathers what AWS knows of one instance's boot, for the diagnosis of a failed join. Each source
//! may fail or be denied by itself.

use std::time::Duration;

use aws_sdk_ec2::types::{self as ec2, PlatformValues, SummaryStatus};
use aws_sdk_ssm::types::CommandInvocationStatus as Invocation;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::join3;
use joiner_model::cloud::{CloudError, ErrorKind, InstanceState};
use joiner_model::join::{CloudEvidence, Texts, log_group};
use tokio::time::{sleep, timeout};

use crate::error::{Result, failed, invalid, optional};
use crate::session::during;
use crate::{Aws, instances, tags};

/// Each source gets this long. The engine waits 45 seconds for all of them.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(12);
/// This many lines are read from the start of the boot logs, and as many from the end.
const LINES: i32 = 4000;
/// Several pages are tried, because a page may be empty although more follow.
const MAX_PAGES: usize = 5;

/// SSM returns the first 24,000 characters. On Bottlerocket, commands run in the control container.
const LINUX_COMMANDS: &str = r#"log() { $host journalctl -b -q --no-pager -o short-iso "$@" | cut -c1-600; }
command -v apiclient >/dev/null && host='apiclient exec admin sheltie'
log -n 20 -u nodeadm-config -u nodeadm-run -u kops-configuration | tail -c 5000
log -n 8 -u containerd | tail -c 2000
log -n 60 -u kubelet | tail -c 12000
tail -c 3000 /var/log/cloud-init-output.log 2>/dev/null
$host systemctl list-jobs --no-legend --no-pager | head -n 10
true"#;
const WINDOWS_COMMANDS: &str = r#"$ErrorActionPreference = 'SilentlyContinue'
function Cut { process { $_.Substring(0, [Math]::Min(500, $_.Length)) } }
Get-WinEvent -LogName EKS -MaxEvents 35 | Sort-Object RecordId | ForEach-Object { "$($_.TimeCreated.ToUniversalTime().ToString('o')) $($_.ProviderName): $($_.Properties.Value)" } | Cut
Get-Content -Tail 10 -Path "$env:SystemRoot\System32\config\systemprofile\AppData\Local\Temp\EC2Launch*\err.tmp", "$env:ProgramData\Amazon\EC2Launch\log\agent.log", "$env:ProgramData\Amazon\EC2-Windows\Launch\Log\UserdataExecution.log", "$env:ProgramData\containerd\root\panic.log" | Cut"#;

impl Aws {
    pub(crate) async fn gather(&self, id: &str, remote: bool) -> CloudEvidence {
        let (found, console, boot) = join3(
            in_time(self.state_of(id)),
            in_time(self.console(id)),
            in_time(self.boot_logs(id)),
        )
        .await;
        let mut gathered = found.unwrap_or_else(|error| CloudEvidence {
            gaps: [("ec2".to_owned(), error.to_string())].into(),
            ..CloudEvidence::default()
        });
        keep(&mut gathered, "console", console);
        let shipped = boot.as_ref().is_ok_and(|texts| !texts.is_empty());
        match boot {
            Ok(texts) if shipped => gathered.texts.extend(texts),
            other => {
                let none = || {
                    invalid(
                        "NoBootLogs",
                        "none were sent; joiner.sh/boot-logs on the node class turns them on",
                    )
                };
                keep(&mut gathered, "boot", other.and_then(|_| Err(none())));
            }
        }
        let runs = gathered
            .instance
            .as_ref()
            .is_some_and(|instance| instance.state == InstanceState::Running);
        if remote && runs && !shipped {
            let output = in_time(self.run_commands(id, gathered.windows == Some(true))).await;
            keep(&mut gathered, "ssm", output);
        }
        gathered
    }

    async fn state_of(&self, id: &str) -> Result<CloudEvidence> {
        let ec2 = &self.session.ec2;
        let request = || {
            ec2.describe_instances()
                .filters(tags::filter("instance-id", [id]))
                .send()
        };
        let reservations = self
            .session
            .send("ec2:DescribeInstances", request)
            .await?
            .reservations;
        let found = reservations
            .into_iter()
            .flatten()
            .flat_map(|held| held.instances.unwrap_or_default())
            .next();
        let Some(found) = found else {
            let error = invalid(
                "NotListed",
                "EC2 lists an instance for about an hour after its end",
            );
            let gaps = [("ec2".to_owned(), error.to_string())].into();
            return Ok(CloudEvidence {
                not_listed: true,
                gaps,
                ..CloudEvidence::default()
            });
        };
        let mut gathered = CloudEvidence {
            windows: found.platform.as_ref().map(|name| {
                name.as_str()
                    .eq_ignore_ascii_case(PlatformValues::Windows.as_str())
            }),
            ..CloudEvidence::default()
        };
        let mut lines = state_lines(&found);
        let request = || {
            ec2.describe_instance_status()
                .instance_ids(id)
                .include_all_instances(true)
                .send()
        };
        match self
            .session
            .send("ec2:DescribeInstanceStatus", request)
            .await
        {
            Ok(output) => lines.extend(output.instance_statuses().iter().flat_map(check_lines)),
            Err(error) => {
                gathered
                    .gaps
                    .insert("status checks".to_owned(), error.to_string());
            }
        }
        gathered.texts.insert("ec2".to_owned(), lines.join("\n"));
        gathered.instance = instances::convert(found);
        Ok(gathered)
    }

    async fn console(&self, id: &str) -> Result<String> {
        let read = |latest| {
            let request = move || {
                self.session
                    .ec2
                    .get_console_output()
                    .instance_id(id)
                    .set_latest(latest)
                    .send()
            };
            self.session.send("ec2:GetConsoleOutput", request)
        };
        // Only a running Nitro instance can return its latest console output.
        let output = match read(Some(true)).await {
            Ok(output) if output.output().is_some_and(|text| !text.is_empty()) => output,
            Err(error) if error.kind != ErrorKind::Invalid => return Err(error),
            _ => read(None).await?,
        };
        let encoded: String = output
            .output()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .map_err(|error| invalid("NotBase64", error.to_string()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the shipped boot logs, with keys of the form `boot/SOURCE`.
    async fn boot_logs(&self, id: &str) -> Result<Texts> {
        let mut events = optional(self.log_events(id, true).await)?.unwrap_or_default();
        // A page also ends at a megabyte, so one with far fewer lines than were asked for may not
        // be the whole log.
        if events.len() >= LINES as usize / 8 {
            let last = self.log_events(id, false).await?;
            let seen = last
                .iter()
                .rposition(|event| Some(event) == events.last())
                .map_or(0, |at| at + 1);
            events.extend(last.into_iter().skip(seen));
        }
        let mut texts = Texts::new();
        for (_, message) in &events {
            let is_name = |name: &str| {
                name.len() <= 64
                    && name
                        .bytes()
                        .all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
            };
            let split = message
                .strip_prefix('[')
                .and_then(|rest| rest.split_once("] "));
            let (source, line) = split
                .filter(|(source, _)| is_name(source))
                .unwrap_or(("other", message));
            texts
                .entry(format!("boot/{source}"))
                .or_default()
                .extend([line, "\n"]);
        }
        Ok(texts)
    }

    /// Returns the first or the last page that has any events.
    async fn log_events(&self, id: &str, from_start: bool) -> Result<Vec<(Option<i64>, String)>> {
        let request = aws_sdk_cloudwatchlogs::Client::new(&crate::session::without_retries(
            &self.session.config,
        ))
        .get_log_events()
        .log_group_name(log_group(&self.settings.cluster_name))
        .log_stream_name(id)
        .start_from_head(from_start)
        .limit(LINES);
        let mut token = None;
        for _ in 0..MAX_PAGES {
            let page = self.session.send("logs:GetLogEvents", || {
                request.clone().set_next_token(token.clone()).send()
            });
            let page = page.await?;
            let next = if from_start {
                page.next_forward_token
            } else {
                page.next_backward_token
            };
            let events = page.events.unwrap_or_default();
            if !events.is_empty() || next == token {
                return Ok(events
                    .into_iter()
                    .filter_map(|event| Some((event.timestamp, event.message?)))
                    .collect());
            }
            token = next;
        }
        Ok(Vec::new())
    }

    async fn run_commands(&self, id: &str, windows: bool) -> Result<String> {
        let (document, commands) = if windows {
            ("AWS-RunPowerShellScript", WINDOWS_COMMANDS)
        } else {
            ("AWS-RunShellScript", LINUX_COMMANDS)
        };
        let ssm = &self.session.ssm;
        let request = (ssm.send_command().instance_ids(id).document_name(document))
            .comment("Joiner reads the logs of a node that has not joined")
            .timeout_seconds(30)
            .parameters("commands", commands.lines().map(str::to_owned).collect())
            .parameters("executionTimeout", vec!["30".to_owned()]);
        self.session.limits.wait("ssm:SendCommand").await;
        let sent = request
            .send()
            .boxed()
            .await
            .map_err(|error| during("ssm:SendCommand", failed(error)))?;
        let command = sent.command.and_then(|command| command.command_id);
        loop {
            sleep(Duration::from_secs(1)).await;
            let request = || {
                ssm.get_command_invocation()
                    .set_command_id(command.clone())
                    .instance_id(id)
                    .send()
            };
            let invocation =
                optional(self.session.send("ssm:GetCommandInvocation", request).await)?;
            let waiting = [
                Invocation::Pending,
                Invocation::InProgress,
                Invocation::Delayed,
            ];
            if let Some(done) =
                invocation.filter(|it| it.status().is_some_and(|status| !waiting.contains(status)))
            {
                return Ok(done.standard_output_content.unwrap_or_default());
            }
        }
    }
}

async fn in_time<T>(source: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let late = || {
        CloudError::new(
            ErrorKind::Unavailable,
            "NoAnswer",
            format!("none within {}s", SOURCE_TIMEOUT.as_secs()),
        )
    };
    timeout(SOURCE_TIMEOUT, source.boxed())
        .await
        .unwrap_or_else(|_| Err(late()))
}

fn keep(gathered: &mut CloudEvidence, source: &str, read: Result<String>) {
    match read {
        Ok(text) if text.trim().is_empty() => gathered
            .gaps
            .insert(source.to_owned(), "it is empty".to_owned()),
        Ok(text) => gathered.texts.insert(source.to_owned(), text),
        Err(error) => gathered.gaps.insert(source.to_owned(), error.to_string()),
    };
}

fn state_lines(instance: &ec2::Instance) -> Vec<String> {
    let state = instance
        .state()
        .and_then(|state| state.name())
        .map(|name| format!("State: {name}"));
    let reason = instance
        .state_reason()
        .and_then(|reason| reason.message().or(reason.code()));
    state
        .into_iter()
        .chain(
            reason
                .filter(|text| !text.is_empty())
                .map(|text| format!("StateReason: {text}")),
        )
        .collect()
}

fn check_lines(status: &ec2::InstanceStatus) -> Vec<String> {
    let checks = [
        ("system", status.system_status()),
        ("instance", status.instance_status()),
    ];
    let made = checks
        .into_iter()
        .filter_map(|(name, check)| Some((name, check?.status()?)));
    made.filter(|(_, result)| **result != SummaryStatus::NotApplicable)
        .map(|(name, result)| format!("{name} status check {result}"))
        .collect()
}
