//! What a matrix is quantized to: one of ggml's types, or plain integers or FP8 with scales.

use enginery_reference::NumberType;
use serde::{Deserialize, Serialize};

use crate::Format;

/// What one matrix is quantized to, and how the result is written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QuantTarget {
    /// The type that is written. With `plain`, it is either the ggml type that stores that quantization, or `f32`,
    /// which stands for an export's unpacked codes.
    pub format: Format,
    /// If set, it gives the grid and the groups in place of the type's own.
    pub plain: Option<PlainQuant>,
}

/// Integers or FP8 with a positive scale, as runtimes other than ggml have them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlainQuant {
    pub numbers: NumberType,
    #[serde(rename = "span")]
    pub granularity: Granularity,
    /// If false, each scale comes with an integer zero point.
    pub symmetric: bool,
}

/// Which weights share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Granularity {
    /// This many neighbours in a row: a power of two from 32 to 256. A row's last group may be shorter.
    Group(usize),
    /// One row.
    Channel,
    Tensor,
    /// All matrices that read one input, which runtimes multiply as one.
    Fused,
}

impl From<Format> for QuantTarget {
    fn from(format: Format) -> Self {
        Self { format, plain: None }
    }
}

impl QuantTarget {
    /// Whether the weights are rounded to a grid, as opposed to staying floats.
    pub fn is_quantized(self) -> bool {
        self.plain.is_some() || self.format.bits() < 16
    }

    /// The plain quantization, if the result is written as unpacked codes and not as ggml's blocks.
    pub(super) fn stored_as_codes(self) -> Option<PlainQuant> {
        if self.format == Format::F32 { self.plain } else { None }
    }
}

impl PlainQuant {
    /// The ggml type whose blocks store these weights without loss.
    pub fn ggml_format(self) -> Option<Format> {
        match (self.numbers, self.symmetric) {
            (NumberType::Int4, true) => Some(Format::Q4_0),
            (NumberType::Int4, false) => Some(Format::Q4_1),
            (NumberType::Int8, true) => Some(Format::Q8_0),
            _ => None,
        }
    }

    pub fn bits(self) -> usize {
        if self.numbers == NumberType::Int4 { 4 } else { 8 }
    }

    /// How many weights share a scale in a row of this length.
    pub fn group_size(self, columns: usize) -> usize {
        if let Granularity::Group(size) = self.granularity { size } else { columns }
    }
}
