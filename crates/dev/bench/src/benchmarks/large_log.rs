//! Measures the diagnosis of a large synthetic kubelet log, in which every third line is an error.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::time::Instant;

use joiner_diagnose_logs::{Evidence, Facts};

const MESSAGES: [(char, &str); 6] = [
    (
        'I',
        r#"kubelet_node_status.go:73] "Attempting to register node" node="ip-10-0-1-5.ec2.internal""#,
    ),
    (
        'E',
        r#"kubelet_node_status.go:96] "Unable to register node with API server" err="Unauthorized""#,
    ),
    (
        'I',
        r#"kubelet_node_status.go:679] "Recording event message for node" event="NodeHasSufficientMemory""#,
    ),
    (
        'I',
        r#"kubelet_node_status.go:373] "Setting node annotation to enable volume controller attach/detach""#,
    ),
    (
        'E',
        r#"kubelet.go:2902] "Container runtime network not ready" networkReady="cni plugin not initialized""#,
    ),
    (
        'I',
        r#"csi_plugin.go:884] Failed to contact API server when waiting for CSINode publishing: Unauthorized"#,
    ),
];

fn line(form: &str, number: usize) -> Vec<u8> {
    let (level, message) = MESSAGES[number % MESSAGES.len()];
    let second = number / 100 % 86_400;
    let time = format!(
        "{:02}:{:02}:{:02}",
        second / 3600,
        second / 60 % 60,
        second % 60
    );
    let klog = format!(
        "{level}0304 {time}.{:06}    2044 {message}",
        number % 1_000_000
    );
    match form {
        "journal JSON" => {
            let time = (1_772_582_400_000_000 + second * 1_000_000).to_string();
            let entry = serde_json::json!({
                "__REALTIME_TIMESTAMP": time,
                "PRIORITY": "6",
                "_HOSTNAME": "ip-10-0-1-5.ec2.internal",
                "SYSLOG_IDENTIFIER": "kubelet",
                "_SYSTEMD_UNIT": "kubelet.service",
                "_PID": "2044",
                "MESSAGE": klog,
            });
            format!("{entry}\n").into_bytes()
        }
        "UTF-16" => {
            let mark = if number == 0 { "\u{feff}" } else { "" };
            format!("{mark}{klog}\r\n")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        }
        _ => format!("Mar 04 {time} ip-10-0-1-5.ec2.internal kubelet[2044]: {klog}\n").into_bytes(),
    }
}

fn log(form: &str, bytes: usize) -> anyhow::Result<File> {
    let mut writer = BufWriter::new(tempfile::tempfile()?);
    let mut written = 0;
    let mut number = 0;
    while written < bytes {
        let line = line(form, number);
        writer.write_all(&line)?;
        written += line.len();
        number += 1;
    }
    let mut file = writer.into_inner()?;
    file.rewind()?;
    Ok(file)
}

/// Returns this thread's CPU time, which Linux gives in nanoseconds in the first field of
/// `schedstat`.
fn cpu_seconds() -> anyhow::Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/schedstat")?;
    Ok(stat.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
}

/// The arguments of `joiner-bench large-log`.
#[derive(clap::Args)]
pub struct LargeLog {
    /// The size of the log in each format
    #[arg(default_value_t = 200)]
    megabytes: usize,
}

impl LargeLog {
    pub fn run(&self) -> anyhow::Result<()> {
        let megabytes = self.megabytes;
        for form in ["journal text", "journal JSON", "UTF-16"] {
            let file = log(form, megabytes * 1_000_000)?;
            let start = Instant::now();
            let cpu = cpu_seconds()?;
            let mut evidence = Evidence::default();
            evidence.read("kubelet.log", file)?;
            let ids: Vec<_> = evidence
                .diagnose(&Facts::default())
                .causes
                .into_iter()
                .map(|cause| cause.id)
                .collect();
            let wall = start.elapsed().as_secs_f64();
            let cpu = cpu_seconds()? - cpu;
            println!(
                "{megabytes} MB of {form}: {wall:.2} s, {cpu:.2} s of CPU, causes {}",
                ids.join(" ")
            );
        }
        let status = std::fs::read_to_string("/proc/self/status")?;
        println!(
            "peak memory: {}",
            status
                .lines()
                .find_map(|line| line.strip_prefix("VmHWM:"))
                .unwrap_or("?")
                .trim()
        );
        Ok(())
    }
}
