//! Reuses the memory of large request bodies. The allocator returns each freed megabyte to the
//! kernel, and faulting it in again was an eighth of the agent's work.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytes::Bytes;

use crate::sync::lock;

/// There are at most this many reused buffers, in use or spare. Further bodies get their own.
const REUSED: usize = 4;
/// Smaller bodies are cheap to allocate.
const LARGE: usize = 128 << 10;

static SPARE: Mutex<Spare> = Mutex::new(Spare {
    buffers: Vec::new(),
    lent: 0,
});

struct Spare {
    buffers: Vec<Vec<u8>>,
    lent: usize,
}

/// The bytes of one request body.
pub struct BodyBuffer {
    bytes: Vec<u8>,
    reused: bool,
}

impl BodyBuffer {
    pub fn with_capacity(capacity: usize) -> Self {
        let mut spare = lock(&SPARE);
        let reused = capacity >= LARGE && spare.lent < REUSED;
        spare.lent += usize::from(reused);
        let bytes = reused.then(|| spare.buffers.pop()).flatten();
        drop(spare);
        let mut bytes = bytes.unwrap_or_default();
        bytes.reserve_exact(capacity);
        Self { bytes, reused }
    }

    /// Returns the body. The buffer becomes spare again when its last clone is dropped.
    pub fn finish(mut self) -> Bytes {
        // The memory budget counts a body's length, so much spare capacity must not stay with it.
        if !self.reused && self.bytes.len() < self.bytes.capacity() / 2 {
            self.bytes.shrink_to_fit();
        }
        Bytes::from_owner(self)
    }
}

impl Drop for BodyBuffer {
    fn drop(&mut self) {
        if self.reused {
            self.bytes.clear();
            let mut spare = lock(&SPARE);
            spare.lent -= 1;
            spare.buffers.push(std::mem::take(&mut self.bytes));
        }
    }
}

impl AsRef<[u8]> for BodyBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Deref for BodyBuffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for BodyBuffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
