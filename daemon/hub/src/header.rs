//! Reads the header of a weights file, which lists its tensors, with ranged requests instead of a download.
//!
//! The parsers are synchronous and cannot wait for the network. So a parser runs on the parts that have been fetched,
//! fails at the first byte that is missing, and runs again once that part is there.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use enginery_artifact::{HubPin, Journal};
use enginery_base::error::{Error, Result};
use enginery_model::Header;
use enginery_model::header::ByteSource;
use reqwest::StatusCode;

use crate::errors::bad_download;
use crate::hub::Hub;
use crate::reply::read_body;

/// The header of most shards fits into a first read of this size, which spares a second request.
const INITIAL_READ_AHEAD_BYTES: u64 = 64 << 10;
const MAX_READ_AHEAD_BYTES: u64 = 16 << 20;
/// The limit on requests for one file is high, because NVIDIA's archives take a request for each array.
const MAX_REQUESTS: usize = 4096;
const MAX_FETCHED_BYTES: u64 = 512 << 20;

/// A remote file, of which some parts have been fetched.
#[derive(Default)]
struct SparseFile {
    size: u64,
    /// The fetched parts, by the offset at which each starts.
    parts: BTreeMap<u64, Vec<u8>>,
    last_fetched: Option<Range<u64>>,
    /// The first range that the parser asked for and no part holds.
    missing: Mutex<Option<Range<u64>>>,
}

impl ByteSource for SparseFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        if let Some(bytes) = self.fetched_bytes(offset, out.len()) {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        // A read past the end of the file is an error in the file, which no request can cure.
        let end = offset.saturating_add(out.len() as u64);
        if end <= self.size {
            self.missing.lock().unwrap().get_or_insert(offset..end);
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    fn is_local(&self) -> bool {
        false
    }
}

impl SparseFile {
    /// The bytes at `offset`, if one part holds all of them.
    fn fetched_bytes(&self, offset: u64, length: usize) -> Option<&[u8]> {
        let mut earlier_parts = self.parts.range(..=offset).rev();
        earlier_parts.find_map(|(part_start, part)| {
            let from_offset = part.get((offset - part_start) as usize..)?;
            from_offset.get(..length)
        })
    }

    /// Widens a missing range by a read-ahead. A parser that continues where the last part ended is likely to go much
    /// further, as through a vocabulary, so the read-ahead then doubles.
    fn range_to_request(&self, missing: Range<u64>) -> Range<u64> {
        let read_ahead = match &self.last_fetched {
            Some(last) if (last.start..=last.end).contains(&missing.start) => {
                (2 * (last.end - last.start)).min(MAX_READ_AHEAD_BYTES)
            }
            _ => INITIAL_READ_AHEAD_BYTES,
        };
        let end = missing.end.max(missing.start + read_ahead);
        missing.start..end.min(self.size)
    }

    fn add_part(&mut self, range: Range<u64>, bytes: Vec<u8>) {
        self.parts.insert(range.start, bytes);
        self.last_fetched = Some(range);
    }
}

impl Hub {
    /// Reads the header of one of the pin's weights files, from the cache if the file is there.
    pub async fn read_header(&self, pin: &HubPin, name: &str, journal: &Journal) -> Result<Header> {
        // A damaged copy must not fail the plan, since the download will replace it.
        if let Some(path) = self.cache.find_unverified(pin, name)
            && let Ok(header) = Header::read(name, &path)
        {
            return Ok(header);
        }
        let mut file = SparseFile { size: pin.files[name].size, ..SparseFile::default() };
        let mut fetched_bytes = 0;
        for _ in 0..MAX_REQUESTS {
            let header = tokio::task::block_in_place(|| Header::parse(name, &file));
            let Some(missing) = file.missing.get_mut().unwrap().take() else { return Ok(header?) };

            let mut range = file.range_to_request(missing);
            let byte_range = format!("{}-{}", range.start, range.end - 1);
            let reply = self.request_file(pin, name, Some(&byte_range), journal).await?;
            // A server that ignores the range sends the file from its start, which is enough for a header near there.
            if reply.status() != StatusCode::PARTIAL_CONTENT {
                range.start = 0;
            }
            let length = range.end - range.start;
            fetched_bytes += length;
            if fetched_bytes >= MAX_FETCHED_BYTES {
                break;
            }
            let bytes = read_body(reply, length as usize).await?;
            if (bytes.len() as u64) < length {
                return Err(bad_download(name, "is shorter than the Hub says"));
            }
            file.add_part(range, bytes);
        }
        Err(Error::stall(
            format!(
                "the table of tensors in {name} cannot be read within {MAX_REQUESTS} requests and {} MiB",
                MAX_FETCHED_BYTES >> 20
            ),
            "check that HF_ENDPOINT answers ranged requests, or download the model and name it in `model.path`",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_read_ahead_doubles_only_while_the_parser_reads_on() {
        let mut file = SparseFile { size: 1 << 20, ..SparseFile::default() };
        assert_eq!(file.range_to_request(0..8), 0..65_536);
        file.add_part(0..65_536, vec![0; 65_536]);
        assert_eq!(file.range_to_request(65_536..65_540), 65_536..196_608);
        assert_eq!(file.range_to_request(500_000..500_004), 500_000..565_536);
        assert_eq!(file.range_to_request(1_048_000..1_048_004), 1_048_000..1_048_576);
    }
}
