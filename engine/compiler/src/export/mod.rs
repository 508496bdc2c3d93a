//! The writers for runtimes other than the embedded one. A rank's *share* of a tensor is the part that the rank holds.
//! Each writer maps those shares onto its format's names and packing.

mod artifact;
mod config;
mod file;
mod hugging_face;
pub mod megatron;
mod packing;
mod pickle;
mod scheme;
mod source;
mod tensor;
mod tensorrt;

use enginery_model::Description;
use serde_json::{Map, Value};

pub use self::artifact::{ExportLayout, Packing, Writer};
pub use self::file::{ExportFile, write};
pub use self::hugging_face::is_portable_family;
pub use self::scheme::{ActivationScheme, FloatType, Scheme};
pub use self::source::ExportWeights;

impl ExportLayout {
    /// Says why the format cannot hold this model, or returns `None` if it can.
    pub fn incompatibility(&self, model: &Description) -> Option<String> {
        match self.writer {
            Writer::HuggingFace(_) => hugging_face::incompatibility(self, model),
            Writer::TensorRt { .. } => tensorrt::incompatibility(self, model),
            Writer::Megatron { .. } => megatron::incompatibility(model),
        }
    }

    /// The weights' files and `config.json`. `config` is the checkpoint's, with its overrides. No weight is read yet.
    pub fn files(&self, model: &Description, config: &Map<String, Value>) -> Vec<ExportFile> {
        match self.writer {
            Writer::HuggingFace(packing) => hugging_face::files(self, packing, model, config),
            Writer::TensorRt { .. } => tensorrt::files(self, model),
            Writer::Megatron { .. } => megatron::files(self, model, config::portable(config, model, self)),
        }
    }
}
