//! Gates the engine of a release again, as it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use enginery_artifact::{Recipe, Report};
use enginery_base::error::{Error, Result};
use enginery_gate::Limits;
use enginery_model::ModelChanges;
use enginery_plan::{CheckpointMetadata, Plan};
use enginery_spec::Job;
use serde::{Deserialize, Serialize};

const RELEASE_AGAIN_HINT: &str = "release it again from a spec";

/// A release's engine that is to be gated again. Such a build compiles nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Regate {
    /// The report of the gate that it passed before.
    pub report: Arc<Report>,
    pub recipe: Recipe,
}

impl Regate {
    /// Makes the plan gate the engine as it is served, under the limits that it was released with.
    pub(crate) fn adjust_plan(&self, job: &Job, plan: &mut Plan) -> Result<()> {
        let served_length = self.report.load.sequence_length;
        let planned_length = plan.load.sequence_length;
        // Without a reference, the gate could not see a fault at the served positions past the planned length.
        if planned_length < served_length && job.reference.is_none() {
            let message =
                format!("it serves {served_length} positions, and a plan now allows {planned_length}");
            return Err(Error::stall(message, RELEASE_AGAIN_HINT));
        }
        let released = &self.report.placement;
        if released.hardware != plan.placement.hardware || released.parallelism != plan.placement.parallelism
        {
            return Err(Error::stall("it would now be gated on other devices", RELEASE_AGAIN_HINT));
        }
        plan.load = self.report.load;
        plan.limits = Limits { text: job.gate_text.clone(), ..self.report.limits.clone() };
        Ok(())
    }

    /// Returns the engine's own recipe, if `planned` has the same sources. If the engine were compared with other files
    /// than it was made from, a refusal would prove nothing.
    pub(crate) fn released_recipe(&self, planned: &Recipe, model: &CheckpointMetadata) -> Result<Recipe> {
        let released = self.recipe.with_tool(None);
        let keeps_files = released.files.iter().all(|(name, digest)| planned.files.get(name) == Some(digest));
        // A commit cannot change, so extra files only mean that this version reads more of it. In a local folder, extra
        // files may have been added since the release.
        let adds_no_files = model.pin.is_some() || released.files.len() == planned.files.len();
        let changes = |recipe: &Recipe| ModelChanges { long_context: false, ..recipe.changes.clone() };
        let has_same_sources = keeps_files
            && adds_no_files
            && changes(&released) == changes(planned)
            && released.chat_template == planned.chat_template
            && released.export == planned.export;
        if has_same_sources { Ok(released) } else { Err(Self::changed_sources()) }
    }

    /// Fails unless the build would gate the release's own engine and adapters. `adapter_ids` are the engine ids that
    /// the build would give the served adapters, by their names.
    pub(crate) fn require_same_engine(
        &self,
        recipe: &Recipe,
        adapter_ids: &BTreeMap<String, String>,
    ) -> Result<()> {
        let released = &self.report.attached.adapters;
        let has_same_adapters =
            adapter_ids.iter().all(|(name, id)| released.get(name).is_some_and(|adapter| adapter.id == *id));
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
