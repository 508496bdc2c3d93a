//! Where an engine from elsewhere lies, and how its files come here.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use enginery_artifact::engine::{self, MAX_MANIFEST_BYTES, Manifest};
use enginery_artifact::{Artifacts, Journal, Pin, Report};
use enginery_base::engine_files::{MANIFEST, REPORT, published_folder};
use enginery_base::error::{Class, Error, Result};
use enginery_hub::Hub;
use enginery_model::digest;
use enginery_model::files::{MAX_COMPANION_BYTES, read_text};
use enginery_spec::{EnginePin, Job};

pub enum Place {
    Folder(PathBuf),
    Store(Option<Artifacts>),
    /// The names of its files start with `folder`.
    Hub {
        hub: Arc<Hub>,
        pin: Pin,
        folder: String,
        journal: Journal,
    },
}

impl Place {
    /// `None` if the job's model is a checkpoint, which may have a manifest of another tool.
    pub async fn on_hub(
        pin: Pin,
        job: &Job,
        hub: &Arc<Hub>,
        journal: &Journal,
    ) -> Result<Option<(EnginePin, Self)>> {
        let name = job.origin.file().unwrap_or(MANIFEST);
        let Some(folder) = published_folder(name) else { return Ok(None) };
        let mut found = None;
        if pin.files.get(name).is_some_and(|entry| entry.size <= MAX_MANIFEST_BYTES) {
            let text = read_text(&hub.file(&pin, name, journal, &|_| ()).await?, name, MAX_MANIFEST_BYTES);
            found = text
                .ok()
                .and_then(|text| Some((Manifest::parse(&text).ok()?, digest::of_bytes(text.as_bytes()))));
        }
        match (found, job.origin.file()) {
            (Some((manifest, _)), None) if manifest.is_checkpoint_for(job.runtime()) => Ok(None),
            (Some((manifest, digest)), _) => {
                let pin = pin.within(folder);
                // Only offline builds need it.
                let _ = hub.cache.mark(&pin);
                let place =
                    Self::Hub { hub: hub.clone(), pin, folder: folder.into(), journal: journal.clone() };
                Ok(Some((EnginePin { id: manifest.engine, digest }, place)))
            }
            (None, None) => Ok(None),
            (None, Some(_)) => {
                let cause =
                    format!("is {name}, but {} has no engine there that this version can read", pin.repo);
                Err(job.refusal("model.file", &cause, "its model card shows the line to write").into())
            }
        }
    }

    /// The first of these that is there. It stays in `to`, to be published with the engine.
    pub(super) async fn report(&self, pin: &EnginePin, names: &[&str], to: &Path) -> Result<Option<Report>> {
        for name in names {
            if self.copy(pin, name, to, MAX_COMPANION_BYTES, &|_, _| ()).await? {
                fs::rename(to.join(name), to.join(REPORT)).map_err(Error::io(to))?;
                return Report::read(to).map_err(|_| self.damaged(pin, &format!("{name} cannot be read")));
            }
        }
        Ok(None)
    }

    /// False if there is no such file.
    async fn copy(
        &self,
        pin: &EnginePin,
        name: &str,
        to: &Path,
        limit: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<bool> {
        fs::create_dir_all(to.join(name).with_file_name("")).map_err(Error::io(to))?;
        let too_large = || Err(self.damaged(pin, &format!("{name} is larger than it can be")));
        let from = match self {
            Self::Store(None) => return Ok(false),
            Self::Store(Some(store)) => return store.get(pin, name, to, limit, progress).await,
            Self::Folder(folder) => folder.join(name),
            Self::Hub { hub, pin, folder, journal } => {
                match pin.files.get_key_value(&format!("{folder}{name}")) {
                    None => return Ok(false),
                    Some((_, entry)) if entry.size > limit => return too_large(),
                    Some((name, entry)) => {
                        hub.file(pin, name, journal, &|done| progress(done, entry.size)).await?
                    }
                }
            }
        };
        match from.metadata().ok().filter(fs::Metadata::is_file) {
            None => Ok(false),
            Some(file) if file.len() > limit => too_large(),
            Some(_) => tokio::fs::copy(&from, to.join(name)).await.map(|_| true).map_err(Error::io(&from)),
        }
    }

    pub(super) async fn copy_checked(
        &self,
        pin: &EnginePin,
        manifest: &Manifest,
        name: &str,
        to: &Path,
        limit: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<()> {
        if !self.copy(pin, name, to, limit, progress).await? {
            return Err(self.damaged(pin, &format!("{name} is missing")));
        }
        let path = to.join(name);
        if Some(&tokio::task::spawn_blocking(move || digest::of_file(&path)).await??)
            != manifest.files.get(name)
        {
            return Err(self.damaged(pin, &format!("{name} is not as {MANIFEST} describes it")));
        }
        Ok(())
    }

    pub(super) async fn copy_manifest(&self, pin: &EnginePin, to: &Path) -> Result<()> {
        let is_there = self.copy(pin, MANIFEST, to, MAX_COMPANION_BYTES, &|_, _| ()).await?;
        if is_there { Ok(()) } else { Err(self.lacks(pin)) }
    }

    pub(super) fn manifest_in(&self, folder: &Path, pin: &EnginePin) -> Result<Manifest> {
        match engine::pin(folder) {
            Ok((found, manifest)) if found == *pin => Ok(manifest),
            Ok(_) => Err(self.damaged(pin, &format!("{MANIFEST} does not have the pinned digest"))),
            Err(_) => Err(self.damaged(pin, &format!("{MANIFEST} cannot be read"))),
        }
    }

    /// Of an engine whose weights have about this many `bytes`.
    pub(super) async fn copy_all(
        &self,
        pin: &EnginePin,
        manifest: &Manifest,
        names: Vec<&String>,
        to: &Path,
        bytes: u64,
        journal: &Journal,
    ) -> Result<()> {
        // A vendor's tool adds copies of its own.
        let copies = if manifest.recipe.export.is_some() { 8 } else { 2 };
        let mut limit = bytes.saturating_mul(copies).saturating_add(8 * MAX_COMPANION_BYTES);
        for name in names {
            self.copy_checked(pin, manifest, name, to, limit, &|done, total| journal.progress(done, total))
                .await?;
            limit = limit.saturating_sub(to.join(name).metadata().map_or(0, |file| file.len()));
        }
        Ok(())
    }

    fn lacks(&self, pin: &EnginePin) -> Error {
        match self {
            // It may be on its way.
            Self::Store(Some(store)) => Error::new(
                Class::Wait,
                format!("the artifact store {} has no engine {pin}", store.name),
                "run `enginery pin JOB` on the daemon that built it, and check that both have the same --store",
            ),
            Self::Store(None) => Error::new(
                Class::Denied,
                format!("the engine {} is not here, and there is no artifact store", pin.id),
                "name the store that has it with --store",
            ),
            Self::Folder(_) | Self::Hub { .. } => self.damaged(pin, &format!("{MANIFEST} is missing")),
        }
    }

    pub(super) fn damaged(&self, pin: &EnginePin, what: &str) -> Error {
        match self {
            Self::Store(Some(store)) => store.damaged(pin, what),
            Self::Store(None) => {
                Error::stall(format!("the engine {} is damaged: {what}", pin.id), "name a store with --store")
            }
            Self::Hub { pin, .. } => {
                Error::stall(format!("the engine in {} is damaged: {what}", pin.repo), "publish it again")
            }
            Self::Folder(folder) => Error::stall(
                format!("the engine in {} is damaged: {what}", folder.display()),
                "copy the folder again",
            ),
        }
    }
}
