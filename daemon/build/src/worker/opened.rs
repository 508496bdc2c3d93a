//! Opens the files of a source, for its compile and its gate.

use std::path::Path;

use enginery_base::error::Result;
use enginery_compiler::calibrate::Method;
use enginery_gate::{Gate, GateSetup, ReferenceWeights, WeightTransforms};
use enginery_model::files::is_weights;
use enginery_model::text::TextProcessor;
use enginery_model::{Checkpoint, Files, Header, WeightsMetadata};
use enginery_plan::ready_gguf;

use crate::protocol::CompileSource;

pub struct OpenSource<'a> {
    pub source: &'a CompileSource,
    pub weights: OpenWeights,
    /// The tokenizer, the config and the other small files that the engine takes over.
    pub companions: Files,
    /// The chat template that the engine gets, unless it takes the one in `companions`.
    pub template: Option<String>,
    /// It is `None` for a ready GGUF that has no tokenizer files.
    pub text: Option<TextProcessor>,
    weights_id: String,
    reference: Option<Checkpoint>,
}

pub enum OpenWeights {
    Checkpoint(Box<Checkpoint>),
    ReadyGguf(WeightsMetadata),
}

impl<'a> OpenSource<'a> {
    pub fn open(source: &'a CompileSource) -> Result<Self> {
        let changes = source.changes();
        let weights = if source.recipe.is_compiled() {
            OpenWeights::Checkpoint(Box::new(Checkpoint::open_with_changes(&source.files, &changes)?))
        } else {
            OpenWeights::ReadyGguf(read_gguf_headers(&source.files)?)
        };
        let reference = match &source.reference {
            Some(files) => Some(Checkpoint::open_with_changes(files, &changes.for_reference())?),
            None => None,
        };
        let companions = source.files.with_adapter_text_files(changes.adapters());
        let template = match &weights {
            OpenWeights::Checkpoint(_) => source.template.clone(),
            OpenWeights::ReadyGguf(parts) => ready_gguf::chat_template(source.template.as_deref(), parts)?,
        };
        let tokenizer_files =
            [&companions].into_iter().chain(&source.reference).find(|files| files.has_tokenizer());
        let text = match tokenizer_files {
            Some(files) => Some(
                TextProcessor::load(files, template.as_deref())?
                    .truncated_to_embedding(source.contents.summary.vocabulary),
            ),
            None => None,
        };
        let weights_id = source.recipe.weights_id(&source.recipe.files);
        Ok(Self { source, weights, companions, template, text, weights_id, reference })
    }

    /// Returns `None` for a ready GGUF.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match &self.weights {
            OpenWeights::Checkpoint(checkpoint) => Some(checkpoint),
            OpenWeights::ReadyGguf(_) => None,
        }
    }

    /// `cache` is the folder that keeps the reference's results.
    pub fn gate<'b>(&'b self, setup: GateSetup<'b>, cache: &'b Path) -> Gate<'b> {
        let checkpoint = self.checkpoint().map(|weights| ReferenceWeights { weights, id: &self.weights_id });
        let original = match (&self.reference, &self.source.reference_id) {
            (Some(weights), Some(id)) => Some(ReferenceWeights { weights, id }),
            _ => None,
        };
        Gate {
            checkpoint,
            transforms: self.allowed_deviation(),
            original,
            text: self.text.as_ref(),
            setup,
            cache,
        }
    }

    /// Tells the gate in which ways the recipe makes the weights differ from the checkpoint's weights rounded to the
    /// nearest value.
    pub fn allowed_deviation(&self) -> WeightTransforms {
        let recipe = &self.source.recipe;
        let has_plain_groups = recipe.rounding.as_ref().is_some_and(|tuning| tuning.plain.is_some());
        let is_rounded_at_load =
            recipe.export.as_ref().is_some_and(|export| export.artifact.is_rounded_at_load());
        WeightTransforms {
            folds_scales: recipe.method() != Method::Rtn,
            adjusts_weights: matches!(recipe.method(), Method::Gptq | Method::Awq),
            shares_scales: has_plain_groups || is_rounded_at_load,
        }
    }
}

fn read_gguf_headers(files: &Files) -> Result<WeightsMetadata> {
    let mut headers = Vec::new();
    for (name, path) in &files.0 {
        if is_weights(name) {
            headers.push(Header::read(name, path)?);
        }
    }
    Ok(WeightsMetadata { files: files.clone(), headers })
}
