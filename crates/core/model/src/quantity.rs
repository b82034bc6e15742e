//! Kubernetes quantities, as millicores for CPU and whole units for everything else.

use crate::keys;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a quantity such as 2, 250m or 512Mi")]
    Malformed(String),
    #[error("{0:?} is negative")]
    Negative(String),
    #[error("{0:?} is too large")]
    TooLarge(String),
}

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [(&str, i32); 10] =
    [("n", -9), ("u", -6), ("m", -3), ("", 0), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];

/// Reads an amount of `resource`, rounding up as Kubernetes does.
pub fn parse(resource: &str, text: &str) -> Result<i64, QuantityError> {
    let malformed = || QuantityError::Malformed(text.to_owned());
    let too_large = || QuantityError::TooLarge(text.to_owned());
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) =
        unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(malformed());
    }
    let (factor, suffix_exponent) = scale(suffix).ok_or_else(malformed)?;
    let fraction = fraction.trim_end_matches('0');
    let scaled = (whole.bytes().chain(fraction.bytes()))
        .try_fold(0u128, |sum, digit| sum.checked_mul(10)?.checked_add(u128::from(digit - b'0')))
        .and_then(|digits| digits.checked_mul(factor))
        .ok_or_else(too_large)?;
    if scaled == 0 {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err(QuantityError::Negative(text.to_owned()));
    }
    let exponent = i64::from(suffix_exponent) - fraction.len() as i64 + if resource == keys::CPU { 3 } else { 0 };
    let power = u32::try_from(exponent.unsigned_abs()).ok().and_then(|exponent| 10u128.checked_pow(exponent));
    let amount = if exponent < 0 {
        Some(power.map_or(1, |power| scaled.div_ceil(power)))
    } else {
        power.and_then(|power| scaled.checked_mul(power))
    };
    amount.and_then(|amount| i64::try_from(amount).ok()).ok_or_else(too_large)
}

/// A suffix as a factor and a power of ten.
fn scale(suffix: &str) -> Option<(u128, i32)> {
    if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((1 << (10 * (index + 1)), 0));
    }
    let named = DECIMAL_SUFFIXES.iter().find(|(known, _)| *known == suffix).map(|(_, exponent)| *exponent);
    Some((1, named.or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok())?))
}

/// Writes an amount exactly, in the form that [`parse`] and Kubernetes read.
pub fn format(resource: &str, amount: i64) -> String {
    if resource == keys::CPU {
        return if amount % 1000 == 0 { (amount / 1000).to_string() } else { format!("{amount}m") };
    }
    let in_bytes = [keys::MEMORY, keys::EPHEMERAL_STORAGE].contains(&resource) || resource.starts_with("hugepages-");
    let steps = if in_bytes && amount != 0 { amount.trailing_zeros() as usize / 10 } else { 0 };
    match steps.checked_sub(1) {
        Some(index) => format!("{}{}", amount >> (10 * steps), BINARY_SUFFIXES[index]),
        None => amount.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_notation() {
        for (text, millicores) in [("2", 2000), ("0.5", 500), (".25", 250), ("100m", 100), ("1k", 1_000_000), ("1n", 1)]
        {
            assert_eq!(parse("cpu", text), Ok(millicores), "{text}");
        }
        for (text, bytes) in [("1.5Gi", 3 << 29), ("129e6", 129_000_000), ("1E", 10i64.pow(18)), ("400m", 1), ("-0", 0)]
        {
            assert_eq!(parse("memory", text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        for text in ["", "banana", "1GB", "1.2.3", "Mi", "1 Gi", "1e"] {
            assert_eq!(parse("memory", text), Err(QuantityError::Malformed(text.into())));
        }
        assert_eq!(parse("cpu", "-1"), Err(QuantityError::Negative("-1".into())));
        for text in ["1e19", "8Ei", "1e2000000000"] {
            assert_eq!(parse("memory", text), Err(QuantityError::TooLarge(text.into())));
        }
    }

    #[test]
    fn writes_the_shortest_exact_form() {
        assert_eq!(format("cpu", 1930), "1930m");
        assert_eq!(format("cpu", 4000), "4");
        assert_eq!(format("memory", 6903 << 20), "6903Mi");
        assert_eq!(format("memory", 1000), "1000");
        assert_eq!(format("pods", 1024), "1024");
    }
}
