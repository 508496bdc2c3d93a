//! The arithmetic of a softmax. Scores are kept in units of bits, so that their exponential is a power of two.

use std::f32::consts::LOG2_E;

use super::Attention;
use crate::isa::Isa;

/// Adding this to a small float leaves the nearest integer in the low bits.
const ROUNDING_SHIFT: f32 = 1.5 * (1 << 23) as f32;
/// The largest score before any is seen. It is finite, so that a masked score minus it is not NaN.
const NO_SCORE: f32 = -1e30;

/// Returns two to the power of `exponent`, which is at most 127. Below -126.5 that is exactly zero, and NaN stays NaN.
#[inline(always)]
pub unsafe fn power_of_two<I: Isa>(exponent: I::Float) -> I::Float {
    // This polynomial has a relative error under 3e-7 between -0.5 and 0.5.
    const COEFFICIENTS: [f32; 6] =
        [0.001_327_647, 0.009_675_541, 0.055_507_13, 0.240_221_2, 0.693_146_96, 1.000_000_1];
    let exponent = I::max(I::splat(-127.0), exponent);
    let shifted = I::add(exponent, I::splat(ROUNDING_SHIFT + 127.0));
    let fraction = I::sub(exponent, I::sub(shifted, I::splat(ROUNDING_SHIFT + 127.0)));
    let mut power = I::splat(COEFFICIENTS[0]);
    for index in 1..COEFFICIENTS.len() {
        power = I::mul_add(power, fraction, I::splat(COEFFICIENTS[index]));
    }
    I::mul(power, I::from_bits(I::shift_left(I::to_bits(shifted), 23)))
}

/// The factor by which earlier sums shrink when the largest score rises. It is exactly one if that stays.
#[inline(always)]
pub unsafe fn rescaling<I: Isa>(old_largest: I::Float, new_largest: I::Float) -> I::Float {
    I::min(I::splat(1.0), power_of_two::<I>(I::sub(old_largest, new_largest)))
}

impl Attention {
    /// What queries are multiplied by, so that their products with keys are scores.
    pub(super) fn query_factor(&self) -> f32 {
        self.scale * LOG2_E
    }

    /// Applies the soft cap, which is a scaled hyperbolic tangent. It must not be zero.
    #[inline(always)]
    pub(super) unsafe fn capped<I: Isa>(&self, scores: I::Float) -> I::Float {
        let one = I::splat(1.0);
        let growth = power_of_two::<I>(I::min(I::splat(64.0), I::mul(scores, I::splat(2.0 / self.soft_cap))));
        I::mul(I::div(I::sub(growth, one), I::add(growth, one)), I::splat(self.soft_cap * LOG2_E))
    }

    /// The largest score and the sum of the weights with which a head starts. A sink is a score that has no value.
    pub(super) unsafe fn start_of_softmax(&self, head: usize) -> (f32, f32) {
        match self.sinks {
            Some(sinks) => ((*sinks.add(head) * LOG2_E).max(NO_SCORE), 1.0),
            None => (NO_SCORE, 0.0),
        }
    }
}

/// What the weighted values are multiplied by in the end. A query that sees no cell gets zeros.
pub fn normalizer(sum: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { 1.0 / sum }
}
