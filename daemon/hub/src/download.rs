//! Files into the cache: resumed where they broke off, and used only once their digest is right.

use std::fs::TryLockError;
use std::path::{Path, PathBuf};
use std::time::Duration;

use enginery_artifact::{Entry, Journal, Pin};
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::open_lock;
use enginery_model::files::is_weights;
use reqwest::{Response, StatusCode};
use tokio::fs::{self, File};
use tokio::io::AsyncWriteExt;

use crate::client::{self, Failure};
use crate::{Hub, not_cached};

/// Tries in a row that may add nothing to a file.
const FRUITLESS_TRIES: u32 = 2;
/// The Hub's network sends no more than 50 GB in one reply.
const MAX_PART_BYTES: u64 = 20_000_000_000;

/// Hears how many bytes of a file are there.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

impl Hub {
    /// The path of one of the pin's files, downloaded if need be, and checked.
    pub async fn file(
        &self,
        pin: &Pin,
        name: &str,
        journal: &Journal,
        progress: Progress<'_>,
    ) -> Result<PathBuf> {
        let entry = &pin.files[name];
        let blob = self.cache.blob(pin, entry);
        let path = match self.cached(pin, name).await? {
            Some(path) => path,
            None => {
                let _lock = self.lock(pin, name, journal).await?;
                if self.cached(pin, name).await?.is_none() {
                    if blob.exists() {
                        journal.log(format!("the cache's copy of {name} is damaged"));
                    }
                    self.download(pin, name, &blob, journal, progress).await?;
                }
                blob.clone()
            }
        };
        if path == blob {
            self.cache.link(pin, name);
        }
        progress(entry.size);
        Ok(path)
    }

    async fn cached(&self, pin: &Pin, name: &str) -> Result<Option<PathBuf>> {
        let Some(path) = self.cache.find(pin, name) else { return Ok(None) };
        Ok(self.digests.matches(&path, &pin.files[name].digest).await?.then_some(path))
    }

    async fn lock(&self, pin: &Pin, name: &str, journal: &Journal) -> Result<std::fs::File> {
        let path = self.cache.lock(pin, &pin.files[name]);
        let lock = open_lock(&path)?;
        let mut told = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(cause)) => return Err(Error::io(&path)(cause)),
                Err(TryLockError::WouldBlock) if told => tokio::time::sleep(Duration::from_millis(200)).await,
                Err(TryLockError::WouldBlock) => {
                    journal.log(format!("waiting for another download of {name}"));
                    told = true;
                }
            }
        }
    }

    async fn download(
        &self,
        pin: &Pin,
        name: &str,
        blob: &Path,
        journal: &Journal,
        progress: Progress<'_>,
    ) -> Result<()> {
        let entry = &pin.files[name];
        let partial = blob.with_extension("incomplete");
        let length = || partial.metadata().map_or(0, |file| file.len());
        let folder = blob.parent().unwrap_or(blob);
        fs::create_dir_all(folder).await.map_err(Error::io(folder))?;
        let label = format!("{}/{name}", pin.repo);
        self.ledger.begin(&partial, self.cache.lock(pin, entry), &entry.digest, &label);
        let (mut most, mut fruitless, mut inherited) = (length(), 0, length() > 0);
        loop {
            let mut file = File::options()
                .create(true)
                .append(true)
                .open(&partial)
                .await
                .map_err(Error::io(&partial))?;
            if length() != entry.size {
                let have = if length() < entry.size { length() } else { 0 };
                let range = range(have, entry.size);
                let reply = self.request(pin, name, range.as_deref(), journal).await?;
                let received = receive(reply, &mut file, have, (name, entry), &partial, progress).await;
                file.flush().await.map_err(Error::io(&partial))?;
                if let Err(error) = received {
                    fruitless = if length() > most { 0 } else { fruitless + 1 };
                    most = most.max(length());
                    if error.class != Class::Unreachable || fruitless >= FRUITLESS_TRIES {
                        return Err(error);
                    }
                    journal.log(format!("{name}: {error}; resuming at byte {}", length()));
                    continue;
                } else if length() < entry.size {
                    (most, fruitless) = (most.max(length()), 0);
                    continue;
                }
            }
            file.sync_all().await.map_err(Error::io(&partial))?;
            if self.digests.matches(&partial, &entry.digest).await? {
                fs::rename(&partial, blob).await.map_err(Error::io(blob))?;
                self.digests.remember(blob, &entry.digest);
                // A snapshot without one of its small files would pass for a model that has none.
                if is_weights(name) {
                    self.ledger.add(blob, &entry.digest, label);
                }
                self.ledger.disown(&partial);
                return Ok(());
            }
            fs::remove_file(&partial).await.map_err(Error::io(&partial))?;
            // A part from an earlier run may be what is wrong.
            if !std::mem::take(&mut inherited) {
                return Err(wrong(name, "failed its digest check, and was discarded"));
            }
            most = 0;
        }
    }

    pub(super) async fn request(
        &self,
        pin: &Pin,
        name: &str,
        range: Option<&str>,
        journal: &Journal,
    ) -> Result<Response> {
        if self.offline {
            return Err(not_cached(&pin.repo, &format!("a sound copy of {name}")));
        }
        // A mirror may know a branch by its name only. The digest still holds the file to the pin.
        for at in [&pin.commit, &pin.revision] {
            let url = self.client.url(pin.repo.split('/').chain(["resolve", at]).chain(name.split('/')));
            match self.client.get(&url, range, &pin.repo, journal).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Other(error)) => return Err(error),
                Err(Failure::NotFound) => {}
            }
        }
        Err(Error::stall(
            format!("the Hub no longer has {name} of `{}` at commit {}", pin.repo, pin.commit),
            "`enginery rebuild` resolves the revision anew",
        ))
    }
}

/// What to ask for, with `have` bytes of the file there.
fn range(have: u64, size: u64) -> Option<String> {
    match size - have > MAX_PART_BYTES {
        true => Some(format!("{have}-{}", have + MAX_PART_BYTES - 1)),
        false => (have > 0).then(|| format!("{have}-")),
    }
}

/// Appends the reply to a file that has `have` bytes.
async fn receive(
    mut reply: Response,
    file: &mut File,
    mut have: u64,
    (name, entry): (&str, &Entry),
    path: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    let resumed = reply.status() == StatusCode::PARTIAL_CONTENT;
    let in_place = client::header(&reply, "content-range")
        .is_some_and(|range| range.starts_with(&format!("bytes {have}-")));
    // A server that ignores the range sends the whole file.
    if !(resumed && in_place) {
        have = 0;
    }
    let end = if resumed { entry.size.min(have + MAX_PART_BYTES) } else { entry.size };
    file.set_len(have).await.map_err(Error::io(path))?;
    if resumed && !in_place {
        return Err(wrong(name, "came from another byte than was asked for"));
    }
    while let Some(chunk) = reply.chunk().await.map_err(client::broke_off)? {
        have += chunk.len() as u64;
        if have > entry.size {
            return Err(wrong(name, "is longer than the Hub says"));
        }
        file.write_all(&chunk).await.map_err(Error::io(path))?;
        progress(have);
    }
    if have < end {
        return Err(Error { class: Class::Unreachable, ..wrong(name, "is shorter than the Hub says") });
    }
    Ok(())
}

pub(super) fn wrong(name: &str, what: &str) -> Error {
    let hint = "if this repeats, check the mirror or proxy; if the model has changed, run `enginery rebuild`";
    Error::new(Class::Retry, format!("the download of {name} {what}"), hint)
}

#[test]
fn a_huge_file_is_asked_for_in_parts() {
    let parts = [0, 20, 40].map(|have| range(have * 1_000_000_000, 55_000_000_000).unwrap());
    assert_eq!(parts, ["0-19999999999", "20000000000-39999999999", "40000000000-"]);
    assert_eq!(range(0, MAX_PART_BYTES), None);
}
