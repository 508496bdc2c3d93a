//! Finds the settings of a spec that its model cannot have.

mod adapter_text;
mod decoding;
mod model;
mod older_engine;
mod prebuilt;
mod serve;
mod texts;

use enginery_artifact::EngineKind;
use enginery_base::error::Result;
use enginery_gate::Limits;
use enginery_model::Problem;
use enginery_runtime::Load;
use enginery_spec::Job;

pub use self::older_engine::{lost_window, require_no_known_fault};
use crate::input::PlanInput;
use crate::inspection::Inspection;
use crate::problems::SpecProblems;
use crate::target::ResolvedTarget;

/// Returns every problem of the spec. An error means that the checkpoint's own settings cannot be read.
pub fn check_spec(
    job: &Job,
    input: &PlanInput,
    target: &ResolvedTarget,
    inspection: &Inspection,
    kind: EngineKind,
    load: Load,
    limits: &Limits,
) -> Result<Vec<Problem>> {
    let generates_text = inspection.contents.summary.embedding.is_none();
    let mut problems = SpecProblems::new(job);
    model::check_model(job, input, inspection, kind, load, &mut problems);
    if generates_text && let Some(text) = &inspection.text {
        texts::check_texts(job, text, load.sequence_length, limits, &mut problems);
    }
    match kind {
        EngineKind::Embedded => serve::check_serve(job, input, inspection, load, &mut problems),
        EngineKind::Export(_) => {}
    }
    let mut problems = problems.into_vec();
    if generates_text {
        problems.extend(decoding::check_generation_settings(job, input.model_files(), kind)?);
    }
    problems.extend(target.tool_problem.clone());
    if let Some(prebuilt) = input.prebuilt() {
        problems.extend(prebuilt::check_prebuilt(job, target, prebuilt));
    }
    Ok(problems)
}
