//! Reads a binary header from front to back.

use std::ops::Range;

use super::source::{ByteSource, MAX_HEADER_BYTES};

/// The buffer grows by at least this much, so that a remote file takes few requests.
const READ_AHEAD_BYTES: u64 = 64 << 10;

/// A buffered reader over a range of a file. No length in the file can make it take more than [`MAX_HEADER_BYTES`].
pub struct Cursor<'a> {
    source: &'a dyn ByteSource,
    start: u64,
    end: u64,
    /// All bytes that were fetched, from `start` on.
    buffer: Vec<u8>,
    /// How many of them were taken.
    consumed: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a dyn ByteSource, range: Range<u64>) -> Self {
        Self {
            source,
            start: range.start,
            end: range.end.min(source.size()),
            buffer: Vec::new(),
            consumed: 0,
        }
    }

    /// The offset of the next byte in the file.
    pub fn position(&self) -> u64 {
        self.start + self.consumed as u64
    }

    /// All bytes that were taken since the cursor was at `position`.
    pub fn bytes_since(&self, position: u64) -> &[u8] {
        &self.buffer[(position - self.start) as usize..self.consumed]
    }

    /// Takes the next `count` bytes.
    pub fn take(&mut self, count: u64) -> Result<&[u8], String> {
        let needed = count.saturating_add(self.consumed as u64);
        let available = self.end.saturating_sub(self.start);
        if needed > available {
            return Err("its header is cut off".into());
        }
        if needed > MAX_HEADER_BYTES {
            return Err(format!(
                "its header is larger than the limit of {} MB",
                MAX_HEADER_BYTES / 1_000_000
            ));
        }
        let buffered = self.buffer.len();
        if needed > buffered as u64 {
            let new_length = needed.max(buffered as u64 + READ_AHEAD_BYTES).min(available);
            self.buffer.resize(new_length as usize, 0);
            let offset = self.start + buffered as u64;
            self.source.fill(offset, &mut self.buffer[buffered..]).map_err(|cause| cause.to_string())?;
        }
        let taken = self.consumed..needed as usize;
        self.consumed = taken.end;
        Ok(&self.buffer[taken])
    }

    /// Reads an unsigned little-endian integer of this many bytes.
    pub fn read_uint(&mut self, bytes: u64) -> Result<u64, String> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// Reads a length of `length_bytes` bytes, and then a string of that length.
    pub fn read_string(&mut self, length_bytes: u64) -> Result<String, String> {
        let length = self.read_uint(length_bytes)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into())
    }

    /// Reads up to the next newline, and returns the line without trailing white space.
    pub fn read_line(&mut self) -> Result<String, String> {
        let start = self.position();
        while self.read_uint(1)? != u64::from(b'\n') {}
        Ok(String::from_utf8_lossy(self.bytes_since(start)).trim_end().into())
    }
}
