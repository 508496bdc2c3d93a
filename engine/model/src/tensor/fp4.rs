//! Dequantizes matrices of four-bit floats (E2M1) as their rows are read: MXFP4 and NVFP4.

use super::{BLOCK, Plane, Storage, StoredTensor, Tensor};
use crate::Result;

/// How many values share a scale in NVFP4. In MXFP4, a [`BLOCK`] of them do.
pub const NVFP4_BLOCK: usize = 16;

/// The value of each code. Its highest bit is the sign.
const E2M1_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// A matrix of four-bit floats, with a scale for each block of a row.
pub struct Fp4Tensor {
    /// Each byte holds two neighbouring weights of a row, the first in its low half.
    pub codes: StoredTensor,
    /// Its shape is the rows by the blocks of a row.
    pub scales: StoredTensor,
    pub kind: Fp4Kind,
}

pub enum Fp4Kind {
    /// A scale is a power of two, stored as its exponent (E8M0).
    Mxfp4,
    /// A scale is an FP8 number, to which the global scale is applied.
    Nvfp4(GlobalScale),
}

/// NVFP4's one scale for a whole tensor, which brings the blocks' scales into the range of FP8.
pub enum GlobalScale {
    /// As ModelOpt stores it.
    Factor(StoredTensor),
    /// As compressed-tensors stores it.
    Divisor(StoredTensor),
}

impl GlobalScale {
    /// Reads the number by which the blocks' scales are multiplied.
    pub fn read_factor(&self) -> Result<f32> {
        Ok(match self {
            Self::Factor(stored) => stored.read_values(0, 1)?[0],
            Self::Divisor(stored) => 1.0 / stored.read_values(0, 1)?[0],
        })
    }
}

impl Fp4Kind {
    pub fn block_size(&self) -> usize {
        match self {
            Self::Mxfp4 => BLOCK,
            Self::Nvfp4(_) => NVFP4_BLOCK,
        }
    }
}

impl Fp4Tensor {
    fn read_scales(&self, first_row: usize, out: &mut [f32]) -> Result<()> {
        self.scales.read(Plane::Weights, first_row, out)?;
        match &self.kind {
            Fp4Kind::Mxfp4 => {
                for scale in out {
                    *scale = e8m0_to_f32(*scale as u8);
                }
            }
            Fp4Kind::Nvfp4(global_scale) => {
                let factor = global_scale.read_factor()?;
                for scale in out {
                    *scale *= factor;
                }
            }
        }
        Ok(())
    }
}

impl Tensor for Fp4Tensor {
    fn storage(&self) -> Storage {
        match self.kind {
            Fp4Kind::Mxfp4 => Storage::Mxfp4,
            Fp4Kind::Nvfp4(_) => Storage::Scattered { bits: 4 },
        }
    }

    fn read(&self, plane: Plane, first_row: usize, out: &mut [f32]) -> Result<()> {
        if plane == Plane::Scales {
            return self.read_scales(first_row, out);
        }
        let block_size = self.kind.block_size();
        let mut scales = vec![0.0; out.len() / block_size];
        self.read_scales(first_row, &mut scales)?;
        let bytes = self.codes.read_values(first_row, out.len() / 2)?;
        for ((block, bytes), scale) in
            out.chunks_mut(block_size).zip(bytes.chunks(block_size / 2)).zip(scales)
        {
            for (pair, byte) in block.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
                let byte = usize::from(*byte as u8);
                *pair = [E2M1_VALUES[byte & 15] * scale, E2M1_VALUES[byte >> 4] * scale];
            }
        }
        Ok(())
    }
}

/// E8M0 is the exponent of an f32, except at its two ends: it has neither zero nor infinity.
fn e8m0_to_f32(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those of the OCP specification of the microscaling formats.
    #[test]
    fn e8m0_has_its_specified_extremes() {
        assert_eq!(f64::from(e8m0_to_f32(0)), 2f64.powi(-127));
        assert_eq!(e8m0_to_f32(127), 1.0);
        assert_eq!(f64::from(e8m0_to_f32(254)), 2f64.powi(127));
        assert!(e8m0_to_f32(255).is_nan());
    }
}
