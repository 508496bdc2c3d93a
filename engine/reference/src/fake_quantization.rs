//! Rounds activations as a quantized checkpoint asks, with the arithmetic of compressed-tensors.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use enginery_model::{
    ActivationPoint, BLOCK, Levels, NVFP4_BLOCK, Part, Quantizers, Result, Role, ScaleAndZeroPoint, Scaling,
    Weights,
};

use crate::matmul::matmul_by_role;
use crate::matrix::Matrix;
use crate::probe::{Probe, Routed};
use crate::simulation::NumberType;

/// The largest four-bit float.
const FP4_LARGEST: f32 = 6.0;
/// The bits of an f32 that hold its exponent.
const EXPONENT_BITS: u32 = 0x7f80_0000;

/// How much of a quantizer is applied.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum QuantizerEffect {
    Rounding,
    /// Only the limits of the range: values within it stay as they are.
    Clipping,
}

/// A probe that applies the checkpoint's quantizers to the activations.
///
/// A dynamic scale for a whole tensor spans all windows of a pass, as it spans a batch in `transformers`.
pub struct FakeQuantization<'a> {
    weights: &'a dyn Weights,
    quantizers: &'a Quantizers,
    effect: QuantizerEffect,
    /// NVFP4 has its global scale here.
    static_scales: HashMap<ActivationPoint, Vec<ScaleAndZeroPoint>>,
    /// For each quantizer's name, the largest squared error so far, relative to the values.
    errors: Mutex<BTreeMap<&'a str, f64>>,
}

impl<'a> FakeQuantization<'a> {
    pub fn new(
        weights: &'a dyn Weights,
        quantizers: &'a Quantizers,
        effect: QuantizerEffect,
    ) -> Result<Self> {
        let mut static_scales = HashMap::new();
        for (site, quantizer) in quantizers {
            let scales = match &quantizer.scaling {
                Scaling::Static(scales) => scales.read()?,
                Scaling::Nvfp4(global_scale) => {
                    vec![ScaleAndZeroPoint { scale: global_scale.read_factor()?, zero_point: 0.0 }]
                }
                Scaling::Dynamic { .. } | Scaling::Mxfp4 => continue,
            };
            static_scales.insert(*site, scales);
        }
        Ok(Self { weights, quantizers, effect, static_scales, errors: Mutex::default() })
    }

    /// The name of the quantizer that has changed its values most.
    pub fn worst_quantizer(&self) -> &'a str {
        let errors = self.errors.lock().expect("no holder panics");
        errors.iter().max_by(|a, b| a.1.total_cmp(b.1)).map_or("", |(name, _)| name)
    }

    /// Returns `None` if the checkpoint has no quantizer at this site.
    fn apply(&self, site: ActivationPoint, x: &Matrix) -> Option<Matrix> {
        let quantizer = self.quantizers.get(&site)?;
        let levels = quantizer.levels;
        let mut result = x.clone();
        match quantizer.scaling {
            Scaling::Static(_) => {
                let scales = &self.static_scales[&site];
                for (values, scale) in
                    result.values.chunks_mut(x.columns / scales.len()).zip(scales.iter().cycle())
                {
                    self.quantize(values, levels, *scale);
                }
            }
            Scaling::Dynamic { group, symmetric, bound } => {
                if let Some(bound) = bound {
                    for value in &mut result.values {
                        *value = value.min(bound).max(-bound);
                    }
                }
                if self.effect == QuantizerEffect::Rounding {
                    for values in result.values.chunks_mut(group.unwrap_or(x.values.len().max(1))) {
                        let scale = dynamic_scale(values, levels, symmetric);
                        self.quantize(values, levels, scale);
                    }
                }
            }
            Scaling::Nvfp4(_) => {
                let global_scale = self.static_scales[&site][0].scale;
                for values in result.values.chunks_mut(NVFP4_BLOCK) {
                    let block_scale = match self.effect {
                        QuantizerEffect::Rounding => nvfp4_block_scale(values, global_scale),
                        QuantizerEffect::Clipping => NumberType::Fp8.largest(),
                    };
                    self.quantize(
                        values,
                        levels,
                        ScaleAndZeroPoint { scale: block_scale * global_scale, zero_point: 0.0 },
                    );
                }
            }
            Scaling::Mxfp4 => {
                if self.effect == QuantizerEffect::Rounding {
                    for values in result.values.chunks_mut(BLOCK) {
                        let scale = mxfp4_scale(values);
                        self.quantize(values, levels, ScaleAndZeroPoint { scale, zero_point: 0.0 });
                    }
                }
            }
        }
        self.record_error(&quantizer.name, x, &result);
        Some(result)
    }

    fn quantize(&self, values: &mut [f32], levels: Levels, grid: ScaleAndZeroPoint) {
        let ScaleAndZeroPoint { scale, zero_point } = grid;
        let (lowest, highest) = level_range(levels);
        for value in values {
            let clipped = (*value / scale + zero_point).clamp(lowest, highest);
            let level = match (self.effect, levels) {
                (QuantizerEffect::Clipping, _) => clipped,
                (QuantizerEffect::Rounding, Levels::Integers { .. }) => clipped.round_ties_even(),
                (QuantizerEffect::Rounding, Levels::Fp8) => NumberType::Fp8.nearest(clipped),
                (QuantizerEffect::Rounding, Levels::Fp4) => nearest_fp4(clipped),
            };
            *value = (level - zero_point) * scale;
        }
    }

    fn record_error(&self, name: &'a str, before: &Matrix, after: &Matrix) {
        let energy: f64 = before.values.iter().map(|value| f64::from(*value).powi(2)).sum();
        // A NaN is blamed on the quantizer that made it, and not on those after it.
        if !energy.is_normal() {
            return;
        }
        let error: f64 = before.values.iter().zip(&after.values).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        let relative = if error.is_nan() { f64::INFINITY } else { error / energy };
        let mut errors = self.errors.lock().expect("no holder panics");
        let largest = errors.entry(name).or_default();
        *largest = largest.max(relative);
    }
}

impl Probe for FakeQuantization<'_> {
    fn product(&self, role: Role, x: &Matrix, _: Routed) -> Result<Matrix> {
        let rounded = self.apply(ActivationPoint::Input(role), x);
        let product = matmul_by_role(self.weights, role, rounded.as_ref().unwrap_or(x))?;
        if !self.quantizers.contains_key(&ActivationPoint::Output(role)) {
            return Ok(product);
        }
        // The output is rounded with its bias, which the caller then adds again.
        let bias = match self.weights.description().bias(role) {
            Some(bias) => self.weights.read_all(bias)?,
            None => Vec::new(),
        };
        let output = product.plus_row(&bias);
        let rounded = self.apply(ActivationPoint::Output(role), &output).unwrap_or(output);
        let negated_bias: Vec<f32> = bias.iter().map(|value| -value).collect();
        Ok(rounded.plus_row(&negated_bias))
    }

    fn cached(&self, layer: usize, part: Part, values: Matrix) -> Matrix {
        self.apply(ActivationPoint::Cache { layer, part }, &values).unwrap_or(values)
    }
}

fn level_range(levels: Levels) -> (f32, f32) {
    match levels {
        Levels::Integers { bits } => {
            let half = (1 << (bits - 1)) as f32;
            (-half, half - 1.0)
        }
        Levels::Fp8 => (-NumberType::Fp8.largest(), NumberType::Fp8.largest()),
        Levels::Fp4 => (-FP4_LARGEST, FP4_LARGEST),
    }
}

/// E2M1 has one bit after the leading one. Below 1 it is subnormal, so the step stays the same.
fn nearest_fp4(x: f32) -> f32 {
    let step = f32::from_bits(x.to_bits() & EXPONENT_BITS).max(1.0) / 2.0;
    (x / step).round_ties_even() * step
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

/// The FP8 number that, times the global scale, puts the block's largest value on the largest level.
fn nvfp4_block_scale(values: &[f32], global_scale: f32) -> f32 {
    let scale = NumberType::Fp8.nearest(largest_magnitude(values) / FP4_LARGEST / global_scale);
    // This stands in for a scale that was rounded to zero.
    if scale == 0.0 { 0.125 } else { scale }
}

/// The power of two that puts the block's largest value between 3.5 and 7.
fn mxfp4_scale(values: &[f32]) -> f32 {
    // Adding a quarter to the mantissa carries into the exponent from 1.75 on.
    let power = f32::from_bits((largest_magnitude(values).to_bits() + (1 << 21)) & EXPONENT_BITS);
    (power / 4.0).max(f32::MIN_POSITIVE)
}

/// The scale and the zero point whose range holds these values, and zero.
fn dynamic_scale(values: &[f32], levels: Levels, symmetric: bool) -> ScaleAndZeroPoint {
    let (lowest, highest) = level_range(levels);
    let min = values.iter().copied().fold(0.0, f32::min);
    let max = values.iter().copied().fold(0.0, f32::max);
    let spread = if symmetric { 2.0 * max.max(-min) } else { max - min };
    let scale = (spread / (highest - lowest)).max(f32::MIN_POSITIVE);
    let zero_point = if symmetric { 0.0 } else { (lowest - min / scale).clamp(lowest, highest) };
    ScaleAndZeroPoint { scale, zero_point: zero_point.round_ties_even() }
}
