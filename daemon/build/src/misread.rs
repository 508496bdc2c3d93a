//! Recognizes engines that an earlier version compiled from a misread config. Such an engine has the same id as a
//! correct build of its recipe.

use enginery_artifact::engine::Manifest;
use enginery_artifact::{BuildEvent, EngineContents, Journal, Recipe};
use enginery_base::state::StateFolder;
use serde_json::Value;

/// Floats are compared with this tolerance, because their last digit may not survive JSON.
const RELATIVE_TOLERANCE: f64 = 1e-12;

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
    let contents = &manifest.contents;
    manifest.recipe.is_compiled() && contradicts(&contents.architecture, &planned.architecture)
}

/// A key that only one side has is no contradiction, since versions add keys.
fn contradicts(stored: &Value, planned: &Value) -> bool {
    match (stored, planned) {
        (Value::Object(stored), Value::Object(planned)) => stored
            .iter()
            .any(|(key, stored)| planned.get(key).is_some_and(|planned| contradicts(stored, planned))),
        (Value::Array(stored), Value::Array(planned)) => {
            stored.len() != planned.len()
                || stored.iter().zip(planned).any(|(stored, planned)| contradicts(stored, planned))
        }
        _ => match (stored.as_f64(), planned.as_f64()) {
            (Some(stored), Some(planned)) => (stored - planned).abs() > RELATIVE_TOLERANCE * stored.abs(),
            _ => stored != planned,
        },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_value_that_both_versions_give_can_contradict() {
        let earlier = json!({ "epsilon": 1e-5, "window": { "layers": [true, true] }, "cap": null });
        assert!(!contradicts(&earlier, &json!({ "epsilon": 1.000_000_000_000_000_3e-5, "added": 1 })));
        assert!(contradicts(&earlier, &json!({ "epsilon": 1e-12 })));
        assert!(contradicts(&earlier, &json!({ "window": { "layers": [true, false] } })));
        assert!(contradicts(&earlier, &json!({ "cap": 30.0 })));
    }
}
