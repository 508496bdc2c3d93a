//! Engines that an earlier version compiled. They keep their ids, so this tells the sound ones from the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::engine::Manifest;
use enginery_artifact::{Contents, Recipe, Report};
use enginery_base::error::{Error, Result};
use enginery_base::state::State;
use enginery_gate::Limits;
use enginery_model::Changes;
use enginery_plan::Plan;
use enginery_spec::Job;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A release's engine that is to be gated as it is. Such a build compiles nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Regate {
    /// Of the gate that it passed before.
    pub report: Arc<Report>,
    pub recipe: Recipe,
}

impl Regate {
    /// The engine is gated as it is served, and held to the limits that it was released under.
    pub(super) fn adjust(&self, job: &Job, plan: &mut Plan) -> Result<()> {
        let (served, usable) = (self.report.load.sequence_length, plan.load.sequence_length);
        // Only a reference would let the gate see a fault there.
        if usable < served && job.reference.is_none() {
            return Err(Error::stall(
                format!("it serves {served} positions, and a plan now allows {usable}"),
                "release it again from a spec",
            ));
        }
        let (own, planned) = (&self.report.placement, &plan.placement);
        if own.hardware != planned.hardware || own.parallelism != planned.parallelism {
            return Err(Error::stall(
                "it would now be gated on other devices",
                "release it again from a spec",
            ));
        }
        plan.load = self.report.load;
        plan.limits = Limits { text: job.gate_text.clone(), ..self.report.limits.clone() };
        Ok(())
    }

    /// The engine's own recipe, if `planned` is of the same files. Against any others a refusal would prove nothing.
    pub(super) fn recipe_for(&self, planned: &Recipe, is_pinned: bool) -> Result<Recipe> {
        let own = self.recipe.with_tool(None);
        let has_own_files = own.files.iter().all(|(name, digest)| planned.files.get(name) == Some(digest));
        // This version may read more files of the same commit. In a folder, they may have been added since.
        let has_same_files = has_own_files && (is_pinned || own.files.len() == planned.files.len());
        let changes = |recipe: &Recipe| Changes { long_context: false, ..recipe.changes.clone() };
        let is_same = has_same_files
            && changes(&own) == changes(planned)
            && own.chat_template == planned.chat_template
            && own.export == planned.export;
        if is_same { Ok(own) } else { Err(Self::changed_sources()) }
    }

    /// `adapters` are the ids that the build would give them, by their names.
    pub(super) fn require_same(&self, recipe: &Recipe, adapters: &BTreeMap<String, String>) -> Result<()> {
        let own = &self.report.attached.adapters;
        let has_same_adapters =
            adapters.iter().all(|(name, id)| own.get(name).is_some_and(|adapter| adapter.id == *id));
        if recipe.id() == self.recipe.id() && has_same_adapters {
            Ok(())
        } else {
            Err(Self::changed_sources())
        }
    }

    pub fn changed_sources() -> Error {
        Error::stall(
            "the files or the settings that it came from have changed since",
            "restore them, or release another engine",
        )
    }
}

/// The recipe to build. An engine that has its id, but was compiled from a config that is read otherwise today, must
/// not be taken for it.
pub(super) fn avoiding_misread(recipe: Recipe, planned: &Contents, state: &State) -> Recipe {
    if !recipe.is_compiled() {
        return recipe;
    }
    let afresh = recipe.clone().compiled_afresh();
    // The id must not change back once `gc` has removed the earlier engine.
    let is_taken = state.engine(&afresh.id()).exists()
        || Manifest::read(&state.engine(&recipe.id())).is_ok_and(|there| is_misread(&there, planned));
    if is_taken { afresh } else { recipe }
}

/// Whether an engine of the planned recipe describes another model than the plan does.
pub(super) fn is_misread(manifest: &Manifest, planned: &Contents) -> bool {
    manifest.recipe.is_compiled()
        && manifest.contents.as_ref().is_some_and(|own| contradicts(&own.architecture, &planned.architecture))
}

/// A key that only one side has says nothing, as versions add keys.
fn contradicts(first: &Value, second: &Value) -> bool {
    match (first, second) {
        (Value::Object(first), Value::Object(second)) => {
            first.iter().any(|(key, own)| second.get(key).is_some_and(|other| contradicts(own, other)))
        }
        (Value::Array(first), Value::Array(second)) => {
            first.len() != second.len()
                || first.iter().zip(second).any(|(own, other)| contradicts(own, other))
        }
        _ => match first.as_f64().zip(second.as_f64()) {
            // A float's last digit may not survive JSON.
            Some((own, other)) => (own - other).abs() > 1e-12 * own.abs(),
            None => first != second,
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
