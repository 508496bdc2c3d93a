//! Engines that a pod takes from the artifact store as they are.

use enginery_artifact::engine::{self, Manifest};
use enginery_artifact::{ArtifactStore, EngineContents, Journal};
use enginery_base::error::{ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_spec::EnginePin;

use super::copy::{EngineCopier, install_copy};
use super::location::EngineLocation;
use crate::misread::{is_misread, report_misread};

/// Puts the engine into the state folder under this name, unless it is there already, as after a container's restart.
pub async fn fetch(
    store: &ArtifactStore,
    pin: &EnginePin,
    name: &str,
    state: &StateFolder,
    journal: &Journal,
) -> Result<()> {
    if engine::read_pin(&state.engine(name)).is_ok_and(|local_pin| local_pin == *pin) {
        return Ok(());
    }
    let location = EngineLocation::Store(store.clone());
    let staging = state.create_staging()?;
    let copier = EngineCopier { location: &location, pin, destination: staging.folder.path() };
    let manifest = copier.copy_manifest().await?;
    let weights_bytes = manifest.contents.bytes;
    copier.copy_files(&manifest, manifest.files.keys().collect(), weights_bytes, journal).await?;
    install_copy(staging, manifest, name, state).await
}

/// Fetches an engine with this id, if the store has an intact one, so that it need only be gated. An engine that
/// describes another model than `expected` is passed over.
pub(crate) async fn fetch_by_id(
    store: &ArtifactStore,
    id: &str,
    expected: Option<&EngineContents>,
    state: &StateFolder,
    journal: &Journal,
) -> Result<()> {
    if state.engine(id).exists() {
        return Ok(());
    }
    for pin in store.list_engines(id).await? {
        journal.begin_step("fetch");
        let fetched = match read_manifest(store, &pin, state).await {
            Ok(manifest) if expected.is_some_and(|expected| is_misread(&manifest, expected)) => {
                journal.log(format!("the stored engine {pin} was compiled from a misread config"));
                report_misread(id, &manifest, journal);
                continue;
            }
            Ok(_) => fetch(store, &pin, id, state, journal).await,
            Err(error) => Err(error),
        };
        match fetched {
            Ok(()) => {
                journal.log(format!("the artifact store has the engine {id} already"));
                break;
            }
            Err(error) if error.class == ErrorClass::Unreachable => return Err(error),
            Err(error) => journal.log(format!("warning: {error}")),
        }
    }
    Ok(())
}

async fn read_manifest(store: &ArtifactStore, pin: &EnginePin, state: &StateFolder) -> Result<Manifest> {
    let location = EngineLocation::Store(store.clone());
    let staging = state.create_staging()?;
    let copier = EngineCopier { location: &location, pin, destination: staging.folder.path() };
    copier.copy_manifest().await
}
