//! The quantizers. A row's bytes depend on its own weights alone, so they are the same at any thread count.
//!
//! There are three ways in:
//! - [`encode`] quantizes each block of a ggml type by itself, for the least squared error.
//! - [`quantize`] quantizes whole rows for the least error under an [`ErrorMetric`], as GPTQ does.
//! - [`repack`] takes over the integers of a checkpoint that is quantized already.
//!
//! A weight is stored as a *level*, which is a value of the type's grid. A *group* of weights shares a scale, and in
//! some types an offset: `weight = scale * level + offset`. In K-quants, the scales of a *block* of groups are small
//! multiples of one f16 *step*.

mod codes;
mod encode;
mod floats;
mod form;
mod grid;
mod k_quants;
mod lanes;
mod layout;
mod metric;
mod mxfp4;
mod pack;
mod repack;
mod small_blocks;
mod solution;
mod solver;
#[cfg(test)]
mod tests;
mod tile;
mod unrepresentable;

pub use self::codes::Codes;
pub use self::encode::{encode, instruction_set};
pub use self::form::{Granularity, PlainQuant, QuantTarget};
pub(crate) use self::metric::ErrorMetric;
pub(crate) use self::repack::repack;
pub(crate) use self::solver::{ScaleChoice, quantize, quantize_with_peak};
pub use self::unrepresentable::UnrepresentableWeight;
