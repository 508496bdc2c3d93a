//! What a plan has decided about the compile. These choices go into the recipe.

use enginery_artifact::export::ExportRecipe;
use enginery_artifact::{AutoGoal, RoundingRecipe};
use enginery_compiler::Precision;
use enginery_compiler::calibrate::Method;
use enginery_compiler::gguf::TypeOverrides;

use crate::split::PlannedRank;

#[derive(Debug, Clone, Default)]
pub struct CompileChoices {
    pub output: CompileOutput,
    /// Whether a GGUF is compiled from a checkpoint that is quantized already.
    pub from_quantized: bool,
    /// See [`enginery_model::ModelChanges::long_context`].
    pub long_context: bool,
    /// Whether the checkpoint's prediction layer is compiled too.
    pub prediction_layer: bool,
    /// Whether the engine's tokenizer, template or end tokens differ from a plain copy of the source's files. See
    /// [`crate::derived_text`].
    pub derives_text: bool,
    /// How the weights are rounded. It is `None` if they need no calibration and no special scheme.
    pub rounding: Option<RoundingRecipe>,
    /// The token ids of the calibration text, cut into the windows that the model reads one at a time.
    pub windows: Vec<Vec<u32>>,
}

/// What the compiler writes.
#[derive(Debug, Clone, Default)]
pub enum CompileOutput {
    /// A ready GGUF or a prebuilt engine is taken as it is.
    #[default]
    Unchanged,
    /// A GGUF for the embedded runtime. `types` has the tensors whose type the spec sets.
    Gguf { precision: Precision, types: TypeOverrides },
    /// The files for a vendor's runtime.
    Export { export: Box<ExportRecipe>, ranks: Vec<PlannedRank> },
}

impl CompileChoices {
    pub fn is_compiled(&self) -> bool {
        match self.output {
            CompileOutput::Unchanged => false,
            CompileOutput::Gguf { .. } | CompileOutput::Export { .. } => true,
        }
    }

    /// Returns the quantization method, or `None` for weights that are not compiled here.
    pub fn method(&self) -> Option<Method> {
        if !self.is_compiled() {
            return None;
        }
        Some(self.rounding.as_ref().map_or(Method::Rtn, |rounding| rounding.method))
    }

    /// Returns what `weights: auto` optimizes for.
    pub fn goal(&self) -> Option<&AutoGoal> {
        self.rounding.as_ref()?.goal.as_ref()
    }

    pub fn calibration_tokens(&self) -> usize {
        self.windows.iter().map(Vec::len).sum()
    }
}
