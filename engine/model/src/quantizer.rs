//! Describes how a quantized checkpoint quantizes its activations and its KV cache as it runs.

use std::collections::HashMap;

use crate::tensor::{GlobalScale, StoredTensor, Tensor};
use crate::{Part, Result, Role};

pub type Quantizers = HashMap<ActivationPoint, Quantizer>;

/// A point in the forward pass at which activations can be quantized.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ActivationPoint {
    /// The input of a matrix.
    Input(Role),
    /// The output of a matrix, with its bias added.
    Output(Role),
    /// The rotated keys or the values, on their way into the KV cache.
    Cache { layer: usize, part: Part },
}

/// How the activations at one point are quantized.
pub struct Quantizer {
    /// The name of the tensor of scales or of the config's key, for messages.
    pub name: String,
    pub levels: Levels,
    pub scaling: Scaling,
}

/// The numbers to which a scaled value is rounded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Levels {
    /// Signed integers.
    Integers { bits: u32 },
    /// The E4M3 format.
    Fp8,
    /// The E2M1 format.
    Fp4,
}

/// Where a quantizer's scales come from.
pub enum Scaling {
    /// The scales were found by calibration. Values outside their range are clipped.
    Static(StaticScales),
    /// The scales are computed from the values themselves.
    Dynamic {
        /// How many values of a token share a scale. Without it, all tokens share one.
        group: Option<usize>,
        symmetric: bool,
        /// Larger magnitudes are clipped to this one.
        bound: Option<f32>,
    },
    /// Each block of NVFP4 gets a scale from its own values, which is an FP8 number times this calibrated scale. Values
    /// beyond the range of the largest such scale are clipped.
    Nvfp4(GlobalScale),
    /// Each block of MXFP4 gets a power of two from its own values.
    Mxfp4,
}

/// Calibrated scales. Each covers an equal share of a token's values.
pub struct StaticScales {
    pub(crate) scales: StoredTensor,
    pub(crate) zero_points: Option<StoredTensor>,
    /// If each value is multiplied by a factor before it meets the one scale, these are the factors, in pieces.
    pub(crate) input_factors: Vec<StoredTensor>,
}

/// A value is `(level - zero_point) * scale`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ScaleAndZeroPoint {
    pub scale: f32,
    pub zero_point: f32,
}

impl StaticScales {
    /// Reads each scale with its zero point.
    pub fn read(&self) -> Result<Vec<ScaleAndZeroPoint>> {
        if !self.input_factors.is_empty() {
            return self.read_with_input_factors();
        }
        let count = self.scales.count();
        let zero_points = match &self.zero_points {
            Some(stored) => stored.read_values(0, count)?,
            None => vec![0.0; count],
        };
        let pairs = self.scales.read_values(0, count)?.into_iter().zip(zero_points);
        Ok(pairs.map(|(scale, zero_point)| ScaleAndZeroPoint { scale, zero_point }).collect())
    }

    /// The weights have absorbed the factors, so each column gets a scale of its own.
    fn read_with_input_factors(&self) -> Result<Vec<ScaleAndZeroPoint>> {
        let scale = self.scales.read_values(0, 1)?[0];
        let mut scales = Vec::new();
        for piece in &self.input_factors {
            let factors = piece.read_values(0, piece.count())?;
            scales.extend(
                factors
                    .into_iter()
                    .map(|factor| ScaleAndZeroPoint { scale: scale / factor, zero_point: 0.0 }),
            );
        }
        Ok(scales)
    }
}
