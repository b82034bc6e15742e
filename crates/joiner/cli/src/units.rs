//! Numbers as people read them.

/// As AWS counts a month.
pub const HOURS_A_MONTH: f64 = 730.0;

/// Finer than any listed price, and free of the noise that sums leave.
pub fn rounded(dollars: f64) -> f64 {
    (dollars * 1e8).round() / 1e8
}

pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

/// With four decimals, which tell the smallest instances apart.
pub fn price(usd: f64) -> String {
    format!("${usd:.4}")
}

pub fn money(usd: f64) -> String {
    format!("${usd:.2}")
}

/// The two largest units, such as `3d 4h` or `5m 10s`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let parts = [(whole / 86_400, 'd'), (whole / 3600 % 24, 'h'), (whole / 60 % 60, 'm'), (whole % 60, 's')];
    let shown = parts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let text = shown.map(|(count, unit)| format!("{count}{unit}")).collect::<Vec<_>>().join(" ");
    if text.is_empty() { "0s".into() } else { text }
}

/// Every unit, so that moments close together differ: `2d 03:04:05`.
pub fn clock(seconds: f64) -> String {
    let whole = seconds as u64;
    let days = if whole < 86_400 { String::new() } else { format!("{}d ", whole / 86_400) };
    format!("{days}{:02}:{:02}:{:02}", whole / 3600 % 24, whole / 60 % 60, whole % 60)
}

/// How much of `whole` is taken, from 0 to 100.
pub fn percent(part: f64, whole: f64) -> u8 {
    if whole > 0.0 { (100.0 * part / whole).round().min(100.0) as u8 } else { 0 }
}
