//! Downloads files into the cache. A download resumes where it broke off, and is used only if its digest is right.
//!
//! `hf-hub` 1.0 is not used for this, because it restarts partial downloads and checks no digest.

use std::fs::TryLockError;
use std::path::{Path, PathBuf};
use std::time::Duration;

use enginery_artifact::{HubPin, Journal};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::open_lock_file;
use enginery_model::files::is_weights;
use reqwest::Response;
use tokio::fs;

use crate::client::RequestError;
use crate::errors::{bad_download, not_cached};
use crate::hub::Hub;
use crate::partial_file::{OnProgress, PartialFile};
use crate::{xet_hash, xet_transfer};

/// A download fails after this many attempts in a row that add nothing to the file.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 2;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Hub {
    /// Returns the path of a verified copy of one of the pin's files, which it downloads if the cache has none.
    pub async fn fetch_file(
        &self,
        pin: &HubPin,
        name: &str,
        journal: &Journal,
        on_progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let entry = &pin.files[name];
        let blob = self.cache.blob_path(pin, name);
        let path = match self.find_verified(pin, name).await? {
            Some(path) => path,
            None => {
                let _lock = self.lock_blob(pin, name, journal).await?;
                // Whoever held the lock before us may have downloaded the file.
                if self.find_verified(pin, name).await?.is_none() {
                    if blob.exists() {
                        journal.log(format!("the cache's copy of {name} is damaged"));
                    }
                    self.download(pin, name, journal, on_progress).await?;
                }
                blob.clone()
            }
        };
        if path == blob {
            self.cache.link_into_snapshot(pin, name);
        } else if xet_hash::from_digest(&entry.digest).is_some() {
            self.cache.adopt_snapshot_file(pin, name);
        }
        on_progress(entry.size);
        Ok(path)
    }

    async fn find_verified(&self, pin: &HubPin, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cache.find_unverified(pin, name)
            && self.has_digest(&path, &pin.files[name].digest).await?
        {
            return Ok(Some(path));
        }
        Ok(None)
    }

    async fn has_digest(&self, path: &Path, digest: &str) -> Result<bool> {
        match xet_hash::from_digest(digest) {
            Some(expected_hash) => Ok(xet_hash::hash_file(path).await? == expected_hash),
            None => self.digests.matches(path, digest).await,
        }
    }

    /// Waits until no other download writes the same blob. The lock is held until the returned file is dropped.
    async fn lock_blob(&self, pin: &HubPin, name: &str, journal: &Journal) -> Result<std::fs::File> {
        let lock_path = self.cache.lock_path(pin, name);
        let lock = open_lock_file(&lock_path)?;
        let mut has_logged = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(cause)) => return Err(Error::io(&lock_path)(cause)),
                Err(TryLockError::WouldBlock) => {}
            }
            if !has_logged {
                journal.log(format!("waiting for another download of {name}"));
                has_logged = true;
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    /// Downloads a file beside its blob, verifies it and renames it. The caller holds the blob's lock.
    async fn download(
        &self,
        pin: &HubPin,
        name: &str,
        journal: &Journal,
        on_progress: OnProgress<'_>,
    ) -> Result<()> {
        let entry = &pin.files[name];
        let blob = self.cache.blob_path(pin, name);
        let blobs_folder = blob.parent().unwrap_or(&blob);
        fs::create_dir_all(blobs_folder).await.map_err(Error::io(blobs_folder))?;
        let partial_path = blob.with_extension("incomplete");
        let label = format!("{}/{name}", pin.repo);
        self.ledger.record_partial(&partial_path, self.cache.lock_path(pin, name), &entry.digest, &label);

        loop {
            let mut partial = PartialFile::open(&partial_path, name, entry.size, on_progress).await?;
            let was_resumed = partial.length() > 0;
            if let Some(hash) = xet_hash::from_digest(&entry.digest) {
                self.download_over_xet(pin, name, hash, &mut partial, journal).await?;
            }
            self.download_over_http(pin, name, &mut partial, journal).await?;
            partial.sync_and_close().await?;
            if self.has_digest(&partial_path, &entry.digest).await? {
                break;
            }
            fs::remove_file(&partial_path).await.map_err(Error::io(&partial_path))?;
            // If an earlier run left the first part, that part may be what is wrong, so the file gets a fresh start.
            if !was_resumed {
                return Err(bad_download(name, "failed its digest check, and was discarded"));
            }
        }

        fs::rename(&partial_path, &blob).await.map_err(Error::io(&blob))?;
        self.digests.remember(&blob, &entry.digest);
        // Only weights are recorded for `gc` to remove. If `gc` removed a small file, the snapshot would look like that
        // of a model without that file.
        if is_weights(name) {
            self.ledger.record_complete(&blob, &entry.digest, label);
        }
        self.ledger.disown(&partial_path);
        Ok(())
    }

    /// Fills the file over Xet for as long as that makes progress. It is no error if the file stays incomplete: a mirror
    /// may lack Xet and a firewall may block its hosts, and the Hub serves the same bytes over plain HTTP.
    async fn download_over_xet(
        &self,
        pin: &HubPin,
        name: &str,
        hash: &str,
        partial: &mut PartialFile<'_>,
        journal: &Journal,
    ) -> Result<()> {
        while !partial.is_complete() {
            self.require_online(pin, name)?;
            let length_before = partial.length();
            let result = xet_transfer::download(&self.client, pin, name, hash, partial, journal).await;
            partial.flush().await?;
            let Err(error) = result else { continue };
            if partial.length() <= length_before {
                journal.log(format!("{name}: {error}; downloading it over plain HTTP"));
                break;
            }
            journal.log(format!("{name}: {error}; resuming at byte {}", partial.length()));
        }
        Ok(())
    }

    /// Requests what the file still lacks, until it has its full size.
    async fn download_over_http(
        &self,
        pin: &HubPin,
        name: &str,
        partial: &mut PartialFile<'_>,
        journal: &Journal,
    ) -> Result<()> {
        // A server that ignores ranges starts the file again, so progress is measured against the greatest length that
        // the file has had.
        let mut longest_length = partial.length();
        let mut attempts_without_progress = 0;
        while !partial.is_complete() {
            let byte_range = partial.next_byte_range();
            let reply = self.request_file(pin, name, byte_range.as_deref(), journal).await?;
            let result = partial.append_reply(reply).await;
            partial.flush().await?;
            if result.is_ok() || partial.length() > longest_length {
                attempts_without_progress = 0;
            } else {
                attempts_without_progress += 1;
            }
            longest_length = longest_length.max(partial.length());
            if let Err(error) = result {
                if error.class != ErrorClass::Unreachable
                    || attempts_without_progress >= MAX_ATTEMPTS_WITHOUT_PROGRESS
                {
                    return Err(error);
                }
                journal.log(format!("{name}: {error}; resuming at byte {}", partial.length()));
            }
        }
        Ok(())
    }

    /// Requests one of the pin's files, or a range of it, over plain HTTP.
    pub(crate) async fn request_file(
        &self,
        pin: &HubPin,
        name: &str,
        byte_range: Option<&str>,
        journal: &Journal,
    ) -> Result<Response> {
        self.require_online(pin, name)?;
        // A mirror may know a branch only by its name. If the branch has moved, the digest check notices.
        for revision in [&pin.commit, &pin.revision] {
            let url = self.client.file_url(&pin.repo, revision, name);
            match self.client.get(&url, byte_range, &pin.repo, journal).await {
                Ok(reply) => return Ok(reply),
                Err(RequestError::Other(error)) => return Err(error),
                Err(RequestError::NotFound) => {}
            }
        }
        Err(Error::stall(
            format!("the Hub no longer has {name} of `{}` at commit {}", pin.repo, pin.commit),
            "`enginery rebuild` resolves the revision anew",
        ))
    }

    fn require_online(&self, pin: &HubPin, name: &str) -> Result<()> {
        if self.offline {
            return Err(not_cached(&pin.repo, &format!("an intact copy of {name}")));
        }
        Ok(())
    }
}
