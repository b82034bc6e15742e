//! Reads a process's CPU time and memory from `/proc`.

use crate::Process;

/// The unit of the times in `/proc/PID/stat`, on every Linux.
const TICKS_A_SECOND: f64 = 100.0;

/// The CPU time and memory that a process has used so far.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_mib: f64,
    pub peak_mib: f64,
}

impl Usage {
    pub fn of(process: &Process) -> Self {
        let read = |file| {
            std::fs::read_to_string(format!("/proc/{}/{file}", process.id()))
                .expect("the process runs")
        };
        let stat = read("stat");
        let status = read("status");
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        let ticks = after_name
            .split_whitespace()
            .skip(11)
            .take(2)
            .filter_map(|field| field.parse::<f64>().ok());
        let mebibytes = |key: &str| {
            let kibibytes = status
                .lines()
                .find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
            let kibibytes = kibibytes
                .unwrap_or_else(|| panic!("the process has ended:\n{}", process.log_tail(20)));
            kibibytes.parse::<f64>().expect("a number") / 1024.0
        };
        Self {
            cpu_seconds: ticks.sum::<f64>() / TICKS_A_SECOND,
            resident_mib: mebibytes("VmRSS:"),
            peak_mib: mebibytes("VmHWM:"),
        }
    }
}

/// Returns the value that `percent` of the values do not exceed.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
        .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
        .copied()
        .unwrap_or(f64::NAN)
}
