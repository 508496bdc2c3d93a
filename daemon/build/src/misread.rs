//! Recognizes engines that an earlier version compiled from a misread config. Such an engine has the same id as a
//! correct build of its recipe.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{BuildEvent, EngineContents, Journal, Recipe};
use enginery_base::state::StateFolder;

/// Returns the recipe to build. If a misread engine has the recipe's id, the recipe gets another id, so that the two
/// engines are not confused.
pub fn avoid_misread_engine(
    recipe: Recipe,
    planned: &EngineContents,
    state: &StateFolder,
    journal: &Journal,
) -> Recipe {
    if !recipe.is_compiled() {
        return recipe;
    }
    let recompiled = recipe.clone().with_fresh_id();
    if let Ok(manifest) = Manifest::read(&state.engine(&recipe.id()))
        && is_misread(&manifest, planned)
    {
        report_misread(&recipe.id(), &manifest, journal);
        return recompiled;
    }
    // The id must not change back once `gc` has removed the misread engine.
    if state.engine(&recompiled.id()).exists() { recompiled } else { recipe }
}

/// Tells the daemon that this engine is misread. The daemon then stops serving it without waiting for its replacement.
pub fn report_misread(engine: &str, manifest: &Manifest, journal: &Journal) {
    journal.send(BuildEvent::Misread { engine: engine.into(), sha256: manifest.weights_sha256() });
}

/// Whether an engine of the planned recipe describes another model than the plan does.
pub fn is_misread(manifest: &Manifest, planned: &EngineContents) -> bool {
    manifest.recipe.is_compiled() && manifest.contents.contradicts(&planned.architecture)
}
