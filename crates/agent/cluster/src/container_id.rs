//! Stores a container's ID in half the bytes, since a large cluster has hundreds of thousands.

use std::fmt::Write;

/// The 64 hexadecimal digits that a runtime ends a container's ID with, if the ID has them.
pub struct ContainerIdDigest(Option<[u32; 8]>);

impl ContainerIdDigest {
    /// Takes the digits off `id`. What is left, such as `containerd://`, is the same for most
    /// containers.
    pub fn split(id: &str) -> (&str, Self) {
        let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        match id
            .len()
            .checked_sub(64)
            .and_then(|start| id.split_at_checked(start))
        {
            Some((start, digits)) if digits.bytes().all(is_digit) => {
                let word = |place: usize| {
                    u32::from_str_radix(&digits[place * 8..][..8], 16).unwrap_or_default()
                };
                (start, Self(Some(std::array::from_fn(word))))
            }
            _ => (id, Self(None)),
        }
    }

    /// Puts the whole ID together again, from what `split` left of it.
    pub fn after(&self, start: &str) -> String {
        let mut id = start.to_owned();
        self.0
            .iter()
            .flatten()
            .for_each(|word| write!(id, "{word:08x}").expect("a string takes all"));
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_id_comes_back_as_it_was() {
        let digits = "00f1".repeat(16);
        let usual = format!("containerd://{digits}");
        assert_eq!(ContainerIdDigest::split(&usual).0, "containerd://");
        for id in [
            &usual,
            &usual.to_uppercase(),
            &digits,
            &format!("é{}", &digits[1..]),
            "cri-o://c1",
            "",
        ] {
            let (start, digest) = ContainerIdDigest::split(id);
            assert_eq!(digest.after(start), id);
        }
    }
}
