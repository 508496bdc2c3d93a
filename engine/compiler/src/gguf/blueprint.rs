//! The plan of a GGUF file: its header and its tensors, without any weights.

use enginery_model::text::TextProcessor;
use enginery_model::{Description, Problem, Role, SOFT_PROMPT_KEY, Storage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::header::{ALIGNMENT, Metadata};
use super::tensors::{self, GgufTensor, Source, TypeOverrides};
use super::{settings, vocabulary};
use crate::{Format, Precision};

/// All of the file that is known without the weights.
pub struct Blueprint {
    pub(super) header: Vec<u8>,
    /// Where the header has room for the soft prompt.
    pub(super) soft_prompt: std::ops::Range<usize>,
    pub(super) tensors: Vec<GgufTensor>,
}

/// Tensors that got another type than the wanted one, because their row length is no multiple of its block size.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TypeFallback {
    pub wanted: Format,
    pub used: Format,
    pub row_length: usize,
    pub tensors: Vec<String>,
}

impl Blueprint {
    pub fn new(model: &Description, text: &TextProcessor, precision: Precision) -> Result<Self, Problem> {
        Self::with_overrides(model, text, precision, &TypeOverrides::new(), &|_| Storage::Float32)
    }

    /// The entries of `types` override the precision. `storage` gives the type in which the checkpoint holds a tensor,
    /// which is named by its role in the model.
    pub fn with_overrides(
        model: &Description,
        text: &TextProcessor,
        precision: Precision,
        types: &TypeOverrides,
        storage: &dyn Fn(Role) -> Storage,
    ) -> Result<Self, Problem> {
        let mut metadata = Metadata::default();
        settings::describe(model, precision, &mut metadata);
        vocabulary::describe(model, text, &mut metadata)?;
        // The soft prompt is stored as metadata, since llama.cpp refuses unknown tensors but ignores unknown keys.
        let value_count = model.soft_prompt * model.hidden;
        if value_count > 0 {
            metadata.set(SOFT_PROMPT_KEY, vec![0f32; value_count]);
        }
        // The soft prompt's key was set last, so its bytes end where the metadata does. The writer fills them in.
        let soft_prompt = metadata.end() - size_of::<f32>() * value_count..metadata.end();
        let tensors = tensors::list(model, precision, types, storage);
        Ok(Self {
            header: metadata.into_header(&tensors::entries(&tensors), ALIGNMENT),
            soft_prompt,
            tensors,
        })
    }

    /// How many tensors of a quantized checkpoint are rounded again, and the coarsest type that they get.
    pub fn requantized_tensors(&self) -> Option<(usize, Format)> {
        let mut formats = Vec::new();
        for tensor in &self.tensors {
            let Source::Roles(roles) = &tensor.source else { continue };
            let is_lossy = roles
                .iter()
                .any(|(_, stored)| stored.is_quantized() && !tensor.format.stores_losslessly(*stored));
            if is_lossy && tensor.format != Format::F32 {
                formats.push(tensor.format);
            }
        }
        // The variants of `Format` go from the finest to the coarsest.
        let coarsest = *formats.iter().max()?;
        Some((formats.len(), coarsest))
    }

    /// The size of the finished file.
    pub fn bytes(&self) -> u64 {
        let data = self.tensors.iter().map(|tensor| tensor.bytes().next_multiple_of(ALIGNMENT));
        (self.header.len() + data.sum::<usize>()) as u64
    }

    /// The name and the size in bytes of each tensor.
    pub fn tensor_sizes(&self) -> impl Iterator<Item = (&str, u64)> {
        self.tensors.iter().map(|tensor| (&*tensor.name, tensor.bytes() as u64))
    }

    pub fn bits_per_weight(&self) -> f64 {
        let bytes: usize = self.tensors.iter().map(GgufTensor::bytes).sum();
        8.0 * bytes as f64 / self.weight_count()
    }

    /// The bits that a weight could take in a file of this size.
    pub fn bits_for_size(&self, bytes: u64) -> f64 {
        8.0 * bytes.saturating_sub(self.header.len() as u64) as f64 / self.weight_count()
    }

    /// The file's size with these bits for each weight.
    pub fn size_for_bits(&self, bits: f64) -> u64 {
        self.header.len() as u64 + (bits * self.weight_count() / 8.0) as u64
    }

    fn weight_count(&self) -> f64 {
        self.tensors.iter().map(GgufTensor::weights).sum::<usize>() as f64
    }

    pub fn fallbacks(&self) -> Vec<TypeFallback> {
        let mut fallbacks: Vec<TypeFallback> = Vec::new();
        for tensor in self.tensors.iter().filter(|tensor| tensor.format != tensor.wanted) {
            let GgufTensor { wanted, format: used, .. } = *tensor;
            let row_length = tensor.dimensions[0];
            match fallbacks.iter_mut().find(|known| (known.wanted, known.row_length) == (wanted, row_length))
            {
                Some(fallback) => fallback.tensors.push(tensor.name.clone()),
                None => fallbacks.push(TypeFallback {
                    wanted,
                    used,
                    row_length,
                    tensors: vec![tensor.name.clone()],
                }),
            }
        }
        fallbacks
    }
}

impl std::fmt::Display for TypeFallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { wanted, used, row_length, tensors } = self;
        match tensors.as_slice() {
            [only] => write!(f, "{only} is")?,
            _ => write!(f, "{} tensors are", tensors.len())?,
        }
        write!(f, " {used}, not {wanted}: rows of {row_length} do not divide by {}", wanted.block_weights())
    }
}
