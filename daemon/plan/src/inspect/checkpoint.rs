//! Inspects a checkpoint that is to be compiled.

use std::collections::BTreeMap;
use std::{panic, thread};

use enginery_base::error::Result;
use enginery_model::text::TextProcessor;
use enginery_model::{
    Description, ModelChanges, ModelLayout, Problem, RopeScaling, Shape, Storage, WeightsMetadata,
};
use enginery_spec::{Job, Runtime};

use crate::compilation::Compilation;
use crate::inspection::Inspection;
use crate::sources::Sources;
use crate::target::ResolvedTarget;
use crate::{embedded, export};

pub fn inspect_checkpoint(
    job: &Job,
    target: &ResolvedTarget,
    sources: &Sources,
    changes: &mut ModelChanges<&WeightsMetadata>,
) -> Result<Inspection> {
    let parts = &sources.model.parts;
    changes.prediction_layer = job.drafts_with_prediction_layer();
    let length = job.spec.target.sequence_length;
    let text_files = sources.engine_text_files();
    // For a model with thousands of experts, each of these two takes about half a second.
    let (mut layout, text) = thread::scope(|scope| {
        let layout = scope.spawn(|| layout_for_length(length, parts, changes));
        let text = TextProcessor::load(&text_files, job.template.as_deref());
        (layout.join().unwrap_or_else(|payload| panic::resume_unwind(payload)), text)
    });
    if layout.as_ref().is_ok_and(|layout| needs_positions_of_yarn(&layout.description, length)) {
        changes.long_context = true;
        layout = ModelLayout::resolve(parts, changes);
    }
    let layout = match layout {
        Ok(layout) => layout,
        Err(mut problems) => {
            if let Err(error) = text {
                problems.extend(Vec::from(error));
            }
            return Err(problems.into());
        }
    };
    let text = text?.truncated_to_embedding(layout.description.vocabulary);

    let mut warnings = layout.warnings.clone();
    if text_files != parts.files {
        warnings.push("the adapter's tokenizer or chat template replaces the model's".into());
    }
    let dataset_samples = sources.dataset.as_ref().map(|dataset| dataset.samples.as_slice());
    let compilation = Compilation {
        job,
        target,
        layout: &layout,
        text: &text,
        quantized_storage: main_quantized_storage(&layout),
        samples: job.samples.as_deref().or(dataset_samples),
    };
    let mut inspection = match target.runtime {
        Runtime::Embedded => embedded::plan_gguf(&compilation, warnings)?,
        Runtime::Vllm | Runtime::TensorrtLlm | Runtime::Mindspeed | Runtime::OptimumNeuron => {
            if layout.description.short_rope_positions().is_some() {
                let warning = "`target.sequence_length` calls for LongRoPE's long factors, and short prompts get them too";
                warnings.push(warning.into());
            }
            export::plan_export(&compilation, warnings)?
        }
    };
    inspection.choices.long_context = changes.long_context;
    inspection.choices.prediction_layer = changes.prediction_layer;
    inspection.text = Some(text);
    Ok(inspection)
}

/// Reads the checkpoint's layout. If sequences of this length need LongRoPE's long factors, it sets
/// `changes.long_context`, and the layout has those factors.
pub fn layout_for_length(
    length: Option<usize>,
    parts: &WeightsMetadata,
    changes: &mut ModelChanges<&WeightsMetadata>,
) -> Result<ModelLayout, Vec<Problem>> {
    let layout = ModelLayout::resolve(parts, changes)?;
    let model = &layout.description;
    let has_long_rope =
        model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::LongRope { .. }));
    if has_long_rope && length.is_some_and(|length| length + model.soft_prompt > model.positions) {
        changes.long_context = true;
        return ModelLayout::resolve(parts, changes);
    }
    Ok(layout)
}

/// Whether sequences of this length go past the config's positions, where YaRN's factor may give more. A window that
/// the runtime ignores caps the length before that.
fn needs_positions_of_yarn(model: &Description, length: Option<usize>) -> bool {
    let has_yarn = model.rope.as_ref().is_some_and(|rope| matches!(rope.scaling, RopeScaling::Yarn { .. }));
    let is_too_long = length.is_some_and(|length| length + model.soft_prompt > model.positions);
    has_yarn && is_too_long && model.ignored_window().is_none()
}

/// Returns how most of the quantized weights are stored, if any are quantized.
fn main_quantized_storage(layout: &ModelLayout) -> Option<Storage> {
    let model = &layout.description;
    let mut weight_counts = BTreeMap::<Storage, usize>::new();
    for role in model.roles() {
        let storage = layout.storage(role);
        if storage.is_quantized() {
            let Shape { rows, columns } = model.shape(role);
            *weight_counts.entry(storage).or_default() += rows * columns;
        }
    }
    weight_counts.into_iter().max_by_key(|(_, count)| *count).map(|(storage, _)| storage)
}
