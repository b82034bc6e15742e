//! A window is the stretch of a log that one turn reads. This module maps its bytes back to their
//! files.

use super::fingerprint::Fingerprint;

/// Unacknowledged lines, from as many generations as fit.
#[derive(Default)]
pub struct ReadWindow {
    pub bytes: Vec<u8>,
    /// The limit was reached before the end of the log.
    pub more: bool,
    /// The window is a single line that was cut at the limit.
    pub cut: bool,
    pub parts: Vec<WindowPart>,
}

/// The id of a generation, and an offset in it.
pub type GenerationOffset = Option<(u64, u64)>;

/// The stretch of a window that comes from one generation.
pub struct WindowPart {
    pub generation: u64,
    pub offset: u64,
    pub start: usize,
    pub len: usize,
    pub reaches_end: bool,
}

/// How far one generation's checkpoint moves once the batches of a read are acknowledged.
pub struct Advance {
    pub generation: u64,
    pub bytes: usize,
    pub tail: Fingerprint,
    pub reached_end: bool,
}

impl Advance {
    pub fn moves(&self) -> bool {
        self.bytes > 0 || self.reached_end
    }
}

impl ReadWindow {
    /// Returns where the byte at `index` came from, if it was read from a file.
    pub fn origin(&self, index: usize) -> GenerationOffset {
        let part = self
            .parts
            .iter()
            .find(|part| (part.start..part.start + part.len).contains(&index))?;
        Some((part.generation, part.offset + (index - part.start) as u64))
    }

    /// Returns how far each generation moves if the first `consumed` bytes are acknowledged.
    pub fn advances(&self, consumed: usize) -> Vec<Advance> {
        let advance = |part: &WindowPart| {
            let bytes = consumed.saturating_sub(part.start).min(part.len);
            let tail = Fingerprint::of_tail(&self.bytes[part.start..part.start + bytes]);
            Advance {
                generation: part.generation,
                bytes,
                tail,
                reached_end: part.reaches_end && bytes == part.len,
            }
        };
        self.parts.iter().map(advance).collect()
    }
}
