//! Converts Kubernetes quantities to and from the model's units: millicores for CPU, and whole
//! units otherwise.

use joiner_apimachinery::{BINARY_SUFFIXES, Quantity};

use crate::keys;

/// Why a text is not an amount of a resource.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a quantity such as 2, 250m or 512Mi")]
    Malformed(String),
    #[error("{0:?} is negative")]
    Negative(String),
    #[error("{0:?} is too large")]
    TooLarge(String),
}

/// Reads an amount of `resource`, rounding up as Kubernetes does.
pub fn parse(resource: &str, text: &str) -> Result<i64, QuantityError> {
    let quantity =
        Quantity::parse(text).ok_or_else(|| QuantityError::Malformed(text.to_owned()))?;
    if quantity.is_negative() {
        return Err(QuantityError::Negative(text.to_owned()));
    }
    let scale = if resource == keys::CPU { 3 } else { 0 };
    quantity
        .scaled_magnitude(scale)
        .ok_or_else(|| QuantityError::TooLarge(text.to_owned()))
}

/// Writes an amount exactly, in the form that [`parse`] and Kubernetes read.
pub fn format(resource: &str, amount: i64) -> String {
    if resource == keys::CPU {
        return if amount % 1000 == 0 {
            (amount / 1000).to_string()
        } else {
            format!("{amount}m")
        };
    }
    let in_bytes = [keys::MEMORY, keys::EPHEMERAL_STORAGE].contains(&resource)
        || resource.starts_with("hugepages-");
    let steps = if in_bytes && amount != 0 {
        amount.trailing_zeros() as usize / 10
    } else {
        0
    };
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
        for (text, millicores) in [
            ("2", 2000),
            ("0.5", 500),
            (".25", 250),
            ("100m", 100),
            ("1k", 1_000_000),
            ("1n", 1),
        ] {
            assert_eq!(parse("cpu", text), Ok(millicores), "{text}");
        }
        for (text, bytes) in [
            ("1.5Gi", 3 << 29),
            ("129e6", 129_000_000),
            ("1E", 10i64.pow(18)),
            ("400m", 1),
            ("-0", 0),
        ] {
            assert_eq!(parse("memory", text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        for text in ["", "banana", "1GB", "1.2.3", "Mi", "1 Gi", "1e"] {
            assert_eq!(
                parse("memory", text),
                Err(QuantityError::Malformed(text.into()))
            );
        }
        assert_eq!(
            parse("cpu", "-1"),
            Err(QuantityError::Negative("-1".into()))
        );
        for text in ["1e19", "8Ei", "1e2000000000"] {
            assert_eq!(
                parse("memory", text),
                Err(QuantityError::TooLarge(text.into()))
            );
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
