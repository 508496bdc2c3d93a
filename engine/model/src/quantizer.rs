//! How a quantized checkpoint has its activations rounded as it runs.

use std::collections::HashMap;

use crate::tensor::{Stored, Tensor};
use crate::{Part, Result, Role};

pub type Quantizers = HashMap<Site, Quantizer>;

/// A place in the forward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Site {
    /// What a matrix multiplies.
    Input(Role),
    /// Its product, with the bias.
    Output(Role),
    /// The rotated keys or the values, on their way into the KV cache.
    Cache { layer: usize, part: Part },
}

pub struct Quantizer {
    /// The tensor of scales or the config's key, for messages.
    pub name: String,
    pub levels: Levels,
    pub scaling: Scaling,
}

/// The numbers to which a scaled value is rounded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Levels {
    /// Signed.
    Integers { bits: u32 },
    /// E4M3.
    Fp8,
}

pub enum Scaling {
    /// Found by calibration. Values outside the range are clipped.
    Static(StaticScales),
    /// Found from the values themselves.
    Dynamic {
        /// How many values of a token share a scale. Without it, all tokens share one.
        group: Option<usize>,
        symmetric: bool,
        /// Larger magnitudes are clipped to this one.
        bound: Option<f32>,
    },
}

/// Each of them covers an equal share of a token's values.
pub struct StaticScales {
    pub(crate) scales: Stored,
    pub(crate) zero_points: Option<Stored>,
}

impl StaticScales {
    /// Each scale with its zero point.
    pub fn read(&self) -> Result<Vec<(f32, f32)>> {
        let count = self.scales.count();
        let zero_points = match &self.zero_points {
            Some(stored) => stored.values(0, count)?,
            None => vec![0.0; count],
        };
        Ok(self.scales.values(0, count)?.into_iter().zip(zero_points).collect())
    }
}
