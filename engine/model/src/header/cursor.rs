use super::{Bytes, MAX_HEADER_BYTES};

const CHUNK: u64 = 64 << 10;

/// Reads a header from front to back. No length that it finds can make it take more than the limit.
pub struct Cursor<'a> {
    bytes: &'a dyn Bytes,
    start: u64,
    end: u64,
    buffer: Vec<u8>,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a dyn Bytes, start: u64, end: u64) -> Self {
        Self { bytes, start, end: end.min(bytes.size()), buffer: Vec::new(), at: 0 }
    }

    pub fn position(&self) -> u64 {
        self.start + self.at as u64
    }

    /// All that was taken since this position.
    pub fn since(&self, position: u64) -> &[u8] {
        &self.buffer[(position - self.start) as usize..self.at]
    }

    pub fn take(&mut self, count: u64) -> Result<&[u8], String> {
        let (have, wanted) = (self.buffer.len(), count.saturating_add(self.at as u64));
        let room = self.end.saturating_sub(self.start);
        if wanted > room {
            return Err("its header is cut off".into());
        } else if wanted > MAX_HEADER_BYTES {
            return Err(format!(
                "its header is larger than the limit of {} MB",
                MAX_HEADER_BYTES / 1_000_000
            ));
        } else if wanted > have as u64 {
            self.buffer.resize(wanted.max(have as u64 + CHUNK).min(room) as usize, 0);
            self.bytes
                .fill(self.start + have as u64, &mut self.buffer[have..])
                .map_err(|cause| cause.to_string())?;
        }
        let from = std::mem::replace(&mut self.at, wanted as usize);
        Ok(&self.buffer[from..self.at])
    }

    /// A little-endian number of this many bytes.
    pub fn number(&mut self, bytes: u64) -> Result<u64, String> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// A text after its length, which has this many bytes.
    pub fn text(&mut self, length_bytes: u64) -> Result<String, String> {
        let length = self.number(length_bytes)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into())
    }

    pub fn line(&mut self) -> Result<String, String> {
        let start = self.position();
        while self.number(1)? != u64::from(b'\n') {}
        Ok(String::from_utf8_lossy(self.since(start)).trim_end().into())
    }
}
