//! Copies the files of an engine from elsewhere into a staging folder, and checks them against its pin.

use std::fs;
use std::path::Path;

use enginery_artifact::engine::{self, Manifest, PinnedManifest};
use enginery_artifact::{EngineKind, Journal, Report};
use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::{Staging, StateFolder};
use enginery_model::digest;
use enginery_model::files::MAX_COMPANION_BYTES;
use enginery_spec::EnginePin;

use super::location::EngineLocation;

/// A copy may be this many times as large as the weights that its manifest describes. An export is allowed more,
/// because a vendor's tool adds copies of its own.
const MAX_GROWTH_OF_GGUF: u64 = 2;
const MAX_GROWTH_OF_EXPORT: u64 = 8;
/// A copy may also have this many bytes of small files, such as the tokenizer.
const SMALL_FILES_BYTES: u64 = 8 * MAX_COMPANION_BYTES;

/// A callback that gets the number of bytes copied so far, and the total.
type OnProgress<'a> = &'a (dyn Fn(u64, u64) + Sync);

pub struct EngineCopier<'a> {
    pub location: &'a EngineLocation,
    pub pin: &'a EnginePin,
    pub destination: &'a Path,
}

impl EngineCopier<'_> {
    pub async fn copy_manifest(&self) -> Result<Manifest> {
        if !self.copy_if_present(MANIFEST, MAX_COMPANION_BYTES, &|_, _| ()).await? {
            return Err(self.location.missing_error(self.pin));
        }
        self.read_pinned_manifest(self.destination)
    }

    /// Reads the manifest in this folder, which must have the pinned digest.
    pub fn read_pinned_manifest(&self, folder: &Path) -> Result<Manifest> {
        match PinnedManifest::read(folder) {
            Ok(PinnedManifest { pin, manifest }) if pin == *self.pin => Ok(manifest),
            Ok(_) => Err(self.damage_error(&format!("{MANIFEST} does not have the pinned digest"))),
            Err(_) => Err(self.damage_error(&format!("{MANIFEST} cannot be read"))),
        }
    }

    /// Copies the first of these reports that exists. It becomes the report beside the engine.
    pub async fn copy_report(&self, names: &[&str]) -> Result<Option<Report>> {
        let folder = self.destination;
        for name in names {
            if self.copy_if_present(name, MAX_COMPANION_BYTES, &|_, _| ()).await? {
                fs::rename(folder.join(name), folder.join(REPORT)).map_err(Error::io(folder))?;
                return Report::read(folder)
                    .map_err(|_| self.damage_error(&format!("{name} cannot be read")));
            }
        }
        Ok(None)
    }

    pub async fn copy_small_file(&self, manifest: &Manifest, name: &str) -> Result<()> {
        self.copy_verified(manifest, name, MAX_COMPANION_BYTES, &|_, _| ()).await
    }

    /// Copies the named files of an engine whose weights have about `weights_bytes`. A limit on the files' total size
    /// is derived from that number.
    pub async fn copy_files(
        &self,
        manifest: &Manifest,
        names: Vec<&String>,
        weights_bytes: u64,
        journal: &Journal,
    ) -> Result<()> {
        let growth = match manifest.recipe.kind() {
            EngineKind::Embedded => MAX_GROWTH_OF_GGUF,
            EngineKind::Export(_) => MAX_GROWTH_OF_EXPORT,
        };
        let mut remaining_bytes = weights_bytes.saturating_mul(growth).saturating_add(SMALL_FILES_BYTES);
        for name in names {
            self.copy_verified(manifest, name, remaining_bytes, &|done, total| journal.progress(done, total))
                .await?;
            let copied_bytes = self.destination.join(name).metadata().map_or(0, |metadata| metadata.len());
            remaining_bytes = remaining_bytes.saturating_sub(copied_bytes);
        }
        Ok(())
    }

    pub fn damage_error(&self, damage: &str) -> Error {
        self.location.damage_error(self.pin, damage)
    }

    /// Copies a file that must exist, and must have the digest that the manifest gives it.
    async fn copy_verified(
        &self,
        manifest: &Manifest,
        name: &str,
        max_bytes: u64,
        progress: OnProgress<'_>,
    ) -> Result<()> {
        if !self.copy_if_present(name, max_bytes, progress).await? {
            return Err(self.damage_error(&format!("{name} is missing")));
        }
        let path = self.destination.join(name);
        let actual = tokio::task::spawn_blocking(move || digest::of_file(&path)).await??;
        if manifest.files.get(name) != Some(&actual) {
            return Err(self.damage_error(&format!("{name} is not as {MANIFEST} describes it")));
        }
        Ok(())
    }

    /// Returns false if there is no such file.
    async fn copy_if_present(&self, name: &str, max_bytes: u64, progress: OnProgress<'_>) -> Result<bool> {
        let target = self.destination.join(name);
        fs::create_dir_all(target.with_file_name("")).map_err(Error::io(self.destination))?;
        let too_large = || self.damage_error(&format!("{name} is larger than it can be"));
        let origin = match self.location {
            EngineLocation::NoStore => return Ok(false),
            EngineLocation::Store(store) => {
                return store.download(self.pin, name, self.destination, max_bytes, progress).await;
            }
            EngineLocation::Folder(folder) => folder.join(name),
            EngineLocation::Hub { hub, pin, prefix, journal } => {
                let hub_name = format!("{prefix}{name}");
                let Some(entry) = pin.files.get(&hub_name) else { return Ok(false) };
                if entry.size > max_bytes {
                    return Err(too_large());
                }
                hub.fetch_file(pin, &hub_name, journal, &|done| progress(done, entry.size)).await?
            }
        };
        let Some(metadata) = origin.metadata().ok().filter(fs::Metadata::is_file) else { return Ok(false) };
        if metadata.len() > max_bytes {
            return Err(too_large());
        }
        tokio::fs::copy(&origin, target).await.map_err(Error::io(&origin))?;
        Ok(true)
    }
}

/// Moves a complete copy to its name in the state folder.
pub async fn install_copy(
    staging: Staging,
    manifest: Manifest,
    name: &str,
    state: &StateFolder,
) -> Result<()> {
    let expected_files = manifest.files.clone();
    let owned_name = name.to_owned();
    let state = state.clone();
    let install = move || engine::install(staging.folder.path(), manifest, &owned_name, &state);
    let installed = tokio::task::spawn_blocking(install).await??;
    if installed.files != expected_files {
        return Err(Error::new(
            ErrorClass::Retry,
            format!("another build has just taken the name {name}"),
            "build again",
        ));
    }
    Ok(())
}
