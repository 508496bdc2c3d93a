//! A weights file's table of tensors, from ranged requests.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use enginery_artifact::{Journal, Pin};
use enginery_base::error::{Error, Result};
use enginery_model::Header;
use enginery_model::header::Bytes;
use reqwest::StatusCode;

use crate::download::wrong;
use crate::{Hub, client};

/// Holds the header of most shards, which spares a second request.
const FIRST_BYTES: u64 = 64 << 10;
/// For one file. NVIDIA's archives take a request for each array.
const MAX_REQUESTS: usize = 4096;
const MAX_BYTES: u64 = 512 << 20;

/// The parts of a file that have come. A reader that needs another fails, and runs again when that is there.
#[derive(Default)]
struct Sparse {
    size: u64,
    /// By where each starts.
    runs: BTreeMap<u64, Vec<u8>>,
    last: Option<Range<u64>>,
    lacked: Mutex<Option<Range<u64>>>,
}

impl Bytes for Sparse {
    fn size(&self) -> u64 {
        self.size
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let mut runs = self.runs.range(..=offset).rev();
        match runs.find_map(|(start, bytes)| bytes.get((offset - start) as usize..)?.get(..out.len())) {
            Some(bytes) => out.copy_from_slice(bytes),
            None => {
                let end = offset.saturating_add(out.len() as u64);
                if end <= self.size {
                    self.lacked.lock().unwrap().get_or_insert(offset..end);
                }
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    fn is_local(&self) -> bool {
        false
    }
}

impl Sparse {
    /// A reader that goes on from the last run is likely to go on further, as through a vocabulary.
    fn request_for(&self, lacked: Range<u64>) -> Range<u64> {
        let goes_on = self.last.clone().filter(|last| (last.start..=last.end).contains(&lacked.start));
        let ahead = goes_on.map_or(FIRST_BYTES, |last| (2 * (last.end - last.start)).min(16 << 20));
        lacked.start..lacked.end.max(lacked.start + ahead).min(self.size)
    }
}

impl Hub {
    pub async fn header(&self, pin: &Pin, name: &str, journal: &Journal) -> Result<Header> {
        // A damaged copy must not fail the plan: the fetch would mend it.
        if let Some(header) = self.cache.find(pin, name).and_then(|path| Header::read(name, &path).ok()) {
            return Ok(header);
        }
        let (mut file, mut fetched) = (Sparse { size: pin.files[name].size, ..Sparse::default() }, 0);
        for _ in 0..MAX_REQUESTS {
            let header = tokio::task::block_in_place(|| Header::of(name, &file));
            let Some(lacked) = file.lacked.get_mut().unwrap().take() else { return Ok(header?) };
            let Range { start, end } = file.request_for(lacked);
            let reply = self.request(pin, name, Some(&format!("{start}-{}", end - 1)), journal).await?;
            // A server that ignores the range starts from the first byte, which serves a header that is there.
            let (start, count) =
                if reply.status() == StatusCode::PARTIAL_CONTENT { (start, end - start) } else { (0, end) };
            fetched += count;
            if fetched >= MAX_BYTES {
                break;
            }
            let mut bytes = client::body(reply, count as usize).await?;
            if (bytes.len() as u64) < count {
                return Err(wrong(name, "is shorter than the Hub says"));
            }
            bytes.truncate(count as usize);
            file.runs.insert(start, bytes);
            file.last = Some(start..start + count);
        }
        Err(Error::stall(
            format!(
                "the table of tensors in {name} cannot be had within {MAX_REQUESTS} requests and {} MiB",
                MAX_BYTES >> 20
            ),
            "check that HF_ENDPOINT answers ranged requests, or download the model and name it in `model.path`",
        ))
    }
}
