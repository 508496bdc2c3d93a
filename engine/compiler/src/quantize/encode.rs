//! Quantization without calibration: each block of a ggml type is fitted to its own weights.

use enginery_reference::Matrix;
use pulp::{Arch, Simd, WithSimd};

use super::floats::encode_floats;
use super::metric::ErrorMetric;
use super::solver::{ScaleChoice, quantize};
use super::unrepresentable::{UnrepresentableWeight, check_representable};
use super::{k_quants, small_blocks};
use crate::Format;

/// Encodes whole blocks of `weights` into `out`, which must have `format.bytes(weights.len())` bytes.
pub fn encode(format: Format, weights: &[f32], out: &mut [u8]) -> Result<(), UnrepresentableWeight> {
    assert!(weights.len().is_multiple_of(format.block_weights()));
    assert_eq!(out.len(), format.bytes(weights.len()));
    Arch::new().dispatch(EncodeTask { format, weights, out })
}

/// The name of the vector instructions that [`encode`] uses on this processor.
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

struct EncodeTask<'a> {
    format: Format,
    weights: &'a [f32],
    out: &'a mut [u8],
}

impl WithSimd for EncodeTask<'_> {
    type Output = Result<(), UnrepresentableWeight>;

    // The encoders are all inlined into this function, so that they are compiled once per instruction set.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> Self::Output {
        let Self { format, weights, out } = self;
        check_representable(format, weights)?;
        match format {
            Format::F32 | Format::F16 | Format::Bf16 => encode_floats(format, weights, out),
            Format::Q8_0 => small_blocks::encode_q8_0(weights, out),
            Format::Q5_0 => small_blocks::encode_q5_0(weights, out),
            Format::Q4_1 => small_blocks::encode_q4_1(weights, out),
            Format::Q4_0 => small_blocks::encode_q4_0(weights, out),
            Format::Iq4Nl => small_blocks::encode_iq4_nl(weights, out),
            Format::Q6K => k_quants::encode_q6_k(weights, out),
            Format::Q5K => k_quants::encode_with_offsets(Format::Q5K, weights, out),
            Format::Q4K => k_quants::encode_with_offsets(Format::Q4K, weights, out),
            // These have no encoder of their own, so the solver takes each block as a row.
            Format::Iq4Xs | Format::Mxfp4 | Format::Q3K => {
                let columns = format.block_weights();
                let mut blocks = Matrix { values: weights.to_vec(), columns };
                let bytes = quantize(
                    format.into(),
                    &ErrorMetric::uniform(columns),
                    ScaleChoice::Search,
                    &mut blocks,
                )?;
                out.copy_from_slice(&bytes);
            }
        }
        Ok(())
    }
}
