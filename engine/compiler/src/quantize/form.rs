//! What a matrix is quantized to: one of ggml's types, or plain integers or FP8 with scales.

use enginery_reference::Numbers;
use serde::{Deserialize, Serialize};

use crate::Format;

/// What one matrix is quantized to, and how the result is written.
// RENAME: QuantTarget
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Form {
    /// The type that is written. With `plain`, it is either the ggml type that stores that quantization, or `f32`,
    /// which stands for an export's unpacked codes.
    pub format: Format,
    /// If set, it gives the grid and the groups in place of the type's own.
    pub plain: Option<Plain>,
}

/// Integers or FP8 with a positive scale, as runtimes other than ggml have them.
// RENAME: PlainQuant
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plain {
    pub numbers: Numbers,
    // RENAME: granularity
    #[serde(rename = "span")]
    pub span: Span,
    /// If false, each scale comes with an integer zero point.
    pub symmetric: bool,
}

/// Which weights share a scale.
// RENAME: Granularity
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    /// This many neighbours in a row: a power of two from 32 to 256. A row's last group may be shorter.
    Group(usize),
    /// One row.
    Channel,
    Tensor,
    /// All matrices that read one input, which runtimes multiply as one.
    Fused,
}

impl From<Format> for Form {
    fn from(format: Format) -> Self {
        Self { format, plain: None }
    }
}

impl Form {
    /// Whether the weights are rounded to a grid, as opposed to staying floats.
    // RENAME: is_quantized
    pub fn rounds(self) -> bool {
        self.plain.is_some() || self.format.bits() < 16
    }

    /// The plain quantization, if the result is written as unpacked codes and not as ggml's blocks.
    pub(super) fn stored_as_codes(self) -> Option<Plain> {
        if self.format == Format::F32 { self.plain } else { None }
    }
}

impl Plain {
    /// The ggml type whose blocks store these weights without loss.
    // RENAME: ggml_format
    pub fn holder(self) -> Option<Format> {
        match (self.numbers, self.symmetric) {
            (Numbers::Int4, true) => Some(Format::Q4_0),
            (Numbers::Int4, false) => Some(Format::Q4_1),
            (Numbers::Int8, true) => Some(Format::Q8_0),
            _ => None,
        }
    }

    pub fn bits(self) -> usize {
        if self.numbers == Numbers::Int4 { 4 } else { 8 }
    }

    /// How many weights share a scale in a row of this length.
    // RENAME: group_size
    pub fn group(self, columns: usize) -> usize {
        if let Span::Group(size) = self.span { size } else { columns }
    }
}
