//! The places where an engine from elsewhere can be.

use std::path::PathBuf;
use std::sync::Arc;

use enginery_artifact::engine::{MAX_MANIFEST_BYTES, Manifest};
use enginery_artifact::{ArtifactStore, HubPin, Journal};
use enginery_base::engine_files::{MANIFEST, published_folder};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_hub::Hub;
use enginery_model::digest;
use enginery_model::files::read_text;
use enginery_spec::{EnginePin, Job};

pub enum EngineLocation {
    Folder(PathBuf),
    Store(ArtifactStore),
    /// The spec pins an engine, but there is no artifact store. So only the state folder can have it.
    NoStore,
    Hub {
        hub: Arc<Hub>,
        pin: HubPin,
        /// The names of the engine's files in the repository start with this.
        prefix: String,
        journal: Journal,
    },
}

impl EngineLocation {
    /// Returns `None` if the job's model is a checkpoint, which may have a `manifest.json` of another tool.
    pub async fn find_on_hub(
        pin: HubPin,
        job: &Job,
        hub: &Arc<Hub>,
        journal: &Journal,
    ) -> Result<Option<(EnginePin, Self)>> {
        let spec_file = job.origin.file();
        let name = spec_file.unwrap_or(MANIFEST);
        let Some(prefix) = published_folder(name) else { return Ok(None) };
        let Some((manifest, digest)) = download_manifest(&pin, name, hub, journal).await? else {
            if spec_file.is_none() {
                return Ok(None);
            }
            let cause = format!("is {name}, but {} has no engine there that this version can read", pin.repo);
            return Err(job
                .key_problem("model.file", &cause, "its model card shows the line to write")
                .into());
        };
        if spec_file.is_none() && manifest.is_checkpoint_for(job.runtime()) {
            return Ok(None);
        }
        let pin = pin.restricted_to(prefix);
        // Only offline builds need the cache's record of the revision's commit, so a failure to write it is ignored.
        let _ = hub.cache.write_ref(&pin);
        let location = Self::Hub { hub: hub.clone(), pin, prefix: prefix.into(), journal: journal.clone() };
        Ok(Some((EnginePin { id: manifest.engine, digest }, location)))
    }

    pub(super) fn missing_error(&self, engine: &EnginePin) -> Error {
        match self {
            // The engine may still be on its way into the store.
            Self::Store(store) => Error::new(
                ErrorClass::Wait,
                format!("the artifact store {} has no engine {engine}", store.location),
                "run `enginery pin JOB` on the daemon that built it, and check that both have the same --store",
            ),
            Self::NoStore => Error::new(
                ErrorClass::Denied,
                format!("the engine {} is not here, and there is no artifact store", engine.id),
                "name the store that has it with --store",
            ),
            Self::Folder(_) | Self::Hub { .. } => {
                self.damage_error(engine, &format!("{MANIFEST} is missing"))
            }
        }
    }

    pub(super) fn damage_error(&self, engine: &EnginePin, damage: &str) -> Error {
        match self {
            Self::Store(store) => store.damage_error(engine, damage),
            Self::NoStore => Error::stall(
                format!("the engine {} is damaged: {damage}", engine.id),
                "name a store with --store",
            ),
            Self::Hub { pin, .. } => {
                Error::stall(format!("the engine in {} is damaged: {damage}", pin.repo), "publish it again")
            }
            Self::Folder(folder) => Error::stall(
                format!("the engine in {} is damaged: {damage}", folder.display()),
                "copy the folder again",
            ),
        }
    }
}

/// Returns the manifest and its digest, or `None` if the file is missing or is no manifest of Enginery's.
async fn download_manifest(
    pin: &HubPin,
    name: &str,
    hub: &Hub,
    journal: &Journal,
) -> Result<Option<(Manifest, String)>> {
    if pin.files.get(name).is_none_or(|entry| entry.size > MAX_MANIFEST_BYTES) {
        return Ok(None);
    }
    let path = hub.fetch_file(pin, name, journal, &|_| ()).await?;
    let Ok(text) = read_text(&path, name, MAX_MANIFEST_BYTES) else { return Ok(None) };
    let Ok(manifest) = Manifest::parse(&text) else { return Ok(None) };
    Ok(Some((manifest, digest::of_bytes(text.as_bytes()))))
}
