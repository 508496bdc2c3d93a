//! Engines that a pod takes from the artifact store as they are.

use enginery_artifact::{Artifacts, Contents, Journal, engine};
use enginery_base::error::{Class, Result};
use enginery_base::state::State;
use enginery_spec::EnginePin;

use super::{Place, settle};
use crate::earlier::is_misread;

/// Puts it into the state folder under this name, unless it is there, as after a container's restart.
pub async fn fetch(
    store: &Artifacts,
    pin: &EnginePin,
    name: &str,
    state: &State,
    journal: &Journal,
) -> Result<()> {
    if engine::pin(&state.engine(name)).is_ok_and(|(there, _)| there == *pin) {
        return Ok(());
    }
    let (place, staging) = (Place::Store(Some(store.clone())), state.stage()?);
    let folder = staging.folder.path();
    place.copy_manifest(pin, folder).await?;
    let manifest = place.manifest_in(folder, pin)?;
    let bytes = manifest.contents.as_ref().map_or(u64::MAX, |contents| contents.bytes);
    place.copy_all(pin, &manifest, manifest.files.keys().collect(), folder, bytes, journal).await?;
    settle(staging, manifest, name, state).await
}

/// Fetches an engine of this recipe, if the store has a whole one, so that it need only be gated.
/// One that describes another model than the `planned` is passed over.
pub async fn recall(
    store: &Artifacts,
    id: &str,
    planned: Option<&Contents>,
    state: &State,
    journal: &Journal,
) -> Result<()> {
    if state.engine(id).exists() {
        return Ok(());
    }
    for pin in store.pins_of(id).await? {
        journal.step("fetch");
        let taken = async {
            let (place, staging) = (Place::Store(Some(store.clone())), state.stage()?);
            place.copy_manifest(&pin, staging.folder.path()).await?;
            let manifest = place.manifest_in(staging.folder.path(), &pin)?;
            if planned.is_some_and(|planned| is_misread(&manifest, planned)) {
                return Ok(false);
            }
            fetch(store, &pin, id, state, journal).await.map(|()| true)
        };
        match taken.await {
            Ok(false) => journal.log(format!("the stored engine {pin} was compiled from a misread config")),
            Ok(true) => {
                journal.log(format!("the artifact store has the engine {id} already"));
                break;
            }
            Err(error) if error.class == Class::Unreachable => return Err(error),
            Err(error) => journal.log(format!("warning: {error}")),
        }
    }
    Ok(())
}
