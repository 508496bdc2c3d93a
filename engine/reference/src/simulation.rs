//! What a runtime's kernels round on the way: the inputs of matrices, and the KV cache.

use enginery_model::{Part, Result, Role, Weights};
use serde::{Deserialize, Serialize};

use crate::matmul::matmul_by_role;
use crate::matrix::Matrix;
use crate::probe::{Probe, Routed};

/// Rounded weights, with the kernels that run them.
pub trait Kernels: Weights {
    /// How the kernels round the input of the role's matrix.
    fn input(&self, role: Role) -> Option<Rounding>;

    /// How they round a layer's keys or values.
    fn cache(&self, _layer: usize, _part: Part) -> Option<Rounding> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rounding {
    pub numbers: NumberType,
    pub scale: ActivationScale,
}

/// A number type of low precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NumberType {
    Int4,
    Int8,
    /// E4M3.
    Fp8,
}

/// Which magnitude is mapped to the largest number of the type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ActivationScale {
    /// The largest in each run of this many values.
    Block(usize),
    /// The largest of each token.
    Token,
    /// A fixed magnitude from calibration. Larger values are clipped.
    Static(f32),
}

impl NumberType {
    pub fn largest(self) -> f32 {
        match self {
            Self::Int4 => 7.0,
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }

    #[inline(always)]
    pub fn nearest(self, x: f32) -> f32 {
        let x = x.clamp(-self.largest(), self.largest());
        if self != Self::Fp8 {
            return x.round_ties_even();
        }
        // E4M3 has three bits after the leading one. Below 2^-6 it is subnormal, so the step stays the same.
        let step = f32::from_bits(x.to_bits() & 0x7f80_0000).max(1.0 / 64.0) / 8.0;
        (x / step).round_ties_even() * step
    }
}

impl Rounding {
    pub fn apply(self, x: Matrix) -> Matrix {
        let group_size = if let ActivationScale::Block(length) = self.scale { length } else { x.columns };
        x.map_rows(|_, row| {
            for values in row.chunks_mut(group_size) {
                let peak = match self.scale {
                    ActivationScale::Static(peak) => peak,
                    _ => values.iter().fold(0.0, |peak: f32, value| peak.max(value.abs())),
                };
                let step = peak.max(f32::MIN_POSITIVE) / self.numbers.largest();
                for value in values {
                    *value = self.numbers.nearest(*value / step) * step;
                }
            }
        })
    }
}

impl<K: Kernels> Probe for K {
    fn product(&self, role: Role, x: &Matrix, _: Routed) -> Result<Matrix> {
        let rounded = self.input(role).map(|rounding| rounding.apply(x.clone()));
        matmul_by_role(self, role, rounded.as_ref().unwrap_or(x))
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        match self.cache(layer, part) {
            Some(rounding) => rounding.apply(values),
            None => values,
        }
    }
}
