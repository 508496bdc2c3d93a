//! The file that a download appends to, and how a reply from the Hub goes into it.

use std::path::{Path, PathBuf};

use enginery_base::error::{Error, ErrorClass, Result};
use reqwest::{Response, StatusCode};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use crate::errors::bad_download;
use crate::reply::{body_broke_off, header_text};

/// The Hub's network sends no more than 50 GB in one reply, so larger files are requested in parts.
const MAX_REQUEST_BYTES: u64 = 20_000_000_000;

/// A callback that gets the number of a file's bytes that have been transferred so far.
pub type OnProgress<'a> = &'a (dyn Fn(u64) + Sync);

/// An unfinished download, which outlives the process so that a later one can resume it.
pub struct PartialFile<'a> {
    path: PathBuf,
    file: File,
    /// The number of bytes that the file holds.
    length: u64,
    /// The file's name in its repository.
    name: &'a str,
    expected_size: u64,
    on_progress: OnProgress<'a>,
}

impl<'a> PartialFile<'a> {
    /// Opens the file with what an earlier download has left in it, or creates it.
    pub async fn open(
        path: &Path,
        name: &'a str,
        expected_size: u64,
        on_progress: OnProgress<'a>,
    ) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path).await.map_err(Error::io(path))?;
        let length = file.metadata().await.map_err(Error::io(path))?.len();
        let mut partial = Self { path: path.into(), file, length, name, expected_size, on_progress };
        if length > expected_size {
            partial.clear().await?;
        }
        Ok(partial)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn is_complete(&self) -> bool {
        self.length == self.expected_size
    }

    /// The value for the next request's `Range` header, or `None` to request the whole file.
    pub fn next_byte_range(&self) -> Option<String> {
        next_byte_range(self.length, self.expected_size)
    }

    /// Appends the reply to a request for [`Self::next_byte_range`].
    pub async fn append_reply(&mut self, mut reply: Response) -> Result<()> {
        let expected_length = if reply.status() == StatusCode::PARTIAL_CONTENT {
            let content_range = header_text(reply.headers(), "content-range").unwrap_or_default();
            if !content_range.starts_with(&format!("bytes {}-", self.length)) {
                self.clear().await?;
                return Err(bad_download(self.name, "came from another byte than was asked for"));
            }
            self.expected_size.min(self.length + MAX_REQUEST_BYTES)
        } else {
            // A server that ignores the range sends the whole file.
            self.clear().await?;
            self.expected_size
        };
        while let Some(chunk) = reply.chunk().await.map_err(body_broke_off)? {
            self.append(&chunk).await?;
        }
        self.require_length(expected_length)
    }

    pub async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let new_length = self.length + bytes.len() as u64;
        if new_length > self.expected_size {
            return Err(bad_download(self.name, "is longer than the Hub says"));
        }
        self.file.write_all(bytes).await.map_err(Error::io(&self.path))?;
        self.length = new_length;
        (self.on_progress)(new_length);
        Ok(())
    }

    /// Fails if a transfer ended early. That counts as a broken connection, so that the download is resumed.
    pub fn require_length(&self, expected_length: u64) -> Result<()> {
        if self.length < expected_length {
            let error = bad_download(self.name, "is shorter than the Hub says");
            return Err(Error { class: ErrorClass::Unreachable, ..error });
        }
        Ok(())
    }

    /// Waits for the writes in progress, and takes the length from the file again in case one of them failed.
    pub async fn flush(&mut self) -> Result<()> {
        self.file.flush().await.map_err(Error::io(&self.path))?;
        self.length = self.file.metadata().await.map_err(Error::io(&self.path))?.len();
        Ok(())
    }

    pub async fn sync_and_close(self) -> Result<()> {
        self.file.sync_all().await.map_err(Error::io(&self.path))
    }

    async fn clear(&mut self) -> Result<()> {
        self.file.set_len(0).await.map_err(Error::io(&self.path))?;
        self.length = 0;
        Ok(())
    }
}

fn next_byte_range(length: u64, expected_size: u64) -> Option<String> {
    if expected_size - length > MAX_REQUEST_BYTES {
        Some(format!("{length}-{}", length + MAX_REQUEST_BYTES - 1))
    } else if length > 0 {
        Some(format!("{length}-"))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_file_is_requested_in_parts() {
        const GB: u64 = 1_000_000_000;
        let ranges = [0, 20 * GB, 40 * GB].map(|length| next_byte_range(length, 55 * GB).unwrap());
        assert_eq!(ranges, ["0-19999999999", "20000000000-39999999999", "40000000000-"]);
        assert_eq!(next_byte_range(0, MAX_REQUEST_BYTES), None);
    }
}
