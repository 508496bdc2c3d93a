//! Where the bytes of a header come from.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The limit that safetensors sets on a header's size, which is applied to the header of every format.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Random access to a file, which may be local or on a server.
pub trait ByteSource {
    fn size(&self) -> u64;

    /// Fills `out` with the bytes from `offset` on.
    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    /// Whether tensors may be read from it too. If not, readers skip requests that only find where a tensor starts.
    fn is_local(&self) -> bool;
}

impl ByteSource for File {
    fn size(&self) -> u64 {
        self.metadata().map_or(0, |file| file.len())
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, offset)
    }

    fn is_local(&self) -> bool {
        true
    }
}

impl ByteSource for &[u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), out)
    }

    fn is_local(&self) -> bool {
        true
    }
}
