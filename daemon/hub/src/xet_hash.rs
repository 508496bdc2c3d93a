//! The hash by which Xet, the Hub's storage for large files, identifies a file's content.
//!
//! A Xet-only repository lists no SHA-256 for its large files, so they are pinned and verified by this hash. It has the
//! same length as a SHA-256, so pins and the cache write it as the digest `xet-HASH`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use enginery_base::error::{Error, Result};
use enginery_model::digest::is_hex;
use xet_core_structures::merklehash::file_hash;
use xet_data::deduplication::Chunker;

const DIGEST_PREFIX: &str = "xet-";
const READ_BUFFER_BYTES: usize = 1 << 20;

pub fn to_digest(hash: &str) -> String {
    format!("{DIGEST_PREFIX}{hash}")
}

/// The Xet hash in a pin's digest, or `None` if the digest is of another kind.
pub fn from_digest(digest: &str) -> Option<&str> {
    digest.strip_prefix(DIGEST_PREFIX).filter(|hash| is_hex(hash, &[64]))
}

pub async fn hash_file(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(Error::io(path))?;
    tokio::task::spawn_blocking(move || hash_content(file)).await?.map_err(Error::io(path))
}

/// Splits the content into Xet's content-defined chunks, and returns the root of the Merkle tree over their hashes.
fn hash_content(mut content: impl Read) -> io::Result<String> {
    let mut chunker = Chunker::default();
    let mut hashes_and_sizes = Vec::new();
    let mut buffer = vec![0; READ_BUFFER_BYTES];
    loop {
        let count = content.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        for chunk in chunker.next_block(&buffer[..count], false) {
            hashes_and_sizes.push((chunk.hash, chunk.data.len() as u64));
        }
    }
    if let Some(last_chunk) = chunker.finish() {
        hashes_and_sizes.push((last_chunk.hash, last_chunk.data.len() as u64));
    }
    Ok(file_hash(&hashes_and_sizes).hex())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_equal_those_of_the_hubs_python_client() {
        // The expected values come from `hf_xet.hash_files`. The long content spans several chunks and several reads.
        let long_content: String = (0..400_000).map(|number| format!("{number}\n")).collect();
        assert_eq!(
            hash_content(&b"Hello"[..]).unwrap(),
            "de78c97c7e99160eb964c35125f05c0d612ccb3f6c4eb3c1aaf0247fa7ac814a"
        );
        assert_eq!(
            hash_content(long_content.as_bytes()).unwrap(),
            "b598111618f4aa500c1f20cb0f304c29d5fa770a42340f83d825d211c208b22a"
        );
    }
}
