//! The check for weights that a type cannot hold.

use enginery_model::Problem;
use half::{bf16, f16};

use crate::Format;

/// A weight that is NaN, infinite or too large for the type.
#[derive(Debug, Clone, Copy)]
pub struct UnrepresentableWeight(pub f32);

impl UnrepresentableWeight {
    pub fn into_problem(self, tensor: &str, format: Format) -> Problem {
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

#[inline(always)]
pub fn check_representable(format: Format, weights: &[f32]) -> Result<(), UnrepresentableWeight> {
    // Without the sign, the bits of floats order as their magnitudes do, with NaN on top.
    let peak_bits = weights.iter().fold(0, |peak, weight| peak.max(weight.abs().to_bits()));
    let peak = f32::from_bits(peak_bits);
    let limit = match format {
        Format::F32 => f32::MAX,
        Format::Bf16 => bf16::MAX.to_f32(),
        // Quantized types have f16 scales.
        _ => f16::MAX.to_f32(),
    };
    if peak.is_nan() || peak > limit { Err(UnrepresentableWeight(peak)) } else { Ok(()) }
}
