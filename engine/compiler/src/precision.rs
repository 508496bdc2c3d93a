//! Which ggml type each tensor gets.

use std::fmt;

use enginery_model::{Description, Part, Role};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A ggml storage type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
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
    Q4_0,
    #[serde(rename = "iq4_nl")]
    Iq4Nl,
}

struct Facts {
    name: &'static str,
    ggml_type: u32,
    /// llama.cpp's label for a file that is mostly of this type.
    file_type: u32,
    block_weights: usize,
    block_bytes: usize,
}

impl Format {
    fn facts(self) -> Facts {
        let (name, ggml_type, file_type, block_weights, block_bytes) = match self {
            Self::F32 => ("f32", 0, 0, 1, 4),
            Self::F16 => ("f16", 1, 1, 1, 2),
            Self::Bf16 => ("bf16", 30, 32, 1, 2),
            Self::Q8_0 => ("q8_0", 8, 7, 32, 34),
            Self::Q6K => ("q6_k", 14, 18, 256, 210),
            Self::Q5K => ("q5_k", 13, 16, 256, 176),
            Self::Q5_0 => ("q5_0", 6, 8, 32, 22),
            Self::Q4K => ("q4_k", 12, 14, 256, 144),
            Self::Q4_0 => ("q4_0", 2, 2, 32, 18),
            Self::Iq4Nl => ("iq4_nl", 20, 25, 32, 18),
        };
        Facts { name, ggml_type, file_type, block_weights, block_bytes }
    }

    pub fn ggml_type(self) -> u32 {
        self.facts().ggml_type
    }

    pub(crate) fn file_type(self) -> u32 {
        self.facts().file_type
    }

    pub fn block_weights(self) -> usize {
        self.facts().block_weights
    }

    pub fn bytes(self, weights: usize) -> usize {
        weights / self.block_weights() * self.facts().block_bytes
    }

    /// Whole bits per weight, without the scales.
    pub fn bits(self) -> u32 {
        (self.bytes(256) / 32) as u32
    }

    /// This type, or the nearest with no fewer bits whose blocks divide a row.
    pub fn fitting(self, columns: usize) -> Self {
        if columns.is_multiple_of(self.block_weights()) {
            return self;
        }
        let next = match self {
            Self::Q4K => Self::Iq4Nl,
            Self::Q5K => Self::Q5_0,
            Self::Q6K => Self::Q8_0,
            _ => Self::F16,
        };
        next.fitting(columns)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.facts().name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Precision {
    pub weights: Format,
    /// Of the output head, and of an embedding that is tied to it.
    pub head: Format,
}

impl Precision {
    /// The head's rounding lands on the logits directly, so it keeps at least six bits.
    pub fn new(weights: Format) -> Self {
        Self { weights, head: if weights.bits() < 6 { Format::Q6K } else { weights } }
    }

    /// Norms, biases and routers are tiny and sensitive, and stay in f32.
    pub(crate) fn wanted(self, model: &Description, role: Role) -> Format {
        if role.is_vector() || matches!(role, Role::Weight { part: Part::Router, .. }) {
            Format::F32
        } else if role == model.head() {
            self.head
        } else {
            self.weights
        }
    }
}
