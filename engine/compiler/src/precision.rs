//! Which ggml type each tensor gets.

use std::fmt;

use enginery_model::{Description, Role, Storage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A ggml storage type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    // The variants are ordered from the finest to the coarsest: `min` and `max` rely on that.
    F32,
    F16,
    Bf16,
    Q8_0,
    #[serde(rename = "q6_k")]
    Q6K,
    #[serde(rename = "q5_k")]
    Q5K,
    Q5_0,
    #[serde(rename = "q4_k")]
    Q4K,
    Q4_1,
    Q4_0,
    #[serde(rename = "iq4_nl")]
    Iq4Nl,
    #[serde(rename = "iq4_xs")]
    Iq4Xs,
    Mxfp4,
    #[serde(rename = "q3_k")]
    Q3K,
}

struct FormatInfo {
    name: &'static str,
    ggml_type: u32,
    /// llama.cpp's label for a file that is mostly of this type.
    file_type: u32,
    block_weights: usize,
    block_bytes: usize,
}

impl Format {
    /// The types that can take over a quantized checkpoint's numbers, from the smallest.
    const LOSSLESS_CANDIDATES: [Self; 5] = [Self::Mxfp4, Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q8_0];

    fn info(self) -> FormatInfo {
        let (name, ggml_type, file_type, block_weights, block_bytes) = match self {
            Self::F32 => ("f32", 0, 0, 1, 4),
            Self::F16 => ("f16", 1, 1, 1, 2),
            Self::Bf16 => ("bf16", 30, 32, 1, 2),
            Self::Q8_0 => ("q8_0", 8, 7, 32, 34),
            Self::Q6K => ("q6_k", 14, 18, 256, 210),
            Self::Q5K => ("q5_k", 13, 16, 256, 176),
            Self::Q5_0 => ("q5_0", 6, 8, 32, 22),
            Self::Q4K => ("q4_k", 12, 14, 256, 144),
            Self::Q4_1 => ("q4_1", 3, 3, 32, 20),
            Self::Q4_0 => ("q4_0", 2, 2, 32, 18),
            Self::Iq4Nl => ("iq4_nl", 20, 25, 32, 18),
            Self::Iq4Xs => ("iq4_xs", 23, 30, 256, 136),
            Self::Mxfp4 => ("mxfp4", 39, 38, 32, 17),
            Self::Q3K => ("q3_k", 11, 11, 256, 110),
        };
        FormatInfo { name, ggml_type, file_type, block_weights, block_bytes }
    }

    pub fn ggml_type(self) -> u32 {
        self.info().ggml_type
    }

    pub(crate) fn file_type(self) -> u32 {
        self.info().file_type
    }

    pub fn block_weights(self) -> usize {
        self.info().block_weights
    }

    pub fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.info().block_bytes
    }

    /// Whole bits per weight, without the scales.
    pub fn bits(self) -> u32 {
        if self == Self::Q4_1 { 4 } else { (self.bytes(256) / 32) as u32 }
    }

    /// Whether its blocks can take these numbers as they are.
    pub fn stores_losslessly(self, storage: Storage) -> bool {
        if storage == Storage::Mxfp4 {
            return self == Self::Mxfp4;
        }
        let Storage::Integers { bits, symmetric } = storage else { return false };
        match self {
            Self::Q4_0 => bits == 4 && symmetric,
            Self::Q4_1 | Self::Q5_0 => bits == 4,
            Self::Q8_0 => bits == 4 || symmetric,
            _ => false,
        }
    }

    /// Returns the smallest type that holds a tensor of this storage without loss. If there is none, it returns a type
    /// with four more significant bits than the storage has.
    fn preserving(storage: Storage) -> Self {
        Self::LOSSLESS_CANDIDATES.into_iter().find(|format| format.stores_losslessly(storage)).unwrap_or(
            match storage {
                Storage::Float32 => Self::F32,
                Storage::Bfloat16 => Self::Bf16,
                Storage::Fp8 | Storage::Scattered { bits: ..=4 } => Self::Q8_0,
                _ => Self::F16,
            },
        )
    }

    /// Returns this type if `columns` is a multiple of its block size. Otherwise it falls back to the nearest type that
    /// has no fewer bits and whose block size does fit.
    pub fn fallback_for_row(self, columns: usize) -> Self {
        if columns.is_multiple_of(self.block_weights()) {
            return self;
        }
        let next = match self {
            Self::Q4K | Self::Iq4Xs | Self::Q3K => Self::Iq4Nl,
            Self::Q5K => Self::Q5_0,
            Self::Q6K => Self::Q8_0,
            _ => Self::F16,
        };
        next.fallback_for_row(columns)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.info().name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Precision {
    pub weights: Format,
    /// The type of the output head, and of an embedding that is tied to it.
    pub head: Format,
    /// Each tensor of a quantized checkpoint gets the type that keeps it. `weights` is then the commonest type.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub as_stored: bool,
    /// A tensor that the checkpoint has as MXFP4 stays so, unless `weights` would give it fewer bits. Any other type would
    /// be larger and no more exact.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_mxfp4: bool,
}

/// What a spec says of the weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PrecisionRequest {
    Unspecified,
    /// This type, or another of as many bits.
    Bits(Format),
    Exactly(Format),
}

impl Precision {
    /// Chooses the head's type to go with `weights`. The head keeps at least six bits, because its rounding errors go
    /// straight into the logits.
    pub fn new(weights: Format) -> Self {
        let head = if weights.bits() < 6 { Format::Q6K } else { weights };
        Self { weights, head, as_stored: false, keeps_mxfp4: false }
    }

    /// `stored` is how most of a quantized checkpoint is held, and `head` how its head is.
    pub fn choose(request: PrecisionRequest, stored: Option<Storage>, head: Storage) -> Self {
        match (request, stored) {
            (PrecisionRequest::Unspecified, None) => Self::new(Format::Q8_0),
            (PrecisionRequest::Unspecified, Some(stored)) => Self {
                weights: Format::preserving(stored),
                head: Format::preserving(head),
                as_stored: true,
                keeps_mxfp4: false,
            },
            (PrecisionRequest::Bits(default_format), Some(stored)) => {
                let mut lossless =
                    Format::LOSSLESS_CANDIDATES.into_iter().filter(|format| format.stores_losslessly(stored));
                Self::new(
                    lossless.find(|format| format.bits() == default_format.bits()).unwrap_or(default_format),
                )
            }
            (PrecisionRequest::Bits(format) | PrecisionRequest::Exactly(format), _) => Self::new(format),
        }
    }

    /// For a checkpoint with tensors of MXFP4, whose other tensors are to be rounded. Only a request for floats, or for a
    /// ggml type by its name, applies to all tensors.
    pub fn beside_mxfp4(request: PrecisionRequest) -> Self {
        match request {
            PrecisionRequest::Unspecified => Self { keeps_mxfp4: true, ..Self::new(Format::Q8_0) },
            PrecisionRequest::Bits(format) => Self { keeps_mxfp4: format.bits() < 16, ..Self::new(format) },
            PrecisionRequest::Exactly(format) => Self::new(format),
        }
    }

    /// Raises the head to f16 if the architecture needs a float head.
    pub fn with_head_for(self, model: &Description) -> Self {
        let is_too_coarse = model.gguf.float_head && self.head.bits() < 16 && !self.as_stored;
        if is_too_coarse { Self { head: Format::F16, ..self } } else { self }
    }

    /// The type for a role, before the length of its rows is considered.
    pub(crate) fn wanted(self, model: &Description, role: Role, storage: Storage) -> Format {
        let columns = model.shape(role).columns;
        let is_kept = self.keeps_mxfp4
            && storage == Storage::Mxfp4
            && self.weights.fallback_for_row(columns).bits() >= 4;
        match role {
            _ if !role.is_quantizable() => Format::F32,
            _ if self.as_stored || is_kept => Format::preserving(storage),
            _ if role == model.head() => self.head,
            _ => self.weights,
        }
    }
}
