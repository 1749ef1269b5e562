//! Memory that `O_DIRECT` accepts.

use std::ops::{Deref, DerefMut};

/// What every address, offset and length of a direct write is a multiple of. It suits 512-byte sectors too.
pub const BLOCK_BYTES: usize = 4096;

/// Bytes that start on a block boundary.
#[derive(Debug, Default)]
pub struct AlignedBuffer {
    memory: Box<[u8]>,
    start: usize,
    length: usize,
}

impl AlignedBuffer {
    /// Afterwards the contents are arbitrary.
    pub fn set_length(&mut self, length: usize) {
        if self.start + length > self.memory.len() {
            self.memory = vec![0; length.next_power_of_two() + BLOCK_BYTES].into();
            self.start = self.memory.as_ptr().align_offset(BLOCK_BYTES);
        }
        self.length = length;
    }

    pub fn capacity(&self) -> usize {
        self.memory.len()
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.length]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.length]
    }
}
