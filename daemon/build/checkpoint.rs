//! A checkpoint or an adapter on the Hub or in a folder: first its small files and headers, later its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_model::files::{MAX_COMPANION_BYTES, Wanted, is_weights};
use enginery_model::{Files, Header, Parts};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Digests, Journal, changed_meanwhile};
use crate::error::{Error, Result};
use crate::hub::{Hub, Pin};
use crate::spec::Origin;

const PARALLEL_HEADERS: usize = 8;

#[derive(Clone)]
pub struct Checkpoint {
    /// The files that are used. Weights from the Hub join them when they are fetched.
    pub parts: Parts,
    /// With only the files that are used.
    pub pin: Option<Pin>,
    pub folder: Option<Folder>,
    /// The size of the weights that the cache lacks.
    pub missing_bytes: u64,
}

/// A local checkpoint, as it was when the build began.
#[derive(Clone, Serialize, Deserialize)]
pub struct Folder {
    path: PathBuf,
    file: Option<String>,
    stamp: String,
}

impl Folder {
    pub fn confirm_unchanged(&self) -> Result<()> {
        if Origin::stamp(&self.path, self.file.as_deref()) == self.stamp {
            Ok(())
        } else {
            Err(changed_meanwhile(&self.path))
        }
    }
}

impl Checkpoint {
    /// `key` is the spec's key for the folder.
    pub async fn local(path: PathBuf, wanted: Wanted<'_>, key: &str) -> Result<Self> {
        let (file, is_adapter) = (
            if let Wanted::File(file) = wanted { Some(file.to_owned()) } else { None },
            wanted == Wanted::Adapter,
        );
        let (folder, key) =
            (Folder { stamp: Origin::stamp(&path, file.as_deref()), path, file }, key.to_owned());
        tokio::task::spawn_blocking(move || Self::in_folder(folder, is_adapter, &key)).await?
    }

    fn in_folder(folder: Folder, is_adapter: bool, key: &str) -> Result<Self> {
        let mut files = Files::around(&folder.path, folder.file.as_deref()).map_err(|cause| {
            Error::stall(
                format!("`{key}.path`: {cause}"),
                "name the folder that holds the config and the weights",
            )
        })?;
        let wanted = if is_adapter { Wanted::Adapter } else { Wanted::model(folder.file.as_deref()) };
        let (small, weights) = (wanted.small_files(&files.names()), wanted.weights(&files, &files.names())?);
        files.0.retain(|name, _| small.contains(&name.as_str()) || weights.contains(name));
        let headers =
            weights.iter().map(|name| Header::read(name, &files.0[name])).collect::<Result<_, _>>()?;
        Ok(Self { parts: Parts { files, headers }, pin: None, folder: Some(folder), missing_bytes: 0 })
    }

    pub async fn on_hub(mut pin: Pin, wanted: Wanted<'_>, hub: &Hub, journal: &Journal) -> Result<Self> {
        let (mut files, offered) =
            (Files::default(), pin.files.keys().map(String::as_str).collect::<Vec<_>>());
        for name in wanted.small_files(&offered) {
            if pin.files[name].size > MAX_COMPANION_BYTES {
                let message = format!("{name} is larger than the limit of {} MiB", MAX_COMPANION_BYTES >> 20);
                return Err(Error::stall(message, "check that this is the right model"));
            }
            files.0.insert(name.into(), hub.file(&pin, name, journal, &|_| ()).await?);
        }
        let weights = wanted.weights(&files, &offered)?;
        pin.files.retain(|name, _| files.0.contains_key(name) || weights.contains(name));
        let headers: Vec<_> = weights.iter().map(|name| hub.header(&pin, name, journal)).collect();
        let headers = stream::iter(headers).buffered(PARALLEL_HEADERS).try_collect().await?;
        let missing = weights.iter().filter(|name| hub.cache.find(&pin, name).is_none());
        let missing_bytes = missing.map(|name| pin.files[name].size).sum();
        Ok(Self { parts: Parts { files, headers }, pin: Some(pin), folder: None, missing_bytes })
    }

    /// The size of all that comes from the Hub.
    pub fn download_bytes(&self) -> u64 {
        self.pin.iter().flat_map(|pin| pin.files.values()).map(|entry| entry.size).sum()
    }

    pub async fn digests(&self, digests: &Digests) -> Result<BTreeMap<String, String>> {
        if let Some(pin) = &self.pin {
            return Ok(pin.files.iter().map(|(name, entry)| (name.clone(), entry.digest.clone())).collect());
        }
        let mut all = BTreeMap::new();
        for (name, path) in &self.parts.files.0 {
            all.insert(name.clone(), digests.sha256(path).await?);
        }
        Ok(all)
    }

    pub async fn fetch(&mut self, hub: &Hub, journal: &Journal) -> Result<()> {
        let Some(pin) = &self.pin else { return Ok(()) };
        let weights: Vec<_> = pin.files.iter().filter(|(name, _)| is_weights(name)).collect();
        let (mut done, total) = (0, weights.iter().map(|(_, entry)| entry.size).sum());
        for (name, entry) in weights {
            let path =
                hub.file(pin, name, journal, &move |bytes| journal.progress(done + bytes, total)).await?;
            self.parts.files.0.insert(name.clone(), path);
            done += entry.size;
        }
        if let Err(error) = hub.cache.mark(pin) {
            journal.log(format!("warning: offline builds will not find this revision: {error}"));
        }
        Ok(())
    }

    pub fn confirm_unchanged(&self) -> Result<()> {
        self.folder.as_ref().map_or(Ok(()), Folder::confirm_unchanged)
    }
}
