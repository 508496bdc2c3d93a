//! The functions that ops apply to single values.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use enginery_model::Activation;

const SWIGLU_LIMIT: f32 = Activation::SWIGLU_LIMIT as f32;
const SLOPE_STEP: f32 = 1.0 / 64.0;

pub fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => silu(x),
        Activation::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
        Activation::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        Activation::Relu2 => {
            if x < 0.0 {
                0.0
            } else {
                x * x
            }
        }
        Activation::ClampedSwiglu => {
            let x = x.clamp(f32::NEG_INFINITY, SWIGLU_LIMIT);
            x * sigmoid(Activation::SWIGLU_ALPHA as f32 * x)
        }
    }
}

/// What a gated block multiplies its activated gate by, given the up projection's output.
pub fn up_factor(activation: Activation, up: f32) -> f32 {
    if activation == Activation::ClampedSwiglu { up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1.0 } else { up }
}

/// The derivative of [`up_factor`].
pub fn up_factor_slope(activation: Activation, up: f32) -> f32 {
    if activation == Activation::ClampedSwiglu && up.abs() > SWIGLU_LIMIT { 0.0 } else { 1.0 }
}

/// The activation's derivative, taken as a central difference.
pub fn slope(activation: Activation, x: f32) -> f32 {
    (activate(activation, x + SLOPE_STEP) - activate(activation, x - SLOPE_STEP)) / (2.0 * SLOPE_STEP)
}

pub fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The derivative of [`silu`].
pub fn silu_slope(x: f32) -> f32 {
    sigmoid(x) * (1.0 + x * sigmoid(-x))
}

/// `ln(1 + exp(x))`, in a form that does not overflow.
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
