//! Formats prices, durations and counts for people.

/// AWS prices a month as this many hours.
pub const HOURS_A_MONTH: f64 = 730.0;

/// Rounds away the floating-point error of a sum. Eight decimals are finer than any listed price.
pub fn rounded(dollars: f64) -> f64 {
    (dollars * 1e8).round() / 1e8
}

/// Formats a count with its noun, such as `1 pod` or `3 pods`.
pub fn count_with_noun(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// Formats an hourly price with four decimals, which tell the smallest instance types apart.
pub fn price(usd: f64) -> String {
    format!("${usd:.4}")
}

pub fn money(usd: f64) -> String {
    format!("${usd:.2}")
}

/// Formats a duration in its two largest units, such as `3d 4h` or `5m 10s`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let parts = [
        (whole / 86_400, 'd'),
        (whole / 3600 % 24, 'h'),
        (whole / 60 % 60, 'm'),
        (whole % 60, 's'),
    ];
    let shown = parts
        .iter()
        .skip_while(|(count, _)| *count == 0)
        .take(2)
        .filter(|(count, _)| *count > 0);
    let text = shown
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect::<Vec<_>>()
        .join(" ");
    if text.is_empty() { "0s".into() } else { text }
}

/// Formats a time to the second, such as `2d 03:04:05`, so that events close together differ.
pub fn clock(seconds: f64) -> String {
    let whole = seconds as u64;
    let days = if whole < 86_400 {
        String::new()
    } else {
        format!("{}d ", whole / 86_400)
    };
    format!(
        "{days}{:02}:{:02}:{:02}",
        whole / 3600 % 24,
        whole / 60 % 60,
        whole % 60
    )
}

/// Returns `part` as a percentage of `whole`, at most 100.
pub fn percent(part: f64, whole: f64) -> u8 {
    if whole > 0.0 {
        (100.0 * part / whole).round().min(100.0) as u8
    } else {
        0
    }
}
