//! Rounding weights. Each row depends on its own weights alone, so the bytes are the same at any thread count.
//!
//! `encode` rounds each block by itself, `round` solves under a metric, and `keep` repacks stored integers.

mod blocks;
mod codes;
mod form;
mod grid;
mod k_blocks;
mod kept;
mod lanes;
mod metric;
mod pack;
mod solver;
mod tile;

use enginery_model::Problem;
use enginery_reference::Matrix;
use half::{bf16, f16};
use pulp::{Arch, Simd, WithSimd};

pub use self::codes::Codes;
pub use self::form::{Form, Plain, Span};
pub use self::kept::keep;
pub use self::metric::Metric;
pub use self::solver::{Effort, round, round_within};
use crate::Format;

/// A weight that the type cannot hold: NaN, infinite, or too large.
#[derive(Debug, Clone, Copy)]
pub struct Unfit(pub f32);

impl Unfit {
    pub fn problem(self, tensor: &str, format: Format) -> Problem {
        let Self(value) = self;
        if value.is_finite() {
            Problem::new(
                format!("the tensor `{tensor}` holds a weight of {value}, which is too large for {format}"),
                "build it with `quantization: bfloat16` or `float32`",
            )
        } else {
            Problem::new(
                format!("the tensor `{tensor}` holds {value}"),
                "the checkpoint itself is damaged; get it again, or go back to an earlier revision",
            )
        }
    }
}

/// Fills `out`, which has `format.bytes(weights.len())` bytes, with whole blocks.
pub fn encode(format: Format, weights: &[f32], out: &mut [u8]) -> Result<(), Unfit> {
    assert!(weights.len().is_multiple_of(format.block_weights()) && out.len() == format.bytes(weights.len()));
    Arch::new().dispatch(Encode { format, weights, out })
}

/// The vector instructions that [`encode`] uses on this processor.
pub fn instruction_set() -> &'static str {
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Arch::V3(_) => "AVX2",
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(_) => "NEON",
        _ => "scalar",
    }
}

struct Encode<'a> {
    format: Format,
    weights: &'a [f32],
    out: &'a mut [u8],
}

impl WithSimd for Encode<'_> {
    type Output = Result<(), Unfit>;

    // All below is inlined into this function, so that it is compiled once per instruction set.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> Self::Output {
        let Self { format, weights, out } = self;
        check(format, weights)?;
        match format {
            Format::F32 => out.copy_from_slice(bytemuck::cast_slice(weights)),
            Format::F16 => narrow(weights, out, |x| f16::from_f32(x).to_le_bytes()),
            Format::Bf16 => narrow(weights, out, |x| bf16::from_f32(x).to_le_bytes()),
            Format::Q8_0 => blocks::q8_0(weights, out),
            Format::Q5_0 => blocks::q5_0(weights, out),
            Format::Q4_1 => blocks::q4_1(weights, out),
            Format::Q4_0 => blocks::q4_0(weights, out),
            Format::Iq4Nl => blocks::iq4_nl(weights, out),
            Format::Q6K => k_blocks::q6_k(weights, out),
            Format::Q5K => k_blocks::with_offsets(Format::Q5K, weights, out),
            Format::Q4K => k_blocks::with_offsets(Format::Q4K, weights, out),
            Format::Iq4Xs | Format::Q3K => {
                let mut blocks = Matrix { values: weights.to_vec(), columns: 256 };
                out.copy_from_slice(&round(format.into(), &Metric::even(256), Effort::Search, &mut blocks)?);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn check(format: Format, weights: &[f32]) -> Result<(), Unfit> {
    // Without the sign, the bits of floats order as their magnitudes do, with NaN on top.
    let peak = f32::from_bits(weights.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
    let limit = match format {
        Format::F32 => f32::MAX,
        Format::Bf16 => bf16::MAX.to_f32(),
        // Quantized types have f16 scales.
        _ => f16::MAX.to_f32(),
    };
    if peak.is_nan() || peak > limit { Err(Unfit(peak)) } else { Ok(()) }
}

#[inline(always)]
fn narrow(weights: &[f32], out: &mut [u8], convert: impl Fn(f32) -> [u8; 2]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(weights) {
        *out = convert(*x);
    }
}

#[cfg(test)]
mod tests;
