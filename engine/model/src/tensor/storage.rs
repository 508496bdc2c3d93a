//! The number formats in which a checkpoint can store a tensor.

use serde::Serialize;

/// How many weights share a scale in ggml's simple quantized types.
pub const BLOCK: usize = 32;

/// How a checkpoint stores a tensor. The quantized formats sort before the float formats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Storage {
    /// Each [`BLOCK`] of a row is integers times one scale. If `symmetric`, they are signed integers of `bits`.
    Integers {
        bits: u32,
        symmetric: bool,
    },
    /// Each [`BLOCK`] of a row is four-bit floats times one power of two.
    Mxfp4,
    /// The weights were rounded to so many bits, but a [`BLOCK`] of them does not share a scale.
    Scattered {
        bits: u32,
    },
    Fp8,
    Float16,
    Bfloat16,
    Float32,
}

impl Storage {
    pub fn is_quantized(self) -> bool {
        self < Self::Float16
    }

    /// The bit width by which the gate, which checks an engine's accuracy, picks its default limits for this format.
    /// FP8 counts as six bits, because its rounding error is like that of six-bit integers.
    pub fn bits(self) -> u32 {
        match self {
            Self::Integers { bits, .. } | Self::Scattered { bits } => bits,
            Self::Mxfp4 => 4,
            Self::Fp8 => 6,
            Self::Float16 | Self::Bfloat16 => 16,
            Self::Float32 => 32,
        }
    }
}
