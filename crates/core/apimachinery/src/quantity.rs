//! Parses Kubernetes quantities, such as `250m`, `1.5Gi` and `129e6`.

/// The suffixes for 2^10, 2^20 and so on.
pub const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [(&str, i32); 9] = [
    ("n", -9),
    ("u", -6),
    ("m", -3),
    ("k", 3),
    ("M", 6),
    ("G", 9),
    ("T", 12),
    ("P", 15),
    ("E", 18),
];

/// A well-formed quantity. Planning reads it as an exact integer, and metrics read it as a float.
#[derive(Debug, Clone, Copy)]
pub struct Quantity<'a> {
    text: &'a str,
    /// The text before the suffix, with its sign.
    number: &'a str,
    whole_digits: &'a str,
    fraction_digits: &'a str,
    suffix: Suffix,
}

#[derive(Debug, Clone, Copy)]
enum Suffix {
    /// A power of two, such as `Mi`.
    Binary(u32),
    /// A power of ten that has a letter, such as `M`.
    Decimal(i32),
    /// A power of ten that is written out, such as `e6`. No suffix is the same as `e0`.
    Exponent(i32),
}

impl Suffix {
    fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Self::Exponent(0));
        }
        if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == text) {
            return Some(Self::Binary(10 * (index as u32 + 1)));
        }
        if let Some((_, exponent)) = DECIMAL_SUFFIXES.iter().find(|(known, _)| *known == text) {
            return Some(Self::Decimal(*exponent));
        }
        text.strip_prefix(['e', 'E'])?
            .parse()
            .ok()
            .map(Self::Exponent)
    }
}

impl<'a> Quantity<'a> {
    /// Returns `None` if the text is not a quantity.
    pub fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let suffix_start = unsigned
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(unsigned.len());
        let (digits, suffix) = unsigned.split_at(suffix_start);
        let (whole_digits, fraction_digits) = digits.split_once('.').unwrap_or((digits, ""));
        if whole_digits.len() + fraction_digits.len() == 0 || fraction_digits.contains('.') {
            return None;
        }
        let number = &text[..text.len() - suffix.len()];
        Some(Self {
            text,
            number,
            whole_digits,
            fraction_digits,
            suffix: Suffix::parse(suffix)?,
        })
    }

    /// Says whether the quantity is below zero, which `-0` is not.
    pub fn is_negative(self) -> bool {
        self.number.starts_with('-')
            && self
                .number
                .bytes()
                .any(|digit| matches!(digit, b'1'..=b'9'))
    }

    /// Returns the size, without its sign, times 10^`scale`, or `None` if that is too large. A
    /// scale of 3 gives thousandths. The result is rounded up, as Kubernetes does.
    pub fn scaled_magnitude(self, scale: i32) -> Option<i64> {
        let (factor, suffix_exponent) = match self.suffix {
            Suffix::Binary(bits) => (1 << bits, 0),
            Suffix::Decimal(exponent) | Suffix::Exponent(exponent) => (1, exponent),
        };
        let fraction = self.fraction_digits.trim_end_matches('0');
        let digits = (self.whole_digits.bytes().chain(fraction.bytes()))
            .try_fold(0u128, |sum, digit| {
                sum.checked_mul(10)?.checked_add(u128::from(digit - b'0'))
            })?
            .checked_mul(factor)?;
        if digits == 0 {
            return Some(0);
        }
        let exponent = i64::from(suffix_exponent) - fraction.len() as i64 + i64::from(scale);
        let power = u32::try_from(exponent.unsigned_abs())
            .ok()
            .and_then(|exponent| 10u128.checked_pow(exponent));
        let amount = if exponent < 0 {
            power.map_or(1, |power| digits.div_ceil(power))
        } else {
            digits.checked_mul(power?)?
        };
        i64::try_from(amount).ok()
    }

    /// Returns the value as a float, or `None` if that is infinite. `250m` is 0.25 and `1Ki` is
    /// 1024.
    pub fn to_f64(self) -> Option<f64> {
        let number = || self.number.parse::<f64>().ok();
        let power_of_ten = |exponent: i32| 10u64.pow(exponent.unsigned_abs()) as f64;
        let value = match self.suffix {
            Suffix::Binary(bits) => number()? * (1u64 << bits) as f64,
            // Dividing keeps `350m` at 0.35, whereas 0.001 is not an exact float to multiply by.
            Suffix::Decimal(exponent) if exponent < 0 => number()? / power_of_ten(exponent),
            Suffix::Decimal(exponent) => number()? * power_of_ten(exponent),
            Suffix::Exponent(_) => self.text.parse().ok()?,
        };
        value.is_finite().then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read_as_a_float() {
        let read = [
            "2", "350m", "1.5Ki", "1e3", "1E", "3M", "-.5k", "NaN", "Mi", "1x", "", "1e999",
        ]
        .map(|text| Quantity::parse(text)?.to_f64());
        let known = [2.0, 0.35, 1536.0, 1000.0, 1e18, 3e6, -500.0].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&known[..], &[None; 5][..]));
    }
}
