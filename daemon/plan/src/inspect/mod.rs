//! Works out what an engine will hold, from each kind of input.

mod checkpoint;
mod gguf;
mod prebuilt;

use enginery_base::error::Result;
use enginery_model::text::TextProcessor;
use enginery_model::{ModelChanges, Problem, WeightsMetadata};
use enginery_spec::Job;

use self::checkpoint::{inspect_checkpoint, layout_for_length};
use self::gguf::inspect_gguf;
use self::prebuilt::inspect_prebuilt;
use crate::input::PlanInput;
use crate::inspection::Inspection;
use crate::load::choose_sequence_length;
use crate::problems::prefix_with_key;
use crate::sources::Sources;
use crate::target::ResolvedTarget;
use crate::{context_length, derived_text, ready_gguf};

pub fn inspect(job: &Job, target: &ResolvedTarget, input: &PlanInput) -> Result<Inspection> {
    match input {
        PlanInput::Sources(sources) => inspect_sources(job, target, sources),
        PlanInput::Prebuilt(prebuilt) => inspect_prebuilt(job, prebuilt),
    }
}

fn inspect_sources(job: &Job, target: &ResolvedTarget, sources: &Sources) -> Result<Inspection> {
    let mut changes = sources.changes.with_adapters(sources.changes.adapters().map(|adapter| &adapter.parts));
    let tables = ready_gguf::tables(&sources.model.parts);
    let mut inspection = if tables.is_empty() {
        inspect_checkpoint(job, target, sources, &mut changes)?
    } else {
        inspect_gguf(job, target.host, &sources.model.parts, &tables)?
    };
    inspection.choices.derives_text = derived_text::derives_text(job, sources, &inspection)?;
    if let Some(reference) = &sources.reference {
        add_reference(
            job,
            &sources.model.parts,
            &reference.parts,
            &mut changes.for_reference(),
            &mut inspection,
        )?;
    }
    Ok(inspection)
}

/// Adds what `validate.reference` tells about the model.
fn add_reference(
    job: &Job,
    model: &WeightsMetadata,
    reference: &WeightsMetadata,
    changes: &mut ModelChanges<&WeightsMetadata>,
    inspection: &mut Inspection,
) -> Result<()> {
    let with_key = prefix_with_key("validate.reference");
    let is_ready_gguf = !inspection.choices.is_compiled();
    let summary = &mut inspection.contents.summary;
    // A ready GGUF has both sets of LongRoPE's factors, so the served length decides which the reference uses.
    let length =
        if is_ready_gguf { Some(choose_sequence_length(job, summary, &mut Vec::new())) } else { None };
    let layout = layout_for_length(length, reference, changes);
    let original = layout.map_err(|problems| with_key(with_reference_hints(problems).into()))?.description;
    inspection.choices.long_context = changes.long_context;
    if is_ready_gguf {
        context_length::limit_to_original(summary, &original);
    }
    inspection.reference = Some((&original).into());
    if inspection.text.is_none() {
        let template = ready_gguf::chat_template(job.template.as_deref(), model)?;
        let text = TextProcessor::load(&reference.files, template.as_deref())
            .map_err(|error| with_key(error.into()))?;
        inspection.text = Some(text.truncated_to_embedding(summary.vocabulary));
    }
    Ok(())
}

/// Corrects the hints for an unsupported reference. They suggest a ready GGUF, which can replace a model but not a
/// reference.
fn with_reference_hints(mut problems: Vec<Problem>) -> Vec<Problem> {
    for Problem { hint, .. } in &mut problems {
        *hint = hint.replace("name a ready GGUF of it in `model.file`", "remove `validate.reference`");
    }
    problems
}
