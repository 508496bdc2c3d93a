//! Inspects an engine that was built elsewhere.

use enginery_artifact::{EngineContents, EngineKind, Recipe};
use enginery_base::error::Result;
use enginery_model::text::TextProcessor;
use enginery_spec::Job;

use crate::checks::{lost_window, require_no_known_fault};
use crate::choices::CompileChoices;
use crate::context_length;
use crate::inspection::{Inspection, RoundingBits};
use crate::prebuilt::Prebuilt;

pub fn inspect_prebuilt(job: &Job, prebuilt: &Prebuilt) -> Result<Inspection> {
    let Prebuilt { files, manifest, report, .. } = prebuilt;
    let text =
        if files.has_tokenizer() { Some(TextProcessor::load(files, job.template.as_deref())?) } else { None };
    let mut contents = manifest.contents.clone();
    require_no_known_fault(manifest, report.as_ref(), files)?;
    contents.summary.ignored_window = lost_window(manifest, files).or(contents.summary.ignored_window);
    context_length::limit_to_gated_length(job, prebuilt, &mut contents.summary)?;

    let mut warnings = Vec::new();
    if report.is_none() {
        warnings.push("no report came with the engine, so nothing shows that it passed a gate".into());
    }
    Ok(Inspection {
        text: text.map(|text| text.truncated_to_embedding(contents.summary.vocabulary)),
        bits: RoundingBits::uniform(weight_bits(&manifest.recipe, &contents)),
        contents,
        choices: CompileChoices::default(),
        reference: None,
        warnings,
    })
}

fn weight_bits(recipe: &Recipe, contents: &EngineContents) -> u32 {
    let is_auto = recipe.rounding.as_ref().is_some_and(|rounding| rounding.goal.is_some());
    match (recipe.kind(), recipe.precision) {
        (EngineKind::Export(export), _) => export.bits_for_limits(),
        (EngineKind::Embedded, Some(precision)) if !is_auto => precision.weights.bits(),
        (EngineKind::Embedded, _) => contents.bits_per_weight as u32,
    }
}
