//! The inputs of the gate: the engine, and what it is compared with.

use std::path::Path;

use enginery_model::Weights;
use enginery_model::text::TextProcessor;

use crate::setup::GateSetup;
use crate::weights::rounding::WeightTransforms;

/// Weights that the reference implementation can run.
#[derive(Clone, Copy)]
pub struct ReferenceWeights<'a> {
    pub weights: &'a dyn Weights,
    /// Identifies the contents of the weights in the cache of reference results.
    pub id: &'a str,
}

pub struct Gate<'a> {
    /// The checkpoint that the engine was compiled from. A ready GGUF has none.
    pub checkpoint: Option<ReferenceWeights<'a>>,
    /// What the compiler did to the checkpoint's weights besides rounding them.
    pub transforms: WeightTransforms,
    /// The model before it was quantized. If it is given, the engine's predictions are compared with it.
    pub original: Option<ReferenceWeights<'a>>,
    /// The model's own tokenizer and template, not the engine's copies. A ready GGUF may have none.
    pub text: Option<&'a TextProcessor>,
    pub setup: GateSetup<'a>,
    /// The folder in which reference results are cached.
    pub cache: &'a Path,
}

impl<'a> Gate<'a> {
    /// Returns the model whose predictions the engine must match.
    pub(crate) fn reference(&self) -> Option<ReferenceWeights<'a>> {
        self.original.or(self.checkpoint)
    }
}
