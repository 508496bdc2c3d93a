//! What a plan learns about an engine by inspecting its input.

use enginery_artifact::EngineContents;
use enginery_model::Summary;
use enginery_model::text::TextProcessor;

use crate::choices::CompileChoices;

pub struct Inspection {
    pub contents: EngineContents,
    pub choices: CompileChoices,
    /// The tokenizer and the chat template. It is `None` if only the runtime can read them.
    pub text: Option<TextProcessor>,
    pub bits: RoundingBits,
    /// The model that `validate.reference` names.
    pub reference: Option<Summary>,
    pub warnings: Vec<String>,
}

/// The bit widths that select the gate's default limits.
#[derive(Clone, Copy)]
pub struct RoundingBits {
    /// The width of the engine's weights.
    pub engine: u32,
    /// The bit width of the coarsest rounding that lies between the gate's reference and the engine.
    pub coarsest: u32,
}

impl RoundingBits {
    pub fn uniform(bits: u32) -> Self {
        Self { engine: bits, coarsest: bits }
    }
}

/// Returns the average number of bits that a weight takes, rounded to two decimals.
pub fn bits_per_weight(bytes: u64, weights: u64) -> f64 {
    (800.0 * bytes as f64 / weights.max(1) as f64).round() / 100.0
}
