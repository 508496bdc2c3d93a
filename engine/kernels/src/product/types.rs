//! The kernel for each of ggml's types of weights.

use llama_cpp_sys_2 as sys;

use super::activations::{RoundedPart, round};
use super::floats::{Bf16, F16, F32, FloatType, Floats};
use super::format::{Format, PART};
use super::layout::{Field, Layout, block_bytes, panel_rows};
use super::panel::{PanelProduct, multiply_panel};
use super::quantized::Quantized;
use super::small_blocks::{Iq4Nl, Mxfp4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use super::super_blocks::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};
use crate::InstructionSet;
use crate::isa::{Isa, for_instruction_set};

/// Rounds so many activations, and writes them to the last argument.
type RoundFn = unsafe fn(*const f32, usize, *mut u8);

#[derive(Clone, Copy)]
pub struct Kernel {
    fields: &'static [Field],
    block_weights: usize,
    pub(super) panel_rows: usize,
    /// It is `None` if the activations are used as they are.
    pub(super) round: Option<RoundFn>,
    pub(super) multiply: unsafe fn(&PanelProduct),
    /// The bytes that 32 weights of a row take once they are decoded.
    expanded_part_bytes: usize,
}

impl Kernel {
    pub fn new(set: InstructionSet, weights: sys::ggml_type) -> Option<Self> {
        for_instruction_set!(set, kernel_for(weights))
    }

    pub fn layout(&self, columns: usize) -> Layout {
        let row_bytes = columns / self.block_weights * block_bytes(self.fields);
        Layout { fields: self.fields, panel_rows: self.panel_rows, row_bytes }
    }

    /// The size of one token's rounded activations.
    pub(super) fn rounded_bytes(&self, columns: usize) -> usize {
        if self.round.is_some() { columns / PART * size_of::<RoundedPart>() } else { 0 }
    }

    pub(super) fn expanded_panel_bytes(&self, columns: usize) -> usize {
        columns.div_ceil(PART) * self.expanded_part_bytes * self.panel_rows
    }
}

fn kernel_for<I: Isa>(weights: sys::ggml_type) -> Option<Kernel> {
    Some(match weights {
        sys::GGML_TYPE_F32 => floats::<I, F32>(),
        sys::GGML_TYPE_F16 => floats::<I, F16>(),
        sys::GGML_TYPE_BF16 => floats::<I, Bf16>(),
        sys::GGML_TYPE_Q8_0 => quantized::<I, Q8_0>(),
        sys::GGML_TYPE_Q6_K => quantized::<I, Q6K>(),
        sys::GGML_TYPE_Q5_K => quantized::<I, Q5K>(),
        sys::GGML_TYPE_Q5_1 => quantized::<I, Q5_1>(),
        sys::GGML_TYPE_Q5_0 => quantized::<I, Q5_0>(),
        sys::GGML_TYPE_Q4_K => quantized::<I, Q4K>(),
        sys::GGML_TYPE_Q4_1 => quantized::<I, Q4_1>(),
        sys::GGML_TYPE_Q4_0 => quantized::<I, Q4_0>(),
        sys::GGML_TYPE_IQ4_NL => quantized::<I, Iq4Nl>(),
        sys::GGML_TYPE_IQ4_XS => quantized::<I, Iq4Xs>(),
        sys::GGML_TYPE_MXFP4 => quantized::<I, Mxfp4>(),
        sys::GGML_TYPE_Q3_K => quantized::<I, Q3K>(),
        sys::GGML_TYPE_Q2_K => quantized::<I, Q2K>(),
        _ => return None,
    })
}

fn quantized<I: Isa, F: Format>() -> Kernel {
    Kernel {
        fields: F::FIELDS,
        block_weights: F::PARTS * PART,
        panel_rows: panel_rows::<I>(),
        round: Some(round::<I, F>),
        multiply: multiply_panel::<I, Quantized<F>>,
        expanded_part_bytes: F::Expanded::BYTES,
    }
}

fn floats<I: Isa, T: FloatType>() -> Kernel {
    Kernel {
        fields: T::FIELDS,
        block_weights: 1,
        panel_rows: panel_rows::<I>(),
        round: None,
        multiply: multiply_panel::<I, Floats<T>>,
        expanded_part_bytes: PART * size_of::<f32>(),
    }
}
